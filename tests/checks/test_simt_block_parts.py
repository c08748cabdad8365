"""The proof that SIMT blocks keep to their own parts, against running the indices in Python."""

import itertools
import random

import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler.block_parts import private_slots
from aicore_sim.compiler.pipeline import read_kernel
from runtime.settings import load_settings
from tests.runtime.kernels import raises

SOURCE = """
@pl.simt
def kernel(x: pl.InOut, n: int):
    bx, by, gx, gy = pl.block_idx.x, pl.block_idx.y, pl.grid_dim.x, pl.grid_dim.y
    tx, ty, nx, ny = pl.thread_idx.x, pl.thread_idx.y, pl.block_dim.x, pl.block_dim.y
    for k in range({}):
        x[{}] = x[{}]
"""
I, J = "(bx * nx + tx)", "(by * ny + ty)"  # noqa: E741
LOOPS = ["2", "3", "n", f"{I}, 40, gx * nx", f"{I}, 40, gx", "bx, 9, gx", f"{J}, 40, gx * ny"]
INDICES = [I, I, J, "bx", "by", "k", "k", f"2 * {I} + k", f"{I} * n + k", f"n - {I}", f"{I} + ty"]
INDICES += ["bx * 2 + tx", "bx * nx + ty", f"{I} + 1", "by * gx + bx", f"{I} // 2", "0"]


def axes_that_meet(loop, written, read, n):
    """Those on which two blocks differ, if one writes what the other touches."""
    gx, gy, nx, ny = 3, 2, 3, 4
    code = compile(f"for k in range({loop}): add(({written}), ({read}))", "", "exec")
    writes, touches = {}, {}
    for bx, by, tx, ty in np.ndindex(gx, gy, nx, ny):  # noqa: B007

        def add(written, read, block=(bx, by)):
            writes.setdefault(block, set()).add(written)
            touches.setdefault(block, set()).update((written, read))

        exec(code, dict(locals()))
    pairs = [(p, q) for p, q in itertools.permutations(writes, 2) if writes[p] & touches[q]]
    return {axis for p, q in pairs for axis in (0, 1) if p[axis] != q[axis]}


def test_random_kernels(module_from):
    proven, settings = 0, load_settings("a5", None, 0)
    for seed in range(300):
        pick = random.Random(seed).choice
        written, other = (f"{pick(INDICES)}, {pick(INDICES)}" for _ in "xy")
        parts = pick(LOOPS), written, pick([written, written, other])
        kernel = module_from(SOURCE.format(*parts)).kernel
        program, _ = read_kernel(kernel, [TensorSpec(np.dtype(np.int8), (9, 9)), None], settings)
        if apart := {axis for axis in (0, 1) if private_slots([program], axis) & 1}:
            proven += 1
            assert not any(apart & axes_that_meet(*parts, n) for n in (-1, 2)), parts
    assert 60 < proven < 200


@pl.simt
def number(out: pl.Out):
    first = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x
    for i in range(first, len(out), pl.grid_dim.x * pl.block_dim.x):
        out[i] = pl.block_idx.y + pl.block_idx.z


@pl.simt
def mark(index: pl.In, out: pl.Out, value: int, other: pl.Const):
    out[index[pl.block_idx.x, pl.thread_idx.x]] = value
    if other:
        out[index[pl.block_idx.x, pl.thread_idx.x]] = 7


def logs(device, *arguments, **launch):
    device.wait()
    before = device._connection.history.access_count
    device.submit(*arguments, **launch)
    device.wait()
    return device._connection.history.access_count != before


@pytest.mark.parametrize("blocks", [(3, 2), (3, 1, 2), (1, 2)])
def test_only_the_axes_that_are_proven_go_unchecked(device, blocks):
    assert not logs(device, number, device.empty(1000), blocks=3, threads=40)
    with raises("data-race"):
        logs(device, number, device.empty(1000), blocks=blocks, threads=40)


@pytest.mark.parametrize("shape", [(1, 64), (64, 1)])
def test_stores_of_one_value_go_unchecked(device, shape):
    index, out = device.zeros(shape, np.int32), device.zeros(1, np.int32)
    assert not logs(device, mark, index, out, 5, False, blocks=shape[0], threads=shape[1])
    with raises("data-race"):
        logs(device, mark, index, out, 5, True, blocks=shape[0], threads=shape[1])
