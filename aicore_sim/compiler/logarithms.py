"""Logarithms and powers of float32, on any number of lanes, with no library calls."""

import math
from collections.abc import Sequence

from aicore_sim.compiler.element_types import F32, F64, I32, U32
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.numerics import absolute, round_to_whole, times_power_of_two

# A least-squares fit of log(1 + f) / f, for 1 + f from √½ to √2. It is off by 1e-5 at most.
_SHORT_LOG_TERMS = (1.0, -0.4998973, 0.3327687, -0.2543288, 0.218948, -0.1397458)
# Chebyshev fits: of log2((1 + s) / (1 - s)) / s in s² for that range, and of 2^r for |r| <= ½.
_LOG2_TERMS = (2.88539008179, 0.9617966734529, 0.5770835658048, 0.4116737768498, 0.3407118600412)
_EXP2_TERMS = (1.0, 0.69314719, 0.24022651, 0.055503571, 0.0096180826, 0.0013390863, 0.00015453163)


def _polynomial(x: Reg, terms: Sequence[float]) -> Reg:
    """With the terms from the lowest power up."""
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.intrinsic("fmuladd", x, term)
    return total


def _split(bits: Reg) -> tuple[Reg, Reg]:
    """e and m - 1, where a normal float32 with these bits is 2^e · m, and m is near 1."""
    exponent = (bits - bits.view(F32).like(math.sqrt(0.5)).view(I32)) >> 23
    return exponent, (bits - (exponent << 23)).view(F32) - 1.0


def _split_any(x: Reg) -> tuple[Reg, Reg]:
    """`_split` for a positive number, which may be subnormal."""
    is_tiny = x < 2.0**-126
    exponent, fraction = _split(is_tiny.select(x * 2.0**23, x).view(I32))
    return is_tiny.select(exponent - 23, exponent), fraction


def _log_at_limits(x: Reg, otherwise: Reg) -> Reg:
    return x.equals(0).select(-math.inf, (x < math.inf).select(otherwise, x))


def log(x: Reg) -> Reg:
    """Within two units in the last place. It sums log(m) = 2 atanh((m - 1) / (m + 1))."""
    exponent, f = _split_any(x)
    s = f / (f + 2.0)
    square = s * s
    tail = square * _polynomial(square, [2 / (2 * n + 3) for n in range(4)])
    result = exponent.to(F32).intrinsic(
        "fmuladd", math.log(2), (tail - f).intrinsic("fmuladd", s, f)
    )
    return (x < 0).select(math.nan, _log_at_limits(x, result))


def log_of_float16(x: Reg) -> Reg:
    """For a widened float16, which is never subnormal and needs too few digits for a division."""
    exponent, f = _split(x.view(I32))
    result = exponent.to(F32).intrinsic(
        "fmuladd", math.log(2), f * _polynomial(f, _SHORT_LOG_TERMS)
    )
    return (x <= 0).select(
        x.equals(0).select(x.like(-math.inf), math.nan), (x < math.inf).select(result, x)
    )


def log2_of_size(x: Reg) -> Reg:
    """In float64, which keeps a power's error small. Arbitrary for zero, infinities and NaN."""
    parts = [x.code.variable(part) for part in _split(x.view(I32))]
    with x.code.when((x < 2.0**-126).any(), rarely=True):
        for variable, part in zip(parts, _split_any(absolute(x)), strict=True):
            variable.set(part)
    exponent, f = (part.get().to(F64) for part in parts)
    s = f / (f + 2.0)
    return _polynomial(s * s, _LOG2_TERMS).intrinsic("fmuladd", s, exponent)


def power(a: Reg, b: Reg, log2: Reg | None = None) -> Reg:
    """C's `powf`, within one unit in the last place. `log2` is `log2_of_size(a)`, if known."""
    code, log2, wide = a.code, log2 or log2_of_size(a), b.to(F64)
    shifter = 1.5 * 2**52  # adding it rounds to a whole number, and leaves that in the low bits
    shifted = log2.intrinsic("fmuladd", wide, shifter)
    rest = log2.intrinsic("fmuladd", wide, shifted.like(shifter) - shifted)
    series = _polynomial(rest.to(F32), _EXP2_TERMS)
    twos = shifted.view(I32).shuffle(range(0, 2 * a.lanes, 2))
    result = code.variable((series.view(I32) + (twos << 23)).view(F32))
    is_plain = (a > 0) & (a < math.inf) & (absolute(b) < 2.0**22) & ((twos + 125).to(U32) <= 250)
    with code.when((~is_plain).any(), rarely=True):
        result.set(_any_power(a, b, times_power_of_two(series, twos), log2.to(F32)))
    return result.get()


def _any_power(a: Reg, b: Reg, size: Reg, log2: Reg) -> Reg:
    """Adds signs, zeros, infinities and NaN to a result that is right if it is moderate."""
    twos = b * _log_at_limits(absolute(a), log2)
    size = (absolute(twos) < 160.0).select(size, (twos < 0).select(0.0, twos * math.inf))
    size = (b.equals(0) | absolute(a).equals(1)).select(1.0, size)
    is_whole = round_to_whole(b, "rint").equals(b)
    is_odd = is_whole & round_to_whole(b * 0.5, "rint").differs(b * 0.5)
    has_no_root = (a < 0) & (a > -math.inf) & ~is_whole
    return has_no_root.select(math.nan, is_odd.select(size.intrinsic("copysign", a), size))
