"""What `checks="all"` costs over `"bounds"` in kernels that order their own pipes."""

from collections.abc import Callable, Iterator

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare
from orchestrator import Device, Tensor
from orchestrator.examples import double_buffer, manual_classifier
from orchestrator.testing import assert_close

MTE2, V, MTE3 = pl.Pipe.MTE2, pl.Pipe.V, pl.Pipe.MTE3
Submit = Callable[[Device], tuple[Callable[[], object], Tensor, np.ndarray]]


@pl.kernel(sync="manual")
def negate_in_place(x: pl.InOut, rows: pl.Const, columns: pl.Const) -> None:
    for row in range(0, x.shape[0], rows):
        for column in range(0, x.shape[1], columns):
            tile = pl.load(x, at=(row, column), shape=(rows, columns))
            pl.set_flag(MTE2, V, 0)
            pl.wait_flag(MTE2, V, 0)
            negated = -tile
            pl.set_flag(V, MTE3, 0)
            pl.wait_flag(V, MTE3, 0)
            pl.store(x, negated, at=(row, column))
            pl.set_flag(MTE3, MTE2, 0)
            pl.wait_flag(MTE3, MTE2, 0)


@pl.kernel(sync="manual")
def running_sum(x: pl.In, out: pl.Out) -> None:
    total = np.int32(0)
    for i in range(x.shape[0]):
        total += x[i]
        out[i] = total
    pl.dcci(out)


def _double_buffer(rows: int, tasks: int) -> Submit:
    def prepare(dev: Device) -> tuple[Callable[[], object], Tensor, np.ndarray]:
        x = np.random.default_rng(0).standard_normal((rows, double_buffer.COLUMNS), np.float32)
        given, out = dev.tensor(x), dev.zeros(x.shape, x.dtype)
        kernel = double_buffer.double_rows
        return lambda: [dev.submit(kernel, given, out) for _ in range(tasks)], out, x * 2

    return prepare


def _cube_chain(dev: Device) -> tuple[Callable[[], object], Tensor, np.ndarray]:
    x, weights = np.ones((16_384, 256), np.float16), np.ones((256, 32), np.float16)
    out = dev.zeros((16_384, 32), np.float32)
    tensors = dev.tensor(x), dev.tensor(weights), out
    return lambda: dev.submit(manual_classifier.score, *tensors), out, np.full(out.shape, 256.0)


def _in_place(rows: int, columns: int) -> Submit:
    def prepare(dev: Device) -> tuple[Callable[[], object], Tensor, np.ndarray]:
        x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        given = dev.tensor(x)
        return lambda: [dev.submit(negate_in_place, given, rows, columns) for _ in "12"], given, x

    return prepare


def _scalars(count: int, tasks: int) -> Submit:
    def prepare(dev: Device) -> tuple[Callable[[], object], Tensor, np.ndarray]:
        x, out = dev.tensor(np.ones(count, np.int32)), dev.zeros(count, np.int32)
        expected = np.arange(1, count + 1)
        return lambda: [dev.submit(running_sum, x, out) for _ in range(tasks)], out, expected

    return prepare


WORKLOADS = {
    "double_buffer, 32 MB": _double_buffer(65_536, 1),
    "double_buffer, 2,000 small tasks": _double_buffer(64, 2000),
    "cube chain": _cube_chain,
    "in place, 64x64 tiles": _in_place(64, 64),
    "in place, 16x16 tiles": _in_place(16, 16),
    "in place, 1x64 tiles": _in_place(1, 64),
    "scalar stores, 1M": _scalars(1 << 20, 1),
    "scalar stores, 1,000 small tasks": _scalars(1024, 1000),
}


def rows() -> Iterator[Row]:
    with Device(checks="all") as checked, Device(checks="bounds") as unchecked:
        for name, prepare in WORKLOADS.items():
            runs, results = [], []
            for dev in (checked, unchecked):
                submit, out, expected = prepare(dev)
                runs.append(lambda submit=submit, dev=dev: (submit(), dev.wait()))
                results.append((out, expected.astype(out.dtype)))
            title = f"manual checks, {name}"
            yield compare(title, runs[0], runs[1], '"bounds"', must=2, aim=1.3, repeats=15)
            for out, expected in results:
                assert_close(out, expected)
