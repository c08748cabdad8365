"""A failure costs its own task and those downstream, and nothing else."""

import os
import random
import signal

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, TaskError
from tests.runtime.kernels import (
    Gate,
    copy,
    fail,
    fill,
    gated_fill,
    increment,
    is_gone,
    raises,
    spin,
    wait_for,
)


@pytest.fixture
def dev():
    """A device that must still hold its data, and take new work, when the test ends."""
    with Device(workers=2, task_timeout=30) as device:
        bystander = device.tensor(np.arange(8, dtype=np.float32))
        yield device
        device.submit(increment, bystander)
        assert bystander.numpy().tolist() == list(range(1, 9))


def test_out_of_bounds(dev):
    @pl.kernel
    def poke(x: pl.Out, index: int):
        x[index] = 1.0  # the store

    x = dev.zeros((2, 16))
    dev.submit(poke, x[0], 15)
    dev.wait()
    dev.submit(poke, x[0], 16)
    with raises("out-of-bounds", "`poke`", "aiv0", "16", "# the store", "submit(poke, x[0], 16)"):
        dev.wait()
    assert not x[1].numpy().any()


def test_tiles_that_overflow_ub(dev):
    x = dev.zeros((256, 256))
    with raises("ub-overflow", "pl.store(x, pl.load(x) + 1)", "dev.submit(increment, x)"):
        dev.submit(increment, x)
    assert not x.numpy().any()


def test_downstream_tasks_are_cancelled_and_the_rest_run(dev):
    a, b, c, d = (dev.zeros((2, 8)) for _ in range(4))
    failed = dev.submit(fail, a[0], False)
    dev.submit(copy, a[0], b[0])
    dev.submit(copy, a[1], b[1])
    dev.submit(copy, b, c)
    dev.submit(fill, d[0], 1.0, after=[dev.submit(None, after=[failed])])
    with raises("assert", "told to fail", "the failing assert", "dev.submit(fail, a[0], False)"):
        dev.wait()
    dev.wait()  # a cancelled task is no error of its own
    dev.submit(fill, d[1], 1.0, after=[failed])  # long retired, and still a failure
    for lost in (a[0], b[0], c[1], d[0], d[1]):
        with raises("assert", "told to fail", "lost.numpy()"):
            lost.numpy()
    assert not a[1].numpy().any()
    assert not b[1].numpy().any()


@pytest.mark.parametrize("checks", ["all", "bounds"])
def test_writing_lost_elements_again_restores_exactly_those(checks):
    with Device(checks=checks) as device:
        x = device.zeros((3, 8))
        device.submit(fail, x, False)
        device.submit(fail, x[0], True)
        x[1].copy_from(1)
        assert (x[:2].numpy() == 1).all()
        with raises("assert"):
            x.numpy()
        device.submit(fail, x, True)
        device.submit(increment, x)
        assert (x.numpy() == 2).all()


def test_each_error_is_raised_once_in_submission_order():
    with raises("assert", "the third"), Device(task_window=2) as device:
        device.submit(fail, device.empty(8), False)  # the first
        for _ in range(600):
            device.submit(fail, device.empty(8), False)  # the second
        device.submit(fail, device.empty(8), False)  # the third
        for which in ["the first"] + ["the second"] * 600:
            with raises("assert", which):
                device.wait()


@pytest.mark.parametrize("blocks", [1, 200])
def test_an_endless_loop_times_out_while_other_work_goes_on(blocks):
    with Device(workers=1, task_timeout=0.3) as device:
        counter, other = device.zeros(1, np.int32), device.zeros(8)
        device.submit(spin, counter, blocks=blocks)
        device.submit(increment, other)
        assert (other.numpy() == 1).all()
        with raises("timeout", "0.3 s", "the endless loop", "device.submit(spin") as caught:
            device.wait()
        assert caught.value.code == 100
        assert device.running() == []


def test_time_spent_queued_or_stopped_is_not_run_time():
    with Device(workers=1, task_timeout=0.2) as device:
        x = device.zeros(8)
        device.submit(increment, x)
        device.wait()
        spinners = [device.submit(spin, device.zeros(1, np.int32)) for _ in range(3)]
        device.submit(increment, x)
        device.submit(rounds_of_barriers, blocks=72)  # waits for all three to end
        for _ in spinners:
            with raises("timeout", "`spin`"):
                device.wait()
        assert (x.numpy() == 2).all()


@pl.kernel
def rounds_of_barriers():
    for _ in range(10):
        pl.sync_all()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_a_killed_worker_costs_only_what_it_was_running(dev, number):
    counter, x = dev.zeros(1, np.int32), dev.zeros((500, 8))
    dev.submit(spin, counter)
    wait_for(lambda: any("kernels.py" in line for line in dev.running()))
    pids = dev.statistics().worker_pids
    os.kill(pids[0], signal.SIGSTOP)
    for row in x:
        dev.submit(increment, row)
    os.kill(pids[0], number)
    if number != signal.SIGKILL:
        os.kill(pids[0], signal.SIGCONT)
    with raises("core-crash", f"signal {int(number)}", "kernels.py", "dev.submit(spin, counter)"):
        dev.wait()
    assert (x.numpy() == 1).all()
    assert dev.statistics().worker_pids[0] != pids[0]


def test_tasks_that_a_dead_worker_had_not_started_are_queued_again():
    with Device(workers=1) as device:
        x = device.zeros(8)
        for _ in range(100):
            device.submit(increment, x)
        device.wait()
        (pid,) = device.statistics().worker_pids
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        for _ in range(100):
            device.submit(increment, x)
        device.submit(rounds_of_barriers, blocks=72)
        device.zeros(1).numpy()  # by now they are in its ring
        os.kill(pid, signal.SIGKILL)
        assert (x.numpy() == 200).all()


def test_random_kills_end_in_the_right_result_or_a_named_error():
    rng = random.Random(0)
    with Device(workers=2) as device:
        for _ in range(15):
            x = device.zeros((4, 8))
            rows = list(x)
            victim = wait_for(lambda: rng.choice(device.statistics().worker_pids))
            moment = rng.randrange(20_000)
            for step in range(20_000):
                device.submit(increment, rows[step % 4])
                if step == moment:
                    os.kill(victim, signal.SIGKILL)
            for row in rows:
                try:
                    assert (row.numpy() == 5000).all()
                except TaskError as error:
                    assert error.kind == "core-crash"
            wait_for(lambda victim=victim: victim not in device.statistics().worker_pids)


@pytest.mark.parametrize("victim", ["aicpu", "supervisor"])
def test_a_killed_aicpu_or_supervisor_is_device_lost(victim):
    device = Device()
    gate, x = Gate(device), device.empty(8)
    device.submit(gated_fill, gate.tensor, x, 1.0)
    wait_for(device.running)
    statistics = device.statistics()
    aicpu = psutil.Process(statistics.aicpu_pid)
    processes = aicpu.parent().children()
    (aicpu if victim == "aicpu" else aicpu.parent()).kill()
    for call in (
        device.wait,
        x.numpy,
        lambda: device.submit(fill, x, 1.0),
        lambda: device.empty(1),
    ):
        with raises("device-lost"):
            call()
    device.close()
    wait_for(lambda: all(map(is_gone, processes)))


def test_each_lost_element_shows_its_own_error_however_many_tasks_have_failed():
    @pl.kernel
    def poke(x: pl.Out, index: int):
        x[index] = 1

    def lose(view, number):
        return dev.submit(poke, view, 1000 + number)

    with Device() as dev:
        lost, copied, followed, skipped = (dev.zeros((600, 64), "int8") for _ in range(4))
        tasks = [lose(row, number) for number, row in enumerate(lost)]
        for number in (0, 252, 253, 254, 300, 599):
            dev.submit(copy, lost[number], copied[number])
            dev.submit(poke, followed[number], 0, after=tasks[number])
            dev.submit(poke, skipped[number], 0, when=lost[number, :1])
            for tensor in (lost, copied, followed, skipped):
                with raises("out-of-bounds", str(1000 + number)):
                    tensor[number].numpy()
        dev.submit(poke, lost[300, :1], 0)
        assert lost[300, 0].item() == 1
        del lost, tensor
        for size in (1 << 20, 64):  # other buffers take its index
            lose(again := dev.zeros(size, "int8"), 1 << 20)
            with raises("out-of-bounds", str(1000 + (1 << 20))):
                again[-1].item()
            del again
        dev.close()


def test_a_process_that_is_killed_just_as_it_rings_leaves_nobody_asleep(dev):
    x = dev.zeros(8)
    board = dev._connection.board
    for bell in (board.aicpu_bell, board.worker_bells[0], board.worker_bells[1]):
        wait_for(lambda bell=bell: bell.state % 2 and bell.state == bell.slept_on)
    statistics = dev.statistics()
    for pid in (statistics.aicpu_pid, *statistics.worker_pids):
        wait_for(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    for bell in (board.aicpu_bell, board.worker_bells[0], board.worker_bells[1]):
        bell.state += 1  # disarmed, as by `ring`, but with no system call to follow
    dev.submit(increment, x)
    wait_for(lambda: dev.statistics().unretired == 0)
