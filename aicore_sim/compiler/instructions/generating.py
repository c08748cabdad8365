"""Instructions that make a tile from scalars."""

import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import I32, I64, NUMBERS, U32, U64
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

# Philox 4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_PHILOX_ROUNDS, _PHILOX_WORDS = 10, 4


def _lower_arange(lowering: Lowering, op: ir.Op) -> None:
    result, step = op.result, -1 if op.options.get("descending") else 1
    lanes = lanes_for([result], result.shape[1])
    first = lowering.code.vector(range(0, lanes * step, step), I64) + lowering.reg(op.operands[0])
    with lowering.over(result.shape, lanes) as (row, column):
        lowering.write(result, row, column, numerics.convert(first + column * step, result.dtype))


def _lower_triangle(lowering: Lowering, op: ir.Op) -> None:
    code, result, (diagonal,) = lowering.code, op.result, op.operands
    lanes, (rows, columns) = lanes_for([result], result.shape[1]), result.shape
    inside = operator.ge if op.options.get("upper") else operator.le
    given = lowering.reg(diagonal)  # clamped, so that the distances below fit 32 bits
    offset = numerics.maximum(numerics.minimum(given, given.like(columns)), given.like(-rows))
    with lowering.over(result.shape, lanes) as (row, column):
        ones = inside(code.vector(range(lanes), I32), (offset + row - column).to(I32))
        lowering.write(result, row, column, ones.select(code.constant(1, result.dtype), 0))


def _lower_random(lowering: Lowering, op: ir.Op) -> None:
    """Each lane makes one block of four words. They are kept in 64 bits, for the multiplies."""
    code, result = lowering.code, op.result
    key, counter = (lowering.reg(x).to(U64) for x in op.operands)
    lanes = lanes_for([result], result.shape[1], 64) // _PHILOX_WORDS
    width = max(lanes, 2)  # one lane is no vector to LLVM
    with lowering.over(result.shape, lanes * _PHILOX_WORDS) as (row, column):
        first = ((row * result.shape[1] + column) / _PHILOX_WORDS).to(U64)
        block = code.vector(range(width), U64) + (counter + first)
        words, keys = [block, block >> 32, block.like(0), block.like(0)], [key, key >> 32]
        for _ in range(_PHILOX_ROUNDS):
            p, q = (
                (x & U32.highest) * m for x, m in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
            )
            words = [q >> 32 ^ words[1] ^ keys[0], q, p >> 32 ^ words[3] ^ keys[1], p]
            keys = [k + step for k, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
        low, high = (
            words[k].to(U32).shuffle(range(2 * width), words[k + 1].to(U32)) for k in (0, 2)
        )
        picks = [lane + word * width for lane in range(lanes) for word in range(_PHILOX_WORDS)]
        lowering.write(result, row, column, low.shuffle(picks, high))


def _form(usage: str, meaning: str) -> Form:
    return Form("Generating", usage, meaning)


TCI = Instruction(
    "TCI",
    Pipe.S,
    _lower_arange,
    NUMBERS,
    ("aiv",),
    form=_form("pl.arange(n, n + shape[1], dtype=dtype)", "one row that counts up from n, or down"),
)
TTRI = Instruction(
    "TTRI",
    Pipe.V,
    _lower_triangle,
    NUMBERS,
    ("aiv",),
    form=_form("pl.tri(shape, dtype, n)", "1 where j ≤ i + n (or, if upper, j ≥ i + n), else 0"),
)
TRANDOM = Instruction(
    "TRANDOM",
    Pipe.V,
    _lower_random,
    (U32,),
    ("aiv",),
    form=_form("pl.random(shape, m, n)", "random bits, from the key m and the counter n"),
)


@spelled(pl.arange)
def _arange(b: Builder, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop = (b.index(x, "a bound of `pl.arange`") for x in (start, stop))
    if type(step) is not int or step not in (1, -1):
        raise b.error(f"`pl.arange` counts by 1 or -1, not {describe(step)}. Multiply its result.")
    length = b.static(b.apply(operator.sub, stop, start), "the length of `pl.arange`") * step
    result = b.new_tile(b.dtype(dtype), b.tile_shape(max(length, 0)))
    b.require_type(TCI, result.dtype)
    return b.emit(TCI, [start], result, descending=step < 0)


@spelled(pl.tri)
def _tri(b: Builder, shape: Any, dtype: Any, diagonal: Any, upper: Any) -> Any:
    result = b.new_tile(b.dtype(dtype), b.tile_shape(shape))
    b.require_type(TTRI, result.dtype)
    upper = b.choice(upper, "`upper`", (True, False))
    return b.emit(TTRI, [b.index(diagonal, "`diagonal`")], result, upper=upper)


@spelled(pl.random)
def _random(b: Builder, shape: Any, key: Any, counter: Any) -> Any:
    result = b.new_tile(U32, b.tile_shape(shape))
    if not result.shape[1] or result.shape[1] % _PHILOX_WORDS:
        raise b.error(f"`pl.random` fills columns in fours, so it cannot make {describe(result)}.")
    return b.emit(TRANDOM, [b.index(key, "`key`"), b.index(counter, "`counter`")], result)
