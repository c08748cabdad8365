"""Loads, stores, views and their checks."""

import ml_dtypes
import numpy as np
import pytest

from aicore_sim import lang as pl
from runtime.errors import RingsideError

GRID = np.arange(20 * 24, dtype=np.float32).reshape(20, 24)


@pl.kernel
def copy(x: pl.In, out: pl.Out):
    pl.store(out, pl.load(x))


@pl.kernel
def double(x: pl.In, out: pl.Out):
    pl.store(out, pl.load(x) * 2)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize(("kernel", "factor"), [(copy, 1), (double, 2)])
@pytest.mark.parametrize("side", [32, 7])
def test_any_strides_and_overlaps(device, kernel, factor, dtype, side):
    views = [
        lambda t: t[:side, :side],
        lambda t: t[1 : side + 1, 3 : side + 3],
        lambda t: t[:side, :side].T,
        lambda t: t[: 2 * side : 2, 1 : 2 * side : 2],
    ]
    for source in views:
        for target in views:
            expected = np.random.default_rng(0).integers(0, 50, (64, 64)).astype(dtype)
            tensor = device.tensor(expected)
            device.submit(kernel, source(tensor), target(tensor))
            target(expected)[...] = source(expected) * factor
            np.testing.assert_array_equal(tensor.numpy(), expected)


def test_ragged_tiles_and_padding(run):
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out, padded: pl.Out):
        for row in range(0, x.shape[0], 8):
            rows = min(8, x.shape[0] - row)
            pl.store(out[row : row + 8], pl.load(x[row : row + 8], valid=(rows, 24)) + 1)
        pl.store(padded, pl.load(x, at=(18, 21), shape=(4, 5), valid=(2, 3), pad=-1))

    _, out, padded = run(kernel, GRID, np.zeros_like(GRID), np.zeros((4, 5), np.float32))
    np.testing.assert_array_equal(out, GRID + 1)
    np.testing.assert_array_equal(padded, np.pad(GRID[18:, 21:], 2, constant_values=-1)[2:6, 2:7])


@pytest.mark.parametrize(
    "index",
    ["[i * 4 : (i + 1) * 4]", "[-3:, 1::5]", "[i]", "[i : i + 9 : 2, 4:][1:3, ::3]", ".T[2:5]"],
)
@pytest.mark.parametrize("form", ["pl.load(x{})", "pl.load(x){}"])
def test_tensors_and_tiles_index_as_numpy_does(run, module_from, form, index):
    source = "@pl.kernel\ndef kernel(x: pl.In, out: pl.Out, i: int):\n    pl.store(out, {})"
    expected = eval(f"x{index}", {"x": GRID, "i": 2})
    kernel = module_from(source.format(form.format(index))).kernel
    np.testing.assert_array_equal(run(kernel, GRID, np.zeros_like(expected), 2)[1], expected)


def test_five_dimensions_and_empty_tensors(run):
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out, i: int):
        pl.store(out, pl.load(x, at=(1, i, 0, 1, 0), shape=(2, 4)) + pl.load(x[i, :, 1, ..., 0, :]))

    x = np.arange(96, dtype=np.int32).reshape(2, 2, 2, 3, 4)
    _, out = run(kernel, x, np.zeros((2, 4), np.int32), 1)
    np.testing.assert_array_equal(out, x[1, 1, 0, 1:] + x[1, :, 1, 0])
    assert run(double, GRID[:0], GRID[:0])[1].shape == (0, 24)


@pytest.mark.parametrize(
    ("statement", "good", "bad", "message"),
    [
        ("x[i, 0] = 1", 19, [20, -1, 2**61, -(2**63)], r"`x\[{i}, 0\]` is outside `x`.*\(20, 24\)"),
        ("x[0, 0] = x[2:6][i, 0]", 3, [4, -1], "outside a view of `x` that has 4"),
        ("pl.load(x, at=(i, 0), shape=(4, 8))", 16, [17, -1, 2**63 - 1], r"4x8 tile at `x\[{i}, 0"),
        ("pl.store(x[:, i:], pl.full((2, 8), 0, x.dtype))", 16, [17, 25, -1], "`x`"),
        ("pl.load(x[i : i + 4 : 2])", 17, [18, -2, 2**63 - 2], "`x`"),
        ("pl.load(x[:4], valid=(i, 24))", 4, [5, -1], r"`valid` is \({i}, 24\)"),
        ("pl.store(x[3], pl.load(x[:1], valid=i), at=1)", 23, [24], "1x24 tile"),
        ("x[0, 0] = pl.load(x, valid=(3, 3))[i, 0]", 2, [20, -1], "valid region"),
        ("pl.load(x)[i : i + 4]", 16, [17, -1], "outside the tile"),
        ("x[0, 0] = np.int8(x[0, 0]) + i", 127, [128], "128 does not fit int8"),
    ],
)
def test_bounds(run, module_from, statement, good, bad, message):
    kernel = module_from(f"@pl.kernel\ndef kernel(x: pl.InOut, i: int):\n    {statement}").kernel
    run(kernel, GRID, good)
    for i in bad:
        with pytest.raises(RingsideError, match=message.format(i=i)) as caught:
            run(kernel, GRID, i)
        assert caught.value.kind == "out-of-bounds"
        assert statement in str(caught.value)


@pytest.mark.parametrize(
    ("read", "element"),
    [("x[2, 5]", "2, 5"), ("pl.load(x)[0, 0]", "2, 5"), ("pl.load(x.T[1::2])[0, 0]", "2, 5")],
)
@pytest.mark.parametrize("skipped", [-1, 2 * 40 + 5])
def test_reading_what_nothing_wrote(device, module_from, read, element, skipped):
    kernel = module_from(f"""
        @pl.kernel
        def kernel(x: pl.InOut, out: pl.Out, skipped: int):
            pl.store(x[:2], pl.full((2, 40), 7, x.dtype))
            pl.store(x[3:].T, pl.full((40, 2), 7, x.dtype))
            for i in range(80, 120):
                if i != skipped:
                    x[i // 40, i % 40] = 7
            out[0] = {read}
    """).kernel
    out = device.zeros(1, np.int16)
    device.submit(kernel, device.empty((6, 41), np.int16)[1:, 1:], out, skipped)
    if skipped < 0:
        assert out.numpy().tolist() == [7]
        return
    with pytest.raises(RingsideError, match=rf"`x\[{element}\]`") as caught:
        device.wait()
    assert caught.value.kind == "uninitialized"


def test_scalars_and_tiles_agree_through_aliased_arguments(device):
    @pl.kernel
    def kernel(by_scalar: pl.InOut, by_tile: pl.InOut):
        by_scalar[0] = by_scalar[1] + 5
        pl.store(by_tile, pl.load(by_tile) * 2)
        by_scalar[2] = by_scalar[0] + by_scalar[1]

    x = device.tensor(np.ones(8, np.int32))
    device.submit(kernel, x, x)
    assert x.numpy().tolist() == [12, 2, 14, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.float32, ml_dtypes.bfloat16])
def test_atomic_stores(run, dtype):
    @pl.kernel
    def kernel(x: pl.InOut):
        tile = pl.full((1, 9), pl.block_idx.x + 1, x.dtype)
        pl.store(x[0], tile, atomic="add")
        pl.store(x[1], tile, atomic="max")
        pl.store(x[2], tile, atomic="min")

    [x] = run(kernel, np.full((3, 9), 4, dtype), blocks=12)
    np.testing.assert_array_equal(x.astype(int), np.repeat([[82], [12], [1]], 9, axis=1))


def test_atomic_adds_from_many_blocks_lose_nothing(run):
    @pl.kernel
    def kernel(x: pl.InOut):
        for _ in range(2000):
            pl.store(x, pl.full(16, 1, x.dtype), atomic="add")

    assert run(kernel, np.zeros(16, np.float32), blocks=72)[0].tolist() == [144_000] * 16


def test_blocks_see_each_others_scalar_stores_after_sync_all(run):
    @pl.kernel
    def kernel(x: pl.InOut):
        me = pl.block_idx.x
        neighbour = (me + 1) % pl.grid_dim.x
        before = x[neighbour, 0]
        pl.sync_all()
        x[me, 0] = me + 10
        pl.sync_all()
        x[me, 1] = x[neighbour, 0] - before

    [x] = run(kernel, np.ones((6, 16), np.int32), blocks=6)
    assert x[:, 1].tolist() == [10, 11, 12, 13, 14, 9]


def test_joined_loops_give_each_steps_own_result(run, module_from):
    """Random chains, in which a result often takes the bytes of an earlier step's operand."""
    rng = np.random.default_rng(0)
    steps = {
        "{} + {}": "{} + {}",
        "{} * 3 - {}": "{} * 3 - {}",
        "pl.select({0} < {1}, {1}, -{0})": "np.where({0} < {1}, {1}, -{0})",
        "{} - pl.row_max({})": "{} - {}.max(1, keepdims=True)",
        "pl.cast(pl.cast({}, 'i1', None, False), 'i') ^ {}": "{}.astype('i1').astype('i') ^ {}",
        "{} * pl.load(x[2]) + {}.T": "{} * x[2] + {}.T",
    }
    x = rng.integers(-99, 99, (3, 24, 24), np.int32)
    for _ in range(6):
        lines, names = ["a, b, c = pl.load(x[0]), pl.load(x[1]), pl.load(x[2])"], {"np": np, "x": x}
        names.update(zip("abc", x, strict=True))
        for ours in rng.choice(list(steps), 14):
            target, *operands = rng.choice(list("abc"), 3)
            lines.append(f"{target} = {ours.format(*operands)}")
            names[target] = eval(steps[ours].format(*operands), names)
        body = "; ".join([*lines, "pl.store(x[0], a + b + c)"])
        kernel = module_from(f"@pl.kernel\ndef kernel(x: pl.InOut):\n {body}").kernel
        np.testing.assert_array_equal(run(kernel, x)[0][0], eval("a + b + c", names))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_any_view_is_copied_marked_and_checked_exactly(device, dtype):
    @pl.kernel
    def copy(x: pl.In, out: pl.Out):
        pl.store(out, pl.load(x, shape=(40, 40), valid=x.shape))

    rng = np.random.default_rng(0)
    numbers = rng.integers(1, 100, (40, 40), dtype)
    given = device.tensor(numbers)

    def any_view():
        low, step = rng.integers(0, 12, 2), rng.choice([1, 1, 1, 2, 3], 2)
        key = tuple(map(slice, low * rng.integers(2), low + rng.choice([1, 9, 17, 40], 2), step))
        return (lambda x: x[key].T) if rng.random() < 0.3 else (lambda x: x[key])

    for _ in range(60):
        tensor, known = device.empty(numbers.shape, dtype), np.zeros_like(numbers)
        for view in (any_view() for _ in range(5)):
            device.submit(copy, view(given), view(tensor))
            view(known)[...] = view(numbers)
        view = any_view()
        out = device.empty(view(known).shape, dtype)
        device.submit(copy, view(tensor), out)
        if view(known).all():
            np.testing.assert_array_equal(out.numpy(), view(known))
        else:
            row, column = np.argwhere(view(known) == 0)[0]
            with pytest.raises(RingsideError, match=rf"uninitialized.*`x\[{row}, {column}\]`"):
                device.wait()
