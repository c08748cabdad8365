import ml_dtypes
import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError
from tests.runtime.kernels import raises


@pl.kernel
def gather(table: pl.In, index: pl.In, out: pl.Out, mode: pl.Const, oob: pl.Const):
    pl.store(out, pl.gather(table, pl.load(index), mode, oob))


@pl.kernel
def scatter(
    table: pl.InOut, x: pl.In, index: pl.In, mode: pl.Const, oob: pl.Const, atomic: pl.Const = None
):
    pl.scatter(table, pl.load(x), pl.load(index), mode, oob, atomic)


def slots(index, capacity, oob):
    unsigned = index.astype(np.uint32).astype(np.int64)
    return {"clamp": np.minimum(unsigned, capacity - 1), "wrap": unsigned % capacity}.get(
        oob, unsigned
    )


def case(mode, oob, dtype=np.float32):
    """A table, indices that collide, the data's shape, and a view with a row for each slot."""
    rng = np.random.default_rng(1)
    table = rng.integers(0, 9, (7, 5) if mode == "row" else (3, 4, 5)).astype(dtype)
    capacity = 7 if mode == "row" else 60
    low, high = (0, capacity) if oob == "error" else (-2, 2 * capacity)
    index = rng.integers(low, high, (1, 20) if mode == "row" else (9, 11)).astype(np.int32)
    return table, index, (20, 5) if mode == "row" else index.shape, table.reshape(capacity, -1)


@pytest.mark.parametrize("oob", ["error", "clamp", "wrap", "zero"])
@pytest.mark.parametrize("mode", ["row", "elem"])
def test_gather_follows_its_policy(run, mode, oob):
    table, index, shape, flat = case(mode, oob)
    padded = np.vstack([flat, np.zeros_like(flat[:1])])
    expected = padded[np.minimum(slots(index, len(flat), oob), len(flat))].reshape(shape)
    *_, out = run(gather, table, index, np.ones(shape, np.float32), mode, oob)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("oob", "atomic", "dtype"),
    [
        ("error", None, np.int8),
        ("clamp", None, np.float32),
        ("wrap", "add", np.float16),
        ("skip", "add", ml_dtypes.bfloat16),
        ("skip", "max", np.uint32),
        ("clamp", "min", np.float32),
    ],
)
@pytest.mark.parametrize("mode", ["row", "elem"])
def test_scatter_keeps_the_last_or_combines_all(run, mode, oob, atomic, dtype):
    table, index, shape, flat = case(mode, oob, dtype)
    x = np.random.default_rng(2).integers(0, 9, shape).astype(dtype)
    combine = {None: lambda _, new: new, "add": np.add, "max": np.maximum, "min": np.minimum}
    expected = flat.copy()
    for slot, new in zip(slots(index, len(flat), oob).flat, x.reshape(index.size, -1), strict=True):
        if slot < len(flat):
            expected[slot] = combine[atomic](expected[slot], new)
    out, *_ = run(scatter, table, x, index, mode, oob, atomic)
    np.testing.assert_array_equal(out.reshape(flat.shape), expected)


def test_rows_are_the_default_and_a_column_can_name_them(run):
    @pl.kernel
    def rows(table: pl.In, index: pl.In, out: pl.Out):
        pl.store(out, pl.gather(table[1:].T, pl.load(index)))

    table = np.arange(32, dtype=np.float32).reshape(4, 8)
    *_, out = run(rows, table, np.uint32([[2], [7]]), np.zeros((2, 3), np.float32))
    np.testing.assert_array_equal(out, table[1:].T[[2, 7]])


def test_atomic_scatters_of_many_blocks_all_count(run):
    index = np.arange(256, dtype=np.int32).reshape(8, 32) % 4
    ones = np.ones((8, 32), np.int32)
    out, *_ = run(scatter, np.zeros(4, np.int32), ones, index, "elem", "error", "add", blocks=2000)
    assert list(out) == [2000 * 64] * 4


def test_an_index_out_of_range_is_named(run):
    with pytest.raises(RingsideError, match=r"index -1, for row 1 .* has 4 rows") as caught:
        run(scatter, *np.zeros((2, 4, 8), np.float32), np.int32([0, -1, 9, 1]), "row", "error")
    assert caught.value.kind == "out-of-bounds"


def test_a_table_that_overhangs_its_tensor_is_refused(run):
    @pl.kernel
    def from_rows(table: pl.In, index: pl.In, out: pl.Out, stop: int):
        pl.store(out, pl.gather(table[1:stop], pl.load(index), oob="clamp"))

    arrays = np.ones((4, 8), np.float32), np.int32([9]), np.zeros((1, 8), np.float32)
    assert run(from_rows, *arrays, 4)[2].all()
    with pytest.raises(RingsideError, match="1:5 on axis 0"):
        run(from_rows, *arrays, 5)


def test_a_table_may_be_the_empty_end_of_a_tensor(run):
    @pl.kernel
    def from_tail(table: pl.In, out: pl.Out, start: int):
        pl.store(out, pl.gather(table[start:], pl.arange(4), "elem", "zero"))

    table, out = np.float32([1, 2, 3]), np.ones(4, np.float32)
    assert run(from_tail, table, out, 2)[1].tolist() == [3, 0, 0, 0]
    assert run(from_tail, table, out, 3)[1].tolist() == [0, 0, 0, 0]
    with pytest.raises(RingsideError, match="out-of-bounds"):
        run(from_tail, table, out, 4)


def test_only_scattered_rows_count_as_written(device):
    table, out = device.empty((4, 8)), device.empty((1, 8))
    ones, two, three = (device.tensor(x) for x in (np.ones((1, 8), "f"), *np.int32([[2], [3]])))
    device.submit(scatter, table, ones, two, "row", "error")
    device.submit(gather, table, two, out, "row", "error")
    assert out.numpy().all()
    device.submit(gather, table, three, out, "row", "error")
    with pytest.raises(RingsideError, match=r"uninitialized.*table\[3, 0\]"):
        device.wait()


@pytest.mark.parametrize(
    ("width", "index", "atomic", "message"),
    [
        (4, np.int32([0, 1]), None, "must be equal"),
        (8, np.int32([0]), None, "names only 1"),
        (8, np.int64([0, 1]), None, "int32 or uint32"),
        (8, np.int32([[0, 1], [2, 3]]), None, "one row or one column"),
        (8, np.int32([0, 1]), "max", 'no scatter with atomic="max" for float16'),
    ],
)
def test_what_the_chip_cannot_scatter_is_refused(run, width, index, atomic, message):
    table, x = np.zeros((4, 8), np.float16), np.zeros((2, width), np.float16)
    with pytest.raises(RingsideError, match=message):
        run(scatter, table, x, index, "row", "error", atomic)


def test_a2a3_scatters_without_simt_and_only_adds():
    with Device("a2a3", faults={"skip_simt_context": True}) as dev:
        table = dev.zeros(4, np.int16)
        args = table, dev.tensor(np.int16([5, 6])), dev.tensor(np.int32([3, 3])), "elem", "error"
        dev.submit(scatter, *args, "add")
        assert list(table.numpy()) == [0, 0, 0, 11]
        with pytest.raises(RingsideError, match="a2a3 has no scatter"):
            dev.submit(scatter, *args, "max")


@pl.kernel
def scatter_alike(values: pl.In, index: pl.In, table: pl.Out, mode: pl.Const):
    pl.scatter(table, pl.load(values[pl.block_idx.x]), pl.load(index), mode=mode, oob="wrap")


@pytest.mark.parametrize("mode", ["row", "elem"])
def test_only_the_source_that_stays_can_race(run, mode):
    shape = (64, 8) if mode == "row" else (1, 64)
    values = np.tile(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), (3, 1, 1))
    index, table = (
        np.random.default_rng(0).integers(0, 99, 64, np.int32),
        np.zeros((4, 8), np.int32),
    )
    index[0] = index[63]
    values[1, 0, 0] = -1  # which the last replaces
    run(scatter_alike, values, index, table, mode, blocks=3)
    values[1, -1, -1] = -1
    with raises("data-race", "writes -1"):
        run(scatter_alike, values, index, table, mode, blocks=3)
