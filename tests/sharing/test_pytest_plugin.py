"""The plugin, as another project's test suite meets it."""

import sys

import pytest

KERNELS = """
import os
import numpy as np
import pytest
from aicore_sim import lang as pl
from orchestrator import TaskError

@pl.kernel
def count(x: pl.InOut, limit: int):
    assert limit >= 0
    while x[0] != limit:
        x[0] = (x[0] + 1) % 1000
"""

WRECKERS = """
seen = []

def use(device):
    seen.append(device)
    x = device.zeros(1, np.int64)
    device.submit(count, x, 5)
    assert x.item() == 5
    assert device.statistics().scope_depth == 0

def wreck(how, device):
    if how == "fails_while_spinning":
        device.submit(count, device.zeros(1, np.int64), 1000)
        assert False
    if how in ("unseen_error", "seen_error"):
        device.submit(count, device.zeros(1, np.int64), -1)
    if how == "seen_error":
        with pytest.raises(TaskError):
            device.wait()
    if how == "closes":
        device.close()
    if how == "leaves_a_scope_open":
        device.scope().__enter__()
    if how == "takes_some_heap":
        device.alloc(1024, np.uint8)
    if how == "kills_the_aicpu":
        os.kill(device.statistics().aicpu_pid, 9)

@pytest.mark.parametrize("how", ["fails_while_spinning", "unseen_error", "seen_error", "closes",
                                 "leaves_a_scope_open", "takes_some_heap", "kills_the_aicpu"])
def test_wrecks(device, how):
    assert device not in seen
    use(device)
    wreck(how, device)

def test_is_tidy(device):
    assert device not in seen
    use(device)

@pytest.mark.asyncio
async def test_gets_the_same_device(device, devices):
    assert device is seen[-1] is devices[0]
    await device.wait_async()
"""

OPTIONS = """
@pytest.mark.platforms(["a2a3sim"])
@pytest.mark.parametrize("repeat", range(2))
def test_ids(device, devices, repeat):
    assert [each.settings.id for each in devices] == [0, 2, 3]
    assert {each.chip.name for each in devices} == {"a2a3"}
    assert device.settings.id == {"gw0": 0, "gw1": 2}[os.environ["PYTEST_XDIST_WORKER"]]

@pytest.mark.platforms("a5", "wave64")
def test_elsewhere():
    assert False
"""


@pytest.fixture
def run_suite(host):
    def run(tests, *options, **keywords):
        (host.folder / "conftest.py").write_text('pytest_plugins = ["orchestrator.pytest_plugin"]')
        (host.folder / "test_it.py").write_text(KERNELS + tests)
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "-p", "no:hypothesispytest"]
        return host.run(*command, *options, **keywords)

    return run


def test_a_wrecked_device_is_replaced_and_a_clean_one_reused(run_suite):
    report = run_suite(WRECKERS).stdout
    assert "1 failed, 8 passed" in report and "1 error in" in report, report
    assert "FAILED test_it.py::test_wrecks[fails_while_spinning]" in report
    assert "ERROR test_it.py::test_wrecks[unseen_error]" in report


def test_options_and_the_marker_under_xdist(run_suite):
    report = run_suite(OPTIONS, "-n", "2", "--platform", "a2a3", "--device", "0,2-3").stdout
    assert "2 passed, 1 skipped" in report, report


@pytest.mark.parametrize(
    ("tests", "options", "named"),
    [
        ("", ["--device", "3-1"], "--device"),
        ("", ["--device", "4,6"], "does not hold device 6"),
        ("", ["--platform", "a6"], "unknown platform"),
        ("@pytest.mark.platforms('a55')\ndef test_it(): pass", [], "Did you mean `a5`"),
    ],
)
def test_mistakes_are_named(run_suite, tests, options, named):
    result = run_suite(tests, *options, env={"TASK_DEVICE": "4,5"})
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert named in result.stderr
