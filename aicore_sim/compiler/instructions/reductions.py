"""Instructions that fold each row or each column of a tile's valid region."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import I32, NUMBERS, DType
from aicore_sim.compiler.instructions.elementwise import TADD, TMAX, TMIN, TMUL
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

_BETTER = {TMAX: operator.gt, TMIN: operator.lt}


def beats(x: Reg, y: Reg, better: Callable[[Reg, Reg], Reg]) -> Reg:
    """Whether `x` is strictly the better. A number beats NaN."""
    x, y = numerics.widen(x), numerics.widen(y)
    return better(x, y) | (numerics.is_nan(y) & x.equals(x))


def _identity(lowering: Lowering, step: Instruction, tile: ir.Tile, axis: int) -> Reg:
    code, dtype = lowering.code, tile.dtype
    if step not in _BETTER:
        return code.constant(int(step is TMUL), dtype)
    if not dtype.is_float:
        return code.constant(dtype.lowest if step is TMAX else dtype.highest, dtype)
    # Any number beats NaN, so only that leaves a row of NaNs as it is.
    is_empty = lowering.reg(tile.valid[axis]).equals(0)
    return is_empty.select(code.constant(-math.inf if step is TMAX else math.inf, dtype), math.nan)


def _across_lanes(step: Callable[[Reg, Reg], Reg], total: Reg) -> Reg:
    while half := total.lanes // 2:
        total = step(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
    return total


def _fold_row(step: Instruction, lowering: Lowering, op: ir.Op, row: Reg) -> Reg:
    assert step.compute
    code, (tile,) = lowering.code, op.operands
    lanes = lanes_for([tile], tile.shape[1])
    identity = _identity(lowering, step, tile, 1).spread(lanes)
    partial = code.variable(identity)
    with code.loop(lowering.reg(tile.valid[1]), lanes) as column:
        valid = lowering.valid_lanes(tile, column, lanes)
        values = valid.select(lowering.read(tile, row, column, lanes), identity)
        partial.set(step.compute(op, partial.get(), values))
    return _across_lanes(functools.partial(step.compute, op), partial.get())


def _lower_rows(step: Instruction, lowering: Lowering, op: ir.Op) -> None:
    with lowering.code.loop(lowering.reg(op.result.valid[0])) as row:
        lowering.write(op.result, row, 0, _fold_row(step, lowering, op, row))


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


def _lower_column_tree(lowering: Lowering, op: ir.Op) -> None:
    """Adds neighbouring rows in pairs, then those sums in pairs, and so on."""
    assert TADD.compute
    code, (tile,) = lowering.code, op.operands
    sums, lanes = lowering.scratch_tile(tile), lanes_for([tile], tile.shape[1])
    with lowering.over(op.result.valid, lanes) as (_, column):  # the sum of no rows
        lowering.write(sums, 0, column, code.constant(0, tile.dtype, lanes))
    lowering.copy_block(sums, tile, tile.valid)
    rows = lowering.reg(tile.valid[0])
    with code.loop(max(tile.shape[0] - 1, 0).bit_length()) as level:
        gap = code.constant(1) << level
        with code.loop((rows + gap - 1) >> level + 1) as pair:
            row = pair << level + 1
            with code.loop(lowering.reg(tile.valid[1]), lanes) as column:
                both = (lowering.read(sums, each, column, lanes) for each in (row, row + gap))
                lowering.write(sums, row, column, TADD.compute(op, *both))
    lowering.copy_block(op.result, sums, op.result.valid)


def _lower_row_positions(step: Instruction, lowering: Lowering, op: ir.Op) -> None:
    """Finds the best number of a row, and then the first column that holds it, or else 0."""
    code, (tile,), better = lowering.code, op.operands, _BETTER[step]
    lanes = lanes_for([tile], tile.shape[1], 16)
    dtype = tile.dtype
    limits = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    worst = numerics.widen(code.constant(limits[step is TMIN], dtype, lanes))
    width = lowering.reg(tile.valid[1])

    def best_of(x: Reg, y: Reg) -> Reg:
        return better(x, y).select(x, y)

    with code.loop(lowering.reg(tile.valid[0])) as row:
        best, first = code.variable(worst), code.variable(code.constant(I32.highest, I32, lanes))
        with code.loop(width, lanes) as column:
            values = numerics.widen(lowering.read(tile, row, column, lanes))
            valid = lowering.valid_lanes(tile, column, lanes)
            best.set(best_of(valid.select(values, worst), best.get()))
        winner = _across_lanes(best_of, best.get())
        with code.loop(width, lanes) as column:
            found = numerics.widen(lowering.read(tile, row, column, lanes)).equals(winner)
            positions = code.vector(range(lanes), I32) + column.to(I32)
            first.set(numerics.minimum(first.get(), found.select(positions, I32.highest)))
        position = _across_lanes(numerics.minimum, first.get())
        lowering.write(op.result, row, 0, (position < width.to(I32)).select(position, 0))


def _lower_column_positions(step: Instruction, lowering: Lowering, op: ir.Op) -> None:
    code, (tile,) = lowering.code, op.operands
    lanes = lanes_for([tile, op.result], tile.shape[1])
    with code.loop(lowering.reg(tile.valid[1]), lanes) as column:
        best = code.variable(numerics.widen(_identity(lowering, step, tile, 0).spread(lanes)))
        position = code.variable(code.constant(0, I32, lanes))
        with code.loop(lowering.reg(tile.valid[0])) as row:
            values = numerics.widen(lowering.read(tile, row, column, lanes))
            wins = beats(values, best.get(), _BETTER[step])
            best.set(wins.select(values, best.get()))
            position.set(wins.select(row.to(I32), position.get()))
        lowering.write(op.result, 0, column, position.get())


def _entry(mnemonic: str, lower: Any, usage: str, meaning: str, bundle: bool = True) -> Instruction:
    form = Form("Reduction", usage, meaning, bundle)
    return Instruction(mnemonic, Pipe.V, lower, NUMBERS, ("aiv",), form=form)


def _reduce(
    b: Builder, x: Any, instruction: Instruction, axis: int, dtype: DType | None = None
) -> Any:
    tile = b.tile(x, "what is reduced")
    b.require_type(instruction, tile.dtype)
    if axis:
        result = b.new_tile(dtype or tile.dtype, (tile.shape[0], 1), (tile.valid[0], 1))
    else:
        result = b.new_tile(dtype or tile.dtype, (1, tile.shape[1]), (1, tile.valid[1]))
    return b.emit(instruction, [tile], result)


def reduction(name: str, step: Instruction, meaning: str) -> Instruction:
    """The instruction behind `pl.<name>`, which folds with the elementwise `step`."""
    axis, finds_position = int(name.startswith("row")), "arg" in name
    if finds_position:
        lower = _lower_row_positions if axis else _lower_column_positions
    else:
        lower = _lower_rows if axis else _lower_columns
    mnemonic, usage = f"T{name.replace('_', '').upper()}", f"pl.{name}(a)"
    instruction = _entry(mnemonic, functools.partial(lower, step), usage, meaning)
    if name != "col_sum":
        dtype = I32 if finds_position else None
        spelled(getattr(pl, name))(lambda b, x: _reduce(b, x, instruction, axis, dtype))
    return instruction


reduction("row_sum", TADD, "each row's sum")
reduction("row_prod", TMUL, "each row's product")
reduction("row_max", TMAX, "each row's largest")
reduction("row_min", TMIN, "each row's smallest")
reduction("row_argmax", TMAX, "the first column that holds the largest, as int32")
reduction("row_argmin", TMIN, "the first column that holds the smallest")
TCOLSUM = reduction("col_sum", TADD, "each column's sum, from the top")
TCOLSUM_TREE = _entry(
    "TCOLSUM_TREE",
    _lower_column_tree,
    "pl.col_sum(a, tree=True)",
    "each column's sum, in pairs",
    False,
)
reduction("col_prod", TMUL, "each column's product")
reduction("col_max", TMAX, "each column's largest")
reduction("col_min", TMIN, "each column's smallest")
reduction("col_argmax", TMAX, "the first row that holds the largest, as int32")
reduction("col_argmin", TMIN, "the first row that holds the smallest")


@spelled(pl.col_sum)
def _col_sum(b: Builder, x: Any, tree: Any) -> Any:
    return _reduce(b, x, TCOLSUM_TREE if b.choice(tree, "`tree`", (True, False)) else TCOLSUM, 0)
