import os
import re
import signal

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import Gate, copy, fail, fill, gated_fill, increment, raises, wait_for

RAW, WAR, WAW = "read-after-write", "write-after-read", "write-after-write"


@pl.kernel
def poke(x: pl.Out):
    x[0] = 1.0


@pl.kernel
def nothing(x: pl.In):
    pass


@pl.kernel
def middle(x: pl.In, out: pl.Out):
    pl.store(out, pl.load(x[1:2]))


def test_edges_have_their_kind_tensor_and_region(trace):
    with trace.device() as dev:
        x, y = dev.zeros((8, 16)), dev.zeros((4, 16))
        first = dev.submit(fill, x[:6], 1.0)
        dev.wait()  # so the producer has finished
        dev.submit(copy, x[4:], y)
        dev.submit(fill, x.T[::2, 7], 2.0, after=[first])
        x.reshape(128)[8:24].numpy()
    graph = trace.graph()
    assert graph["version"] == 1
    assert [tuple(edge.values()) for edge in graph["edges"]] == [
        (0, 1, RAW, 0, "[4:6, 0:16]", "out", "source"),
        (0, 2, "after", None, None, None, None),
        (1, 2, WAR, 0, "[7, 0:15:2]", "source", "out"),
        (0, 3, RAW, 0, "offset 8, shape [16], strides [1]", "out", "tensor"),
    ]
    assert [task["name"] for task in graph["tasks"]] == ["fill", "copy", "fill", "host read"]
    assert all(task["submitted_at"].startswith(__file__) for task in graph["tasks"])
    assert [tensor["shape"] for tensor in graph["tensors"]] == [[8, 16], [4, 16]]


def elements(region, shape):
    """The flat indices that a region's text names."""
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if layout := re.fullmatch(r"offset (\d+), shape (.*), strides (.*)", region):
        origin, sizes, strides = map(eval, layout.groups())
        return {origin + np.dot(index, strides) for index in np.ndindex(*sizes)}
    return set(np.ravel(eval(f"whole{region}".replace("[]", "[()]"), {"whole": whole})))


def test_each_region_names_the_elements_of_its_view(trace):
    random, shapes, views = (
        np.random.default_rng(0),
        [(), (9,), (0, 3), (4, 1, 6), (2, 3, 2, 2, 3)],
        [],
    )

    def some_view(tensor, indices):
        if tensor.size and random.random() < 0.2:
            tensor, indices = (each.reshape(1, -1) for each in (tensor, indices))
        ends = (sorted(random.integers(0, size + 1, 2).tolist()) for size in tensor.shape)
        index = (..., *(slice(a // 2, b + 1, random.choice([1, 1, 1, 2])) for a, b in ends))
        if tensor.shape and random.random() < 0.05:
            index = slice(tensor.shape[0], None)
        order = random.permutation(len(tensor.shape)).tolist()
        return (each[index].transpose(order) for each in (tensor, indices))

    with trace.device() as dev:
        for shape in shapes:
            tensor = dev.zeros(shape)
            for _ in range(60):
                view, indices = some_view(tensor, np.arange(tensor.size).reshape(shape))
                view.copy_from(1.0)
                views.append((shape, set(indices.ravel())))
    graph = trace.graph()
    for task, (shape, expected) in zip(graph["tasks"], views, strict=True):
        assert elements(task["arguments"][0]["region"], shape) == expected
    narrowed = 0
    for edge in graph["edges"]:
        (_, earlier), (shape, later) = views[edge["from"]], views[edge["to"]]
        assert elements(edge["region"], shape) in (earlier & later, later)
        narrowed += elements(edge["region"], shape) != later
    assert narrowed > 20


def test_the_host_need_not_wait_for_a_device_that_has_had_no_task(trace):
    with trace.device() as dev:
        x = dev.zeros((1, 16))
        wait_for(lambda: dev.statistics().aicpu_pid)
        os.kill(dev.statistics().aicpu_pid, signal.SIGSTOP)
        x.copy_from(2.0)
        assert (x.numpy() == 2).all()
        os.kill(dev.statistics().aicpu_pid, signal.SIGCONT)
        dev.submit(increment, x)
        assert (x.numpy() == 3).all()
    assert trace.edges() == [(0, 1, RAW), (0, 2, RAW), (1, 2, WAR), (2, 3, RAW)]


def test_the_graph_does_not_depend_on_timing(trace):
    def program(dev, hold):
        gate, x = Gate(dev), dev.zeros((40, 16))
        if not hold:
            gate.open()
        dev.submit(gated_fill, gate.tensor, x, 1.0)
        for step in range(120):
            with dev.scope():  # its memory is reused at once, or not at all
                temporary = dev.alloc((40, 16))
                dev.submit(copy, x, temporary)
                dev.submit(copy, temporary[:1], x[step % 40 : step % 40 + 1])
            if not hold:
                wait_for(lambda: not dev.statistics().unretired)
        gate.open()
        x.numpy()

    graphs = []
    for hold, workers in ((True, 1), (False, 3)):
        with trace.device(workers=workers) as dev:
            program(dev, hold)
        graphs.append((trace.folder / "graph.json").read_bytes())
    assert graphs[0] == graphs[1]
    assert len(trace.graph()["tensors"]) == 122


def test_replays_show_their_tasks_with_the_tensors_that_they_were_given(trace):
    with trace.device() as dev:
        x, y, z = (dev.zeros((1, 16)) for _ in range(3))
        with dev.record() as graph:
            temporary = dev.alloc((1, 16))
            dev.submit(copy, x, temporary)
            dev.submit(copy, temporary, y)
        first = graph.replay()
        graph.replay({x: y, y: z})
        dev.submit(None, after=[first])
    tasks = trace.graph()["tasks"]
    assert [task["name"] for task in tasks] == [
        *["replay", "copy", "copy", "end of replay"] * 2,
        "join",
    ]
    assert [task["replay"] for task in tasks if task["is_kernel"]] == [0, 0, 4, 4]
    tensors = [
        [each["tensor"] for each in task["arguments"]] for task in tasks if task["is_kernel"]
    ]
    assert tensors == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert {edge for edge in trace.edges() if edge[2] != "replay"} == {
        (1, 2, RAW), (2, 5, RAW), (5, 6, RAW), (3, 8, "after")
    }  # fmt: skip
    assert [edge[:2] for edge in trace.edges() if edge[2] == "replay"] == [
        (0, 1), (2, 3), (3, 4), (4, 5), (6, 7)
    ]  # fmt: skip
    on_cores = [e["args"]["task"] for e in trace.events("X") if e["name"] == "copy"]
    assert sorted(on_cores) == [1, 2, 5, 6]
    assert trace.missed() == []


def test_the_failed_task_of_a_replay_is_found(trace):
    with raises("assert"), trace.device() as dev:
        x, y = dev.zeros((3, 16)), dev.zeros((1, 16))
        with dev.record() as graph:
            for row in range(3):
                dev.submit(fail, x[row], row != 1)
            dev.submit(copy, x[1:2], y)
            dev.submit(increment, x[0], when=dev.zeros(1))
        graph.replay()
    states = [trace.states()[task] for task in range(1, 6)]
    assert states == ["finished", "failed", "finished", "cancelled", "skipped or cancelled"]


def test_a_stencil_has_a_few_edges_for_each_task(trace):
    with trace.device() as dev:
        a, b = dev.zeros((10, 16)), dev.zeros((10, 16))
        for _ in range(500):
            for row in range(1, 9):
                dev.submit(middle, a[row - 1 : row + 2], b[row : row + 1])
            a, b = b, a
    assert trace.graph()["dropped"] == []
    assert len(trace.edges()) <= 7 * 4000
    assert trace.missed() == []  # each write follows, by its reads, those who read its row


def test_what_is_past_the_limits_is_dropped_and_named(trace):
    with trace.device(trace_tasks=10) as dev:
        x = dev.zeros((1, 16))
        for _ in range(50):
            dev.submit(increment, x)
        assert (x.numpy() == 50).all()
    assert len(trace.graph()["tasks"]) == len(trace.states()) == 10
    assert "`trace_tasks` is 10" in trace.graph()["dropped"][0]
    with trace.device(trace_tasks=1000) as dev:
        x = dev.zeros((400, 16))
        for row in x:
            dev.submit(fill, row, 1.0)
        dev.submit(nothing, x, blocks=5000)
        for _ in range(400):
            dev.submit(nothing, x)
    assert 400 < len(trace.graph()["tasks"]) < 801
    assert "too dense" in trace.graph()["dropped"][0]
    assert "of 5,800 blocks were dropped" in trace.page()


def overwrite(dev, x, y, fixed):
    reader = dev.submit(copy, x, y)
    dev.submit(fill, x, 1.0, after=[reader] * fixed)


def write_twice(dev, x, y, fixed):
    dev.submit(fill, x, 1.0)
    dev.submit(increment, x) if fixed else dev.submit(fill, x, 2.0)


def share_a_line(dev, x, y, fixed):
    dev.submit(poke, x[:1])
    dev.submit(poke, x[16:17] if fixed else x[1:2])


def predicate(dev, x, y, fixed):
    writer = dev.submit(fill, x, 1.0)
    dev.submit(fill, y, 1.0, when=x[:1], after=[writer] * fixed)


def enter_a_manual_scope(dev, x, y, fixed):
    writer = dev.submit(fill, x, 1.0)
    with dev.scope(manual=True):
        dev.submit(copy, x, y, after=[writer] * fixed)


def host_write(dev, x, y, fixed):
    dev.submit(copy, x, y)
    if fixed:
        dev.wait()
    x.copy_from(1)


def overwrite_after_a_host_read(dev, x, y, fixed):
    dev.submit(copy, x, y)
    if fixed:
        y.numpy()
    dev.submit(fill, x, 1.0)


def overwrite_what_a_replay_reads(dev, x, y, fixed):
    with dev.record() as graph:
        dev.submit(copy, x[:16], y[:16])
        dev.submit(copy, x[16:], y[16:])
    replay = graph.replay()
    dev.submit(fill, x, 1.0, after=[replay] * fixed)


@pytest.mark.parametrize(
    ("program", "kind", "remedy"),
    [
        (overwrite, WAR, "after=[task]"),
        (write_twice, WAW, "after=[task]"),
        (share_a_line, "cache-line", "after=[task]"),
        (predicate, "predicate", "after=[task]"),
        (enter_a_manual_scope, "manual-scope", "after=[task]"),
        (host_write, WAR, "dev.wait()"),
        (overwrite_after_a_host_read, WAR, "after=[task]"),
        (overwrite_what_a_replay_reads, WAR, "task = graph.replay"),
    ],
)
def test_what_simpler_would_miss_and_its_twin(trace, program, kind, remedy):
    with trace.device() as dev:
        for fixed in (False, True, False):
            program(dev, dev.zeros(32), dev.zeros(32), fixed)
    (group,) = trace.graph()["missed_by_simpler"]
    assert (group["kind"], group["edges"]) == (kind, 2)
    assert remedy in group["remedy"]
    lines = [int(group[end].removeprefix(f"{__file__}:")) for end in ("earlier", "later")]
    assert program.__code__.co_firstlineno < lines[0] < lines[1]


def random_program(random, length):
    """Each task is a kernel, the rows of its tensors, and whether the host then waits."""
    for _ in range(length):
        size = random.integers(1, 4)
        rows = [slice(start, start + size) for start in random.integers(0, 9, 2)]
        kernel = (fill, increment, copy, nothing)[random.integers(4)]
        apart = abs(rows[0].start - rows[1].start) >= size
        yield (
            (kernel, rows)
            if kernel is copy and apart
            else (increment if kernel is copy else kernel, rows[:1])
        )


def closure(direct):
    reach = direct.copy()
    for task in range(len(reach)):
        reach[:, task] |= reach[:, direct[:, task]].any(axis=1)
    return reach


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_with_comparing_every_pair(trace, seed):
    program = list(random_program(np.random.default_rng(seed), 150))
    reads, writes = np.zeros((2, len(program), 12), int)
    for task, (kernel, rows) in enumerate(program):
        reads[task, rows[0]] = kernel is not fill
        writes[task, rows[-1]] = kernel is not nothing
    in_simpler = np.triu(writes @ reads.T, 1) > 0
    ordered = closure(in_simpler | (np.triu((reads + writes) @ writes.T, 1) > 0))
    needed = ordered & ~(ordered @ ordered) & ~in_simpler
    assert (closure(in_simpler | needed) == ordered).all()

    def run(explicit):
        with trace.device() as dev:
            x, tasks = dev.zeros((12, 16)), []
            for task, (kernel, rows) in enumerate(program):
                arguments = [x[each] for each in rows] + [1.0] * (kernel is fill)
                after = [tasks[earlier] for earlier in np.flatnonzero(explicit[:, task])]
                tasks.append(dev.submit(kernel, *arguments, after=after))
        return sum(group[1] for group in trace.missed())

    assert run(np.zeros_like(needed)) == needed.sum() > 0
    found = np.zeros_like(needed)
    for producer, consumer, _ in trace.edges():
        found[producer, consumer] = True
    assert (closure(found) == ordered).all()
    assert run(needed) == 0


def test_a_plain_device_keeps_no_journal():
    with Device() as dev:
        assert dev._connection.journal is None
