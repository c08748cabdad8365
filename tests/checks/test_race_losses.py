"""Which tensors a race loses, however the tasks happen to be timed."""

import pytest

from aicore_sim import lang as pl
from orchestrator import TaskError
from tests.checks.test_manual_scope_proofs import hold, move, put, put_if
from tests.checks.test_random_races import verdicts
from tests.runtime.kernels import Gate, wait_for


@pl.kernel
def swap_rows(source: pl.In, x: pl.InOut):
    pl.store(x[pl.block_idx.x], pl.load(x[1 - pl.block_idx.x]) + pl.load(source[0]))


def lost(*tensors):
    def is_lost(tensor):
        try:
            tensor.numpy()
        except TaskError:
            return True
        return False

    return [is_lost(tensor) for tensor in tensors]


def settle(device):
    wait_for(lambda: device.statistics().unretired == 0)


@pytest.mark.parametrize("start", ["outside a scope", "within its scope", "after its scope"])
def test_a_race_within_a_task_loses_only_what_comes_of_its_outputs(device, start):
    source, x, derived, gate = *(device.zeros((2, 16)) for _ in range(3)), Gate(device)
    held = device.submit(hold, gate.tensor) if start == "after its scope" else ()
    with device.scope(manual=start != "outside a scope"):
        device.submit(swap_rows, source, x, blocks=2, after=held)
        if not held:
            settle(device)
    device.submit(move, x, derived, 1)
    device.submit(put, source, 1)
    device.activity()  # the AICPU has seen the scope end
    gate.open()
    assert verdicts(device.wait) == {"data-race"}
    assert lost(source, x, derived) == [False, True, True]


@pytest.mark.parametrize("rival_is_late", [False, True])
def test_once_another_task_is_part_of_it_whatever_followed_is_lost(device, rival_is_late):
    source, x, gate = device.zeros((2, 16)), device.zeros((2, 16)), Gate(device)
    with device.scope(manual=True):
        held = device.submit(hold, gate.tensor)
        device.submit(swap_rows, source, x, blocks=2, after=() if rival_is_late else held)
        device.submit(put, x, 5, after=held if rival_is_late else ())
    device.submit(put, source, 1)
    wait_for(lambda: device.statistics().failures or not rival_is_late)
    gate.open()
    assert verdicts(device.wait) == {"data-race"}
    assert lost(source, x) == [True, True]


@pytest.mark.parametrize("is_queued_behind", [False, True])
def test_a_task_of_the_next_scope_follows_a_race_wherever_it_was_queued(device, is_queued_behind):
    for _ in range(20):
        source, x = device.zeros((2, 16)), device.zeros((2, 16))
        with device.scope(manual=True):
            device.submit(put_if, x, 5)
            settle(device)
            device.submit(move, source, x, 1)
            if not is_queued_behind:
                settle(device)
        with device.scope(manual=True):
            device.submit(put_if, source, 1)
            settle(device)
        assert verdicts(device.wait) == {"data-race"}
        assert lost(source, x) == [True, True]
