"""Random stores of large tiles, which are compared with GM itself, judged by numpy."""

import itertools
import random

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.checks.test_random_races import verdicts

SHAPE, TILE, PHASES, STORES, PROGRAMS = (48, 96), (16, 32), 2, 2, 150


@pl.kernel
def store_listed(table: pl.In, pattern: pl.In, out: pl.Out, computed: pl.Const):
    for phase in range(PHASES):
        for number in range(STORES):
            store = table[pl.block_idx.x, phase, number]
            at, valid = (store[0], store[1]), (store[2], store[3])
            if computed:  # a whole tile, which the compiler would compute straight into GM
                if store[2]:
                    pl.store(out, pl.load(pattern[0], at, TILE) * store[4], at)
            else:
                pl.store(out, pl.load(pattern[store[4]], at, TILE, valid), at)
        pl.sync_all()


def random_table(rng, blocks, whole):
    table = np.zeros((blocks, PHASES, STORES, 5), np.int32)
    for store in table.reshape(-1, 5):
        if rng.random() < 0.7:
            valid = TILE if whole else (rng.choice([1, 9, 16]), rng.choice([1, 16, 21, 32]))
            at = rng.choice([0, 8, 16, 32]), rng.choice([0, 16, 27, 32, 64])
            store[:] = *at, *valid, rng.choice([1, 1, 1, 2])
    return table


def with_numpy(table, pattern):
    """What is stored, or None if there is a race."""
    out = np.zeros(SHAPE, np.int32)
    for phase in table.swapaxes(0, 1):
        written = []
        for block, stores in enumerate(phase):
            for row, column, rows, columns, value in stores:
                place, bits = np.s_[row : row + rows, column : column + columns], np.full(SHAPE, -1)
                bits[place] = out[place] = pattern[place] * value
                written.append((block, bits))
        for (first, a), (second, b) in itertools.combinations(written, 2):
            if first != second and ((a != b) & (a >= 0) & (b >= 0)).any():
                return None
    return out


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("way", ["loaded", "computed", "transposed"])
def test_random_stores(workers, way):
    pattern, racy = np.indices(SHAPE, np.int32)[1] % 2, 0
    with Device(workers=workers) as device:
        patterns = device.tensor(np.stack([pattern, pattern, pattern * 2]))
        for seed in range(PROGRAMS):
            rng = random.Random(seed)
            table = random_table(rng, rng.randint(2, 5), way == "computed")
            out = device.zeros(SHAPE[:: -1 if way == "transposed" else 1], np.int32)
            out = out.T if way == "transposed" else out
            arguments = device.tensor(table), patterns, out, way == "computed"
            device.submit(store_listed, *arguments, blocks=len(table))
            expected = with_numpy(table, pattern)
            assert verdicts(device.wait) == ({"data-race"} if expected is None else set()), seed
            if expected is not None:
                np.testing.assert_array_equal(out.numpy(), expected)
            racy += expected is None
    assert PROGRAMS // 5 < racy < PROGRAMS * 4 // 5


@pl.kernel
def update_listed(rows: pl.In, x: pl.InOut):
    part = x[rows[pl.block_idx.x]]
    for _ in range(3):
        pl.store(part, pl.load(part) + 1)  # computed in GM
        pl.store(part, pl.transpose(pl.load(part)))  # stored from the chip


@pytest.mark.parametrize("rows", [(2, 0, 1), (2, 0, 2)])
def test_updates_in_place(device, rows):
    start = np.arange(3 * 32 * 32, dtype=np.float32).reshape(3, 32, 32)
    x = device.tensor(start)
    device.submit(update_listed, device.tensor(rows), x, blocks=3)
    assert verdicts(device.wait) == (set() if 1 in rows else {"data-race"})
    if 1 in rows:
        np.testing.assert_array_equal(x.numpy(), start.swapaxes(1, 2) + 3)
