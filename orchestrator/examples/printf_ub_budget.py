"""A kernel that fills UB gains a print. It still fits, since its format string lives in GM.

The old toolchain kept the string in UB, where the host's tiling could not see it.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close, expect_error

COLUMNS = 256


@pl.kernel
def add_one(x: pl.In, out: pl.Out, verbose: pl.Const) -> None:
    tile = pl.load(x)
    if verbose:
        pl.printf("block %d has %d rows, from %.2f\n", pl.block_idx.x, len(x), tile[0, 0])
    pl.store(out, tile + 1.0)


def run(dev: Device, verbose: bool) -> None:
    rows = dev.chip.ub_bytes // (COLUMNS * 4)  # one tile takes all of UB
    x = np.random.default_rng(0).standard_normal((rows, COLUMNS), np.float32)
    out = dev.empty(x.shape, x.dtype)
    dev.submit(add_one, dev.tensor(x), out, verbose)
    assert_close(out, x + 1)


def main(dev: Device) -> None:
    with Device(dev.chip.name, printf_strings="ub") as old:
        with expect_error("ub-overflow", "A print, with format strings in UB"):
            run(old, verbose=True)
        run(old, verbose=False)
    run(dev, verbose=True)
