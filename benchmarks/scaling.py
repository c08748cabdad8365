"""Idle CPU, memory, and whether costs stay flat as a program grows."""

import contextlib
import io
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare, duration, medians
from benchmarks.submission import add_one
from orchestrator import Device, Tensor, collectives
from orchestrator.examples import paged_attention
from orchestrator.examples.benchmark_bgemm import submit_bgemm
from orchestrator.testing import assert_close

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


# Given a device and a size, a feature prepares its tensors. It returns what submits the work, and
# what checks the result of having run that so many times.
Work = tuple[Callable[[], object], Callable[[int], object]]
Feature = Callable[[Device, int], Work]
LEAST_MEGABYTES = 4  # smaller changes of PSS are noise
REPEATS = 3


def tenfold(name: str, feature: Feature, size: int) -> Row:
    """The worse of time and memory for each unit of work, at ten times the size."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        runs, checks, grown = [], [], []
        for units in (size, 10 * size):
            dev = stack.enter_context(Device())
            dev.submit(add_one, dev.zeros((1, 16)))
            dev.wait()
            before = megabytes(psutil.Process())
            submit, check = feature(dev, units)
            runs.append(lambda submit=submit, dev=dev: (submit(), dev.group().wait()))
            checks.append(check)
            runs[-1]()
            grown.append(max(megabytes(psutil.Process()) - before, LEAST_MEGABYTES))
        small, large = medians(*runs, repeats=REPEATS, warm=False)
        for check in checks:
            check(1 + REPEATS)
    detail = f"{duration(small)} to {duration(large)}, {grown[0]:.0f} to {grown[1]:.0f} MB"
    worst = max(large / small, grown[1] / grown[0]) / 10
    return Row(f"{name}, {10 * size:,} over {size:,}", worst, detail, must=FLAT)


def counts_runs(x: Tensor, each: int = 1) -> Callable[[int], object]:
    return lambda runs: assert_close(x, runs * each)


def attention(dev: Device, context: int) -> Work:
    inputs = paged_attention.make_inputs([context], 16, 128, 128)
    on_device = paged_attention.Inputs(*map(dev.tensor, inputs))
    out = dev.zeros(inputs.queries.shape)
    return (
        lambda: (out.copy_from(0), paged_attention.submit_attention(dev, on_device, out)),
        lambda _: assert_close(out, paged_attention.with_numpy(inputs), rtol=1e-3, atol=1e-3),
    )


def bgemm(dev: Device, groups: int) -> Work:
    a = dev.tensor(np.ones((groups, 2, 4, 128, 128), np.float32))
    c = dev.zeros((groups, 4, 128, 128))
    return lambda: submit_bgemm(dev, a, a, c), counts_runs(c, 2 * 128)


@pl.simt
def add_by_thread(x: pl.InOut) -> None:
    x[pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x] += 1


def simt_launches(dev: Device, launches: int) -> Work:
    x = dev.zeros(256)
    return (
        lambda: [dev.submit(add_by_thread, x, blocks=2, threads=128) for _ in range(launches)],
        counts_runs(x, launches),
    )


def simt_blocks(dev: Device, blocks: int) -> Work:
    x = dev.zeros(256 * blocks)
    return lambda: dev.submit(add_by_thread, x, blocks=blocks, threads=256), counts_runs(x)


@pl.kernel
def add_by_block(x: pl.InOut) -> None:
    pl.store(x[pl.block_idx.x], pl.load(x[pl.block_idx.x]) + 1)


def tile_blocks(dev: Device, blocks: int) -> Work:
    x = dev.zeros((blocks, 64))
    return lambda: dev.submit(add_by_block, x, blocks=blocks), counts_runs(x)


@pl.kernel
def add_in_turns(x: pl.InOut, steps: int) -> None:
    for step in range(steps):
        row = x[(pl.block_idx.x + step) % pl.grid_dim.x]
        pl.store(row, pl.load(row) + 1)
        pl.sync_all()


def barrier_steps(dev: Device, steps: int) -> Work:
    x = dev.zeros((8, 64))
    return lambda: dev.submit(add_in_turns, x, steps, blocks=8), counts_runs(x, steps)


def recorded(dev: Device, tasks: int) -> Work:
    """Each row of a tensor is recorded, and swapped for a row of another."""
    old, new = dev.zeros((2, tasks, 1, 16))

    def record_and_replay() -> None:
        with dev.record() as graph:
            for row in old:
                dev.submit(add_one, row)
        graph.replay(swap=dict(zip(old, new, strict=True)))

    return record_and_replay, counts_runs(new)


@pl.kernel
def next_of_first(x: pl.In, out: pl.Out) -> None:
    pl.store(out, pl.load(x[0]) + 1)


def fan(dev: Device, width: int) -> Work:
    hub, spokes = dev.zeros((1, 16)), dev.zeros((width, 16))
    views = list(spokes)

    def out_and_in() -> None:
        for view in views:
            dev.submit(next_of_first, hub, view)
        dev.submit(next_of_first, spokes, hub)

    return out_and_in, counts_runs(hub, 2)


def nested_scopes(dev: Device, depth: int) -> Work:
    x, times = dev.zeros((1, 16)), 200

    def descend(outer: Tensor, left: int) -> None:
        with dev.scope():
            inner = dev.alloc((1, 16)) if left > 1 else x
            dev.submit(next_of_first, outer, inner)
            if left > 1:
                descend(inner, left - 1)

    return lambda: [descend(x, depth) for _ in range(times)], counts_runs(x, times * depth)


def tensors(dev: Device, count: int) -> Work:
    made: list[Tensor] = []

    def make_and_use() -> None:
        made[:] = [dev.zeros((1, 16 * (1 + number % 50))) for number in range(count)]
        for tensor in made:
            dev.submit(add_one, tensor[:, :16])

    return make_and_use, lambda _: assert_close(made[-1][:, :16], 1)


@pl.kernel
def count_aloud(lines: int) -> None:
    for line in range(lines):
        pl.printf("line %d\n", line)


def prints(dev: Device, lines: int) -> Work:
    def check(runs: int) -> None:
        assert sys.stdout.getvalue().count(f"line {lines - 1}\n") >= runs

    return lambda: dev.submit(count_aloud, lines), check


def allreduce(dev: Device, elements: int, calls: int = 1) -> Work:
    group = dev.group(2)
    xs = [chip.tensor(np.ones(elements, np.float32)) for chip in group]
    sums = [chip.empty(elements) for chip in group]
    return (
        lambda: [collectives.allreduce(group, xs, sums) for _ in range(calls)],
        lambda _: assert_close(sums[1], 2),
    )


def windows(dev: Device, count: int) -> Work:
    group, made = dev.group(2), []

    def make() -> None:
        made[:] = [group.window(16, np.float32) for _ in range(count)]

    return make, lambda _: assert_close(made[-1][1], 0)


def compiling(body: Callable[[int], list[str]], each_a_kernel: bool = False) -> Feature:
    """Lines that add `size` to `x`, compiled afresh each time: `NEW` defeats the cache."""

    def feature(dev: Device, size: int) -> Work:
        x = dev.zeros((8, 64))

        def compile_and_submit() -> None:
            bodies = [body(1)] * size if each_a_kernel else [body(size)]
            source = "from aicore_sim import lang as pl\n"
            for number, lines in enumerate(bodies):
                text = "\n    ".join([f"@pl.kernel\ndef kernel{number}(x: pl.InOut):", *lines])
                source += text.replace("NEW", repr(-random.random())) + "\n"
            with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
                print(source, file=file, flush=True)
                kernels = runpy.run_path(file.name)
                for number in range(len(bodies)):
                    dev.submit(kernels[f"kernel{number}"], x)

        return compile_and_submit, counts_runs(x, size)

    return feature


def long_body(size: int) -> list[str]:
    return ["t = pl.load(x)", *["t = pl.maximum(t, NEW) + 1"] * size, "pl.store(x, t)"]


def many_tiles(size: int) -> list[str]:
    made = [f"t{n} = pl.full(x.shape, 1, x.dtype)" for n in range(size)]
    added = [f"t += t{n}" for n in range(size)]
    return ["t = pl.maximum(pl.load(x), NEW)", *made, *added, "pl.store(x, t)"]


FEATURES: dict[str, tuple[Feature, int]] = {
    "paged_attention's context": (attention, 8192),
    "bgemm's groups": (bgemm, 20),
    "SIMT launches": (simt_launches, 1000),
    "SIMT blocks": (simt_blocks, 4000),
    "blocks": (tile_blocks, 6000),
    "barrier steps": (barrier_steps, 500),
    "recorded tasks and swaps": (recorded, 300),
    "fan-out and fan-in": (fan, 5000),
    "nested scopes": (nested_scopes, 6),
    "tensors": (tensors, 2000),
    "printf lines": (prints, 3000),
    "allreduce's elements": (allreduce, 100_000),
    "allreduce calls": (lambda dev, calls: allreduce(dev, 256, calls), 30),
    "windows": (windows, 30),
    "lines of a kernel": (compiling(long_body), 20),
    "tiles of a kernel": (compiling(many_tiles), 12),
    "distinct kernels": (compiling(long_body, each_a_kernel=True), 3),
}


def rows() -> Iterator[Row]:
    yield from idle_device()
    yield from many_tasks()
    yield live_views("rows", row_views)
    yield live_views("rows and columns", rows_and_columns)
    for name, (feature, size) in FEATURES.items():
        yield tenfold(name, feature, size)
