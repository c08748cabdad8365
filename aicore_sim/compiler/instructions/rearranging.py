"""Instructions that join, repeat, thin out and reshape tiles."""

import functools
import math
import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import BOOL, ELEMENTS, EVERY_TYPE, U8
from aicore_sim.compiler.instructions.operands import require_all_valid, tiles_for
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

# The chip's names for "one element of every `period`, at `phase`": (period, phase).
_PATTERNS = {
    "P0101": (2, 0),
    "P1010": (2, 1),
    "P0001": (4, 0),
    "P0010": (4, 1),
    "P0100": (4, 2),
    "P1000": (4, 3),
    "P1111": (1, 0),
}


def _lower_broadcast(lowering: Lowering, op: ir.Op) -> None:
    (source,), target = op.operands, op.result
    lanes = lanes_for([target], target.shape[1])
    with lowering.over(target.valid, lanes) as (row, column):
        lowering.write(target, row, column, lowering.read(source, row, column, lanes))


def _lower_insert(lowering: Lowering, op: ir.Op) -> None:
    whole, part, *at = op.operands
    lowering.copy_block(op.result, whole, whole.valid)
    lowering.copy_block(op.result, part, part.valid, at)


def _lower_concat(lowering: Lowering, op: ir.Op) -> None:
    (left, right), rows = op.operands, op.result.valid[0]
    lowering.copy_block(op.result, left, (rows, left.valid[1]))
    lowering.copy_block(op.result, right, (rows, right.valid[1]), (0, left.valid[1]))


def _lower_reinterpret(lowering: Lowering, op: ir.Op) -> None:
    code, (source,), target = lowering.code, op.operands, op.result
    bits = lowering.reg(source.valid[1]) * source.dtype.bits
    with code.loop(lowering.reg(source.valid[0])) as row:
        first = lowering.address(target, row)
        code.copy_bytes(first, lowering.address(source, row), (bits + 7) >> 3)
        if source.dtype is BOOL:  # the bits past the last valid column are cleared
            with code.when((bits & 7).differs(0)):
                last, kept = first + (bits >> 3), ((code.constant(1) << (bits & 7)) - 1).to(U8)
                code.store(last, code.load(last, U8) & kept)


def _lower_reshape(lowering: Lowering, op: ir.Op) -> None:
    """Copies the longest runs that cross the end of a row in neither shape."""
    (source,), target = op.operands, op.result
    run = max(math.gcd(source.shape[1], target.shape[1]), 1)
    with lowering.code.loop(math.prod(source.shape), run) as first:
        to, origin = (
            lowering.address(x, row := first / max(x.shape[1], 1), first - row * x.shape[1])
            for x in (target, source)
        )
        lowering.code.copy_bytes(to, origin, lowering.reg(run * source.dtype.size))


def _lower_thin_out(lowering: Lowering, op: ir.Op) -> None:
    (source,), (period, phase) = op.operands, op.options["pattern"]
    most = 2 * VECTOR_BYTES // source.dtype.size  # a shuffle takes two vectors
    lanes = max(lanes_for([source], source.shape[1], most), period)
    with lowering.over(op.result.valid, lanes // period) as (row, column):
        values = lowering.read(source, row, column * period, lanes)
        kept = values.shuffle(range(phase, lanes, period)) if period > 1 else values
        lowering.write(op.result, row, column, kept)


def _lower_zip(lowering: Lowering, op: ir.Op) -> None:
    """The first operand goes to the pattern's places, and the second, or zeros, to the others."""
    target, (period, phase) = op.result, op.options.get("pattern", (2, 0))
    lanes = max(lanes_for([target], target.shape[1]) // period, 1)
    width = max(lanes, 2)  # one lane is no vector to LLVM
    picks = [k + width * (place != phase) for k in range(lanes) for place in range(period)]
    with lowering.over(target.valid, lanes * period) as (row, column):
        sources = (lowering.read(x, row, column / period, lanes) for x in op.operands)
        first, *others = (values.spread(width) for values in sources)
        second = others[0] if others else first.like(0)
        lowering.write(target, row, column, first.shuffle(picks, second))


def _entry(mnemonic: str, lower: Any, *form: Any, **fields: Any) -> Instruction:
    defaults: dict[str, Any] = {"pipe": Pipe.V, "types": ELEMENTS, "cores": ("aiv",)}
    return Instruction(mnemonic, lower=lower, form=Form(*form), **defaults | fields)


TROWEXPAND = _entry(
    "TROWEXPAND",
    _lower_broadcast,
    "Broadcast",
    "pl.broadcast(column, shape)",
    "each element repeated along its row",
    types=EVERY_TYPE,
)
TCOLEXPAND = _entry(
    "TCOLEXPAND",
    _lower_broadcast,
    "Broadcast",
    "pl.broadcast(row, shape)",
    "each element repeated down its column",
    types=EVERY_TYPE,
)
TINSERT = _entry(
    "TINSERT",
    _lower_insert,
    "Movement",
    "pl.insert(a, part, (m, n))",
    "a, with part written at row m, column n",
    cores=("aiv", "aic"),
)
TCONCAT = _entry(
    "TCONCAT", _lower_concat, "Movement", "pl.concat(a, part)", "the valid columns side by side"
)
TRESHAPE = _entry(
    "TRESHAPE",
    _lower_reshape,
    "Movement",
    "pl.reshape(a, shape)",
    "the same elements in other rows",
    pipe=Pipe.S,
)
TRESHAPE_TYPE = _entry(
    "TRESHAPE_TYPE",
    _lower_reinterpret,
    "Movement",
    "pl.reinterpret(a, dtype)",
    "each row's bits as another type",
    False,
    pipe=Pipe.S,
    types=EVERY_TYPE,
)
TINTERLEAVE = _entry(
    "TINTERLEAVE", _lower_zip, "Movement", "pl.interleave(a, b)", "columns of a and b in turn"
)
TDEINTERLEAVE = _entry(
    "TDEINTERLEAVE",
    _lower_thin_out,
    "Movement",
    "pl.deinterleave(a)",
    "the even columns, and the odd",
    False,
)
TGATHER_PATTERN = _entry(
    "TGATHER_PATTERN",
    _lower_thin_out,
    "On-chip indexing",
    "pl.take_pattern(a, pattern)",
    "one of every 1, 2 or 4 columns",
    False,
)
TSCATTER_PATTERN = _entry(
    "TSCATTER_PATTERN",
    _lower_zip,
    "On-chip indexing",
    "pl.put_pattern(a, pattern)",
    "the columns spread out between zeros",
    False,
)


@spelled(pl.broadcast)
def _broadcast(b: Builder, x: Any, shape: Any) -> Any:
    tile, shape = b.tile(x, "what `pl.broadcast` repeats"), b.tile_shape(shape)
    if any(have not in (1, want) for have, want in zip(tile.shape, shape, strict=True)):
        raise b.error(f"only a single row or column repeats: {describe(tile)} cannot fill {shape}.")
    rows, columns = (
        b.add(0, valid, 1 if have == want else want)
        for valid, have, want in zip(tile.valid, tile.shape, shape, strict=True)
    )
    instruction = TROWEXPAND if tile.shape[1] == 1 else TCOLEXPAND
    return b.emit(instruction, [tile], b.new_tile(tile.dtype, shape, (rows, columns)))


@spelled(pl.insert)
def _insert(b: Builder, x: Any, y: Any, at: Any) -> Any:
    whole, part = tiles_for(b, TINSERT, x, y)
    starts = b.pair(at if isinstance(at, tuple) else (0, at), "`at`")
    inside = (
        b.all_of(
            b.apply(operator.ge, i, 0), b.apply(operator.le, i, b.apply(operator.sub, room, n))
        )
        for i, n, room in zip(starts, part.valid, whole.valid, strict=True)
    )
    template = "{}x{} elements at [{}, {}] reach outside the tile's valid region, which is {}x{}."
    b.check(b.all_of(*inside), "out-of-bounds", template, *part.valid, *starts, *whole.valid)
    result = b.new_tile(whole.dtype, whole.shape, whole.valid)
    return b.emit(TINSERT, [whole, part, *starts], result)


@spelled(pl.concat)
def _concat(b: Builder, x: Any, y: Any) -> Any:
    left, right = tiles_for(b, TCONCAT, x, y)
    if left.shape[0] != right.shape[0]:
        raise b.error(f"{describe(left)} and {describe(right)} must have as many rows.")
    shape = left.shape[0], left.shape[1] + right.shape[1]
    valid = b.smaller(left.valid[0], right.valid[0]), b.add(left.valid[1], right.valid[1])
    return b.emit(TCONCAT, [left, right], b.new_tile(left.dtype, shape, valid))


@spelled(pl.reshape)
def _reshape(b: Builder, x: Any, shape: Any) -> Any:
    [tile], shape = tiles_for(b, TRESHAPE, x), b.tile_shape(shape)
    if math.prod(shape) != math.prod(tile.shape):
        raise b.error(f"{describe(tile)} does not have {shape[0]}x{shape[1]} elements.")
    require_all_valid(b, tile, "pl.reshape")
    return b.emit(TRESHAPE, [tile], b.new_tile(tile.dtype, shape))


@spelled(pl.reinterpret)
def _reinterpret(b: Builder, x: Any, dtype: Any) -> Any:
    [tile], target = tiles_for(b, TRESHAPE_TYPE, x), b.dtype(dtype)
    spare = 7 if tile.dtype is BOOL and target is not BOOL else 0  # a mask's row is whole bytes
    columns, valid = (
        b.apply(operator.floordiv, b.add(spare, n, tile.dtype.bits), target.bits)
        for n in (tile.shape[1], tile.valid[1])
    )
    if columns * target.bits < tile.shape[1] * tile.dtype.bits:
        raise b.error(f"a row of {describe(tile)} is not a whole number of {target} elements.")
    result = b.new_tile(target, (tile.shape[0], columns), (tile.valid[0], valid))
    return b.emit(TRESHAPE_TYPE, [tile], result)


def _thinned(b: Builder, instruction: Instruction, x: Any, pattern: tuple[int, int]) -> Any:
    [tile], (period, phase) = tiles_for(b, instruction, x), pattern
    if tile.shape[1] % period:
        raise b.error(f"the columns of {describe(tile)} do not come in whole groups of {period}.")
    valid = b.apply(operator.floordiv, b.add(tile.valid[1], period - 1 - phase), period)
    shape = tile.shape[0], tile.shape[1] // period
    result = b.new_tile(tile.dtype, shape, (tile.valid[0], valid))
    return b.emit(instruction, [tile], result, pattern=pattern)


def _zipped(b: Builder, instruction: Instruction, *operands: Any, **options: Any) -> Any:
    tiles, (period, _) = tiles_for(b, instruction, *operands), options.get("pattern", (2, 0))
    if tiles[0].shape != tiles[-1].shape:
        raise b.error(f"{describe(tiles[0])} and {describe(tiles[-1])} must have one shape.")
    rows, columns = (functools.reduce(b.smaller, [t.valid[axis] for t in tiles]) for axis in (0, 1))
    shape = tiles[0].shape[0], tiles[0].shape[1] * period
    result = b.new_tile(tiles[0].dtype, shape, (rows, b.add(0, columns, period)))
    return b.emit(instruction, tiles, result, **options)


def _pattern(b: Builder, name: Any) -> tuple[int, int]:
    return _PATTERNS[b.choice(name, "`pattern`", tuple(_PATTERNS))]


spelled(pl.interleave)(lambda b, x, y: _zipped(b, TINTERLEAVE, x, y))
spelled(pl.deinterleave)(lambda b, x: tuple(_thinned(b, TDEINTERLEAVE, x, (2, k)) for k in (0, 1)))
spelled(pl.take_pattern)(lambda b, x, name: _thinned(b, TGATHER_PATTERN, x, _pattern(b, name)))
spelled(pl.put_pattern)(
    lambda b, x, name: _zipped(b, TSCATTER_PATTERN, x, pattern=_pattern(b, name))
)
