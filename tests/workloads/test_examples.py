import importlib
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from orchestrator import Device
from orchestrator.examples import qwen3_decode
from orchestrator.testing import assert_close, recorded_comparisons


def run_example(dev, command, monkeypatch):
    monkeypatch.setattr(sys, "argv", command.split())
    with recorded_comparisons() as comparisons:
        importlib.import_module(f"orchestrator.examples.{sys.argv[0]}").main(dev)
    assert comparisons
    return comparisons


@pytest.mark.parametrize(
    ("command", "tasks"),
    [
        ("bgemm", 128),
        ("bgemm --batch 1 --tiles 3", 27),
        ("paged_attention", 48),
        ("paged_attention --contexts 33 --dim 16 --block 16", 12),
        ("paged_attention --contexts 33 64 128 15 --dim 16 --block 16", 64),
        ("paged_attention --contexts 1 700 --batch 3 --heads 5 --dim 40 --block 48", 68),
        ("mixed_example", 20),
        ("spmd_sync_start", 4),
        ("manual_order", 10),
        ("qwen3_decode --layers 2", 22),
    ],
)
def test_example_on_one_chip(device, monkeypatch, command, tasks):
    before = device.statistics().tasks
    run_example(device, command, monkeypatch)
    assert device.statistics().tasks - before == tasks


@pytest.fixture(scope="module")
def leader():
    with Device() as dev:
        yield dev


@pytest.mark.parametrize(
    "command",
    [
        "allreduce --ranks 2",
        "allreduce",
        "ffn_tp_parallel",
        "ffn_tp_parallel --ranks 3",
        "ep_dispatch_combine",
        "ep_dispatch_combine --ranks 3 --tokens 21 --width 72",
        "allreduce --ranks 16",
    ],
)
def test_example_on_several_chips(leader, monkeypatch, command):
    run_example(leader, command, monkeypatch)


def test_cooperating_examples_finish_on_one_worker_of_an_a2a3(monkeypatch):
    with Device("a2a3", workers=1) as dev:
        for command in (
            "bgemm",
            "mixed_example",
            "spmd_sync_start",
            "paged_attention",
            "qwen3_decode --layers 1",
            "allreduce --ranks 2",
            "ep_dispatch_combine --tokens 8",
        ):
            run_example(dev, command, monkeypatch)


@pytest.mark.parametrize("silenced", ["output", "down"])
def test_each_half_of_a_qwen3_layer_is_right_when_it_dominates_the_output(device, silenced):
    # With the model's own weights the residual dominates, and would hide a wrong attention.
    random, step = np.random.default_rng(1), qwen3_decode.make_step(135)
    layer = qwen3_decode.make_layer(qwen3_decode.SMALL, step, random)
    layer = layer._replace(output=layer.output * bfloat16(512), down=layer.down * bfloat16(512))
    getattr(layer, silenced)[...] = 0
    start = (0.01 * random.standard_normal((16, 512))).astype(bfloat16)
    x, on_device = device.tensor(start), qwen3_decode.Layer(*map(device.tensor, layer))
    qwen3_decode.decode(device, x, [on_device], qwen3_decode.Step(*map(device.tensor, step)))
    expected = qwen3_decode.with_numpy(start, layer, step)
    assert expected.astype(np.float32).std() > 0.5
    assert_close(x, expected, rtol=0.01, atol=0.02)
