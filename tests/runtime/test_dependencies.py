"""What waits for what, and what does not."""

import random

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import (
    Gate,
    copy,
    fill,
    gated_copy,
    gated_fill,
    increment,
    raises,
    wait_for,
)
from tests.runtime.test_random_programs import Pair, any_view


def test_a_writer_waits_for_a_slow_reader(device):
    gate, buffer, out = Gate(device), device.empty((16, 16)), device.empty((16, 16))
    device.submit(fill, buffer, 1.0)
    device.submit(gated_copy, gate.tensor, buffer, out)
    device.submit(fill, buffer, 2.0)
    wait_for(device.running)
    gate.open()
    assert (out.numpy() == 1).all()
    assert (buffer.numpy() == 2).all()


def test_a_reader_depends_only_on_the_slice_that_it_reads(device):
    gate, x, out = Gate(device), device.empty((2, 64)), device.empty(64)
    device.submit(gated_fill, gate.tensor, x[1], 2.0)
    device.submit(fill, x[0], 1.0)
    device.submit(copy, x[0], out)
    assert (out.numpy() == 1).all()  # while the writer of x[1] is still held
    gate.open()
    assert (x[1].numpy() == 2).all()


@pl.kernel
def write_row(gate: pl.In, cache: pl.Out, row: int):
    while gate[0] == 0:
        pass
    pl.store(cache[row], pl.full((1, 16), 5.0, np.float32))


def test_a_reader_waits_for_every_partial_writer_of_an_output(device):
    slow, quick = Gate(device), Gate(device)
    quick.open()
    cache, out = device.empty((4, 16)), device.empty((2, 16))
    device.submit(write_row, slow.tensor, cache, 0)
    device.submit(write_row, quick.tensor, cache, 1)
    device.submit(copy, cache[:2], out)
    wait_for(device.running)
    slow.open()
    assert (out.numpy() == 5).all()


def test_access_against_the_declared_direction_is_refused(device):
    @pl.kernel
    def update(cache: pl.Out):
        pl.store(cache, pl.load(cache) + 1)

    with raises("direction", "cache", "device.submit(update"):
        device.submit(update, device.zeros((4, 16)))


def test_a_task_in_a_reused_window_slot_is_still_waited_for():
    with Device(task_window=8) as device:
        gate, x, y, out = Gate(device), device.zeros(16), device.zeros(16), device.empty(16)
        device.submit(fill, x, 1.0)
        for _ in range(7):
            device.submit(increment, y)
        device.submit(gated_fill, gate.tensor, x, 8.0)
        device.submit(copy, x, out)
        wait_for(lambda: device.statistics().unretired == 2 and device.running())
        gate.open()
        assert (out.numpy() == 8).all()


@pytest.mark.parametrize(
    "views",
    [
        lambda x: [x[i] for i in range(16)],
        lambda x: [x[:, i] for i in range(16)],
        lambda x: [x[i : i + 4, j : j + 4] for i in range(0, 16, 4) for j in range(0, 16, 4)],
        lambda x: [x[i::4, j::4] for i in range(4) for j in range(4)],
        lambda x: [x.reshape(-1)[i::16] for i in range(8)] + [x.T[i] for i in range(8, 16)],
    ],
    ids=["rows", "columns", "blocks", "interleaved", "mixed"],
)
def test_disjoint_writers_run_together(device, views):
    gate, x = Gate(device), device.empty((16, 16))
    for view in views(x):
        device.submit(gated_fill, gate.tensor, view, 3.0)
    wait_for(lambda: len(device.running()) == 16)
    gate.open()
    assert (x.numpy() == 3).all()


def test_readers_run_together(device):
    gate, x, out = Gate(device), device.tensor(np.ones(16, np.float32)), device.empty((20, 16))
    for row in out:
        device.submit(gated_copy, gate.tensor, x, row)
    device.submit(fill, x, 2.0)
    wait_for(lambda: len(device.running()) == 20)
    assert all("gated_copy" in line for line in device.running())
    gate.open()
    assert (out.numpy() == 1).all()


@pl.kernel
def claim_for_writing(x: pl.Out):
    pass


@pl.kernel
def claim_for_reading(x: pl.In):
    pass


def edges_among(device, submit_tasks):
    """The edges that the tasks get while none of them can run, less one each for being held."""
    device.wait()
    before = device.statistics()
    gate = Gate(device)
    held = device.submit(gated_fill, gate.tensor, device.empty(8), 0.0)
    submit_tasks(lambda kernel, *args: device.submit(kernel, *args, after=held))
    device.zeros(1).numpy()  # by now the AICPU has seen them all
    gate.open()
    device.wait()
    after = device.statistics()
    return after.edges - before.edges - (after.tasks - before.tasks - 1)


def test_two_views_are_ordered_exactly_when_numpy_says_that_they_overlap(device):
    rng, pairs = random.Random(0), []
    for _ in range(3000):
        array = np.zeros(rng.choice([(16, 24), (4, 6, 16), (360,)]), np.float32)
        whole = Pair(device.empty(array.shape), array)
        pairs.append((any_view(rng, whole), any_view(rng, whole)))
    for overlapping in (False, True):
        chosen = [
            pair for pair in pairs if np.shares_memory(*(p.array for p in pair)) == overlapping
        ]
        assert len(chosen) > 500

        def submit_tasks(submit, chosen=chosen):
            for first, second in chosen:
                submit(claim_for_writing, first.tensor)
                submit(claim_for_reading, second.tensor)

        assert edges_among(device, submit_tasks) == (len(chosen) if overlapping else 0)


@pytest.mark.parametrize(
    "later",
    [lambda x, i: x, lambda x, i: x[:, i], lambda x, i: x[i // 2 :]],
    ids=["whole", "columns", "tails"],
)
@pytest.mark.parametrize(
    ("first", "second"),
    [(claim_for_writing, claim_for_reading), (claim_for_reading, claim_for_writing)],
    ids=["read-after-write", "write-after-read"],
)
def test_edges_grow_with_the_tasks_and_not_with_their_square(device, first, second, later):
    n = 2000
    x = device.empty((n, n), np.int8)

    def submit_tasks(submit):
        for i in range(n):
            submit(first, x[i, None])
        for i in range(n):
            submit(second, later(x, i).reshape(-1, later(x, i).size // len(later(x, i))))

    assert n <= edges_among(device, submit_tasks) < 60 * n


def test_columns_read_after_rows_see_every_row(device):
    n = 200
    gate, x, out = Gate(device), device.zeros((n, n)), device.empty((n, n))
    device.submit(gated_fill, gate.tensor, x[0], 1.0)
    for i in range(1, n):
        device.submit(fill, x[i], i + 1.0)
        device.submit(copy, x[i - 1], x[i])
    for i in range(n):
        device.submit(copy, x[:, i], out[i])
    for i in range(n):
        device.submit(fill, x[i], 0.0)
    gate.open()
    assert (out.numpy() == 1).all()


def test_tasks_that_store_scalars_in_one_cache_line_are_ordered(device):
    @pl.kernel
    def store_one(x: pl.Out):
        x[0] = 12345

    out = device.zeros((16, 16), np.int32)
    column = device.zeros((16, 1), np.int32)
    assert edges_among(device, lambda submit: [submit(store_one, row) for row in out]) == 0
    assert edges_among(device, lambda submit: [submit(store_one, row) for row in column]) == 15
    assert (column.numpy() == 12345).all()


@pytest.mark.parametrize("count", [1, 300])
def test_after_orders_tasks_that_share_no_tensor(device, count):
    gate, first, second = Gate(device), device.empty(8), device.zeros(8)
    others = [device.submit(None) for _ in range(count - 1)]
    held = device.submit(gated_fill, gate.tensor, first, 1.0)
    device.submit(fill, second, 2.0, after=[*others, held])
    unrelated = device.empty(8)
    device.submit(fill, unrelated, 3.0)
    unrelated.numpy()
    assert not second._view.any()
    gate.open()
    assert (second.numpy() == 2).all()


def test_the_host_waits_only_for_conflicts(device):
    gate, x, out = Gate(device), device.tensor(np.ones((2, 8), np.float32)), device.empty(8)
    device.submit(gated_copy, gate.tensor, x[0], out)
    assert (x.numpy() == 1).all()
    x[1].copy_from(np.full(8, 2, np.float32))
    gate.open()
    x[0].copy_from(np.full(8, 3, np.float32))
    assert (out.numpy() == 1).all()
