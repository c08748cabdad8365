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
from aicore_sim.lang.manual import buffer, dcci, pipe_barrier, set_flag, wait_flag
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
    "buffer",
    "cast",
    "col_sum",
    "dcci",
    "exp",
    "full",
    "func",
    "grid_dim",
    "kernel",
    "load",
    "matmul",
    "maximum",
    "minimum",
    "pipe_barrier",
    "row_max",
    "row_sum",
    "select",
    "set_flag",
    "sqrt",
    "store",
    "sync_all",
    "transpose",
    "wait_flag",
]
