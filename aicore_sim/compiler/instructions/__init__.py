"""The entries of the instruction table, by family. Importing a family registers it."""

from aicore_sim.compiler.instructions import (
    buffers,
    elementwise,
    flags,
    launch,
    matrix,
    memory,
    movement,
    reductions,
    scalars,
    views,
)

__all__ = [
    "buffers",
    "elementwise",
    "flags",
    "launch",
    "matrix",
    "memory",
    "movement",
    "reductions",
    "scalars",
    "views",
]
