"""Sharing devices: task-submit, a warm pool, and a sweep over one and two workers."""

import asyncio
import compileall
import concurrent.futures
import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Row, compare, duration, medians
from benchmarks.startup import python, vector_example
from orchestrator.cluster import map_cases
from orchestrator.pool import Pool, access
from runtime.processes import PACKAGES_ROOT

# What the installed `task-submit` script does.
TASK_SUBMIT = ("-c", "import sys; from orchestrator.jobs.command import main; sys.exit(main())")
ORIGINAL_POLL = 0.2
REFILL_SECONDS = 0.3  # untimed, for the pool to replace the spare that the last run used
SWEEP_CASES = 8
QUEUED_JOBS = 16

# The body of a `main`, the MiB that it is sent, and the bytes that must come back.
LARGE_JOBS = {
    "100 MB of output": ("for _ in range(100): print('x' * 999_999)", 0, 100_000_000),
    "200,000 lines of output": ("for line in range(200_000): print(f'{line:9}')", 0, 2_000_000),
    "a 30 MiB argument file": ("assert len(open('in', 'rb').read()) == 30 << 20", 30, 0),
    "a 100 MB result file": ("open('out', 'wb').write(bytes(100_000_000))", 0, 100_000_000),
}

# Keeps one AICore worker busy for about a sixth of a second.
SWEEP_PROGRAM = """
import sys
import numpy as np
from aicore_sim import lang as pl
from orchestrator.testing import assert_close

@pl.kernel
def settle(x: pl.InOut, steps: int):
    tile = pl.load(x)
    for _ in range(steps):
        tile = pl.sqrt(tile + 2.0)
    pl.store(x, tile)

def main(dev):
    x = dev.tensor(np.full((64, 128), float(sys.argv[1]), np.float32))
    dev.submit(settle, x, 200_000)
    assert_close(x, 2.0)
"""


def hand_over(folder: Path) -> Row:
    """From one job's last command to the next one's first, with all of them queued beforehand."""
    stamps, gate = folder / "stamps", folder / "gate"
    os.mkfifo(gate)
    python(*TASK_SUBMIT, "--device", "0", f"read < {gate}")
    job = f"LC_ALL=C; echo $EPOCHREALTIME >> {stamps}"
    for _ in range(30):
        python(*TASK_SUBMIT, "--device", "0", job)
    gate.write_text("\n")
    python(*TASK_SUBMIT, "--device", "0", "--run", "true")
    times = [float(line) for line in stamps.read_text().split()]
    assert len(times) == 30
    gap = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    detail = f"{duration(gap)} against the original's poll of {duration(ORIGINAL_POLL)}"
    return Row("hand a device to the next job", gap / ORIGINAL_POLL, detail, must=1 / 2, aim=1 / 20)


@contextlib.contextmanager
def running(*arguments: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def pool(*arguments: object, **options: Any) -> Iterator[None]:
    with running("orchestrator", "pool", *arguments, stdout=subprocess.PIPE, **options) as process:
        assert process.stdout and process.stdout.readline().startswith(b"serving")
        yield


@contextlib.contextmanager
def cluster(folder: Path, workers: int) -> Iterator[str]:
    """A scheduler, and pools of one device that each have a state folder, as hosts would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tls://127.0.0.1:{probe.getsockname()[1]}"
    tls = (f"--tls-{part}={folder / access.TLS_FILE}" for part in ("ca-file", "cert", "key"))
    web = ("--no-dashboard", "--dashboard-address=127.0.0.1:0")
    with contextlib.ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", f"--host={address}", *tls, *web))
        for _ in range(workers):
            env = os.environ | {"TASK_SUBMIT_DIR": tempfile.mkdtemp(dir=folder)}
            stack.enter_context(pool("--join", address, "--keys", folder, "--device", 0, env=env))
        yield address


def rested(workload: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        time.sleep(REFILL_SECONDS)
        return medians(workload, repeats=1, warm=False)[0]

    return timed


def warm_pool() -> Iterator[Row]:
    def from_python() -> None:
        assert asyncio.run(Pool().run("vector_example")).status == 0

    command = partial(python, "-m", "orchestrator", "run", "vector_example", "--pool", "local")
    new = rested(vector_example)
    with pool():
        for name, ours in (("`run --pool`", command), ("asyncio client", from_python)):
            name = f"vector_example on a warm pool, {name}"
            yield compare(name, rested(ours), new, "a new process", must=1 / 5, repeats=11)
        name = "the same, back to back"
        yield compare(
            name,
            lambda: [from_python() for _ in range(10)],
            lambda: [vector_example() for _ in range(10)],
            "new processes",
            per=10,
            repeats=1,
        )


def large_jobs(folder: Path) -> Iterator[Row]:
    def run(returned: int, *options: str) -> None:
        (out := folder / "out").unlink(missing_ok=True)
        command = [sys.executable, "-m", "orchestrator", "run", "large.py", *options]
        env = os.environ | {"PYTHONPATH": str(PACKAGES_ROOT), "PYTHONUNBUFFERED": ""}
        with open(folder / "log", "wb") as log:
            subprocess.run(command, cwd=folder, env=env, stdout=log, check=True)
        sizes = (path.stat().st_size for path in (out, folder / "log") if path.exists())
        assert 0 < sum(sizes) - returned < 200  # the summary

    with pool():
        for name, (body, sent, returned) in LARGE_JOBS.items():
            (folder / "large.py").write_text(f"def main(dev):\n    {body}\n")
            (folder / "in").write_bytes(bytes(sent << 20))
            ours = rested(partial(run, returned, "--pool=local", "--send=in"))
            new = rested(partial(run, returned))
            yield compare(f"`run --pool` with {name}", ours, new, "a new process", repeats=3)


def queued_clients() -> Row:
    async def together() -> None:
        results = await asyncio.gather(*(Pool().run("vector_example") for _ in range(QUEUED_JOBS)))
        assert [result.status for result in results] == [0] * QUEUED_JOBS

    def two_at_a_time() -> None:
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda _: vector_example(), range(QUEUED_JOBS)))

    with pool("--device", "0-1"):
        name = f"{QUEUED_JOBS} clients queued for a pool's two devices"
        ours = rested(lambda: asyncio.run(together()))
        return compare(name, ours, two_at_a_time, "new processes", per=QUEUED_JOBS, repeats=1)


def sweep(folder: Path) -> Row:
    program = folder / "settle.py"
    program.write_text(SWEEP_PROGRAM)
    access.make_keys(folder)

    def run(scheduler: str) -> None:
        cases = [[start] for start in range(SWEEP_CASES)]
        results = map_cases(program, cases, scheduler=scheduler, keys=folder)
        assert [result.status for result in results] == [0] * SWEEP_CASES

    with cluster(folder, 1) as one, cluster(folder, 2) as two:
        name = f"a sweep of {SWEEP_CASES} cases on two workers"
        return compare(name, partial(run, two), partial(run, one), "one worker", repeats=3)


def rows() -> Iterator[Row]:
    for package in ("runtime", "aicore_sim", "orchestrator"):  # as pip would have done
        compileall.compile_dir(PACKAGES_ROOT / package, quiet=1)
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, TASK_SUBMIT_DIR=f"{name}/state"),
    ):
        yield compare(
            "task-submit --run true",
            partial(python, *TASK_SUBMIT, "--run", "true"),
            partial(python, "-c", "pass"),
            "`python -c pass`",
            must=8,
            repeats=21,
        )
        yield hand_over(Path(name))
        yield from warm_pool()
        yield from large_jobs(Path(name))
        yield queued_clients()
        yield sweep(Path(name))
