"""Logarithms and powers of float32, on any number of lanes, with no library calls."""

import math
from collections.abc import Sequence

from aicore_sim.compiler.element_types import F32, F64, I32, I64
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.numerics import absolute, round_to_whole

# A least-squares fit of log(1 + f) / f, for 1 + f from √½ to √2. It is off by 1e-5 at most.
_SHORT_LOG_TERMS = (1.0, -0.4998973, 0.3327687, -0.2543288, 0.218948, -0.1397458)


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


def _log_of_positive(x: Reg, precise: bool) -> Reg:
    """Splits x into 2^e · m with m near 1, and sums log(m) = 2 atanh((m - 1) / (m + 1))."""
    dtype = F64 if precise else F32
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**23, x).view(I32)
    exponent, fraction = _split(bits)
    f = fraction.to(dtype)
    s = f / (f + 2.0)
    square = s * s
    tail = square * _polynomial(square, [2 / (2 * n + 3) for n in range(6 if precise else 4)])
    twos = is_tiny.select(exponent - 23, exponent).to(dtype)
    result = twos.intrinsic("fmuladd", math.log(2), (tail - f).intrinsic("fmuladd", s, f))
    return x.equals(0).select(-math.inf, (x < math.inf).select(result, x.to(dtype)))


def log(x: Reg) -> Reg:
    """Within two units in the last place."""
    return (x < 0).select(math.nan, _log_of_positive(x, precise=False))


def log_of_float16(x: Reg) -> Reg:
    """For a widened float16, which is never subnormal and needs too few digits for a division."""
    exponent, f = _split(x.view(I32))
    result = exponent.to(F32).intrinsic(
        "fmuladd", math.log(2), f * _polynomial(f, _SHORT_LOG_TERMS)
    )
    return (x <= 0).select(
        x.equals(0).select(x.like(-math.inf), math.nan), (x < math.inf).select(result, x)
    )


def power(a: Reg, b: Reg) -> Reg:
    """C's `powf`, within one unit in the last place. Float64 keeps the exponent's error small."""
    y = b.to(F64) * _log_of_positive(absolute(a), precise=True)
    y = (y > 128.0).select(128.0, (y < -128.0).select(-128.0, y))
    shifter = 1.5 * 2**52  # adding it rounds to a whole number, and leaves that in the low bits
    shifted = y.intrinsic("fmuladd", math.log2(math.e), shifter)
    rest = (shifted - shifter).intrinsic("fmuladd", -math.log(2), y)
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(9)])
    size = (series * ((shifted.view(I64) + 1023) << 52).view(F64)).to(F32)
    size = (b.equals(0) | absolute(a).equals(1)).select(1.0, size)
    is_whole = round_to_whole(b, "rint").equals(b)
    is_odd = is_whole & round_to_whole(b * 0.5, "rint").differs(b * 0.5)
    has_no_root = (a < 0) & (a > -math.inf) & ~is_whole
    return has_no_root.select(math.nan, is_odd.select(size.intrinsic("copysign", a), size))
