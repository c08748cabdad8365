"""What each vector instruction computes, stated in numpy, on the valid regions of its operands."""

import functools
import itertools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

F32, F64 = np.float32, np.float64


class Case(NamedTuple):
    mnemonic: str
    oracle: Any  # its parameters name the operands that it needs
    code: str | None = None  # by default, the table's usage
    ulps: int = 0
    only: Any = None  # a test on the element type


def is_float(x):
    return x.dtype.kind not in "iub"


def wide(x):
    return x.astype(F32) if is_float(x) else x


def rounded_once(formula):
    """Floats are computed in float32 and then rounded to their type. Integers wrap."""

    @functools.wraps(formula)
    def oracle(*operands):
        return formula(*map(wide, operands)).astype(operands[0].dtype)

    return oracle


def exactly(formula):
    """The correctly rounded result."""

    @functools.wraps(formula)
    def oracle(*operands):
        return formula(*(x.astype(F64) for x in operands)).astype(F32).astype(operands[0].dtype)

    return oracle


def larger(a, b):
    if not is_float(a):
        return np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def smaller(a, b):
    return -larger(-a, -b) if is_float(a) else np.minimum(a, b)


def relu(a):
    return larger(a, np.zeros_like(a))


def quotient(a, b):
    return a / b if is_float(a) else (a - np.fmod(a, b)) // b


def count(b):
    return b & b.dtype.type(b.dtype.itemsize * 8 - 1)


def saturated(x, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.clip(np.nan_to_num(np.rint(x)), limits.min, limits.max).astype(dtype)
    top = float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isinf(x), x, np.clip(x, -top, top)).astype(dtype)


def fold(step, axis):
    def oracle(a):
        parts = np.split(a, a.shape[axis], axis)
        return functools.reduce(rounded_once(step), parts)

    return oracle


def first_best(sign, axis):
    def position(line):
        numbers = [(-sign * x, k) for k, x in enumerate(line) if x == x]
        return min(numbers, default=(0, 0))[1]

    def oracle(a):
        lines = wide(a if axis else a.T).tolist()
        return np.expand_dims(np.array(list(map(position, lines)), np.int32), axis)

    return oracle


def pairwise_sum(a):
    rows = list(a)
    while len(rows) > 1:
        rows = [functools.reduce(np.add, rows[k : k + 2]) for k in range(0, len(rows), 2)]
    return rows[0][None]


def placed(whole, part, at=(0, 0)):
    result = whole.copy()
    result[at[0] : at[0] + part.shape[0], at[1] : at[1] + part.shape[1]] = part
    return result


def partly(step):
    return lambda a, part: placed(a, rounded_once(step)(a[:2, :3], part))


def partial_position(sign):
    def oracle(a, part, index):
        result = index.copy()
        for at in np.ndindex(part.shape):
            entries = [(wide(a)[at].item(), index[at]), (wide(part)[at].item(), 9)]
            result[at] = min((x != x, 0 if x != x else -sign * x, k) for x, k in entries)[2]
        return result

    return oracle


def padded(a, s, shape):
    return placed(np.full(shape, s), a)


def spread(a, period, phase, others=0):
    result = np.zeros((a.shape[0], a.shape[1] * period), a.dtype)
    result[:, 1::2] = others
    result[:, phase::period] = a
    return result


def scattered(a, index, shape, by_row=False):
    result = np.zeros(shape, a.dtype)
    for (i, j), k in np.ndenumerate(index):
        result[(k, j) if by_row else divmod(k, shape[1])] = a[i, j]
    return result


def records(values, index, run):
    """Each run of columns in order, as the chip's 8-byte records."""
    index = np.broadcast_to(index, values.shape).astype(np.uint32)
    words = np.zeros((*values.shape, 2), np.uint32)
    for row, start in itertools.product(range(len(values)), range(0, values.shape[1], run)):
        part = row, slice(start, start + run)
        order = np.lexsort((index[part], -wide(values[part])))
        words[part] = np.stack([values[part].view(f"u{values.itemsize}"), index[part]], 1)[order]
    return words.reshape(len(values), -1).view(values.dtype)


def philox(key, block):
    words, keys = [block % 2**32, block >> 32, 0, 0], [key % 2**32, key >> 32]
    for _ in range(10):
        p, q = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [q >> 32 ^ words[1] ^ keys[0], q % 2**32, p >> 32 ^ words[3] ^ keys[1], p % 2**32]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def random_bits(shape):
    blocks = [philox(2**40 + 1, 2**32 - 2 + k) for k in range(shape[0] * shape[1] // 4)]
    return np.array(blocks, np.uint32).reshape(shape)


def _with_variants(name, formula, scalar=True, broadcasts=False, ulps=0):
    step = formula if ulps else rounded_once(formula)
    cases = [Case(f"T{name}", lambda a, b: step(a, b), ulps=ulps)]
    if scalar:
        cases.append(Case(f"T{name}S", lambda a, s: step(a, s), ulps=ulps))
    if broadcasts:
        cases.append(Case(f"TROWEXPAND{name}", lambda a, column: step(a, column)))
        cases.append(Case(f"TCOLEXPAND{name}", lambda a, row: step(a, row)))
    return cases


def _bytes(dtype):
    return dtype != np.bool_


def _narrower(dtype):
    return np.float16 if dtype == F32 else np.int8


def _leaky(a, b):
    return np.where(a > 0, a, a * b)


def _exp_diff(a, b):
    return exactly(np.exp)(wide(a) - wide(b)).astype(a.dtype)


_COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
_PATTERNS = {
    "P0101": (2, 0),
    "P1010": (2, 1),
    "P0001": (4, 0),
    "P0010": (4, 1),
    "P0100": (4, 2),
    "P1000": (4, 3),
    "P1111": (1, 0),
}
_SORTED_RUN = "pl.sort32(runs[:, {0}:{1}], pl.arange({0}, {1}))"
_PARTIAL_POSITIONS = "pl.partial_arg{}(a, index, wide_part, pl.full(shape, 9, np.int32))[1]"

# `b`, `s`, `column` and `row` hold no integer zeros. `part` is 2x3, and `wide_part` is the same
# elements in a full-size tile. `small` holds -1, 0 and 1, so its sums and products are exact.
CASES = [
    *_with_variants("ADD", np.add, broadcasts=True),
    *_with_variants("SUB", np.subtract, broadcasts=True),
    *_with_variants("MUL", np.multiply, broadcasts=True),
    *_with_variants("DIV", quotient, broadcasts=True),
    *_with_variants("MAX", larger, broadcasts=True),
    *_with_variants("MIN", smaller, broadcasts=True),
    *_with_variants("REM", np.remainder),
    *_with_variants("FMOD", np.fmod),
    *_with_variants("POW", exactly(np.power), ulps=1),
    *_with_variants("PRELU", _leaky, scalar=False),
    *_with_variants("AND", np.bitwise_and),
    *_with_variants("OR", np.bitwise_or),
    *_with_variants("XOR", np.bitwise_xor),
    *_with_variants("SHL", lambda a, b: a << count(b)),
    *_with_variants("SHR", lambda a, b: a >> count(b)),
    Case("TDIV", rounded_once(lambda b, s: quotient(s, b)), "s / b"),
    Case("TROWEXPANDMUL", rounded_once(lambda a, column: column * a), "column * a"),
    Case("TLRELU", rounded_once(lambda a, s: _leaky(a, s))),
    Case("TNOT", lambda a: ~a),
    Case("TNEG", lambda a: -a),
    Case("TABS", lambda a: abs(a)),
    Case("TEXP", exactly(lambda a: np.exp(a)), ulps=2),
    Case("TLOG", exactly(lambda a: np.log(a)), ulps=2),
    Case("TSQRT", exactly(lambda a: np.sqrt(a))),
    Case("TRSQRT", exactly(lambda a: 1 / np.sqrt(a)), ulps=1),
    Case("TRECIP", exactly(lambda a: 1 / a)),
    Case("TRELU", rounded_once(relu)),
    Case("TCVT", lambda a: a.astype(F32), "pl.cast(a, np.float32)", only=lambda t: t != F32),
    Case("TCVT", lambda a: np.floor(a), "pl.cast(a, dtype, 'floor')", only=lambda t: t == F32),
    *(Case("TCMP", lambda a, b, f=f: f(a, b), f"a {sign} b") for sign, f in _COMPARISONS.items()),
    *(Case("TCMPS", lambda a, s, f=f: f(a, s), f"a {sign} s") for sign, f in _COMPARISONS.items()),
    Case("TSEL", lambda mask, a, b: np.where(mask, a, b)),
    Case("TSELS", lambda mask, a, s: np.where(mask, a, s)),
    Case("TADDC", rounded_once(lambda a, b, c: a + b + c)),
    Case("TSUBC", rounded_once(lambda a, b, c: a - b + c)),
    Case("TADDSC", rounded_once(lambda a, s, c: a + s + c)),
    Case("TSUBSC", rounded_once(lambda a, s, c: a - s + c)),
    Case("TAXPY", rounded_once(lambda a, s, d: d + s * a)),
    Case("TMULADDDST", rounded_once(lambda a, b, d: a * b + d)),
    Case("TFUSEDMULADD", rounded_once(lambda a, b, d: a * d + b)),
    Case("TFUSEDMULADDRELU", rounded_once(lambda a, b, d: relu(a * d + b))),
    Case("TSUBRELU", rounded_once(lambda a, b: relu(a - b))),
    Case("TFMA", exactly(lambda a, b, c: a * b + c), ulps=1),
    *(
        Case(
            f"T{name.upper()}RELUCONV",
            lambda a, b, f=f: saturated(relu(f(a.astype(F32), b.astype(F32))), _narrower(a.dtype)),
            f"pl.{name}_relu_cast(a, b, np.float16 if dtype == np.float32 else np.int8)",
        )
        for name, f in (("add", np.add), ("sub", np.subtract))
    ),
    Case(
        "TADDDEQRELU", lambda a, b, scale: saturated(relu((a + b).astype(F32) * scale), np.float16)
    ),
    Case("TROWEXPANDEXPDIF", lambda a, column: _exp_diff(a, column), ulps=2),
    Case("TCOLEXPANDEXPDIF", lambda a, row: _exp_diff(a, row), ulps=2),
    Case("TROWEXPAND", lambda column, shape: np.repeat(column, shape[1], 1)),
    Case("TCOLEXPAND", lambda row, shape: np.repeat(row, shape[0], 0)),
    Case("TQUANT", lambda a, scale: saturated(wide(a) / scale, np.int8), "pl.quantize(a, scale)"),
    Case(
        "TQUANT",
        lambda a, scale: saturated(np.rint(wide(a) / scale) + 7, np.uint8),
        "pl.quantize(a, scale, 7, np.uint8)",
    ),
    Case("TDEQUANT", lambda a, scale: (a.astype(F32) - 7) * scale, "pl.dequantize(a, scale, 7)"),
    Case("TROWSUM", lambda small: fold(np.add, 1)(small), "pl.row_sum(small)"),
    Case("TROWPROD", lambda small: fold(np.multiply, 1)(small), "pl.row_prod(small)"),
    Case("TROWMAX", fold(larger, 1)),
    Case("TROWMIN", fold(smaller, 1)),
    Case("TCOLSUM", lambda a: fold(np.add, 0)(np.vstack([np.zeros_like(a[:1]), a]))),
    Case("TCOLSUM_TREE", pairwise_sum),
    Case("TCOLPROD", fold(np.multiply, 0)),
    Case("TCOLMAX", fold(larger, 0)),
    Case("TCOLMIN", fold(smaller, 0)),
    Case("TROWARGMAX", first_best(1, 1)),
    Case("TROWARGMIN", first_best(-1, 1)),
    Case("TCOLARGMAX", first_best(1, 0)),
    Case("TCOLARGMIN", first_best(-1, 0)),
    Case("TPARTADD", partly(np.add), "pl.partial_add(a, wide_part)"),
    Case("TPARTMUL", partly(np.multiply), "pl.partial_mul(wide_part, a)"),
    Case("TPARTMAX", partly(larger), "pl.partial_max(a, wide_part)"),
    Case("TPARTMIN", partly(smaller), "pl.partial_min(wide_part, a)"),
    Case("TPARTARGMAX", partial_position(1), _PARTIAL_POSITIONS.format("max")),
    Case("TPARTARGMIN", partial_position(-1), _PARTIAL_POSITIONS.format("min")),
    Case("TFILLPAD", padded),
    Case("TFILLPAD_EXPAND", lambda a, s: padded(a, s, (9, 70)), "pl.fill_pad(a, s, (9, 70))"),
    Case("TMOV", lambda a: a),
    Case("TTRANS", lambda a: a.T),
    Case("TEXTRACT", lambda a: a[1:5, 3:13], "pl.extract(a, (1, 3), (4, 10))"),
    Case("TINSERT", lambda a, part: placed(a, part, (1, 2)), "pl.insert(a, part, (1, 2))"),
    Case("TCONCAT", lambda a, b: np.hstack([a, b]), "pl.concat(a, b)"),
    Case("TRESHAPE", lambda part: part.reshape(3, 2), "pl.reshape(part, (3, 2))"),
    Case(
        "TRESHAPE_TYPE",
        lambda a: a.copy().view(np.uint8),
        "pl.reinterpret(a, np.uint8)",
        only=_bytes,
    ),
    Case(
        "TRESHAPE_TYPE",
        lambda a: np.packbits(a, 1, "little"),
        "pl.reinterpret(a, np.uint8)",
        only=lambda t: not _bytes(t),
    ),
    Case(
        "TRESHAPE_TYPE",
        lambda a: np.unpackbits(a, 1, bitorder="little").view(bool),
        "pl.reinterpret(a, bool)",
        only=lambda t: t == np.uint8,
    ),
    Case("TINTERLEAVE", lambda a, b: spread(a, 2, 0, b)),
    Case("TDEINTERLEAVE", lambda a: a[:, ::2], "pl.deinterleave(a)[0]"),
    Case("TDEINTERLEAVE", lambda a: a[:, 1::2], "pl.deinterleave(a)[1]"),
    *(
        Case("TGATHER_PATTERN", lambda a, p=p: a[:, p[1] :: p[0]], f"pl.take_pattern(a, {name!r})")
        for name, p in _PATTERNS.items()
    ),
    *(
        Case("TSCATTER_PATTERN", lambda a, p=p: spread(a, *p), f"pl.put_pattern(a, {name!r})")
        for name, p in _PATTERNS.items()
    ),
    Case("TGATHER", lambda a, index, shape: a[np.divmod(index, shape[1])]),
    Case(
        "TGATHERB",
        lambda a, index, shape: a[np.divmod(index, shape[1])],
        "pl.take_bytes(a, index * dtype.itemsize)",
    ),
    Case(
        "TGATHER_ROW",
        lambda a, index: np.take_along_axis(a, index % 3, 0),
        "pl.take(a, index % 3, axis=0)",
    ),
    Case("TSCATTER", lambda a, index, shape: scattered(a, index, shape)),
    Case(
        "TSCATTER_ROW",
        lambda a, index, shape: scattered(a, index % 3, shape, by_row=True),
        "pl.put(a, index % 3, axis=0)",
    ),
    Case("TSORT32", lambda runs: records(runs, np.arange(128), 32), "pl.sort32(runs)"),
    Case(
        "TSORT32",
        lambda runs: records(runs, -np.arange(128) % 2**32, 32),
        "pl.sort32(runs, pl.arange(0, -128, -1))",
    ),
    Case(
        "TMRGSORT",
        lambda runs: records(runs[:, :96], np.arange(96), 96),
        f"pl.merge_sorted({', '.join(_SORTED_RUN.format(k, k + 32) for k in (0, 32, 64))})",
    ),
    Case(
        "TMRGSORT_BLOCKS",
        lambda runs: records(runs, np.arange(128), 128),
        "pl.merge_blocks(pl.sort32(runs), 256 // dtype.itemsize)",
    ),
    Case("TEXPANDS", lambda s, shape: np.full(shape, s)),
    Case("TCI", lambda a: np.arange(3, 40).astype(a.dtype)[None], "pl.arange(3, 40, dtype=dtype)"),
    Case(
        "TCI",
        lambda a: np.arange(a.shape[0], a.shape[0] - 9, -1).astype(a.dtype)[None],
        "pl.arange(rows, rows - 9, -1, dtype)",
    ),
    Case("TTRI", lambda a, shape: np.tri(*shape, 2).astype(a.dtype), "pl.tri(shape, dtype, 2)"),
    Case(
        "TTRI",
        lambda a, shape: np.triu(np.ones(shape), -1).astype(a.dtype),
        "pl.tri(shape, dtype, -1, upper=True)",
    ),
    Case("TRANDOM", random_bits, "pl.random(shape, 2**40 + 1, 2**32 - 2)"),
    Case("TRANDOM", lambda: random_bits((2, 4)), "pl.random((2, 4), 2**40 + 1, 2**32 - 2)"),
]
