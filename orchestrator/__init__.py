"""Ringside's host side: open a `Device`, make tensors, submit kernels."""

import importlib

import aicore_sim  # noqa: F401  (which refuses a file that hides one of our packages)

# Importing `typing` for this would slow every command's start. Without the annotation, jedi takes
# the block below for dead code, and completes nothing in it.
TYPE_CHECKING: bool = False
if TYPE_CHECKING:
    from orchestrator.device import Device
    from orchestrator.graph import Graph
    from orchestrator.group import Group
    from orchestrator.launch.launcher import Task
    from orchestrator.tensor import Tensor
    from runtime.errors import (
        CompileError,
        DeviceLostError,
        RingsideError,
        TaskError,
        UsageError,
    )

__all__ = [
    "CompileError",
    "Device",
    "DeviceLostError",
    "Graph",
    "Group",
    "RingsideError",
    "Task",
    "TaskError",
    "Tensor",
    "UsageError",
]

_HOMES = {
    "Device": "orchestrator.device",
    "Graph": "orchestrator.graph",
    "Group": "orchestrator.group",
    "Task": "orchestrator.launch.launcher",
    "Tensor": "orchestrator.tensor",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that commands which need no device need no numpy either."""
    if name == "testing":
        return importlib.import_module("orchestrator.testing")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "runtime.errors")), name)


def __dir__() -> list[str]:
    """What a notebook's Tab key offers."""
    return [*globals(), *__all__]
