"""Order by hand: `after` among the tasks of a manual scope, and a barrier among a task's blocks.

Each batch is centred on its column means and scaled by its largest deviation. All batches share
one scratch tensor. Remove any `after` or the barrier, and the run fails with `data-race`.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

BATCHES, BLOCKS, ROWS, COLUMNS = 3, 4, 16, 64


@pl.kernel
def centre(x: pl.In, sums: pl.InOut, centred: pl.Out) -> None:
    mine = pl.load(x[pl.block_idx.x])
    pl.store(sums[pl.block_idx.x], pl.col_sum(mine))
    pl.sync_all()
    pl.store(centred[pl.block_idx.x], mine - pl.col_sum(pl.load(sums)) / (BLOCKS * ROWS))


@pl.kernel
def largest(x: pl.In, peak: pl.Out) -> None:
    pl.store(peak, pl.col_max(pl.row_max(abs(pl.load(x)))))


@pl.kernel
def scale(x: pl.In, peak: pl.In, out: pl.Out) -> None:
    pl.store(out[pl.block_idx.x], pl.load(x[pl.block_idx.x]) / peak[0])


def main(dev: Device) -> None:
    values = np.random.default_rng(0).random((BATCHES, BLOCKS, ROWS, COLUMNS), np.float32)
    x, out = dev.tensor(values), dev.empty(values.shape)
    with dev.scope(manual=True):
        scratch, scaled = dev.alloc(values.shape[1:]), dev.submit(None)
        for batch in range(BATCHES):
            sums, peak = dev.alloc((BLOCKS, COLUMNS)), dev.alloc(1)
            # The last batch must have finished reading the scratch tensor.
            centred = dev.submit(centre, x[batch], sums, scratch, blocks=BLOCKS, after=scaled)
            found = dev.submit(largest, scratch.reshape(-1, COLUMNS), peak, after=centred)
            scaled = dev.submit(scale, scratch, peak, out[batch], blocks=BLOCKS, after=found)
    deviations = values - values.mean(axis=(1, 2), keepdims=True)
    assert_close(out, deviations / abs(deviations).max(axis=(1, 2, 3), keepdims=True))
