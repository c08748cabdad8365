"""Blocks, barriers and the data cache."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import Gate, gated_fill, increment, raises, wait_for


@pl.kernel
def rotate(x: pl.InOut, rounds: int):
    me, count = pl.block_idx.x, pl.grid_dim.x
    for _ in range(rounds):
        neighbour = x[(me + 1) % count, 0]
        pl.sync_all()
        x[me, 0] = neighbour
        pl.sync_all()


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_72_blocks_pass_sync_all(workers):
    values = np.arange(72 * 16, dtype=np.int32).reshape(72, 16)
    with Device(workers=workers) as device:
        tensors = [device.tensor(values) for _ in range(3)]
        other = device.zeros(16)
        for x in tensors:
            device.submit(increment, other)
            device.submit(rotate, x, 5, blocks=72)
        for x in tensors:
            np.testing.assert_array_equal(x.numpy()[:, 0], np.roll(values[:, 0], -5))


def test_more_blocks_than_cores_cannot_start_together(device):
    x = device.zeros((73, 16), np.int32)
    for _ in range(2):
        with raises("sync-start", "73 blocks", "72 AIV") as caught:
            device.submit(rotate, x, 1, blocks=73)
        device.submit(rotate, x, 1, blocks=72)
    assert caught.value.code == 7


def test_blocks_that_start_together_wait_for_a_busy_core(device):
    gate, x = Gate(device), device.tensor(np.indices((72, 16), np.int32)[0])
    device.submit(gated_fill, gate.tensor, device.empty(8), 1.0)
    wait_for(device.running)
    device.submit(rotate, x, 1, blocks=72)
    gate.open()
    assert x.numpy()[:, 0].tolist() == [*range(1, 72), 0]


@pl.kernel
def early_exit(x: pl.Out, leaver: int, asserts: bool):
    if pl.block_idx.x == leaver:
        assert not asserts
        return
    pl.sync_all()  # the barrier
    x[pl.block_idx.x, 0] = 1


@pytest.mark.parametrize("leaver", [0, 23])
def test_a_block_that_skips_the_barrier_is_a_deadlock(device, leaver):
    x = device.zeros((24, 16))
    device.submit(early_exit, x, leaver, False, blocks=24)
    with raises("deadlock", "24 blocks", "the barrier", "device.submit(early_exit"):
        device.wait()
    device.submit(early_exit, x, leaver, True, blocks=24)
    with raises("assert", f"block {leaver} of 24"):
        device.wait()
    device.submit(early_exit, x, -1, False, blocks=24)
    assert (x[:, 0].numpy() == 1).all()


@pl.kernel
def number_blocks(out: pl.Out):
    out[pl.block_idx.x] = pl.block_idx.x + pl.grid_dim.x  # ringside: allow(false-sharing)


def test_blocks_may_outnumber_cores(device):
    out = device.empty(65_535, np.int32)
    device.submit(number_blocks, out, blocks=65_535)
    np.testing.assert_array_equal(out.numpy(), np.arange(65_535) + 65_535)


def test_the_lowest_failing_block_is_the_one_reported(device):
    for _ in range(20):
        device.submit(number_blocks, device.empty(100, np.int32), blocks=3000)
        with raises("out-of-bounds", "block 100 of 3000"):
            device.wait()


@pl.kernel
def read_by_scalar(x: pl.In, out: pl.Out):
    pl.store(out, pl.full((1, 8), x[0], np.float32))


@pl.kernel
def read_by_tile(x: pl.In, out: pl.Out):
    pl.store(out, pl.load(x))


@pytest.mark.parametrize(
    ("kernel", "skip_invalidate", "second_value"),
    [(read_by_scalar, False, 2), (read_by_scalar, True, 1), (read_by_tile, True, 2)],
)
def test_without_the_invalidate_a_core_serves_a_stale_line(kernel, skip_invalidate, second_value):
    with Device(faults={"skip_invalidate": skip_invalidate}) as device:
        x, out = device.tensor(np.ones(8, np.float32)), device.empty(8)
        device.submit(kernel, x, out)
        assert out[0].item() == 1
        x.copy_from(2)
        device.submit(kernel, x, out)
        assert out[0].item() == second_value


def test_a_core_can_spin_on_what_a_later_block_writes():
    @pl.kernel
    def relay(flags: pl.InOut):
        me = pl.block_idx.x
        while me + 1 < pl.grid_dim.x and flags[me + 1, 0] == 0:
            pass
        flags[me, 0] = 1

    with Device(workers=1, checks="bounds") as device:
        flags = device.zeros((4, 16), np.int32)
        device.submit(relay, flags, blocks=4)
        assert flags[:, 0].numpy().all()


def test_a_seed_changes_the_order_of_blocks_and_runs_each_once():
    @pl.simt
    def take_turn(counter: pl.InOut, turns: pl.Out):
        turns[pl.block_idx.x] = pl.atomic_add(counter, 0, 1)

    def turns_with(seed):
        with Device(workers=1, seed=seed) as device:
            turns = device.empty(60, np.int32)
            device.submit(take_turn, device.zeros(1, np.int32), turns, blocks=60, threads=1)
            return tuple(turns.numpy().tolist())

    orders = [turns_with(seed) for seed in (0, 1, 2)]
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(orders[0]) == list(range(60)) for order in orders)
