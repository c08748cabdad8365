"""Small kernels, and ways to hold a task back, that the runtime's tests share."""

import contextlib
import time

import numpy as np
import psutil
import pytest

from aicore_sim import lang as pl
from orchestrator import RingsideError


@pl.kernel
def fill(out: pl.Out, value: float):
    pl.store(out, pl.full(out.shape, value, out.dtype))


@pl.kernel
def copy(source: pl.In, out: pl.Out):
    pl.store(out, pl.load(source))


@pl.kernel
def increment(x: pl.InOut):
    pl.store(x, pl.load(x) + 1)


@pl.kernel
def spin(x: pl.InOut):
    while True:  # the endless loop
        x[0] += 1  # ringside: allow(data-race)


@pl.kernel
def fail(out: pl.Out, ok: bool):
    assert ok, "told to fail"  # the failing assert
    pl.store(out, pl.full(out.shape, 1, out.dtype))


@pl.func
def pass_gate(gate):
    while gate[0] == 0:
        pass


@pl.kernel
def gated_fill(gate: pl.In, out: pl.Out, value: float):
    pass_gate(gate)
    pl.store(out, pl.full(out.shape, value, out.dtype))


@pl.kernel
def gated_copy(gate: pl.In, source: pl.In, out: pl.Out):
    pass_gate(gate)
    pl.store(out, pl.load(source))


class Gate:
    """Holds tasks for as long as a test likes, with no timing involved."""

    def __init__(self, device):
        self.tensor = device.zeros(1, np.int32)

    def open(self):
        self.tensor._view[0] = 1  # behind the tensormap's back, as `copy_from` would wait


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


@contextlib.contextmanager
def raises(kind, *fragments):
    """Expect this kind of error, with each fragment in its message."""
    with pytest.raises(RingsideError) as caught:
        yield caught
    assert caught.value.kind == kind, caught.value
    for fragment in fragments:
        assert fragment in str(caught.value), caught.value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True
