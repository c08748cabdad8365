"""One decoding step of a Qwen3 model. A layer is recorded once, and replayed for every layer.

The projections are split along K and summed by atomic stores. Attention is a MIX task whose scores,
probabilities and weighted values pass through FIFOs. `--full` has the widths of the 14B model.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close

BATCH, DIM, PAGE, EPSILON, THETA = 16, 128, 128, 1e-6, 10_000
DEPTH, COLUMNS, SPLITS = 128, 256, 2  # a tile of weights, and the blocks that share its columns
ROWS = 8  # at least the query heads of one KV head


class Widths(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    context: int


SMALL, FULL = Widths(512, 10, 2, 1024, 300), Widths(5120, 40, 8, 17_408, 3500)


class Layer(NamedTuple):
    """What each layer has its own of, as numpy arrays or tensors."""

    gains: Any  # of the norms before attention and before the MLP
    head_gains: Any  # of the norms of Q and of K
    qkv: Any
    output: Any
    gate_up: Any
    down: Any
    keys: Any  # [page, token, KV head, DIM]
    values: Any


class Step(NamedTuple):
    """Where each sequence stands."""

    contexts: Any  # its tokens, with the new one
    page_table: Any
    cos: Any  # [sequence, DIM // 2], at the new token's position
    sin: Any


@pl.func
def normalised(x: pl.Tile, gain: pl.Tensor) -> pl.Tile:
    return x / pl.sqrt(pl.row_sum(x * x) / x.shape[1] + EPSILON) * pl.load(gain)


@pl.kernel
def convert(x: pl.In, out: pl.Out) -> None:
    pl.store(out[pl.block_idx.x], pl.cast(pl.load(x[pl.block_idx.x]), out.dtype))


@pl.kernel
def rms_norm(x: pl.In, gain: pl.In, out: pl.Out) -> None:
    row = pl.block_idx.x
    pl.store(out[row], pl.cast(normalised(pl.load(x[row]), gain), out.dtype))


@pl.kernel(core="aic")
def project(x: pl.In, weights: pl.In, out: pl.InOut) -> None:
    """out += x @ weights."""
    strip, split = divmod(pl.block_idx.x, SPLITS)
    total, depth = pl.full((BATCH, COLUMNS), 0, np.float32), len(weights) // SPLITS
    for k in range(split * depth, (split + 1) * depth, DEPTH):
        right = pl.load(weights, at=(k, strip * COLUMNS), shape=(DEPTH, COLUMNS))
        total = pl.matmul(pl.load(x[:, k : k + DEPTH]), right, acc=total)
    pl.store(out, total, at=(0, strip * COLUMNS), atomic="add")


@pl.func
def rotate(heads: pl.Tensor, gain: pl.Tensor, cos: pl.Tile, sin: pl.Tile, out: pl.Tensor) -> None:
    x = normalised(pl.load(heads), gain)
    low, high = x[:, : DIM // 2], x[:, DIM // 2 :]
    pl.store(out, pl.cast(low * cos - high * sin, out.dtype))
    pl.store(out, pl.cast(high * cos + low * sin, out.dtype), at=(0, DIM // 2))


@pl.kernel
def rotate_and_append(
    qkv: pl.In,
    gains: pl.In,
    contexts: pl.In,
    page_table: pl.In,
    cos: pl.In,
    sin: pl.In,
    queries: pl.Out,
    keys: pl.Out,
    values: pl.Out,
) -> None:
    row, heads, kv_heads = pl.block_idx.x, queries.shape[1], keys.shape[2]
    number, token = divmod(contexts[row] - 1, PAGE)
    page, turn = page_table[row, number], (pl.load(cos[row]), pl.load(sin[row]))
    rotate(qkv[row, :heads], gains[0], *turn, queries[row])
    rotate(qkv[row, heads : heads + kv_heads], gains[1], *turn, keys[page, token])
    pl.store(values[page, token], pl.cast(pl.load(qkv[row, heads + kv_heads :]), values.dtype))


scores = pl.Fifo((ROWS, PAGE), np.float32, split="rows")
probabilities = pl.Fifo((ROWS, PAGE), bfloat16, split="rows")
weighted = pl.Fifo((ROWS, DIM), np.float32, split="rows")


@pl.kernel(core="aic")
def attention_products(
    queries: pl.In, keys: pl.In, values: pl.In, contexts: pl.In, page_table: pl.In, out: pl.Out
) -> None:
    """A block for each sequence and KV head. Valid regions travel with the tiles, as the mask."""
    row, head = divmod(pl.block_idx.x, keys.shape[2])
    query = pl.load(queries[row, head], shape=(ROWS, DIM), valid=queries.shape[2:])
    for start in range(0, contexts[row], PAGE):
        page, filled = page_table[row, start // PAGE], (min(PAGE, contexts[row] - start), DIM)
        scores.push(query @ pl.load(keys[page, :, head], valid=filled).T)
        weighted.push(probabilities.pop() @ pl.load(values[page, :, head], valid=filled))


@pl.kernel
def attention_softmax(contexts: pl.In, out: pl.Out) -> None:
    (row, head), half = divmod(pl.block_idx.x, out.shape[1]), ROWS // 2
    top, total = pl.full((half, 1), -np.inf, np.float32), pl.full((half, 1), 0, np.float32)
    result = pl.full((half, DIM), 0, np.float32)
    for _ in range(0, contexts[row], PAGE):
        tile = scores.pop() * DIM**-0.5
        joint = pl.maximum(top, pl.row_max(tile))
        fade, top, weights = pl.exp(top - joint), joint, pl.exp(tile - joint)
        probabilities.push(pl.cast(weights, bfloat16))
        total = total * fade + pl.row_sum(weights)
        result = result * fade + weighted.pop()
    pl.store(out[row, head], pl.cast(result / total, out.dtype), at=(pl.aiv_lane * half, 0))


attention = pl.mix(aic=attention_products, aiv0=attention_softmax, aiv1=attention_softmax)


@pl.kernel
def swiglu(gates: pl.In, ups: pl.In, out: pl.Out) -> None:
    at, shape = (0, pl.block_idx.x * COLUMNS), (BATCH, COLUMNS)
    gate, up = pl.load(gates, at, shape), pl.load(ups, at, shape)
    pl.store(out, pl.cast(gate / (1 + pl.exp(-gate)) * up, out.dtype), at)


def submit_layer(dev: Device, x: Tensor, layer: Layer, step: Step) -> None:
    """`x` is the hidden state, which the layer's output replaces."""

    def projected(t: Tensor, weights: Tensor, onto: Tensor | None = None) -> Tensor:
        out = dev.alloc((BATCH, weights.shape[1]), fill=0) if onto is None else onto
        dev.submit(project, t, weights, out, blocks=weights.shape[1] // COLUMNS * SPLITS)
        return out

    heads, kv_heads, mlp = len(layer.output) // DIM, layer.keys.shape[2], len(layer.down)
    caches, grouped = (layer.keys, layer.values), (BATCH, kv_heads, -1, DIM)
    with dev.scope():
        residual, normed = dev.alloc(x.shape), dev.alloc(x.shape, bfloat16)
        queries, attended = (dev.alloc((BATCH, heads, DIM), bfloat16) for _ in range(2))
        dev.submit(convert, x, residual, blocks=BATCH)
        dev.submit(rms_norm, residual, layer.gains[0], normed, blocks=BATCH)
        qkv = projected(normed, layer.qkv).reshape(BATCH, -1, DIM)
        dev.submit(rotate_and_append, qkv, layer.head_gains, *step, queries, *caches, blocks=BATCH)
        arguments = (queries.reshape(grouped), *caches, *step[:2], attended.reshape(grouped))
        dev.submit(attention, *arguments, blocks=BATCH * kv_heads)
        projected(attended.reshape(BATCH, -1), layer.output, onto=residual)

        dev.submit(rms_norm, residual, layer.gains[1], normed, blocks=BATCH)
        gate_up, active = projected(normed, layer.gate_up), dev.alloc((BATCH, mlp), bfloat16)
        dev.submit(swiglu, gate_up[:, :mlp], gate_up[:, mlp:], active, blocks=mlp // COLUMNS)
        projected(active, layer.down, onto=residual)
        dev.submit(convert, residual, x, blocks=BATCH)


def decode(dev: Device, x: Tensor, layers: list[Layer], step: Step) -> None:
    with dev.record() as graph:
        submit_layer(dev, x, layers[0], step)
    for layer in layers:
        graph.replay(swap=dict(zip(layers[0], layer, strict=True)))


def make_step(context: int) -> Step:
    contexts = np.maximum(context - np.arange(BATCH), 1).astype(np.int32)
    pages = np.random.default_rng(0).permutation(BATCH * -(-context // PAGE)).astype(np.int32)
    angles = ((contexts[:, None] - 1) * THETA ** -(np.arange(0, DIM, 2) / DIM)).astype(np.float32)
    return Step(contexts, pages.reshape(BATCH, -1), np.cos(angles), np.sin(angles))


def make_layer(widths: Widths, step: Step, random: np.random.Generator) -> Layer:
    def normal(deviation: float, *shape: int) -> np.ndarray:
        return (deviation * random.standard_normal(shape, np.float32)).astype(bfloat16)

    hidden, heads, kv_heads, mlp, _ = widths
    return Layer(
        random.uniform(0.9, 1.1, (2, hidden)).astype(np.float32),
        random.uniform(0.9, 1.1, (2, DIM)).astype(np.float32),
        normal(0.02, hidden, (heads + 2 * kv_heads) * DIM),
        normal(0.0006, heads * DIM, hidden),
        normal(0.02, hidden, 2 * mlp),
        normal(0.0004, mlp, hidden),
        *(normal(1, step.page_table.size, PAGE, kv_heads, DIM) for _ in range(2)),
    )


def with_numpy(x: np.ndarray, layer: Layer, step: Step) -> np.ndarray:
    """A layer's output. It appends to the layer's caches too."""

    def norm(t: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return t / np.sqrt((t * t).mean(axis=-1, keepdims=True) + EPSILON) * gain

    def rotated(t: np.ndarray) -> np.ndarray:
        (low, high), cos, sin = np.split(t, 2, axis=-1), step.cos[:, None], step.sin[:, None]
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def product(t: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return t.astype(bfloat16).astype(np.float32) @ np.asarray(weights, np.float32)

    heads, kv_heads, x = len(layer.output) // DIM, layer.keys.shape[2], x.astype(np.float32)
    qkv = product(norm(x, layer.gains[0]), layer.qkv).reshape(BATCH, -1, DIM)
    q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
    q, k = rotated(norm(q, layer.head_gains[0])), rotated(norm(k, layer.head_gains[1]))
    for row, (context, pages) in enumerate(zip(step.contexts, step.page_table, strict=True)):
        newest = pages[(context - 1) // PAGE], (context - 1) % PAGE
        layer.keys[newest], layer.values[newest] = k[row], v[row]
        keys, values = (cache[pages].reshape(-1, kv_heads, DIM)[:context] for cache in layer[-2:])
        logits = product(q[row].reshape(kv_heads, -1, DIM), keys.transpose(1, 2, 0)) * DIM**-0.5
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        mixed = product(weights, values.swapaxes(0, 1)) / weights.sum(axis=-1, keepdims=True)
        q[row] = mixed.reshape(heads, DIM)
    x += product(q.reshape(BATCH, -1), layer.output)
    gate, up = np.split(product(norm(x, layer.gains[1]), layer.gate_up), 2, axis=1)
    return (x + product(gate / (1 + np.exp(-gate)) * up, layer.down)).astype(bfloat16)


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="each layer then takes 0.85 GiB")
    parser.add_argument("--layers", type=int, default=4, help="the 14B model has 40")
    options = parser.parse_args()
    widths, random = FULL if options.full else SMALL, np.random.default_rng(0)

    step, layers, caches = make_step(widths.context), [], []
    expected = random.standard_normal((BATCH, widths.hidden)).astype(bfloat16)
    x = dev.tensor(expected)
    for _ in range(options.layers):
        arrays = make_layer(widths, step, random)
        layers.append(Layer(*map(dev.tensor, arrays)))
        expected = with_numpy(expected, arrays, step)
        caches += [(layers[-1].keys, arrays.keys), (layers[-1].values, arrays.values)]
    decode(dev, x, layers, Step(*map(dev.tensor, step)))
    for tensor, wanted in [(x, expected), *caches]:
        assert_close(tensor, wanted, rtol=0.05, atol=0.1)
