"""`pipe-hazard`, and waits for flags that are never set."""

import re

import numpy as np
import pytest

from aicore_sim import hazard_abi
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from orchestrator import Device, RingsideError
from runtime.settings import load_settings

CUBE = 'core="aic", sync="manual"'


def test_vector_padding_and_a_scalar_write_need_a_flag_and_not_a_vector_barrier(twins):
    body = """
        row = pl.buffer((1, 16), np.float32)
        row[...] = pl.load(x[0, :16], valid=10)
        order(MTE2, V)
        row[...] = pl.fill_pad(pl.with_valid(row, (1, 10)), 0)
        pl.pipe_barrier(V)
        order(V, S)  # fix
        row[0, 12] = -np.inf
        order(S, MTE3)
        pl.store(y[0], row)
    """
    twins(
        body,
        "pipe-hazard",
        "its S pipe writes `row[0, 12]`, which V may still be writing",
        "`pl.set_flag(pl.Pipe.V, pl.Pipe.S, 0)` and `pl.wait_flag(pl.Pipe.V, pl.Pipe.S, 0)`",
        "pl.fill_pad(pl.with_valid",
        "row[0, 12] = -np.inf",
    )


CASES = {
    "use of a value": (
        "a = pl.load(x)\norder(MTE2, V)  # fix\nb = a + 1",
        "V pipe reads the tile `a`, which MTE2 may still be writing",
    ),
    "a line that runs again": (
        "for i in range(2):\n a = pl.load(x[i])\n order(MTE2, V)\n b = a + 1\n"
        " order(V, MTE2)  # fix",
        "MTE2 pipe writes the tile `a`, which V may still be reading",
    ),
    "a flag set too early": (
        "pl.set_flag(MTE2, V, 1)\na = pl.load(x)\npl.wait_flag(MTE2, V, 1)\n"
        "pl.pipe_barrier(ALL)  # fix\nb = a + 1",
        "pl.Pipe.MTE2, pl.Pipe.V, 0",
    ),
    "order through a third pipe": (
        "a = pl.load(x)\norder(MTE2, S)  # fix\norder(S, MTE3)\npl.store(y, a)",
        "MTE3 pipe reads the tile `a`",
    ),
    "a value from either branch": (
        "if x[0, 0] > 0:\n a = pl.load(x[0])\nelse:\n a = pl.load(x[1])\n"
        "order(MTE2, MTE3)  # fix\npl.store(y[0], a)",
        "which MTE2 may still be writing",
    ),
    "a value loaded one turn ahead": (
        "a = pl.load(x[0])\nfor i in range(3):\n order(MTE2, MTE3)  # fix\n"
        " ahead = pl.load(x[i + 1])\n pl.store(y[i], a)\n order(MTE3, MTE2)\n a = ahead",
        "MTE3 pipe reads the tile `a`",
    ),
    "buffers placed over each other": (
        "a = pl.buffer((4, 8), np.float32, at=0)\nb = pl.buffer((2, 2, 16), np.int16, at=64)\n"
        "a[...] = pl.load(x[:4, :8])\nb[1] = 0\norder(MTE2, V)  # fix\nb[0, 1:] = 0",
        "writes `b[0, 1, 0]`, which MTE2 may still be writing as `a`",
    ),
    "columns side by side": (
        "a = pl.buffer((8, 32), np.float32)\na[:, :8] = pl.load(x[:8, :8])\na[:, 8:] = 0\n"
        "b = pl.extract(a, (1, 9), (2, 2))\norder(MTE2, V)  # fix\n"
        "b = pl.extract(a, (3, 7), (2, 2))",
        "reads `a[3, 7]`",
    ),
    "a load of what was stored": (
        "a = pl.load(x[:4, :4])\norder(MTE2, MTE3)\npl.store(y[8:, 8:], a)\n"
        "b = pl.load(y[8:12, 12:])\norder(MTE3, MTE2)  # fix\nc = pl.load(y.T[9::2, 10:14])",
        "MTE2 pipe reads `y[10, 9]`, which MTE3 may still be writing",
    ),
    "a store over what is being loaded": (
        "a = pl.load(x[3])\nb = pl.full((4, 8), 1, np.float32)\norder(V, MTE3)\n"
        "order(MTE2, MTE3)  # fix\npl.store(x, b)",
        "MTE3 pipe writes `x[3, 0]`, which MTE2 may still be reading",
    ),
    "a scalar read of what was stored": (
        "b = pl.full((1, 8), 1, np.float32)\norder(V, MTE3)\npl.store(x, b)\n"
        "order(MTE3, S)  # fix\nc = x[0, 7]",
        "S pipe reads `x[0, 7]`",
    ),
    "a scattered row": (
        "i = pl.full((1, 1), 5, np.int32)\npl.scatter(x, pl.full((1, 32), 1, np.float32), i)\n"
        "a = pl.load(x[4])\norder(V, MTE2)  # fix\nb = pl.load(x[5, 8:])",
        "MTE2 pipe reads `x[5, 8]`, which V may still be writing",
    ),
    "a flag set twice": (
        "pl.set_flag(V, S, 3)\npl.wait_flag(V, S, 3)  # fix\npl.set_flag(V, S, 1 + 2)\n"
        "pl.wait_flag(V, S, 3)",
        "flag 3 from V to S, which is set already",
    ),
    "a flag left set": (
        "pl.set_flag(V, S, 3)\nif x[0, 1] > 0:\n pl.wait_flag(V, S, 3)  # fix\n return\n"
        "pl.wait_flag(V, S, 3)",
        "Add `pl.wait_flag(pl.Pipe.V, pl.Pipe.S, 3)` before it returns",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_twins(twins, verdict, unchecked_device, case):
    body, words = CASES[case]
    twins(body, "pipe-hazard", words)
    assert verdict(re.sub(r"\S.*# fix", "pass", body), on=unchecked_device) is None


def test_an_ordinary_kernel_gets_none_of_these_checks(kernel_from):
    kernel = kernel_from("pl.store(y, pl.load(x) + 1)\ny[0, 0] = x[0, 0]", "")
    spec = TensorSpec(np.dtype(np.float32), (8, 8))
    code = compile_kernel(kernel, [spec, spec], load_settings()).code
    assert b"core_fail" in code
    assert not [service for service in hazard_abi.SERVICES if service.encode() in code]


def test_only_the_path_that_is_taken_counts(verdict):
    body = "a = pl.load(x)\nif x[0, {}] > 0:\n order(MTE2, V)\nb = a + 1"
    assert verdict(body.format(1)) is None
    assert verdict(body.format(0)).kind == "pipe-hazard"


def test_a_product_orders_its_own_moves_but_not_the_loads(twins):
    body = """
        for i in range(2):
            a = pl.load(x)
            order(MTE2, MTE1)  # fix
            product = a @ a
            order(M, FIX)
            pl.store(y, product)
            order(FIX, MTE2)
    """
    twins(body, "pipe-hazard", "its MTE1 pipe reads the tile `a`", options=CUBE)


def test_the_suggested_lines_repair_a_kernel_whose_first_ids_are_taken(verdict):
    body = "pl.set_flag(MTE2, V, 0)\na = pl.load(x)\n{}\nb = a + 1\npl.wait_flag(MTE2, V, 0)"
    lines = re.findall(r"`(pl\.\w+_flag.*?)`", verdict(body.format("")).message)
    assert verdict(body.format("\n".join(lines))) is None


def test_two_arguments_that_are_one_buffer(device, kernel_from):
    kernel = kernel_from("a = pl.load(x)\norder(MTE2, MTE3)\npl.store(y, a)\nb = pl.load(x)")
    whole = device.zeros((8, 16), np.float32)
    device.submit(kernel, whole[:, 0::2], whole[:, 1::2])
    device.wait()
    device.submit(kernel, whole[:4, 2:10], whole[3:7, 8:])
    with pytest.raises(RingsideError, match=r"reads `x\[3, 6\]`.*writing as `y`"):
        device.wait()


def test_an_old_access_is_remembered_through_many_others(twins):
    body = """
        slots = pl.buffer((300, 1, 8), np.float32)
        slots[299] = pl.load(x[0, :8])
        for i in range(5000):
            slots[i * 7 % 299] = pl.load(x[1, :8])
        order(MTE2, V)  # fix
        a = slots[299] + 1
    """
    twins(body, "pipe-hazard", "`slots[299, 0, 0]`", "slots[299] = pl.load")


@pytest.mark.parametrize("line", [0, 1])
def test_either_line_can_allow_it(verdict, line):
    lines = ["a = pl.load(x)", "b = a + 1"]
    lines[line] += "  # ringside: allow(pipe-hazard)"
    assert verdict("\n".join(lines)) is None


@pytest.mark.parametrize("checks", ["all", "bounds"])
def test_one_wait_too_many_is_a_deadlock(twins, device, unchecked_device, checks):
    body = """
        for i in range(2):
            pl.set_flag(MTE3, V, i)
        pl.wait_flag(MTE3, V, 1)
        pl.set_flag(MTE3, V, 1)  # fix
        for i in range(2):
            pl.wait_flag(MTE3, V, i)
    """
    words = "on core aiv", "its V pipe waits for flag 1 from MTE3", "pl.wait_flag(MTE3, V, i)"
    twins(body, "deadlock", *words, on=device if checks == "all" else unchecked_device)


def test_a_failed_kernel_leaves_nothing_behind_and_reports_never_vary(verdict):
    faulty = "pl.set_flag(V, S, 0)\nx[0, pl.block_idx.x * 16] = 1\na = pl.load(y)\nb = a + 1"
    with Device(workers=1) as device:
        reports = {verdict(faulty, on=device, blocks=2).message.split("\n")[0] for _ in range(3)}
        assert len(reports) == 1
        assert verdict("order(V, S)\na = pl.load(x)", on=device, blocks=4) is None


@pytest.mark.parametrize("number", ["3", "pl.block_idx.x"])
def test_a_wait_may_come_before_its_set_while_its_pipe_is_idle(verdict, twins, number):
    wait, load = f"pl.wait_flag(MTE2, V, {number})\n", "a = pl.load(x)\n"
    signal, use = f"pl.set_flag(MTE2, V, {number})  # fix\n", "b = a + 1\n"
    another = "pl.set_flag(MTE2, V, 7)\npl.wait_flag(MTE2, V, 7)\n"
    twins(wait + load + signal + use, "deadlock", wait.strip())
    twins(wait + load + signal + another + use, "deadlock", wait.strip())
    assert verdict(wait + signal + load + use).kind == "pipe-hazard"


@pytest.mark.parametrize(
    "body",
    [
        "pl.wait_flag(V, S, 0)\npl.set_flag(V, S, 0)",
        "pl.wait_flag(MTE2, V, 0)\npl.pipe_barrier(ALL)\npl.set_flag(MTE2, V, 0)",
        "pl.wait_flag(MTE2, V, 0)\npl.wait_flag(V, MTE2, 0)\n"
        "pl.set_flag(MTE2, V, 0)\npl.set_flag(V, MTE2, 0)",
    ],
)
def test_a_set_that_its_own_wait_holds_up_never_comes(verdict, body):
    assert verdict(body).kind == "deadlock"
