"""Whatever the lanes' pattern, and so whichever code serves it, each reaches just its element."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from tests.runtime.kernels import raises

WORDS, THREADS, IDLE = 400, 100, -1


@pl.simt
def move(x: pl.In, hole: int, where: pl.In, gm: pl.InOut, read: pl.Out, in_gm: pl.Const):
    """Copy `x` but for a hole, read by one pattern, write by another, and copy it all out."""
    t, data = pl.thread_idx.x, gm if in_gm else pl.shared_array(WORDS, x.dtype)
    neighbour = pl.shared_array(THREADS, np.int8)
    neighbour[t] = t
    for i in range(t, WORDS, THREADS):
        if i != hole:
            data[i] = x[i]
    pl.syncthreads()
    if where[0, t] != IDLE:
        read[t] = data[where[0, t]]
    pl.syncthreads()
    if where[1, t] != IDLE:
        data[where[1, t]] = x[WORDS - 1 - where[1, t]]
    pl.syncthreads()
    assert neighbour[t] == t
    for i in range(t, WORDS, THREADS):
        if i != hole:
            gm[i] = data[i]


def pattern(rng):
    t, width = np.arange(THREADS), rng.choice([4, 8, 16, 24])
    rows = t // width * rng.choice([width, width + 1, 33])
    indices = (t, t, -t, t ^ width, t % width, rows, rows + t % width, 2 * t, rng.permutation(t))
    masks = (t >= 0, t >= 0, t < rng.choice(t), t > rng.choice(t), rng.random(THREADS) < 0.6)
    # Some reach the first element or the last, where the vector goes past the array.
    shift = rng.choice([0, -rng.choice(t), rng.integers(WORDS)])
    index = (indices[rng.integers(len(indices))] + shift) % WORDS
    return np.where(masks[rng.integers(len(masks))], index, IDLE)


@pytest.mark.parametrize("in_gm", [False, True])
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
def test_lanes_reach_just_their_elements(chip, dtype, in_gm):
    rng = np.random.default_rng(0)
    for _ in range(60):
        x = rng.integers(0, 2 if dtype is np.bool_ else 2000, WORDS).astype(dtype)
        where, hole = np.array([pattern(rng), pattern(rng)]), int(rng.integers(2 * WORDS))
        gm, read = chip.empty(WORDS, dtype), chip.zeros(THREADS, dtype)
        chip.submit(
            move, chip.tensor(x), hole, chip.tensor(where), gm, read, in_gm, threads=THREADS
        )
        if hole in where[0]:
            with raises("uninitialized", f"thread {where[0].tolist().index(hole)}, ", f"[{hole}]`"):
                chip.wait()
            continue
        assert (read.numpy() == np.where(where[0] == IDLE, 0, x[where[0]])).all()
        expected = np.where(np.isin(np.arange(WORDS), where[1]), x[::-1], x)
        for part in (slice(hole), slice(hole + 1, None))[: 1 + (hole < WORDS - 1)]:
            assert (gm[part].numpy() == expected[part]).all()
