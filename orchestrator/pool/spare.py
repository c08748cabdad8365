"""The process that runs one program for a pool, with as much as possible done beforehand."""

import os
import sys
from typing import TextIO

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from orchestrator.cli import BAD_USAGE, BadUsage
from orchestrator.connection import host_code
from orchestrator.device import Device
from orchestrator.jobs import overrun  # noqa: F401  (loaded now, so that no job has to)
from orchestrator.jobs.inside import default_id
from orchestrator.pool import protocol
from orchestrator.pool.protocol import Submission
from orchestrator.program import open_and_run
from runtime.errors import RingsideError, invalid_args
from runtime.settings import load_settings

_MAX_ERROR_CHARACTERS = 20_000


@pl.kernel
def _rehearsal(x: pl.InOut) -> None:
    pl.store(x, pl.load(x) + 1.0)


def preload() -> None:
    """The first-time work that forked processes can share. It starts no thread and no device."""
    host_code()
    compile_kernel(_rehearsal, [TensorSpec(np.dtype("float32"), (8, 8))], load_settings())


def serve(warm: bool, started: int, error_file: int) -> int:
    """Wait for a job on the pipe `started`, run it, and return its exit status."""
    spare = Device() if warm else None
    if "numpy.random" in sys.modules:
        np.random.seed()  # or every job would draw the nursery's numbers
    with open(started, "rb") as pipe:
        message = pipe.read()
    if not message:
        return 0
    fields, workspace, variables = protocol.unpack(message)
    job = Submission(*fields)
    os.chdir(workspace)
    os.environ.update(variables, PWD=workspace)
    sys.stdout, sys.stderr = _by_line(1, "surrogateescape"), _by_line(2, "backslashreplace")

    def open_device() -> Device:
        wanted = load_settings(job.platform, job.config, default_id(), **job.settings)
        if spare and spare._reassign(wanted):
            return spare
        if spare:
            spare.close()
        return Device(job.platform, config=job.config, **job.settings)

    def leave_error(error: Exception) -> None:
        if isinstance(error, RingsideError):
            kind, text = error.kind, error.message
        else:
            kind, text = "exception", f"{type(error).__name__}: {error}"
        text = text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        os.write(error_file, protocol.pack([type(error).__name__, kind, text]))

    try:
        return open_and_run(job.program, job.args, open_device, leave_error)
    except BadUsage as error:
        print(f"error: {error}", file=sys.stderr)
        cause = error.args[0]
        leave_error(cause if isinstance(cause, RingsideError) else invalid_args(str(error)))
        return BAD_USAGE


def _by_line(descriptor: int, errors: str) -> TextIO:
    """A stream whose lines reach the client as they are printed."""
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors=errors, closefd=False)
