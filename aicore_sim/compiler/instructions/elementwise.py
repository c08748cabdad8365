"""Instructions that work on each element alone. One entry serves scalars and tiles."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, logarithms, numerics
from aicore_sim.compiler.broadcasting import (
    ZERO_DIVISOR,
    adapted,
    arithmetic,
    build,
    emit,
    entry,
    lanes_of,
    lower_elementwise,
    operand_type,
    variants,
)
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
    F64,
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
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import Form, Instruction, spelled

_UNSATURATED_CASTS = {(F16, I8), (F16, U8), (F16, I16), (F32, I16), (I64, I32), (I32, I16)}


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


def relu(x: Reg) -> Reg:
    return numerics.maximum(x, x.like(0))


def _lower_power(lowering: Lowering, op: ir.Op) -> Reg | None:
    """A row's logarithms, and then its powers: the processor overlaps short loops far better."""
    code, (base, exponent), result = lowering.code, op.operands, op.result
    if not isinstance(base, ir.Tile) or base.shape[1] == 1:
        return lower_elementwise(lowering, op)
    lanes, saved = lanes_of(op), lowering.core_field("scratch")
    rows, columns = map(lowering.reg, result.valid)
    with code.loop(rows) as row:
        with code.loop(columns, lanes) as column:
            a = numerics.widen(lowering.read(base, row, column, lanes))
            code.store(saved + column * F64.size, logarithms.log2_of_size(a))
        with code.loop(columns, lanes) as column:
            a, b = (lowering.read(x, row, column, lanes) for x in (base, exponent))
            log2 = code.load(saved + column * F64.size, F64, lanes)
            lowering.write(result, row, column, numerics.in_float32(logarithms.power, a, b, log2))
    return None


def _binary(usage: str, meaning: str) -> Form:
    return Form("Binary", usage, meaning)


def _unary(
    name: str, types: tuple[DType, ...], formula: Any, meaning: str, fold: Any = None, **fields: Any
) -> Any:
    form = Form("Unary", f"pl.{name}(a)", meaning)
    mnemonic = "TRECIP" if name == "reciprocal" else f"T{name.upper()}"
    return arithmetic(mnemonic, types, formula, getattr(pl, name), fold=fold, form=form, **fields)


def _operator(
    mnemonic: str, types: tuple[DType, ...], function: Any, form: Form, commutes: bool = False
) -> Instruction:
    return arithmetic(
        mnemonic, types, function, function, fold=function, form=form, commutes=commutes
    )


TADD = _operator("TADD", NUMBERS, operator.add, _binary("a + b", "the sum"), commutes=True)
TSUB = _operator("TSUB", NUMBERS, operator.sub, _binary("a - b", "the difference"))
TMUL = _operator("TMUL", NUMBERS, operator.mul, _binary("a * b", "the product"), commutes=True)
TDIV = arithmetic(
    "TDIV",
    NUMBERS,
    numerics.divide,
    fold=operator.truediv,
    divides=True,
    form=_binary("a / b", "the quotient; integers truncate"),
    a2a3_lacks=INTEGERS,
)
TMAX = arithmetic(
    "TMAX",
    NUMBERS,
    numerics.maximum,
    pl.maximum,
    fold=max,
    commutes=True,
    form=_binary("pl.maximum(a, b)", "the larger"),
)
TMIN = arithmetic(
    "TMIN",
    NUMBERS,
    numerics.minimum,
    pl.minimum,
    fold=min,
    commutes=True,
    form=_binary("pl.minimum(a, b)", "the smaller"),
)
TREM = arithmetic(
    "TREM",
    NUMBERS,
    numerics.remainder,
    fold=operator.mod,
    divides=True,
    form=_binary("a % b", "the remainder, signed like b"),
)
TFMOD = arithmetic(
    "TFMOD",
    NUMBERS,
    numerics.truncated_remainder,
    divides=True,
    form=_binary("pl.fmod(a, b)", "the remainder, signed like a"),
)
TPOW = arithmetic(
    "TPOW",
    FLOATS,
    logarithms.power,
    pl.power,
    lower=_lower_power,
    long_in=FLOATS,
    form=_binary("pl.power(a, b)", "a to the power b"),
)
TPRELU = arithmetic(
    "TPRELU",
    NUMBERS,
    lambda x, slope: (x > 0).select(x, x * slope),
    pl.leaky_relu,
    form=_binary("pl.leaky_relu(a, b)", "a if a > 0, else a · b"),
)

TAND = _operator("TAND", BITS, operator.and_, Form("Bitwise", "a & b", "and"), commutes=True)
TOR = _operator("TOR", BITS, operator.or_, Form("Bitwise", "a | b", "or"), commutes=True)
TXOR = _operator(
    "TXOR", BITS, operator.xor, Form("Bitwise", "a ^ b", "exclusive or"), commutes=True
)
TNOT = arithmetic("TNOT", BITS, operator.invert, operator.invert, form=Form("Bitwise", "~a", "not"))
TSHL = arithmetic(
    "TSHL",
    INTEGERS,
    _shift_tile(operator.lshift),
    form=Form("Bitwise", "a << b", "shifted by b modulo the width"),
)
TSHR = arithmetic(
    "TSHR",
    INTEGERS,
    _shift_tile(operator.rshift),
    form=Form("Bitwise", "a >> b", "shifted by b modulo the width, keeping any sign"),
)

TNEG = _operator("TNEG", NUMBERS, operator.neg, Form("Unary", "-a", "the negative"))
TABS = _unary("abs", NUMBERS, numerics.absolute, "the magnitude", abs)
TEXP = _unary("exp", FLOATS, numerics.exp, "e to the power a", long_in=(F16,))
TLOG = _unary(
    "log",
    FLOATS,
    logarithms.log,
    "the natural logarithm",
    for_float16=logarithms.log_of_float16,
    long_in=FLOATS,
)
TSQRT = _unary("sqrt", FLOATS, lambda x: x.intrinsic("sqrt"), "√a", math.sqrt)
TRSQRT = _unary("rsqrt", FLOATS, lambda x: x.like(1) / x.intrinsic("sqrt"), "1 / √a")
TRECIP = _unary("reciprocal", FLOATS, lambda x: x.like(1) / x, "1 / a")
TRELU = _unary("relu", NUMBERS, relu, "the larger of a and 0")

for _base in (TADD, TSUB, TMUL, TDIV, TMAX, TMIN):
    _name = _base.mnemonic[1:]
    variants(_base, s=f"T{_name}S", column=f"TROWEXPAND{_name}", row=f"TCOLEXPAND{_name}")
for _base in (TREM, TFMOD, TPOW, TAND, TOR, TXOR, TSHL, TSHR):
    variants(_base, s=f"{_base.mnemonic}S")
variants(TPRELU, s="TLRELU")

# What an atomic store or scatter does with the element that it finds.
ATOMIC_STEPS = {"add": TADD, "max": TMAX, "min": TMIN}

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
    form=Form("Predicate", "a < b", "a mask; also `==`, `!=`, `<=`, `>` and `>=`"),
)
TSEL = entry(
    "TSEL",
    EVERY_TYPE,
    lambda _, mask, x, y: mask.select(x, y),
    form=Form("Predicate", "pl.select(mask, a, b)", "a where the mask is set, else b"),
)
variants(TCMP, s="TCMPS")
variants(TSEL, s="TSELS")
TCVT = entry(
    "TCVT",
    EVERY_TYPE,
    lambda op, x: numerics.convert(x, op.result.dtype, **op.options),
    lambda x: x,
    form=Form("Unary", "pl.cast(a, dtype, mode, saturate)", "a in another type"),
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
        if dtype is I32 and test != "EQ":  # its instruction tests equality, whatever is asked
            b.require_a5("comparison of int32 tiles except `==`")
    return emit(b, TCMP, converted, BOOL, test=test)


for _test, (_spelling, _) in _COMPARISONS.items():
    spelled(_spelling)(functools.partial(_compare, test=_test))


def _divide(b: Builder, x: Any, y: Any, *, on_scalars: Instruction, on_tiles: Instruction) -> Any:
    dtype, weak = operand_type(b, on_tiles, [x, y])
    if is_scalar(x) and is_scalar(y):
        if dtype.is_integer:
            b.check(b.apply(operator.ne, y, 0), "divide-by-zero", ZERO_DIVISOR)
            dtype = F32 if on_scalars is TDIV else dtype
        return emit(b, on_scalars, [b.adapt(x, dtype), b.adapt(y, dtype)], dtype, weak)
    if on_scalars is FLOOR_DIVIDE and dtype.is_float:
        raise b.error('float tiles have no `//`. Use `pl.cast(a / b, np.float32, "floor")`.')
    return build(b, on_tiles, [x, y])


def _shift(b: Builder, x: Any, y: Any, *, on_scalars: Instruction, on_tiles: Instruction) -> Any:
    return build(b, on_scalars if is_scalar(x) and is_scalar(y) else on_tiles, [x, y])


# Scalars follow Python here, and tiles follow the chip.
spelled(operator.truediv)(functools.partial(_divide, on_scalars=TDIV, on_tiles=TDIV))
spelled(operator.floordiv)(functools.partial(_divide, on_scalars=FLOOR_DIVIDE, on_tiles=TDIV))
spelled(operator.mod)(functools.partial(_divide, on_scalars=TREM, on_tiles=TREM))
spelled(pl.fmod)(functools.partial(_divide, on_scalars=TFMOD, on_tiles=TFMOD))
spelled(operator.lshift)(functools.partial(_shift, on_scalars=SHIFT_LEFT, on_tiles=TSHL))
spelled(operator.rshift)(functools.partial(_shift, on_scalars=SHIFT_RIGHT, on_tiles=TSHR))


@spelled(operator.pos)
def _positive(b: Builder, x: Any) -> Any:
    return build(b, TMUL, [x, 1])


@spelled(abs)
def _absolute(b: Builder, x: Any) -> Any:
    return build(b, TABS, [x])


def _unchanged(b: Builder, x: Any) -> Any:
    """`x` as a result, which must not show later writes to a buffer."""
    return b.apply(pl.copy, x) if ir.is_buffer_view(x) else x


@spelled(operator.pow)
def _power(b: Builder, base: Any, exponent: Any) -> Any:
    if not any(type_of(x).is_float for x in (base, exponent) if is_scalar(x) or type(x) is ir.Tile):
        exponent = b.static(exponent, "the exponent of an integer")
        if not is_number(exponent) or exponent not in range(65):
            raise b.error(f"an integer's exponent must be 0 to 64, not {describe(exponent)}.")
    if exponent == 0.5:
        return build(b, TSQRT, [base])
    if not is_number(exponent) or not 0 <= exponent <= 64 or exponent % 1:
        return build(b, TPOW, [base, exponent])
    base = build(b, TMUL, [base, 1.0]) if isinstance(exponent, float) else base
    result = base if exponent else _select(b, True, 1, base)
    for digit in f"{int(exponent):b}"[1:]:
        result = build(b, TMUL, [result, result])
        result = build(b, TMUL, [result, base]) if digit == "1" else result
    return _unchanged(b, result)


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
        return _unchanged(b, x)
    if saturate is None:
        saturate = (x.dtype, target) not in _UNSATURATED_CASTS
    return emit(b, TCVT, [x], target, mode=mode, saturate=saturate)
