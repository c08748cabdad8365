"""The host's side of `pl.native`: what it loads into GM, and what it says when a runner ends."""

import os
import signal
from collections.abc import Sequence
from typing import Any

from aicore_sim import metadata
from aicore_sim.compiled import CompiledKernel, TensorSpec, TensorUse, Watching
from aicore_sim.core.runner_records import (
    EXITED,
    NOT_LOADED,
    NOT_STARTED,
    OVERDUE,
    PROBLEM_BYTES,
    Image,
)
from aicore_sim.lang import Kernel, Mix, Native
from aicore_sim.runners.library import Library, image_of
from orchestrator.connection import Connection
from runtime.board import Failure
from runtime.records import fields

_USUAL_CAUSES: dict[int, str] = {
    signal.SIGSEGV: "Look for a bad pointer or index, or a stack overflow.",
    signal.SIGABRT: "That is a failed `assert`, an uncaught exception or `abort()`; see stderr.",
    signal.SIGFPE: "Look for an integer division by zero.",
    signal.SIGILL: "Look for a trap, a missing `return`, or a build for another CPU.",
    signal.SIGKILL: "The system may have run out of memory.",
}


def packaged(kernel: Kernel, specs: Sequence[Any]) -> CompiledKernel:
    """What `compile_kernel` would give, for a kernel that is built already."""
    parts = kernel.parts if isinstance(kernel, Mix) else (kernel,)
    libraries = tuple(
        Library(os.fsencode(part.path), part.content) if isinstance(part, Native) else None
        for part in parts
    )
    tensors = (spec for spec in specs if isinstance(spec, TensorSpec))
    names = tuple(part.name if part else None for part in parts)
    return CompiledKernel(
        code=image_of(libraries),
        metadata=metadata.encode(
            {metadata.Tag.COMPILER_UB: 0, metadata.Tag.VF_TYPE: metadata.VfType.NONE}
        ),
        strings=b"",
        tensors=tuple(TensorUse((None,) * len(t.shape), scalar_stores=False) for t in tensors),
        sites=(),
        sync_start=False,
        cluster_parts=names if isinstance(kernel, Mix) else (),
        watching=Watching(),
        captures=(),
    )


def explain_ending(connection: Connection, failure: Failure) -> tuple[str, str]:
    """The kind of error, and what happened."""
    ending, number = failure.fault.values[0], failure.fault.values[1]
    if ending == OVERDUE:
        return "timeout", (
            f"still running or blocked after {connection.settings.task_timeout:g} s, so its "
            "process was killed. If it is only slow, raise `task_timeout` (0 is no limit)."
        )
    if ending == NOT_LOADED:
        start = connection.board.callables[failure.callable].code_offset
        problem = connection.memory.read(start + fields(Image)["problem"].offset, PROBLEM_BYTES)
        return "compile", (
            f"its library cannot be loaded: {os.fsdecode(problem.partition(bytes(1))[0])}. Link "
            "it against everything that it uses; `ldd -r` lists what is missing."
        )
    if ending == NOT_STARTED:
        return "out-of-memory", (
            f"no process could be started for it: {os.strerror(number)}. Raise this process's "
            "limits (`ulimit -a`), or run fewer blocks at once."
        )
    if ending == EXITED:
        return "core-crash", f"its process exited with status {number}. A kernel must return."
    return "core-crash", (
        f"its process died of signal {number} ({signal.strsignal(number)}). "
        + _USUAL_CAUSES.get(number, "")
    ).rstrip()
