"""Each instruction against numpy, for each type that it takes."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from aicore_sim import lang as pl
from runtime.errors import RingsideError

BF16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float16, BF16]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype):
    """Edge values, and a few ordinary ones."""
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.5, 1, 1.5, 2.5, 3, 0.1, 77.7, 2049, 2051, 257, 1e5, 3e9, 1e19, math.inf]
        sizes += [float(info.max), float(info.smallest_subnormal), 1e-6]
        return np.array([*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)
    info = np.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 33, 100, 257, 2049, 2051, 70000, 2**24 + 1, 2**24 + 2**16 + 1]
    numbers = [*sizes, *(-size for size in sizes), 2**60 + 2**36 + 1, info.min, info.max]
    return np.array([n for n in numbers if info.min <= n <= info.max], dtype)


def assert_same(actual, expected, what=""):
    """Equal, in the sign of zero too."""
    expected = np.asarray(expected).astype(actual.dtype)
    if actual.dtype in FLOATS:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        signs = [np.signbit(x) & ~np.isnan(x) for x in (actual, expected)]
        np.testing.assert_array_equal(*signs, err_msg=what)
    np.testing.assert_array_equal(actual, expected, err_msg=what)


def truncated_quotient(a, b):
    quotient = a // b
    return quotient + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def larger(a, b):
    return np.where(a == b, np.where(np.signbit(a.astype(float)), b, a), np.fmax(a, b))


def smaller(a, b):
    return np.where(a == b, np.where(np.signbit(a.astype(float)), a, b), np.fmin(a, b))


# A kernel's expression, and numpy's statement of it where that is not the same text.
FOR_NUMBERS = {
    **dict.fromkeys(["a + b", "a - b", "a * b", "-a", "abs(a)", "a % b", "a * 3", "7 - a"]),
    "a ** 2": lambda a, b: a * a,
    "pl.maximum(a, b)": larger,
    "pl.minimum(a, b)": smaller,
    **{
        f"pl.select(a {test} b, a, 5)": eval(f"lambda a, b: np.where(a {test} b, a, 5)")
        for test in ("<", "<=", ">", ">=", "==", "!=")
    },
    "pl.select((a < b) & ~(a < 1), 2, b)": lambda a, b: np.where((a < b) & ~(a < 1), 2, b),
}
FOR_FLOATS = {"a / b": None, "pl.sqrt(a)": lambda a, b: np.sqrt(a)}
FOR_INTEGERS = dict.fromkeys(["a & b", "a | b", "a ^ b", "~a"])
FOR_INTEGER_TILES = {
    "a / b": truncated_quotient,
    "a // b": truncated_quotient,
    "a << b": lambda a, b: a << (b % (a.itemsize * 8)),
    "a >> b": lambda a, b: a >> (b % (a.itemsize * 8)),
}
FOR_INTEGER_SCALARS = dict.fromkeys(["a // b", "a << b", "a >> b"])

TILE_KERNEL = """
@pl.kernel
def kernel(x: pl.In, y: pl.In, out: pl.Out):
    a, b = pl.load(x), pl.load(y)
"""
SCALAR_KERNEL = """
@pl.kernel
def kernel(x: pl.In, y: pl.In, out: pl.Out):
    for i in range(x.size):
        at = divmod(i, x.shape[1])
        a, b = x[at], y[at]
"""


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("on_tiles", [True, False])
def test_elementwise(run, module_from, dtype, on_tiles):
    values = samples(dtype)
    if dtype in FLOATS:
        cases = FOR_NUMBERS | FOR_FLOATS | ({} if on_tiles or dtype is BF16 else {"a // b": None})
        a, b = np.meshgrid(values, values)
    else:
        cases = (
            FOR_NUMBERS | FOR_INTEGERS | (FOR_INTEGER_TILES if on_tiles else FOR_INTEGER_SCALARS)
        )
        a, b = np.meshgrid(values, values[values != 0])
    line = "    pl.store(out[{}], {})\n" if on_tiles else "        out[{}][at] = {}\n"
    source = TILE_KERNEL if on_tiles else SCALAR_KERNEL
    source += "".join(itertools.starmap(line.format, enumerate(cases)))
    *_, out = run(module_from(source).kernel, a, b, np.zeros((len(cases), *a.shape), dtype))
    for actual, (text, oracle) in zip(out, cases.items(), strict=True):
        assert_same(actual, oracle(a, b) if oracle else eval(text, {"a": a, "b": b}), text)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp(run, dtype):
    @pl.kernel
    def kernel(x: pl.InOut):
        pl.store(x, pl.exp(pl.load(x)))

    x = np.concatenate([np.linspace(-110, 90, 20_000).astype(dtype), samples(dtype)])
    expected, info = np.exp(x.astype(float)).astype(dtype).astype(float), ml_dtypes.finfo(dtype)
    tolerance = {"rtol": 2 * float(info.eps), "atol": float(info.smallest_subnormal)}
    np.testing.assert_allclose(run(kernel, x)[0].astype(float), expected, **tolerance)


def rounded(number, mode):
    """An exact fraction, rounded to a whole number."""
    if mode == "round":
        return math.trunc(number + Fraction(1 if number > 0 else -1, 2))
    if mode == "odd":
        return number if number.denominator == 1 else math.floor(number) | 1
    return {"rint": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}[mode](
        number
    )


def cast_exactly(x, source, target, mode, saturate):
    if target in INTEGERS:
        info = np.iinfo(target)
        if not math.isfinite(x):
            return 0 if math.isnan(x) or not saturate else info.max if x > 0 else info.min
        whole = int(rounded(Fraction(x), mode))
        if saturate:
            return min(max(whole, info.min), info.max)
        return (whole - info.min) % 2**info.bits + info.min
    if not math.isfinite(x) or x == 0:
        return x
    info = ml_dtypes.finfo(target)
    bits = x.bit_length() if isinstance(x, int) else math.frexp(x)[1]
    unit = Fraction(2) ** (max(bits - 1, info.minexp) - info.nmant)
    if source is target is np.float32:
        unit = 1
    size = abs(float(rounded(Fraction(x) / unit, mode) * unit))
    return math.copysign(min(size, float(info.max)), x)


@pl.kernel
def cast_in_every_mode(x: pl.In, out: pl.Out):
    row = 0
    for mode in MODES:
        pl.store(out[row], pl.cast(pl.load(x), out.dtype, mode, saturate=True))
        row += 1
    pl.store(out[row], pl.cast(pl.load(x), out.dtype))


WRAPPING = [(np.float16, t) for t in (np.int8, np.uint8, np.int16)]
WRAPPING += [(np.float32, np.int16), (np.int64, np.int32), (np.int32, np.int16)]
CASTS = [*itertools.product(FLOATS, FLOATS), *WRAPPING]
CASTS += [pair for t in INTEGERS for pair in [(np.float32, t), (t, np.float32), (t, np.int8)]]
CASTS += [(t, half) for t in (np.int32, np.int64) for half in FLOATS[1:]]
CASTS += [(BF16, np.int32), (np.int8, np.uint64), (np.uint64, np.int64)]


@pytest.mark.parametrize(("source", "target"), dict.fromkeys(CASTS))
def test_cast(run, source, target):
    x = samples(source)
    _, out = run(cast_in_every_mode, x, np.zeros((len(MODES) + 1, len(x)), target))
    numbers = (x.astype(float) if source in FLOATS else x).tolist()
    default = ("trunc" if target in INTEGERS else "rint", (source, target) not in WRAPPING)
    for actual, options in zip(out, [*((mode, True) for mode in MODES), default], strict=True):
        if source is target and options is default:
            expected = x
        else:
            exact = [cast_exactly(number, source, target, *options) for number in numbers]
            expected = np.array(exact, target)
        assert_same(actual, expected, str(options))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_reductions_see_only_the_valid_region(run, dtype):
    @pl.kernel
    def kernel(x: pl.In, sums: pl.Out, peaks: pl.Out, columns: pl.Out, height: int, width: int):
        pl.store(sums, pl.row_sum(pl.load(x)) * 0)  # leaves other numbers in the tile's bytes
        tile = pl.load(x, valid=(height, width))
        pl.store(sums, pl.row_sum(tile))
        pl.store(peaks, pl.row_max(tile))
        pl.store(columns, pl.col_sum(tile))

    x = np.random.default_rng(0).integers(-3, 4, (9, 70)).astype(dtype)
    for height, width in [(9, 70), (4, 33), (1, 1)]:
        outputs = (np.zeros(n, dtype) for n in (9, height, width))
        _, sums, peaks, columns = run(kernel, x, *outputs, height, width)
        part = x[:height, :width]
        np.testing.assert_array_equal(sums[:height], part.sum(1, dtype=dtype))
        np.testing.assert_array_equal(peaks, part.max(1))
        np.testing.assert_array_equal(columns, part.sum(0, dtype=dtype))


def test_row_max_skips_nan_unless_there_is_nothing_else(run):
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out):
        pl.store(out, pl.row_max(pl.load(x)))

    x = np.array([[math.nan, -2, math.nan], [math.nan] * 3, [-0.0, 0.0, -1]], np.float32)
    assert_same(run(kernel, x, np.ones(3, np.float32))[1], [-2, math.nan, 0.0])


def test_rows_columns_and_scalars_broadcast(run):
    @pl.kernel
    def kernel(column: pl.In, row: pl.In, out: pl.Out, scale: float, flags: pl.Out):
        tile = pl.load(column[:, None]) * pl.load(row) * scale + pl.full((1, 1), 2, out.dtype)
        pl.store(out, tile)
        pl.store(flags, tile > 4)

    column, row = np.arange(5, dtype=np.float16), np.arange(19, dtype=np.float16)
    out, flags = np.zeros((5, 19), np.float16), np.zeros((5, 19), bool)
    *_, out, flags = run(kernel, column, row, out, 0.5, flags)
    np.testing.assert_array_equal(out, np.outer(column, row) / 2 + 2)
    np.testing.assert_array_equal(flags, out > 4)


def test_a_zero_divisor_counts_only_in_the_valid_region(run):
    @pl.kernel
    def kernel(x: pl.InOut, width: int):
        pl.store(x, pl.load(x))
        pl.store(x, 12 / pl.load(x, valid=width))

    x = np.array([1, -5, 0], np.int32)
    assert run(kernel, x, 2)[0].tolist() == [12, -2, 0]
    with pytest.raises(RingsideError, match="divide-by-zero"):
        run(kernel, x, 3)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8])
@pytest.mark.parametrize(("m", "k", "n"), [(128, 64, 128), (1, 3, 1), (13, 37, 45), (3, 16, 80)])
def test_matmul(run, dtype, m, k, n):
    @pl.kernel(core="aic")
    def kernel(a: pl.In, b: pl.In, out: pl.Out):
        total = pl.full(out.shape, 1, out.dtype)
        for part in range(a.shape[0]):
            total = pl.matmul(pl.load(a[part]), pl.load(b[part]).T, acc=total)
        pl.store(out, total)

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, (2, rows, k)) for rows in (m, n))
    out = np.zeros((m, n), np.int32 if dtype is np.int8 else np.float32)
    *_, out = run(kernel, a.astype(dtype), b.astype(dtype), out)
    np.testing.assert_array_equal(out, 1 + np.einsum("pmk,pnk->mn", a, b))


def test_matmul_follows_valid_regions_and_its_store_converts(run):
    @pl.kernel(core="aic")
    def kernel(a: pl.In, out: pl.Out, m: int, k: int, rows: int, n: int):
        pl.store(out, pl.load(a, valid=(m, k)) @ pl.load(a, valid=(rows, n)))

    a = np.random.default_rng(0).integers(-9, 9, (40, 40)).astype(np.float32)
    expected = np.zeros((40, 40), BF16)
    expected[:11, :35] = a[:11, :7] @ a[:7, :35]
    assert_same(run(kernel, a, np.zeros_like(expected), 11, 7, 7, 35)[1], expected)
    with pytest.raises(RingsideError, match="7 valid columns, but the right has only 6 valid rows"):
        run(kernel, a, np.zeros_like(expected), 11, 7, 6, 35)
