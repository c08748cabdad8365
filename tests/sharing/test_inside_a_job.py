"""A `Device` that is opened inside a job."""

import re

import pytest

from orchestrator import Device, UsageError

SPINNER = """\
import signal
from aicore_sim import lang as pl

@pl.kernel
def spin(flag: pl.In):
    while flag[0] == 0:
        pass

def main(dev):
    signal.signal(signal.SIGTERM, lambda *_: exit(print("my own handler")))
    dev.submit(spin, dev.zeros(1, "int32"))
"""


def test_it_takes_the_first_id_and_refuses_those_of_others(monkeypatch, tmp_path):
    monkeypatch.setenv("TASK_DEVICE", "7,4")
    with Device() as first, Device(id=4) as second:
        assert (first.settings.id, second.settings.id) == (7, 4)
    (tmp_path / "zero.toml").write_text("id = 0")
    for keywords in ({"id": 0}, {"config": tmp_path / "zero.toml"}):
        with pytest.raises(UsageError, match="does not hold device 0: TASK_DEVICE is 7,4"):
            Device(**keywords)


def test_a_job_without_a_card_gets_no_device(host):
    result = host.submit("--run", "python -m orchestrator run vector_example")
    assert result.returncode == 2
    assert "--device auto" in result.stdout


def test_an_overrun_names_the_kernel_core_and_line(host):
    (host.folder / "spinner.py").write_text(SPINNER)
    assert host.run(*host.orchestrator, "run", "vector_example").returncode == 0  # warms the cache
    command = "python -m orchestrator run spinner.py > hidden.txt"
    result = host.submit("--max-time", "4", "--device", "5", "--run", command)
    assert result.returncode == 143
    assert re.search(
        r"Raise --max-time.*\n<Device 5: a5> of process \d+:\n"
        r"  kernel `spin` on core aiv\d+ is at spinner.py:6, submitted at spinner.py:11\n",
        result.stdout,
    ), result.stdout
    assert "my own handler" in (host.folder / "hidden.txt").read_text()
