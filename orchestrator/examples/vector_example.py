"""Five vector tasks and two scopes compute f = (a + b + 1) * (a + b + 2) + (a + b).

Nothing here says which task waits for which: that follows from the tensors that they share.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

SHAPE = (128, 128)


@pl.kernel
def add(x: pl.In, y: pl.In, out: pl.Out) -> None:
    pl.store(out, pl.load(x) + pl.load(y))


@pl.kernel
def add_scalar(x: pl.In, out: pl.Out, amount: float) -> None:
    pl.store(out, pl.load(x) + amount)


@pl.kernel
def multiply(x: pl.In, y: pl.In, out: pl.Out) -> None:
    pl.store(out, pl.load(x) * pl.load(y))


def main(dev: Device) -> None:
    a = dev.tensor(np.full(SHAPE, 2, np.float32))
    b = dev.tensor(np.full(SHAPE, 3, np.float32))
    f = dev.empty(SHAPE, np.float32)

    c = dev.alloc(SHAPE, np.float32)
    dev.submit(add, a, b, c)
    with dev.scope():  # d, e and g are reclaimed once their tasks have run
        d, e, g = (dev.alloc(SHAPE, np.float32) for _ in range(3))
        dev.submit(add_scalar, c, d, 1.0)
        dev.submit(add_scalar, c, e, 2.0)
        dev.submit(multiply, d, e, g)
        dev.submit(add, g, c, f)

    assert_close(f, 47)
