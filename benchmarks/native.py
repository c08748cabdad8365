"""`pl.native`: what a task costs beside a compiled one, and what a second worker gains."""

import ctypes
import itertools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aicore_sim import lang as pl
from benchmarks.c_kernels import build
from benchmarks.harness import Row, compare, duration, medians
from orchestrator import Device

TASKS = 5_000
INCREMENT = "KERNEL { DATA(float, 0)[0] += 1; }"
BUSY = """
float work(int steps) {
    float x = 0;
    for (int i = 0; i < steps; i++) x = x * 0.5f + 1;
    return x;
}
KERNEL { DATA(float, 0)[16 * BLOCK_INDEX] = work(args[1]); }
"""


@pl.kernel
def increment(x: pl.InOut):
    pl.store(x, pl.load(x) + 1)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = build(Path(folder, "increment.so"), INCREMENT)
        native, cube = pl.native(path, [pl.InOut]), pl.native(path, [pl.InOut], core="aic")
        busy_path = build(Path(folder, "busy.so"), BUSY)
        busy, library = pl.native(busy_path, [pl.Out, int]), ctypes.CDLL(busy_path)
    yield from overheads(native, pl.mix(cube, native, native))
    yield from speed_ups(busy)
    yield machines_speed_up(library)


def overheads(native: pl.Kernel, mix: pl.Kernel) -> Iterator[Row]:
    with Device() as dev:
        tensors = [dev.zeros(1024)[:8] for _ in range(500)]

        def run(kernel: pl.Kernel, spread: int, wait_each: bool = False) -> None:
            for tensor in itertools.islice(itertools.cycle(tensors[:spread]), TASKS):
                dev.submit(kernel, tensor)
                if wait_each:
                    dev.wait()
            dev.wait()

        for name, kernel, *options in (
            ("independent tasks", native, len(tensors)),
            ("a chain", native, 1),
            ("submit and wait", native, 1, True),
            ("independent MIX tasks", mix, len(tensors)),
        ):
            yield compare(
                f"native, {name}",
                lambda kernel=kernel, options=options: run(kernel, *options),
                lambda options=options: run(increment, *options),
                "a compiled task",
                per=TASKS,
                repeats=5,
            )

    def first_task() -> float:
        with Device() as dev:
            x = dev.zeros(8)
            dev.submit(increment, x)
            dev.wait()
            started = time.perf_counter()
            dev.submit(native, x)
            dev.wait()
            return time.perf_counter() - started

    (seconds,) = medians(first_task, repeats=5)
    yield Row("native, a device's first task (ms)", seconds * 1e3, duration(seconds))


def speed_ups(busy: pl.Kernel) -> Iterator[Row]:
    with Device(workers=1) as one, Device(workers=2) as two:

        def run(dev: Device, blocks: int, steps: int) -> None:
            dev.submit(busy, dev.empty(16 * blocks), steps, blocks=blocks)
            dev.wait()

        for work in ((4000, 20_000), (200, 400_000)):
            yield compare(
                f"native, {work[0]} blocks on two workers",
                lambda work=work: run(two, *work),
                lambda work=work: run(one, *work),
                "one worker",
                per=work[0],
                repeats=5,
            )


def machines_speed_up(library: ctypes.CDLL) -> Row:
    """The best that the rows above could show, given whatever else this machine is running."""

    def run(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(library.work, [80_000_000 // threads] * threads))

    name = "the same loop on two plain threads"
    return compare(name, lambda: run(2), lambda: run(1), "one thread", repeats=5)
