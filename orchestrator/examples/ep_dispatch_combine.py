"""Expert parallelism: tokens travel to the chips that hold their experts, and results come back.

Each rank runs three vector tasks. `dispatch` agrees with the others on a slot for every route (a
token and one of its experts) and sends the token there. `expert` scales what has arrived. `combine`
sends each result home and sums a token's routes.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.collectives import barrier
from orchestrator.group import Group
from orchestrator.testing import assert_close

EXPERTS, CAPACITY, ROUTES = 16, 192, 6  # on a rank, of an expert, and of a token


@pl.kernel
def dispatch(
    x: pl.In,
    weights: pl.In,
    experts: pl.In,
    counts: pl.InOut,  # [rank, expert]: how many tokens that rank sends there
    inbox: pl.Out,  # [local expert, slot], as are the next two
    inbox_weights: pl.Out,
    inbox_routes: pl.Out,
    signals: pl.InOut,
    rank: int,
) -> None:
    slots = pl.buffer((1, counts.shape[1]), np.int32)
    slots[:] = 0
    for token in range(len(x)):
        for k in range(ROUTES):
            slots[0, experts[token, k]] += 1
    for other in range(len(counts)):
        pl.store(pl.peer(counts, other)[rank], slots)
    barrier(signals, rank)

    slots[:] = 0
    for other in range(rank):  # lower ranks take the first slots
        slots[:] = slots + pl.load(counts[other])
    for token in range(len(x)):
        row = pl.load(x[token])
        for k in range(ROUTES):
            chosen, route = experts[token, k], token * ROUTES + k
            home, at = chosen // EXPERTS, (chosen % EXPERTS, slots[0, chosen])
            slots[0, chosen] += 1
            pl.store(pl.peer(inbox, home)[at], row)
            # As tiles: scalar stores from two ranks could meet in one cache line.
            pl.store(pl.peer(inbox_weights, home), pl.full(1, weights[token, k], np.float32), at)
            pl.store(pl.peer(inbox_routes, home), pl.full(1, route, np.int32), at)
    barrier(signals, rank)


@pl.kernel
def expert(counts: pl.In, inbox: pl.In, inbox_weights: pl.In, results: pl.Out) -> None:
    """A block for each local expert, which is a column of `counts`."""
    local = pl.block_idx.x
    for slot in range(pl.col_sum(pl.load(counts))[0, local]):
        scaled = pl.cast(pl.load(inbox[local, slot]), np.float32) * inbox_weights[local, slot]
        pl.store(results[local, slot], pl.cast(scaled, results.dtype))


@pl.kernel
def combine(
    counts: pl.In,
    results: pl.In,
    inbox_routes: pl.In,
    returned: pl.InOut,  # [route]
    out: pl.Out,
    signals: pl.InOut,
    rank: int,
) -> None:
    for local in range(EXPERTS):
        first = 0
        for sender in range(len(counts)):
            for slot in range(first, first + counts[sender, local]):
                route = inbox_routes[local, slot]
                pl.store(pl.peer(returned, sender)[route], pl.load(results[local, slot]))
            first += counts[sender, local]
    barrier(signals, rank)
    for token in range(len(out)):
        rows = pl.load(returned[token * ROUTES : (token + 1) * ROUTES])
        pl.store(out[token], pl.col_sum(pl.cast(rows, np.float32)))


class Batch(NamedTuple):
    """One rank's tokens, as numpy arrays or tensors."""

    x: Any  # [token, width]
    weights: Any  # [token, k]
    experts: Any  # [token, k]


class Layer:
    """The buffers of every rank. They serve any number of batches."""

    def __init__(self, group: Group, tokens: int, width: int) -> None:
        self.group, ranks, slots = group, len(group), (EXPERTS, CAPACITY)
        self.counts = group.window((ranks, ranks * EXPERTS), np.int32)
        self.inbox = group.window((*slots, width), bfloat16)
        self.weights, self.routes = group.window(slots, np.float32), group.window(slots, np.int32)
        self.returned = group.window((tokens * ROUTES, width), bfloat16)
        self.signals = group.window(ranks, np.int32)
        self.results = [chip.zeros((*slots, width), bfloat16) for chip in group]

    def submit(self, rank: int, batch: Batch, out: Tensor) -> None:
        chip, signals, results = self.group[rank], self.signals[rank], self.results[rank]
        inbox, weights, routes = self.inbox[rank], self.weights[rank], self.routes[rank]
        mine = self.counts[rank][:, rank * EXPERTS : (rank + 1) * EXPERTS]
        chip.submit(dispatch, *batch, self.counts[rank], inbox, weights, routes, signals, rank)
        chip.submit(expert, mine, inbox, weights, results, blocks=EXPERTS)
        chip.submit(combine, mine, results, routes, self.returned[rank], out, signals, rank)


def make_batch(rank: int, ranks: int, tokens: int, width: int) -> Batch:
    token, random = np.arange(tokens)[:, None], np.random.default_rng(rank)
    return Batch(
        (100 * rank + 10 * token + np.arange(width)).astype(bfloat16),
        (0.01 * (rank + 1) + 0.1 * token + 0.001 * np.arange(ROUTES)).astype(np.float32),
        random.random((tokens, ranks * EXPERTS)).argsort()[:, :ROUTES].astype(np.int32),
    )


def with_numpy(batch: Batch) -> np.ndarray:
    scaled = batch.x.astype(np.float32)[:, None] * batch.weights[..., None]
    return scaled.astype(bfloat16).astype(np.float32).sum(axis=1)


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    group, size = dev.group(options.ranks), (options.tokens, options.width)

    batches = [make_batch(rank, len(group), *size) for rank in range(len(group))]
    layer, outs = Layer(group, *size), [chip.empty(size) for chip in group]
    for rank, chip in enumerate(group):
        layer.submit(rank, Batch(*map(chip.tensor, batches[rank])), outs[rank])
    group.wait()

    x, _, experts = map(np.concatenate, zip(*batches, strict=True))
    for rank, batch in enumerate(batches):
        sent = [x[(experts == rank * EXPERTS + local).any(axis=1)] for local in range(EXPERTS)]
        arrived = [layer.inbox[rank][e, : len(rows)].numpy() for e, rows in enumerate(sent)]
        assert_close(np.concatenate(arrived), np.concatenate(sent), rtol=0, atol=0)
        assert_close(outs[rank], with_numpy(batch), rtol=2**-6, atol=2**-6)
