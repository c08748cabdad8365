"""Instructions that work on each element alone. One entry serves scalars and tiles."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import (
    Builder,
    common_type,
    describe,
    is_number,
    is_scalar,
    is_weak,
    type_of,
)
from aicore_sim.compiler.element_types import (
    BITS,
    BOOL,
    EVERY_TYPE,
    F16,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    I128,
    INTEGERS,
    NUMBERS,
    U8,
    U64,
    DType,
    promote,
)
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe

_ZERO_DIVISOR = "an integer is divided by zero."
_UNSATURATED_CASTS = {(F16, I8), (F16, U8), (F16, I16), (F32, I16), (I64, I32), (I32, I16)}


def lower_elementwise(lowering: Lowering, op: ir.Op) -> Reg | None:
    assert op.instruction.compute
    compute, result = functools.partial(op.instruction.compute, op), op.result
    if isinstance(result, ir.Value):
        return compute(*map(lowering.reg, op.operands))
    wide = [x for x in op.operands if isinstance(x, ir.Tile) and x.shape[1] != 1]
    lanes = lanes_for([result, *wide], result.shape[1])
    with lowering.over(result.valid, lanes) as (row, column):
        operands = [lowering.read(x, row, column, lanes) for x in op.operands]
        if op.instruction in (TDIV, TREM) and result.dtype.is_integer:
            zeros = operands[1].equals(0) & lowering.valid_lanes(result, column, lanes)
            with lowering.code.when(zeros.any(), rarely=True):
                template = f"in row {{0}} of the tile, {_ZERO_DIVISOR}"
                lowering.fail(op.place, "divide-by-zero", template, [row])
        lowering.write(result, row, column, compute(*operands))
    return None


def entry(
    mnemonic: str,
    types: tuple[DType, ...],
    compute: Callable[..., Reg],
    fold: Callable[..., Any] | None = None,
) -> Instruction:
    """An instruction whose elements are `compute(op, *operands)`, on the bits as they are."""
    return Instruction(
        mnemonic, Pipe.V, lower_elementwise, types, ("aiv",), True, compute=compute, fold=fold
    )


def arithmetic(
    mnemonic: str,
    types: tuple[DType, ...],
    formula: Callable[..., Reg],
    *spellings: Hashable,
    fold: Callable[..., Any] | None = None,
) -> Instruction:
    """An instruction on operands of one type. Its formula sees 16-bit floats as float32."""
    instruction = entry(mnemonic, types, lambda _, *x: numerics.in_float32(formula, *x), fold)
    spelled(*spellings)(lambda b, *operands: build(b, instruction, operands))
    return instruction


def build(b: Builder, instruction: Instruction, operands: Sequence[Any]) -> Any:
    dtype, weak = operand_type(b, instruction, operands)
    return emit(b, instruction, [adapted(b, x, dtype) for x in operands], dtype, weak)


def operand_type(
    b: Builder, instruction: Instruction, operands: Sequence[Any]
) -> tuple[DType, bool]:
    """The type that the operands are brought to, and whether it is weak."""
    tiles = [b.tile(x, "an operand that is not a number") for x in operands if not is_scalar(x)]
    if tiles:
        dtype, weak = tiles[0].dtype, False
        if other := next((tile for tile in tiles if tile.dtype is not dtype), None):
            raise b.error(
                f"the operands are {describe(tiles[0])} and {describe(other)}. The chip does not "
                "mix types: convert one with `pl.cast`."
            )
    else:
        dtype, weak = common_type(operands)
        if instruction.types == FLOATS and not dtype.is_float:
            dtype = F32
        elif dtype is BOOL and BOOL not in instruction.types:
            dtype = I64
    b.require_type(instruction, dtype)
    return dtype, weak


def adapted(b: Builder, x: Any, dtype: DType) -> Any:
    return x if isinstance(x, ir.Tile) else b.adapt(x, dtype)


def emit(
    b: Builder,
    instruction: Instruction,
    operands: Sequence[Any],
    dtype: DType,
    weak: bool = False,
    **options: Any,
) -> Any:
    """Emit with a result of this type: a scalar, or a tile if any operand is one."""
    tiles = [x for x in operands if isinstance(x, ir.Tile)]
    if not tiles:
        return b.emit(instruction, operands, ir.Value(dtype, weak), **options)
    (rows, valid_rows), (columns, valid_columns) = (_broadcast(b, tiles, axis) for axis in (0, 1))
    result = b.new_tile(dtype, (rows, columns), (valid_rows, valid_columns))
    return b.emit(instruction, operands, result, **options)


def _broadcast(b: Builder, tiles: list[ir.Tile], axis: int) -> tuple[int, ir.Index]:
    """The result's extent and valid extent."""
    extents = {tile.shape[axis] for tile in tiles} - {1}
    if len(extents) > 1:
        raise b.error(
            f"cannot combine {' and '.join(map(describe, tiles))}. Their shapes must be equal, "
            "except where one has a single row or column."
        )
    extent = extents.pop() if extents else 1
    valid = (b.add(0, t.valid[axis], 1 if t.shape[axis] == extent else extent) for t in tiles)
    return extent, functools.reduce(b.smaller, valid)


def _exact_type(scalars: Sequence[Any]) -> DType:
    """A type in which these compare as the numbers that they are."""
    dtype, _ = common_type(scalars)
    if dtype.is_float:
        return dtype
    if all(dtype.holds(x) if is_number(x) else x.dtype is dtype for x in scalars):
        return dtype
    dtype = promote(map(type_of, scalars))
    return I128 if dtype is U64 and any(type_of(x).is_signed for x in scalars) else dtype


def _shift_scalar(shift: Callable[[Reg, Any], Reg]) -> Callable[[Reg, Reg], Reg]:
    """As in numpy, a count that is negative or past the width shifts every bit out."""

    def formula(x: Reg, count: Reg) -> Reg:
        last = x.dtype.bits - 1
        return (count.bits() <= last).select(shift(x, count & last), shift(shift(x, last), 1))

    return formula


def _shift_tile(shift: Callable[[Reg, Any], Reg]) -> Callable[[Reg, Reg], Reg]:
    return lambda x, count: shift(x, count & x.dtype.bits - 1)


TADD = arithmetic("TADD", NUMBERS, operator.add, operator.add, fold=operator.add)
TSUB = arithmetic("TSUB", NUMBERS, operator.sub, operator.sub, fold=operator.sub)
TMUL = arithmetic("TMUL", NUMBERS, operator.mul, operator.mul, fold=operator.mul)
TDIV = arithmetic("TDIV", NUMBERS, numerics.divide, fold=operator.truediv)
TREM = arithmetic("TREM", NUMBERS, numerics.remainder, fold=operator.mod)
TMAX = arithmetic("TMAX", NUMBERS, numerics.maximum, pl.maximum, fold=max)
TMIN = arithmetic("TMIN", NUMBERS, numerics.minimum, pl.minimum, fold=min)
TNEG = arithmetic("TNEG", NUMBERS, operator.neg, operator.neg, fold=operator.neg)
TABS = arithmetic("TABS", NUMBERS, numerics.absolute, pl.abs, fold=abs)
TEXP = arithmetic("TEXP", FLOATS, numerics.exp, pl.exp)
TSQRT = arithmetic("TSQRT", FLOATS, lambda x: x.intrinsic("sqrt"), pl.sqrt, fold=math.sqrt)
TAND = arithmetic("TAND", BITS, operator.and_, operator.and_, fold=operator.and_)
TOR = arithmetic("TOR", BITS, operator.or_, operator.or_, fold=operator.or_)
TXOR = arithmetic("TXOR", BITS, operator.xor, operator.xor, fold=operator.xor)
TNOT = arithmetic("TNOT", BITS, operator.invert, operator.invert)
TSHL = arithmetic("TSHL", INTEGERS, _shift_tile(operator.lshift))
TSHR = arithmetic("TSHR", INTEGERS, _shift_tile(operator.rshift))
FLOOR_DIVIDE = arithmetic("floor_divide", NUMBERS, numerics.floor_divide, fold=operator.floordiv)
SHIFT_LEFT = arithmetic(
    "shift_left", INTEGERS, _shift_scalar(operator.lshift), fold=lambda x, n: x << min(n, 64)
)
SHIFT_RIGHT = arithmetic(
    "shift_right", INTEGERS, _shift_scalar(operator.rshift), fold=operator.rshift
)

_COMPARISONS: dict[str, tuple[Callable[..., Any], Callable[..., Reg]]] = {
    "EQ": (operator.eq, Reg.equals),
    "NE": (operator.ne, Reg.differs),
    "LT": (operator.lt, operator.lt),
    "LE": (operator.le, operator.le),
    "GT": (operator.gt, operator.gt),
    "GE": (operator.ge, operator.ge),
}
TCMP = entry(
    "TCMP",
    EVERY_TYPE,
    lambda op, *x: numerics.in_float32(_COMPARISONS[op.options["test"]][1], *x),
    lambda x, y, test: _COMPARISONS[test][0](x, y),
)
TSEL = entry("TSEL", EVERY_TYPE, lambda _, mask, x, y: mask.select(x, y))
TCVT = entry(
    "TCVT",
    EVERY_TYPE,
    lambda op, x: numerics.convert(x, op.result.dtype, **op.options),
    lambda x: x,
)


def _compare(b: Builder, *operands: Any, test: str) -> Any:
    if all(map(is_scalar, operands)):
        dtype = _exact_type(operands)
        converted = [
            x if type_of(x) is dtype and not is_number(x) else b.convert(x, dtype) for x in operands
        ]
    else:
        dtype, _ = operand_type(b, TCMP, operands)
        converted = [adapted(b, x, dtype) for x in operands]
    return emit(b, TCMP, converted, BOOL, test=test)


for _test, (_spelling, _) in _COMPARISONS.items():
    spelled(_spelling)(functools.partial(_compare, test=_test))


def _divide(b: Builder, x: Any, y: Any, *, on_scalars: Instruction, on_tiles: Instruction) -> Any:
    dtype, weak = operand_type(b, on_tiles, [x, y])
    if is_scalar(x) and is_scalar(y):
        if dtype.is_integer:
            b.check(b.apply(operator.ne, y, 0), "divide-by-zero", _ZERO_DIVISOR)
            dtype = F32 if on_scalars is TDIV else dtype
        return emit(b, on_scalars, [b.adapt(x, dtype), b.adapt(y, dtype)], dtype, weak)
    if on_scalars is FLOOR_DIVIDE and dtype.is_float:
        raise b.error('float tiles have no `//`. Use `pl.cast(a / b, np.float32, "floor")`.')
    if on_tiles is TDIV and dtype.is_integer and b.settings.chip.isa == "a2a3":
        raise b.error(f"{b.settings.chip.name} cannot divide integer tiles. Cast them to float32.")
    return build(b, on_tiles, [x, y])


def _shift(b: Builder, x: Any, y: Any, *, on_scalars: Instruction, on_tiles: Instruction) -> Any:
    return build(b, on_scalars if is_scalar(x) and is_scalar(y) else on_tiles, [x, y])


# Scalars follow Python here, and tiles follow the chip.
spelled(operator.truediv)(functools.partial(_divide, on_scalars=TDIV, on_tiles=TDIV))
spelled(operator.floordiv)(functools.partial(_divide, on_scalars=FLOOR_DIVIDE, on_tiles=TDIV))
spelled(operator.mod)(functools.partial(_divide, on_scalars=TREM, on_tiles=TREM))
spelled(operator.lshift)(functools.partial(_shift, on_scalars=SHIFT_LEFT, on_tiles=TSHL))
spelled(operator.rshift)(functools.partial(_shift, on_scalars=SHIFT_RIGHT, on_tiles=TSHR))


@spelled(operator.pos)
def _positive(b: Builder, x: Any) -> Any:
    return build(b, TMUL, [x, 1])


@spelled(abs)
def _absolute(b: Builder, x: Any) -> Any:
    return build(b, TABS, [x])


@spelled(operator.pow)
def _power(b: Builder, base: Any, exponent: Any) -> Any:
    exponent = b.static(exponent, "an exponent")
    if exponent == 0.5:
        return build(b, TSQRT, [base])
    if not is_number(exponent) or not 0 <= exponent <= 64 or exponent % 1:
        raise b.error(f"an exponent must be 0.5 or a whole number to 64, not {describe(exponent)}.")
    base = build(b, TMUL, [base, 1.0]) if isinstance(exponent, float) else base
    result = base if exponent else _select(b, True, 1, base)
    for digit in f"{int(exponent):b}"[1:]:
        result = build(b, TMUL, [result, result])
        result = build(b, TMUL, [result, base]) if digit == "1" else result
    return result


def _extreme(instruction: Instruction) -> Callable[..., Any]:
    """Python's `min` or `max`, which never narrows an integer."""

    def of_two(b: Builder, *pair: Any) -> Any:
        dtype = _exact_type([b.scalar(x, "an argument of `min` or `max`") for x in pair])
        dtype = I64 if dtype in (BOOL, I128) else dtype
        weak = all(map(is_weak, pair))
        return emit(b, instruction, [b.adapt(x, dtype) for x in pair], dtype, weak)

    def of_many(b: Builder, first: Any, *others: Any) -> Any:
        items = first if isinstance(first, tuple) and not others else (first, *others)
        b.scalar(items[0], "an argument of `min` or `max`")
        return functools.reduce(functools.partial(of_two, b), items)

    return of_many


spelled(min)(_extreme(TMIN))
spelled(max)(_extreme(TMAX))


@spelled(divmod)
def _divmod(b: Builder, x: Any, y: Any) -> tuple[Any, Any]:
    x, y = (b.scalar(item, "an argument of `divmod`") for item in (x, y))
    return b.apply(operator.floordiv, x, y), b.apply(operator.mod, x, y)


@spelled(pl.select)
def _select(b: Builder, comparison: Any, if_true: Any, if_false: Any) -> Any:
    if not isinstance(comparison, ir.Tile | ir.Value | bool) or type_of(comparison) is not BOOL:
        raise b.error(
            f"`pl.select` chooses by a comparison, such as `x != 0`, not by {describe(comparison)}."
        )
    dtype, weak = operand_type(b, TSEL, [if_true, if_false])
    choices = [adapted(b, x, dtype) for x in (if_true, if_false)]
    return emit(b, TSEL, [adapted(b, comparison, BOOL), *choices], dtype, weak)


@spelled(pl.cast)
def _cast(b: Builder, x: Any, dtype: Any, mode: Any, saturate: Any) -> Any:
    target = b.dtype(dtype)
    b.choice(mode, "`mode`", (None, *numerics.ROUNDING_MODES))
    b.choice(saturate, "`saturate`", (None, True, False))
    x = b.convert(x, type_of(x)) if is_scalar(x) else b.tile(x, "what `pl.cast` converts")
    if x.dtype is target and mode is None:
        return x
    if saturate is None:
        saturate = (x.dtype, target) not in _UNSATURATED_CASTS
    return emit(b, TCVT, [x], target, mode=mode, saturate=saturate)
