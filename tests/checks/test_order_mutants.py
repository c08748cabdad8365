"""Take each `after`, barrier and signal out of the bundled programs in turn."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

from orchestrator import Device, RingsideError, collectives, examples
from orchestrator.program import load_program
from tests.runtime.kernels import raises

# Without a notification, the wait for it never ends.
KINDS = {
    "pl.sync_all": "data-race",
    "pl.wait": "data-race",
    "barrier": "data-race",
    "pl.notify": "deadlock",
}
ARGUMENTS = {
    "ep_dispatch_combine": ["--tokens", "16", "--width", "64"],
    "allreduce": ["--ranks", "3"],
}


def mutants(path):
    """Each is (the function, the line, the text without one piece of order, the error)."""
    lines = path.read_text().splitlines(keepends=True)

    def without(node, replacement):
        [line] = lines[node.lineno - 1 : node.end_lineno]
        changed = line[: node.col_offset] + replacement + line[node.end_col_offset :]
        return "".join([*lines[: node.lineno - 1], changed, *lines[node.lineno :]])

    for function in ast.walk(ast.parse("".join(lines))):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.keyword) and node.arg == "after":
                yield function.name, node.lineno, without(node.value, "()"), "data-race"
            elif isinstance(node, ast.Call) and (kind := KINDS.get(ast.unparse(node.func))):
                yield function.name, node.lineno, without(node, "pass"), kind


EXAMPLES = [
    pytest.param(path.stem, text, kind, id=f"{path.name}:{line}")
    for path in sorted(Path(examples.__file__).parent.glob("*.py"))
    for _, line, text, kind in mutants(path)
]
COLLECTIVES = [
    pytest.param(function.removesuffix("_kernel"), text, id=f"{function}:{line}")
    for function, line, text, _ in mutants(Path(collectives.__file__))
    # A broadcast's two kernels share their barriers, so each has to keep as many as the other.
    if function not in ("barrier", "send_kernel", "receive_kernel")
]


@pytest.fixture(scope="module")
def leader():
    with Device(workers=2) as device:
        yield device


def load(tmp_path, text):
    (tmp_path / "mutant.py").write_text(text)
    return load_program(tmp_path / "mutant.py")


def drain(group):
    """A mistake may be found in several places."""
    for _ in range(20):
        try:
            return group.wait()
        except RingsideError as error:
            assert error.kind in ("data-race", "deadlock")


@pytest.mark.parametrize(("name", "text", "kind"), EXAMPLES)
def test_an_example_needs_each_piece_of_its_order(leader, tmp_path, monkeypatch, name, text, kind):
    monkeypatch.setattr(sys, "argv", [name, *ARGUMENTS.get(name, [])])
    with raises(kind):
        load(tmp_path, text).main(leader)
    drain(leader.group())


@pytest.mark.parametrize(("name", "text"), COLLECTIVES)
def test_a_collective_needs_each_barrier(leader, tmp_path, name, text):
    group, collective = leader.group(3), getattr(load(tmp_path, text), name)
    with raises("data-race"):
        for call in range(2):  # the last barrier protects the windows from the next call
            values = np.arange(3 * 48, dtype=np.float32).reshape(3, 48) + 1000 * call
            collective(group, [chip.tensor(row) for chip, row in zip(group, values, strict=True)])
        group.wait()
    drain(group)


def test_every_kind_of_order_is_covered():
    texts = "".join(path.read_text() for path in Path(examples.__file__).parent.glob("*.py"))
    assert all(f"{call}(" in texts for call in KINDS)
    assert "after=" in texts
