"""`pl.buffer`, and the field reports about local memory."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import RingsideError

GRID = np.arange(8 * 24, dtype=np.float32).reshape(8, 24)


def test_a_write_changes_only_its_valid_region(run):
    @pl.kernel
    def patch(x: pl.In, out: pl.Out, rows: int, columns: int):
        buf = pl.buffer((8, 24), np.float32)
        buf[...] = -1
        buf[1:3, 8:11] = pl.load(x, shape=(2, 3)) * 2
        buf[4:8, :] = pl.load(x, shape=(4, 24), valid=(rows, columns)) + 1
        buf[0, 16:] = pl.load(x, shape=8, valid=2, pad=7)
        buf[3, 5] = buf[1, 9] + 100
        pl.store(out, buf)

    expected = np.full_like(GRID, -1)
    expected[1:3, 8:11] = GRID[:2, :3] * 2
    expected[4:7, :13] = GRID[:3, :13] + 1
    expected[0, 16:] = [0, 1, *[7] * 6]
    expected[3, 5] = 102
    np.testing.assert_array_equal(run(patch, GRID, np.zeros_like(GRID), 3, 13)[1], expected)


def test_augmented_assignment_writes_through_a_view(run):
    @pl.func
    def add_to(total, tile):
        total += tile

    @pl.kernel
    def accumulate(x: pl.In, out: pl.Out):
        buf = pl.buffer((8, 24), np.float32)
        buf[...] = 1
        top = buf[:4]
        for _ in range(3):
            top *= 2
            add_to(buf, pl.load(x, valid=(6, 24)))
        pl.store(out, buf)

    expected = np.ones_like(GRID)
    for _ in range(3):
        expected[:4] *= 2
        expected[:6] += GRID[:6]
    np.testing.assert_array_equal(run(accumulate, GRID, np.zeros_like(GRID))[1], expected)


@pytest.mark.parametrize(
    "same", ["pl.cast(buf, np.int32)", "buf ** 1", "+buf", "pl.extract(buf, (0, 0), (1, 8))"]
)
def test_a_result_that_equals_a_buffer_is_no_view_of_it(run, module_from, same):
    module = module_from(
        "@pl.kernel\ndef keep(out: pl.Out):\n buf = pl.buffer((1, 8), np.int32)\n buf[...] = 3\n"
        f" old = {same}\n buf[...] = 0\n pl.store(out, old)\n"
    )
    assert (run(module.keep, np.zeros((1, 8), np.int32))[0] == 3).all()


def test_views_of_two_buffers_are_not_joined_into_a_stale_copy(run):
    @pl.kernel
    def choose(out: pl.Out, first: bool):
        ping, pong = pl.buffer((1, 8), np.int32), pl.buffer((1, 8), np.int32)
        chosen = ping if first else pong
        ping[...] = 1
        pl.store(out, chosen)

    with pytest.raises(RingsideError, match=r"compile.*slots of one buffer"):
        run(choose, np.zeros((1, 8), np.int32), True)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("t = VIEW if first else buf + 1; buf[...] = 5", "`t` .* would miss"),
        ("t = VIEW if first else buf + 1; under[0, 1] = 5", "`t` .* would miss"),
        ("t = VIEW if first else buf + 1; t += 0", "`t` .* cannot change in place"),
        ("t = VIEW\n for i in range(1 - first): buf[...] = 5; t = t + 1", "`t` .* would miss"),
    ],
)
def test_a_view_joined_with_a_tile_is_refused_where_a_copy_would_differ(
    run, module_from, lines, problem
):
    source = (
        "@pl.kernel\ndef kernel(out: pl.Out, first: bool):\n"
        " buf, under = pl.buffer((1, 8), 'i', at=0), pl.buffer((2, 8), 'i', at=0)\n"
        f" buf[...] = 3\n {lines}\n pl.store(out, t)\n"
    )
    copying, viewing = (module_from(source.replace("VIEW", x)) for x in ("pl.copy(buf)", "buf"))
    assert (run(copying.kernel, np.zeros((1, 8), np.int32), True)[0] == 3).all()
    with pytest.raises(RingsideError, match=rf"compile.*{problem}.*pl\.copy"):
        run(viewing.kernel, np.zeros((1, 8), np.int32), True)


def test_an_index_is_a_view_across_branches_and_loops(run):
    @pl.kernel
    def views(out: pl.Out, first: bool):
        buf = pl.buffer((3, 1, 8), np.int32)
        chosen = buf[0] if first else buf[1]
        last = buf[0]
        buf[0] = 1
        for i in range(1, 3):
            buf[i] = last * 10
            last = buf[i]
        buf[2] += 5
        total = buf[0]
        for i in range(1, 3):
            total = total + buf[i]
        pl.store(out[0], chosen)
        pl.store(out[1], last)
        pl.store(out[2], total)

    for first, chosen in ((True, 1), (False, 10)):
        [out] = run(views, np.zeros((3, 8), np.int32), first)
        assert out[:, 0].tolist() == [chosen, 105, 116]


def test_a_tile_that_is_written_to_a_buffer_keeps_its_value(run):
    @pl.kernel
    def keep(x: pl.In, out: pl.Out):
        buf = pl.buffer(x.shape, x.dtype)
        tile = pl.load(x)
        buf[...] = tile
        buf[...] = buf + 1
        pl.store(out, tile * 1000 + buf)

    np.testing.assert_array_equal(run(keep, GRID, np.zeros_like(GRID))[1], GRID * 1001 + 1)


def test_overlapping_buffers_share_bytes_and_nothing_else_is_placed_there(run):
    @pl.kernel
    def overlap(x: pl.In, out: pl.Out, bits: pl.Out):
        floats = pl.buffer((8, 24), np.float32, at=64)
        words = pl.buffer((7, 24), np.uint32, at=64 + 96)
        other = pl.buffer((8, 24), np.float32)
        floats[...] = pl.load(x)
        other[...] = pl.load(x) + 1
        floats[1:] = floats[:7] + 0.5  # every source row is read before it is overwritten
        pl.store(out, pl.transpose(pl.transpose(other * 2)))
        pl.store(bits, words)

    _, out, bits = run(overlap, GRID, np.zeros_like(GRID), np.zeros((7, 24), np.uint32))
    np.testing.assert_array_equal(out, (GRID + 1) * 2)
    np.testing.assert_array_equal(bits.view(np.float32), GRID[:7] + 0.5)


def test_a_result_at_its_sources_address_is_right(run):
    @pl.kernel
    def remainder(out: pl.Out):
        a = pl.buffer((1, 64), np.float32, at=0)
        result = pl.buffer((1, 64), np.float32, at=0)
        a[...] = 7
        result[...] = a % pl.full((1, 64), 4, np.float32)
        pl.store(out, result)

    assert run(remainder, np.zeros(64, np.float32))[0].tolist() == [3] * 64


def test_a_copy_needs_an_aligned_address(run):
    @pl.kernel
    def fixed(x: pl.In, out: pl.Out, start: pl.Const):
        staging = pl.buffer(64, np.float32)
        staging[start : start + 8] = pl.load(x)
        pl.store(out, staging[start : start + 8])

    @pl.kernel
    def computed(x: pl.In, out: pl.Out, start: int):
        staging = pl.buffer(64, np.float32)
        staging[start : start + 8] = pl.load(x)
        pl.store(out, staging[start : start + 8])

    x = GRID[1, :8]
    for kernel, kind in ((fixed, "compile"), (computed, "out-of-bounds")):
        np.testing.assert_array_equal(run(kernel, x, np.zeros_like(x), 8)[1], x)
        with pytest.raises(RingsideError, match="byte 4 of a row of the buffer `staging`") as error:
            run(kernel, x, np.zeros_like(x), 1)
        assert error.value.kind == kind


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("pl.buffer(8, np.float32, at=4)", "compile", "byte 4 of UB"),
        ("pl.buffer(8, np.float32, at=-32)", "compile", "byte -32 of UB"),
        ("pl.buffer(8, np.float32, at=n)", "compile", "known at compile time"),
        ("pl.buffer(16, np.float32, at=248 * 1024 - 32)", "ub-overflow", "ends at 0x3e000"),
        ("pl.buffer((0, 8), np.float32)", "compile", "positive extents"),
        ("pl.buffer((999, 8, 8), np.float32)", "ub-overflow", "999 slots of 256 bytes"),
        ("pl.buffer(8, np.float32, memory='L1')", "compile", "`memory` must be"),
        ("buf[n] = 0", "out-of-bounds", "`buf` has 2 slots on this axis, and no slot 2"),
        ("buf[0, n + 1 : n + 3] = 0", "out-of-bounds", "rows 3:5 are outside"),
        ("buf[0, 0, 8] = 0", "out-of-bounds", "columns 8:9 are outside"),
        ("buf[:] = 0", "compile", "pick one slot"),
        ("buf[0, ::2] = 0", "compile", "no step"),
        ("buf[0] = pl.full((4, 8), 0, np.int32)", "compile", "one type and shape"),
        ("pl.full((4, 8), 0, np.int32)[0, 0] = 1", "compile", "cannot be changed in place"),
    ],
)
def test_misuse_is_named(run, module_from, line, kind, message):
    source = f"""
    @pl.kernel
    def kernel(n: int):
        buf = pl.buffer((2, 4, 8), np.float32)
        {line}
    """
    with pytest.raises(RingsideError, match=message) as error:
        run(module_from(source).kernel, 2)
    assert error.value.kind == kind
    assert line in str(error.value)


def test_the_reserved_top_of_ub_is_not_usable(a2a3):
    @pl.kernel
    def add(x: pl.In, out: pl.Out):
        first, second = pl.load(x[0]), pl.load(x[1])
        pl.store(out, first + second)

    def submit(kib):
        columns = int(kib * 1024) // 8
        out = a2a3.empty(columns)
        a2a3.submit(add, a2a3.tensor(np.ones((2, columns), np.float32)), out)
        return out.numpy()

    assert (submit(183.3) == 2).all()
    with pytest.raises(RingsideError, match="a2a3 has 184 KiB") as error:
        submit(188.8)
    assert error.value.kind == "ub-overflow"
    assert str(error.value).count("1x24166 float32, takes 96,672 bytes") == 2


def test_double_buffering_that_overflows_is_told_a_size_that_fits(device):
    @pl.kernel
    def blocks(out: pl.Out, slots: pl.Const, size: pl.Const):
        block = pl.buffer((slots, 1, size), np.int32)
        block[-1] = 5
        out[0] = block[-1, 0, size - 1]

    out = device.empty(1, np.int32)
    device.submit(blocks, out, 1, 48_000)
    with pytest.raises(RingsideError, match=r"`block`.* takes 2 slots of 187.5 KiB") as error:
        device.submit(blocks, out, 2, 48_000)
    assert "would fit as 1x31744" in str(error.value)
    device.submit(blocks, out, 2, 31_744)
    assert out.item() == 5


@pytest.mark.parametrize("valid", [(64, 256), (64, 250)])
def test_padding_in_place_at_the_very_end_of_ub(a2a3, valid):
    @pl.kernel
    def pad(x: pl.In, out: pl.Out, valid: pl.Const):
        last = pl.buffer((64, 256), np.float32, at=(184 - 64) * 1024)
        last[...] = pl.load(x, valid=valid)
        last[...] = pl.fill_pad(pl.with_valid(last, valid), "min")
        pl.store(out, last)

    x = np.random.default_rng(0).random((64, 256), np.float32)
    out = a2a3.empty(x.shape)
    a2a3.submit(pad, a2a3.tensor(x), out, valid)
    x[:, valid[1] :] = -np.inf
    np.testing.assert_array_equal(out.numpy(), x)
