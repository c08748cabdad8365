"""Task Bench's patterns: the smallest task that keeps 50% efficiency, beside OpenMP's. Needs `cc`.

Efficiency is the time that the work alone would take on two CPUs, over the time taken. A task's
size is the wall time, times two CPUs, over the number of tasks.
"""

import ctypes
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, duration
from benchmarks.replay import SETTLE_SECONDS, build_openmp
from orchestrator import Device

WIDTH, LEVELS, CPUS = 16, 128, 2
STEP_COUNTS = [round(2 ** (power / 2)) for power in range(28, 7, -1)]

# The points of the level before that a point reads.
PATTERNS: dict[str, Callable[[int, int], list[int]]] = {
    "stencil": lambda level, x: [max(x - 1, 0), x, min(x + 1, WIDTH - 1)],
    "FFT": lambda level, x: [(x - 2 ** (level % 4)) % WIDTH, x, (x + 2 ** (level % 4)) % WIDTH],
    "all-to-all": lambda level, x: list(range(WIDTH)),
    "random": lambda level, x: random.Random(level * WIDTH + x).sample(range(WIDTH), 3),
}


@pl.func
def work(value, steps):
    for _ in range(steps):
        value = value * value + value + 1
    return value


@pl.kernel
def from_three(a: pl.In, b: pl.In, c: pl.In, out: pl.Out, steps: pl.In) -> None:
    out[0] = work(a[0] + b[0] + c[0], steps[0])


@pl.kernel
def from_all(level: pl.In, out: pl.Out, steps: pl.In) -> None:
    total = np.uint32(0)
    for x in range(WIDTH):
        total += level[x, 0]
    out[0] = work(total, steps[0])


def smallest_efficient(run: Callable[[int], float]) -> float:
    """`run(steps)` returns seconds. The largest size gives the speed of the work alone."""

    def task_seconds(steps: int) -> float:
        return statistics.median(run(steps) for _ in range(3)) * CPUS / (WIDTH * LEVELS)

    time.sleep(SETTLE_SECONDS)
    smallest = task_seconds(STEP_COUNTS[0])
    step_seconds = smallest / STEP_COUNTS[0]
    for steps in STEP_COUNTS[1:]:
        seconds = task_seconds(steps)
        step_seconds = min(step_seconds, seconds / steps)
        if steps * step_seconds / seconds >= 0.5:
            smallest = min(smallest, seconds)
    return smallest


def pattern_rows(dev: Device, name: str, run_grid: Callable[..., float]) -> Iterator[Row]:
    tasks = [
        [(level + 1) % 2 * WIDTH + x, *(level % 2 * WIDTH + y for y in PATTERNS[name](level, x))]
        for level in range(LEVELS)
        for x in range(WIDTH)
    ]
    table, array = np.array(tasks, np.int32), np.arange(2 * WIDTH * 16, dtype=np.uint32)
    cells, step_count = dev.tensor(array.reshape(-1, 16)), dev.zeros(1, np.int32)
    views, levels = list(cells), list(cells.reshape(2, WIDTH, 16))
    calls = [
        (from_all, levels[inputs[0] // WIDTH], views[out], step_count)
        if len(inputs) == WIDTH
        else (from_three, *(views[cell] for cell in inputs), views[out], step_count)
        for out, *inputs in tasks
    ]

    def submit_all() -> None:
        for call in calls:
            dev.submit(*call)

    with dev.record() as graph:
        submit_all()

    def timed(start: Callable[[], object]) -> Callable[[int], float]:
        def run(steps: int) -> float:
            step_count.copy_from(steps)
            started = time.perf_counter()
            start()
            dev.wait()
            return time.perf_counter() - started

        return run

    def openmp(steps: int) -> float:
        return run_grid(array.ctypes, table.ctypes, len(tasks), len(tasks[0]) - 1, steps)

    for run in (timed(submit_all), timed(graph.replay), openmp, openmp):
        run(5)
    np.testing.assert_array_equal(cells.numpy().reshape(-1), array)
    theirs = smallest_efficient(openmp)
    for way, start in (("submit", submit_all), ("replay", graph.replay)):
        ours = smallest_efficient(timed(start))
        detail = f"{duration(ours)} against OpenMP {duration(theirs)}"
        yield Row(f"smallest efficient task: {name}, {way}", ours / theirs, detail)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, Device(workers=CPUS) as dev:
        run_grid = build_openmp("openmp_task_bench.c", folder).run_grid
        run_grid.restype = ctypes.c_double
        for name in PATTERNS:
            yield from pattern_rows(dev, name, run_grid)
