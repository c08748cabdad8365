"""What the command line and the pytest plugin add to the work that they are asked to do."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import Row, compare
from benchmarks.startup import python, vector_example
from runtime.processes import PACKAGES_ROOT

TASKS, TESTS, BUNDLES = 400_000, 400, 300
command = partial(python, "-m", "orchestrator")

INCREMENT = """
from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close

@pl.kernel
def increment(x: pl.InOut):
    pl.store(x, pl.load(x) + 1.0)
"""

MANY_TASKS = f"""{INCREMENT}
def main(dev):
    x = dev.zeros((1000, 16))
    for task in range({TASKS}):
        dev.submit(increment, x[task % 1000])
    assert_close(x, {TASKS // 1000})

if __name__ == "__main__":
    with Device() as dev:
        main(dev)
"""

MANY_TESTS = f"""{INCREMENT}
import pytest

@pytest.mark.platforms("a5", "wave64")
@pytest.mark.parametrize("number", range({TESTS}))
def test_one_task(device, number):
    x = device.zeros((1, 16))
    device.submit(increment, x)
    assert_close(x, 1.0)
"""

# What people write without the plugin: one device for the session, which nothing checks.
OWN_FIXTURE = """
import pytest
from orchestrator import Device

def pytest_configure(config):
    config.addinivalue_line("markers", "platforms")

@pytest.fixture(scope="session")
def device():
    with Device() as device:
        yield device
"""

_TILE = "B.DIM zero, 16, ->LB0\nB.DIM zero, 4, ->LB1\n"
LOAD = f"BSTART.TLOAD FP32\n{_TILE}B.IOR a0\nB.IOT mask=1111, last, ->t<256B>\n"
ADD = f"BSTART.VEC TADDS, FP32\n{_TILE}B.IOR a2\nB.IOT t#1, mask=1111, last, ->t<256B>\n"
STORE = f"BSTART.TSTORE FP32\n{_TILE}B.IOR a1\nB.IOT t#1, mask=1111, last\nBSTOP\n"


def bundle(folder: Path, additions: int) -> None:
    (folder / "add.pto").write_text(LOAD + f"{ADD}BSTOP\n.free t#2\n" * additions + STORE)
    np.save(folder / "x.npy", np.zeros((4, 16), np.float32))
    files = f"--load=a0={folder}/x.npy", f"--store=a1={folder}/out.npy"
    command("bundle", f"{folder}/add.pto", *files, "--reg=a2=1.0")
    assert (np.load(folder / "out.npy") == additions).all()


def commands(folder: Path) -> Iterator[Row]:
    nothing = partial(python, "-c", "pass")
    yield compare("`examples`", partial(command, "examples"), nothing, "`python -c pass`")
    for name, ours in {
        "`inspect` a small kernel": partial(command, "inspect", "vector_example:add"),
        "`inspect` a kernel of attention": partial(command, "inspect", "paged_attention:merge"),
        "`bundle`, 3 bundles": partial(bundle, folder, 1),
        f"`bundle`, {BUNDLES} bundles": partial(bundle, folder, BUNDLES - 2),
    }.items():
        yield compare(name, ours, vector_example, "`run vector_example`", repeats=3)
    (program := folder / "many_tasks.py").write_text(MANY_TASKS)
    ours, script = partial(command, "run", str(program)), partial(python, str(program))
    yield compare(f"`run`, {TASKS:,} tasks and their summary", ours, script, "a script", repeats=3)


def plugin(folder: Path) -> Iterator[Row]:
    def session(name: str, conftest: str, *options: str) -> None:
        (tests := folder / name).mkdir(exist_ok=True)
        (tests / "conftest.py").write_text(conftest)
        (tests / "test_many.py").write_text(MANY_TESTS)
        arguments = [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", *options]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output = subprocess.run(arguments, cwd=tests, env=env, capture_output=True).stdout
        assert re.search(rb"\b%d passed" % TESTS, output), output

    for label, options in (("", ()), (", xdist with 2 workers", ("-n", "2"))):
        yield compare(
            f"a test with the plugin{label}",
            partial(session, "ours", 'pytest_plugins = ["orchestrator.pytest_plugin"]', *options),
            partial(session, "theirs", OWN_FIXTURE, *options),
            "one unchecked device",
            per=TESTS,
            repeats=3,
        )


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(os.environ, PYTHONPATH=str(PACKAGES_ROOT)),
    ):
        yield from commands(Path(name))
        yield from plugin(Path(name))
