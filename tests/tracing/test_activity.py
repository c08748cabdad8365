import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from orchestrator import Device
from tests.runtime.kernels import Gate, copy, fill, gated_fill, increment, raises, spin, wait_for

HANGS = """
x, y = dev.zeros(16), dev.zeros(16)
dev.submit(spin, x)
dev.submit(copy, x, y)
wait_for(lambda: x._view[0])
print("hung", flush=True)
"""


def test_a_timeout_names_the_busy_core_and_what_each_task_awaits():
    with Device(task_timeout=0.5) as dev:
        x, y = dev.zeros(16), dev.zeros((31, 16))
        for kernel, *arguments in ((copy, x, y[0]), (fill, x, 1.0)):
            dev.submit(kernel, *arguments)  # compiled before the clock runs
        dev.wait()
        hung = dev.submit(spin, x)
        dev.submit(copy, x, y[0])
        for row in y[1:]:
            dev.submit(fill, row, 1.0, after=[hung])
        with raises("timeout") as caught:
            dev.wait()
    core, reader, followers = caught.value.message.split("at the timeout:\n")[1].splitlines()
    assert "kernel `spin` on core aiv" in core and "submitted at test_activity.py:" in core
    assert "task 3 (`copy`, submitted at test_activity.py:" in reader
    assert "awaits task 2 (`spin`" in reader and "for `source`: read-after-write" in reader
    assert "named in `after`; 29 more" in followers


def test_activity_looks_inside_replays_and_through_joins(device):
    gate, x, y = Gate(device), device.zeros(16), device.zeros((20, 16))
    with device.record() as graph:
        device.submit(increment, y[0])
        device.submit(gated_fill, gate.tensor, x, 1.0)
        for row in y[:16]:
            device.submit(copy, x, row)
        device.submit(fill, x, 2.0)
    graph.replay()
    device.submit(increment, x)
    try:
        wait_for(lambda: any("`gated_fill`" in line for line in device.running()))
        core, outside, readers, writer = wait_for(
            lambda: len(lines := device.activity()) == 4 and lines
        )
    finally:
        gate.open()
    assert "`gated_fill` on core" in core
    assert "`increment`" in outside and "awaits a replay" in outside
    assert "awaits task 1 (`gated_fill`" in readers and "15 more" in readers
    assert "`fill`" in writer and "`copy`" in writer and "write-after-read, and others" in writer
    device.wait()
    assert device.activity() == []


@pytest.mark.parametrize(
    ("stop", "rest", "status"),
    [(signal.SIGINT, "", 130), (signal.SIGINT, "time.sleep(60)", 130), (signal.SIGTERM, "", -15)],
)
def test_an_interrupted_run_says_what_it_was_doing_and_leaves_its_trace(
    start, trace, stop, rest, status
):
    process = start(HANGS + rest, "--trace", "trace")
    assert process.stdout.readline() == "hung\n"
    process.send_signal(stop)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == status, errors
    assert errors.count("kernel `spin` on core") == 1
    assert "task 1 (`copy`, submitted at program.py:7) awaits task 0" in errors
    assert trace.states() == {0: "running"}
    assert "awaits task 0" in trace.page()


def test_ctrl_c_in_a_script_adds_the_activity_to_its_traceback():
    with pytest.raises(KeyboardInterrupt) as caught, Device() as dev:
        dev.submit(spin, dev.zeros(1))
        wait_for(dev.running)
        signal.raise_signal(signal.SIGINT)
    assert "kernel `spin` on core" in caught.value.__notes__[0]


HELD = """
gate, x = Gate(dev), dev.zeros(16)
dev.submit(increment, x)
dev.submit(gated_fill, gate.tensor, x, 1.0)
{wait}
print("a line")
gate.open()
"""


def test_a_terminal_gets_a_progress_bar_that_gives_way_to_output(start, tmp_path):
    ours, theirs = pty.openpty()
    body = HELD.format(wait="wait_for(lambda: os.path.exists('seen'), 60)")
    process = start(body, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while select.select([terminal], [], [], 60)[0]:
            shown += terminal.read(4096)
            if b"50% of 2 tasks" in shown:
                (tmp_path / "seen").touch()
    assert process.wait(60) == 0
    assert b"[############............]  50% of 2 tasks" in shown
    left_on_screen = [line.split(b"\r\x1b[K")[-1] for line in shown.split(b"\r\n")]
    assert b"a line" in left_on_screen
    assert not any(b"%" in line for line in left_on_screen)


def test_a_log_gets_no_progress_bar(start):
    output, errors = start(HELD.format(wait="time.sleep(1.6)")).communicate(timeout=60)
    assert "passed" in output
    assert "%" not in output + errors and "\x1b" not in output + errors


def test_activity_is_described_with_a_very_long_chain_of_readers():
    readers = 600_000
    with Device(task_window=1 << 20) as dev:
        gate, x, y = Gate(dev), dev.empty(8), dev.empty((readers, 8))
        dev.submit(gated_fill, gate.tensor, x, 1.0)
        for row in y:
            dev.submit(copy, x, row)
        wait_for(lambda: "more tasks wait" in dev.activity()[-1])
        dev.close()


FORKS_IN_A_FRAME = """
import os, signal, sys, threading
from orchestrator import progress

drawing, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
progress._QUIET_SECONDS = 0
progress._Bar._text = lambda bar: drawing.set() or forking.wait() and None
with progress.progress_bar(None):
    drawing.wait()
    if not (child := os.fork()):
        signal.alarm(10)
        print("from the child", file=sys.stderr)
        os._exit(7)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_that_is_forked_while_the_bar_is_drawn_can_print(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(screen, "rb"), open(terminal, "wb") as stderr:
        status = subprocess.call([sys.executable, "-c", FORKS_IN_A_FRAME], stderr=stderr)
    assert status == 7
