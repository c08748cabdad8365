"""Attention over a paged cache, with four tasks for each page: out = softmax(Q Kᵀ) V.

A cube core scores the page, a vector core takes exponentials, a cube core weighs the page's values,
and a vector core merges them into the sequence's running result. Only the merges form a chain, so
the pages overlap. The full size is `--contexts 8192 --batch 256`, which is 65,536 tasks.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close


@pl.kernel(core="aic")
def score(query: pl.In, keys: pl.In, scores: pl.Out) -> None:
    pl.store(scores, pl.load(query) @ pl.load(keys).T)


@pl.kernel
def exponentiate(scores: pl.In, weights: pl.Out, top: pl.Out, total: pl.Out, tokens: int) -> None:
    """The slots of the page after `tokens` are masked out."""
    tile = pl.load(scores, valid=(scores.shape[0], tokens), pad=-np.inf)
    highest = pl.row_max(tile)
    rounded = pl.cast(pl.exp(tile - highest), weights.dtype)
    pl.store(weights, rounded)
    pl.store(top, highest)
    pl.store(total, pl.row_sum(pl.cast(rounded, np.float32)))


@pl.kernel(core="aic")
def weigh(weights: pl.In, values: pl.In, weighted: pl.Out) -> None:
    pl.store(weighted, pl.load(weights) @ pl.load(values))


@pl.kernel
def merge(
    page_top: pl.In,
    page_total: pl.In,
    page_weighted: pl.In,
    top: pl.InOut,
    total: pl.InOut,
    weighted: pl.InOut,
    is_last: bool,
) -> None:
    """Bring both parts to their joint maximum and add them. The last page also normalises."""
    old_top, new_top = pl.load(top), pl.load(page_top)
    joint = pl.maximum(old_top, new_top)
    old, new = pl.exp(old_top - joint), pl.exp(new_top - joint)
    joint_total = pl.load(total) * old + pl.load(page_total) * new
    if is_last:
        old, new = old / joint_total, new / joint_total
    pl.store(weighted, pl.load(weighted) * old + pl.load(page_weighted) * new)
    pl.store(total, joint_total)
    pl.store(top, joint)


class Inputs(NamedTuple):
    """numpy arrays, or their copies on a device."""

    queries: Any  # [batch, heads, dim]
    keys: Any  # [pages, block, dim], shared by all heads
    values: Any
    page_table: Any  # [batch, pages of the longest sequence]
    contexts: Any  # [batch]: how many tokens each sequence has


def submit_attention(dev: Device, inputs: Inputs, out: Tensor) -> None:
    """`out` starts as zeros."""
    keys, values = inputs.keys, inputs.values
    heads, dim, block = *out.shape[1:], keys.shape[1]
    contexts, page_table = inputs.contexts.numpy().tolist(), inputs.page_table.numpy().tolist()
    for query, weighted, context, pages in zip(
        inputs.queries, out, contexts, page_table, strict=True
    ):
        with dev.scope():
            top, total = dev.alloc((heads, 1), fill=-np.inf), dev.alloc((heads, 1), fill=0)
            for page, left in zip(pages, range(context, 0, -block), strict=False):
                with dev.scope():
                    scores, weights = dev.alloc((heads, block)), dev.alloc((heads, block), bfloat16)
                    part = dev.alloc((heads, 1)), dev.alloc((heads, 1)), dev.alloc((heads, dim))
                    dev.submit(score, query, keys[page], scores)
                    dev.submit(exponentiate, scores, weights, part[0], part[1], min(left, block))
                    dev.submit(weigh, weights, values[page], part[2])
                    dev.submit(merge, *part, top, total, weighted, left <= block)


def make_inputs(contexts: list[int], heads: int, dim: int, block: int) -> Inputs:
    random = np.random.default_rng(0)
    batch, pages_each = len(contexts), -(-max(contexts) // block)

    def uniform(limit: float, *shape: int) -> np.ndarray:
        parts = (random.uniform(-limit, limit, shape[1:]).astype(bfloat16) for _ in range(shape[0]))
        return np.stack(list(parts))

    pages = batch * pages_each
    return Inputs(
        uniform(0.5, batch, heads, dim),
        uniform(0.5, pages, block, dim),
        uniform(1.0, pages, block, dim),
        random.permutation(pages).reshape(batch, pages_each).astype(np.int32),
        np.array(contexts, np.int32),
    )


def with_numpy(inputs: Inputs) -> np.ndarray:
    """Like the kernels, this rounds the weights, which it takes from each page's own maximum."""
    out = np.empty(inputs.queries.shape, np.float32)
    block, dim = inputs.keys.shape[1:]
    for row, context in enumerate(inputs.contexts):
        pages = inputs.page_table[row, : -(-context // block)]
        keys, values = (x[pages].astype(np.float32) for x in (inputs.keys, inputs.values))
        scores = inputs.queries[row].astype(np.float32) @ keys.reshape(-1, dim).T
        scores[:, context:] = -np.inf
        scores = scores.reshape(-1, len(pages), block)
        tops = scores.max(axis=2, keepdims=True)
        weights = np.exp(scores - tops).astype(bfloat16) * np.exp(tops - tops.max(1, keepdims=True))
        weights = weights.reshape(len(weights), -1)
        out[row] = weights @ values.reshape(-1, dim) / weights.sum(axis=1, keepdims=True)
    return out


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[33, 64, 128, 15, 1000])
    parser.add_argument("--batch", type=int, help="repeats the contexts (default: one of each)")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--block", type=int, default=128, help="tokens in a page")
    options = parser.parse_args()
    contexts = np.resize(options.contexts, options.batch or len(options.contexts)).tolist()

    inputs = make_inputs(contexts, options.heads, options.dim, options.block)
    out = dev.zeros(inputs.queries.shape)
    submit_attention(dev, Inputs(*map(dev.tensor, inputs)), out)
    assert_close(out, with_numpy(inputs), rtol=1e-3, atol=1e-3)
