"""Kernels whose author orders the pipes."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir
from aicore_sim.compiler.memory_plan import place_tiles
from aicore_sim.compiler.pipeline import read_kernel
from orchestrator import RingsideError
from orchestrator.examples import double_buffer
from runtime.settings import load_settings

A5 = load_settings()
P = pl.Pipe


def placed_operations(kernel, *shapes):
    specs = [TensorSpec(np.dtype(np.float32), shape) for shape in shapes]
    program, _ = read_kernel(kernel, specs, A5)
    place_tiles(program, A5.chip)
    return list(ir.operations(program.body))


def test_the_example(device):
    double_buffer.main(device)


def test_each_line_of_the_example_is_one_operation_on_its_pipe():
    ops = placed_operations(double_buffer.double_rows, (64, 128), (64, 128))
    on_tiles = [op for op in ops if op.reads or op.writes]
    assert [op.pipe for op in on_tiles] == [P.MTE2, P.V, P.MTE3]
    assert [[each.buffer.slot.name for each in op.reads] for op in on_tiles] == [
        [],
        ["loaded"],
        ["doubled"],
    ]
    assert [op.writes.buffer.slot.name for op in on_tiles[:2]] == ["loaded", "doubled"]
    waits = [op for op in ops if op.instruction.mnemonic == "WAIT_FLAG"]
    assert [op.pipe for op in waits] == [P.MTE2, P.V, P.V, P.MTE3, P.MTE2, P.V]


@pytest.mark.parametrize(("sync", "addresses"), [("manual", 3), ("auto", 1)])
def test_values_share_no_storage_in_a_manual_kernel(sync, addresses):
    @pl.kernel(sync=sync)
    def chain(x: pl.In):
        pl.exp(pl.load(x) + 1)

    ops = placed_operations(chain, (8, 8))
    assert len({op.writes.address for op in ops if op.writes}) == addresses


def test_a_cube_pipeline(run):
    @pl.kernel(core="aic", sync="manual")
    def product(a: pl.In, b: pl.In, out: pl.Out):
        staged = pl.buffer((2, 32, 32), np.float16)
        left = pl.buffer((32, 32), np.float16, memory="L0A")
        right = pl.buffer((32, 32), np.float16, memory="L0B")
        total = pl.buffer((32, 32), np.float32, memory="L0C")
        for k in range(2):
            staged[0] = pl.load(a, at=(0, k * 32), shape=(32, 32))
            staged[1] = pl.load(b, at=(k * 32, 0), shape=(32, 32))
            pl.set_flag(P.MTE2, P.MTE1, 0)
            pl.wait_flag(P.MTE2, P.MTE1, 0)
            left[...] = staged[0]
            right[...] = staged[1]
            pl.set_flag(P.MTE1, P.M, 0)
            pl.wait_flag(P.MTE1, P.M, 0)
            if k == 0:
                total[...] = left @ right
            else:
                total[...] = pl.matmul(left, right, acc=total)
            pl.pipe_barrier(P.ALL)
        pl.store(out, total)

    a, b = np.random.default_rng(0).integers(-4, 5, (2, 64, 64)).astype(np.float16)
    out = run(product, a[:32], b[:, :32], np.zeros((32, 32), np.float32))[2]
    np.testing.assert_array_equal(out, a[:32].astype(np.float32) @ b[:, :32])


def test_dcci_publishes_a_scalar_store(run):
    @pl.kernel(sync="manual")
    def count(out: pl.InOut):
        out[0] += 42
        pl.dcci(out[:1])

    assert run(count, np.ones(1, np.int32))[0].tolist() == [43]


@pytest.mark.parametrize(
    ("sync", "line", "kind", "message"),
    [
        ("auto", "pl.pipe_barrier(pl.Pipe.V)", "compile", 'sync="manual"'),
        ("manual", "pl.set_flag(pl.Pipe.V, pl.Pipe.S, 8)", "compile", "ids 0 to 7"),
        ("manual", "pl.set_flag(pl.Pipe.V, pl.Pipe.S, n)", "out-of-bounds", "this one has -1"),
        ("manual", "pl.wait_flag(pl.Pipe.V, pl.Pipe.V, 0)", "compile", "two different pipes"),
        ("manual", "pl.set_flag(pl.Pipe.M, pl.Pipe.V, 0)", "compile", "not pl.Pipe.M"),
        ("manual", "pl.set_flag(pl.Pipe.V, pl.Pipe.ALL, 0)", "compile", "not pl.Pipe.ALL"),
        ("manual", "pl.pipe_barrier('V')", "compile", "must be one of pl.Pipe.S"),
        ("manual", "pl.dcci(n)", "compile", "takes a tensor"),
        ("by hand", "pass", "compile", "`sync` must be"),
    ],
)
def test_misuse_is_named(run, module_from, sync, line, kind, message):
    source = f"""
    @pl.kernel(sync={sync!r})
    def kernel(n: int):
        {line}
    """
    with pytest.raises(RingsideError, match=message) as error:
        run(module_from(source).kernel, -1)
    assert error.value.kind == kind
