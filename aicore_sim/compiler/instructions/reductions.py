"""Instructions that fold each row or each column of a tile's valid region."""

import functools
import math
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.instructions.elementwise import TADD, TMAX
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe


def _identity(lowering: Lowering, step: Instruction, tile: ir.Tile, axis: int) -> Reg:
    code, dtype = lowering.code, tile.dtype
    if step is TADD or not dtype.is_float:
        return code.constant(0 if step is TADD else dtype.lowest, dtype)
    # Any number beats NaN, so only that leaves a row of NaNs as it is.
    is_empty = lowering.reg(tile.valid[axis]).equals(0)
    return is_empty.select(code.constant(-math.inf, dtype), math.nan)


def _lower_rows(step: Instruction, lowering: Lowering, op: ir.Op) -> None:
    assert step.compute
    code, (tile,) = lowering.code, op.operands
    lanes = lanes_for([tile], tile.shape[1])
    identity = _identity(lowering, step, tile, 1).spread(lanes)
    with code.loop(lowering.reg(tile.valid[0])) as row:
        partial = code.variable(identity)
        with code.loop(lowering.reg(tile.valid[1]), lanes) as column:
            valid = lowering.valid_lanes(tile, column, lanes)
            values = valid.select(lowering.read(tile, row, column, lanes), identity)
            partial.set(step.compute(op, partial.get(), values))
        total = partial.get()
        while half := total.lanes // 2:
            total = step.compute(
                op, total.shuffle(range(half)), total.shuffle(range(half, 2 * half))
            )
        lowering.write(op.result, row, 0, total)


def _lower_columns(step: Instruction, lowering: Lowering, op: ir.Op) -> None:
    assert step.compute
    (tile,), result = op.operands, op.result
    lanes = lanes_for([tile], tile.shape[1])
    identity = _identity(lowering, step, tile, 0).spread(lanes)
    with lowering.over(result.valid, lanes) as (_, column):
        lowering.write(result, 0, column, identity)
    with lowering.over(tile.valid, lanes) as (row, column):
        operands = (lowering.read(x, row, column, lanes) for x in (result, tile))
        lowering.write(result, 0, column, step.compute(op, *operands))


def reduction(mnemonic: str, spelling: Callable[..., Any], step: Instruction, axis: int) -> None:
    """An instruction that folds away `axis` with the elementwise `step`."""
    lower = functools.partial(_lower_rows if axis else _lower_columns, step)
    instruction = Instruction(mnemonic, Pipe.V, lower, step.types, ("aiv",))

    @spelled(spelling)
    def build(b: Builder, x: Any) -> Any:
        tile = b.tile(x, f"the argument of `pl.{spelling.__name__}`")
        b.require_type(instruction, tile.dtype)
        if axis:
            result = b.new_tile(tile.dtype, (tile.shape[0], 1), (tile.valid[0], 1))
        else:
            result = b.new_tile(tile.dtype, (1, tile.shape[1]), (1, tile.valid[1]))
        return b.emit(instruction, [tile], result)


reduction("TROWSUM", pl.row_sum, TADD, axis=1)
reduction("TROWMAX", pl.row_max, TMAX, axis=1)
reduction("TCOLSUM", pl.col_sum, TADD, axis=0)
