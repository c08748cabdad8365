"""Manual scopes whose tasks start without a log, judged by a plain happens-before closure."""

import contextvars
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from runtime.aicpu.state import PROOF_TASKS
from tests.checks.test_random_races import verdicts
from tests.runtime.kernels import Gate, pass_gate, raises, wait_for

SHAPE = (4, 32)
# All 2x16: blocks that share parts of lines, stepped rows, and stepped columns.
VIEWS = [
    *(np.s_[row : row + 2, column : column + 16] for row in (0, 2) for column in (0, 16)),
    np.s_[1:3, 8:24],
    np.s_[::2, :16],
    np.s_[2:, ::2],
]
PROGRAMS = 200


@pl.kernel
def look(x: pl.In):
    pl.load(x)


@pl.kernel
def put(x: pl.Out, value: float):
    pl.store(x, pl.full((2, 16), value, x.dtype))  # the store


@pl.kernel
def update(x: pl.InOut):
    pl.store(x, pl.load(x) + 0)


@pl.kernel
def move(x: pl.In, out: pl.Out, value: float):
    pl.store(out, pl.load(x) * 0 + value)  # the move


@pl.kernel
def put_if(x: pl.Out, value: float):
    if value:
        pl.store(x, pl.full((2, 16), value, x.dtype))


class Step(NamedTuple):
    kernel: object
    read: tuple | None
    written: tuple | None
    value: float
    after: list

    def arguments(self, data):
        places = (self.read,) if self.kernel is update else (self.read, self.written)
        views = [data[tensor][VIEWS[view]] for tensor, view in filter(None, places)]
        return views + [self.value] * (self.kernel in (put, put_if, move))


def elements(place):
    numbers = np.arange(2 * np.prod(SHAPE)).reshape(2, *SHAPE)
    return set(numbers[place[0]][VIEWS[place[1]]].flat) if place else set()


def has_race(steps):
    before = []
    for step in steps:
        before.append(set(step.after).union(*(before[earlier] for earlier in step.after)))
    for (m, a), (n, b) in itertools.combinations(enumerate(steps), 2):
        ours, theirs = (elements(s.written) if s.value else set() for s in (a, b))
        differ = a.value != b.value and ours & theirs
        if m not in before[n] and (differ or ours & elements(b.read) or theirs & elements(a.read)):
            return True
    return False


def random_steps(rng):
    """Correct up to the last step, which breaks half of the programs."""
    steps, length, breaks = [], rng.randint(2, 9), rng.random() < 0.5
    for _ in range(200):
        kernel = rng.choice([look, put, put, update, move, move, None] * 3 + [put_if])
        read, written = ((rng.randrange(2), rng.randrange(len(VIEWS))) for _ in "rw")
        step = Step(
            kernel,
            read if kernel in (look, update, move) else None,
            read if kernel is update else written if kernel not in (look, None) else None,
            float(rng.choice([0, 1] if kernel is put_if else [1, 1, 2])),
            [earlier for earlier in range(len(steps)) if rng.random() < 0.35],
        )
        if has_race([*steps, step]) == (breaks and len(steps) == length - 1):
            steps.append(step)
        if len(steps) == length:
            break
    return steps


@pytest.mark.parametrize("way", ["at once", "one by one", "held back", "recorded"])
def test_random_scopes(device, way):
    racy = 0
    for seed in range(PROGRAMS):
        steps, data = random_steps(random.Random(seed)), [device.zeros(SHAPE) for _ in "ab"]
        gate = Gate(device) if way == "held back" else None
        held = [device.submit(hold, gate.tensor)] if gate else []

        def submit(steps=steps, data=data, held=held):
            handles = []
            with device.scope(manual=True):
                for step in steps:
                    after = [handles[earlier] for earlier in step.after] + held
                    handles.append(device.submit(step.kernel, *step.arguments(data), after=after))
                    if way == "one by one":
                        wait_for(lambda: device.statistics().unretired == 0)

        if way == "recorded":
            with device.record() as graph:
                submit()
            graph.replay()
        else:
            submit()
        if gate:
            gate.open()
        assert verdicts(device.wait) == ({"data-race"} if has_race(steps) else set()), seed
        racy += has_race(steps)
    assert PROGRAMS // 4 < racy < PROGRAMS * 3 // 4


@pl.kernel
def hold(gate: pl.In):
    pass_gate(gate)


def logged_accesses(device):
    device.wait()
    return device._connection.history.access_count


def test_a_correct_scope_logs_nothing(device):
    x, y, before = device.zeros((8, 2, 16)), device.zeros((8, 2, 16)), logged_accesses(device)
    with device.scope(manual=True):
        last = ()
        for _ in range(3):
            for source, target in ((x, y), (y, x)):
                pairs = ((source[i - 1], target[i]) for i in range(8))
                layer = [device.submit(move, *pair, 1, after=last) for pair in pairs]
                last = device.submit(None, after=layer)
    assert logged_accesses(device) == before


@pytest.mark.parametrize("recorded", [False, True])
def test_nor_do_any_tasks_that_start_after_their_scope_is_proven(device, recorded):
    x, gate, before = device.zeros((2, 16)), Gate(device), logged_accesses(device)
    held = device.submit(hold, gate.tensor)

    def submit(after):
        with device.scope(manual=True):
            temporary = device.alloc((2, 16))
            last = device.submit(put_if, temporary, 1, after=after)
            device.submit(move, temporary, x, 2, after=last)

    if recorded:
        with device.record() as graph:
            submit(())
        graph.replay()
    else:
        submit(held)
    device.activity()  # the AICPU has seen the scope end
    gate.open()
    assert logged_accesses(device) == before
    assert (x.numpy() == 2).all()


def test_a_temporary_does_not_split_a_recorded_scope(device):
    x = device.zeros((2, 16))
    with device.record() as graph, device.scope(manual=True):
        device.submit(put, x, 1)
        device.alloc(16)
        device.submit(look, x)
    graph.replay()
    with raises("data-race"):
        device.wait()


@pytest.mark.parametrize("first_value", [1, 2])
def test_values_that_were_overwritten_unread_still_count(device, first_value):
    x = device.zeros((2, 16))
    with device.scope(manual=True):
        device.submit(put, x, 2, after=device.submit(put, x, first_value))
        device.submit(put, x, 2)
    assert verdicts(device.wait) == ({"data-race"} if first_value == 1 else set())


@pl.kernel
def put_twice(x: pl.Out, y: pl.Out, first_value: float):
    pl.store(x, pl.full((2, 16), first_value, x.dtype))
    pl.store(y, pl.full((2, 16), 2, x.dtype))


@pytest.mark.parametrize("first_value", [1, 2])
def test_so_do_those_that_their_own_task_overwrote(device, first_value):
    x = device.zeros((2, 16))
    with device.scope(manual=True):
        device.submit(put_twice, x, x, first_value)
        device.submit(put, x, 2)
    assert verdicts(device.wait) == ({"data-race"} if first_value == 1 else set())


@pytest.mark.parametrize("is_ordered", [True, False])
def test_long_chains_that_read_one_early_result(device, is_ordered):
    early, x, before = device.zeros((2, 16)), device.zeros((4, 2, 16)), logged_accesses(device)
    with device.scope(manual=True):
        last = [device.submit(put, early, 1)] * 3 + [device.submit(None)]
        for step in range(4000):
            source = early if step % 4 < 3 else x[3]
            last[step % 4] = device.submit(move, source, x[step % 4], 1, after=last[step % 4])
            last[step % 4] = device.submit(look, x[step % 4], after=last[step % 4])
        device.submit(look, early, after=last[0 if is_ordered else 3])
    assert verdicts(device.wait) == (set() if is_ordered else {"data-race"})
    assert (logged_accesses(device) == before) == is_ordered


def test_a_report_names_an_unlogged_access_in_full(device):
    x = device.zeros(SHAPE)
    with device.scope(manual=True):
        device.submit(put, x[1:3, 8:24], 1)  # the first
        device.submit(move, device.zeros((2, 16)), x[2:, 16:], 2)
    words = ("`x[1, 8]`", "`out[0, 0]`", "1.0", "2.0", "# the store", "# the move", "# the first")
    with raises("data-race", *words):
        device.wait()


def test_a_read_that_came_too_early_is_a_race_and_not_uninitialized(device):
    x = device.empty((2, 16))
    with device.scope(manual=True):
        device.submit(look, x)
        wait_for(lambda: device.statistics().unretired == 0)
        device.submit(put, x, 1)
    with raises("data-race"):
        device.wait()


@pytest.mark.parametrize("in_the_scope", [True, False])
def test_every_read_that_came_too_early_is_part_of_the_race(device, in_the_scope):
    x = device.empty((2, 16))
    with device.scope(manual=True):
        for _ in range(3 if in_the_scope else 1):
            device.submit(look, x)
        wait_for(lambda: device.statistics().unretired == 0)
        device.submit(put, x, 1)
    if not in_the_scope:
        with device.scope(manual=True):
            device.submit(look, device.empty((2, 16)))
    assert verdicts(device.wait) == {"data-race", "data-race" if in_the_scope else "uninitialized"}


def test_a_store_to_part_of_an_argument_is_not_taken_for_all_of_it(device):
    x = device.zeros(SHAPE)
    with device.scope(manual=True):
        device.submit(put, x, 1)
        device.submit(put, x[2:], 2)
    assert x.numpy().sum() == 32 * 3


@pytest.mark.parametrize("is_ordered", [True, False])
def test_buffers_that_are_freed_and_reused_within_a_scope(device, is_ordered):
    x = device.zeros((2, 16))
    with device.scope(manual=True):
        first = device.submit(put, x, 1)
        for value in range(200):
            device.submit(put, device.empty((2 + value % 2, 16))[:2], value)
            wait_for(lambda: device.statistics().unretired == 0)
        device.submit(put_if, device.empty((2, 16)), 1)
        device.submit(look, x, after=first if is_ordered else ())
    assert verdicts(device.wait) == (set() if is_ordered else {"data-race"})


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_scope_too_long_for_a_proof(is_ordered):
    with Device() as device:
        x, y = device.zeros((2, 16)), device.zeros((2, 16))
        with device.scope(manual=True):
            last = device.submit(put, x, 1)
            last = last if is_ordered else ()
            for _ in range(PROOF_TASKS + 10):
                last = device.submit(update, y, after=last)
            device.submit(look, x, after=last)
        assert verdicts(device.wait) == (set() if is_ordered else {"data-race"})


def test_order_goes_through_an_unlogged_task_between_another_threads_tasks(device):
    x, y, other_thread = device.zeros((2, 16)), device.zeros((2, 16)), contextvars.Context()
    for _ in range(50):
        with device.scope(manual=True):
            last = device.submit(put_if, x, 1)
            wait_for(lambda: device.statistics().unretired == 0)
            other_thread.run(device.submit, None)
            last = device.submit(update, y, after=last)
            other_thread.run(device.submit, None)
            device.submit(put_if, x, 2, after=last)
            assert (x.numpy() == 2).all()


@pl.kernel
def await_signal(signals: pl.InOut, x: pl.InOut):
    pl.wait(signals, 0, 1)


@pl.kernel
def send_signal(signals: pl.InOut):
    pl.notify(signals, 0)


def test_no_task_is_held_up_behind_one_that_waits_for_its_signal(device):
    x, signals = device.zeros((2, 16)), device.zeros(16, np.int32)
    device.submit(await_signal, signals, x)
    with device.scope(manual=True):
        device.submit(put, x, 1)
        device.submit(send_signal, signals)
    assert (x.numpy() == 1).all()
