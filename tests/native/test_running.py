"""Native kernels that work: their arguments, contexts, and place among other tasks."""

import struct

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.native.building import AXPY, GATED_FILL, runners
from tests.runtime.kernels import Gate, fail, fill, increment, raises, wait_for

# Copies its first descriptor, and then every slot after the tensors, into its second tensor.
ECHO = """
KERNEL {
    memcpy(DATA(int64_t, 1), TENSOR(0), 128);
    memcpy(DATA(int64_t, 1) + 16, args + 2, 16 * 8);
    DATA(int64_t, 1)[32] = args[0] % 64;
}
"""
CONTEXTS = """
KERNEL {
    int *row = DATA(int, 0) + 2 * BLOCK_INDEX;
    row[0] = BLOCK_INDEX, row[1] = BLOCK_COUNT;
}
"""
BARRIER = """
#include <sched.h>
KERNEL {
    int *arrivals = DATA(int, 0);
    __atomic_add_fetch(arrivals, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(arrivals, __ATOMIC_SEQ_CST) < BLOCK_COUNT) sched_yield();
    DATA(int, 1)[BLOCK_INDEX] = *arrivals;
}
"""


@pytest.fixture
def axpy(library):
    return pl.native(library("axpy", AXPY), [pl.In, pl.In, pl.Out, float])


def float_bits(value):
    return int(np.float32(value).view(np.uint32))


@pytest.mark.parametrize("core", ["aiv", "aic"])
def test_it_computes_on_views(device, library, core):
    kernel = pl.native(library("axpy", AXPY), [pl.In, pl.In, pl.Out, float], core=core)
    a, b = np.random.default_rng(0).random((2, 8, 100), np.float32)
    x, y, out = device.tensor(a), device.tensor(b), device.empty(a.shape)
    for row in range(8):
        device.submit(kernel, x[row], y[row], out[row], row)
    np.testing.assert_allclose(out.numpy(), a * np.arange(8)[:, None] + b, rtol=1e-6)


def test_a_descriptor_has_simplers_layout(device, library):
    echo = pl.native(library("echo", ECHO), [pl.In, pl.Out])
    whole, out = device.zeros((6, 10), np.int16), device.zeros(33, np.int64)
    device.submit(echo, whole[1:5, 2:9:2], out)
    seen = out.numpy()
    layout = struct.unpack_from("<QQqQiI4B5IQ5I", seen.tobytes())
    assert layout[0] % 64 == 0 and seen[32] == 0
    assert layout[1:10] == (120, -1, 12, 0, 2, 3, 0, 0, 1)
    assert (layout[10:12], layout[15], layout[16:18]) == ((4, 4), 37, (10, 2))


def test_undeclared_scalars_go_by_their_own_types(device, library):
    echo = pl.native(library("echo", ECHO), [pl.In, pl.Out])
    x, out = device.zeros(1), device.zeros(33, np.int64)
    for scalars, slots in [
        ((2.5, -3), [float_bits(2.5), -3]),
        ((2, 3.0), [2, float_bits(3)]),
        ((np.float16(2), np.uint8(3), True, np.True_), [float_bits(2), 3, 1, 1]),
        ((), []),
        (range(16), list(range(16))),
    ]:
        device.submit(echo, x, out, *scalars)
        assert out.numpy()[16:32].tolist() == slots + [0] * (16 - len(slots))
    with raises("invalid-args", "takes 18 arguments"):
        device.submit(echo, x, out, *range(17))
    with raises("invalid-args", "`args[2]`", "must be a number"):
        device.submit(echo, x, out, x)


def test_declared_scalars_are_converted_and_counted(device, library):
    echo = pl.native(library("echo", ECHO), [pl.In, pl.Out, float, int, bool])
    x, out = device.zeros(1), device.zeros(33, np.int64)
    device.submit(echo, x, out, 2, -(1 << 40), True)
    assert out.numpy()[16:19].tolist() == [float_bits(2), -(1 << 40), 1]
    with raises("invalid-args", "takes 5 arguments"):
        device.submit(echo, x, out, 2, 1, True, 4)


@pytest.mark.parametrize("blocks", [1, 5, 1000])
def test_each_block_has_its_context(device, library, blocks):
    out = device.empty((blocks, 2), np.int32)
    device.submit(pl.native(library("contexts", CONTEXTS), [pl.Out]), out, blocks=blocks)
    assert out.numpy().tolist() == [[block, blocks] for block in range(blocks)]


@pytest.mark.parametrize("workers", [1, 2])
def test_blocks_that_start_together_can_wait_for_each_other(library, workers):
    barrier = pl.native(library("barrier", BARRIER), [pl.InOut, pl.Out])
    with Device(workers=workers, clusters=4) as dev:
        for _ in range(3):
            out = dev.empty(8, np.int32)
            dev.submit(barrier, dev.zeros(1, np.int32), out, blocks=8, sync_start=True)
            assert out.numpy().tolist() == [8] * 8
        with raises("sync-start"):
            dev.submit(barrier, dev.zeros(1, np.int32), out, blocks=9, sync_start=True)


def test_native_and_compiled_tasks_are_ordered_together(device, axpy):
    x, one = device.zeros(8), device.tensor(np.ones(8, np.float32))
    for _ in range(500):
        device.submit(increment, x)
        device.submit(axpy, one, x, x, 2.0)
    assert x.numpy().tolist() == [1500] * 8


def test_it_runs_on_each_rank_of_a_group(axpy):
    with Device(workers=1) as dev:
        group = dev.group(2)
        window = group.window(5000, np.float32)
        for rank, peer in enumerate(group):
            one = peer.tensor(np.ones(5000, np.float32))
            peer.submit(axpy, one, one, window[rank], rank)
        assert [set(copy.numpy()) for copy in window] == [{1}, {2}]


def test_replay_and_predicates(device, axpy):
    x, other, one = device.zeros(8), device.zeros(8), device.tensor(np.ones(8, np.float32))
    flag = device.zeros(1, np.int32)
    with device.record() as graph:
        device.submit(axpy, one, x, x, 1.0)
        device.submit(axpy, one, x, x, 10.0, when=flag)
    graph.replay()
    flag.copy_from(1)
    graph.replay()
    graph.replay(swap={x: other})
    assert (x.numpy()[0], other.numpy()[0]) == (12, 11)


@pytest.mark.parametrize(
    "view", [np.s_[1:3], np.s_[:, 1:5:2], np.s_[1::2, 2:, ::3], np.s_[2, 3, 4]]
)
def test_exactly_its_outputs_count_as_written(device, library, view):
    idle = pl.native(library("idle", "KERNEL {}"), [pl.In, pl.Out])
    source, out = device.empty(4), device.empty((4, 5, 6))
    device.submit(idle, source, out[view])
    written = np.zeros(out.shape, bool)
    written[view] = True
    for index in np.ndindex(out.shape):
        if written[index]:
            out[index].numpy()
        else:
            with raises("uninitialized"):
                out[index].numpy()
    with raises("uninitialized"):
        source.numpy()


def test_its_output_replaces_a_failed_tasks(axpy):
    with Device() as dev:
        out, one = dev.zeros(8), dev.tensor(np.ones(8, np.float32))
        dev.submit(fail, out, False)
        with raises("assert"):
            dev.wait()
        dev.submit(axpy, one, one, out, 2.0)
        assert out.numpy().tolist() == [3] * 8


def test_a_slow_one_holds_nothing_else_up(library, axpy):
    gated = pl.native(library("gated", GATED_FILL), [pl.In, pl.Out, int])
    with Device(workers=1) as dev:
        gate, slow, x = Gate(dev), dev.empty(1, np.int32), dev.empty(8)
        dev.submit(gated, gate.tensor, slow, 7)
        dev.submit(fill, x, 2.0)
        dev.submit(axpy, x, x, x, 2.0)
        assert x.numpy().tolist() == [6] * 8
        wait_for(lambda: [line for line in dev.running() if "`gated`" in line])
        gate.open()
        assert slow.item() == 7


@pl.kernel
def send(signal: pl.InOut):
    pl.notify(signal, 0)


@pl.kernel
def receive(signal: pl.InOut, out: pl.Out):
    pl.wait(signal, 0, 1)
    out[0] = 1


def test_waiting_behind_a_sleeping_one_is_no_deadlock(library):
    nap = pl.native(library("nap", "#include <unistd.h>\nKERNEL { usleep(600000); }"), [])
    with Device(workers=1) as dev:
        signal, out = dev.zeros(1, np.int32), dev.zeros(1, np.int32)
        dev.submit(receive, signal, out)
        dev.submit(send, signal, after=dev.submit(nap))
        assert out.item() == 1
        dev.submit(receive, dev.zeros(1, np.int32), out)
        dev.submit(nap)
        with raises("deadlock"):
            dev.wait()


def test_processes_start_on_demand_and_then_rest(axpy):
    with Device(workers=1) as dev:
        x = dev.zeros(8)
        dev.submit(increment, x)
        dev.wait()
        assert not runners(dev)
        for _ in range(200):
            dev.submit(axpy, x, x, x, 0.0)
        dev.wait()
        started = runners(dev)
        assert 1 <= len(started) <= 5  # a second only if a busy machine makes a block look slow
        wait_for(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in started))
    assert not any(each.is_running() for each in started)


def test_what_it_prints_reaches_the_hosts_streams(library, capfd):
    source = """
    #include <stdio.h>
    #include <stdlib.h>
    KERNEL { printf("line %ld\\nrest;", args[0]); fputs("warning;", stderr); if (args[0]) abort(); }
    """
    talk = pl.native(library("talk", source), [int])
    with Device() as dev:
        dev.submit(talk, 0)
        dev.wait()
        out, errors = capfd.readouterr()
        assert out == "line 0\nrest;" and errors.endswith("warning;")
        dev.submit(talk, 1)
        with raises("core-crash"):
            dev.wait()
        assert capfd.readouterr().out == "line 1\nrest;"
