"""Whole programs written from the docs alone, on odd shapes and both chips, against numpy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from aicore_sim.lang import Pipe
from orchestrator import Device
from orchestrator.testing import assert_close
from tests.runtime.kernels import raises


@pytest.fixture(scope="module", params=["a5", "a2a3"])
def dev(request):
    with Device(request.param) as dev:
        yield dev


@pytest.fixture
def dtype(dev):
    return np.float16 if dev.chip.name == "a2a3" else bfloat16


@pytest.fixture
def normal(dtype):
    """Makes float32 arrays whose values `dtype` holds exactly."""
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape).astype(dtype).astype(np.float32)


@pl.kernel(core="aic")
def convolve(x: pl.In, weights: pl.In, bias: pl.In, out: pl.Out, image: pl.Const):
    patches = pl.img2col(pl.load(x[pl.block_idx.x]), image, (3, 3), stride=2, padding=1)
    pl.store(out[pl.block_idx.x], pl.matmul(patches, pl.load(weights), bias=pl.load(bias)))


def test_convolution(dev, dtype, normal):
    x, weights, bias = normal(3, 13, 11, 5), normal(3, 3, 5, 7), normal(7)
    out = dev.empty((3, 7, 6, 7))
    pixels, taps = dev.tensor(x, dtype).reshape(3, -1, 5), dev.tensor(weights, dtype).reshape(-1, 7)
    dev.submit(convolve, pixels, taps, dev.tensor(bias), out.reshape(3, -1, 7), (13, 11), blocks=3)

    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    assert_close(out, np.einsum("nhwcij,ijcf->nhwf", patches, weights) + bias, atol=1e-4)


@pl.kernel
def rms_norm_to_int8(x: pl.In, gain: pl.In, out: pl.Out, scales: pl.Out, band: pl.Const = 8):
    row, width = pl.block_idx.x * band, x.shape[1]
    tile = pl.load(x[row : row + band], valid=(min(band, x.shape[0] - row), width))
    wide = pl.cast(tile, np.float32)
    normed = wide * pl.rsqrt(pl.row_sum(wide**2) / width + 1e-6) * pl.load(gain)
    scale = pl.row_max(abs(normed)) / 127
    pl.store(out[row:], pl.quantize(normed, scale))
    pl.store(scales[row:], scale)


def test_rms_norm_with_quantisation(dev, dtype, normal):
    x, gain = normal(37, 1001), normal(1001)
    out, scales = dev.empty(x.shape, np.int8), dev.empty(37)
    dev.submit(rms_norm_to_int8, dev.tensor(x, dtype), dev.tensor(gain), out, scales, blocks=5)

    normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain
    assert_close(scales, abs(normed).max(1) / 127)
    assert abs(out.numpy() - normed / scales.numpy()[:, None]).max() < 0.5001


def attention_backward(dtype, size=32):
    """Each block has `size` keys. Its cube core multiplies, and its vector cores do the softmax."""
    half = size // 2
    scores, d_weights = (pl.Fifo((size, size), np.float32, split="rows") for _ in range(2))
    weights, d_scores = (pl.Fifo((size, size), dtype, split="rows") for _ in range(2))

    @pl.func
    def band(t, row, pad=None):
        return pl.load(t[row : row + size], valid=(min(size, len(t) - row), t.shape[1]), pad=pad)

    @pl.kernel(core="aic")
    def products(
        q: pl.In,
        k: pl.In,
        v: pl.In,
        d_out: pl.In,
        log_sum: pl.In,
        delta: pl.In,
        dq: pl.InOut,
        dk: pl.Out,
        dv: pl.Out,
    ):
        first = pl.block_idx.x * size
        keys, values = band(k, first, pad=0), band(v, first, pad=0)
        dk_sum, dv_sum = pl.full(keys.shape, 0, np.float32), pl.full(keys.shape, 0, np.float32)
        for row in range(0, len(q), size):
            queries, upstream = band(q, row), band(d_out, row)
            scores.push(queries @ keys.T)
            d_weights.push(upstream @ values.T)
            dv_sum = pl.matmul(weights.pop().T, upstream, acc=dv_sum)
            gradient = d_scores.pop()
            dk_sum = pl.matmul(gradient.T, queries, acc=dk_sum)
            pl.store(dq[row:], gradient @ keys, atomic="add")
        valid = (min(size, len(k) - first), k.shape[1])
        pl.store(dk[first:], pl.with_valid(dk_sum, valid))
        pl.store(dv[first:], pl.with_valid(dv_sum, valid))

    @pl.kernel
    def softmax(log_sum: pl.In, delta: pl.In):
        for top in range(0, len(delta), size):
            row = top + pl.aiv_lane * half
            valid = (max(0, min(half, len(delta) - row)), 1)
            p = pl.exp(scores.pop() - pl.load(log_sum[row : row + half], valid=valid))
            weights.push(pl.cast(p, dtype))
            centred = d_weights.pop() - pl.load(delta[row : row + half], valid=valid)
            d_scores.push(pl.cast(p * centred, dtype))

    return pl.mix(products, softmax, softmax)


def test_flash_attention_backward(dev, dtype, normal):
    q, k, v, d_out = normal(75, 40) / 8, normal(50, 40), normal(50, 40), normal(75, 40) / 8
    log_sum = np.log(np.exp(q @ k.T).sum(1, keepdims=True))
    p = np.exp(q @ k.T - log_sum)
    delta = (d_out * (p @ v)).sum(1, keepdims=True)
    inputs = [*(dev.tensor(x, dtype) for x in (q, k, v, d_out)), *map(dev.tensor, (log_sum, delta))]
    dq, dk, dv = dev.zeros(q.shape), dev.empty(k.shape), dev.empty(v.shape)
    dev.submit(attention_backward(dtype), *inputs, dq, dk, dv, blocks=2)

    d_scores = p * (d_out @ v.T - delta)
    for result, expected in ((dq, d_scores @ k), (dk, d_scores.T @ q), (dv, p.T @ d_out)):
        assert_close(result, expected, atol=abs(expected).max() / 200)


@pl.kernel
def embedding_bag(table: pl.In, ids: pl.In, offsets: pl.In, out: pl.Out):
    bag = pl.block_idx.x
    start, end = offsets[bag], offsets[bag + 1]
    total = pl.full((1, table.shape[1]), 0, np.float32)
    for i in range(start, end, 16):
        index = pl.load(ids[i : i + 16], valid=min(16, end - i))
        total += pl.col_sum(pl.cast(pl.gather(table, index), np.float32))
    pl.store(out[bag], total)


def test_embedding_bag(dev, dtype, normal):
    table, offsets = normal(500, 37), [0, 3, 3, 40, 41, 99]
    ids, out = np.random.default_rng(1).integers(0, 500, 99, np.int32), dev.empty((5, 37))
    inputs = dev.tensor(table, dtype), dev.tensor(ids), dev.tensor(offsets)
    dev.submit(embedding_bag, *inputs, out, blocks=5)
    assert_close(out, [table[bag].sum(0) for bag in np.split(ids, offsets[1:-1])])


@pl.func
def hand_over(source, target, flag):
    pl.set_flag(source, target, flag)
    pl.wait_flag(source, target, flag)


@pl.kernel(core="aic", sync="manual")
def pipelined_matmul(a: pl.In, b: pl.In, out: pl.Out, slots: pl.Const, depth: pl.Const = 32):
    """Its flags are those of two slots."""
    m, n = out.shape
    a_l1, b_l1 = pl.buffer((2, m, depth), a.dtype), pl.buffer((2, depth, n), a.dtype)
    left = pl.buffer((2, m, depth), a.dtype, memory="L0A")
    right = pl.buffer((2, depth, n), a.dtype, memory="L0B")
    total = pl.buffer((m, n), np.float32, memory="L0C")
    for flag in range(2):
        pl.set_flag(Pipe.MTE1, Pipe.MTE2, flag)
        pl.set_flag(Pipe.M, Pipe.MTE1, flag)
    for k in range(0, len(b), depth):
        flag, slot, count = k // depth % 2, k // depth % slots, min(depth, len(b) - k)
        pl.wait_flag(Pipe.MTE1, Pipe.MTE2, flag)
        a_l1[slot] = pl.load(a[:, k : k + depth], valid=(m, count), pad=0)
        b_l1[slot] = pl.load(b[k : k + depth], valid=(count, n), pad=0)
        hand_over(Pipe.MTE2, Pipe.MTE1, flag)
        pl.wait_flag(Pipe.M, Pipe.MTE1, flag)
        left[slot] = a_l1[slot]
        right[slot] = b_l1[slot]
        pl.set_flag(Pipe.MTE1, Pipe.MTE2, flag)
        hand_over(Pipe.MTE1, Pipe.M, flag)
        if k == 0:
            total[...] = left[slot] @ right[slot]
        else:
            total[...] = pl.matmul(left[slot], right[slot], acc=total)
        pl.set_flag(Pipe.M, Pipe.MTE1, flag)
    for flag in range(2):
        pl.wait_flag(Pipe.MTE1, Pipe.MTE2, flag)
        pl.wait_flag(Pipe.M, Pipe.MTE1, flag)
    hand_over(Pipe.M, Pipe.FIX, 0)
    pl.store(out, total)


def test_double_buffered_matmul(dev, dtype, normal):
    a, b, out = normal(37, 150), normal(150, 21), dev.empty((37, 21))
    inputs = dev.tensor(a, dtype), dev.tensor(b, dtype)
    dev.submit(pipelined_matmul, *inputs, out, 2)
    assert_close(out, a @ b, atol=1e-4)
    dev.submit(pipelined_matmul, *inputs, out, 1)
    with raises("pipe-hazard", "MTE2 pipe writes `a_l1[0, 0, 0]`"):
        dev.wait()


@pl.kernel
def ring_allgather(x: pl.In, parts: pl.InOut, arrived: pl.InOut, rank: int):
    ranks = len(parts)
    pl.store(parts[rank], pl.load(x))
    for step in range(ranks - 1):
        part, right = (rank - step) % ranks, (rank + 1) % ranks
        pl.store(pl.peer(parts, right)[part], pl.load(parts[part]))
        pl.notify(pl.peer(arrived, right), 0)
        pl.wait(arrived, 0, step + 1)


def test_ring_allgather(dev, dtype, normal):
    group, x = dev.group(3), normal(3, 5, 7)
    parts, arrived = group.window(x.shape, dtype), group.window(1, np.int32)
    with raises("invalid-args", "another device, rank 0", "Pass rank 1", "`window[1]`"):
        group[1].submit(ring_allgather, group[1].zeros((5, 7), dtype), parts[0], arrived[1], 1)
    for rank, chip in enumerate(group):
        chip.submit(ring_allgather, chip.tensor(x[rank], dtype), parts[rank], arrived[rank], rank)
    for gathered in parts:
        assert_close(gathered, x, rtol=0, atol=0)


@pl.kernel
def rotate_into_cache(x: pl.In, cos: pl.In, sin: pl.In, position: pl.InOut, cache: pl.Out):
    even, odd = pl.deinterleave(pl.cast(pl.load(x), np.float32))
    at = position[0]
    c, s = pl.load(cos[at]), pl.load(sin[at])
    pl.store(cache[at], pl.interleave(even * c - odd * s, even * s + odd * c))
    position[0] = at + 1


def test_rotary_embedding_replayed_for_each_token(dev, dtype, normal):
    x, angles = normal(9, 3, 14), normal(9, 7)
    tokens, cache = dev.tensor(x, dtype), dev.empty(x.shape)
    tables = dev.tensor(np.cos(angles)), dev.tensor(np.sin(angles))
    with dev.record() as graph:
        dev.submit(rotate_into_cache, tokens[0], *tables, dev.zeros(1, np.int32), cache)
    for token in tokens:
        graph.replay(swap={tokens[0]: token})
    assert_close(cache, (x.view(np.complex64) * np.exp(1j * angles)[:, None]).view(np.float32))


@pytest.mark.parametrize("is_slice", [False, True])
def test_a_store_past_the_end_says_how_to_narrow_it(dev, is_slice):
    @pl.kernel
    def fill(out: pl.Out):
        pl.store(out[2:] if is_slice else out, pl.full((8, 8), 0, np.float32))

    dev.submit(fill, dev.zeros((5, 8)))
    with raises("out-of-bounds", "`pl.with_valid` narrows"):
        dev.wait()
