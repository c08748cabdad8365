"""Twins for races among the tasks of a manual scope, and between chips."""

import contextlib
import threading

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from runtime.history import ACCESSES, EVENTS
from tests.runtime.kernels import Gate, copy, fill, gated_fill, increment, raises, wait_for


def test_a_missing_after_is_one_error_with_both_submits(device):
    for make in (device.zeros, device.empty) * 10:
        x, y = make(8), device.zeros(8)
        with device.scope(manual=True):
            device.submit(fill, x, 1.0)  # the producer
            device.submit(copy, x, y)  # the consumer
        fragments = ("writes `out[0]`", "reads `source[0]`", "# the producer", "# the consumer")
        with raises("data-race", *fragments, "after=[handle]"):
            device.wait()
        device.wait()
        with device.scope(manual=True):
            device.submit(copy, x, y, after=device.submit(None, after=device.submit(fill, x, 2.0)))
        assert (y.numpy() == 2).all()


@pytest.mark.parametrize("make", ["zeros", "empty"])
def test_a_read_waits_for_a_rival_that_has_not_finished(device, make):
    gate, x, y, z = Gate(device), getattr(device, make)(8), device.zeros(8), device.zeros(8)
    with device.scope(manual=True):
        device.submit(gated_fill, gate.tensor, x, 1.0)
        device.submit(copy, x, y)
    device.submit(copy, y, z)
    opener = threading.Timer(0.1, gate.open)  # the verdict is the same whenever this happens
    opener.start()
    with raises("data-race"):
        z.numpy()
    opener.join()
    device.wait()


def test_a_task_that_was_over_before_its_rival_came_loses_its_outputs_too(device):
    x, y, z, other = (device.zeros(8) for _ in range(4))
    with device.scope(manual=True):
        device.submit(copy, y, z, after=device.submit(copy, x, y))
        device.submit(fill, other, 3.0)
        wait_for(lambda: device.statistics().unretired == 0)
        device.submit(fill, x, 1.0)
    for lost in (z, y, x):
        with raises("data-race"):
            lost.numpy()
    assert (other.numpy() == 3).all()
    device.submit(fill, x, 2.0)
    device.submit(copy, x, y)
    assert (y.numpy() == 2).all()


@pytest.mark.parametrize("waited_for", ["everything", "its output", "another"])
def test_the_host_orders_tasks_by_waiting_between_them(device, waited_for):
    x, y, other = (device.zeros(8) for _ in range(3))
    with device.scope(manual=True):
        device.submit(copy, x, y)
        device.submit(fill, other, 1.0)
        {"everything": device.wait, "its output": y.numpy, "another": other.numpy}[waited_for]()
        device.submit(fill, x, 1.0)
    with raises("data-race") if waited_for == "another" else contextlib.nullcontext():
        device.wait()


def test_scopes_in_a_row_and_reused_temporaries_do_not_race(device):
    x = device.zeros((300, 16))
    for _ in range(3):
        with device.scope(manual=True):
            for row in range(300):
                with device.scope(manual=True):
                    temporary = device.alloc(16)
                    last = device.submit(copy, x[row], temporary)
                    last = device.submit(increment, temporary, after=last)
                    device.submit(copy, temporary, x[row], after=last)
    assert (x.numpy() == 3).all()


@pytest.mark.parametrize("broken_link", [None, 1, 20_000])
def test_order_reaches_along_a_chain_longer_than_the_task_window(device, broken_link):
    x, y, counter = device.zeros(8), device.zeros(8), device.zeros(8)
    with device.scope(manual=True):
        last = device.submit(fill, x, 1.0)
        for link in range(40_000):
            if link == broken_link:
                counter, last = device.zeros(8), ()
            last = device.submit(increment, counter, after=last)
        device.submit(copy, x, y, after=last)
    with raises("data-race") if broken_link else contextlib.nullcontext():
        assert (y.numpy() == 1).all()


def test_a_replayed_scope_is_checked_with_the_tensors_of_each_replay(device):
    x, y, z = device.zeros(8), device.zeros(8), device.zeros(8)
    with device.record() as right, device.scope(manual=True):
        device.submit(copy, x, y, after=device.submit(increment, x))
    with device.record() as wrong, device.scope(manual=True):
        device.submit(increment, x)
        device.submit(copy, x, y)  # the recorded consumer
    for _ in range(100):
        right.replay()
    assert (y.numpy() == 100).all()
    wrong.replay({y: z})  # the replay
    with raises("data-race", "# the recorded consumer", "# the replay"):
        z.numpy()
    assert (y.numpy() == 100).all()


@pl.kernel
def sign(out: pl.Out):
    out[0] = 1


@pytest.mark.parametrize(("manual", "apart"), [(True, 16), (False, 1), (True, 1)])
def test_tasks_of_a_manual_scope_need_a_line_each(device, manual, apart):
    out = device.zeros(32)
    with device.scope(manual=manual):
        device.submit(sign, out)
        device.submit(sign, out[apart:])
    with raises("false-sharing") if manual and apart == 1 else contextlib.nullcontext():
        assert out.numpy().sum() == 2


@pl.kernel
def put(source: pl.In, window: pl.InOut, rank: int):
    pl.store(pl.peer(window, rank), pl.load(source))  # the put


@pl.kernel
def tell(signals: pl.InOut, rank: int):
    pl.notify(pl.peer(signals, rank), 0)


@pl.kernel
def hear(signals: pl.In, count: int):
    pl.wait(signals, 0, count)


@pl.kernel
def hear_before(signals: pl.In, guarded: pl.Out, count: int):
    pl.wait(signals, 0, count)


@pytest.fixture(scope="module")
def pair():
    with Device(workers=2) as device:
        yield device.group(2)


@pytest.mark.parametrize("mistake", [None, "told too early", "read too early"])
def test_signals_order_chips_through_the_dependencies_of_their_tasks(pair, mistake):
    sender, receiver = pair
    for _ in range(10):
        windows, signals = pair.window(8), pair.window(1, np.int32)
        out, source = receiver.zeros(8), sender.tensor(np.ones(8, np.float32))
        sender.submit(put, source, windows[0], 1)
        plain = sender.submit(increment, source)  # waits for the put, and touches no window
        after = () if mistake == "told too early" else plain
        sender.submit(tell, signals[0], 1, after=after)
        if mistake == "read too early":
            receiver.submit(hear, signals[1], 1)
        else:
            receiver.submit(hear_before, signals[1], out, 1)
        receiver.submit(copy, windows[1], out)
        fragments = ("of rank 0 writes `window[0]` of rank 1", "of rank 1 reads", "# the put")
        with raises("data-race", *fragments, "pl.notify") if mistake else contextlib.nullcontext():
            assert (out.numpy() == 1).all()
        pair.wait()


@pytest.mark.parametrize("waited", [True, False])
def test_the_host_orders_chips_by_waiting_and_not_by_submitting(pair, waited):
    windows, out = pair.window(8), pair[1].zeros(8)
    pair[0].submit(put, pair[0].tensor(np.ones(8, np.float32)), windows[0], 1)
    if waited:
        pair[0].wait()
    else:
        wait_for(lambda: pair[0].statistics().unretired == 0)
    pair[1].submit(copy, windows[1], out)
    with contextlib.nullcontext() if waited else raises("data-race"):
        assert (out.numpy() == 1).all()
    pair.wait()


def test_a_read_does_not_wait_for_a_rank_that_waits_for_the_host(pair):
    windows, signals, out = pair.window(8), pair.window(1, np.int32), pair[0].empty(8)
    pair[1].submit(hear, signals[1], 1)
    pair[0].submit(copy, windows[0], out)
    assert not out.numpy().any()
    pair[0].submit(tell, signals[0], 1)
    pair.wait()


@pl.kernel
def take_turns(x: pl.InOut, early: pl.InOut, rounds: int, looks_back: bool):
    if pl.block_idx.x == 0:
        early[0] = 1
    for turn in range(rounds):
        if turn % 2 == pl.block_idx.x:
            x[0] += 1
        pl.sync_all()
    if looks_back and pl.block_idx.x == 1:
        x[0] += early[0]


@pl.kernel
def count_alone(x: pl.InOut, rounds: int):
    for _ in range(rounds):
        x[pl.block_idx.x, 0] += 1
        x[pl.block_idx.x, 0] += 1


def test_long_loops_are_checked_in_bounded_memory_and_say_what_they_forgot(capfd):
    with Device(workers=1) as device:
        counts = device.zeros((2, 16), np.int32)
        device.submit(count_alone, counts, ACCESSES, blocks=2)
        assert counts[1, 0].item() == 2 * ACCESSES
        for looks_back in (False, True):
            x, early = device.zeros(1, np.int32), device.zeros(1, np.int32)
            device.submit(take_turns, x, early, EVENTS, looks_back, blocks=2)
            assert x.item() == EVENTS + looks_back
            assert ("not checked for data races" in capfd.readouterr().err) == looks_back
