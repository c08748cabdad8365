import gc
import random

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import Gate, copy, fail, fill, gated_fill, increment, raises
from tests.runtime.test_cores import rotate
from tests.runtime.test_random_programs import Pair, tile_mix, tile_view


@pl.kernel
def add_into(x: pl.In, total: pl.InOut):
    pl.store(total, pl.load(total) + pl.load(x))


def test_recording_runs_nothing_and_each_replay_runs_it_all(device):
    x, before = device.zeros(8), device.statistics().tasks
    with device.record() as graph:
        for _ in range(3):
            device.submit(increment, x)
    assert not x.numpy().any()
    for _ in range(50):
        graph.replay()
    assert (x.numpy() == 150).all()
    assert device.statistics().tasks - before == 150


@pytest.mark.parametrize(("workers", "window"), [(1, 2), (2, 1000), (4, 16)])
def test_random_graphs_among_other_work_equal_numpy(workers, window):
    rng = random.Random(workers)
    with Device(workers=workers, task_window=window) as device:
        arrays = [np.arange(384, dtype=np.uint32).reshape(16, 24) + n for n in range(5)]
        buffers = [Pair(device.tensor(array), array) for array in arrays]

        def run(seed, roles, steps, *, on_device=True, in_numpy=True):
            chooser = random.Random(seed)
            for _ in range(steps):
                a, b, out = (tile_view(chooser, chooser.choice(roles)) for _ in range(3))
                if on_device:
                    device.submit(tile_mix, a.tensor, b.tensor, out.tensor)
                if in_numpy:
                    out.array[...] = a.array + b.array + np.uint32(7)

        graphs = {}
        for seed in range(3):
            with device.record() as graphs[seed]:
                run(seed, buffers[:3], 150, in_numpy=False)
        for _ in range(30):
            seed, roles = rng.randrange(3), rng.choice([buffers[:3], rng.sample(buffers, 3)])
            pairs = zip(buffers, roles, strict=False)
            graphs[seed].replay({old.tensor: new.tensor for old, new in pairs if old is not new})
            run(seed, roles, 150, on_device=False)
            run(rng.random(), buffers, rng.randrange(4))
        for pair in buffers:
            np.testing.assert_array_equal(pair.tensor.numpy(), pair.array)


def test_a_replay_waits_for_earlier_work_and_leaves_the_rest_alone(device):
    gate, x, y = Gate(device), device.empty(8), device.zeros(8)
    with device.record() as graph:
        device.submit(increment, x)
    device.submit(gated_fill, gate.tensor, x, 10.0)
    graph.replay({x: y})
    graph.replay()
    assert (y.numpy() == 1).all()
    gate.open()
    assert (x.numpy() == 11).all()


@pytest.mark.parametrize("manual", [False, True])
def test_temporaries_are_filled_again_reused_and_bounded(device, manual):
    x, total = device.tensor(np.ones(1 << 14, np.float32)), device.zeros(1 << 14)
    device.wait()
    before = device.statistics().gm_bytes
    with device.record() as graph:
        for _ in range(400):
            with device.scope(manual=manual):
                partial = device.alloc(1 << 14, fill=2)
                first = device.submit(add_into, x, partial)
                device.submit(add_into, partial, total, after=first)
    assert manual or device.statistics().gm_bytes - before < 10 << 20
    with raises("use-after-scope"):
        device.submit(increment, partial)
    graph.replay()
    graph.replay()
    assert (total.numpy() == 2400).all()


def test_a_temporary_is_unwritten_again_on_each_replay(device):
    flag, out = device.tensor(np.ones(1, np.int32)), device.empty(8)
    with device.record() as graph:
        temporary = device.alloc(8)
        device.submit(fill, temporary, 5.0, when=flag)
        device.submit(copy, temporary, out)  # the reader
    graph.replay()
    assert (out.numpy() == 5).all()
    flag.copy_from(0)
    failed = graph.replay()
    with raises("uninitialized", "the reader"):
        out.numpy()
    flag.copy_from(1)
    graph.replay(after=failed)
    with raises("uninitialized"):
        out.numpy()
    graph.replay()
    assert (out.numpy() == 5).all()


def test_a_failure_in_a_graph_costs_only_what_depends_on_it(device):
    x = device.zeros((3, 8))
    with device.record() as graph:
        device.submit(fail, x[0], False)
        device.submit(copy, x[0], x[1])
        device.submit(increment, x[2])
    for count in (1, 2):
        graph.replay()
        with raises("assert", "device.submit(fail"):
            x[1].numpy()
        assert (x[2].numpy() == count).all()


def test_barriers_work_in_every_replay(device):
    x = device.tensor(np.indices((8, 16), np.int32)[0])
    with device.record() as graph:
        device.submit(rotate, x, 1, blocks=8)
    for _ in range(3):
        graph.replay()
    assert x.numpy()[:, 0].tolist() == [3, 4, 5, 6, 7, 0, 1, 2]


def test_views_of_one_tensor_can_be_swapped(device):
    layers = device.tensor(np.arange(4 * 16, dtype=np.float32).reshape(4, 2, 8))
    columns, total = device.zeros((8, 4)), device.zeros(8)
    with device.record() as graph:
        for half in layers[0]:
            device.submit(add_into, half, total)
        device.submit(copy, total, columns[:, 0])
    for n in range(4):
        graph.replay({layers[0]: layers[n], columns[:, 0]: columns[:, n]})
    expected = np.arange(64).reshape(4, 2, 8).sum(axis=1).cumsum(axis=0).T
    np.testing.assert_array_equal(columns.numpy(), expected)


@pytest.mark.parametrize("by_columns", [False, True])
def test_many_views_of_one_tensor_are_swapped_at_once(device, by_columns):
    x, y = device.zeros((40, 40)), device.zeros((40, 40))
    olds, news = (list(t.T if by_columns else t) for t in (x, y))
    with device.record() as graph:
        for number, view in enumerate(olds):
            device.submit(fill, view, float(number))
    order = np.random.default_rng(0).permutation(40)
    swap = {olds[old]: news[new] for new, old in enumerate(order)}
    graph.replay(swap)
    assert (order == (y.T if by_columns else y).numpy().T).all() and not x.numpy().any()
    with raises("invalid-args", "overlap"):
        graph.replay(swap | {olds[order[3]]: news[30]})


@pytest.mark.parametrize(
    ("swap", "cause"),
    [
        (lambda dev, x, y: {x: dev.zeros((2, 16))}, "same layout"),
        (lambda dev, x, y: {x: dev.zeros((2, 8), np.int32)}, "same layout"),
        (lambda dev, x, y: {x: dev.zeros((8, 2)).T}, "strides"),
        (lambda dev, x, y: {x[0]: y[0]}, "partly"),
        (lambda dev, x, y: {x[:, ::2]: y[:, ::2]}, "partly"),
        (lambda dev, x, y: {dev.zeros((2, 8)): x}, "no recorded argument"),
        (lambda dev, x, y: {x: y}, "overlap"),
        (lambda dev, x, y: dict.fromkeys((x, y), dev.zeros((2, 8))), "overlap"),
        (lambda dev, x, y: {x: 1}, "tensors"),
        (lambda dev, x, y: [x, y], "dict"),
    ],
)
def test_a_swap_that_could_change_the_meaning_is_refused(device, swap, cause):
    x, y = device.zeros((2, 8)), device.zeros((2, 8))
    with device.record() as graph:
        device.submit(copy, x, y)
    with raises("invalid-args", cause, "graph.replay("):
        graph.replay(swap(device, x, y))


def test_what_a_recording_cannot_hold_is_refused(device):
    x = device.zeros(1)
    outside = device.submit(increment, x)
    with device.record() as graph:
        inside = device.submit(increment, x)
        for call in (x.item, x.numpy, lambda: x.copy_from(5)):
            with raises("invalid-args", "while recording"):
                call()
        with raises("invalid-args", "recording"):
            device.submit(increment, x, after=outside)
        with raises("invalid-args", "not finished"):
            graph.replay()
        with raises("invalid-args", "inside a recording"), device.record():
            pass
    with raises("invalid-args", "recording"):
        device.submit(increment, x, after=inside)
    graph.replay()
    assert x.item() == 2


def test_a_graph_keeps_its_tensors_but_not_an_ended_scope_s(device):
    out = device.empty(8)
    with device.scope():
        scoped = device.alloc(8, fill=1)
        with device.record() as graph:
            device.submit(copy, device.tensor(np.full(8, 4, np.float32)), out)
            device.submit(add_into, scoped, out)
        device.wait()
        device.zeros(8)
        graph.replay()
    assert (out.numpy() == 5).all()
    with raises("use-after-scope"):
        graph.replay()
    graph.replay({scoped: device.zeros(8)})
    assert (out.numpy() == 4).all()


def test_dropped_graphs_give_their_memory_back(device):
    x, sizes = device.zeros(8), []
    for _ in range(12):
        with device.record() as graph:
            for _ in range(20):
                device.submit(add_into, device.alloc(8, fill=1), x)
        graph.itself = graph  # only the garbage collector can drop it
        graph.replay()
        device.wait()
        gc.collect()
        sizes.append(device.statistics().gm_bytes)
    assert sizes[-1] == sizes[4]
    assert (x.numpy() == 240).all()
    with device.record() as empty:
        pass
    empty.replay()
    device.wait()


@pytest.mark.parametrize("value", [True, np.int8(1), np.float16(1), 1.0])
def test_a_recorded_fill_may_be_of_a_narrower_type(device, value):
    out = device.empty(5)
    with device.record() as graph:
        device.submit(copy, device.alloc(5, fill=value), out)
    graph.replay()
    assert out.numpy().tolist() == [1] * 5


def test_a_graph_may_have_more_failures_than_the_window_has_tasks():
    with Device(task_window=2) as device:
        outs = device.empty((9, 8))
        with device.record() as graph:
            device.submit(fail, outs[0], False)  # the first to fail
            joined = device.submit(increment, device.zeros(8))
            for out in outs[1:]:
                device.submit(fail, out, False, after=joined)
        graph.replay()
        messages = []
        for _ in outs:
            with raises("assert") as caught:
                device.wait()
            messages.append(str(caught.value))
        assert sum("the first to fail" in message for message in messages) == 1


def test_a_failure_names_the_replay_that_ran_it(device):
    x = device.zeros(8)
    with device.record() as graph:
        device.submit(fail, x, False)  # the recorded submit
    graph.replay()  # one replay
    graph.replay()  # another replay
    device.submit(fail, x, False)
    for replay in ("# one replay", "# another replay"):
        with raises("assert", "# the recorded submit", "replayed at", replay):
            device.wait()
    with raises("assert") as caught:
        device.wait()
    assert "replayed at" not in str(caught.value)
