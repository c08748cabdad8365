"""The kernel language: `from aicore_sim import lang as pl`. `docs/kernels.md` is its manual."""

from aicore_sim.lang.arithmetic import (
    abs,
    cast,
    col_sum,
    exp,
    full,
    matmul,
    maximum,
    minimum,
    row_max,
    row_sum,
    select,
    sqrt,
    transpose,
)
from aicore_sim.lang.definitions import Func, Kernel, func, kernel
from aicore_sim.lang.memory import load, store
from aicore_sim.lang.spmd import block_idx, grid_dim, sync_all
from aicore_sim.lang.values import Const, In, InOut, Out, Pipe, Tensor, Tile

__all__ = [
    "Const",
    "Func",
    "In",
    "InOut",
    "Kernel",
    "Out",
    "Pipe",
    "Tensor",
    "Tile",
    "abs",
    "block_idx",
    "cast",
    "col_sum",
    "exp",
    "full",
    "func",
    "grid_dim",
    "kernel",
    "load",
    "matmul",
    "maximum",
    "minimum",
    "row_max",
    "row_sum",
    "select",
    "sqrt",
    "store",
    "sync_all",
    "transpose",
]
