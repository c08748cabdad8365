"""Instructions that read or write a tile through a tile of indices."""

import functools
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import ELEMENTS, I16, I32, I64, U16, U32, UNSIGNED
from aicore_sim.compiler.instructions.movement import fill
from aicore_sim.compiler.instructions.operands import tiles_for, within
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

_UNROLLED = 16


def _lower_indexed(unit: str, writes: bool, lowering: Lowering, op: ir.Op) -> None:
    """Checks and decodes a row of indices, in vectors, and then moves their elements in order."""
    code, (data, index), size = lowering.code, op.operands, op.result.dtype.size
    table, plain = (op.result, data) if writes else (data, op.result)
    scale = op.options.get("element_bytes", 1)  # from one element's index to the next's
    if writes:
        fill(lowering, table, ir.Value(table.dtype, constant=0))
    lanes = lanes_for([index, plain], index.shape[1], _UNROLLED)
    height, width = (lowering.reg(n).to(U32) for n in table.valid)
    first = lowering.address(table)
    pitch, spare = lowering.address(table, 1) - first, lowering.core_field("scratch")
    decoded = spare + I64.size * _UNROLLED

    def decode(row: Reg, column: Reg) -> None:
        given = lowering.read(index, row, column, lanes)
        number = given.to(I32 if index.dtype.is_signed else U32).to(U32)
        if unit == "row":
            down, across = number, code.vector(range(lanes), U32) + column.to(U32)
        else:
            element = number / scale
            down = element / max(table.shape[1], 1)
            across = element - down * table.shape[1]
        inside = (down < height) & (across < width)
        inside &= (number & scale - 1).equals(0)
        used = lowering.valid_lanes(plain, column, lanes)
        with code.when((used & ~inside).any(), rarely=True):
            _report(lowering, op, unit, table, (row, column), used & ~inside)
        addresses = used.select(first + down.to(I64) * pitch + (across * size).to(I64), spare)
        code.store(decoded + column * I64.size, addresses)

    with code.loop(lowering.reg(plain.valid[0])) as row:
        with code.loop(lowering.reg(plain.valid[1]), lanes) as column:
            decode(row, column)
        with code.loop(lowering.reg(plain.valid[1]), lanes) as column:
            here, saved = lowering.address(plain, row, column), decoded + column * I64.size
            for lane in range(lanes):
                ends = [here + lane * size, code.load(saved + lane * I64.size, I64)]
                code.store(ends[writes], code.load(ends[not writes], UNSIGNED[size * 8]))


def _report(
    lowering: Lowering, op: ir.Op, unit: str, table: ir.Tile, at: tuple[Reg, Reg], wrong: Reg
) -> None:
    row, column = at[0], at[1] + wrong.first()
    template = (
        f"the {unit} index {{}}, at [{{}}, {{}}] of the indices, names no valid element of "
        f"{describe(table)}, which is valid in {{}}x{{}}."
    )
    number = lowering.read(op.operands[1], row, column, 1).to(I64)
    values = [number, row, column, *map(lowering.reg, table.valid)]
    lowering.fail(op.place, "out-of-bounds", template, values)


def _entry(mnemonic: str, unit: str, usage: str, meaning: str, bundle: Any = False) -> Instruction:
    lower = functools.partial(_lower_indexed, unit, "SCATTER" in mnemonic)
    form = Form("On-chip indexing", usage, meaning, bundle)
    return Instruction(mnemonic, Pipe.V, lower, ELEMENTS, ("aiv",), form=form)


TGATHER = _entry("TGATHER", "flat", "pl.take(a, index)", "`a.flat[index]`")
TGATHERB = _entry("TGATHERB", "byte", "pl.take_bytes(a, index)", "TGATHER, by byte offset")
TGATHER_ROW = _entry(
    "TGATHER_ROW", "row", "pl.take(a, index, axis=0)", "`a[index[i, j], j]`", "TGATHER"
)
TSCATTER = _entry("TSCATTER", "flat", "pl.put(a, index)", "zeros, with a written at `.flat[index]`")
TSCATTER_ROW = _entry(
    "TSCATTER_ROW", "row", "pl.put(a, index, axis=0)", "the same, at `[index[i, j], j]`", "TSCATTER"
)


def _indices(b: Builder, x: Any) -> ir.Tile:
    index = b.tile(x, "`index`")
    if index.dtype not in (I32, U32, I16, U16):
        raise b.error(f"indices are 16-bit or 32-bit integers, and this is {describe(index)}.")
    return index


def _by_row(b: Builder, axis: Any) -> bool:
    if axis is not None and (type(axis) is not int or axis != 0):
        raise b.error(f"`axis` must be None or 0, not {describe(axis)}.")
    return axis is not None


def _gather(b: Builder, instruction: Instruction, x: Any, y: Any) -> Any:
    [tile], index = tiles_for(b, instruction, x), _indices(b, y)
    options: dict[str, Any] = {"element_bytes": tile.dtype.size} if instruction is TGATHERB else {}
    result = b.new_tile(tile.dtype, index.shape, index.valid)
    return b.emit(instruction, [tile, index], result, **options)


spelled(pl.take)(
    lambda b, x, y, axis: _gather(b, TGATHER_ROW if _by_row(b, axis) else TGATHER, x, y)
)
spelled(pl.take_bytes)(lambda b, x, y: _gather(b, TGATHERB, x, y))


@spelled(pl.put)
def _put(b: Builder, x: Any, y: Any, shape: Any, axis: Any) -> Any:
    instruction = TSCATTER_ROW if _by_row(b, axis) else TSCATTER
    [tile], index = tiles_for(b, instruction, x), _indices(b, y)
    if index.shape != tile.shape:
        raise b.error(f"{describe(tile)} and its indices, {describe(index)}, must have one shape.")
    template = "the values are valid in {}x{}, but their indices only in {}x{}."
    b.check(
        within(b, tile.valid, index.valid), "out-of-bounds", template, *tile.valid, *index.valid
    )
    result = b.new_tile(tile.dtype, tile.shape if shape is None else b.tile_shape(shape))
    return b.emit(instruction, [tile, index], result)
