"""Several chips add up their vectors, with one vector task each.

A rank copies its vector into its window, tells every rank so, waits to hear from all of them, and
then sums their windows. `orchestrator.collectives` has this and others ready-made, for any size.
"""

import argparse

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

SIZE = 256


@pl.kernel
def sum_over_ranks(x: pl.In, out: pl.Out, window: pl.InOut, arrived: pl.InOut, ranks: int) -> None:
    pl.store(window, pl.load(x))
    for rank in range(ranks):
        pl.notify(pl.peer(arrived, rank), 0)
    pl.wait(arrived, 0, ranks)
    total = pl.load(pl.peer(window, 0))
    for rank in range(1, ranks):
        total += pl.load(pl.peer(window, rank))
    pl.store(out, total)


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, choices=range(2, 17), metavar="2..16")
    ranks = parser.parse_args().ranks

    x = (np.arange(SIZE) + 100 * np.arange(ranks)[:, None]).astype(np.float32)
    group = dev.group(ranks)
    windows, arrived = group.window(SIZE, np.float32), group.window(1, np.int32)
    outs = [chip.empty(SIZE) for chip in group]
    for rank, chip in enumerate(group):
        mine = chip.tensor(x[rank])
        chip.submit(sum_over_ranks, mine, outs[rank], windows[rank], arrived[rank], ranks)
    group.wait()
    for out in outs:
        assert_close(out, x.sum(axis=0), rtol=0, atol=1e-3)
