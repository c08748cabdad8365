"""Manual scopes and predicates."""

import numpy as np
import pytest

from tests.runtime.kernels import (
    Gate,
    copy,
    fail,
    fill,
    gated_copy,
    gated_fill,
    increment,
    raises,
    wait_for,
)
from tests.runtime.test_dependencies import claim_for_writing


def test_only_after_orders_the_tasks_of_a_manual_scope(device):
    gate, x, y = Gate(device), device.zeros((2, 8)), device.empty(8)
    with device.scope(manual=True):
        held = device.submit(gated_fill, gate.tensor, x[0], 1.0)
        for _ in range(500):  # they claim what the held task writes, and do not wait for it
            last = device.submit(claim_for_writing, x)
        with device.scope(manual=True):
            device.submit(fill, y, 2.0, after=last)
        assert (y.numpy() == 2).all()
        device.submit(copy, x[0], x[1], after=held)
        gate.open()
        assert (x.numpy() == 1).all()  # the host still waits for whatever conflicts


def test_a_manual_scope_is_ordered_against_what_surrounds_it(device):
    first, second = Gate(device), Gate(device)
    x, y, z = device.zeros(8), device.zeros((2, 8)), device.zeros((2, 8))
    device.submit(gated_fill, first.tensor, x, 1.0)
    with device.scope(manual=True):
        device.submit(claim_for_writing, x)
        device.submit(copy, x, y[0])
        device.submit(gated_copy, second.tensor, x, y[1])
    with device.scope(manual=True):
        device.submit(copy, y, z)
    device.submit(fill, x, 2.0)
    wait_for(device.running)
    first.open()
    assert (y[0].numpy() == 1).all()
    second.open()
    assert (z.numpy() == 1).all()
    assert (x.numpy() == 2).all()


def test_an_automatic_scope_inside_a_manual_one_is_refused(device):
    with device.scope(manual=True), raises("invalid-args", "manual"), device.scope():
        pass


@pytest.mark.parametrize(
    ("dtype", "value", "runs"),
    [
        ("int32", 0, False),
        ("int32", -(2**31), True),
        ("int64", 1 << 40, True),
        ("bool", True, True),
        ("uint8", 128, True),
        ("float32", -0.0, False),
        ("float16", np.nan, True),
        ("float32", 1e-40, True),
    ],
)
def test_a_predicate_is_judged_once_its_writer_has_run(device, dtype, value, runs):
    gate, x, y = Gate(device), device.tensor(np.full(8, 42, np.float32)), device.empty(8)
    source, flags = (
        device.tensor(np.full(8, value, dtype)),
        device.tensor(np.full(8, 1 - runs, dtype)),
    )
    device.submit(gated_copy, gate.tensor, source, flags)
    device.submit(fill, x, 999.0, when=flags[3])
    device.submit(
        copy, device.tensor(np.full(8, 1 - runs, dtype)), flags
    )  # waits for the judgement
    device.submit(copy, x, y)
    gate.open()
    assert (y.numpy() == (999 if runs else 42)).all()


def test_a_predicate_must_be_one_written_element(device):
    x, flags = device.zeros(8), device.empty(8)
    for wrong in (flags, True):
        with raises("invalid-args", "one element"):
            device.submit(increment, x, when=wrong)
    device.submit(increment, x, when=flags[0])
    with raises("uninitialized", "`when`", "when=flags[0]"):
        device.wait()
    y = device.zeros(8)
    device.submit(fail, flags, False)
    device.submit(increment, y, when=flags[0])
    with raises("assert"):
        y.numpy()
