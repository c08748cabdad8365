"""A linear classifier with every flag and flush written by hand.

A cube core scores each sample against each class, along the chain MTE2, MTE1, M, FIX. Vector cores
then pick the best classes. They write those with scalar stores, which stay in the core's data
cache until `pl.dcci`.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

SAMPLES, FEATURES, CLASSES = 128, 256, 32
BAND, STEP = 32, 64  # a band's labels fill whole cache lines, so no two blocks share one
MTE2, MTE1, M = pl.Pipe.MTE2, pl.Pipe.MTE1, pl.Pipe.M
V, FIX = pl.Pipe.V, pl.Pipe.FIX


@pl.kernel(core="aic", sync="manual")
def score(x: pl.In, weights: pl.In, scores: pl.Out) -> None:
    staged_x = pl.buffer((BAND, STEP), np.float16)
    staged_weights = pl.buffer((STEP, CLASSES), np.float16)
    left = pl.buffer((BAND, STEP), np.float16, memory="L0A")
    right = pl.buffer((STEP, CLASSES), np.float16, memory="L0B")
    total = pl.buffer((BAND, CLASSES), np.float32, memory="L0C")
    pl.set_flag(MTE1, MTE2, 0)  # every buffer starts free
    pl.set_flag(M, MTE1, 0)
    pl.set_flag(FIX, M, 0)

    for row in range(0, x.shape[0], BAND):
        pl.wait_flag(FIX, M, 0)
        for k in range(0, x.shape[1], STEP):
            pl.wait_flag(MTE1, MTE2, 0)
            staged_x[...] = pl.load(x, at=(row, k), shape=(BAND, STEP))
            staged_weights[...] = pl.load(weights, at=(k, 0), shape=(STEP, CLASSES))
            pl.set_flag(MTE2, MTE1, 0)

            pl.wait_flag(MTE2, MTE1, 0)
            pl.wait_flag(M, MTE1, 0)
            left[...] = staged_x
            right[...] = staged_weights
            pl.set_flag(MTE1, MTE2, 0)
            pl.set_flag(MTE1, M, 0)

            pl.wait_flag(MTE1, M, 0)
            if k == 0:
                total[...] = left @ right
            else:
                total[...] = pl.matmul(left, right, acc=total)
            pl.set_flag(M, MTE1, 0)

        pl.set_flag(M, FIX, 0)
        pl.wait_flag(M, FIX, 0)
        pl.store(scores, total, at=(row, 0))
        pl.set_flag(FIX, M, 0)

    pl.wait_flag(MTE1, MTE2, 0)
    pl.wait_flag(M, MTE1, 0)
    pl.wait_flag(FIX, M, 0)


@pl.kernel(sync="manual")
def pick(scores: pl.In, labels: pl.Out) -> None:
    first = pl.block_idx.x * BAND
    band = pl.load(scores, at=(first, 0), shape=(BAND, CLASSES))
    pl.set_flag(MTE2, V, 0)
    pl.wait_flag(MTE2, V, 0)
    best = pl.row_argmax(band)
    pl.pipe_barrier(pl.Pipe.ALL)
    for row in range(BAND):
        labels[first + row] = best[row, 0]
    pl.dcci(labels[first : first + BAND])


def main(dev: Device) -> None:
    random = np.random.default_rng(0)
    x = random.integers(-4, 5, (SAMPLES, FEATURES)).astype(np.float16)
    weights = random.integers(-4, 5, (FEATURES, CLASSES)).astype(np.float16)
    scores, labels = dev.empty((SAMPLES, CLASSES), np.float32), dev.empty(SAMPLES, np.int32)
    dev.submit(score, dev.tensor(x), dev.tensor(weights), scores)
    dev.submit(pick, scores, labels, blocks=SAMPLES // BAND)
    expected = x.astype(np.float32) @ weights
    assert_close(scores, expected)
    assert_close(labels, expected.argmax(axis=1).astype(np.int32))
