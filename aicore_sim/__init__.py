"""The kernel language, its compiler, and the simulated AICores that run its code."""

import os
from importlib.machinery import PathFinder


def _refuse_namesakes() -> None:
    """Python looks beside the program first, so a `runtime.py` there would be taken for ours."""
    root = os.path.dirname(os.path.dirname(__file__))
    for name in ("runtime", "orchestrator"):
        spec = PathFinder.find_spec(name)
        ours = os.path.join(root, name, "__init__.py")
        if spec and spec.origin and not os.path.samefile(spec.origin, ours):
            theirs = spec.origin.removesuffix("/__init__.py")
            raise ImportError(f"{theirs} hides Ringside's package `{name}`. Rename it.")


_refuse_namesakes()
