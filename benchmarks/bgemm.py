"""`benchmark_bgemm` beside numpy, with the inputs already where each side computes."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row, compare
from orchestrator import Device
from orchestrator.examples.benchmark_bgemm import GROUPS, make_inputs, submit_bgemm
from orchestrator.testing import assert_close

# OpenBLAS's threads spin for about this long after a call, and would take our CPUs.
BLAS_SPIN_SECONDS = 0.15


def rows() -> Iterator[Row]:
    a, b = make_inputs(GROUPS)
    products = np.empty_like(a)
    expected = np.empty_like(a[:, 0])

    def with_numpy() -> None:
        np.matmul(a, b, out=products)
        np.add(products[:, 0], products[:, 1], out=expected)

    for checks in ("all", "bounds"):
        with Device(checks=checks) as dev:
            tensors = dev.tensor(a), dev.tensor(b), dev.zeros(expected.shape)

            def ours(dev: Device = dev, tensors: tuple = tensors) -> float:
                tensors[2].copy_from(0)
                time.sleep(BLAS_SPIN_SECONDS)
                started = time.perf_counter()
                submit_bgemm(dev, *tensors)
                dev.wait()
                return time.perf_counter() - started

            name = f"benchmark_bgemm, checks={checks}"
            yield compare(name, ours, with_numpy, "numpy", must=2, aim=1)
            assert_close(tensors[2], expected, rtol=1e-3, atol=1e-7)
