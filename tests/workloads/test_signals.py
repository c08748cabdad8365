"""Signals, windows and atomic stores, as kernels see them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import CompileError, Device, TaskError
from orchestrator.testing import assert_close


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def group(request):
    with Device(workers=request.param) as dev:
        yield dev.group(3)


@pl.kernel
def handshake(row: pl.Out, signals: pl.InOut, me: int, notifies: bool = True):
    if notifies:
        pl.notify(signals, 1 - me)
    pl.wait(signals, me, 1)
    pl.store(row, pl.full(row.shape, me + 1, row.dtype))


@pl.kernel
def copy(x: pl.In, out: pl.Out):
    pl.store(out, pl.load(x))


def test_writers_of_disjoint_rows_can_await_each_others_signal(group):
    dev = group[0]
    x, signals, out = dev.empty((2, 64)), dev.zeros(2, np.int32), dev.empty(64)
    dev.submit(handshake, x[0], signals, 0)
    dev.submit(handshake, x[1], signals, 1)
    dev.submit(copy, x[0], out)
    assert_close(out, 1)
    assert_close(x[1], 2)


def test_the_same_writers_deadlock_by_name_if_they_share_a_row(group):
    dev = group[0]
    x, signals = dev.empty((2, 64)), dev.zeros(2, np.int32)
    dev.submit(handshake, x[0], signals, 0)
    dev.submit(handshake, x[0], signals, 1)
    with pytest.raises(TaskError, match=r"waits for `signals\[0\]` to reach 1") as caught:
        dev.wait()
    assert caught.value.kind == "deadlock"
    assert "pl.wait(signals, me, 1)" in str(caught.value)


def test_the_reader_of_one_row_does_not_wait_for_the_writer_of_the_other(group):
    dev = group[0]
    x, signals, out = dev.empty((2, 64)), dev.tensor(np.int32([1, 0])), dev.empty(64)
    dev.submit(handshake, x[0], signals, 0, False)
    dev.submit(handshake, x[1], signals, 1, False)
    dev.submit(copy, x[0], out)
    assert_close(out, 1)  # while the second writer still waits
    dev.submit(handshake, dev.empty(64), signals, 0)
    assert_close(x[1], 2)


@pl.kernel
def pass_around(mail: pl.InOut, signals: pl.InOut, rank: int, laps: int):
    """A number goes round the ring by scalar loads and stores, gaining one at each rank."""
    following = (rank + 1) % 3
    for lap in range(laps):
        pl.wait(signals, (0, 1), lap + (rank != 0))
        pl.peer(mail, following)[0] = mail[0] + 1
        pl.notify(pl.peer(signals, following), (0, 1))
    pl.wait(signals, (0, 1), laps)


def test_signals_carry_scalar_stores_past_the_data_caches(group):
    mail, signals = group.window(1, np.int64), group.window((1, 2), np.int32)
    for rank in (2, 0, 1):
        group[rank].submit(pass_around, mail[rank], signals[rank], rank, 200)
    group.wait()
    assert [box.item() for box in mail] == [600, 598, 599]


@pl.kernel
def fetch(window: pl.In, out: pl.Out, first: int, second: int):
    remote = pl.peer(window[1, 0, 2], first)
    for rank in range(second, second + 1):  # a view that a loop carries keeps its rank
        previous, remote = remote, pl.peer(remote, rank)
        pl.store(out, pl.load(previous[1:, ::2].T) * 1000 + pl.load(remote[1:, ::2].T))


def test_a_peer_view_is_the_same_part_of_another_ranks_window(group):
    shape = (3, 2, 3, 5, 7)
    data = np.random.default_rng(0).integers(0, 1000, (3, *shape), np.int32)
    windows, out = group.window(shape, np.int32), group[1].empty((4, 4), np.int32)
    for window, array in zip(windows, data, strict=True):
        window.copy_from(array)
    parts = data[:, 2, 0, 2, 1:, ::2].swapaxes(1, 2)
    for first, second in [(0, 2), (1, 0), (2, 1)]:
        group[1].submit(fetch, windows[1][1:], out, first, second)
        assert_close(out, parts[first] * 1000 + parts[second])


def test_gather_and_scatter_reach_a_peer(group):
    @pl.kernel
    def relay(window: pl.InOut, index: pl.In):
        rows = pl.gather(pl.peer(window, 2)[1:], pl.load(index))
        pl.scatter(pl.peer(window, 0), rows, pl.load(index))

    windows, table = group.window((5, 8), np.int32), np.arange(40).reshape(5, 8)
    windows[2].copy_from(table)
    group[1].submit(relay, windows[1], group[1].tensor(np.int32([3, 0])))
    group.wait()
    assert_close(windows[0], np.roll(table, -1, axis=0) * np.int32([[1], [0], [0], [1], [0]]))
    assert_close(windows[1], 0)


@pytest.mark.parametrize(
    ("flushes", "invalidates", "seen"), [(True, True, 42), (False, True, 0), (True, False, 0)]
)
def test_a_manual_kernel_keeps_its_own_cache_right_around_a_signal(flushes, invalidates, seen):
    @pl.kernel(sync="manual")
    def exchange(cell: pl.InOut, signals: pl.InOut, out: pl.Out):
        if pl.block_idx.x == 0:
            pl.wait(signals, 0, 1)
            cell[0] = 42
            if flushes:
                pl.dcci(cell)
            pl.notify(signals, 1)
            pl.wait(signals, 0, 2)
        else:
            before = cell[0]
            pl.notify(signals, 0)
            pl.wait(signals, 1, 1)
            if invalidates:
                pl.dcci(cell)
            out[0] = cell[0] - before
            pl.dcci(out)
            pl.notify(signals, 0)

    with Device(checks="bounds") as dev:
        cell, signals, out = (dev.zeros(2, np.int32) for _ in range(3))
        dev.submit(exchange, cell, signals, out, blocks=2, sync_start=True)
        assert out[0].item() == seen


@pl.kernel
def poke(t: pl.InOut, rank: int, index: int, amount: int = 1):
    pl.notify(pl.peer(t, rank), index, amount)


@pytest.mark.parametrize(
    ("is_window", "arguments", "kind", "words"),
    [
        (False, (0, 0), "invalid-args", "`t` is not part of a window"),
        (True, (3, 0), "out-of-bounds", "no rank 3 in the group of `t`, which has 3"),
        (True, (-1, 0), "out-of-bounds", "no rank -1"),
        (True, (1, 4), "out-of-bounds", r"`t\[4\]` is outside"),
        (True, (1, 0, 1 << 31), "out-of-bounds", "does not fit int32"),
    ],
)
def test_a_bad_remote_access_fails_by_name(group, is_window, arguments, kind, words):
    windows = group.window(4, np.int32)
    group[0].submit(poke, windows[0], 2, 3, 7)
    group[0].submit(poke, windows[0] if is_window else group[0].zeros(4, np.int32), *arguments)
    with pytest.raises(TaskError, match=words) as caught:
        group.wait()
    assert caught.value.kind == kind


def test_a_counter_that_nothing_wrote_is_uninitialized(device):
    device.submit(handshake, device.empty(8), device.empty(2, np.int32), 0)
    with pytest.raises(TaskError, match=r"uninitialized.*`signals\[1\]`"):
        device.wait()


@pl.kernel
def misuse(t: pl.In, how: pl.Const):
    if how == "notify":
        pl.notify(t, (0, 0))
    elif how == "row":
        pl.wait(t, 0, 1)
    elif how == "remote":
        pl.wait(pl.peer(t, 0), (0, 0), 1)
    elif how == "store":
        pl.peer(t, 0)[0, 0] = 1
    else:
        pl.wait(t, (0, 0), 1)


@pytest.mark.parametrize(
    ("how", "dtype", "words"),
    [
        ("notify", np.int32, r"\[direction\]"),
        ("store", np.int32, r"\[direction\]"),
        ("row", np.int32, "an integer index for each axis"),
        ("remote", np.int32, "its own chip's counters"),
        ("wait", np.float32, "a counter is an int32"),
    ],
)
def test_misuse_is_refused_before_it_runs(device, how, dtype, words):
    with pytest.raises(CompileError, match=words):
        device.submit(misuse, device.zeros((2, 2), dtype), how)


@pl.kernel
def combine(x: pl.In, out: pl.InOut, how: pl.Const, columns: int):
    for _ in range(20):
        pl.store(out, pl.load(x[pl.block_idx.x % len(x)], valid=(len(out), columns)), atomic=how)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16, np.int8, np.float16, bfloat16])
def test_atomic_stores_reach_exactly_their_elements_at_any_alignment(device, dtype):
    random = np.random.default_rng(0)
    x = random.integers(-1, 2, (4, 5, 41)).astype(dtype)
    for how, fold in [("add", lambda v: 20 * v.sum(0)), ("max", lambda v: v.max(0, initial=0))]:
        for start, step, columns in [(0, 1, 41), (3, 1, 38), (1, 1, 2), (2, 2, 41)]:
            out, expected = device.zeros((5, 87), dtype), np.zeros((5, 87), dtype)
            device.submit(combine, device.tensor(x), out[:, start::step], how, columns, blocks=4)
            expected[:, start::step][:, :columns] = fold(x.astype(int))[:, :columns]
            assert_close(out, expected, atol=0, rtol=0)


def test_no_atomic_update_is_lost_between_workers(group):
    dev = group[0]
    ones, out = dev.tensor(np.ones((1, 4, 67), np.float32)), dev.zeros((4, 67))
    dev.submit(combine, ones, out, "add", 67, blocks=5000)
    assert_close(out, 100_000, atol=0, rtol=0)
