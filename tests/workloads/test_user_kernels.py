"""Kernels that no example covers, written the way the docs suggest, against numpy."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator.testing import assert_close


@pl.func
def row_mean(tile):
    return pl.row_sum(tile) / tile.shape[1]


@pl.kernel
def layer_norm_backward(
    x: pl.In,
    dy: pl.In,
    gamma: pl.In,
    dx: pl.Out,
    dgamma: pl.InOut,
    dbeta: pl.InOut,
    eps: float = 1e-5,
    band: pl.Const = 8,
):
    rows, width = x.shape
    weight = pl.cast(pl.load(gamma), np.float32)
    gamma_sum = pl.full((1, width), 0, np.float32)
    beta_sum = pl.full((1, width), 0, np.float32)
    for row in range(pl.block_idx.x * band, rows, pl.grid_dim.x * band):
        valid = (min(band, rows - row), width)
        inputs = pl.cast(pl.load(x[row : row + band], valid=valid), np.float32)
        upstream = pl.cast(pl.load(dy[row : row + band], valid=valid), np.float32)
        centred = inputs - row_mean(inputs)
        rstd = pl.rsqrt(row_mean(centred**2) + eps)
        normal = centred * rstd
        scaled = upstream * weight
        gradient = rstd * (scaled - row_mean(scaled) - normal * row_mean(scaled * normal))
        pl.store(dx[row:], pl.cast(gradient, dx.dtype))
        gamma_sum += pl.col_sum(upstream * normal)
        beta_sum += pl.col_sum(upstream)
    pl.store(dgamma, gamma_sum, atomic="add")
    pl.store(dbeta, beta_sum, atomic="add")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 4e-3)])
def test_layer_norm_backward(device, dtype, tolerance):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 101, 300)).astype(dtype)
    gamma = rng.standard_normal(300).astype(dtype)
    dx, dgamma, dbeta = device.empty(x.shape, dtype), device.zeros(300), device.zeros(300)
    inputs = map(device.tensor, (x, dy, gamma))
    device.submit(layer_norm_backward, *inputs, dx, dgamma, dbeta, blocks=5)

    x, dy = x.astype(float), dy.astype(float)
    rstd = 1 / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normal, scaled = (x - x.mean(1, keepdims=True)) * rstd, dy * gamma
    slope = (scaled * normal).mean(1, keepdims=True)
    expected = rstd * (scaled - scaled.mean(1, keepdims=True) - normal * slope)
    assert_close(dx, expected, rtol=tolerance, atol=tolerance)
    assert_close(dgamma, (dy * normal).sum(0), atol=1e-4)
    assert_close(dbeta, dy.sum(0), atol=1e-4)


@pl.kernel
def route_by_argmax(logits: pl.In, weights: pl.Out, experts: pl.Out, band: pl.Const = 16):
    row = pl.block_idx.x * band
    valid = (min(band, logits.shape[0] - row), logits.shape[1])
    scores = pl.load(logits[row : row + band], valid=valid)
    chances = pl.exp(scores - pl.row_max(scores))
    chances /= pl.row_sum(chances)
    columns = pl.arange(logits.shape[1])
    for place in range(experts.shape[1]):
        best = pl.row_argmax(chances)
        pl.store(weights[row:, place], pl.row_max(chances))
        pl.store(experts[row:, place], best)
        chances = pl.select(columns == best, -np.inf, chances)


@pl.kernel
def route_by_sorting(logits: pl.In, weights: pl.Out, experts: pl.Out, band: pl.Const = 16):
    k = experts.shape[1]
    first = pl.block_idx.x * band
    for row in range(first, min(first + band, logits.shape[0])):
        scores = pl.load(logits[row])
        chances = pl.exp(scores - pl.row_max(scores))
        runs = pl.sort32(pl.fill_pad(chances / pl.row_sum(chances), "min", (1, 64)))
        records = pl.merge_sorted(runs[:, :64], runs[:, 64:])
        pl.store(weights[row], pl.take_pattern(records, "P0101")[:, :k])
        indices = pl.reinterpret(records, np.int32)[:, 1::2]
        pl.store(experts[row], indices[:, :k])


@pytest.mark.parametrize("router", [route_by_argmax, route_by_sorting])
def test_top_k_router(device, router):
    logits = np.random.default_rng(1).standard_normal((50, 60), np.float32)
    weights, experts = device.empty((50, 6)), device.empty((50, 6), np.int32)
    device.submit(router, device.tensor(logits), weights, experts, blocks=4)

    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    best = np.argsort(-logits, axis=1)[:, :6]
    assert_close(experts, best)
    assert_close(weights, np.take_along_axis(chances, best, axis=1))


@pl.kernel
def scan_by_shifts(x: pl.In, out: pl.Out, width: pl.Const = 64):
    rows, length = x.shape
    carry = pl.full((rows, 1), 0, x.dtype)
    for start in range(0, length, width):
        count = min(width, length - start)
        sums = pl.load(x[:, start : start + width], valid=(rows, count), pad=0)
        for step in (1, 2, 4, 8, 16, 32):
            sums += pl.concat(pl.full((rows, step), 0, x.dtype), sums[:, :-step])
        sums += carry
        carry = sums[:, -1:]
        pl.store(out[:, start:], pl.with_valid(sums, (rows, count)))


@pl.kernel(core="aic")
def scan_by_product(x: pl.In, triangle: pl.In, out: pl.Out):
    pl.store(out, pl.load(x) @ pl.load(triangle))


@pl.kernel
def upper_ones(out: pl.Out):
    pl.store(out, pl.tri(out.shape, out.dtype, upper=True))


def test_scan_of_tiles(device):
    x = np.random.default_rng(2).integers(-9, 9, (5, 200), np.int32)
    out = device.empty(x.shape, x.dtype)
    device.submit(scan_by_shifts, device.tensor(x), out)
    assert_close(out, x.cumsum(1))


def test_scan_on_the_cube(device):
    x = np.random.default_rng(3).standard_normal((5, 100), np.float32)
    triangle, out = device.empty((100, 100)), device.empty(x.shape)
    device.submit(upper_ones, triangle)
    device.submit(scan_by_product, device.tensor(x), triangle, out)
    assert_close(out, x.cumsum(1), atol=1e-4)


@pl.func
def warp_scan(value):
    offset = 1
    while offset < pl.warp_size:
        below = pl.shfl_up(value, offset)
        if pl.lane_id >= offset:
            value += below
        offset *= 2
    return value


@pl.simt
def scan_blocks(x: pl.In, out: pl.Out, totals: pl.Out):
    warp_totals = pl.shared_array(pl.warp_size, x.dtype)
    thread = pl.thread_idx.x
    warp = thread // pl.warp_size
    i = pl.block_idx.x * pl.block_dim.x + thread
    value = warp_scan(x[i] if i < len(x) else 0)
    if pl.lane_id == pl.warp_size - 1:
        warp_totals[warp] = value
    pl.syncthreads()
    if warp == 0:
        warps = pl.block_dim.x // pl.warp_size
        warp_totals[thread] = warp_scan(warp_totals[thread] if thread < warps else 0)
    pl.syncthreads()
    if warp > 0:
        value += warp_totals[warp - 1]
    if i < len(x):
        out[i] = value
    if thread == pl.block_dim.x - 1:
        totals[pl.block_idx.x] = value


@pl.simt
def add_earlier_blocks(out: pl.InOut, totals: pl.In):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i >= out.size:
        return
    earlier = 0
    for block in range(pl.block_idx.x):
        earlier += totals[block]
    out[i] += earlier


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_scan_of_threads(device, dtype):
    x = np.random.default_rng(4).integers(-9, 9, 1000).astype(dtype)
    out, totals = device.empty(x.shape, dtype), device.empty(4, dtype)
    device.submit(scan_blocks, device.tensor(x), out, totals, blocks=4, threads=256)
    device.submit(add_earlier_blocks, out, totals, blocks=4, threads=256)
    assert_close(out, x.cumsum())
