"""A hand-pipelined kernel: while one band of rows is computed, the next is loaded.

Each buffer has two slots, and each slot has four flags. Two say that its data is ready (load to
vector, vector to store), and two that it may be reused (vector to load, store to vector).
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

BAND, COLUMNS, ROWS = 32, 128, 1024
MTE2, V, MTE3 = pl.Pipe.MTE2, pl.Pipe.V, pl.Pipe.MTE3


@pl.kernel(sync="manual")
def double_rows(x: pl.In, out: pl.Out) -> None:
    loaded = pl.buffer((2, BAND, COLUMNS), np.float32)
    doubled = pl.buffer((2, BAND, COLUMNS), np.float32)
    for slot in range(2):  # every slot starts free
        pl.set_flag(V, MTE2, slot)
        pl.set_flag(MTE3, V, slot)

    for band in range(x.shape[0] // BAND):
        slot = band % 2

        pl.wait_flag(V, MTE2, slot)
        loaded[slot] = pl.load(x, at=(band * BAND, 0), shape=(BAND, COLUMNS))
        pl.set_flag(MTE2, V, slot)

        pl.wait_flag(MTE2, V, slot)
        pl.wait_flag(MTE3, V, slot)
        doubled[slot] = loaded[slot] * 2.0
        pl.set_flag(V, MTE2, slot)
        pl.set_flag(V, MTE3, slot)

        pl.wait_flag(V, MTE3, slot)
        pl.store(out, doubled[slot], at=(band * BAND, 0))
        pl.set_flag(MTE3, V, slot)

    for slot in range(2):  # a flag left set would mislead the next kernel on this core
        pl.wait_flag(V, MTE2, slot)
        pl.wait_flag(MTE3, V, slot)


def main(dev: Device) -> None:
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    out = dev.empty(x.shape, x.dtype)
    dev.submit(double_rows, dev.tensor(x), out)
    assert_close(out, x * 2)
