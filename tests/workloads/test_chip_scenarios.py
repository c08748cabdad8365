"""simpler's single-chip scenarios that are not among the examples."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.examples import mixed_example, spmd_sync_start
from orchestrator.examples.vector_example import add, add_scalar, multiply
from orchestrator.testing import assert_close
from tests.runtime.kernels import Gate, copy, fill, gated_fill

SQUARE = (128, 128)


def small(*shape):
    return 0.01 * np.random.default_rng(0).standard_normal(shape, np.float32)


@pl.kernel(core="aic")
def matmul(x: pl.In, y: pl.In, out: pl.Out):
    pl.store(out, pl.load(x) @ pl.load(y))


def test_alternating_matmul_add(device):
    a, b = small(2, 32, *SQUARE)
    x, y, out = device.tensor(a), device.tensor(b), device.empty(a.shape)
    for i in range(len(a)):
        device.submit(add if i % 2 else matmul, x[i], y[i], out[i])
    assert_close(out[::2], (a @ b)[::2], rtol=1e-3, atol=1e-7)
    assert_close(out[1::2], (a + b)[1::2], rtol=0, atol=0)


def test_merge_pipeline_barrier(device):
    @pl.kernel
    def stages(x: pl.In, first: pl.InOut, second: pl.InOut, out: pl.Out):
        """Each stage takes a row that another block has just written."""
        block, blocks = pl.block_idx.x, pl.grid_dim.x
        pl.store(first[block], pl.load(x[block]) + 1)
        pl.sync_all()
        pl.store(second[(block + 1) % blocks], pl.load(first[(block + 1) % blocks]) * 2)
        pl.sync_all()
        pl.store(out[block], pl.load(second[block]) + 1)

    x = small(8, 256)
    first, second, out = (device.empty(x.shape) for _ in range(3))
    device.submit(stages, device.tensor(x), first, second, out, blocks=8)
    assert_close(out, 2 * x + 3)


def test_scalar_data(device):
    a, b = device.tensor(np.full(256, 2, np.float32)), device.tensor(np.arange(256, dtype="f4"))
    with device.scope():
        c, d, seeded = device.alloc(256), device.alloc(256), device.alloc(256, fill=77)
        device.submit(add, a, b, c)
        assert (c[0].item(), c[100].item()) == (2, 102)  # each waits for the writer
        assert seeded[255].item() == 77
        device.submit(add, c, seeded, d)
        c[100].copy_from(-5)  # waits for the reader
        seeded[0].copy_from(0.5)
        assert (d[0].item(), d[100].item()) == (79, 179)
        assert (c[99].item(), c[100].item()) == (101, -5)
        device.submit(add, c, seeded, d)
        assert (d[0].item(), d[100].item()) == (2.5, 72)


@pytest.mark.parametrize("shape", ["one", "chain", "barrier", "fan"])
def test_dummy_task(device, shape):
    gate, x, outs = Gate(device), device.zeros((4, 16)), device.zeros((18, 16))
    with device.scope(manual=True):  # so only the dummies order the copies after the writers
        writers = [device.submit(gated_fill, gate.tensor, row, 42) for row in x]
        joined = device.submit(None, after=writers if shape == "barrier" else writers[-1])
        for _ in range(10 * (shape == "chain")):
            joined = device.submit(None, after=joined)
        readers = 18 if shape == "fan" else 4 if shape == "barrier" else 1
        for i in range(readers):
            device.submit(copy, x[i if shape == "barrier" else -1], outs[i], after=joined)
        device.zeros(1).item()  # the AICPU has now seen every task
        gate.open()
    assert_close(outs[:readers], 42)


@pl.kernel
def is_positive(value: pl.In, gate: pl.Out):
    gate[0] = value[0] > 0


@pytest.mark.parametrize("recorded", [False, True], ids=["", "graph_predicated_dispatch"])
def test_predicated_dispatch(device, recorded):
    value, gate, x, y = device.zeros(1), device.empty(1, np.int32), *device.empty((2, 16))

    def submit():
        device.submit(fill, x, 42)
        device.submit(is_positive, value, gate)
        device.submit(fill, x, 999, when=gate)
        device.submit(copy, x, y)

    if recorded:
        with device.record() as graph:
            submit()
    for number, expected in [(0, 42), (3, 999), (-3, 42)]:
        value.copy_from(number)
        graph.replay() if recorded else submit()
        assert_close(y, expected)


def test_fanin_lookup_perf(device):
    @pl.kernel
    def column_sums(rows: pl.In, out: pl.Out):
        pl.store(out, pl.col_sum(pl.load(rows)))

    rows, sums = device.empty((64, 16)), device.empty((64, 16))
    with device.scope(manual=True):
        producers = [device.submit(fill, rows[i], i) for i in range(64)]
        for out in sums:
            device.submit(column_sums, rows, out, after=producers)
    assert_close(sums, sum(range(64)))


def test_heap_empty_ring_rebase():
    with Device(heap_bytes=3 << 19) as dev:
        out = dev.empty((8, 1024))
        for i in range(8):
            with dev.scope():
                mebibyte = dev.alloc((256, 1024))
                dev.submit(fill, mebibyte[-1], i)
                dev.submit(copy, mebibyte[-1], out[i])
        assert_close(out[:, -1], np.arange(8))


def submit_polynomial(dev, x, out):
    with dev.scope():
        plus_one = dev.alloc(x.shape)
        dev.submit(add_scalar, x, plus_one, 1.0)
        dev.submit(multiply, x, plus_one, out)


def test_graph_execution(device):
    """One graph holds vector tasks, every mix of cores, and MIX tasks of many blocks."""
    launches = spmd_sync_start.launches(device.chip.clusters)
    signed = spmd_sync_start.with_numpy(launches)

    def new_tensors(scale):
        x, y = scale * small(2, *mixed_example.SHAPE)
        stacks = np.zeros((1, 5, *x.shape), np.float32)
        tensors = [*map(device.tensor, (x, y, stacks, np.full_like(signed, -1), y[0]))]
        mixed_example.with_numpy(x, y, stacks)
        return tensors, [stacks, signed, x[0] * (x[0] + 1)]

    recorded, _ = new_tensors(1)
    with device.record() as graph:
        mixed_example.submit_tasks(device, *recorded[:3])
        spmd_sync_start.submit_tasks(device, recorded[3], launches)
        submit_polynomial(device, recorded[0][0], recorded[4])
    rounds = [new_tensors(scale) for scale in (2, 3, 4)]
    for tensors, _ in rounds:
        graph.replay(dict(zip(recorded, tensors, strict=True)))
    for tensors, results in rounds:
        for tensor, expected in zip(tensors[2:], results, strict=True):
            assert_close(tensor, expected, rtol=1e-3, atol=1e-7)


def test_kernels_are_registered_and_run_again_and_again():
    """prepared_callable, orch_so_cache, dynamic_register, pipeline_slots and prewarm_config."""

    def adder(amount):
        @pl.kernel
        def add_amount(x: pl.InOut):
            pl.store(x, pl.load(x) + amount)

        return add_amount

    for window in (4, 1024):
        with Device(task_window=window) as dev:
            x, kernels = dev.zeros(8), []
            for number in range(70):  # simpler has room for 64
                kernels.append(adder(number % 5))
                dev.submit(kernels[-1], x)
                dev.submit(kernels[number // 2], x)
            assert_close(x, sum(number % 5 + number // 2 % 5 for number in range(70)))


def test_the_host_passes_one_chips_output_to_buffers_made_later():
    """l3_dependency and l3_post_fork_host_buffer. The host's own code is the sub-worker."""
    with Device() as dev:
        x = small(*SQUARE)
        for chip in dev.group(2):
            out = chip.empty(SQUARE)
            submit_polynomial(chip, chip.tensor(x), out)
            assert_close(out, x * (x + 1))
            x = out.numpy() * 10
