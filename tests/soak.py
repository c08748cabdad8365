"""`make soak`: long runs, outside CI. Each ends right or by name, with no hang and no leak."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from orchestrator import Device, RingsideError
from tests.runtime.kernels import copy, increment, is_gone, wait_for
from tests.runtime.test_cores import rotate

ME = psutil.Process()


def megabytes():
    return sum(each.memory_full_info().pss for each in (ME, *ME.children(recursive=True))) / 1e6


@pytest.fixture(autouse=True)
def no_hang_and_no_leak():
    with Device() as device:  # whatever is loaded once is no leak
        device.submit(increment, device.zeros(8))
    del device
    gc.collect()
    descriptors, memory = ME.num_fds(), megabytes()
    faulthandler.dump_traceback_later(900, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    gc.collect()
    assert (ME.num_fds(), ME.children(recursive=True)) == (descriptors, [])
    assert megabytes() - memory < 60


def test_ten_million_tasks():
    with Device(task_window=1000, heap_bytes=1 << 16) as device:
        x = device.zeros((10, 8), np.int32)
        rows = list(x)
        device.submit(increment, x)
        device.wait()
        # The rings wrap by themselves. The only 32-bit counters are the futex words.
        board = device._connection.board
        bells = [board.host_bell, board.aicpu_bell, *board.worker_bells[: board.workers]]
        wait_for(lambda: all(bell.state == bell.slept_on for bell in bells[1:]))
        for bell in bells:
            bell.state += (1 << 32) - 64
        for round_ in range(1000):
            for row in rows * 1000:
                device.submit(increment, row)
            with device.scope():
                temporary = device.alloc(x.shape, x.dtype)
                device.submit(copy, x, temporary)
                assert (temporary.numpy() == 1000 * round_ + 1001).all()
            if round_ == 100:
                early = megabytes()
        assert board.aicpu_bell.state >> 32
        assert megabytes() - early < 10


def test_a_thousand_devices():
    for number in range(1000):
        with Device() as device:
            x = device.zeros(8)
            if number % 4:  # the others close before their processes have started
                device.submit(increment, x)
                assert (x.numpy() == 1).all()


def workload(device):
    """Chains and barriers. Returns a check of their results."""
    x = device.zeros((4, 8))
    ring = device.tensor(np.arange(12 * 16, dtype=np.int32).reshape(12, 16))
    rows = list(x)
    for _ in range(5):
        for row in rows * 200:
            device.submit(increment, row)
        device.submit(rotate, ring, 1, blocks=12)

    def check():
        assert (x.numpy() == 1000).all()
        assert ring[:, 0].numpy().tolist() == np.roll(np.arange(12) * 16, -5).tolist()

    return check


def test_eight_devices_at_once():
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(Device()) for _ in range(8)]
        for _ in range(100):
            for check in [workload(device) for device in devices]:
                check()


def strike(pid, number, pause):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
        if number == signal.SIGSTOP:
            threading.Event().wait(pause)
            os.kill(pid, signal.SIGCONT)


def test_kills_and_stops_of_workers_and_the_aicpu():
    rng, device, outcomes = random.Random(0), Device(), set()
    for _ in range(900):
        wait_for(lambda device=device: all(device.statistics().worker_pids))
        statistics = device.statistics()
        victim = rng.choice([statistics.aicpu_pid, *statistics.worker_pids * 2])
        number = rng.choice([signal.SIGKILL, signal.SIGSTOP])
        striker = threading.Timer(rng.random() / 300, strike, (victim, number, rng.random() / 10))
        striker.start()
        outcome = "right"
        try:
            while striker.is_alive():
                workload(device)()
        except RingsideError as error:
            outcome = error.kind
        striker.join()
        outcomes.add(outcome)
        fatal = number == signal.SIGKILL and victim == statistics.aicpu_pid
        named = "device-lost" if fatal else "core-crash" if number == signal.SIGKILL else "right"
        assert outcome in ("right", named)
        if fatal:
            device.close()
            device = Device()
        elif number == signal.SIGKILL:
            wait_for(lambda device=device, pid=victim: pid not in device.statistics().worker_pids)
            device.submit(rotate, device.zeros((72, 16), np.int32), 1, blocks=72)
            device._drain()
    device.close()
    assert outcomes == {"right", "core-crash", "device-lost"}


HOST = """
from orchestrator import Device
from tests.soak import workload
with Device() as device:
    print(flush=True)
    for _ in range(100):
        workload(device)()
"""


def test_kills_and_stops_of_the_host():
    rng = random.Random(1)
    for _ in range(100):
        with subprocess.Popen([sys.executable, "-c", HOST], stdout=subprocess.PIPE) as host:
            host.stdout.readline()
            threading.Event().wait(rng.random() / 8)
            family = psutil.Process(host.pid).children(recursive=True)
            number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
            strike(host.pid, number, rng.random() / 10)
            assert host.wait() in (0, -number)
        wait_for(lambda family=family: all(map(is_gone, family)))
