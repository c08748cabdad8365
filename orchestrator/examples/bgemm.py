"""Batched products as MIX tasks: a cube core multiplies, and two vector cores accumulate.

The matrices are stored tile by tile. Each task multiplies one pair of tiles and pipes half the rows
of the product to each vector core, so the product never goes through global memory.
"""

import argparse

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close

TILE = 64
products = pl.Fifo((TILE, TILE), np.float32, split="rows")


@pl.kernel(core="aic")
def multiply(a: pl.In, b: pl.In, c: pl.InOut) -> None:
    products.push(pl.load(a) @ pl.load(b))


@pl.kernel
def accumulate(c: pl.InOut) -> None:
    half = c[pl.aiv_lane * TILE // 2 : (pl.aiv_lane + 1) * TILE // 2]
    pl.store(half, products.pop() + pl.load(half))


multiply_add = pl.mix(aic=multiply, aiv0=accumulate, aiv1=accumulate)


def submit_bgemm(dev: Device, a: Tensor, b: Tensor, c: Tensor) -> None:
    """Each is [batch, tile row, tile column, TILE, TILE]."""
    for batch, m, n in np.ndindex(c.shape[:3]):
        with dev.scope():
            tile = c[batch, m, n]
            for k in range(a.shape[2]):
                dev.submit(multiply_add, a[batch, m, k], b[batch, k, n], tile)


def make_inputs(batch: int, tiles: int) -> np.ndarray:
    shape = (2, batch, tiles * TILE, tiles * TILE)
    return 0.01 * np.random.default_rng(0).standard_normal(shape, np.float32)


def tile_first(matrices: np.ndarray) -> np.ndarray:
    batch, size, _ = matrices.shape
    return matrices.reshape(batch, size // TILE, TILE, size // TILE, TILE).swapaxes(2, 3)


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tiles", type=int, default=4, help="along each side of a matrix")
    options = parser.parse_args()

    a, b = make_inputs(options.batch, options.tiles)
    c = dev.zeros(tile_first(a).shape)
    submit_bgemm(dev, dev.tensor(tile_first(a)), dev.tensor(tile_first(b)), c)
    # The elements are only about 0.002, so an absolute tolerance of 1e-3 would prove little.
    assert_close(c, tile_first(a @ b), rtol=1e-3, atol=1e-7)
