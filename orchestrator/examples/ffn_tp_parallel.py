"""A tensor-parallel product: each chip multiplies its shard, and all of them get the sum.

On each chip, a cube task computes a partial product. A vector task, which waits for it because it
reads the same tensor, posts it to every rank's mailbox and adds up what arrives in its own.
"""

import argparse

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.group import Group
from orchestrator.testing import assert_close

SHAPE = (64, 64)


@pl.kernel(core="aic")
def multiply(x: pl.In, w: pl.In, partial: pl.Out) -> None:
    pl.store(partial, pl.load(x) @ pl.load(w))


@pl.kernel
def exchange(partial: pl.In, out: pl.Out, mailbox: pl.InOut, posted: pl.InOut, rank: int) -> None:
    ranks, mine = len(mailbox), pl.load(partial)
    for other in range(ranks):
        pl.store(pl.peer(mailbox, other)[rank], mine)
        pl.notify(pl.peer(posted, other), 0)
    pl.wait(posted, 0, ranks)
    total = pl.load(mailbox[0])
    for other in range(1, ranks):
        total += pl.load(mailbox[other])
    pl.store(out, total)


def run_layer(group: Group, xs: list[Tensor], ws: list[Tensor]) -> list[Tensor]:
    mailboxes, posted = group.window((len(group), *SHAPE), np.float32), group.window(1, np.int32)
    outs = [chip.empty(SHAPE) for chip in group]
    for rank, chip in enumerate(group):
        with chip.scope():
            partial = chip.alloc(SHAPE)
            chip.submit(multiply, xs[rank], ws[rank], partial)
            chip.submit(exchange, partial, outs[rank], mailboxes[rank], posted[rank], rank)
    group.wait()
    return outs


def make_inputs(ranks: int) -> tuple[np.ndarray, np.ndarray]:
    index, rank = np.arange(np.prod(SHAPE)).reshape(SHAPE), np.arange(ranks)[:, None, None]
    x, w = (index + 0.25 * rank) / 32, (index + 0.5 * (rank + 1)) / 48
    return x.astype(np.float32), w.astype(np.float32)


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    group = dev.group(parser.parse_args().ranks)

    x, w = make_inputs(len(group))
    xs, ws = ([chip.tensor(shards[r]) for r, chip in enumerate(group)] for shards in (x, w))
    for out in run_layer(group, xs, ws):
        assert_close(out, (x @ w).sum(axis=0), rtol=1e-4, atol=1e-4)
