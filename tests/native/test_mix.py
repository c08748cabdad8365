"""MIX tasks of native kernels, which meet through the hooks."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import increment, raises

# Each block has two rows. The cube core sends one to each vector core, and stores their answers.
CUBE = """
#include "fifo.h"
KERNEL {
    int columns = TENSOR(0)->shape[1], first = 2 * BLOCK_INDEX * columns;
    for (int i = 0; i < columns; i++) {
        for (int lane = 0; lane < 2; lane++)
            fifo(lane).push(DATA(float, 0)[first + lane * columns + i]);
        for (int lane = 0; lane < 2; lane++)
            DATA(float, 1)[first + lane * columns + i] = fifo(10 + lane).pop();
    }
    fifo(0).push(-1);  // which the next block must not see
}
"""
# args[2] makes lane 1 crash (1) or leave early (2).
VECTOR = """
#include "fifo.h"
thread_local float tile[1 << 18];
KERNEL {
    if (AIV_LANE && args[2] == 1) *(volatile int *)args[5] = 1;
    if (AIV_LANE && args[2] == 2) return;
    for (uint32_t i = 0; i < TENSOR(0)->shape[1]; i++) {
        tile[i] = fifo(subblock()).pop();
        std::this_thread::yield();
        fifo(10 + subblock()).push(tile[i] * (2 + AIV_LANE));
    }
}
"""
PLACES = """
KERNEL { DATA(int, 0)[3 * BLOCK_INDEX + FIRST + AIV_LANE] = 10 * BLOCK_COUNT + AIV_LANE; }
"""


@pytest.fixture
def exchange(library):
    cube = pl.native(library("cube", CUBE, cpp=True), [pl.In, pl.Out], core="aic")
    vector = pl.native(library("vector", VECTOR, cpp=True), [pl.In, pl.Out])
    return pl.mix(aic=cube, aiv0=vector, aiv1=vector)


def check_exchange(dev, exchange, blocks, **options):
    values = np.random.default_rng(blocks).random((2 * blocks, 20), np.float32)
    out = dev.empty(values.shape)
    dev.submit(exchange, dev.tensor(values), out, 0, blocks=blocks, **options)
    np.testing.assert_array_equal(out.numpy(), values * np.float32([[2], [3]] * blocks))


@pytest.mark.parametrize("workers", [1, 2])
def test_cores_exchange_values_through_fifos(exchange, workers):
    with Device(workers=workers) as dev:
        for blocks in (1, 3, 100):
            check_exchange(dev, exchange, blocks)
        check_exchange(dev, exchange, 6, sync_start=True)


@pytest.mark.parametrize("places", [(0, 1, 2), (0, 1), (0, 2), (1, 2), (2,)])
def test_each_combination_of_cores(device, library, places):
    cube = pl.native(library("first", PLACES, "-DFIRST=0"), [pl.InOut], core="aic")
    vector = pl.native(library("second", PLACES, "-DFIRST=1"), [pl.InOut])
    parts = [part if place in places else None for place, part in enumerate((cube, vector, vector))]
    out = device.zeros((50, 3), np.int32)
    device.submit(pl.mix(*parts), out, blocks=50)
    row = [value * (place in places) for place, value in enumerate((500, 500, 501))]
    assert out.numpy().tolist() == [row] * 50


@pytest.mark.parametrize(
    ("mistake", "kind", "culprit"),
    [(1, "core-crash", "`vector` on core aiv1"), (2, "timeout", "on core")],
)
def test_a_part_that_fails_ends_its_partners(exchange, mistake, kind, culprit):
    with Device(workers=1, task_timeout=0.5) as dev:
        dev.submit(exchange, dev.zeros((2, 20)), dev.empty((2, 20)), mistake)
        with raises(kind, culprit):
            dev.wait()
        check_exchange(dev, exchange, 2)


def test_native_and_compiled_parts_are_not_joined(exchange):
    with raises("compile", "all be `pl.native`"):
        pl.mix(aic=exchange.parts[0], aiv0=increment)
