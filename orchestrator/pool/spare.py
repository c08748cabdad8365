"""The process that runs one program for a pool, with as much as possible done beforehand."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterable
from typing import NoReturn, TextIO

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from orchestrator.device import Device
from orchestrator.examples import bundled
from orchestrator.host_code import host_code
from orchestrator.jobs.inside import default_id
from orchestrator.jobs.request import parse_ids
from orchestrator.pool import protocol
from orchestrator.pool.protocol import Submission
from orchestrator.program import MODULE_NAME, open_and_run
from orchestrator.statuses import Refusal
from orchestrator.testing import assert_close
from orchestrator.tracing.task_graph import TaskGraph
from runtime.errors import DeviceLostError, RingsideError, invalid_args
from runtime.libc import libc
from runtime.settings import load_settings

_OUR_THREADS = {"MainThread", "overrun"}
_OUR_PACKAGES = {"runtime", "aicore_sim", "orchestrator"}
_MAX_ERROR_CHARACTERS = 20_000


@pl.kernel
def _rehearsal(x: pl.In, out: pl.Out, amount: float) -> None:
    pl.store(out, pl.load(x) * pl.load(x) + amount)


def preload() -> None:
    """The first-time work that forked processes can share. It starts no thread and no device."""
    host_code()
    for module in ("numpy.random", "ml_dtypes", "orchestrator.jobs.overrun"):
        importlib.import_module(module)
    values = np.zeros((128, 128), np.float32)
    spec = TensorSpec(values.dtype, values.shape)
    compile_kernel(_rehearsal, [spec, spec, None], load_settings())
    assert_close(values, 0)
    bundled()
    parse_ids("0")


def _warm_device() -> Device:
    device = Device()
    preload()  # again: a forked process pays for each page when it first writes to it
    device._keep_journal()
    assert device._connection.journal
    TaskGraph(device._connection.journal, device._launcher)  # as the summary will
    return device


def serve(warm: bool, started: int, passed: int, error_file: int) -> int:
    """Wait for a job, run it, and return its exit status. `runner.Program` has the channels."""
    spare = _warm_device() if warm else None
    np.random.seed()  # or every job would draw the nursery's numbers
    sys.stdout, sys.stderr = _by_line(1, "surrogateescape"), _by_line(2, "backslashreplace")
    preloaded, pid = set(sys.modules), os.getpid()
    with open(started, "rb") as pipe:
        message = pipe.read()
    if not message:
        return 0
    fields, workspace, variables = protocol.unpack(message)
    job = Submission(*fields)
    os.chdir(workspace)
    os.environ.update(variables, PWD=workspace)

    def open_device() -> Device:
        device = _device_for(job, spare)
        gc.freeze()  # what is made from here on is the job's
        return device

    def finish_early(device: Device) -> None:
        is_a_fork = os.getpid() != pid
        if not is_a_fork and not _needs_an_ordinary_exit(sys.modules.keys() - preloaded):
            _exit_quickly(device, passed)

    def leave_error(error: Exception) -> None:
        if isinstance(error, RingsideError):
            kind, text = error.kind, error.message
        else:
            kind, text = "exception", f"{type(error).__name__}: {error}"
        text = text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        os.write(error_file, protocol.pack([type(error).__name__, kind, text]))

    try:
        return open_and_run(job.program, job.args, open_device, leave_error, finish_early)
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
        cause = error.args[0]
        leave_error(cause if isinstance(cause, RingsideError) else invalid_args(str(error)))
        return error.status


def _device_for(job: Submission, spare: Device | None) -> Device:
    wanted = load_settings(job.platform, job.config, default_id(), **job.settings)
    if spare:
        with contextlib.suppress(DeviceLostError):  # it may have died while it was idle
            spare.wait()
            if spare._reassign(wanted):
                return spare
        spare.close()
    return Device(job.platform, config=job.config, **job.settings)


def _needs_an_ordinary_exit(imported: Iterable[str]) -> bool:
    """Whether the job has threads, foreign modules, or objects with something left to do."""
    known = {MODULE_NAME, *_OUR_PACKAGES, *sys.stdlib_module_names}
    if {name.partition(".")[0] for name in imported} - known:
        return True
    if {each.name for each in threading.enumerate()} - _OUR_THREADS:
        return True
    return any(
        hasattr(kind, "__del__") and kind.__module__.partition(".")[0] not in _OUR_PACKAGES
        for kind in set(map(type, gc.get_objects()))  # open files too have a `__del__`
    )


def _exit_quickly(device: Device, passed: int) -> NoReturn:
    """Taking the device and the interpreter apart takes longer than a small job.

    So the client is answered first. The runner frees the lock once every process has gone.
    """
    device._connection.outlive_exit_handlers()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    libc.fflush(None)
    with contextlib.suppress(OSError):
        os.write(passed, b"!")
        os.read(passed, 1)
    os._exit(0)


def _by_line(descriptor: int, errors: str) -> TextIO:
    """A stream whose lines reach the client as they are printed."""
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors=errors, closefd=False)
