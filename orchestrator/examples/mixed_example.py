"""Every combination of a cluster's cores: a product, a sum and an elementwise product at once.

The kernels of a MIX task share one argument list. Here each takes its own layer of three stacks,
and the same kernels also run alone.
"""

import argparse

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close

SHAPE = (3, 128, 128)


@pl.kernel(core="aic")
def matmul(x: pl.In, y: pl.In, out: pl.Out) -> None:
    pl.store(out[0], pl.load(x[0]) @ pl.load(y[0]))


@pl.kernel
def add(x: pl.In, y: pl.In, out: pl.Out) -> None:
    pl.store(out[1], pl.load(x[1]) + pl.load(y[1]))


@pl.kernel
def multiply(x: pl.In, y: pl.In, out: pl.Out) -> None:
    pl.store(out[2], pl.load(x[2]) * pl.load(y[2]))


TASKS = {  # and the layers that each writes
    pl.mix(aic=matmul, aiv0=add, aiv1=multiply): (0, 1, 2),
    matmul: (0,),
    add: (1,),
    pl.mix(aiv0=add, aiv1=multiply): (1, 2),
    pl.mix(aic=matmul, aiv0=add): (0, 1),
}


def submit_tasks(dev: Device, x: Tensor, y: Tensor, out: Tensor) -> None:
    for iteration in out:
        for task, stack in zip(TASKS, iteration, strict=True):
            dev.submit(task, x, y, stack)


def with_numpy(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    for iteration in out:
        for layers, stack in zip(TASKS.values(), iteration, strict=True):
            for layer in layers:
                (np.matmul, np.add, np.multiply)[layer](x[layer], y[layer], out=stack[layer])


def main(dev: Device) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4)
    expected = np.zeros((parser.parse_args().iterations, len(TASKS), *SHAPE), np.float32)

    x, y = 0.01 * np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    out = dev.zeros(expected.shape)
    submit_tasks(dev, dev.tensor(x), dev.tensor(y), out)
    with_numpy(x, y, expected)
    # Some elements are only about 1e-4, so an absolute tolerance of 1e-3 would prove nothing.
    assert_close(out, expected, rtol=1e-3, atol=1e-7)
