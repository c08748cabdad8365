"""Seeing what a kernel does."""

from typing import Any

from aicore_sim.lang.values import outside_kernel


def printf(format: str, *values: Any) -> None:
    """Print numbers by a constant C format. The lines appear once the task has ended."""
    raise outside_kernel("pl.printf")
