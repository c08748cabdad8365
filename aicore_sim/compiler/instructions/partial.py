"""Instructions on tiles whose valid regions differ: padding, and combining where both are valid."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import ELEMENTS, I32, NUMBERS, U32
from aicore_sim.compiler.instructions.elementwise import TADD, TMAX, TMIN, TMUL
from aicore_sim.compiler.instructions.movement import fill, pad_value
from aicore_sim.compiler.instructions.operands import within
from aicore_sim.compiler.instructions.reductions import beats
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe


def _is_valid(lowering: Lowering, tile: ir.Tile, row: Reg, column: Reg, lanes: int) -> Reg:
    """Which lanes are in the tile's valid region, from any row and column."""
    rows, columns = map(lowering.reg, tile.valid)
    return lowering.code.vector(range(lanes), I32) < (row < rows).select(columns - column, 0).to(
        I32
    )


def _lower_fill_pad(lowering: Lowering, op: ir.Op) -> None:
    """Reads no vector that is all padding: a masked load from an untouched page is very slow."""
    code, (source, padding), target = lowering.code, op.operands, op.result
    lanes = lanes_for([source, target], target.shape[1])
    (rows, columns), filler = map(lowering.reg, source.valid), lowering.reg(padding).spread(lanes)
    with code.loop(target.shape[0]) as row:
        width = (row < rows).select(columns, 0)
        with code.loop(width, lanes) as column:
            kept = lowering.valid_lanes(source, column, lanes)
            values = kept.select(lowering.read(source, row, column, lanes), filler)
            lowering.write(target, row, column, values)
        with code.loop(target.shape[1], lanes, width + (lanes - 1) & -lanes) as column:
            lowering.write(target, row, column, filler)


def _lower_expand(lowering: Lowering, op: ir.Op) -> None:
    source, padding = op.operands
    fill(lowering, op.result, padding)
    lowering.copy_block(op.result, source, source.valid)


TFILLPAD = Instruction(
    "TFILLPAD",
    Pipe.V,
    _lower_fill_pad,
    in_place=True,
    form=Form("Padding", "pl.fill_pad(a, s)", "the valid region, and s elsewhere"),
)
TFILLPAD_EXPAND = Instruction(
    "TFILLPAD_EXPAND",
    Pipe.V,
    _lower_expand,
    ELEMENTS,
    form=Form("Padding", "pl.fill_pad(a, s, shape)", "the same, in a larger tile", "TFILLPAD"),
)


@spelled(pl.fill_pad)
def _fill_pad(b: Builder, x: Any, value: Any, shape: Any) -> Any:
    tile = b.tile(x, "what `pl.fill_pad` pads")
    shape = tile.shape if shape is None else b.tile_shape(shape)
    if any(map(operator.lt, shape, tile.shape)):
        raise b.error(f"padding cannot shrink {describe(tile)} to {shape[0]}x{shape[1]}.")
    instruction = TFILLPAD if shape == tile.shape else TFILLPAD_EXPAND
    b.require_type(instruction, tile.dtype)
    operands = [tile, pad_value(b, value, tile.dtype)]
    return b.emit(instruction, operands, b.new_tile(tile.dtype, shape))


def _lower_partial(combine: Callable[..., Reg], lowering: Lowering, op: ir.Op) -> None:
    """The operands are two tiles of values, or two pairs of values and their indices."""
    half, result = len(op.operands) // 2, op.result
    lanes = lanes_for([result, *op.operands], result.shape[1])
    with lowering.over(result.valid, lanes) as (row, column):
        values = [lowering.read(x, row, column, lanes) for x in op.operands]
        first, second = (_is_valid(lowering, x, row, column, lanes) for x in op.operands[::half])
        chosen = first.select(second.select(combine(op, *values), values[half - 1]), values[-1])
        lowering.write(result, row, column, chosen)


def _emit_partial(b: Builder, instruction: Instruction, operands: list[ir.Tile]) -> Any:
    x, y = operands[:: len(operands) // 2]
    b.require_type(instruction, x.dtype)
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        raise b.error(f"{describe(x)} and {describe(y)} must have one type and shape.")
    b.check(
        b.apply(operator.or_, within(b, x.valid, y.valid), within(b, y.valid, x.valid)),
        "out-of-bounds",
        "the valid regions are {}x{} and {}x{}, and one must contain the other.",
        *x.valid,
        *y.valid,
    )
    rows, columns = (b.apply(max, m, n) for m, n in zip(x.valid, y.valid, strict=True))
    return b.emit(instruction, operands, b.new_tile(operands[-1].dtype, x.shape, (rows, columns)))


def _entry(mnemonic: str, combine: Any, form: Form) -> Instruction:
    lower = functools.partial(_lower_partial, combine)
    return Instruction(mnemonic, Pipe.V, lower, NUMBERS, ("aiv",), True, form=form)


def _partial(spelling: Callable[..., Any], step: Instruction, word: str) -> Instruction:
    meaning = f"the {word} where both are valid, else the valid one"
    form = Form("Partial", f"pl.{spelling.__name__}(a, b)", meaning)
    instruction = _entry(f"TPART{step.mnemonic[1:]}", step.compute, form)
    spelled(spelling)(
        lambda b, *x: _emit_partial(b, instruction, [b.tile(each, "an operand") for each in x])
    )
    return instruction


def _partial_with_indices(spelling: Callable[..., Any], values: Instruction, better: Any) -> None:
    def combine(op: ir.Op, x: Reg, i: Reg, y: Reg, j: Reg) -> Reg:
        return (beats(y, x, better) | (~beats(x, y, better) & (j < i))).select(j, i)

    usage = f"pl.{spelling.__name__}(a, index, b, other_index)"
    form = Form("Partial", usage, f"{values.mnemonic}, and the index of each winner", False)
    instruction = _entry(values.mnemonic.replace("PART", "PARTARG"), combine, form)

    @spelled(spelling)
    def build(b: Builder, *arguments: Any) -> tuple[Any, Any]:
        x, i, y, j = (b.tile(each, "an operand") for each in arguments)
        if i.dtype not in (I32, U32) or (i.dtype, i.shape, j.shape) != (j.dtype, x.shape, y.shape):
            raise b.error("the indices must be both int32 or both uint32, shaped like the values.")
        for tile, index in ((x, i), (y, j)):
            template = "the values are valid in {}x{}, but their indices only in {}x{}."
            b.check_valid(within(b, tile.valid, index.valid), template, *tile.valid, *index.valid)
        indices = _emit_partial(b, instruction, [x, i, y, j])
        return _emit_partial(b, values, [x, y]), indices


_partial(pl.partial_add, TADD, "sum")
_partial(pl.partial_mul, TMUL, "product")
_partial_with_indices(pl.partial_argmax, _partial(pl.partial_max, TMAX, "larger"), operator.gt)
_partial_with_indices(pl.partial_argmin, _partial(pl.partial_min, TMIN, "smaller"), operator.lt)
