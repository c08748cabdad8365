"""Instructions that fill, copy and rearrange tiles on the chip."""

import math
import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import BOOL, E4M3, LARGEST_FINITE, DType
from aicore_sim.compiler.instructions.views import full_key, slice_bounds, wrapped_index
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe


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
    # A block must fit the registers, and only AVX-512 zips 16 narrow lanes in one instruction.
    is_wide = source.dtype.size == 2 and "avx512f" in lowering.code.module.features
    side = math.gcd(*source.shape, 16 if is_wide else 8)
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
    if across != 1 or target.dtype is BOOL:
        with lowering.over(target.valid, 1) as (row, column):
            value = lowering.read(source, top + row * down, left + column * across, 1)
            lowering.write(target, row, column, value)
        return
    run = lowering.reg(target.valid[1]) * target.dtype.size
    with code.loop(lowering.reg(target.valid[0])) as row:
        first = lowering.address(source, top + row * down, left)
        code.copy_bytes(lowering.address(target, row), first, run)


def _lower_element(lowering: Lowering, op: ir.Op) -> Reg:
    tile, row, column = op.operands
    return lowering.read(tile, lowering.reg(row), lowering.reg(column), 1)


TEXPANDS = Instruction(
    "TEXPANDS",
    Pipe.V,
    lambda low, op: fill(low, op.result, *op.operands),
    form=Form("Generating", "pl.full(shape, s, dtype)", "s in every element"),
)
TMOV = Instruction(
    "TMOV",
    Pipe.V,
    _lower_move,
    in_place=True,
    form=Form("Movement", "pl.copy(a)", "a copy; also each move between a cube core's memories"),
)
TTRANS = Instruction(
    "TTRANS",
    Pipe.V,
    _lower_transpose,
    form=Form("Movement", "pl.transpose(a)", "rows and columns exchanged"),
)
TEXTRACT = Instruction(
    "TEXTRACT",
    Pipe.V,
    _lower_extract,
    form=Form("Movement", "pl.extract(a, (m, n), shape)", "the window at row m, column n"),
)
TILE_ELEMENT = Instruction("tile_element", Pipe.S, _lower_element, cores=("aiv",))


def moved(b: Builder, tile: ir.Tile, memory: ir.Memory) -> ir.Tile:
    """The tile in this memory, copied if it is in another."""
    if tile.storage.memory == memory:
        return tile
    result = b.new_tile(tile.dtype, tile.shape, tile.valid, memory)
    result.storage.name = tile.storage.name
    b.emit(TMOV, [tile], result)
    return result


def pad_value(b: Builder, x: Any, dtype: DType) -> ir.Value:
    if isinstance(x, str):
        top = LARGEST_FINITE[dtype] if dtype is E4M3 else math.inf
        lowest, highest = (-top, top) if dtype.is_float else (dtype.lowest, dtype.highest)
        named = {"zero": 0, "max": highest, "min": lowest}
        x = named[b.choice(x, "padding that is not a number", tuple(named))]
    return b.convert(b.scalar(x, "the padding"), dtype)


@spelled(pl.copy)
def _copy(b: Builder, x: Any) -> Any:
    tile = b.tile(x, "the argument of `pl.copy`")
    return b.emit(TMOV, [tile], b.new_tile(tile.dtype, tile.shape, tile.valid))


@spelled(pl.extract)
def _extract(b: Builder, x: Any, at: Any, shape: Any) -> Any:
    starts = b.pair(at if isinstance(at, tuple) else (0, at), "`at`")
    if any(isinstance(start, int) and start < 0 for start in starts):
        raise b.error(f"`at` counts from the tile's first element, so it cannot be {starts}.")
    key = (slice(i, b.add(i, n)) for i, n in zip(starts, b.tile_shape(shape), strict=True))
    return index_tile(b, b.tile(x, "what `pl.extract` reads"), tuple(key))


@spelled(pl.with_valid)
def _with_valid(b: Builder, x: Any, valid: Any) -> ir.Tile:
    tile, counts = b.tile(x, "the first argument of `pl.with_valid`"), b.pair(valid, "`valid`")
    b.check(
        b.all_of(*(b.below(n, b.add(old, 1)) for n, old in zip(counts, tile.valid, strict=True))),
        "out-of-bounds",
        "`valid` is ({}, {}), which is not within the tile's valid region, {}x{}. "
        "Only `pl.fill_pad` enlarges that.",
        *counts,
        *tile.valid,
    )
    return ir.Tile(tile.storage, counts)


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
        facts = *at, *tile.valid
        b.check(b.all_of(*map(b.below, at, tile.shape)), "out-of-bounds", template, *facts)
        if tile.valid != tile.shape:
            b.check_valid(b.all_of(*map(b.below, at, tile.valid)), template, *facts)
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
    hint = " To keep a run-time number of rows or columns, use `pl.with_valid`."
    length = b.static(length, "the length of a tile's slice", hint)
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
