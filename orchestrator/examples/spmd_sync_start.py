"""MIX tasks of many blocks, most of which start only when every block has a cluster.

Each core writes its block's number. It has a 64-byte line of its own for that, because the cores'
data caches write back whole lines.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device, Tensor
from orchestrator.testing import assert_close

CORES, LINE = 3, 16


@pl.kernel(core="aic")
def sign_cube(lines: pl.Out) -> None:
    lines[pl.block_idx.x, 0, 0] = pl.block_idx.x


@pl.kernel
def sign_vector(lines: pl.Out) -> None:
    lines[pl.block_idx.x, 1 + pl.aiv_lane, 0] = pl.block_idx.x


sign = pl.mix(aic=sign_cube, aiv0=sign_vector, aiv1=sign_vector)


def launches(clusters: int) -> list[tuple[int, bool]]:
    """The blocks of each task, and whether they start together."""
    shares = [(12, True), (3, True), (12, False), (2, True)]
    return [(max(clusters // share, 1), together) for share, together in shares]


def submit_tasks(dev: Device, out: Tensor, tasks: list[tuple[int, bool]]) -> None:
    first = 0
    for blocks, together in tasks:  # their views are disjoint, so they compete for clusters
        dev.submit(sign, out[first : first + blocks], blocks=blocks, sync_start=together)
        first += blocks


def with_numpy(tasks: list[tuple[int, bool]]) -> np.ndarray:
    numbers = np.concatenate([np.arange(blocks) for blocks, _ in tasks])
    lines = np.full((len(numbers), CORES, LINE), -1, np.float32)
    lines[:, :, 0] = numbers[:, None]
    return lines


def main(dev: Device) -> None:
    tasks = launches(dev.chip.clusters)
    expected = with_numpy(tasks)
    out = dev.tensor(np.full_like(expected, -1))
    submit_tasks(dev, out, tasks)
    assert_close(out, expected, rtol=0, atol=0)
