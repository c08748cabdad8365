"""The process that runs one program for a pool, with as much as possible done beforehand."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading
from types import ModuleType
from typing import TextIO

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from orchestrator.cli import BAD_USAGE, BadUsage
from orchestrator.connection import host_code
from orchestrator.device import Device
from orchestrator.jobs.inside import default_id
from orchestrator.pool import protocol
from orchestrator.pool.protocol import Submission
from orchestrator.program import open_and_run
from runtime.errors import DeviceLostError, RingsideError, invalid_args
from runtime.libc import libc
from runtime.settings import load_settings

_OUR_THREADS = {"MainThread", "overrun"}
_MAX_ERROR_CHARACTERS = 20_000


@pl.kernel
def _rehearsal(x: pl.InOut) -> None:
    pl.store(x, pl.load(x) + 1.0)


def preload() -> None:
    """The first-time work that forked processes can share. It starts no thread and no device."""
    host_code()
    for module in ("numpy.random", "ml_dtypes", "orchestrator.jobs.overrun"):
        importlib.import_module(module)
    compile_kernel(_rehearsal, [TensorSpec(np.dtype("float32"), (8, 8))], load_settings())


def serve(warm: bool, started: int, error_file: int) -> int:
    """Wait for a job on the pipe `started`, run it, and return its exit status."""
    spare = Device() if warm else None
    if warm:
        preload()  # again: a forked process pays for each page when it first writes to it
    np.random.seed()  # or every job would draw the nursery's numbers
    preloaded = set(sys.modules)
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
        if spare:
            with contextlib.suppress(DeviceLostError):  # it may have died while it was idle
                spare.wait()
                if spare._reassign(wanted):
                    return spare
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
        status = open_and_run(job.program, job.args, open_device, leave_error)
    except BadUsage as error:
        print(f"error: {error}", file=sys.stderr)
        cause = error.args[0]
        leave_error(cause if isinstance(cause, RingsideError) else invalid_args(str(error)))
        return BAD_USAGE
    _exit_quickly(status, [sys.modules[name] for name in sys.modules.keys() - preloaded])
    return status


def _exit_quickly(status: int, imported: list[ModuleType]) -> None:
    """Exit without taking the preloaded modules apart, which takes longer than a small job.

    Returns instead if the program has modules or threads of its own, which need an ordinary exit.
    """
    if len(imported) > 1 or {each.name for each in threading.enumerate()} - _OUR_THREADS:
        return
    atexit._run_exitfuncs()
    for program in imported:
        vars(program).clear()  # with the collection, this closes the files that it left open
    gc.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    libc.fflush(None)
    os._exit(status)


def _by_line(descriptor: int, errors: str) -> TextIO:
    """A stream whose lines reach the client as they are printed."""
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors=errors, closefd=False)
