"""simpler's SPMD scenarios. Tasks write disjoint views, so they really compete for the cores."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.examples.spmd_sync_start import LINE, sign
from orchestrator.testing import assert_close
from tests.runtime.kernels import raises

TOGETHER = True


@pytest.fixture(
    scope="module",
    params=[
        ("a5", {"workers": 2}),
        ("a2a3", {"workers": 1}),
        ("a5", {"clusters": 8, "workers": 3}),
    ],
    ids=["a5", "a2a3 on one worker", "8 clusters"],
)
def dev(request):
    with Device(request.param[0], **request.param[1]) as dev:
        yield dev


@pl.kernel
def sign_alone(lines: pl.Out):
    lines[pl.block_idx.x, 0, 0] = pl.block_idx.x


def mix(blocks, together=False):
    return sign, 3, max(blocks, 1), together


def aiv(blocks, together=False):
    return sign_alone, 1, max(blocks, 1), together


def joint_launches(task, n):
    return [task(n // 12, TOGETHER), task(n // 3, TOGETHER), task(n // 12), task(n // 2, TOGETHER)]


def stress_round(c):
    together = [mix(c // 2, TOGETHER)] * 2 + [aiv(c // 3, TOGETHER)] * 2
    return [mix(c // 6)] * 4 + together + [aiv(c // 6)]


SCENARIOS = {  # the tasks, for a number of clusters
    "spmd_multiblock_aiv": lambda c: map(aiv, (4, 16, 24, 48, 96)),
    "spmd_multiblock_mix": lambda c: map(mix, (2, 8, 12, 24, 48)),
    "spmd_batch_dispatch_oob": lambda c: [mix(48), mix(48)],
    "spmd_sync_start": lambda c: joint_launches(mix, c),
    "spmd_sync_start_aiv": lambda c: joint_launches(aiv, 2 * c),
    "spmd_sync_start_edge": lambda c: [
        *(mix(blocks, TOGETHER) for blocks in (1, c // 3, c // 3 + 1, c - 1)),
        mix(1),
    ],
    "spmd_sync_start_stress": lambda c: stress_round(c) * 6,
    "spmd_starvation": lambda c: ([mix(4)] * 6 + [mix(6, TOGETHER)]) * 2 + [mix(4)] * 6,
    "available_aicore_counts": lambda c: [mix(c, TOGETHER), aiv(2 * c, TOGETHER)],
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_core_of_every_block_signs_its_line(dev, name):
    tasks = list(SCENARIOS[name](dev.chip.clusters))
    expected = np.full((sum(cores * blocks for _, cores, blocks, _ in tasks), LINE), -1, np.float32)
    out, first = dev.tensor(expected), 0
    for kernel, cores, blocks, together in tasks:
        region = slice(first, first := first + cores * blocks)
        lines = out[region].reshape(blocks, cores, LINE)
        dev.submit(kernel, lines, blocks=blocks, sync_start=together)
        expected[region, 0] = np.arange(blocks).repeat(cores)
    assert_close(out, expected, atol=0, rtol=0)


def test_a_joint_launch_that_exceeds_the_chip_has_code_7(dev):
    for kernel, cores, blocks, _ in (mix(dev.chip.clusters + 1), aiv(2 * dev.chip.clusters + 1)):
        with raises("sync-start") as caught:
            dev.submit(kernel, dev.zeros((blocks, cores, LINE)), blocks=blocks, sync_start=True)
        assert caught.value.code == 7


def test_spmd_basic(dev):
    @pl.kernel(core="aic")
    def cube(lines: pl.Out):
        lines[0, 0], lines[0, 1] = pl.block_idx.x, pl.grid_dim.x

    @pl.kernel
    def vector(lines: pl.Out):
        line = lines[1 + pl.aiv_lane]
        line[0], line[1], line[2] = pl.block_idx.x, pl.grid_dim.x, pl.aiv_lane

    lines = dev.tensor(np.full((3, LINE), -1, np.float32))
    dev.submit(pl.mix(cube, vector, vector), lines)
    assert lines.numpy()[:, :3].tolist() == [[0, 1, -1], [0, 1, 0], [0, 1, 1]]


def test_a_plain_vector_task_has_the_lane_of_its_core(dev):
    @pl.kernel
    def lanes(lines: pl.Out):
        lines[pl.block_idx.x, 0] = pl.aiv_lane

    lines = dev.empty((2 * dev.chip.clusters, LINE), np.int32)
    dev.submit(lanes, lines, blocks=len(lines), sync_start=True)
    assert np.bincount(lines[:, 0].numpy()).tolist() == [dev.chip.clusters] * 2


def produce_slowly(lines: pl.InOut, steps: int):
    for _ in range(steps):
        lines[pl.block_idx.x, 0] += 1


@pl.func
def add_up(produced, totals, place):
    total = 0
    for line in range(len(produced)):
        total += produced[line, 0]
    totals[pl.block_idx.x, place, 0] = total


@pl.kernel(core="aic")
def add_up_cube(produced: pl.In, totals: pl.Out):
    add_up(produced, totals, 0)


@pl.kernel
def add_up_vector(produced: pl.In, totals: pl.Out):
    add_up(produced, totals, 1 + pl.aiv_lane)


@pytest.mark.parametrize(
    "core", ["aic", "aiv"], ids=["spmd_sync_start_early_dispatch", "spmd_sync_start_mix_spill"]
)
def test_a_joint_launch_sees_all_of_a_slow_producer(dev, core):
    clusters, steps = dev.chip.clusters, 20_000
    produced = dev.zeros((50 if core == "aic" else 2 * clusters, LINE), np.int32)
    totals = dev.empty((clusters, 3, LINE), np.int32)
    dev.submit(pl.kernel(produce_slowly, core=core), produced, steps, blocks=len(produced))
    consumer = pl.mix(add_up_cube, add_up_vector, add_up_vector)
    dev.submit(consumer, produced, totals, blocks=clusters, sync_start=True)
    assert_close(totals[:, :, 0], steps * len(produced))
