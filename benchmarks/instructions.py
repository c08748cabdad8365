"""Every family of tile instructions against numpy, on a small and a large tile.

A kernel loads its operands, applies one instruction and stores the result, over and over in one
task on one core; numpy repeats its own statement, on one thread. A row is a family's worst.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from aicore_sim.bundles.kernels import kernel_from_source
from benchmarks.harness import Row, duration, medians
from orchestrator import Device
from runtime.dtypes import as_dtype

SMALL, LARGE = (16, 64), (96, 128)
TYPES = ("float32", "float16", "bfloat16")
_SECONDS_A_SAMPLE = 0.002

# Kernel code, and numpy's for the same result. `o` is an array for it, and `t` a spare one.
FAMILIES = {
    "binary": {
        "a + b": "np.add(a, b, out=o)",
        "a / b": "np.divide(a, b, out=o)",
        "pl.maximum(a, b)": "np.fmax(a, b, out=o)",
        "a % b": "np.remainder(a, b, out=o)",
        "pl.fmod(a, b)": "np.fmod(a, b, out=o)",
        "pl.power(a, b)": "np.power(a, b, out=o)",
    },
    "bitwise": {
        "bits & bits": "np.bitwise_and(bits, bits, out=o)",
        "bits >> 3": "np.right_shift(bits, 3, out=o)",
    },
    "unary": {
        "-a": "np.negative(a, out=o)",
        "pl.exp(a)": "np.exp(a, out=o)",
        "pl.log(a)": "np.log(a, out=o)",
        "pl.sqrt(a)": "np.sqrt(a, out=o)",
        "pl.rsqrt(a)": "np.reciprocal(np.sqrt(a, out=t), out=o)",
        "pl.relu(a)": "np.fmax(a, dtype(0), out=o)",
        "pl.cast(a, np.int32)": "a.astype(np.int32)",
        "pl.cast(a, 'float8_e4m3fn')": "a.astype(o_type)",
    },
    "with a scalar": {
        "a * 3": "np.multiply(a, dtype(3), out=o)",
        "pl.minimum(a, 1)": "np.fmin(a, dtype(1), out=o)",
        "pl.leaky_relu(a, 0.5)": "np.where(a > 0, a, a * dtype(0.5))",
    },
    "broadcast": {
        "a - column": "np.subtract(a, column, out=o)",
        "a * row": "np.multiply(a, row, out=o)",
        "pl.exp_diff(a, column)": "np.exp(np.subtract(a, column, out=t), out=o)",
        "pl.broadcast(column, shape)": "np.copyto(o, column) or o",
    },
    "fused": {
        "pl.axpy(2, a, b)": "np.add(np.multiply(a, dtype(2), out=t), b, out=o)",
        "pl.sub_relu(a, b)": "np.fmax(np.subtract(a, b, out=t), dtype(0), out=o)",
    },
    "chain": {
        "(a + b) * a + b": "np.add(np.multiply(np.add(a, b, out=t), a, out=t), b, out=o)",
    },
    "predicate": {
        "a < b": "np.less(a, b, out=o)",
        "pl.select(a < b, a, b)": "np.where(a < b, a, b)",
    },
    "reduction": {
        "pl.row_sum(a)": "a.sum(1, keepdims=True)",
        "pl.row_max(a)": "a.max(1, keepdims=True)",
        "pl.row_argmax(a)": "a.argmax(1, keepdims=True)",
        "pl.col_sum(a)": "a.sum(0, keepdims=True)",
        "pl.col_sum(a, tree=True)": "a.sum(0, keepdims=True)",
        "pl.col_min(a)": "a.min(0, keepdims=True)",
        "pl.col_argmin(a)": "a.argmin(0, keepdims=True)",
    },
    "partial": {
        "pl.partial_add(a, pl.with_valid(b, (12, shape[1] - 4)))": (
            "np.copyto(o, a) or np.add(a[:12, :-4], b[:12, :-4], out=o[:12, :-4]).base"
        ),
    },
    "quantisation": {
        "pl.quantize(a, 0.25)": "np.clip(np.rint(a * dtype(4)), -128, 127).astype(np.int8)",
    },
    "matrix": {
        "a @ right": "a.astype(np.float32, copy=False) @ right.astype(np.float32, copy=False)"
    },
    "memory": {"a": "np.copyto(o, a) or o"},
    "movement": {
        "a.T": "np.copyto(o, a.T) or o",
        "a[1:, 8:]": "np.copyto(o, a[1:, 8:]) or o",
        "pl.concat(a, b)": "np.concatenate([a, b], 1, out=o)",
        "pl.interleave(a, b)": "np.stack([a, b], 2).reshape(shape[0], -1)",
        "pl.take_pattern(a, 'P1010')": "np.copyto(o, a[:, 1::2]) or o",
    },
    "padding": {
        "pl.fill_pad(pl.with_valid(a, (12, 50)))": (
            "o.fill(0) or np.copyto(o[:12, :50], a[:12, :50]) or o"
        ),
    },
    "on-chip indexing": {
        "pl.take(a, index)": "a.take(wide_index)",
        "pl.put(a, index)": "o.fill(0) or o.put(wide_index, a) or o",
    },
    "sorting": {
        "pl.sort32(a)": "sorted_runs(a, 32)",
        "pl.merge_blocks(runs, 256 // runs.dtype.itemsize)": "merged(runs)",
    },
    "generating": {
        "pl.full(shape, 2, dtype)": "o.fill(2) or o",
        "pl.tri(shape, dtype)": "np.tri(*shape, dtype=dtype)",
        "pl.arange(shape[0] * shape[1], dtype=np.int32)": "np.arange(a.size, dtype=np.int32)[None]",
    },
}


def as_records(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    words = np.stack(
        [values.view(f"u{values.itemsize}"), index], -1, dtype=np.uint32, casting="unsafe"
    )
    return words.reshape(len(words), -1).view(values.dtype)


def sorted_runs(values: np.ndarray, length: int) -> np.ndarray:
    runs = values.reshape(len(values), -1, length)
    order = np.argsort(-runs, kind="stable")
    columns = order + np.arange(0, values.shape[1], length)[:, None]
    return as_records(np.take_along_axis(runs, order, 2), columns)


def merged(records: np.ndarray) -> np.ndarray:
    order = np.argsort(-records[:, :: 8 // records.itemsize], kind="stable")
    return np.take_along_axis(records.view(np.uint64), order, 1).view(records.dtype)


def _arrays(shape: tuple[int, int], dtype: np.dtype) -> dict[str, np.ndarray]:
    rng, (rows, columns) = np.random.default_rng(0), shape
    a, b = rng.uniform(0.5, 2, (2, *shape)).astype(dtype)
    return {
        "a": a,
        "b": b,
        "column": b[:, :1].copy(),
        "row": b[:1],
        "right": rng.uniform(0.5, 2, (columns, columns)).astype(dtype),
        "bits": a.view(f"i{dtype.itemsize}"),
        "index": rng.permutation(a.size).reshape(shape).astype(np.int32),
        "runs": sorted_runs(rng.random((rows, 128)).astype(dtype), 32),
    }


def _times(
    dev: Device, code: str, statement: str, shape: tuple[int, int], name: str
) -> list[float]:
    """The seconds for one tile: ours, and numpy's."""
    dtype = as_dtype(name)
    arrays = _arrays(shape, dtype)
    used = [each for each in compile(code, "", "eval").co_names if each in arrays]
    source = "\n".join(
        [
            f"def repeat({''.join(f'{each}_: pl.In, ' for each in used)}out: pl.Out, count: int):",
            f"    shape, dtype = {shape}, {name!r}",
            "    for _ in range(count):",
            *(f"        {each} = pl.load({each}_)" for each in used),
            f"        pl.store(out, {code})\n",
        ]
    )
    kernel = kernel_from_source(source, "aic" if "@" in code else "aiv")
    names: dict[str, Any] = globals() | arrays | {"shape": shape, "dtype": dtype.type}
    names |= {"o_type": as_dtype("float8_e4m3fn"), "wide_index": arrays["index"].astype(np.intp)}
    names |= {"t": np.empty(shape, dtype), "o": _result_array(code, shape, dtype)}
    baseline = eval(f"lambda: {statement}", names)
    expected = baseline()
    out = dev.empty(expected.shape, np.int32 if "arg" in code else expected.dtype)
    tensors = [dev.tensor(arrays[each]) for each in used]

    def ours(count: int) -> float:
        started = time.perf_counter()
        dev.submit(kernel, *tensors, out, count)
        dev.wait()
        return (time.perf_counter() - started) / count

    def theirs(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            baseline()
        return (time.perf_counter() - started) / count

    ours(1)
    tolerance = 0.1 if "sum" in code and name != "float32" else 0.02  # the orders of adding differ
    np.testing.assert_allclose(
        out.numpy().astype(np.float32), expected.astype(np.float32), tolerance
    )
    sides = (
        functools.partial(side, int(_SECONDS_A_SAMPLE / side(20)) + 1) for side in (ours, theirs)
    )
    return medians(*sides, repeats=5)


def _result_array(code: str, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    rows, columns = shape
    special = {
        "a.T": (columns, rows),
        "a[1:, 8:]": (rows - 1, columns - 8),
        "pl.concat(a, b)": (rows, 2 * columns),
        "pl.take_pattern(a, 'P1010')": (rows, columns // 2),
    }
    is_bitwise = code in FAMILIES["bitwise"]
    kind = bool if code == "a < b" else f"i{dtype.itemsize}" if is_bitwise else dtype
    return np.empty(special.get(code, shape), kind)


def rows() -> Iterator[Row]:
    with Device(workers=1) as dev, threadpool_limits(1):
        for family, statements in FAMILIES.items():
            for shape in (LARGE, SMALL):
                for name in TYPES:
                    times = {
                        code: _times(dev, code, text, shape, name)
                        for code, text in statements.items()
                    }
                    code, (ours, theirs) = max(
                        times.items(), key=lambda item: item[1][0] / item[1][1]
                    )
                    yield Row(
                        f"{family}, {shape[0]}x{shape[1]} {name}",
                        ours / theirs,
                        f"`{code}` {duration(ours)} against numpy {duration(theirs)}",
                        must=1 if shape == LARGE else None,
                    )
