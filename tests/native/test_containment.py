"""Native kernels that never return cost their own task, and those that need its results."""

import mmap
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.native.building import GATED_FILL, runners
from tests.runtime.kernels import Gate, copy, gated_fill, is_gone, raises, wait_for

MISTAKES = {
    "null": ("*(volatile int *)args[5] = 1;", "core-crash", "signal 11"),
    "stack": ("descend(1);", "core-crash", "signal 11"),
    "abort": ("abort();", "core-crash", "signal 6"),
    "throw": ('throw std::runtime_error("no");', "core-crash", "uncaught exception"),
    "exit": ("exit(0);", "core-crash", "status 0"),
    "_exit": ("_exit(3);", "core-crash", "status 3"),
    "loop": ("for (volatile int i = 1; i;) {}", "timeout", "0.3 s"),
    "block": ("for (;;) pause();", "timeout", "0.3 s"),
    "poll": ("for (;;) usleep(1000);", "timeout", "0.3 s"),
    "leave": ("pthread_exit(0);", "timeout", "0.3 s"),
}
CASES = "".join(f"case {n}: {code} break;\n" for n, (code, *_) in enumerate(MISTAKES.values()))
# Arguments: the output, the number of a mistake, and the block that makes it (-1 for all).
FAULTY = f"""
#include <pthread.h>
#include <stdexcept>
#include <stdlib.h>
#include <unistd.h>
static int descend(int n) {{
    volatile int room[64] = {{n}};
    return n ? descend(n + 1) + room[0] : 0;
}}
KERNEL {{
    if (args[2] == BLOCK_INDEX || args[2] < 0) switch (args[1]) {{ {CASES} }}
    DATA(int, 0)[0] = 5;
}}
"""
HARMLESS = len(MISTAKES)


@pytest.fixture
def faulty(library):
    return pl.native(library("faulty", FAULTY, cpp=True), [pl.Out, int, int])


@pytest.fixture
def gated(library):
    return pl.native(library("gated", GATED_FILL), [pl.In, pl.Out, int])


def number_of(mistake):
    return list(MISTAKES).index(mistake)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_costs_its_task_and_those_downstream(faulty, mistake):
    _, kind, fragment = MISTAKES[mistake]
    with Device(workers=1, task_timeout=0.3 if kind == "timeout" else 60) as dev:
        out, downstream, unrelated = (dev.zeros(1, np.int32) for _ in range(3))
        dev.submit(faulty, out, number_of(mistake), 0)  # the faulty submit
        dev.submit(copy, out, downstream)
        dev.submit(faulty, unrelated, HARMLESS, 0)
        with raises(kind, "`faulty`", fragment, "# the faulty submit"):
            dev.wait()
        with raises(kind):
            downstream.numpy()
        assert unrelated.item() == 5
        dev.submit(faulty, out, HARMLESS, 0)
        assert out.item() == 5


def test_tasks_that_run_meanwhile_are_unharmed(faulty, gated):
    with Device(workers=1) as dev:
        gate, native_out, compiled_out = Gate(dev), dev.empty(1, np.int32), dev.empty(8)
        dev.submit(gated, gate.tensor, native_out, 7)
        dev.submit(gated_fill, gate.tensor, compiled_out, 8.0)
        wait_for(lambda: len(dev.running()) == 2)
        out = dev.zeros(1, np.int32)
        dev.submit(faulty, out, number_of("null"), 0)
        with raises("core-crash"):
            out.numpy()
        gate.open()
        assert (native_out.item(), compiled_out.numpy()[0]) == (7, 8)


@pytest.mark.parametrize("step", [1, -1, 5000])
def test_a_runaway_loop_stops_short_of_other_tensors(library, step):
    source = "KERNEL { for (volatile int *p = DATA(int, 0); args[1]; p += args[1]) *p = 7; }"
    runaway = pl.native(library("runaway", source), [pl.Out, int])
    with Device(workers=1) as dev:
        # Only the middle of each is judged: its ends may share a page with a neighbour.
        before, own, after = (dev.zeros((3, mmap.PAGESIZE), np.int32) for _ in range(3))
        for tensor in (before, after, own):
            dev.submit(runaway, tensor, 0)
        dev.submit(runaway, own, step)
        with raises("core-crash", "signal 11"):
            dev.wait()
        assert not before[1].numpy().any() and not after[1].numpy().any()
        dev.submit(runaway, own, 0)


def test_the_block_that_crashed_is_named(faulty):
    with Device() as dev, raises("core-crash", "block 17 of 40"):
        dev.submit(faulty, dev.zeros(1, np.int32), number_of("null"), 17, blocks=40)
        dev.wait()


def test_a_crash_ends_the_blocks_that_wait_for_it(library):
    source = "#include <unistd.h>\nKERNEL { if (BLOCK_INDEX == 2) __builtin_trap(); pause(); }"
    with Device(task_timeout=0) as dev, raises("core-crash", "block 2 of 4"):
        dev.submit(pl.native(library("waiters", source), []), blocks=4, sync_start=True)
        dev.wait()


@pytest.mark.parametrize("mistake", ["loop", "block"])
def test_many_endless_blocks_share_one_timeout(faulty, mistake):
    with Device(task_timeout=0.3, clusters=4) as dev, raises("timeout"):
        dev.submit(faulty, dev.zeros(1, np.int32), number_of(mistake), -1, blocks=5000)
        dev.wait()


def test_blocks_that_sleep_side_by_side_are_charged_once(library):
    nap = pl.native(library("nap", "#include <unistd.h>\nKERNEL { usleep(600000); }"), [])
    with Device(task_timeout=2) as dev:
        dev.submit(nap, blocks=8, sync_start=True)
        dev.wait()
        assert dev.statistics().failures == 0


def test_a_runner_that_is_killed_while_idle_costs_nothing(faulty):
    with Device(workers=1) as dev:
        out = dev.zeros(1, np.int32)
        for _ in range(5):
            dev.submit(faulty, out, HARMLESS, 0)
            assert out.item() == 5
            out.copy_from(0)
            runners(dev)[-1].kill()


def test_a_dead_worker_takes_its_runners_with_it(gated):
    with Device(workers=1) as dev:
        gate, out = Gate(dev), dev.empty(1, np.int32)
        dev.submit(gated, gate.tensor, out, 7)
        (runner,) = wait_for(lambda: dev.running() and runners(dev))
        os.kill(dev.statistics().worker_pids[0], signal.SIGKILL)
        with raises("core-crash"):
            dev.wait()
        assert is_gone(runner)
        gate.open()
        dev.submit(gated, gate.tensor, out, 8)
        assert out.item() == 8


def test_no_runner_outlives_a_killed_host(library):
    source = '#include <stdio.h>\nKERNEL { puts("running"); for (volatile int i = 1; i;) {} }'
    program = (
        "import sys\nfrom aicore_sim import lang as pl\nfrom orchestrator import Device\n"
        "with Device() as dev: dev.submit(pl.native(sys.argv[1], []))"
    )
    command = [sys.executable, "-c", program, library("endless", source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        try:
            assert host.stdout.readline() == b"running\n"
            family = psutil.Process(host.pid).children(recursive=True)
            assert "ringside-native" in [each.name() for each in family]
        finally:
            host.kill()
    wait_for(lambda: all(map(is_gone, family)))
