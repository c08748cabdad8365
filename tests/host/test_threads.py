"""Threads and asyncio tasks that share a device."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Device
from tests.runtime.kernels import Gate, copy, fill, gated_fill, increment, raises, wait_for


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as executor:
        yield executor
    sys.setswitchinterval(interval)


def test_threads_submit_and_read(threads):
    def work(_):
        own, seen = device.zeros(8), []
        for step in range(3000):
            device.submit(increment, shared)
            device.submit(increment, own)
            if step % 100 == 0:
                seen.append(own[0].item())
        return seen

    with Device(task_window=16) as device:
        shared = device.zeros(8)
        assert list(threads.map(work, range(4))) == [list(range(1, 3000, 100))] * 4
        assert (shared.numpy() == 12_000).all()


@pytest.mark.parametrize("manual", [False, True])
def test_each_thread_has_its_own_scopes(device, threads, manual):
    def work(number):
        total = device.zeros(8)
        for _ in range(300):
            with device.scope(manual=manual and number < 2):
                temporary = device.alloc(8)
                copied = device.submit(copy, total, temporary)
                added = device.submit(increment, temporary, after=copied)
                device.submit(copy, temporary, total, after=added)
        return total[0].item()

    assert list(threads.map(work, range(4))) == [300] * 4


async def test_each_asyncio_task_has_its_own_scopes(device):
    async def work(value):
        with device.scope():
            await asyncio.sleep(0)
            temporary = device.alloc(8, fill=value)
            for _ in range(value):
                await asyncio.sleep(0)
            return temporary[0].item()

    assert await asyncio.gather(work(5), work(1)) == [5, 1]


def test_a_manual_scope_leaves_other_threads_their_order(device, threads):
    gate, x, y = Gate(device), device.zeros(8), device.zeros(8)
    with device.scope(manual=True):
        threads.submit(device.submit, gated_fill, gate.tensor, x, 3.0).result()
        threads.submit(device.submit, copy, x, y).result()
    gate.open()
    assert y[0].item() == 3


def test_a_recording_does_not_swallow_another_thread_s_work(device, threads):
    x = device.zeros(8)
    with device.record() as graph:
        device.submit(increment, x)
        for call in ((device.submit, fill, x, 7.0), (device.alloc, 8)):
            with raises("invalid-args", "another thread"):
                threads.submit(*call).result()
    graph.replay()
    assert x[0].item() == 1


def test_reads_that_are_granted_together_do_not_wait_for_other_tasks(device, threads):
    slow, quick, x = Gate(device), Gate(device), device.empty(8)
    device.submit(gated_fill, slow.tensor, device.empty(8), 1.0)
    device.submit(gated_fill, quick.tensor, x, 2.0)
    reads = [threads.submit(x[n].item) for n in range(4)]
    wait_for(lambda: device.statistics().unretired == 6)
    quick.open()
    try:
        assert [read.result(20) for read in reads] == [2] * 4
    finally:
        slow.open()


def test_a_read_that_close_overtakes_is_an_error_and_not_zeros(monkeypatch):
    device = Device()
    x = device.alloc(8, fill=1)
    closer = threading.Thread(target=device.close)
    # This is called once the read has been granted, and before it copies.
    monkeypatch.setattr(
        device._connection, "show_prints", lambda **how: how or closer.start() or closer.join()
    )
    with raises("invalid-args", "closed"):
        x.numpy()
