"""A scatter is SIMT code: it needs aligned code, the dispatcher's TLVs and a SIMT context.

Each mistake below hangs the chip, or fails its launch with a bare number. The last run is right.
"""

from typing import Any

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close, expect_error

SHAPE, SLOTS, BLOCKS = (8, 32), 256, 3
VALUES = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
INDEX = np.random.default_rng(1).permutation(SLOTS).astype(np.int32).reshape(SHAPE)


@pl.kernel
def scatter(values: pl.In, index: pl.In, out: pl.Out) -> None:
    pl.scatter(out, pl.load(values), pl.load(index), mode="elem")


@pl.kernel
def double(values: pl.In, out: pl.Out) -> None:
    pl.store(out, pl.load(values) * 2.0)


def run_scatter(dev: Device) -> None:
    out, expected = dev.empty(SLOTS, np.float32), np.empty(SLOTS, np.float32)
    dev.submit(scatter, dev.tensor(VALUES), dev.tensor(INDEX), out, blocks=BLOCKS)
    expected[INDEX] = VALUES
    assert_close(out, expected, rtol=0, atol=0)


def run_plain(dev: Device) -> None:
    out = dev.empty(SHAPE, np.float32)
    dev.submit(double, dev.tensor(VALUES), out)
    assert_close(out, VALUES * 2)


def with_faults(**faults: Any) -> Device:
    return Device("a5", faults=faults)


def main(dev: Device) -> None:
    with with_faults(code_offset=8) as faulty:
        with expect_error("simt-misaligned", "Code at 8 modulo 16"):
            run_scatter(faulty)
        run_plain(faulty)  # at the same offset

    with with_faults(dispatcher_tlvs=False) as faulty:
        with expect_error("simt-launch", "A dispatcher without SIMT TLVs"):
            run_scatter(faulty)
        run_plain(faulty)

    with (
        with_faults(dispatcher_vf_type=3) as faulty,
        expect_error("simt-launch", "A SIMD launch through a SIMT-only dispatcher"),
    ):
        run_plain(faulty)

    with (
        with_faults(dynamic_ub_bytes=216 * 1024 + 1) as faulty,
        expect_error("simt-launch", "One byte over 8 + 216 KiB of UB"),
    ):
        run_scatter(faulty)

    with with_faults(skip_simt_context=True) as faulty:
        with expect_error("simt-context", "A call with no SIMT context"):
            run_scatter(faulty)
        run_plain(faulty)

    hanging = {"code_offset": 8, "hang_like_hardware": True}
    with (
        Device("a5", faults=hanging, task_timeout=0.2) as faulty,
        expect_error("timeout", "The misaligned launch as the chip shows it"),
    ):
        run_scatter(faulty)

    run_scatter(dev)
