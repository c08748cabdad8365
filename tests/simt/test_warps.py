# ruff: noqa: SIM113  (kernels have no `enumerate`)
import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.lang import lane_id
from orchestrator import RingsideError

THREADS = 150  # so that the last warp is partial


def launch(chip, kernel, x, rows, dtype, *scalars):
    out = chip.zeros((rows, len(x)), dtype)
    chip.submit(kernel, chip.tensor(x), out, *scalars, threads=len(x))
    return out.numpy()


def test_votes_and_reductions_take_the_active_lanes(chip):
    @pl.simt
    def vote(x: pl.In, out: pl.Out):
        t, row = pl.thread_idx.x, 0
        v = x[t]
        if v % 3:
            votes = (pl.ballot(v > 10), pl.activemask(), pl.any(v == 50), pl.all(v > -49))
            for value in (*votes, pl.reduce_add(v), pl.reduce_max(v), pl.reduce_min(v * 1.0)):
                out[row, t] = value
                row += 1

    x, size = np.random.default_rng(0).integers(-50, 51, THREADS), chip.chip.warp_size
    out = launch(chip, vote, x, 7, np.int64)
    for t in range(THREADS):
        warp = {n: int(v) for n, v in enumerate(x[t // size * size :][:size]) if v % 3}
        bits = [sum(1 << n for n, v in warp.items() if v > least) for least in (10, -99)]
        values = list(warp.values())
        expected = [*np.uint64(bits).view(np.int64), 50 in values, min(values) > -49]
        expected += [sum(values), max(values), min(values)]
        assert list(out[:, t]) == (expected if x[t] % 3 else [0] * 7)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
@pytest.mark.parametrize("per_lane", [False, True])
def test_shuffles_stay_within_their_groups(chip, dtype, per_lane):
    @pl.simt
    def shuffle(x: pl.In, out: pl.Out, distance: int, width: int):
        t, row = pl.thread_idx.x, 0
        for function in (pl.shfl, pl.shfl_up, pl.shfl_down, pl.shfl_xor):
            out[row, t] = function(x[t], distance + (t % 3 if per_lane else 0), width)
            row += 1

    t, size = np.arange(128), chip.chip.warp_size
    for distance, width in [(0, size), (5, size), (size - 1, size), (3, 8), (9, 8), (70, 16)]:
        d, start = distance + t % 3 * per_lane, t // width * width
        down, flipped = t + d, np.where(d < size, t ^ d, t)
        sources = [start + d % width, np.where(t - d >= start, t - d, t)]
        sources += [np.where(source < start + width, source, t) for source in (down, flipped)]
        out = launch(chip, shuffle, t.astype(dtype), 4, dtype, distance, width)
        np.testing.assert_array_equal(out, sources)


def test_an_inactive_lane_gives_garbage(chip):
    @pl.simt
    def read_next(x: pl.In, out: pl.Out):
        value = x[lane_id]
        if lane_id < 3:
            out[0, lane_id] = pl.shfl_down(value, 1)

    out = launch(chip, read_next, np.float32([5, 6, 7, 8]), 1, np.float32)
    np.testing.assert_array_equal(out[0], [6, 7, np.nan, 0])


def test_lane_masks_and_bit_counts(chip):
    @pl.simt
    def bits(x: pl.In, out: pl.Out):
        row, eq = 0, pl.lanemask_eq()
        masks = (eq, pl.lanemask_lt(), pl.lanemask_le(), pl.lanemask_gt(), pl.lanemask_ge())
        for value in (*masks, pl.popc(masks[1]), pl.clz(masks[1]), pl.ffs(masks[3])):
            out[row, lane_id] = value
            row += 1

    size = chip.chip.warp_size
    out, full = launch(chip, bits, np.zeros(size, "f"), 8, np.uint64), 1 << size
    for n in range(size):
        masks = [1 << n, (1 << n) - 1, (2 << n) - 1, full - (2 << n), full - (1 << n)]
        assert out[:, n].tolist() == [*masks, n, size - n, (n + 2) % (size + 1)]


def test_each_group_may_pass_a_mask_of_its_own(chip):
    @pl.simt
    def halves(x: pl.In, out: pl.Out, shift: int):
        own = 0xFFFF << (lane_id // 16 * 16 + shift)
        out[0, lane_id] = pl.ballot(x[lane_id], own)
        out[1, lane_id] = pl.all(x[lane_id], own)

    x = np.arange(32) != 17
    assert launch(chip, halves, x, 2, np.uint64, 0)[:, 15:17].tolist() == [
        [0xFFFF, 0xFFFD0000],
        [1, 0],
    ]
    with pytest.raises(RingsideError, match=r"warp-mask.*leaves out threads 0.16"):
        launch(chip, halves, x, 2, np.uint64, 1)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("pl.ballot(59 <= t, 0xFFFFFFFF)", "Threads 59.63 vote true, but would have seen 0 "),
        ("np.uint32(pl.ballot(t >= 31))", "to uint32. Threads 32.63 .* 0x0000000080000000"),
        ("pl.cast(pl.activemask(), np.uint32)", "to uint32"),
        ("np.int32(pl.ballot(False))", "to int32. A warp of wave64 has 64 lanes"),
        ("pl.shfl(t, 0, mask=0xFFFFFFFF)", "`pl.shfl` leaves out threads 32.63"),
        ("pl.any(t, 0xFFFFFFFF)", "`pl.any` leaves out"),
    ],
)
def test_code_that_assumes_32_lanes_fails_on_64(chip, module_from, expression, message):
    source = f"""
        @pl.simt
        def ported(x: pl.In, out: pl.Out):
            t = pl.thread_idx.x
            out[0, t] = {expression}
        """
    call = chip, module_from(source).ported, np.zeros(64, "f"), 1, np.uint64
    if chip.chip.warp_size == 32:
        assert len(set(launch(*call)[0, :32])) == 1
    else:
        with pytest.raises(RingsideError, match=rf"warp-mask.*{message}"):
            launch(*call)


def test_a_width_must_be_a_power_of_two(chip):
    @pl.simt
    def odd(x: pl.In, out: pl.Out):
        out[0, 0] = pl.shfl(1, 0, 12)

    with pytest.raises(RingsideError, match="`width` is 12"):
        launch(chip, odd, np.zeros(1, "f"), 1, np.int32)
