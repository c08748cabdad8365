"""Twins for the host's reads and writes of a window that another rank uses."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import Gate, pass_gate, raises, wait_for


@pl.kernel
def send(window: pl.InOut, signals: pl.InOut):
    part = pl.peer(window, 1)[1:, 2:5]
    pl.store(part, pl.full(part.shape, 7, part.dtype))  # the store
    pl.notify(pl.peer(signals, 1), 0)


@pl.kernel
def send_allowed(window: pl.InOut, signals: pl.InOut):
    pl.peer(window, 1)[1, 2] = 7  # ringside: allow(data-race)


@pl.kernel
def receive(window: pl.InOut, signals: pl.In, count: int):
    pl.wait(signals, 0, count)


@pl.kernel
def fetch(window: pl.In, out: pl.Out):
    pl.store(out, pl.load(pl.peer(window, 1)))


@pl.kernel
def add(window: pl.InOut):
    pl.store(pl.peer(window, 1), pl.full(window.shape, 1, window.dtype), atomic="add")


@pytest.fixture(scope="module", params=[1, 2])
def leader(request):
    with Device(workers=request.param) as device:
        yield device


@pytest.fixture
def pair(leader):
    yield leader.group(2)
    leader.group(2).wait()


@pytest.mark.parametrize(
    "order", ["signal", "wait", "poll", "read of the sender", None, "too few signals", "luck"]
)
def test_a_read_needs_order(pair, order):
    for dtype in (np.float32, np.int32, np.int8) * 3:
        windows, signals = pair.window((3, 40), dtype), pair.window(1, np.int32)
        pair[0].submit(send, windows[0], signals[0])
        if order in ("signal", "too few signals"):
            pair[1].submit(receive, windows[1], signals[1], int(order == "signal"))
        elif order == "wait":
            pair[0].wait()
        elif order == "poll":
            wait_for(signals[1].item)
        elif order == "read of the sender":
            windows[0].numpy()
        elif order == "luck":
            wait_for(lambda: pair[0].statistics().unretired == 0)
        if order in (None, "too few signals", "luck"):
            words = "writes `window[1, 2]` of rank 1, and the host reads it", "# the store"
            with raises("data-race", *words, "`group.wait()`", "windows[1].numpy()"):
                windows[1].numpy()
            pair.wait()
        assert windows[1].numpy().sum() == 7 * 6


def test_only_the_elements_of_the_view_count(pair):
    windows, signals = pair.window((3, 40), np.float32), pair.window(1, np.int32)
    pair[0].submit(send, windows[0], signals[0])
    window = windows[1]
    for apart in (window[0], window[:, 5:], window.T[:2], window[:, ::5], window[2, 1], window[:0]):
        assert not apart.numpy().any()
    for touching in (window[2], window.T[4], window[::2, ::4], window[2, 4], window.reshape(-1)):
        with raises("data-race"):
            touching.numpy()


@pytest.mark.parametrize("waits", [True, False])
def test_a_write_needs_order_after_a_read_too(pair, waits):
    windows, out = pair.window(8, np.float32), pair[0].empty(8)
    pair[0].submit(fetch, windows[0], out)
    assert not windows[1].numpy().any()
    if waits:
        pair[0].wait()
    words = "reads `window[0]` of rank 1, and the host writes it"
    with contextlib.nullcontext() if waits else raises("data-race", words):
        windows[1].copy_from(5)
    assert not out.numpy().any()
    assert (windows[1].numpy() == 5 * waits).all()


def test_a_sum_of_floats_is_no_counter(pair):
    windows = pair.window(8, np.float32)
    pair[0].submit(add, windows[0])
    with raises("data-race", "atomically updates `window[0]`"):
        windows[1].numpy()


def test_a_poll_follows_the_store_that_reset_its_counter(pair):
    @pl.kernel
    def reset_and_notify(signals: pl.InOut):
        pl.peer(signals, 1)[0] = 0
        pl.notify(pl.peer(signals, 1), 0)

    signals = pair.window(1, np.int32)
    pair[0].submit(reset_and_notify, signals[0])
    assert signals[1].item() == 1


def test_a_poll_follows_a_notification_that_lands_during_the_call(pair):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(200):
            windows, signals = pair.window((3, 40), np.float32), pair.window(1, np.int32)
            sent = pool.submit(pair[0].submit, send, windows[0], signals[0])
            while not signals[1].item():
                assert not (sent.done() and sent.exception())
            assert windows[1].numpy().sum() == 7 * 6


def test_data_beside_a_counter_is_named_before_the_host_has_ever_waited():
    @pl.kernel
    def count_and_store(window: pl.InOut):
        theirs, ones = pl.peer(window, 1), pl.full(16, 1, window.dtype)
        pl.store(theirs[:16], ones, atomic="add")
        pl.store(theirs[16:], ones)

    with Device(workers=1) as device:
        windows = device.group(2).window(32, np.int32)
        device.submit(count_and_store, windows[0])
        with raises("data-race", "`count_and_store`", "writes `window[16]`"):
            windows[1].numpy()


def test_the_kernels_line_can_allow_it(pair):
    windows, signals = pair.window((3, 40), np.float32), pair.window(1, np.int32)
    pair[0].submit(send_allowed, windows[0], signals[0])
    assert windows[1][1, 2].item() in (0, 7)


def test_a_rank_that_spins_until_the_host_goes_on_does_not_hold_it_for_ever():
    @pl.kernel
    def spin(gate: pl.In):
        pass_gate(gate)

    with Device(workers=1) as device:
        windows, gate = device.group(2).window(8, np.float32), Gate(device)
        device.submit(spin, gate.tensor)
        windows[1].copy_from(1)
        assert device.running()
        gate.open()
