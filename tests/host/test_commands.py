import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.examples import bundled

ROOT = Path(__file__).parents[2]

PROGRAM = """
import sys
import numpy as np
from aicore_sim import lang as pl
from orchestrator.testing import assert_close
from neighbour import SIZE

@pl.kernel
def poke(x: pl.Out, index: int):
    x[index] = 1.0

{prefix}def main(dev):
    x = dev.zeros(SIZE)
    {body}
"""


@pytest.fixture
def orchestrator(tmp_path):
    def run(*arguments, python=(), **environment):
        return subprocess.run(
            [sys.executable, *python, "-m", "orchestrator", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def write_program(folder, body, prefix=""):
    (folder / "sub").mkdir()
    (folder / "sub/neighbour.py").write_text("SIZE = 4")
    text = PROGRAM.format(body=body, prefix=prefix)
    (folder / "sub/program.py").write_text(text, "utf-8-sig", newline="\r\n")
    return "sub/program.py"


def test_vector_example_needs_no_numba(orchestrator):
    result = orchestrator("run", "vector_example", python=["-X", "importtime"])
    assert result.returncode == 0, result.stderr
    assert "max diff 0, 0 errors in 16,384 elements" in result.stdout
    assert "passed: 5 tasks on a5" in result.stdout
    assert "numba" not in result.stderr


def test_benchmark_bgemm(orchestrator):
    result = orchestrator("run", "benchmark_bgemm", "--platform", "a2a3", "--", "--groups", "10")
    assert "passed: 40 tasks on a2a3" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("body", "status", "output"),
    [
        ("dev.submit(poke, x, 3)", 0, "passed: 1 task"),
        ("dev.submit(poke, x, 4)", 1, "[out-of-bounds]"),
        ("dev.submit(poke, x, 4); sys.exit(0)", 1, "x[index] = 1.0"),
        ("assert_close(x, 2)", 1, "max diff 2, 4 errors"),
        ("x[9]", 1, "program.py:14"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("sys.exit(7)", 1, "failed"),
        ("print(sys.argv[1:], dev.settings.workers, dev.settings.id)", 0, "['--set', 'a b'] 3 4"),
    ],
)
def test_status_and_summary(orchestrator, tmp_path, body, status, output):
    program = write_program(tmp_path, body)
    options = ["--set", "workers=3", "--set", "checks=bounds", "--device", "4-7"]
    result = orchestrator("run", program, *options, "--", "--set", "a b")
    assert result.returncode == status, result.stderr
    assert output in result.stdout + result.stderr


def test_an_async_main_is_run(orchestrator, tmp_path):
    program = write_program(tmp_path, "await dev.wait_async(); assert_close(x, 1)", "async ")
    assert orchestrator("run", program).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["run", "nothing.py"], "vector_example"),
        (["run", "empty.py"], "main(dev)"),
        (["run", "vector_example", "--set", "wrkers=2"], "workers"),
        (["run", "vector_example", "--set", "workers"], "KEY=VALUE"),
        (["run", "vector_example", "--set", "faults.nothing=true"], "nothing"),
        (["run", "vector_example", "--device", "first"], "first"),
        (["run", "vector_example", "--platform", "z80"], "z80"),
        (["examples", "nothing"], "vector_example"),
    ],
)
def test_bad_usage(orchestrator, tmp_path, arguments, cause):
    (tmp_path / "empty.py").touch()
    result = orchestrator(*arguments)
    assert result.returncode == 2
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_examples_are_listed_and_copied_but_never_overwritten(orchestrator, tmp_path):
    listed = orchestrator("examples").stdout.splitlines()
    assert [line.split()[0] for line in listed] == list(bundled())
    assert orchestrator("examples", "vector_example").returncode == 0
    copy = tmp_path / "vector_example.py"
    copy.write_text(copy.read_text().replace("pl.load(x) * pl.load(y)", "pl.load(x) - pl.load(y)"))
    assert orchestrator("examples", "vector_example").returncode == 2
    assert "max diff 43" in orchestrator("run", copy.name).stdout


def test_a_first_run_says_what_it_does_and_a_damaged_cache_is_rebuilt(orchestrator, tmp_path):
    cache = tmp_path / "cache"
    first = orchestrator("run", "vector_example", RINGSIDE_CACHE_DIR=str(cache))
    assert first.returncode == 0, first.stderr
    assert "compiling the runtime" in first.stderr
    assert orchestrator("run", "vector_example", RINGSIDE_CACHE_DIR=str(cache)).stderr == ""
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:-7])
    assert orchestrator("run", "vector_example", RINGSIDE_CACHE_DIR=str(cache)).returncode == 0


def test_a_reader_that_has_gone_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "orchestrator", "examples"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
