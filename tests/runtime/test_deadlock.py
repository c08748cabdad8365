"""A wait is a deadlock when nothing can end it, and only then."""

import asyncio
import threading

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import Gate, fail, gated_fill, increment, raises, wait_for


@pl.kernel
def receive(counters: pl.In, out: pl.Out):
    pl.wait(counters, 0, 1)  # the wait
    out[0] = 1.0


@pl.kernel
def send(counters: pl.InOut):
    pl.notify(counters, 0)


@pl.kernel
def send_to(counters: pl.InOut, rank: int):
    pl.notify(pl.peer(counters, rank), 0)


def start_receiver(device, counters=None):
    counters = device.zeros(1, np.int32) if counters is None else counters
    out = device.zeros(1)
    device.submit(receive, counters, out)
    wait_for(lambda: any("waits" in line for line in device.running()))
    return counters, out


def test_a_wait_survives_while_the_host_may_still_send():
    with Device(task_timeout=0.05) as device:
        counters, out = start_receiver(device)
        threading.Event().wait(0.3)  # far past the timeout and the time that a proof takes
        device.submit(send, counters)
        assert out.item() == 1


def test_a_wait_survives_a_slow_sender(device):
    counters, out = start_receiver(device)
    gate = Gate(device)
    device.submit(
        send, counters, after=device.submit(gated_fill, gate.tensor, device.empty(8), 0.0)
    )
    opener = threading.Timer(0.4, gate.open)
    opener.daemon = True
    opener.start()
    assert out.item() == 1


def test_a_wait_survives_while_another_thread_may_send(device):
    counters, out = start_receiver(device)
    sender = threading.Timer(0.4, device.submit, (send, counters))
    sender.start()
    assert out.item() == 1
    sender.join()


def test_with_another_thread_about_the_verdict_waits_for_the_timeout():
    finished = threading.Event()
    bystander = threading.Thread(target=finished.wait)
    bystander.start()
    try:
        with raises("deadlock", "the wait"), Device(task_timeout=0.3) as device:
            start_receiver(device)
    finally:
        finished.set()
        bystander.join()


async def test_wait_async_finds_a_deadlock_unless_another_task_may_send(device):
    counters, out = start_receiver(device)

    async def send_later():
        await asyncio.sleep(0.4)
        device.submit(send, counters)

    await asyncio.gather(device.wait_async(), send_later())
    assert out.item() == 1
    start_receiver(device)
    with raises("deadlock"):
        await device.wait_async()


@pytest.mark.parametrize("blocked_in", ["wait", "submit", "alloc"])
def test_a_deadlock_is_one_error_and_frees_a_blocked_host(blocked_in):
    with Device(task_window=4, heap_bytes=1024) as device:
        x = device.zeros(8)
        with device.scope():
            device.alloc(8)
            start_receiver(device)
            start_receiver(device)
        if blocked_in == "submit":
            for _ in range(10):
                device.submit(increment, x)
        elif blocked_in == "alloc":
            with device.scope():
                device.alloc(8)
        with raises("deadlock", "aiv0", "device.submit(receive") as caught:
            device.wait()
        assert str(caught.value).count("it waits for `counters[0]`") == 2


@pytest.mark.parametrize(
    ("fate", "explanation"),
    [
        ("absent", "rank 1 has no task left"),
        ("failed", "told to fail"),
        ("killed", "rank 1 has lost its AICPU"),
        ("closed", "rank 1 has been closed"),
    ],
)
def test_a_rank_that_never_sends_is_named(fate, explanation):
    with Device() as device:
        group = device.group(2)
        counters = group.window(1, np.int32)
        _, out = start_receiver(device, counters[0])
        if fate == "failed":
            failed = group[1].submit(fail, group[1].empty(8), False)
            group[1].submit(send_to, counters[1], 0, after=failed)
        elif fate == "killed":
            psutil.Process(wait_for(lambda: group[1].statistics().aicpu_pid)).kill()
        elif fate == "closed":
            group[1].close()
        with raises("deadlock", explanation):
            out.item()
        group[1].close()


def test_a_group_closes_with_its_first_device_and_raises_its_peers_errors():
    with raises("assert", "of rank 2"), Device() as device:
        group = device.group(3)
        assert list(device.group(2)) == list(group[:2])
        assert [each.settings.id for each in group] == [0, 1, 2]
        group[2].submit(fail, group[2].empty(8), False)
    assert all(each.closed for each in group)


def test_a_window_is_freed_only_once_every_rank_is_done_with_it():
    with Device() as device:
        group = device.group(2)
        counters = group.window(1, np.int32)
        _, out = start_receiver(group[1], counters[1])
        gate = Gate(device)
        held = device.submit(gated_fill, gate.tensor, device.empty(8), 0.0)
        device.submit(send_to, counters[0], 1, after=held)
        del counters
        others = [group.window(1, np.int32) for _ in range(3)]
        gate.open()
        assert out.item() == 1
        assert not any(part.item() for window in others for part in window)
        for _ in range(50):
            group.window(1 << 18)
            group.wait()
        assert device.statistics().gm_bytes < 8 << 20


def test_a_wait_survives_while_the_sending_thread_waits_for_another_device(device):
    def send_after_other_work():
        other.wait()
        device.submit(send, counters)

    with Device() as other:
        gate = Gate(other)
        other.submit(gated_fill, gate.tensor, other.empty(8), 0.0)
        counters, out = start_receiver(device)
        opener, sender = (
            threading.Timer(0.4, gate.open),
            threading.Thread(target=send_after_other_work),
        )
        opener.daemon = True
        opener.start()
        sender.start()
        assert out.item() == 1
        sender.join()
