"""Replaying recorded graphs of tiny tasks, beside OpenMP running the same graphs. Needs `cc`."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare
from benchmarks.submission import add_one
from orchestrator import Device
from orchestrator.testing import assert_close

TASKS, WIDTH = 32_768, 16
# OpenMP's threads spin for a while after a region, and would take our CPUs.
SETTLE_SECONDS = 0.03


@pl.kernel
def smooth(a: pl.In, b: pl.In, c: pl.In, out: pl.Out) -> None:
    pl.store(out, (pl.load(a) + pl.load(b) + pl.load(c)) * 0.25 + 1.0)


def stencil(task: int) -> tuple[int, ...]:
    step, point = divmod(task, WIDTH)
    old, new = step % 2 * WIDTH, (step + 1) % 2 * WIDTH
    return new + point, old + max(point - 1, 0), old + point, old + min(point + 1, WIDTH - 1)


# For each task: the row that it writes, and the three that it reads, if any.
GRAPHS: dict[str, Callable[[int], tuple[int, ...]]] = {
    "independent": lambda task: (task,),
    "chain": lambda task: (0,),
    "16-wide stencil": stencil,
}


def build_openmp(source: str, folder: str) -> ctypes.CDLL:
    library = Path(folder, "baseline.so")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, Path(__file__).with_name(source), "-o", library], check=True)
    return ctypes.CDLL(str(library))


def replay_row(dev: Device, name: str, run_graph: Callable[..., float]) -> Row:
    tasks = [GRAPHS[name](task) for task in range(TASKS)]
    array = np.random.default_rng(0).random((1 + max(map(max, tasks)), 16), np.float32)
    tensor = dev.tensor(array)
    table = np.array([(*task, 0, 0, 0)[:4] for task in tasks], np.int32)
    views = list(tensor)
    with dev.record() as graph:
        for out, *inputs in tasks:
            dev.submit(smooth if inputs else add_one, *(views[row] for row in inputs), views[out])

    def ours() -> float:
        time.sleep(SETTLE_SECONDS)
        started = time.perf_counter()
        graph.replay()
        dev.wait()
        return time.perf_counter() - started

    def theirs() -> float:
        return run_graph(array.ctypes, table.ctypes, TASKS, len(tasks[0]) - 1)

    row = compare(
        f"replay: {name}", ours, theirs, "OpenMP", per=TASKS, must=0.5, aim=0.2, repeats=15
    )
    assert_close(tensor, array)
    return row


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, Device() as dev:
        run_graph = build_openmp("openmp_graphs.c", folder).run_graph
        run_graph.restype = ctypes.c_double
        for name in GRAPHS:
            yield replay_row(dev, name, run_graph)
