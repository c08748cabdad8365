"""Sorting. A record is 8 bytes: a value, padded to 4 bytes with zeros, and then a uint32 index."""

import functools
import math
import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import FLOATS, I32, I64, U32, DType
from aicore_sim.compiler.instructions.operands import require_all_valid, tiles_for
from aicore_sim.compiler.llvm_text import Function, Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

RUN, _RECORD_BYTES, _BLOCK_UNIT, MOST_LISTS = 32, 8, 64, 4


def _keys(records: Reg, dtype: DType) -> Reg:
    """An int64 that is larger for the record that comes first. NaN comes last, and -0 is +0."""
    sign = 1 << dtype.bits - 1
    size, infinity = records & sign - 1, records.code.constant(math.inf, dtype).bits().to(I64)
    order = (size > infinity).select(I32.lowest, (records & sign).differs(0).select(-size, size))
    return order << 32 | (~records >> 32).to(U32).to(I64)


def _lower_sort32(lowering: Lowering, op: ir.Op) -> None:
    """A record's place is the number of records that come before it."""
    code, (tile, *index), dtype = lowering.code, op.operands, op.result.dtype
    saved_keys = lowering.core_field("scratch")
    saved_records, saved_places = saved_keys + RUN * 8, saved_keys + RUN * 16
    lanes = code.vector(range(RUN), I64)
    with lowering.over(tile.valid, RUN) as (row, column):
        numbers = lowering.read(index[0], row, column, RUN) if index else lanes + column
        records = numbers.to(I64) << 32 | lowering.read(tile, row, column, RUN).bits().to(I64)
        keys = _keys(records, dtype)
        code.store(saved_keys, keys)
        code.store(saved_records, records)
        places = code.variable(lanes.like(0))
        with code.loop(RUN) as k:
            rival = code.load(saved_keys + k * 8, I64) + (lanes > k).to(I64)  # even equals differ
            places.set(places.get() + (rival > keys).to(I64))
        code.store(saved_places, places.get() * _RECORD_BYTES)
        first = lowering.address(op.result, row) + column * _RECORD_BYTES
        with code.loop(RUN * 8, 8) as k:
            code.store(first + code.load(saved_places + k, I64), code.load(saved_records + k, I64))


def _merge_two(dtype: DType, code: Function, target: Reg, *lists: Reg) -> None:
    """`lists` is the address and bytes of each."""
    starts, ends = lists[::2], [lists[0] + lists[1], lists[2] + lists[3]]
    heads, out = [code.variable(start) for start in starts], code.variable(target)
    again = code.label()
    code.begin(again)
    x, y = (head.get() for head in heads)
    with code.when((x < ends[0]) & (y < ends[1])):
        first, second = code.load(x, I64), code.load(y, I64)
        takes_second = _keys(second, dtype) > _keys(first, dtype)
        code.store(out.get(), takes_second.select(second, first))
        out.set(out.get() + _RECORD_BYTES)
        step = takes_second.to(I64) * _RECORD_BYTES
        heads[0].set(x + _RECORD_BYTES - step)
        heads[1].set(y + step)
        code.jump(again)
    for head, end in zip((x, y), ends, strict=True):  # one of them is empty
        code.copy_bytes(out.get(), head, end - head)


def _merge(lowering: Lowering, dtype: DType, target: Reg, lists: list[tuple[Reg, Reg]]) -> None:
    body, spare = functools.partial(_merge_two, dtype), lowering.core_field("scratch")
    while len(lists) > 1:
        (x, y), lists = lists[:2], lists[2:]
        lowering.code.call_shared(f"merge_{dtype}", body, spare if lists else target, *x, *y)
        if lists:
            lists.append((spare, x[1] + y[1]))
            spare += x[1] + y[1]


def _lower_merge_lists(lowering: Lowering, op: ir.Op) -> None:
    dtype = op.result.dtype
    with lowering.code.loop(lowering.reg(op.result.valid[0])) as row:
        lists = [
            (lowering.address(x, row), lowering.reg(x.valid[1]) * dtype.size) for x in op.operands
        ]
        _merge(lowering, dtype, lowering.address(op.result, row), lists)


def _lower_merge_blocks(lowering: Lowering, op: ir.Op) -> None:
    (tile, block), dtype = op.operands, op.result.dtype
    with lowering.over(tile.valid, block * MOST_LISTS) as (row, column):
        size = lowering.reg(block * dtype.size)
        lists = [(lowering.address(tile, row, column + k * block), size) for k in range(MOST_LISTS)]
        _merge(lowering, dtype, lowering.address(op.result, row, column), lists)


def _entry(mnemonic: str, lower: Any, usage: str, meaning: str, bundle: bool) -> Instruction:
    form = Form("Sorting", usage, meaning, bundle)
    return Instruction(mnemonic, Pipe.V, lower, FLOATS, ("aiv",), form=form)


TSORT32 = _entry(
    "TSORT32", _lower_sort32, "pl.sort32(a, index)", "each run of 32 as records, descending", False
)
TMRGSORT = _entry(
    "TMRGSORT",
    _lower_merge_lists,
    "pl.merge_sorted(a, part)",
    "2 to 4 sorted lists of records, merged",
    True,
)
TMRGSORT_BLOCKS = _entry(
    "TMRGSORT_BLOCKS",
    _lower_merge_blocks,
    "pl.merge_blocks(a, n)",
    "every 4 blocks of n columns, merged",
    False,
)


def _require_multiple(b: Builder, tile: ir.Tile, unit: int, what: str) -> None:
    if tile.shape[1] % unit:
        raise b.error(
            f"{what} takes {unit} columns, and {describe(tile)} does not have a multiple of that. "
            'Widen it with `pl.fill_pad(tile, "min", shape)` before sorting.'
        )
    whole = b.apply(operator.eq, b.apply(operator.mod, tile.valid[1], unit), 0)
    template = f"{what} takes {unit} columns, and {{}} are valid. Pad with `pl.fill_pad`."
    b.check(whole, "out-of-bounds", template, tile.valid[1])


@spelled(pl.sort32)
def _sort32(b: Builder, x: Any, index: Any) -> Any:
    [tile] = operands = tiles_for(b, TSORT32, x)
    valid = tile.valid
    if index is not None:
        operands = [tile, b.tile(index, "`index`")]
        if index.dtype not in (I32, U32) or index.shape not in (tile.shape, (1, tile.shape[1])):
            raise b.error(
                f"`index` must be int32 or uint32, and one row or shaped like {describe(tile)}."
            )
        require_all_valid(b, index, "pl.sort32")
    _require_multiple(b, tile, RUN, "a run to sort")
    factor = _RECORD_BYTES // tile.dtype.size
    shape = tile.shape[0], tile.shape[1] * factor
    result = b.new_tile(tile.dtype, shape, (valid[0], b.add(0, valid[1], factor)))
    return b.emit(TSORT32, operands, result)


@spelled(pl.merge_sorted)
def _merge_sorted(b: Builder, lists: Any) -> Any:
    if not 2 <= len(lists) <= MOST_LISTS:
        raise b.error(f"`pl.merge_sorted` takes 2 to {MOST_LISTS} tiles, not {len(lists)}.")
    tiles = tiles_for(b, TMRGSORT, *lists)
    for tile in tiles:
        _require_multiple(b, tile, _RECORD_BYTES // tile.dtype.size, "a record")
        if tile.shape[0] != tiles[0].shape[0]:
            raise b.error(f"{describe(tiles[0])} and {describe(tile)} must have as many rows.")
    shape = tiles[0].shape[0], sum(tile.shape[1] for tile in tiles)
    rows = functools.reduce(b.smaller, (tile.valid[0] for tile in tiles))
    columns = functools.reduce(b.add, (tile.valid[1] for tile in tiles))
    return b.emit(TMRGSORT, tiles, b.new_tile(tiles[0].dtype, shape, (rows, columns)))


@spelled(pl.merge_blocks)
def _merge_blocks(b: Builder, x: Any, block: Any) -> Any:
    [tile], block = tiles_for(b, TMRGSORT_BLOCKS, x), b.static(b.index(block, "`block`"), "`block`")
    if block < 1 or block % _BLOCK_UNIT:
        raise b.error(f"a block's columns must be a multiple of {_BLOCK_UNIT}, not {block}.")
    _require_multiple(b, tile, block * MOST_LISTS, "a group of four blocks")
    return b.emit(TMRGSORT_BLOCKS, [tile, block], b.new_tile(tile.dtype, tile.shape, tile.valid))
