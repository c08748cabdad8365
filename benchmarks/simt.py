"""SIMT kernels beside numba's CUDA simulator, per thread, and beside numpy."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from benchmarks.harness import Row, duration, medians
from orchestrator import Device
from orchestrator.testing import assert_close
from runtime.settings import load_settings

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
from numba import cuda

THREADS = 1 << 22
BLOCK, BINS, SIDE, TILE = 512, 256, 2048, 32
COLLATZ_NUMBERS, STEPS = 1 << 16, 20


@pl.simt
def vector_add(x: pl.In, y: pl.In, out: pl.Out, n: int) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i < n:
        out[i] = x[i] + y[i]


@cuda.jit
def numba_vector_add(x: Any, y: Any, out: Any, n: int) -> None:
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < n:
        out[i] = x[i] + y[i]


@pl.simt
def reduction(x: pl.In, sums: pl.Out) -> None:
    partial, t = pl.shared_array(BLOCK, np.float32), pl.thread_idx.x
    partial[t] = x[pl.block_idx.x * BLOCK + t]
    pl.syncthreads()
    step = BLOCK // 2
    while step > 0:
        if t < step:
            partial[t] += partial[t + step]
        pl.syncthreads()
        step //= 2
    if t == 0:
        sums[pl.block_idx.x] = partial[0]


@cuda.jit
def numba_reduction(x: Any, sums: Any) -> None:
    partial, t = cuda.shared.array(BLOCK, np.float32), cuda.threadIdx.x
    partial[t] = x[cuda.blockIdx.x * BLOCK + t]
    cuda.syncthreads()
    step = BLOCK // 2
    while step > 0:
        if t < step:
            partial[t] += partial[t + step]
        cuda.syncthreads()
        step //= 2
    if t == 0:
        sums[cuda.blockIdx.x] = partial[0]


@pl.simt
def histogram(x: pl.In, counts: pl.InOut) -> None:
    own, t = pl.shared_array(BINS, np.int32), pl.thread_idx.x
    own[t] = 0
    pl.syncthreads()
    for i in range(pl.block_idx.x * BINS + t, len(x), pl.grid_dim.x * BINS):
        pl.atomic_add(own, x[i], 1)
    pl.syncthreads()
    pl.atomic_add(counts, t, own[t])


@pl.simt
def transpose(x: pl.In, out: pl.Out) -> None:
    tile = pl.shared_array((TILE, TILE + 1), np.float32)
    tx, ty = pl.thread_idx.x, pl.thread_idx.y
    left, top = pl.block_idx.x * TILE, pl.block_idx.y * TILE
    tile[ty, tx] = x[top + ty, left + tx]
    pl.syncthreads()
    out[left + ty, top + tx] = tile[tx, ty]


@pl.simt
def collatz(steps: pl.Out) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    n, count = i + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    steps[i] = count


@pl.simt
def matmul(a: pl.In, b: pl.In, out: pl.Out) -> None:
    left, right = pl.shared_array((16, 16), np.float32), pl.shared_array((16, 16), np.float32)
    tx, ty = pl.thread_idx.x, pl.thread_idx.y
    row, column, total = pl.block_idx.y * 16 + ty, pl.block_idx.x * 16 + tx, 0.0
    for start in range(0, a.shape[1], 16):
        left[ty, tx], right[ty, tx] = a[row, start + tx], b[start + ty, column]
        pl.syncthreads()
        for k in range(16):
            total += left[ty, k] * right[k, tx]
        pl.syncthreads()
    out[row, column] = total


@pl.simt
def handed_on(x: pl.In, sums: pl.Out) -> None:
    """Each warp hands its sum over by a fence and a ticket, and the last to finish adds them."""
    warps, t = BLOCK // pl.warp_size, pl.thread_idx.x
    parts, tickets = pl.shared_array(warps, np.float32), pl.shared_array(1, np.int32)
    if t == 0:
        tickets[0] = 0
    pl.syncthreads()
    part = pl.reduce_add(x[pl.block_idx.x * BLOCK + t])
    if pl.lane_id == 0:
        parts[t // pl.warp_size] = part
        pl.threadfence_block()
        if pl.atomic_add(tickets, 0, 1) == warps - 1:
            total = 0.0
            for warp in range(warps):
                total += parts[warp]
            sums[pl.block_idx.x] = total


@pl.simt
def medians_of_nine(x: pl.In, out: pl.Out) -> None:
    i, own = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x, pl.local_array(9, np.float32)
    for count in range(9):
        value, place = x[count, i], count
        while place > 0 and own[place - 1] > value:
            own[place] = own[place - 1]
            place -= 1
        own[place] = value
    out[i] = own[4]


@pl.simt
def add_rows(x: pl.In, out: pl.InOut, n: int) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    for k in range(n):
        out[i * n + k] += x[i * n + k]


@pl.simt
def swap_neighbours(x: pl.In, out: pl.InOut) -> None:
    """A step of a sorting network, in place."""
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i ^ 1 > i:
        out[i], out[i ^ 1] = out[i ^ 1] + x[i ^ 1], out[i] + x[i]


@pl.simt
def take_tickets(bins: pl.In, counts: pl.InOut, tickets: pl.Out) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    tickets[i] = pl.atomic_add(counts, bins[i], 1)


@pl.simt
def label(index: pl.In, out: pl.Out) -> None:
    """Blocks write the same bits to the same random elements, which no proof can tell."""
    chosen = index[pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x]
    out[chosen] = chosen


@pl.simt
def smooth(x: pl.In, out: pl.InOut) -> None:
    first, stride = (
        pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x,
        pl.grid_dim.x * pl.block_dim.x,
    )
    for step in range(STEPS):
        for i in range(first + 1, len(x) - 1, stride):
            out[1 - step % 2, i] = x[i] + (out[step % 2, i - 1] + out[step % 2, i + 1]) * 0.25
        pl.sync_all()


def numpy_smooth(x: np.ndarray) -> np.ndarray:
    out = np.zeros((2, len(x)), np.float32)
    for step in range(STEPS):
        out[1 - step % 2, 1:-1] = x[1:-1] + (out[step % 2, :-2] + out[step % 2, 2:]) * 0.25
    return out


def numpy_label(index: np.ndarray) -> np.ndarray:
    out = np.zeros_like(index)
    out[index] = index
    return out


def numpy_collatz() -> np.ndarray:
    n, steps = np.arange(1, COLLATZ_NUMBERS + 1), np.zeros(COLLATZ_NUMBERS, np.int32)
    owners = np.arange(COLLATZ_NUMBERS)
    while (going := n != 1).any():
        n, owners = n[going], owners[going]
        n = np.where(n & 1, 3 * n + 1, n >> 1)
        steps[owners] += 1
    return steps


class Workload(NamedTuple):
    name: str
    kernel: pl.Kernel
    arguments: tuple[Any, ...]
    output: int  # its place among the arguments
    launch: dict[str, Any]
    with_numpy: Callable[[], np.ndarray]
    # A launch of one block in numba's simulator, and the speed-ups over it: must, aim.
    with_numba: Callable[[], object] | None = None
    speedups: tuple[float, float | None] = (0, None)


def workloads() -> list[Workload]:
    rng = np.random.default_rng(0)
    x, y = rng.random((2, THREADS), np.float32)
    out, sums = np.zeros_like(x), np.zeros(THREADS // BLOCK, np.float32)
    values, square = rng.integers(0, BINS, THREADS, np.int32), x.reshape(SIDE, SIDE)
    turned, few = np.zeros_like(square), (x[:BLOCK], y[:BLOCK], out[:BLOCK])
    a, nine = x[: 1 << 16].reshape(256, 256), x[: 9 << 18].reshape(9, -1)
    flat = {"blocks": THREADS // BLOCK, "threads": BLOCK}
    return [
        Workload(
            "vector add",
            vector_add,
            (x, y, out, THREADS),
            2,
            flat,
            lambda: np.add(x, y, out=out),
            lambda: numba_vector_add[1, BLOCK](*few, BLOCK),
            (10_000, None),
        ),
        Workload(
            "reduction",
            reduction,
            (x, sums),
            1,
            flat,
            lambda: x.reshape(-1, BLOCK).sum(1),
            lambda: numba_reduction[1, BLOCK](x[:BLOCK], sums),
            (10_000, 50_000),
        ),
        Workload(
            "histogram",
            histogram,
            (values, np.zeros(BINS, np.int32)),
            1,
            {"blocks": 256, "threads": BINS},
            lambda: np.bincount(values),
        ),
        Workload(
            "transpose",
            transpose,
            (square, turned),
            1,
            {"blocks": (SIDE // TILE, SIDE // TILE), "threads": (TILE, TILE)},
            lambda: np.positive(square.T, out=turned),
        ),
        Workload(
            "divergent loop",
            collatz,
            (np.zeros(COLLATZ_NUMBERS, np.int32),),
            0,
            {"blocks": COLLATZ_NUMBERS // BLOCK, "threads": BLOCK},
            numpy_collatz,
        ),
        Workload(
            "tiled matmul",
            matmul,
            (a, a, np.zeros_like(a)),
            2,
            {"blocks": (16, 16), "threads": (16, 16)},
            lambda: a @ a,
        ),
        Workload("hand-over", handed_on, (x, sums), 1, flat, lambda: x.reshape(-1, BLOCK).sum(1)),
        Workload(
            "local array",
            medians_of_nine,
            (nine, np.zeros_like(nine[0])),
            1,
            {"blocks": nine.shape[1] // BLOCK, "threads": BLOCK},
            lambda: np.sort(nine, axis=0)[4],
        ),
    ]


def hard_to_check() -> list[Workload]:
    """The access patterns that have cost the checks most."""
    rng, count = np.random.default_rng(0), THREADS // 4
    x, index = rng.random(count, np.float32), rng.integers(0, count, count, np.int32)
    out, words, line = np.zeros_like(x), np.zeros_like(index), x[: 1 << 16]
    flat, half, few = ({"blocks": n, "threads": 256} for n in (count // 256, count // 512, 16))
    rows, tickets = (x, out, 2), (index, words, words)
    return [
        Workload("rows of two", add_rows, rows, 1, half, lambda: x + out),
        Workload(
            "pairs", swap_neighbours, (x, out), 1, flat, lambda: x.reshape(-1, 2)[:, ::-1].ravel()
        ),
        Workload(
            "tickets", take_tickets, tickets, 1, flat, lambda: np.bincount(index, None, count)
        ),
        Workload("equal writes", label, (index, words), 1, flat, lambda: numpy_label(index)),
        Workload(
            "grid barriers",
            smooth,
            (line, np.zeros((2, len(line)), np.float32)),
            1,
            few,
            lambda: numpy_smooth(line),
        ),
    ]


def rows() -> Iterator[Row]:
    with Device() as checked, Device(checks="bounds") as unchecked:
        for workload in workloads() + hard_to_check():
            yield from measure(workload, checked, unchecked)


def measure(work: Workload, *devices: Device) -> Iterator[Row]:
    def ours(dev: Device, arguments: list[Any]) -> float:
        arguments[work.output].copy_from(0)
        started = time.perf_counter()
        dev.submit(work.kernel, *arguments, **work.launch)
        dev.wait()
        return time.perf_counter() - started

    placed = [
        [dev.tensor(x) if isinstance(x, np.ndarray) else x for x in work.arguments]
        for dev in devices
    ]
    runs = [functools.partial(ours, *pair) for pair in zip(devices, placed, strict=True)]
    peers = [work.with_numba] if work.with_numba else []
    checked, unchecked, numpy, *numba = medians(*runs, work.with_numpy, *peers, repeats=5)
    for arguments in placed:
        assert_close(arguments[work.output], work.with_numpy())
    name = f"SIMT {work.name}"
    if numba:
        rate, their_rate = THREADS / checked, BLOCK / numba[0]
        must, aim = (times and 1 / times for times in work.speedups)
        detail = f"{rate / 1e6:,.0f}M threads/s, {rate / their_rate:,.0f}x {their_rate:,.0f}/s"
        yield Row(f"{name}, over numba's simulator", their_rate / rate, detail, must, aim)
    detail = f"{duration(unchecked)} against numpy {duration(numpy)}"
    aim = 2 if work.kernel is vector_add else None
    yield Row(f"{name}, checks=bounds, over numpy", unchecked / numpy, detail, aim=aim)
    yield Row(f"{name}, checks=all over bounds", checked / unchecked, duration(checked), 10, 4)
    [seconds] = medians(functools.partial(compile_anew, work), repeats=3)
    yield Row(f"{name}, ms to compile", seconds * 1e3, "with an empty cache")


def compile_anew(work: Workload) -> float:
    specs = [
        TensorSpec(x.dtype, x.shape) if isinstance(x, np.ndarray) else None for x in work.arguments
    ]
    settings = load_settings()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, RINGSIDE_CACHE_DIR=cache),
    ):
        started = time.perf_counter()
        compile_kernel(work.kernel, specs, settings)
        return time.perf_counter() - started
