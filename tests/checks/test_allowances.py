"""`# ringside: allow(kind)` covers its own statement, and nothing else."""

import numpy as np
import pytest

from runtime.errors import CompileError, TaskError

SOURCE = """
@pl.func
def first(x):
    return x[0]

@pl.kernel
def kernel(x: pl.In, out: pl.Out):
    {}
"""


def read_unwritten(device, module_from, body):
    kernel = module_from(SOURCE.format(body.replace("\n", "\n    "))).kernel
    device.submit(kernel, device.empty(8, np.float32), device.zeros(8, np.float32))
    device.wait()


@pytest.mark.parametrize(
    "body",
    [
        "out[0] = x[0]  # ringside: allow(uninitialized)",
        "out[0] = x[0]  # noqa  #Ringside:allow( data-race, Uninitialized, ) any value will do",
        "pl.store(\n    out, pl.load(x)\n)  # ringside: allow(uninitialized)",
        "out[0] = first(x)  # ringside: allow(uninitialized)",
        "if x[0] > 0:  # ringside: allow(uninitialized)\n    out[0] = 1",
    ],
)
def test_an_allowed_hazard_passes(device, module_from, body):
    read_unwritten(device, module_from, body)


@pytest.mark.parametrize(
    "body",
    [
        "out[0] = x[0]  # ringside: allow(data-race)",
        "out[0] = x[0]  # ringside: allow(uninitialized)\nout[1] = x[1]",
        "if True:  # ringside: allow(uninitialized)\n    out[0] = x[0]",
        "out[0] = x[0] + len('# ringside: allow(uninitialized)')",
    ],
)
def test_other_lines_and_kinds_are_still_reported(device, module_from, body):
    with pytest.raises(TaskError, match=r"\[uninitialized\]"):
        read_unwritten(device, module_from, body)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("out[0] = 1  # ringside: allow(race)", "`race` is not a hazard.*data-race"),
        ("out[0] = 1  # ringside: allow(out-of-bounds)", "`out-of-bounds` is not a hazard"),
        ("out[0] = 1  # ringside: allow data-race", "write this comment as"),
        ("# ringside: allow(data-race)\nout[0] = 1", "allows nothing"),
    ],
)
def test_a_comment_that_cannot_work_is_refused(device, module_from, body, problem):
    with pytest.raises(CompileError, match=rf"(?s)\[compile\].*{problem}.*\.py:9\b"):
        read_unwritten(device, module_from, body)
