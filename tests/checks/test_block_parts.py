"""The proof that blocks keep to their own parts, against running the indices in Python."""

import itertools
import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler.block_parts import private_slots, private_slots_in_block
from aicore_sim.compiler.pipeline import read_kernel, read_parts
from runtime.settings import load_settings
from tests.runtime.kernels import raises

HEAD = """
@pl.func
def read(x, row, column):
    pl.load(x, (row, column), (4, 8))

@pl.func
def write(x, row, column):
    pl.store(x, pl.full((4, 8), 1, x.dtype), (row, column))

@pl.kernel({options})
def kernel(x: pl.InOut, n: int):
    b, grid = pl.block_idx.x, pl.grid_dim.x
"""


@pytest.fixture
def is_private(module_from):
    def is_private(body, options=""):
        source = HEAD.format(options=options) + textwrap.indent(body, "    ")
        arguments = [TensorSpec(np.dtype(np.float32), (64, 64)), None]
        kernel = module_from(source).kernel
        program, _ = read_kernel(kernel, arguments, load_settings("a5", None, 0))
        return private_slots([program]) & 1

    return is_private


def blocks_meet(body, grid, n, lanes=1):
    accesses, code = [], compile(body, "body", "exec")
    for b, lane in itertools.product(range(grid), range(lanes)):
        barriers = []

        def note(writes, core=(b, lane), barriers=barriers):
            return lambda _, *at: accesses.append((core, len(barriers), writes, *at))

        names = {"x": None, "b": b, "grid": grid, "n": n, "read": note(False), "write": note(True)}
        language = SimpleNamespace(sync_all=lambda b=barriers: b.append(0), aiv_lane=lane)
        exec(code, names | {"pl": language})
    return any(
        p[0] != q[0] and p[1] == q[1] and (p[2] or q[2])
        for p, q in itertools.combinations(set(accesses), 2)
        if abs(p[3] - q[3]) < 4 and abs(p[4] - q[4]) < 8
    )


STEPS = """for _ in range(n):
    read(x, (b + 1) % grid * 4, 0)
    pl.sync_all()
    write(x, b * 4, 0)"""
# Barriers on different lines still pair up.
BRANCHES = """if b:
    pl.sync_all()
    write(x, b * 4, 0)
else:
    pl.sync_all()
    read(x, 4, 0)"""
STRIDED = "for t in range(b, 9, grid):\n    write(x, t // n * 4, t % n * 8)"


@pytest.mark.parametrize(
    ("apart", "meeting"),
    [
        ("write(x, b * 4, 0)", "write(x, b * 3, 0)"),
        (
            "read(x, 0, n + b * 8)\nwrite(x, 2, n + b * 8)",
            "read(x, 0, b * 8)\nwrite(x, 2, n + b * 8)",
        ),
        ("write(x, b // n * 4, b % n * 8)", "write(x, b // (n + 1) * 4, b % n * 8)"),
        (STRIDED, STRIDED.replace("grid", "grid - 1")),
        (STRIDED, STRIDED.replace("t % n", "b % n")),
        (
            "for k in range(0, 14, 4):\n    write(x, b * 16 + k, 0)",
            "for k in range(0, 17, 4):\n    write(x, b * 16 + k, 0)",
        ),
        (
            "for k in range(b * n, (b + 1) * n):\n    write(x, k * 4, 0)",
            "for k in range(b * n, (b + 1) * n + 1):\n    write(x, k * 4, 0)",
        ),
        (STEPS + "\n    pl.sync_all()", STEPS),
        (
            "write(x, b * 4, 0)\npl.sync_all()\nread(x, 0, 0)",
            BRANCHES,
        ),
    ],
)
def test_twins(is_private, apart, meeting):
    assert is_private(apart)
    assert not is_private(meeting)
    assert any(blocks_meet(meeting, grid, n) for grid in (2, 3, 5) for n in (2, 3))


def test_a_manual_kernel_gets_no_order_from_its_barriers(is_private):
    assert is_private("write(x, b * 4, 0)", 'sync="manual"')
    assert not is_private(STEPS + "\n    pl.sync_all()", 'sync="manual"')


def test_a_partial_tile_is_no_larger_than_its_shape(is_private):
    body = "pl.store(x, pl.load(x, (b * 4, 0), (4, 8), valid=(min(4, n - b * 4), 8)), (b * 4, 0))"
    assert is_private(body)
    assert not is_private(body.replace("(4, 8)", "(5, 8)"))


def random_body(rng, lanes=False):
    owner, loop = rng.choice(
        [
            ("b", "for t in range(1):"),
            ("t", "for t in range(b, 7, grid):"),
            ("t", "for t in range(b, 7, 2):"),
            ("t", "for t in range(b * n, (b + 1) * n):"),
        ]
    )
    inner = rng.choice(["range(1)", "range(2)", "range(0, 6, 4)", "range(n)", "range(1, -1, -1)"])

    def place():
        row = rng.choice([owner] * 3 + [f"{owner} // n", f"{owner} // 2", "0", f"(9 - {owner})"])
        column = rng.choice(["0", "0", f"{owner} % n", f"{owner} % 2", owner])
        down = rng.choice(["4", "4", "8", "8", "3", "n", "4 * n"])
        extra = rng.choice(["0", "0", "0", "k", "4 * k", "n", "4", "-k"])
        if lanes:
            down = rng.choice(["8", "8", "16", down])
            extra += f" + pl.aiv_lane * {rng.choice(['4', '4', '8', '3', '0', 'n'])}"
        return f"{row} * {down} + {extra}, {column} * {rng.choice([8, 8, 8, 7])}"

    places = [place(), place()]
    lines = [f"write(x, {places[0]})"]
    for _ in range(rng.randint(0, 3)):
        access = f"{rng.choice(['read', 'write'])}(x, {rng.choice(places)})"
        lines.append(rng.choice([access, access, "pl.sync_all()", "if b % 2: pl.sync_all()"]))
    return f"{loop}\n    for k in {inner}:\n" + textwrap.indent("\n".join(lines), " " * 8)


def test_random_kernels(is_private):
    proven = 0
    for seed in range(400):
        body = random_body(random.Random(seed))
        if is_private(body):
            proven += 1
            assert not any(blocks_meet(body, grid, n) for grid in (2, 5) for n in (1, 2, 3, 6)), (
                body
            )
    assert 60 < proven < 250


def test_random_mix_tasks(module_from):
    proven, arguments = 0, [TensorSpec(np.dtype(np.float32), (64, 64)), None]
    for seed in range(500):
        body = random_body(random.Random(seed), lanes=True)
        kernel = module_from(HEAD.format(options="") + textwrap.indent(body, "    ")).kernel
        task, settings = pl.mix(aiv0=kernel, aiv1=kernel), load_settings("a5", None, 0)
        programs = list(read_parts(task, arguments, settings)[0].values())
        if private_slots_in_block(programs) & 1:
            proven += 1
            launches = itertools.product((1, 3) if private_slots(programs) & 1 else (1,), (1, 2, 6))
            assert not any(blocks_meet(body, grid, n, lanes=2) for grid, n in launches), body
    assert 30 < proven < 200


@pl.kernel
def shift(x: pl.In, out: pl.Out):
    pl.store(out[pl.block_idx.x], pl.load(x[pl.block_idx.x]) + 1)


def test_arguments_that_overlap_are_still_checked(device):
    x = device.zeros((8, 16))
    device.wait()
    before = device._connection.history.access_count
    device.submit(shift, x[:4], x[4:], blocks=4)
    device.wait()
    assert device._connection.history.access_count == before
    device.submit(shift, x[:4], x[1:], blocks=4)
    with raises("data-race"):
        device.wait()
