"""Kernels as CUDA's users write them. Each gives numpy's result, and needs every line of order."""

import inspect
import re

import numpy as np
import pytest

from aicore_sim import lang as pl
from tests.runtime.kernels import raises

THREADS, EMPTY = 128, -1
AGGREGATE, PREFIX = 1, 2
RNG = np.random.default_rng(0)


@pl.simt
def look_back_scan(x: pl.In, out: pl.Out, states: pl.InOut, sums: pl.InOut, tickets: pl.InOut):
    staged, common = pl.shared_array((2, THREADS), np.int32), pl.shared_array(2, np.int32)
    t = pl.thread_idx.x
    if t == 0:
        common[0] = pl.atomic_add(tickets, 0, 1)
    pl.syncthreads()
    tile, side, step = common[0], 0, 1
    i = tile * THREADS + t
    staged[0, t] = x[i] if i < len(x) else 0
    while step < THREADS:
        pl.syncthreads()
        staged[1 - side, t] = staged[side, t] + (staged[side, t - step] if t >= step else 0)
        side, step = 1 - side, 2 * step
    if t == THREADS - 1:
        sums[tile, 0] = staged[side, t]
        pl.threadfence()  # missed only on a run where another block takes this sum
        pl.atomic_exch(states, tile, AGGREGATE)
        before = np.int32(0)
        for other in range(tile - 1, -1, -1):
            state = np.int32(0)
            while state == 0:
                state = pl.atomic_add(states, other, 0)
            before += sums[other, state - 1]
            if state == PREFIX:
                break
        sums[tile, 1] = before + staged[side, t]
        pl.threadfence()
        pl.atomic_exch(states, tile, PREFIX)
        common[1] = before
    pl.syncthreads()
    if i < len(x):
        out[i] = common[1] + staged[side, t]


def scans(dev, kernel):
    x, blocks = RNG.integers(-9, 9, 40 * THREADS - 5, np.int32), 40
    out, sums = dev.empty(x.shape, np.int32), dev.empty((blocks, 2), np.int32)
    states, tickets = dev.zeros(blocks, np.int32), dev.zeros(1, np.int32)
    dev.submit(kernel, dev.tensor(x), out, states, sums, tickets, blocks=blocks, threads=THREADS)
    assert (out.numpy() == x.cumsum()).all()


@pl.simt
def bitonic_sort(x: pl.InOut):
    keys, t = pl.shared_array(THREADS, x.dtype), pl.thread_idx.x
    keys[t] = x[pl.block_idx.x, t]
    pl.syncthreads()
    size = 2
    while size <= THREADS:
        distance = size // 2
        while distance > 0:
            other = t ^ distance
            if other > t and (keys[t] > keys[other]) == (t & size == 0):
                keys[t], keys[other] = keys[other], keys[t]
            pl.syncthreads()
            distance //= 2
        size *= 2
    x[pl.block_idx.x, t] = keys[t]


def sorts(dev, kernel):
    for dtype in (np.int8, np.float16, np.float32, np.int64):
        x = RNG.uniform(-99, 99, (3, THREADS)).astype(dtype)
        keys = dev.tensor(x)
        dev.submit(kernel, keys, blocks=3, threads=THREADS)
        assert (keys.numpy() == np.sort(x)).all()


@pl.simt
def last_block_done(x: pl.In, parts: pl.InOut, count: pl.InOut, total: pl.Out):
    is_last, t = pl.shared_array(1, np.bool_), pl.thread_idx.x
    parts[pl.block_idx.x, t] = x[pl.block_idx.x, t] * 2
    pl.threadfence()
    pl.syncthreads()
    if t == 0:
        is_last[0] = pl.atomic_inc(count, 0, pl.grid_dim.x) == pl.grid_dim.x - 1
    pl.syncthreads()
    if is_last[0]:
        column = 0
        for block in range(pl.grid_dim.x):
            column += parts[block, t]
        total[t] = column
        if t == 0:
            count[0] = 0


def sums_in_the_last_block(dev, kernel):
    x = RNG.integers(0, 9, (30, THREADS), np.int32)
    count, total = dev.zeros(1, np.uint32), dev.empty(THREADS, np.int32)
    for _ in range(2):
        parts = dev.empty(x.shape, np.int32)
        dev.submit(kernel, dev.tensor(x), parts, count, total, blocks=30, threads=THREADS)
        assert (total.numpy() == 2 * x.sum(0)).all()


@pl.simt
def last_warp_done(x: pl.In, total: pl.Out):
    warps, t = THREADS // pl.warp_size, pl.thread_idx.x
    parts, count = pl.shared_array(warps, np.int32), pl.shared_array(1, np.int32)
    if t == THREADS - 1:
        count[0] = 0
    pl.syncthreads()
    part = pl.reduce_add(x[t])
    if pl.lane_id == 0:
        parts[t // pl.warp_size] = part
        pl.threadfence_block()
        if pl.atomic_add(count, 0, 1) == warps - 1:
            whole, count[0] = 0, 0
            for warp in range(warps):
                whole += parts[warp]
            total[0] = whole


def sums_in_the_last_warp(dev, kernel):
    x, total = RNG.integers(0, 9, THREADS, np.int32), dev.empty(1, np.int32)
    dev.submit(kernel, dev.tensor(x), total, threads=THREADS)
    assert total.item() == x.sum()


@pl.simt
def count_keys(x: pl.In, keys: pl.InOut, counts: pl.InOut, firsts: pl.Out):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    key = x[i]
    slot = np.uint32(key) * np.uint32(2654435761) % len(keys)
    while True:
        found = pl.atomic_cas(keys, slot, EMPTY, key)
        if found == EMPTY:
            firsts[slot] = i
        elif found != key:
            slot = (slot + 1) % len(keys)
            continue
        pl.atomic_add(counts, slot, 1)
        return


def fills_a_hash_table(dev, kernel):
    x = RNG.integers(0, 900, 20 * THREADS, np.int32) * 7
    keys, counts = dev.tensor(np.full(1021, EMPTY, np.int32)), dev.zeros(1021, np.int32)
    firsts = dev.zeros(1021, np.int32)
    dev.submit(kernel, dev.tensor(x), keys, counts, firsts, blocks=20, threads=THREADS)
    used = np.flatnonzero(keys.numpy() != EMPTY)
    assert (x[firsts.numpy()[used]] == keys.numpy()[used]).all()
    assert (np.sort(keys.numpy()[used].repeat(counts.numpy()[used])) == np.sort(x)).all()


@pl.simt
def compact(x: pl.In, out: pl.Out, count: pl.InOut):
    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    if i < len(x) and x[i] > 0:
        here, first = pl.activemask(), 0
        leader = pl.ffs(here) - 1
        if pl.lane_id == leader:
            first = pl.atomic_add(count, 0, pl.popc(here))
        out[pl.shfl(first, leader) + pl.popc(here & pl.lanemask_lt())] = x[i]


def compacts(dev, kernel):
    x = RNG.standard_normal(20 * THREADS - 9).astype(np.float32)
    out, count = dev.empty(x.shape), dev.zeros(1, np.int32)
    dev.submit(kernel, dev.tensor(x), out, count, blocks=20, threads=THREADS)
    assert (np.sort(out[: count.item()].numpy()) == np.sort(x[x > 0])).all()


@pl.simt
def stencil(x: pl.In, out: pl.Out):
    tile, tx, ty = pl.shared_array((10, 14), x.dtype), pl.thread_idx.x, pl.thread_idx.y
    top, left = pl.block_idx.y * 8, pl.block_idx.x * 12
    for i in range(ty, 10, 8):
        for j in range(tx, 14, 12):
            row, column = top + i - 1, left + j - 1
            tile[i, j] = x[row, column] if 0 <= row < len(x) and 0 <= column < x.shape[1] else 0
    pl.syncthreads()
    if top + ty < len(x) and left + tx < x.shape[1]:
        near = tile[ty : ty + 3, tx : tx + 3]
        out[top + ty, left + tx] = near[0, 1] + near[2, 1] + near[1, 0] + near[1, 2]


def applies_a_stencil(dev, kernel):
    for dtype in (np.uint8, np.float32, np.int64):
        x, out = RNG.integers(0, 60, (21, 50)).astype(dtype), dev.empty((50, 21), dtype).T
        dev.submit(kernel, dev.tensor(x), out, blocks=(5, 3), threads=(12, 8))
        x = np.pad(x, 1)
        assert (out.numpy() == x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]).all()


@pl.simt
def add_under_locks(x: pl.In, locks: pl.InOut, totals: pl.InOut):
    value, waiting = x[pl.block_idx.x, pl.thread_idx.x], True
    while waiting:
        if pl.atomic_cas(locks, value % 4, 0, 1) == 0:
            totals[value % 4] += value
            pl.threadfence()
            pl.atomic_exch(locks, value % 4, 0)
            waiting = False


def takes_locks(dev, kernel):
    for shape in ((4, THREADS), (30, 1)):
        x, totals = RNG.integers(0, 99, shape, np.int32), dev.zeros(4, np.int32)
        locks = dev.zeros(4, np.int32)
        dev.submit(kernel, dev.tensor(x), locks, totals, blocks=shape[0], threads=shape[1])
        assert (totals.numpy() == np.bincount(x.ravel() % 4, x.ravel())).all()


@pl.simt
def ring_between_warps(x: pl.In, out: pl.Out):
    slots, counts = pl.shared_array((2, pl.warp_size), x.dtype), pl.shared_array(2, np.int32)
    role, lane = pl.thread_idx.x // pl.warp_size, pl.lane_id
    if lane == 0:
        counts[1 - role] = 0
    pl.syncthreads()
    for row in range(len(x)):
        while pl.atomic_add(counts, 1 - role, 0) < (row - 1 if role else row + 1):
            pass
        if role:
            slots[row % 2, lane] = x[row, lane]
        else:
            out[row, lane] = slots[row % 2, lane ^ 1]
        pl.threadfence_block()
        if lane == 0:
            pl.atomic_add(counts, role, 1)


def passes_rows_between_warps(dev, kernel):
    lanes = dev.chip.warp_size
    x, out = RNG.random((200, lanes), np.float32), dev.empty((200, lanes))
    dev.submit(kernel, dev.tensor(x), out, threads=2 * lanes)
    assert (out.numpy() == x[:, np.arange(lanes) ^ 1]).all()


@pl.simt
def mark_reached(edges: pl.In, reached: pl.Out):
    for k in range(edges.shape[2]):
        node = edges[pl.block_idx.x, pl.thread_idx.x, k]
        reached[node] = node % 100 + 1


def marks_with_duplicates(dev, kernel):
    for dtype, count in ((np.int8, 3000), (np.int32, 50), (np.int32, 9000)):
        edges, reached = RNG.integers(0, count, (20, THREADS, 3)), dev.zeros(count, dtype)
        for _ in range(2):
            dev.submit(kernel, dev.tensor(edges), reached, blocks=20, threads=THREADS)
        assert (np.flatnonzero(reached.numpy()) == np.unique(edges)).all()


USES = {
    look_back_scan: scans,
    bitonic_sort: sorts,
    last_block_done: sums_in_the_last_block,
    last_warp_done: sums_in_the_last_warp,
    count_keys: fills_a_hash_table,
    compact: compacts,
    stencil: applies_a_stencil,
    add_under_locks: takes_locks,
    ring_between_warps: passes_rows_between_warps,
    mark_reached: marks_with_duplicates,
}


@pytest.mark.parametrize("kernel", USES, ids=lambda kernel: kernel.name)
def test_the_result_is_numpys(chip, kernel):
    USES[kernel](chip, kernel)


def mutants():
    for kernel in USES:
        source = inspect.getsource(kernel.function)
        lines = re.finditer(r"pl\.(syncthreads|threadfence\w*)\(\)$", source, re.MULTILINE)
        for number, line in enumerate(lines):
            mutant = source[: line.start()] + "pass" + source[line.end() :]
            yield pytest.param(kernel, mutant, id=f"{kernel.name}-{number}-{line[1]}")


@pytest.mark.parametrize(("kernel", "source"), list(mutants()))
def test_each_barrier_and_fence_is_needed(device, module_from, kernel, source):
    constants = f"THREADS, AGGREGATE, PREFIX = {THREADS, AGGREGATE, PREFIX}\n"
    with raises("data-race"):
        USES[kernel](device, getattr(module_from(constants + source), kernel.name))
