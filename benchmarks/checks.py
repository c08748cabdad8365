"""What `checks="all"` costs over `"bounds"` where cores could race. `simt` has more rows."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare
from orchestrator import Device, collectives
from orchestrator.examples import bgemm
from orchestrator.testing import assert_close

SIDE, TILE, TASKS = 2048, (64, 128), 20_000
RNG = np.random.default_rng(0)
# Given a device, returns what to time, and a function that verifies the result.
Workload = Callable[[Device], tuple[Callable[[], object], Callable[[], None]]]


@pl.kernel
def add_tiles(x: pl.In, y: pl.In, out: pl.Out) -> None:
    across = x.shape[1] // TILE[1]
    at = (pl.block_idx.x // across * TILE[0], pl.block_idx.x % across * TILE[1])
    pl.store(out, pl.load(x, at, TILE) + pl.load(y, at, TILE), at)


@pl.kernel
def softmax(x: pl.In, out: pl.Out) -> None:
    rows = pl.load(x[pl.block_idx.x])
    powers = pl.exp(rows - pl.row_max(rows))
    pl.store(out[pl.block_idx.x], powers / pl.row_sum(powers))


@pl.kernel(core="aic")
def multiply(a: pl.In, b: pl.In, out: pl.Out) -> None:
    pl.store(out[pl.block_idx.x], pl.load(a[pl.block_idx.x]) @ pl.load(b))


@pl.kernel
def smooth(x: pl.InOut, steps: int) -> None:
    mine, following = pl.block_idx.x, (pl.block_idx.x + 1) % pl.grid_dim.x
    for _ in range(steps):
        mean = (pl.load(x[mine]) + pl.load(x[following])) * 0.5
        pl.sync_all()
        pl.store(x[mine], mean)
        pl.sync_all()


@pl.kernel
def add_listed_tiles(x: pl.In, y: pl.In, corners: pl.In, out: pl.Out) -> None:
    at = (corners[pl.block_idx.x, 0], corners[pl.block_idx.x, 1])
    pl.store(out, pl.load(x, at, TILE) + pl.load(y, at, TILE), at)


@pl.kernel
def smooth_in_turn(x: pl.InOut, steps: int) -> None:
    for step in range(steps):
        mine, following = (pl.block_idx.x + step) % 16, (pl.block_idx.x + step + 1) % 16
        mean = (pl.load(x[mine]) + pl.load(x[following])) * 0.5
        pl.sync_all()
        pl.store(x[mine], mean)
        pl.sync_all()


@pl.kernel
def increment_part(x: pl.InOut, part: int) -> None:
    pl.store(x[part], pl.load(x[part]) + 1)


@pl.kernel
def running_sum(x: pl.In, out: pl.Out) -> None:
    total = 0
    for column in range(x.shape[1]):
        total += x[pl.block_idx.x, column]
        out[pl.block_idx.x, column] = total


@pl.kernel
def running_sum_listed(x: pl.In, rows: pl.In, out: pl.Out) -> None:
    row, total = rows[pl.block_idx.x], 0
    for column in range(x.shape[1]):
        total += x[row, column]
        out[row, column] = total


@pl.kernel
def increment(x: pl.InOut) -> None:
    pl.store(x, pl.load(x) + 1)


@pl.simt
def permute(x: pl.In, index: pl.In, out: pl.Out) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    out[index[i]] = x[i]


@pl.simt
def axpy(x: pl.In, y: pl.InOut) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    y[i] = x[i] + 0.0 * y[i]


@pl.simt
def walk_rows(x: pl.In, out: pl.InOut) -> None:
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    for k in range(32):
        out[i * 32 + k] += x[i * 32 + k]


def one_task(
    kernel: pl.Kernel, inputs: list[np.ndarray], expected: np.ndarray, **launch: int
) -> Workload:
    def prepare(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
        tensors = [*map(dev.tensor, inputs), dev.zeros(expected.shape, expected.dtype)]
        run = functools.partial(dev.submit, kernel, *tensors, **launch)  # type: ignore[arg-type]
        return run, lambda: assert_close(tensors[-1], expected, rtol=1e-4)

    return prepare


def with_barriers(kernel: pl.Kernel) -> Workload:
    def prepare(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
        x = dev.tensor(RNG.random((16, *TILE), np.float32))
        mean = x.numpy().mean(axis=0)
        run = functools.partial(dev.submit, kernel, x, 100, blocks=16)
        return run, lambda: assert_close(x[0], mean, atol=1e-3)

    return prepare


def own_rows(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
    counts = RNG.integers(0, 9, SIDE * SIDE).astype(np.float32)
    x, out, runs = dev.tensor(counts), dev.zeros(counts.size), []

    def run() -> None:
        runs.append(dev.submit(walk_rows, x, out, blocks=counts.size // 32 // 512, threads=512))

    return run, lambda: assert_close(out, counts * len(runs))


def manual_scope(shape: tuple[int, int], tasks: int, by_view: bool = True) -> Workload:
    def prepare(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
        x = dev.zeros((16, *shape))
        calls = [(increment, x[i]) if by_view else (increment_part, x, i) for i in range(16)]
        runs = []

        def run() -> None:
            runs.append(tasks // 16)
            with dev.scope(manual=True):
                last = [dev.submit(None)] * 16
                for task in range(tasks):
                    last[task % 16] = dev.submit(*calls[task % 16], after=[last[task % 16]])

        return run, lambda: assert_close(x, sum(runs))

    return prepare


def mixed_products(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
    a, b = bgemm.make_inputs(4, 4)
    left, right = dev.tensor(bgemm.tile_first(a)), dev.tensor(bgemm.tile_first(b))
    c, runs = dev.zeros(left.shape), []
    return lambda: runs.append(bgemm.submit_bgemm(dev, left, right, c)), lambda: assert_close(
        c, bgemm.tile_first(a @ b) * len(runs), rtol=1e-3, atol=1e-6
    )


def allreduce(dev: Device) -> tuple[Callable[[], object], Callable[[], None]]:
    group = dev.group(2)
    inputs = [chip.tensor(np.arange(1 << 20, dtype=np.float32)) for chip in group]
    outputs = [chip.empty(1 << 20) for chip in group]

    def run() -> None:
        collectives.allreduce(group, inputs, outputs)
        group.wait()

    return run, lambda: assert_close(outputs[1], 2 * np.arange(1 << 20))


def workloads() -> Iterator[tuple[str, Workload, bool]]:
    """Each with its name, and whether it is SIMT."""
    x, y = RNG.random((2, SIDE, SIDE), np.float32)
    tiles = x.size // (TILE[0] * TILE[1])
    yield "add, a block for each tile", one_task(add_tiles, [x, y], x + y, blocks=tiles), False
    rows = x.reshape(tiles, *TILE)
    shares = np.exp(rows) / np.exp(rows).sum(axis=2, keepdims=True)
    yield "softmax", one_task(softmax, [rows], shares, blocks=tiles), False
    b = y[:128, :128]
    yield "matmul", one_task(multiply, [rows, b], rows @ b, blocks=tiles), False
    yield "16 blocks with barriers", with_barriers(smooth), False
    counts = RNG.integers(0, 9, (256, 4096), np.int32)
    sums = counts.cumsum(axis=1, dtype=np.int32)
    yield "scalar loops", one_task(running_sum, [counts], sums, blocks=256), False
    yield "manual scope, 64x128 tasks", manual_scope(TILE, TASKS // 5), False
    yield "manual scope, 1x16 tasks", manual_scope((1, 16), TASKS), False
    yield "MIX tasks of 64x64", mixed_products, False
    # No proof can spare these their log.
    corners = RNG.permutation(np.mgrid[: SIDE : TILE[0], : SIDE : TILE[1]].reshape(2, -1).T)
    listed = one_task(add_listed_tiles, [x, y, corners], x + y, blocks=tiles)
    yield "add, tiles listed in a table", listed, False
    listed = one_task(running_sum_listed, [counts, RNG.permutation(256)], sums, blocks=256)
    yield "scalar loops, rows listed in a table", listed, False
    yield "16 blocks with barriers, parts rotate", with_barriers(smooth_in_turn), False
    yield "manual scope, 64x128 parts of one tensor", manual_scope(TILE, TASKS // 5, False), False
    yield "manual scope, 1x16 parts of one tensor", manual_scope((1, 16), TASKS, False), False
    yield "allreduce of 4 MiB", allreduce, False
    flat, launch = x.reshape(-1), {"blocks": x.size // 512, "threads": 512}
    yield "SIMT update in place", one_task(axpy, [flat], flat, **launch), True
    index = RNG.permutation(x.size).astype(np.int32)
    yield (
        "SIMT random scatter",
        one_task(permute, [flat, index], flat[index.argsort()], **launch),
        True,
    )
    yield "SIMT threads walk their own rows", own_rows, True


def rows() -> Iterator[Row]:
    def timed(dev: Device, run: Callable[[], object]) -> None:
        run()
        dev.wait()

    with Device() as checked, Device(checks="bounds") as unchecked:
        for name, prepare, is_simt in workloads():
            (ours, verify), (baseline, verify_baseline) = prepare(checked), prepare(unchecked)
            yield compare(
                f"checks: {name}",
                functools.partial(timed, checked, ours),
                functools.partial(timed, unchecked, baseline),
                "bounds",
                must=10 if is_simt else 2,
                aim=4 if is_simt else 1.3,
            )
            verify()
            verify_baseline()
