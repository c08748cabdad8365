"""Twins for races among the blocks of a SIMT task, and the order that atomics give them."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import raises


@pl.simt
def place(index: pl.In, out: pl.Out):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i < len(index):
        out[index[i]] = i


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("platform", ["a5", "wave64"])
def test_simt_blocks(platform, shuffled):
    index = np.arange(5000, dtype=np.int32)
    if shuffled:
        np.random.default_rng(0).shuffle(index)
    with Device(platform) as device:
        out = device.empty(5000, np.int64)
        device.submit(place, device.tensor(index), out, blocks=40, threads=128)
        assert (out.numpy()[index] == np.arange(5000)).all()
        index[4999] = index[70]
        device.submit(place, device.tensor(index), out, blocks=40, threads=128)
        with raises("data-race", f"70 to `out[{index[70]}]`", "4999 to", "block 39 of 40"):
            device.wait()


@pl.simt
def walk(starts: pl.In, lengths: pl.In, out: pl.InOut, adds: pl.Const):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    for k in range(lengths[i]):
        at = starts[i] + k
        out[at] = out[at] + 1 if adds else at % 100 + (k == 76)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("platform", ["a5", "wave64"])
def test_threads_that_walk_rows(platform, adds, dtype):
    def run(starts, lengths):
        out = device.zeros(80 * 1000, dtype)
        inputs = map(device.tensor, (starts, lengths))
        device.submit(walk, *inputs, out, adds, blocks=4, threads=250)
        return out.numpy()

    rng = np.random.default_rng(0)
    with Device(platform) as device:
        for lengths in (np.full(1000, 76), rng.integers(0, 77, 1000)):
            starts = 80 * rng.permutation(1000)
            lengths[[70, 999]] = 76
            if adds:
                assert run(starts, lengths).sum() == lengths.sum()
            # The last element of one row is the first of another block's.
            starts[starts == starts[70] + 80] = starts[999]
            starts[999] = starts[70] + 75
            element = starts[999]
            if not adds:  # both write the same bits, until the row reaches its odd value
                run(starts, lengths)
                lengths[70] = 77
                element += 1
            with raises("data-race", f"`out[{element}]`", "block 0 of 4", "block 3 of 4"):
                run(starts, lengths)


def test_a_row_that_crosses_two_others_names_the_first_pair():
    starts, lengths = 100 * np.arange(96) + 1000, np.full(96, 8)
    starts[[0, 32, 64]] = 16, 8, 12
    with Device(workers=1) as device:
        tensors = device.tensor(starts), device.tensor(lengths), device.zeros(11_000, np.int32)
        device.submit(walk, *tensors, True, blocks=3, threads=32)
        with raises("data-race", "`out[16]`", "block 0 of 3", "block 2 of 3"):
            device.wait()


@pl.simt
def last_block_sums(parts: pl.InOut, count: pl.InOut, total: pl.Out, counted: pl.Const):
    parts[pl.block_idx.x] = pl.block_idx.x
    pl.threadfence()
    ticket = pl.atomic_add(count, 0, 1) if counted else pl.block_idx.x
    if ticket == pl.grid_dim.x - 1:
        value = 0
        for block in range(pl.grid_dim.x):
            value += parts[block]
        total[0], count[0] = value, 0


@pl.simt
def add_under_lock(mutex: pl.InOut, total: pl.InOut, locked: pl.Const):
    while locked and pl.atomic_cas(mutex, 0, 0, 1) != 0:
        pass
    total[0] += pl.block_idx.x
    pl.threadfence()
    pl.atomic_exch(mutex, 0, 0)


@pytest.mark.parametrize("kernel", [last_block_sums, add_under_lock])
def test_atomics_order_simt_blocks(device, kernel):
    def run(ordered):
        parts = [device.zeros(300, np.int32)] * (kernel is last_block_sums)
        word, total = device.zeros(1, np.int32), device.zeros(1, np.int32)
        device.submit(kernel, *parts, word, total, ordered, blocks=300, threads=1)
        return total.item()

    assert run(True) == sum(range(300))
    with raises("data-race"):
        run(False)


@pl.simt
def hand_over(data: pl.InOut, flags: pl.InOut, steps: pl.Const):
    """Block 0 takes these steps, and block 1 waits for its flag and reads."""
    if pl.block_idx.x == 1:
        while pl.atomic_add(flags, 0, 0) == 0:
            pass
        data[1] = data[0]
        return
    for step in steps:
        if step == "write":
            data[0] = 42
        elif step == "fence":
            pl.threadfence()
        elif step == "fence_block":
            pl.threadfence_block()
        elif step == "ticket":
            data[2] = pl.atomic_add(flags, 1, 1)
        else:
            pl.atomic_exch(flags, 0, 1)


@pytest.mark.parametrize(
    ("steps", "races"),
    [
        ("write fence flag", False),
        ("write ticket fence ticket flag", False),
        ("write fence fence ticket flag", False),
        ("write flag", True),
        ("write fence_block flag", True),
        ("fence write flag", True),
        ("fence write ticket flag", True),
        ("write flag fence", True),
    ],
)
def test_an_atomic_hands_over_what_came_before_a_fence(device, steps, races):
    data, flags = device.zeros(3, np.int32), device.zeros(2, np.int32)
    device.submit(hand_over, data, flags, tuple(steps.split()), blocks=2, threads=1)
    if races:
        with raises("data-race", "`data[0]`", "only after a `pl.threadfence()`"):
            device.wait()
    else:
        assert data.numpy()[1] == 42


@pl.simt
def fence_in_another_warp(data: pl.InOut, flags: pl.InOut, barrier: pl.Const):
    block, t = pl.block_idx.x, pl.thread_idx.x
    if block == 0 and t == 0:
        data[0] = 42
        pl.threadfence()
    if barrier:
        pl.syncthreads()
    if block == 0 and t == 64:
        pl.atomic_exch(flags, 0, 1)
    if block == 1 and t == 0:
        while pl.atomic_add(flags, 0, 0) == 0:
            pass
        data[1] = data[0]


def test_another_warps_fence_counts_after_a_barrier(run):
    arguments, launch = (np.int32([0, 0]), np.int32([0])), {"blocks": 2, "threads": 128}
    assert run(fence_in_another_warp, *arguments, True, **launch)[0][1] == 42
    with raises("data-race", "`data[0]`"):
        run(fence_in_another_warp, *arguments, False, **launch)


@pl.simt
def rotate(x: pl.InOut, barriers: pl.Const):
    i, count = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x, len(x)
    for _ in range(5):
        value = x[(i + pl.block_dim.x) % count]
        pl.sync_all()
        x[i] = value
        if barriers == 2:
            pl.sync_all()


def test_barriers_order_simt_blocks(run):
    [x] = run(rotate, np.arange(300), 2, blocks=6, threads=50)
    assert (x == np.roll(np.arange(300), -250)).all()
    with raises("data-race"):
        run(rotate, np.arange(300), 1, blocks=6, threads=50)


@pl.simt
def receive(data: pl.InOut, flags: pl.InOut):
    while pl.atomic_add(flags, 0, 0) == 0:
        pass
    data[1] = data[0]


def test_a_task_with_no_fence_of_its_own_can_receive(device):
    def run(*steps):
        data, flags = device.zeros(3, np.int32), device.zeros(2, np.int32)
        with device.scope(manual=True):
            device.submit(hand_over, data, flags, steps, threads=1)
            device.submit(receive, data, flags, threads=1)
        return data.numpy()[1]

    assert run("write", "fence", "flag") == 42
    with raises("data-race", "`data[0]`"):
        run("write", "flag")


@pl.simt
def reset_counter(count: pl.InOut, by_last: pl.Const):
    ticket = pl.atomic_add(count, 0, 1)
    if ticket == (pl.grid_dim.x * pl.block_dim.x - 1 if by_last else 0):
        count[0] = 0


@pytest.mark.parametrize(("blocks", "threads"), [(1, 100), (100, 1), (9, 70)])
def test_the_last_ticket_may_reset_its_counter_without_a_fence(device, blocks, threads):
    count = device.zeros(1, np.int32)
    device.submit(reset_counter, count, True, blocks=blocks, threads=threads)
    assert count.item() == 0
    device.submit(reset_counter, count, False, blocks=blocks, threads=threads)
    with raises("data-race", "atomically updates `count[0]`"):
        device.wait()
