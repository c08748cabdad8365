"""Instructions that fill, copy and rearrange tiles on the chip."""

import math
import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.instructions.views import full_key, slice_bounds, wrapped_index
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering, lanes_for
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe

_TRANSPOSE_BLOCK = 8


def fill(lowering: Lowering, tile: ir.Tile, value: ir.Value) -> None:
    lanes = lanes_for([tile], tile.shape[1])
    values = lowering.reg(value).spread(lanes)
    with lowering.over(tile.shape, lanes) as (row, column):
        lowering.write(tile, row, column, values)


def _lower_move(lowering: Lowering, op: ir.Op) -> None:
    (source,), target = op.operands, op.result
    places = {(tile.storage.memory, tile.storage.address) for tile in (source, target)}
    in_buffer = any(isinstance(tile.storage, ir.Window) for tile in (source, target))
    if len(places) == 1 and source.storage not in lowering.forwarded and not in_buffer:
        return
    lanes = lanes_for([source, target], target.shape[1], VECTOR_BYTES // target.dtype.size)
    with lowering.over(target.valid, lanes) as (row, column):
        lowering.write(target, row, column, lowering.read(source, row, column, lanes))


def _lower_transpose(lowering: Lowering, op: ir.Op) -> None:
    (source,), target = op.operands, op.result
    side = math.gcd(*source.shape, _TRANSPOSE_BLOCK)
    half = side // 2
    zips = [[k // 2 + start + k % 2 * side for k in range(side)] for start in (0, half)]
    with lowering.over(target.valid, side, side) as (row, column):
        rows = [lowering.read(source, column + k, row, side) for k in range(side)]
        for _ in range(side.bit_length() - 1):  # zipping the two halves log2(side) times
            rows = [rows[k].shuffle(picks, rows[k + half]) for k in range(half) for picks in zips]
        for k, values in enumerate(rows):
            lowering.write(target, row + k, column, values)


def _lower_extract(lowering: Lowering, op: ir.Op) -> None:
    source, target, code = op.operands[0], op.result, lowering.code
    top, left = map(lowering.reg, op.operands[1:])
    down, across = op.options["steps"]
    run = lowering.reg(target.valid[1] if across == 1 else 1) * target.dtype.size
    with lowering.over((target.valid[0], 1 if across == 1 else target.valid[1]), 1) as (
        row,
        column,
    ):
        first = lowering.address(source, top + row * down, left + column * across)
        code.copy_bytes(lowering.address(target, row, column), first, run)


def _lower_element(lowering: Lowering, op: ir.Op) -> Reg:
    tile, row, column = op.operands
    return lowering.read(tile, lowering.reg(row), lowering.reg(column), 1)


TEXPANDS = Instruction("TEXPANDS", Pipe.V, lambda low, op: fill(low, op.result, *op.operands))
TMOV = Instruction("TMOV", Pipe.V, _lower_move, in_place=True)
TTRANS = Instruction("TTRANS", Pipe.V, _lower_transpose)
TEXTRACT = Instruction("TEXTRACT", Pipe.V, _lower_extract)
TILE_ELEMENT = Instruction("tile_element", Pipe.S, _lower_element, cores=("aiv",))


def moved(b: Builder, tile: ir.Tile, memory: ir.Memory) -> ir.Tile:
    """The tile in this memory, copied if it is in another."""
    if tile.storage.memory == memory:
        return tile
    result = b.new_tile(tile.dtype, tile.shape, tile.valid, memory)
    result.storage.name = tile.storage.name
    b.emit(TMOV, [tile], result)
    return result


@spelled(pl.full)
def _full(b: Builder, shape: Any, value: Any, dtype: Any) -> Any:
    tile = b.new_tile(b.dtype(dtype), b.tile_shape(shape))
    return b.emit(TEXPANDS, [b.convert(b.scalar(value, "`value`"), tile.dtype)], tile)


@spelled(pl.transpose, (ir.Tile, "T"))
def _transpose(b: Builder, x: Any) -> Any:
    tile = b.tile(x, "the argument of `pl.transpose`")
    return b.emit(TTRANS, [tile], b.new_tile(tile.dtype, tile.shape[::-1], tile.valid[::-1]))


@spelled((ir.Tile, "valid"))
def _valid(b: Builder, tile: ir.Tile) -> tuple[ir.Index, ir.Index]:
    return tile.valid


def index_tile(b: Builder, tile: ir.Tile, key: Any) -> Any:
    """An element, or a copy of a part."""
    items = full_key(b, tile, key)
    if None in items:
        raise b.error("tiles are always 2-D, so `None` cannot add an axis.")
    if not any(isinstance(item, slice) for item in items):
        at = [wrapped_index(b, *pair) for pair in zip(items, tile.shape, strict=True)]
        template = "element [{}, {}] is outside the tile's valid region, which is {}x{}."
        b.check(
            b.all_of(*map(b.below, at, tile.valid)), "out-of-bounds", template, *at, *tile.valid
        )
        return b.emit(TILE_ELEMENT, [tile, *at], ir.Value(tile.dtype))
    (top, down, rows, valid_rows), (left, across, columns, valid_columns) = (
        _window(b, tile, axis, item) for axis, item in enumerate(items)
    )
    result = b.new_tile(tile.dtype, (rows, columns), (valid_rows, valid_columns))
    return b.emit(TEXTRACT, [tile, top, left], result, steps=(down, across))


def _window(b: Builder, tile: ir.Tile, axis: int, item: Any) -> tuple[ir.Index, int, int, ir.Index]:
    """The start, step, extent and valid extent of what an index picks along one axis."""
    size = tile.shape[axis]
    if isinstance(item, slice):
        start, length, step = slice_bounds(b, item, size)
    else:
        start, length, step = wrapped_index(b, item, size), 1, 1
    length = b.static(length, "the length of a tile's slice")
    inside = 0 <= length <= size and b.below(start, size - length + 1)
    what = f"{('rows', 'columns')[axis]} {{}}:{{}} are outside the tile, which has {size}."
    b.check(inside, "out-of-bounds", what, start, b.add(start, length))
    length = max(length, 0)
    valid: Any = length
    if tile.valid[axis] != size:
        valid = b.apply(max, b.smaller(b.apply(operator.sub, tile.valid[axis], start), length), 0)
    if step != 1:
        valid = b.apply(operator.floordiv, b.add(valid, step - 1), step)
    return start, step, -(-length // step), valid
