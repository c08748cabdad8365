"""Take each barrier and fence out of the SIMT examples and benchmarks in turn."""

import ast
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from orchestrator import examples
from orchestrator.program import load_program
from tests.runtime.kernels import raises

ORDER = ("pl.syncthreads()", "pl.threadfence()", "pl.threadfence_block()")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "simt.py"


def mutants(*paths):
    for path in paths:
        lines = path.read_text().splitlines(keepends=True)
        for function in ast.parse("".join(lines)).body:
            for node in ast.walk(function):
                if isinstance(node, ast.Expr) and (call := ast.unparse(node)) in ORDER:
                    changed = list(lines)
                    changed[node.lineno - 1] = lines[node.lineno - 1].replace(call, "pass")
                    yield pytest.param(function.name, changed, id=f"{path.name}:{node.lineno}")


def load(tmp_path, lines):
    (tmp_path / "mutant.py").write_text("".join(lines))
    return load_program(tmp_path / "mutant.py")


@pytest.mark.parametrize(
    ("name", "lines"), list(mutants(*sorted(Path(examples.__file__).parent.glob("*.py"))))
)
def test_an_example_needs_each(device, tmp_path, monkeypatch, name, lines):
    monkeypatch.setattr(sys, "argv", ["mutant"])
    with raises("data-race", f"kernel `{name}`"):
        load(tmp_path, lines).main(device)


@pytest.mark.parametrize(("name", "lines"), list(mutants(BENCHMARKS)))
def test_a_benchmark_needs_each(device, tmp_path, name, lines):
    with mock.patch.dict("os.environ"):  # it turns numba's simulator on
        [work] = (x for x in load(tmp_path, lines).workloads() if x.kernel.name == name)
    arguments = [device.tensor(x) if isinstance(x, np.ndarray) else x for x in work.arguments]
    device.submit(work.kernel, *arguments, **work.launch)
    with raises("data-race", f"kernel `{name}`"):
        device.wait()
