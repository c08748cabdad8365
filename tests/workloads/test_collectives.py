import numpy as np
import pytest
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import Device, TaskError, UsageError, collectives
from orchestrator.testing import assert_close


@pytest.fixture(scope="module")
def leader():
    with Device() as dev:
        yield dev


def spread(group, arrays):
    return [chip.tensor(array) for chip, array in zip(group, arrays, strict=True)]


def assert_each(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_close(tensor, array, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "part", "dtype"),
    [
        (1, (5,), np.float32),
        (2, (1,), np.float32),
        (2, (0, 3), np.float32),
        (3, (3, 3001), np.float32),
        (4, (collectives.TILE,), np.int32),
        (5, (2, 3, 4), bfloat16),
    ],
)
def test_collectives_equal_numpy_with_many_in_flight(leader, ranks, part, dtype):
    group, random, results = leader.group(ranks), np.random.default_rng(0), []
    for root in range(3):
        x = random.integers(-50, 50, (ranks, ranks * part[0], *part[1:])).astype(dtype)
        inputs, total = spread(group, x), x.astype(np.float32).sum(axis=0).astype(dtype)
        exchanged = x.reshape(ranks, ranks, *part).swapaxes(0, 1).reshape(x.shape)
        results += [
            (collectives.allreduce(group, inputs), [total] * ranks),
            (collectives.allreduce(group, inputs, op="max"), [x.max(axis=0)] * ranks),
            (collectives.reduce_scatter(group, inputs), np.split(total, ranks)),
            (collectives.reduce_scatter(group, inputs, op="min"), np.split(x.min(axis=0), ranks)),
            (collectives.allgather(group, inputs), [np.concatenate(x)] * ranks),
            (collectives.all_to_all(group, inputs), exchanged),
            (collectives.broadcast(group, inputs, root % ranks), [x[root % ranks]] * ranks),
        ]
    for tensors, arrays in results:
        assert_each(tensors, arrays)


def test_allreduce_in_place_with_fewer_elements_than_ranks(leader):
    tensors = spread(leader.group(3), np.ones((3, 2), np.int32))
    for _ in range(19):
        collectives.allreduce(leader.group(3), tensors, tensors)
    assert_each(tensors, [3**19] * 3)


def test_a_recorded_collective_can_be_replayed(leader):
    group = leader.group(2)
    tensors = spread(group, np.ones((2, 5000), np.int16))
    with group[0].record() as first, group[1].record() as second:
        collectives.allreduce(group, tensors, tensors)
    for graph in (first, second):
        for _ in range(10):
            graph.replay()
    assert_each(tensors, [1024] * 2)


@pl.kernel
def fail(out: pl.Out):
    out[len(out)] = 0


def test_a_failed_rank_is_named_and_later_collectives_work(leader):
    group = leader.group(3)
    inputs = spread(group, np.ones((3, 8), np.float32))
    group[1].submit(fail, inputs[1])
    collectives.allreduce(group, inputs)
    with pytest.raises(TaskError, match=r"(?s)deadlock.*rank 1"):
        group.wait()
    with pytest.raises(TaskError, match="out-of-bounds"):
        group.wait()
    assert_each(collectives.allreduce(group, spread(group, np.float32([[1], [2], [4]]))), [7] * 3)


def test_bad_arguments_are_refused_before_any_rank_starts(leader):
    group = leader.group(2)
    good, odd = (spread(group, np.zeros((2, rows, 4), np.float32)) for rows in (4, 3))
    before = [chip.statistics().tasks for chip in group]
    for call, words in [
        (lambda: collectives.allreduce(group, good[:1]), "a list of 2 tensors"),
        (lambda: collectives.allreduce(group, good[0]), "a list of 2 tensors"),
        (lambda: collectives.allreduce(group, [good[0]] * 2), r"inputs\[1\]` belongs to another"),
        (lambda: collectives.allreduce(group, [good[0], odd[1]]), r"inputs\[1\]` is Tensor"),
        (lambda: collectives.allreduce(group, good, odd), r"must have shape \(4, 4\)"),
        (lambda: collectives.allreduce(group, good, op="mean"), "`op` must be"),
        (lambda: collectives.allgather(group, [good[0], good[1].T]), "not evenly spaced"),
        (lambda: collectives.reduce_scatter(group, odd), "cannot be split among 2"),
        (lambda: collectives.all_to_all(group, odd), "cannot be split among 2"),
        (lambda: collectives.broadcast(group, good, root=2), "from 0 to 1, not 2"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    assert [chip.statistics().tasks for chip in group] == before
