import itertools
import os
import signal
import subprocess
import sys

import pytest

from orchestrator import Device
from tests.runtime.kernels import copy, fail, fill, increment, raises, spin, wait_for
from tests.tracing.conftest import ROOT

FILES = ["graph.json", "perfetto.json", "report.html"]
OVERWRITES = """
x, y = dev.zeros((3, 16)), dev.zeros((3, 16))
for row in range(3):
    dev.submit(copy, x[row], y[row])
    dev.submit(fill, x[row], 1.0)
"""


def test_perfetto_has_a_lane_for_each_core_and_a_flow_for_each_dependency(trace):
    with trace.device() as dev:
        x, y = dev.zeros((1, 16)), dev.zeros((1, 16))
        dev.submit(fill, x, 1.0, blocks=6, sync_start=True)
        for _ in range(20):
            with dev.scope():
                temporary = dev.alloc((1, 16))
                dev.submit(copy, x, temporary)
                dev.submit(copy, temporary, y)
        y.numpy()
    lanes = {e["tid"]: e["args"]["name"] for e in trace.events("M") if e["name"] == "thread_name"}
    slices = sorted(trace.events("X"), key=lambda event: (event["tid"], event["ts"]))
    assert len({lanes[each["tid"]] for each in slices if each["name"] == "fill"}) == 6
    for earlier, later in itertools.pairwise(slices):
        assert earlier["tid"] != later["tid"] or earlier["ts"] + earlier["dur"] <= later["ts"]

    def slice_at(flow):
        in_lane = [each for each in slices if each["tid"] == flow["tid"]]
        (found,) = [each for each in in_lane if 0 <= flow["ts"] - each["ts"] < each["dur"]]
        return found["args"]["task"]

    ends = {flow["id"]: flow for flow in trace.events("f")}
    flows = [(start, ends[start["id"]]) for start in trace.events("s")]
    assert all(start["ts"] <= end["ts"] for start, end in flows)
    pairs = sorted((slice_at(start), slice_at(end)) for start, end in flows)
    assert pairs == sorted({edge[:2] for edge in trace.edges()})
    counters = trace.events("C")
    assert [e["args"]["tasks"] for e in counters if e["name"] == "task ring"][-1] == 0
    assert min(e["args"]["bytes"] for e in counters if e["name"] == "heap ring 1") == 1024


def test_a_long_runs_peak_of_memory_is_seen(trace):
    with trace.device() as dev:
        for _ in range(5000):
            with dev.scope():
                dev.alloc(16)
        with dev.scope(), dev.scope():
            for _ in range(300):
                dev.alloc(16)
    peak = max(e["args"]["bytes"] for e in trace.events("C") if e["name"] == "heap ring 2")
    assert (300 - 64) << 10 <= peak <= 300 << 10


def test_a_failure_is_traced(trace):
    with raises("assert"), trace.device() as dev:
        x, y = dev.zeros((1, 16)), dev.zeros((1, 16))
        dev.submit(increment, y)
        dev.submit(fail, x, False)
        dev.submit(copy, x, y)
    assert trace.states() == {0: "finished", 1: "failed", 2: "cancelled"}
    assert trace.page().count('"message": "[assert]') == 1


def test_a_lost_device_is_traced(trace):
    with raises("device-lost"), trace.device() as dev:
        x = dev.zeros(1)
        dev.submit(increment, x)
        dev.submit(spin, x)
        wait_for(lambda: x._view[0] > 1)  # a core shows as busy while it still loads the kernel
        os.kill(dev.statistics().aicpu_pid, signal.SIGKILL)
    assert trace.states() == {0: "finished", 1: "running"}
    assert "lost its AICPU" in trace.page()


def test_a_group_that_is_never_closed_is_traced_at_exit(trace):
    program = f"""
from orchestrator import Device
from tests.runtime.kernels import increment
dev = Device(trace={str(trace.folder)!r})
for rank, each in enumerate(dev.group(2)):
    for _ in range(rank + 1):
        each.submit(increment, each.zeros(4))
dev.group().wait()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)
    assert [len(trace.graph(name)["tasks"]) for name in ("graph.json", "graph.rank1.json")] == [
        1,
        2,
    ]
    pids = [event["pid"] for event in trace.events("X") if event["name"] == "increment"]
    assert pids == [1000, 2000, 2000]
    with trace.device():
        pass
    assert sorted(os.listdir(trace.folder)) == FILES  # the other rank's were out of date


def test_a_forked_child_neither_writes_the_trace_nor_catches_sigterm(start, trace):
    body = """
dev.submit(increment, dev.zeros(4))
if not (child := os.fork()):
    dev.close()
    os.kill(os.getpid(), 15)
    time.sleep(60)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), os.listdir("trace"))
"""
    output, errors = start(body, "--trace", "trace").communicate(timeout=120)
    assert output.startswith("-15 []") and "interrupted" not in errors
    assert trace.states() == {0: "finished"}


def test_files_of_others_are_kept(trace, tmp_path):
    trace.folder.mkdir()
    (trace.folder / "graph.json").write_text("mine")
    (tmp_path / "elsewhere").write_text("mine")
    (trace.folder / "report.html").symlink_to(tmp_path / "elsewhere")
    for _ in range(2):
        with trace.device() as dev:
            dev.submit(None)
    assert sorted(os.listdir(trace.folder)) == sorted([*FILES, "graph.1.json", "report.1.html"])
    assert (trace.folder / "graph.json").read_text() == trace.page() == "mine"
    assert len(trace.graph("graph.1.json")["tasks"]) == 1


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for value in (tmp_path / "file", tmp_path / "file/below", "", 3):
        with raises("config", "trace"):
            Device(trace=value)


def test_a_trace_that_cannot_be_written_does_not_hide_the_error(trace, capsys):
    with raises("assert"), trace.device() as dev:
        dev.submit(fail, dev.zeros(4), False)
        trace.folder.rmdir()
        trace.folder.touch()
    assert "cannot write the trace" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--trace", "trace"]])
def test_the_summary_counts_what_simpler_would_miss(start, trace, options):
    output, errors = start(OVERWRITES, *options).communicate(timeout=120)
    assert "simpler would miss 3 dependencies\n  3 write-after-read" in output, errors
    assert "at program.py:7, and add `after=[task]` at program.py:8" in output
    assert trace.folder.exists() == bool(options) == ("report.html" in errors)


def test_a_failed_run_leaves_its_trace(start, trace):
    trace.folder.mkdir()
    (trace.folder / "perfetto.json").write_text("mine")
    process = start(OVERWRITES + "1 / 0", "--trace", trace.folder)
    assert f"trace: {trace.folder}/report.html" in process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "ZeroDivisionError" in trace.page()
    assert len(trace.graph()["tasks"]) == 6
    assert sorted(os.listdir(trace.folder)) == sorted([*FILES, "perfetto.1.json"])
