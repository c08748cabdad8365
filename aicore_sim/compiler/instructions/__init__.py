"""The entries of the instruction table, by family. Importing a family registers it."""

from aicore_sim.compiler.instructions import (
    buffers,
    elementwise,
    fifos,
    flags,
    indexed,
    launch,
    matrix,
    memory,
    movement,
    printing,
    reductions,
    scalars,
    signals,
    views,
)

__all__ = [
    "buffers",
    "elementwise",
    "fifos",
    "flags",
    "indexed",
    "launch",
    "matrix",
    "memory",
    "movement",
    "printing",
    "reductions",
    "scalars",
    "signals",
    "views",
]
