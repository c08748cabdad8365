"""A worker that is killed in the middle of the checks between cores leaves nobody waiting."""

import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from runtime.history import COPIERS
from tests.runtime.kernels import raises, wait_for


@pl.kernel
def fill_rounds(x: pl.Out, rounds: int, spread: int):
    for turn in range(rounds):
        pl.store(x[pl.block_idx.x * spread % 8], pl.full((64, 128), turn, x.dtype))
        pl.sync_all()


def stop_if(pid, condition):
    """Whether the process is now stopped, at a moment when the condition holds."""
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    if condition():
        return True
    os.kill(pid, signal.SIGCONT)
    return False


@pytest.mark.parametrize("moment", ["holding the lock", "copying values"])
@pytest.mark.parametrize("workers", [1, 2])
def test_the_task_crashes_and_the_device_goes_on(workers, moment):
    with Device(workers=workers) as device:
        x, history = device.zeros((8, 64, 128), np.int32), device._connection.history
        device.submit(fill_rounds, x, 1 << 40, 1, blocks=8)
        wait_for(lambda: history.access_count > 100)
        pid = device.statistics().worker_pids[0]
        caught = {
            "holding the lock": lambda: history.lock == pid,
            "copying values": lambda: history.copiers[pid % COPIERS].pid == pid != history.lock,
        }
        wait_for(lambda: stop_if(pid, caught[moment]))
        os.kill(pid, signal.SIGKILL)
        with raises("core-crash", "signal 9"):
            device.wait()

        # Writes of identical bits need the lock, and every copy to be over.
        device.submit(fill_rounds, x, 3, 0, blocks=8)
        assert (x[0].numpy() == 2).all()
        with device.scope(manual=True):
            device.submit(fill_rounds, x, 1, 0)
            device.submit(fill_rounds, x, 2, 0)
        with raises("data-race"):
            device.wait()


def test_a_dead_holder_that_nobody_has_reaped_keeps_no_lock():
    with Device() as device, subprocess.Popen(["true"]) as holder:
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        device._connection.history.lock = holder.pid
        x = device.zeros((8, 64, 128), np.int32)
        device.submit(fill_rounds, x, 2, 1, blocks=8)
        assert (x.numpy() == 1).all()
