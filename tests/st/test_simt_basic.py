"""Three blocks scatter the same 8x32 floats into the same 256 slots, on every device."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator.testing import assert_close

BLOCKS, SHAPE, SLOTS = 3, (8, 32), 256


@pl.kernel
def scatter(source: pl.In, index: pl.In, out: pl.Out):
    pl.scatter(out, pl.load(source), pl.load(index), mode="elem")


@pytest.mark.platforms("a5", "wave64")
def test_simt_basic(devices):
    checks = []
    for seed, dev in enumerate(devices):
        rng = np.random.default_rng(seed)
        source = rng.standard_normal(SHAPE, np.float32)
        index = rng.permutation(SLOTS).astype(np.int32).reshape(SHAPE)
        expected = np.empty(SLOTS, np.float32)
        expected[index] = source
        out = dev.empty(SLOTS, np.float32)
        dev.submit(scatter, dev.tensor(source), dev.tensor(index), out, blocks=BLOCKS)
        checks.append((out, expected))
    for out, expected in checks:
        assert_close(out, expected, rtol=0, atol=0)
