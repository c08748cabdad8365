"""1,000 cube and vector tasks compute C[g, i] = sum over k of A[g, k, i] @ B[g, k, i].

For each (g, k), a cube core multiplies four pairs of tiles into a temporary, and a vector core adds
them to C. Each g has a scope, so the temporaries of finished groups are reused.
"""

import argparse

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close

GROUPS, STEPS, TILES, SIZE = 250, 2, 4, 128


@pl.kernel(core="aic")
def multiply_tiles(a: pl.In, b: pl.In, products: pl.Out) -> None:
    for i in range(a.shape[0]):
        pl.store(products[i], pl.matmul(pl.load(a[i]), pl.load(b[i])))


@pl.kernel
def accumulate(products: pl.In, c: pl.InOut) -> None:
    for i in range(c.shape[0]):
        pl.store(c[i], pl.load(c[i]) + pl.load(products[i]))


def submit_bgemm(dev: Device, a: Tensor, b: Tensor, c: Tensor) -> None:
    for g in range(a.shape[0]):
        with dev.scope():
            for k in range(a.shape[1]):
                products = dev.alloc(c.shape[1:], np.float32)
                dev.submit(multiply_tiles, a[g, k], b[g, k], products)
                dev.submit(accumulate, products, c[g])


def make_inputs(groups: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    shape = (groups, STEPS, TILES, SIZE, SIZE)
    a, b = (0.01 * random.standard_normal(shape, np.float32) for _ in range(2))
    return a, b


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=GROUPS)
    groups = parser.parse_args().groups

    a, b = make_inputs(groups)
    c = dev.zeros((groups, TILES, SIZE, SIZE), np.float32)
    submit_bgemm(dev, dev.tensor(a), dev.tensor(b), c)
    # The elements are only about 0.002, so an absolute tolerance of 1e-3 would prove little.
    assert_close(c, (a @ b).sum(axis=1), rtol=1e-3, atol=1e-7)
