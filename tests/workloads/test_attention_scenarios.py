"""simpler's other arrangements of paged attention, against plain softmax in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.examples import paged_attention as example
from orchestrator.examples.paged_attention import Inputs, exponentiate, merge, score, weigh
from orchestrator.testing import assert_close

HEADS, DIM, BLOCK = 16, 32, 16
RAGGED = [33, 64, 128, 15]


def check(dev, submit, contexts, rounds=1):
    inputs = example.make_inputs(contexts, HEADS, DIM, BLOCK)
    expected = []
    for query, pages, context in zip(inputs.queries, inputs.page_table, contexts, strict=True):
        keys, values = (x[pages].reshape(-1, DIM)[:context].astype(float) for x in inputs[1:3])
        weights = np.exp(query.astype(float) @ keys.T)
        expected.append(weights @ values / weights.sum(axis=1, keepdims=True))
    tensors = Inputs(*map(dev.tensor, inputs))
    for _ in range(rounds):
        out = dev.zeros(inputs.queries.shape)
        submit(dev, tensors, out)
        # Rounding a weight to bfloat16 changes it by up to 0.4%, and the values are up to 1.
        assert_close(out, expected, rtol=0, atol=2e-3)


def test_multi_round(device):
    check(device, example.submit_attention, RAGGED, rounds=5)


def test_ringbuffer():
    with Device(task_window=64, heap_bytes=4 << 20) as dev:
        check(dev, example.submit_attention, [4096, 1000] * 4)


def new_state(dev, *leading):
    return dev.alloc((*leading, HEADS, 1), fill=-np.inf), dev.alloc((*leading, HEADS, 1), fill=0)


def new_part(dev, *leading):
    return [dev.alloc((*leading, HEADS, width)) for width in (1, 1, DIM)]


def test_manual_scope(device):
    def submit(dev, inputs, out):
        for row, context in enumerate(inputs.contexts.numpy()):
            with dev.scope(manual=True):
                state, merged = new_state(dev), []
                for number, left in enumerate(range(context, 0, -BLOCK)):
                    page, part = inputs.page_table[row, number].item(), new_part(dev)
                    scores, weights = dev.alloc((HEADS, BLOCK)), dev.alloc((HEADS, BLOCK), bfloat16)
                    task = dev.submit(score, inputs.queries[row], inputs.keys[page], scores)
                    tokens, is_last = min(left, BLOCK), left <= BLOCK
                    task = dev.submit(exponentiate, scores, weights, *part[:2], tokens, after=task)
                    task = dev.submit(weigh, weights, inputs.values[page], part[2], after=task)
                    earlier = [task, *merged]
                    merged = [dev.submit(merge, *part, *state, out[row], is_last, after=earlier)]

    check(device, submit, RAGGED)


# These take a run of pages from each of several sequences, with a block for each sequence.


@pl.kernel(core="aic")
def score_pages(queries: pl.In, keys: pl.In, table: pl.In, scores: pl.Out):
    row = pl.block_idx.x
    for number in range(table.shape[1]):
        tile = pl.load(queries[row]) @ pl.load(keys[table[row, number]]).T
        pl.store(scores[row], tile, at=(0, number * BLOCK))


@pl.kernel
def exponentiate_pages(
    scores: pl.In, contexts: pl.In, weights: pl.Out, top: pl.Out, total: pl.Out, start: int
):
    row = pl.block_idx.x
    tokens = max(min(contexts[row] - start, scores.shape[2]), 0)
    tile = pl.load(scores[row], valid=(HEADS, tokens), pad=-np.inf)
    highest = pl.maximum(pl.row_max(tile), -1e30)  # finite, for a sequence that has ended
    rounded = pl.cast(pl.exp(tile - highest), bfloat16)
    pl.store(weights[row], rounded)
    pl.store(top[row], highest)
    pl.store(total[row], pl.row_sum(pl.cast(rounded, np.float32)))


@pl.kernel(core="aic")
def weigh_pages(weights: pl.In, values: pl.In, table: pl.In, weighted: pl.Out):
    row, result = pl.block_idx.x, pl.full((HEADS, DIM), 0, np.float32)
    for number in range(table.shape[1]):
        tile = pl.load(weights[row, :, number * BLOCK : (number + 1) * BLOCK])
        result = pl.matmul(tile, pl.load(values[table[row, number]]), acc=result)
    pl.store(weighted[row], result)


@pytest.mark.parametrize(
    ("sequences", "pages", "contexts"),
    [(1, 64, [2100, 15]), (16, 1, RAGGED * 8)],
    ids=["unroll", "batch"],
)
def test_larger_tasks(device, sequences, pages, contexts):
    def submit(dev, inputs, out):
        # The cache has four dimensions, and its one head is a view.
        keys, values = (x.reshape(-1, BLOCK, 1, DIM)[:, :, 0] for x in inputs[1:3])
        for first in range(0, len(out), sequences):
            rows, width = slice(first, first + sequences), inputs.page_table.shape[1]
            with dev.scope():
                state = new_state(dev, sequences)
                for start in range(0, width, pages):
                    table, part = (
                        inputs.page_table[rows, start:][:, :pages],
                        new_part(dev, sequences),
                    )
                    shape = (sequences, HEADS, table.shape[1] * BLOCK)
                    scores, weights = dev.alloc(shape), dev.alloc(shape, bfloat16)
                    lengths, offset = inputs.contexts[rows], start * BLOCK
                    for call in [
                        (score_pages, inputs.queries[rows], keys, table, scores),
                        (exponentiate_pages, scores, lengths, weights, *part[:2], offset),
                        (weigh_pages, weights, values, table, part[2]),
                    ]:
                        dev.submit(*call, blocks=sequences)
                    flat = (t.reshape(sequences * HEADS, -1) for t in (*part, *state, out[rows]))
                    dev.submit(merge, *flat, start + pages >= width)

    check(device, submit, contexts)


scored = pl.Fifo((HEADS, BLOCK), np.float32, split="rows")
probabilities = pl.Fifo((HEADS, BLOCK), bfloat16, split="rows")
weighed = pl.Fifo((HEADS, DIM), np.float32, split="rows")


@pl.kernel(core="aic")
def products(
    queries: pl.In, keys: pl.In, values: pl.In, table: pl.In, contexts: pl.In, out: pl.Out
):
    for row in range(pl.block_idx.x, len(queries), pl.grid_dim.x):
        for start in range(0, contexts[row], BLOCK):
            page, filled = table[row, start // BLOCK], (min(BLOCK, contexts[row] - start), DIM)
            scored.push(pl.load(queries[row]) @ pl.load(keys[page], valid=filled).T)
            weighed.push(probabilities.pop() @ pl.load(values[page], valid=filled))


@pl.kernel
def softmax(contexts: pl.In, out: pl.Out):
    half = HEADS // 2
    for row in range(pl.block_idx.x, len(out), pl.grid_dim.x):
        top, total = pl.full((half, 1), -np.inf, np.float32), pl.full((half, 1), 0, np.float32)
        result = pl.full((half, DIM), 0, np.float32)
        for _ in range(0, contexts[row], BLOCK):
            tile = scored.pop()
            joint = pl.maximum(top, pl.row_max(tile))
            fade, top, weights = pl.exp(top - joint), joint, pl.exp(tile - joint)
            probabilities.push(pl.cast(weights, bfloat16))
            total, result = total * fade + pl.row_sum(weights), result * fade + weighed.pop()
        pl.store(out[row], result / total, at=(pl.aiv_lane * half, 0))


def test_spmd_paged_attention(device):
    def submit(dev, inputs, out):
        dev.submit(pl.mix(products, softmax, softmax), *inputs, out, blocks=24)

    check(device, submit, RAGGED * 15)
