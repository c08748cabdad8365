import importlib

import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel
from orchestrator import Device, RingsideError, cli
from orchestrator.testing import MismatchError, expect_error
from runtime.settings import load_settings


@pl.kernel
def plain(out: pl.Out):
    out[0] = 1


@pl.simt
def threaded(out: pl.Out):
    own, shared = pl.local_array(3, np.float32), pl.shared_array(8, np.float32)
    own[0] = shared[0] = 1
    out[0] = own[0] * shared[0]


@pl.func
def spread(out, rows):
    pl.scatter(out, pl.full((rows, 256), 1, "float32"), pl.full((rows, 256), 0, "int32"), "elem")


@pl.kernel
def through_helper(out: pl.Out, rows: pl.Const = 1):
    spread(out, rows)


def outcome(dev, kernel, *constants):
    out = dev.zeros(1)
    try:
        dev.submit(kernel, out, *constants, threads=1 if kernel.is_simt else None)
        return "ran" if out.item() == 1 else "wrong"
    except RingsideError as error:
        return error.kind


@pytest.mark.parametrize(
    ("faults", "outcomes"),
    [
        ({}, "ran ran ran"),
        ({"code_offset": 48}, "ran ran ran"),
        ({"code_offset": 4}, "ran simt-misaligned simt-misaligned"),
        ({"code_offset": 2}, "simt-misaligned simt-misaligned simt-misaligned"),
        ({"dispatcher_tlvs": False}, "ran simt-launch simt-launch"),
        ({"dispatcher_vf_type": 2, "dynamic_ub_bytes": 248 << 10}, "ran simt-launch simt-launch"),
        ({"dispatcher_vf_type": 3}, "simt-launch ran simt-launch"),
        ({"dynamic_ub_bytes": (216 << 10) + 1}, "simt-launch simt-launch simt-launch"),
        ({"skip_simt_context": True}, "ran simt-context simt-context"),
        ({"skip_simt_context": True, "hang_like_hardware": True}, "ran timeout timeout"),
    ],
)
def test_each_fault_hits_the_kernels_that_it_would_on_the_chip(faults, outcomes):
    with Device(faults=faults, task_timeout=0.05) as dev:
        assert [outcome(dev, k) for k in (plain, threaded, through_helper)] == outcomes.split()


def test_simt_code_lowers_the_ub_budget(device):
    assert outcome(device, through_helper, 108) == "ran"
    with pytest.raises(RingsideError, match=r"(?s)ub-overflow.*SIMT code leaves 216 KiB"):
        device.submit(through_helper, device.zeros(1), 109)


def test_more_than_128_kib_needs_dynamic_ub():
    with Device(faults={"dynamic_ub_bytes": 0}) as dev:
        assert [outcome(dev, through_helper, rows) for rows in (64, 65)] == ["ran", "simt-launch"]


def test_metadata_is_little_endian_tlvs():
    compiled = compile_kernel(threaded, [TensorSpec(np.dtype("f"), (1,))], load_settings())
    expected = "07000400 20200000  09000400 0c000000  0a000400 00000000  0c000400 03000000"
    assert compiled.metadata == bytes.fromhex(expected)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("simt_basic", ["simt-misaligned", "simt-launch 107000", "simt-context", "timeout 100"]),
        ("simt_stack_overflow", ["simt-stack 354", "stack 356", "1,280 bytes", "for 18 MiB more"]),
        ("warp_ballot", ["warp-mask", "a5: threads 32 to 63 get 0xF8000000", "would have seen 0"]),
        ("printf_ub_budget", ["ub-overflow", "took 64 bytes", "block 0 has 248 rows"]),
    ],
)
def test_an_example_shows_its_diagnoses(device, capsys, name, shown):
    importlib.import_module(f"orchestrator.examples.{name}").main(device)
    output = capsys.readouterr().out
    assert [text for text in shown if text not in output] == []


def test_an_example_fails_if_its_mistake_goes_unnoticed():
    with pytest.raises(MismatchError, match="nothing failed"), expect_error("assert", "A mistake"):
        pass
    with pytest.raises(RingsideError, match="config"), expect_error("assert", "A mistake"):
        Device("no such chip")


@pytest.mark.parametrize(
    ("command", "status", "shown"),
    [
        ("simt_basic:scatter", 0, ["int32[8, 32]", "214 KiB free", "SIMT", "0c 00 04 00 04"]),
        ("simt_stack_overflow:local_table", 0, ["1,280 bytes a thread, of 1,152", "OVERFLOWS"]),
        ("simt_stack_overflow:shared_table --arg x=float16[9]", 0, ["out assumed", "`table`"]),
        ("vector_example:add --set faults.dispatcher_vf_type=3", 0, ["plain", "107000"]),
        ("printf_ub_budget:add_one --arg verbose=1 --set printf_strings=ub", 0, ["format str"]),
        ("printf_ub_budget:add_one --arg verbose=0 --arg x=float32[999,999]", 1, ["ub-overflow"]),
        ("printf_ub_budget:add_one --arg x=float32[8,8]", 2, ["--arg verbose="]),
        ("bgemm:multiply_add", 0, ["a MIX kernel", "aic, `multiply`, L0C", "aiv1, `accumulate`"]),
        ("bgemm:accumulate", 0, ["a MIX kernel", "aiv1, `accumulate`"]),
        ("vector_example:add --arg x=8", 2, ["float32[64,128]"]),
        ("vector_example:nothing", 2, ["add, add_scalar"]),
        ("vector_example", 2, ["FILE:KERNEL"]),
    ],
)
def test_inspect(capsys, monkeypatch, command, status, shown):
    monkeypatch.setattr("sys.argv", [])
    assert cli.main(["inspect", *command.split()]) == status
    output = "".join(capsys.readouterr())
    assert [text for text in shown if text not in output] == []
