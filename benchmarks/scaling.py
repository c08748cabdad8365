"""Idle CPU, memory, and whether costs stay flat as a program grows."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import psutil

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare, duration, medians
from benchmarks.submission import add_one
from orchestrator import Device, Tensor

FLAT = 1.5  # the most that counts as no growth on a noisy machine

SMALL_PROGRAM = """
from orchestrator import Device
from orchestrator.examples.vector_example import main
with Device() as dev:
    main(dev)
    print(flush=True)
    input()
"""


def megabytes(host: psutil.Process) -> float:
    return sum(each.memory_full_info().pss for each in (host, *host.children(recursive=True))) / 1e6


def idle_device() -> Iterator[Row]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SMALL_PROGRAM], **pipes) as program:
        program.stdout.readline()
        host = psutil.Process(program.pid)
        processes, seconds = host.children(recursive=True), 2
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(seconds)
        used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
        yield Row("idle device (% of a CPU)", 100 * used / seconds, f"over {seconds} s", must=1)
        yield Row("default device with its host (MB)", megabytes(host), "PSS", must=300)
        program.communicate(b"\n")


def many_tasks() -> Iterator[Row]:
    with Device() as dev:
        x = dev.zeros((1000, 1, 16))
        views = list(x)

        def run(tasks: int) -> None:
            for _ in range(tasks // len(views)):
                for view in views:
                    dev.submit(add_one, view)
            dev.wait()

        few = medians(lambda: run(100_000), repeats=9)[0] / 100_000
        memory_before = megabytes(psutil.Process())
        many = medians(lambda: run(10_000_000), repeats=1, warm=False)[0] / 10_000_000
        growth = megabytes(psutil.Process()) - memory_before
        assert (x.numpy() == 11_000).all()
    detail = f"{duration(many)} against {duration(few)}"
    yield Row("time per task, 10 million over 100 thousand", many / few, detail, must=FLAT)
    yield Row("memory growth over those tasks (MB)", growth, "PSS", must=10)


def live_views(name: str, views_of: Callable[[Device, int], list[Tensor]]) -> Row:
    """Every task waits for one that cannot start, so all their views are live at once."""
    tasks = 100_000
    with Device(task_window=1 << 17) as dev:
        gate, probe = dev.zeros(1, "int32"), dev.zeros(1)

        def workload(live: int) -> Callable[[], float]:
            views = views_of(dev, live) * (tasks // live)

            def run() -> float:
                gate.copy_from(0)
                held = (dev.submit(wait_for_host, gate),)
                started = time.perf_counter()
                for view in views:
                    dev.submit(add_one, view, after=held)
                probe.numpy()  # returns once the AICPU has entered every view
                elapsed = time.perf_counter() - started
                gate._view[0] = 1  # `copy_from` would wait for the task that it is to release
                dev.wait()
                return elapsed

            return run

        name = f"100,000 live {name} over 100"
        return compare(name, workload(tasks), workload(100), "100:", per=tasks, must=FLAT)


@pl.kernel
def wait_for_host(gate: pl.In) -> None:
    while gate[0] == 0:
        pass


def row_views(dev: Device, count: int) -> list[Tensor]:
    return list(dev.zeros((count, 1, 16)))


def rows_and_columns(dev: Device, count: int) -> list[Tensor]:
    half = count // 2
    x = dev.zeros((32, 16 * half))
    pieces = [x[i % 16, None, 16 * i : 16 * i + 16] for i in range(half)]
    columns = [x[16:, None, i].T for i in range(half)]
    return [view for pair in zip(pieces, columns, strict=True) for view in pair]


def rows() -> Iterator[Row]:
    yield from idle_device()
    yield from many_tasks()
    yield live_views("rows", row_views)
    yield live_views("rows and columns", rows_and_columns)
