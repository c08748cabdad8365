"""The runtime's machine code: built by numba once, and from then on loaded without it."""

import contextlib
import functools
import sys
import time
from typing import NamedTuple

from runtime import disk_cache, logs, machine_code
from runtime.errors import DeviceLostError, UsageError
from runtime.libc import memory_file
from runtime.processes import PACKAGES_ROOT, start_module


class NativeCode(NamedTuple):
    aicpu: bytes
    worker: bytes
    host: bytes


_MODULES = ("runtime.aicpu.loop", "aicore_sim.core.worker", "orchestrator.native.enqueue")
_SOURCES = (
    "runtime/board.py",
    "runtime/dtypes.py",
    "runtime/history.py",
    "runtime/journal.py",
    "runtime/libc.py",
    "runtime/limits.py",
    "runtime/machine_code.py",
    "runtime/records.py",
    "runtime/shadow_states.py",
    "runtime/native/*.py",
    "runtime/aicpu/*.py",
    "runtime/races/*.py",
    "aicore_sim/abi.py",
    "aicore_sim/hazard_abi.py",
    "aicore_sim/core/*.py",
    "orchestrator/native/*.py",
)


@functools.cache
def native_code() -> NativeCode:
    if "t" in sys.abiflags:  # `enqueue` relies on the GIL, and on how objects are laid out with it
        raise UsageError("config", "Ringside needs a standard Python, not a free-threaded build")
    files = (file for pattern in _SOURCES for file in PACKAGES_ROOT.glob(pattern))
    version = (disk_cache.sources_digest(files), machine_code.toolchain(), sys.version_info[:2])
    names = [disk_cache.key(module, version) for module in _MODULES]
    objects = [code for name in names if (code := disk_cache.fetch(name))]
    if len(objects) < len(names):
        with disk_cache.exclusively(names[0]):  # of several first runs, one builds and all gain
            objects = [code for name in names if (code := disk_cache.fetch(name))]
            if len(objects) < len(names):
                objects = _build()
                for name, code in zip(names, objects, strict=True):
                    disk_cache.store(name, code)
    return NativeCode(*objects)


def _build() -> list[bytes]:
    log, started = logs.logger(), time.monotonic()
    log.info("compiling the runtime for this CPU, once", cache=str(disk_cache.folder()))
    with contextlib.ExitStack() as stack:
        # Not by stdout, where a library or a `sitecustomize` may print.
        files = [stack.enter_context(open(memory_file("ringside-code"), "rb")) for _ in _MODULES]
        builders = []
        for module, file in zip(_MODULES, files, strict=True):
            builder = start_module(
                "runtime.native", module, file.fileno(), pass_fds=[file.fileno()]
            )
            builders.append(stack.enter_context(builder))
            stack.callback(builder.kill)
        objects = []
        for builder, file in zip(builders, files, strict=True):
            status = builder.wait()  # always 0 if the program ignores SIGCHLD
            file.seek(0)
            objects.append(file.read())
            if status or not objects[-1]:
                raise _not_compiled(status)
    log.info("compiled the runtime", seconds=round(time.monotonic() - started, 1))
    return objects


def _not_compiled(status: int) -> DeviceLostError:
    cause = "see the output above"
    if status < 0:
        cause = f"its compiler died of signal {-status}, perhaps for lack of memory"
    return DeviceLostError("device-lost", f"the runtime did not compile; {cause}")
