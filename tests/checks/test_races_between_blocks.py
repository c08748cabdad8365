"""Twins for races and false sharing among the blocks and cores of one task."""

import re

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import copy, fill, raises


@pl.kernel
def rotate(x: pl.InOut, out: pl.Out, ordered: pl.Const):
    mine = pl.block_idx.x
    pl.store(x[mine], pl.full(x.shape[1], mine, x.dtype))  # the store
    if ordered:
        pl.sync_all()
    pl.store(out[mine], pl.load(x[(mine + 1) % pl.grid_dim.x]))  # the load


@pytest.mark.parametrize("width", [1, 24, 4096])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_barrier_orders_blocks(device, width, dtype):
    x, out, other = (
        device.zeros((6, width), dtype),
        device.zeros((6, width), dtype),
        device.zeros(8),
    )
    device.submit(rotate, x, out, False, blocks=6)  # the submit
    device.submit(fill, other, 3.0)
    fragments = ("block 0 of 6, reads `x[1, 0]`", "block 1 of 6, writes `x[1, 0]`", "pl.sync_all()")
    with raises("data-race", *fragments, "# the store", "# the load", "# the submit"):
        out.numpy()
    assert (other.numpy() == 3).all()
    out = device.zeros((6, width), dtype)
    device.submit(rotate, device.zeros((6, width), dtype), out, True, blocks=6)
    assert (np.roll(np.arange(6), -1) == out.numpy().T).all()


def test_reading_too_early_is_a_race_even_if_nothing_was_written_yet(device):
    for _ in range(20):
        device.submit(rotate, device.empty((6, 8)), device.empty((6, 8)), False, blocks=6)
        with raises("data-race"):
            device.wait()
        device.wait()


@pl.kernel
def write_all(out: pl.Out, step: float):
    pl.store(out, pl.full(out.shape, 7 + step * pl.block_idx.x, out.dtype))


def test_the_report_is_the_same_on_every_run_and_with_any_number_of_workers():
    messages = set()
    for workers in (1, 2, 5):
        with Device(workers=workers) as device:
            for _ in range(10):
                device.submit(write_all, device.zeros((40, 100))[8:, 3:].T, 0.5, blocks=200)
                with raises("data-race", "7.0 to `out[0, 0]`", "7.5 to `out[0, 0]`") as caught:
                    device.wait()
                messages.add(re.sub(r"aiv\d+", "a core", str(caught.value)))
    assert len(messages) == 1


def test_identical_bits_are_no_race_however_many_blocks_write_them(device):
    out = device.zeros((3, 20))
    device.submit(write_all, out, 0.0, blocks=65_535)
    assert (out.numpy() == 7).all()


@pl.kernel
def update_or_fill(x: pl.InOut, updater: int, value: float, reads: pl.Const):
    if reads and pl.block_idx.x == updater:
        pl.store(x, pl.load(x) * 0 + 7)
    else:
        pl.store(x, pl.full(x.shape[0], 7 if pl.block_idx.x == updater else value, x.dtype))


@pytest.mark.parametrize("updater", [0, 1])
def test_no_bits_excuse_a_write_beside_an_update_in_place(device, updater):
    device.submit(update_or_fill, device.zeros(1024), updater, 7.0, False, blocks=2)
    device.wait()
    for value in (7.0, 0.0, 1.0):
        device.submit(update_or_fill, device.zeros(1024), updater, value, True, blocks=2)
        with raises("data-race", "reads `x[0]`", "writes `x[0]`"):
            device.wait()


@pl.kernel
def overlap(source: pl.In, out: pl.Out):
    pl.store(out, pl.load(source[pl.block_idx.x]), at=100 * pl.block_idx.x)


@pytest.mark.parametrize("wrong", [None, 0, 27, 28, 1947])
def test_a_partial_overlap_races_only_where_the_bits_differ(device, wrong):
    source = np.float32([np.arange(2048), np.arange(100, 2148)])
    if wrong is not None:
        source[1, wrong] = -0.5
    device.submit(overlap, device.tensor(source), device.empty(2148), blocks=2)
    if wrong is not None:
        with raises("data-race", f"{100.0 + wrong} to `out[{100 + wrong}]`", "writes -0.5"):
            device.wait()
    device.wait()


@pl.kernel
def set_flag(flag: pl.Out, cleared_by: int):
    if pl.block_idx.x == cleared_by:
        flag[0] = 0
    flag[0] = 1


@pytest.mark.parametrize("cleared_by", [0, 3])
def test_a_value_that_was_replaced_still_races(device, cleared_by):
    device.submit(set_flag, device.zeros(1, np.int32), -1, blocks=4)
    device.wait()
    device.submit(set_flag, device.zeros(1, np.int32), cleared_by, blocks=4)
    with raises("data-race"):
        device.wait()


@pl.kernel
def accumulate(total: pl.InOut, how: pl.Const):
    one = pl.full(total.shape, 1, total.dtype)
    if how == "plain":
        pl.store(total, pl.load(total) + one)
    elif how == "allowed":
        pl.store(total, pl.load(total) + one)  # ringside: allow(data-race)
    else:
        pl.store(total, one, atomic="add")
    if how == "peek":
        pl.load(total)
    if how == "allowed peek":
        pl.load(total)  # ringside: allow(data-race)


def test_atomics_race_only_with_plain_accesses(device):
    for how in ("atomic", "allowed peek", "allowed"):
        total = device.zeros(8)
        device.submit(accumulate, total, how, blocks=50)
        assert how == "allowed" or (total.numpy() == 50).all()
    device.wait()
    for how, fragment in (("plain", "writes"), ("peek", "atomically updates")):
        device.submit(accumulate, device.zeros(8), how, blocks=50)
        with raises("data-race", fragment):
            device.wait()


@pl.kernel
def copy_row(source: pl.In, out: pl.Out):
    pl.store(out[pl.block_idx.x], pl.load(source[pl.block_idx.x]))


def test_two_views_of_one_buffer_race_and_the_outputs_are_lost(device):
    x, y = device.zeros((9, 8)), device.zeros((8, 8))
    device.submit(copy_row, x[:8], x[:8], blocks=8)
    device.wait()
    device.submit(copy_row, x[:8], x[1:], blocks=8)
    device.submit(copy, x[1:], y)
    with raises("data-race", "writes `out[0, 0]`", "reads `source[1, 0]`"):
        y.numpy()
    device.submit(fill, x, 1.0)
    assert (x.numpy() == 1).all()


def test_nothing_is_reported_with_only_the_bounds_checked():
    with Device(checks="bounds") as device:
        device.submit(write_all, device.zeros(8), 1.0, blocks=4)


@pl.kernel
def sign(out: pl.Out):
    out[pl.block_idx.x, 0] = 12345  # the scalar store


@pl.kernel
def sign_allowed(out: pl.Out):
    out[pl.block_idx.x, 0] = 12345  # ringside: allow(false-sharing)


@pl.kernel
def sign_in_turn(out: pl.Out):
    for turn in range(pl.grid_dim.x):
        if turn == pl.block_idx.x:
            out[turn, 0] = 12345
        pl.sync_all()


@pl.kernel
def sign_with_a_tile(out: pl.Out):
    pl.store(out[pl.block_idx.x], pl.full(1, 12345, np.int32))


def test_scalar_stores_need_a_line_for_each_block(device):
    for kernel, width in ((sign, 16), (sign_allowed, 1), (sign_in_turn, 1), (sign_with_a_tile, 1)):
        out = device.tensor(np.full((16, width), -777, np.int32))
        device.submit(kernel, out, blocks=16)
        assert (out.numpy()[:, 0] == 12345).all()
    for width in (1, 15):
        device.submit(sign, device.zeros((16, width), np.int32), blocks=16)
        with raises("false-sharing", "`out[0, 0]`", "`out[1, 0]`", "# the scalar store", "64-byte"):
            device.wait()


def test_rows_of_their_own_may_still_share_a_line(device):
    @pl.kernel
    def count(out: pl.Out):
        for column in range(out.shape[1]):
            out[pl.block_idx.x, column] = column

    for view in (lambda x: x, lambda x: x[:, 16:21], lambda x: x[:, 8:]):
        device.submit(count, view(device.zeros((16, 32), np.int32)), blocks=16)
        device.wait()
    shifted = device.zeros(17 * 32, np.int32)[8:-24].reshape(16, 32)
    for out in (shifted, device.zeros((32, 16), np.int32).T, device.zeros((16, 24), np.int32)):
        device.submit(count, out, blocks=16)
        with raises("false-sharing"):
            device.wait()


@pl.kernel
def scatter_rows(index: pl.In, table: pl.InOut, mode: pl.Const, what: pl.Const):
    where = pl.load(index[pl.block_idx.x])
    shape = (8, table.shape[1]) if mode == "row" else (1, 8)
    if what == "gather":
        pl.gather(table, where + 1, mode=mode, oob="wrap")
    values = pl.full(shape, pl.block_idx.x, table.dtype)
    pl.scatter(table, values, where, mode=mode, atomic="add" if what == "add" else None)


@pytest.mark.parametrize("mode", ["row", "elem"])
def test_gather_and_scatter(device, mode):
    def run(index, what):
        table = device.zeros((32, 8), np.int32)
        device.submit(scatter_rows, device.tensor(index), table, mode, what, blocks=4)
        device.wait()

    index = np.random.default_rng(0).permutation(32).astype(np.int32).reshape(4, 8)
    run(index, "store")
    with raises("data-race", "reads `table["):
        run(index, "gather")
    index[3, 2] = index[1, 5]
    run(index, "add")
    element = (index[1, 5], 0) if mode == "row" else divmod(index[1, 5], 8)
    with raises("data-race", "writes 1 to `table[{}, {}]`".format(*element), "writes 3"):
        run(index, "store")


READY = pl.Fifo((16, 16), np.float32)


def through_gm(order):
    @pl.kernel(core="aic")
    def multiply(x: pl.In, scratch: pl.InOut, out: pl.Out):
        product = pl.load(x) @ pl.load(x)
        if order == "pushed too early":
            READY.push(product)
        pl.store(scratch[pl.block_idx.x], product)
        if order != "pushed too early":
            READY.push(product)

    @pl.kernel
    def finish(x: pl.In, scratch: pl.InOut, out: pl.Out):
        if order != "popped too late":
            READY.pop()
        pl.store(out[pl.block_idx.x], pl.load(scratch[pl.block_idx.x]) + 1)
        if order == "popped too late":
            READY.pop()

    return pl.mix(aic=multiply, aiv0=finish)


@pytest.mark.parametrize("blocks", [1, 50])
def test_a_fifo_orders_the_cores_of_a_mix_task(device, blocks):
    def run(order):
        x, shape = device.tensor(np.ones((16, 16), np.float32)), (blocks, 16, 16)
        out = device.empty(shape)
        device.submit(through_gm(order), x, device.zeros(shape), out, blocks=blocks)
        return out.numpy()

    assert (run("right") == 17).all()
    for mistake in ("pushed too early", "popped too late"):
        with raises("data-race", "`multiply` on core aic", "`finish` on core aiv", "pl.Fifo"):
            run(mistake)


@pl.kernel
def pipeline(data: pl.InOut, out: pl.Out, sent: pl.InOut, lead: int):
    for row in range(len(data)):
        if pl.block_idx.x == 0:
            pl.store(data[row], pl.full(8, row, np.float32))
            pl.notify(sent, 0)
        else:
            pl.wait(sent, 0, row + lead)
            pl.store(out[row], pl.load(data[row]))


def test_a_wait_follows_only_the_notifications_that_it_needed(device):
    def run(lead):
        data, out, sent = device.zeros((500, 8)), device.zeros((500, 8)), device.zeros(1, np.int32)
        device.submit(pipeline, data, out, sent, lead, blocks=2, sync_start=True)
        return out.numpy()

    assert (np.arange(500) == run(1).T).all()
    with raises("data-race", "`data[0, 0]`"):
        run(0)
