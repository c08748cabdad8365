"""The entries of the instruction table, by family. Importing a family registers it."""

from aicore_sim.compiler.instructions import (
    buffers,
    elementwise,
    flags,
    indexed,
    launch,
    matrix,
    memory,
    movement,
    printing,
    reductions,
    scalars,
    views,
)

__all__ = [
    "buffers",
    "elementwise",
    "flags",
    "indexed",
    "launch",
    "matrix",
    "memory",
    "movement",
    "printing",
    "reductions",
    "scalars",
    "views",
]
