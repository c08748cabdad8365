# ruff: noqa: SIM113  (kernels have no `enumerate`)
import math

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError


def fails(kind, pattern):
    return pytest.raises(RingsideError, match=rf"(?s)^\[{kind}.*{pattern}")


@pl.simt
def positions(out: pl.Out):
    b, t = pl.block_idx, pl.thread_idx
    block = (b.z * pl.grid_dim.y + b.y) * pl.grid_dim.x + b.x
    thread = (t.z * pl.block_dim.y + t.y) * pl.block_dim.x + t.x
    row, column = out[block, thread], 0
    for value in (b.z, b.y, b.x, t.z, t.y, t.x, pl.lane_id, pl.grid_dim.z, pl.block_dim.z):
        row[column] = value
        column += 1


@pytest.mark.parametrize(
    ("blocks", "threads"), [((2, 3, 4), (5, 3, 7)), (3, 1), ([2, 2], np.int32(2048)), (1, (7, 9))]
)
def test_every_thread_of_a_grid_knows_its_place(run, blocks, threads):
    grid, block = ((*np.atleast_1d(x), 1, 1)[2::-1] for x in (blocks, threads))
    places = np.array(list(np.ndindex(*grid, *block))).reshape(math.prod(grid), -1, 6)
    out = np.full((*places.shape[:2], 9), -1, np.int32)
    [out] = run(positions, out, blocks=blocks, threads=threads)
    np.testing.assert_array_equal(out[..., :6], places)
    assert (out[..., 6] == np.arange(math.prod(block)) % 32).all()
    assert (out[..., 7:] == (grid[0], block[0])).all()


@pytest.mark.parametrize(
    "launch",
    [
        {},
        {"threads": 0},
        {"threads": 2049},
        {"threads": (64, 33)},
        {"threads": (-1, -1)},
        {"threads": (1, 1, 1, 1)},
        {"threads": ()},
        {"threads": True},
        {"threads": 1.0},
        {"threads": 1 << 70},
        {"threads": 1, "blocks": (256, 256)},
        {"threads": 1, "blocks": (2, 0)},
    ],
)
def test_a_bad_grid_is_refused_before_running(device, launch):
    out = device.zeros((1, 1, 9), np.int32)
    device.submit(positions, out, threads=1)  # so that the native path sees the bad one too
    with fails("invalid-args", "(threads|blocks)"):
        device.submit(positions, out, **launch)
    device.wait()


@pl.simt
def copy(x: pl.In, out: pl.Out, shift: int):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i < len(out):
        out[i] = x[i + shift]


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.uint64])
@pytest.mark.parametrize("step", [1, 3])
def test_threads_reach_exactly_their_elements(device, dtype, step):
    x = (np.arange(600) % 7).astype(dtype)
    out, expected = device.zeros(600, dtype), np.zeros(600, dtype)
    device.submit(copy, device.tensor(x)[::step], out[5::step][:150], 2, blocks=2, threads=96)
    expected[5::step][:150] = x[::step][2:152]
    np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.parametrize(("shift", "thread", "index"), [(1, 63, 64), (-1, 0, -1)])
def test_an_index_out_of_bounds_names_its_thread(run, shift, thread, index):
    with fails("out-of-bounds", rf"in thread {thread}, `x\[{index}\]`"):
        run(copy, np.zeros(64, "f"), np.zeros(64, "f"), shift, threads=64)


@pytest.mark.parametrize("written", [64, 70])
def test_only_what_threads_stored_counts_as_written(device, written):
    middle, out = device.empty(128), device.empty(128)
    device.submit(copy, device.zeros(128), middle[:written], 0, threads=128)
    device.submit(copy, middle, out[:written], 0, threads=128)
    assert not out[:written].numpy().any()
    device.submit(copy, middle, out, 0, threads=128)
    with fails("uninitialized", rf"in thread {written}, it reads `x\[{written}\]`"):
        device.wait()


@pl.simt
def reverse(x: pl.InOut, arriving: int, returning: int):
    staged, t = pl.shared_array(200, np.int32), pl.thread_idx.x
    if t >= returning:
        return
    staged[t] = x[pl.block_idx.x, t]
    if t < arriving:
        pl.syncthreads()
    else:
        pl.syncthreads()
    x[pl.block_idx.x, t] = staged[199 - t]


def test_a_barrier_orders_a_blocks_warps(run):
    x = np.arange(1000, dtype=np.int32).reshape(5, 200)
    np.testing.assert_array_equal(run(reverse, x, 200, 200, blocks=5, threads=200)[0], x[:, ::-1])


@pytest.mark.parametrize(("arriving", "returning"), [(64, 200), (70, 200), (200, 64), (200, 199)])
def test_a_barrier_that_some_threads_miss_is_divergence(run, arriving, returning):
    with fails("barrier-divergence", f"thread {min(arriving, returning)} has returned or gone"):
        run(reverse, np.zeros((1, 200), np.int32), arriving, returning, threads=200)


def test_sync_all_orders_the_whole_grid(run):
    @pl.simt
    def rotate(x: pl.InOut):
        value = x[(pl.block_idx.x + 1) % pl.grid_dim.x, 99 - pl.thread_idx.x]
        pl.sync_all()
        x[pl.block_idx.x, pl.thread_idx.x] = value

    x = np.arange(600).reshape(6, 100)
    np.testing.assert_array_equal(
        run(rotate, x, blocks=6, threads=100)[0], np.roll(x, -1, 0)[:, ::-1]
    )


def test_a_warp_may_spin_until_a_later_one_sets_a_flag(run):
    @pl.simt
    def handshake(out: pl.Out):
        box, t = pl.shared_array(2, np.int32), pl.thread_idx.x
        if t == 0:
            box[0] = 0
        pl.syncthreads()
        if t == 0:
            while pl.atomic_add(box, 0, 0) == 0:
                pass
            pl.threadfence_block()
            out[0] = box[1]
        if t == 64:
            box[1] = 42
            pl.threadfence()
            pl.atomic_exch(box, 0, 1)

    assert run(handshake, np.zeros(1, np.int32), threads=96)[0] == 42


def test_lanes_that_wait_for_each_other_are_told_why_they_hang():
    @pl.simt
    def take_lock(lock: pl.InOut):
        while pl.atomic_cas(lock, 0, 0, 1) != 0:
            pass
        pl.atomic_exch(lock, 0, 0)

    with Device(task_timeout=0.1) as dev:
        dev.submit(take_lock, dev.zeros(1, np.int32), threads=1)
        dev.wait()
        dev.submit(take_lock, dev.zeros(1, np.int32), threads=2)
        with fails("timeout", "Lanes of one warp must not wait"):
            dev.wait()


@pl.func
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.mark.parametrize("by_recursion", [False, True])
def test_endless_threads_time_out(by_recursion):
    @pl.simt
    def endless(out: pl.Out):
        while not by_recursion and pl.thread_idx.x == 40:
            pass
        out[0] = fibonacci(60 if by_recursion else 1)

    with Device(task_timeout=0.1, simt_divergence_stack_size=4096) as dev:
        dev.submit(endless, dev.zeros(1), threads=64)
        with fails("timeout", "endless"):
            dev.wait()


ATOMICS = {
    "add": lambda old, x: old + x,
    "sub": lambda old, x: old - x,
    "max": max,
    "min": min,
    "exch": lambda old, x: x,
    "and": lambda old, x: old & x,
    "or": lambda old, x: old | x,
    "xor": lambda old, x: old ^ x,
    "inc": lambda old, x: 0 if old >= x else old + 1,
    "dec": lambda old, x: x if old == 0 or old > x else old - 1,
    "cas": lambda old, x: x + 1 if old == x else old,
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.int64 if name in "add sub" else np.uint32) for name in ATOMICS]
    + [("add", np.float16), ("min", np.float32), ("cas", np.float32)],
)
def test_an_atomic_returns_the_old_value_in_gm_and_in_ub(run, name, dtype):
    atomic = getattr(pl, f"atomic_{name}")

    @pl.simt
    def update(x: pl.In, cell: pl.InOut, olds: pl.Out):
        t, shared = pl.thread_idx.x, pl.shared_array(1, cell.dtype)
        if t == 0:
            shared[0] = 3
        pl.syncthreads()
        operands = (x[t], x[t] + 1) if name == "cas" else (x[t],)
        olds[0, t], olds[1, t] = atomic(cell, (0, 0), *operands), atomic(shared, 0, *operands)

    x, expected = np.random.default_rng(0).integers(0, 8, 50), [3]
    for value in x:
        expected.append(ATOMICS[name](expected[-1], value))
    arrays = x.astype(dtype), np.full((1, 1), 3, dtype), np.zeros((2, 50), dtype)
    _, cell, olds = run(update, *arrays, threads=50)
    assert cell == expected[-1]
    assert olds.tolist() == [expected[:-1]] * 2


def test_atomics_are_atomic_across_workers():
    @pl.simt
    def count(integers: pl.InOut, floats: pl.InOut):
        pl.atomic_add(integers, 0, 1)
        pl.atomic_inc(integers, 1, 1 << 30)
        pl.atomic_add(floats, 0, 1.0)

    with Device(workers=2) as dev:
        integers, floats = dev.zeros(2, np.uint32), dev.zeros(1)
        dev.submit(count, integers, floats, blocks=2000, threads=250)
        assert [*integers.numpy(), *floats.numpy()] == [500_000] * 3


def test_maths_functions_match_pythons(run):
    functions = (math.sin, math.acos, math.tanh, math.erf, math.exp, math.log1p, math.fabs)
    functions += (math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite)

    @pl.simt
    def apply(x: pl.In, out: pl.Out):
        t, row = pl.thread_idx.x, 0
        for function in functions:
            out[row, t] = function(x[t])
            row += 1
        out[row, t] = math.atan2(x[t], 2) + math.sqrt(t) + math.cos(x[0])

    x = np.linspace(-0.9, 0.9, 40, dtype=np.float32)
    _, out = run(apply, x, np.zeros((len(functions) + 1, 40), "f"), threads=40)
    expected = [[function(value) for value in x.tolist()] for function in functions]
    expected.append(np.arctan2(x, 2) + np.sqrt(np.arange(40)) + np.cos(x[0]))
    np.testing.assert_allclose(out, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_division_is_pythons_for_small_and_large_integers(run, dtype):
    @pl.simt
    def divide(x: pl.In, y: pl.In, out: pl.Out):
        t = pl.thread_idx.x
        out[0, t], out[1, t], out[2, t], out[3, t] = *divmod(x[t], y[t]), *divmod(x[t], 8)

    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, y = rng.integers(limits.min, limits.max, (2, 96), dtype)
    x[:32], y[:64] = x[:32] % 1000, y[:64] % 9 + 1
    *_, out = run(divide, x, y, np.zeros((4, 96), dtype), threads=96)
    np.testing.assert_array_equal(out, [*divmod(x, y), *divmod(x, 8)])
    y[70] = 0
    with fails("divide-by-zero", "in thread 70"):
        run(divide, x, y, out, threads=96)


def test_a_failed_assert_shows_its_threads_values(run):
    @pl.simt
    def bounded(limit: int):
        twice = 2 * pl.thread_idx.x
        assert twice < limit, f"{twice} is {{too}} large"

    run(bounded, 128, threads=64)
    with fails("assert", r"in thread 50, .*twice = 100.*100 is \{too\} large"):
        run(bounded, 100, threads=64)


@pytest.mark.parametrize(
    ("decorator", "line", "kind", "message"),
    [
        ("simt", "pl.load(x[:8])", "compile", "TLOAD is for tile kernels"),
        ("simt", "pl.pipe_barrier(pl.Pipe.ALL)", "compile", "threads with `pl.syncthreads"),
        ("simt", "np.sqrt(x[0])", "compile", "at compile time.*`pl.sqrt`"),
        ("simt", "x[0] = 1", "direction", "declared `pl.In`"),
        ("simt", "pl.atomic_add(x, 0, 1)", "direction", "reads and writes"),
        ("simt", "pl.atomic_or(x, 0, 1)", "compile", "does not take float32"),
        ("simt", "pl.atomic_add(pl.local_array(1, 'f'), 0, 1)", "compile", "not on a local"),
        ("simt", "pl.local_array(pl.thread_idx.x, 'f')", "compile", "at compile time"),
        ("simt", "pl.shared_array((0, 2), 'f')", "compile", "cannot have the shape"),
        ("simt", "big = pl.shared_array(216 * 256 + 1, 'f')", "ub-overflow", "216 KiB.*`big`"),
        ("simt", "a = pl.shared_array(4, 'f'); a[4] = 0", "out-of-bounds", r"`a\[4\]`"),
        ("simt", "a = pl.local_array(4, 'f'); a[pl.lane_id] = 0", "out-of-bounds", "thread 4"),
        ("kernel", "pl.syncthreads()", "compile", "needs a kernel that is marked"),
        ("kernel", "x[pl.thread_idx.x]", "compile", "needs a kernel that is marked"),
        ("kernel", "x[pl.lane_id]", "compile", "needs a kernel that is marked"),
    ],
)
def test_mistakes_are_named(run, module_from, decorator, line, kind, message):
    module = module_from(f"@pl.{decorator}\ndef mistaken(x: pl.In):\n    {line}\n")
    with fails(kind, rf"{message}.*\.py:5"):
        run(module.mistaken, np.zeros(8, "f"), threads=8 if decorator == "simt" else None)


def test_shared_arrays_may_take_the_whole_budget(run):
    @pl.simt
    def fill(out: pl.Out):
        whole = pl.shared_array((216, 256), np.int32)
        whole[-1, -1] = 7
        out[0] = whole[215][255]

    assert run(fill, np.zeros(1, np.int32), threads=1)[0] == 7


def test_a2a3_has_no_simt():
    with Device("a2a3") as dev, fails("compile", "no SIMT unit"):
        dev.submit(copy, dev.zeros(1), dev.zeros(1), 0, threads=1)


def test_a_replay_keeps_the_launchs_shape(device):
    x, out = device.tensor(np.arange(70, dtype="f")), device.zeros(70)
    with device.record() as graph:
        device.submit(copy, x, out, 0, blocks=2, threads=35)
    graph.replay()
    np.testing.assert_array_equal(out.numpy(), np.arange(70))
