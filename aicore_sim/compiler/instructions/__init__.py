"""The entries of the instruction table, by family. Importing a family registers it."""

from aicore_sim.compiler.instructions import (
    elementwise,
    launch,
    matrix,
    memory,
    movement,
    reductions,
    scalars,
    views,
)

__all__ = [
    "elementwise",
    "launch",
    "matrix",
    "memory",
    "movement",
    "reductions",
    "scalars",
    "views",
]
