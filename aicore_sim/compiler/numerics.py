"""Arithmetic and conversions on any number of lanes.

All of it is plain IR: LLVM would turn `frem`, `llvm.exp`, `llvm.floor` and the 16-bit floats into
library calls on some processors, and kernels are linked against no library.
"""

import math
from collections.abc import Callable

from aicore_sim.compiler.element_types import (
    BF16,
    BOOL,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOAT8S,
    I32,
    I64,
    LARGEST_FINITE,
    U8,
    U16,
    U32,
    U64,
    UNSIGNED,
    DType,
)
from aicore_sim.compiler.llvm_text import Reg

ROUNDING_MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")

# Cephes' polynomial for (exp(r) - 1 - r) / r² where |r| <= ln(2) / 2, highest power first.
_EXP_TERMS = (1.98756915e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2, 0.16666665459, 0.5)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
# Bits of mantissa, the lowest normal exponent, and the bits of the largest finite number.
_FLOAT8_FORMATS = {E4M3: (3, -6, 0x7E), E5M2: (2, -14, 0x7B)}


def in_float32(compute: Callable[..., Reg], *operands: Reg) -> Reg:
    """Apply `compute`, with 16-bit floats widened for it and its result rounded back."""
    half = next((operand.dtype for operand in operands if operand.dtype.is_narrow), None)
    result = compute(*map(widen, operands))
    return _narrow_to_nearest(result, half) if half and result.dtype is F32 else result


def is_nan(x: Reg) -> Reg:
    return x.differs(x)


def absolute(x: Reg) -> Reg:
    return x.intrinsic("fabs") if x.dtype.is_float else (x < 0).select(-x, x)


def maximum(a: Reg, b: Reg) -> Reg:
    larger = (a > b).select(a, b)
    return _settle_ties(a, b, larger, a.bits() & b.bits()) if a.dtype.is_float else larger


def minimum(a: Reg, b: Reg) -> Reg:
    smaller = (a < b).select(a, b)
    return _settle_ties(a, b, smaller, a.bits() | b.bits()) if a.dtype.is_float else smaller


def _settle_ties(a: Reg, b: Reg, chosen: Reg, bits_if_equal: Reg) -> Reg:
    """A number beats NaN, and the sign decides between zeros."""
    return is_nan(b).select(a, a.equals(b).select(bits_if_equal.view(a.dtype), chosen))


def divide(a: Reg, b: Reg) -> Reg:
    """Integers truncate. The host must not trap, so a zero divisor gives an arbitrary number."""
    if a.dtype.is_float:
        return a / b
    negates = b.equals(-1) if a.dtype.is_signed else b.equals(0)
    divisor = (b.equals(0) | negates).select(1, b)
    if a.lanes > 1 and a.dtype.bits <= 32:  # exact, and no processor divides integer vectors
        quotient = (a.to(F64) / divisor.to(F64)).to(a.dtype)
    else:
        quotient = a / divisor
    return negates.select(-a, quotient)


def truncated_remainder(a: Reg, b: Reg) -> Reg:
    """C's `fmod`: the result has the sign of `a`."""
    if not a.dtype.is_float:
        return a - divide(a, b) * b
    # Long division in float64, 24 bits of the quotient at a time, so that every step is exact.
    code, divisor = a.code, absolute(b).to(F64)
    is_long = (absolute(a) * 2.0**-24 >= absolute(b)).any()
    scaled = code.variable(divisor * is_long.select(code.constant(2.0**264, F64), 1.0))
    rest = code.variable(absolute(a).to(F64))
    with code.loop(is_long.select(12, 1)):
        rest.set(rest.get() - round_to_whole(rest.get() / scaled.get(), "floor") * scaled.get())
        scaled.set(scaled.get() * 2.0**-24)
    unchanged = absolute(a) < absolute(b)
    return unchanged.select(a, rest.get().to(a.dtype).intrinsic("copysign", a))


def _signs_disagree(rest: Reg, b: Reg) -> Reg:
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def remainder(a: Reg, b: Reg) -> Reg:
    """Python's `%`: the result has the sign of `b`."""
    rest = truncated_remainder(a, b)
    rest = _signs_disagree(rest, b).select(rest + b, rest)
    return rest.intrinsic("copysign", b) if a.dtype.is_float else rest


def floor_divide(a: Reg, b: Reg) -> Reg:
    """Python's `//`."""
    rest = truncated_remainder(a, b)
    borrow = _signs_disagree(rest, b).to(a.dtype)
    if not a.dtype.is_float:
        return divide(a, b) - borrow
    quotient = round_to_whole((a - rest) / b - borrow, "rint").intrinsic("copysign", a / b)
    return b.equals(0).select(a / b, quotient)


def exp(x: Reg) -> Reg:
    """For float32, within two units in the last place."""
    vanishes = x < -104.0
    x = vanishes.select(0.0, (x > 89.0).select(89.0, x))
    shifter = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that in the low bits
    shifted = x.intrinsic("fmuladd", math.log2(math.e), shifter)
    twos = shifted - shifter
    r = twos.intrinsic("fmuladd", -_LN2_LOW, twos.intrinsic("fmuladd", -_LN2_HIGH, x))
    series = x.like(_EXP_TERMS[0])
    for term in (*_EXP_TERMS[1:], 1.0, 1.0):
        series = series.intrinsic("fmuladd", r, term)
    power = shifted.view(I32) - x.like(shifter).view(I32)
    return vanishes.select(0.0, times_power_of_two(series, power))


def times_power_of_two(x: Reg, power: Reg) -> Reg:
    if "avx512f" in x.code.module.features and x.lanes >= 16:  # one instruction, and no library
        name = f"llvm.ldexp.v{x.lanes}f32.v{x.lanes}i32"
        return x.code.call(name, [x, power], F32, x.lanes)
    # Two factors, as the power of two alone may be outside float32's range.
    for part in (power >> 1, power - (power >> 1)):
        x = x * ((part + 127) << 23).view(F32)
    return x


def round_to_whole(x: Reg, mode: str) -> Reg:
    size = absolute(x)
    whole_from = 2.0 ** (23 if x.dtype is F32 else 52)
    nearest = (size + whole_from) - whole_from
    down = nearest - (nearest > size).to(x.dtype)
    if mode == "rint":
        rounded = nearest
    elif mode == "trunc":
        rounded = down
    else:
        if mode == "round":
            away = size - down >= 0.5
        elif mode == "odd":
            away = (size > down) & round_to_whole(down * 0.5, "rint").equals(down * 0.5)
        else:
            away = (size > down) & (x < 0 if mode == "floor" else x > 0)
        rounded = down + away.to(x.dtype)
    return (size < whole_from).select(rounded.intrinsic("copysign", x), x)


def convert(x: Reg, dtype: DType, mode: str | None = None, saturate: bool = False) -> Reg:
    """Change type. The defaults are C's: floats truncate to integers, and integers wrap."""
    source = x.dtype
    if source is dtype:
        whole = mode and dtype is F32
        return round_to_whole(x, str(mode)) if whole else x
    x = widen(x)
    if dtype is BOOL:
        return x.differs(0)
    if dtype.is_float:
        mode = mode or "rint"
        if not source.is_float:
            x = _integer_to_float32(x, mode if dtype is F32 else "odd")
        if dtype is F32:
            return x
        if saturate:
            size, largest = absolute(x), x.like(LARGEST_FINITE[dtype])
            clamps = size > largest if dtype is E4M3 else (size > largest) & (size < math.inf)
            x = clamps.select(largest.intrinsic("copysign", x), x)
        return (_narrow_to_float8 if dtype in FLOAT8S else _narrow)(x, dtype, mode)
    if source.is_float:
        x = x if mode in (None, "trunc") else round_to_whole(x, str(mode))
        if saturate:
            return _clamp_to_integer(x, dtype)
        x = (absolute(x) < (math.inf if dtype.bits == 64 else 2.0**63)).select(x, 0.0)
        low_bits = _clamp_to_integer(x, I64).to(dtype)
        return (x > 0).select(_clamp_to_integer(x, U64), low_bits) if dtype is U64 else low_bits
    if saturate and source.lowest < dtype.lowest:
        x = maximum(x, x.like(dtype.lowest))
    if saturate and source.highest > dtype.highest:
        x = minimum(x, x.like(dtype.highest))
    return x.to(dtype)


def _clamp_to_integer(x: Reg, dtype: DType) -> Reg:
    too_high = x >= float(dtype.highest + 1)
    safe = (too_high | is_nan(x)).select(0.0, (x < dtype.lowest).select(dtype.lowest, x))
    return too_high.select(dtype.highest, safe.to(dtype))


def _integer_to_float32(x: Reg, mode: str) -> Reg:
    if mode == "rint" or x.dtype.bits <= 16:
        return x.to(F32)
    if x.dtype.bits == 64:
        # Fold the bits that float64 lacks into one, which keeps every later rounding right.
        folded = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
        x = (absolute(x).to(U64) < 1 << 53).select(x, folded)
    return _narrow(x.to(F64), F32, mode)


def _narrow(x: Reg, dtype: DType, mode: str) -> Reg:
    """Round to a smaller float type, by stepping from the nearest value where the mode differs."""
    nearest = _narrow_to_nearest(x, dtype)
    if mode == "rint":
        return nearest
    size, word = absolute(x), UNSIGNED[dtype.bits]

    def size_of(bits: Reg) -> Reg:
        return absolute(widen(bits.view(dtype)).to(x.dtype))

    down = nearest.bits() - (size_of(nearest.bits()) > size).to(word)
    inexact = size_of(down) < size
    if mode == "trunc":
        bits = down
    elif mode == "odd":
        bits = down | inexact.to(word)
    elif mode == "round":
        tie = (size - size_of(down)).equals(size_of(down + 1) - size)
        bits = tie.select(down + 1, nearest.bits())
    else:
        bits = down + (inexact & (x < 0 if mode == "floor" else x > 0)).to(word)
    return bits.view(dtype)


def _narrow_to_float8(x: Reg, dtype: DType, mode: str) -> Reg:
    """Counts the steps of the result's own spacing. Past the largest come infinity, else NaN."""
    mantissa, lowest, largest = _FLOAT8_FORMATS[dtype]
    size = absolute(x)
    exponent = maximum(size.view(I32) >> 23, x.view(I32).like(127 + lowest))
    scale = ((-exponent + (254 + mantissa)) << 23).view(F32)
    steps = absolute(round_to_whole((size < math.inf).select(x, 0.0) * scale, mode)).to(I32)
    code = ((exponent - (127 + lowest)) << mantissa) + steps
    overflow = code.like(largest + 1)
    if mode not in ("rint", "round"):
        inward = {"floor": x > 0, "ceil": x < 0}.get(mode, size > 0)
        overflow = (inward & (size < math.inf)).select(largest, overflow)
    code = is_nan(x).select(0x7F, (code > largest).select(overflow, code))
    return (code.to(U8) | (x.bits() >> 31 << 7).to(U8)).view(dtype)


def _converts_float16(x: Reg) -> bool:
    return not x.code.module.features.isdisjoint(("f16c", "aarch64"))


def widen(x: Reg) -> Reg:
    """A narrow float as float32; anything else as it is."""
    if not x.dtype.is_narrow:
        return x
    if x.dtype is E5M2:
        return widen((x.bits().to(U16) << 8).view(F16))
    if x.dtype is E4M3:
        bits = x.bits().to(U16)
        size = (bits & 0x7F).equals(0x7F).select(0x7E00, (bits & 0x7F) << 7)
        return widen((size | bits >> 7 << 15).view(F16)) * 256.0
    if x.dtype is F16 and _converts_float16(x):
        half = x.type.replace("i16", "half")
        name = x.code.instruction(f"bitcast {x} to {half}")
        return x.code.value(
            F32, x.lanes, f"fpext {half} {name} to {x.type.replace('i16', 'float')}"
        )
    bits = x.bits().to(U32)
    if x.dtype is BF16:
        return (bits << 16).view(F32)
    size = (bits & 0x7FFF) << 13
    finite = (size.view(F32) * 2.0**112).bits()
    return ((size >= 0x7C00 << 13).select(size | 0x7F800000, finite) | (bits >> 15 << 31)).view(F32)


def _narrow_to_nearest(x: Reg, dtype: DType) -> Reg:
    if dtype is F32:
        return x.to(F32)
    if dtype is F16 and _converts_float16(x):
        half = x.type.replace("float", "half")
        name = x.code.instruction(f"fptrunc {x} to {half}")
        return x.code.value(F16, x.lanes, f"bitcast {half} {name} to {half.replace('half', 'i16')}")
    bits = x.bits()
    if dtype is BF16:
        rounded = is_nan(x).select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).to(U16).view(BF16)
    size = absolute(x)
    normal = (size.bits() - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits() - x.like(0.5).bits()
    result = (size >= 65520.0).select(0x7C00, (size < 2.0**-14).select(subnormal, normal))
    return (is_nan(x).select(0x7E00, result) | (bits >> 31 << 15)).to(U16).view(F16)
