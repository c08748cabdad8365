"""The progress bar of `run`, which only a terminal gets."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from orchestrator.device import Device

_QUIET_SECONDS = 1.0  # a shorter run shows nothing
_FRAME_SECONDS = 0.2
_WIDTH = 24
_ERASE = "\r\x1b[K"
# Held while writing to the terminal. Forked in the middle of a frame, a child could never print.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def progress_bar(device: Device) -> Iterator[None]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    bar = _Bar(device, sys.stderr)
    thread = threading.Thread(target=bar.draw_until_stopped, name="progress", daemon=True)
    stdout: Any = _Shared(sys.stdout, bar) if sys.stdout.isatty() else sys.stdout
    stderr: Any = _Shared(sys.stderr, bar)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        thread.start()
        try:
            yield
        finally:
            bar.stopped.set()
            thread.join()


class _Bar:
    def __init__(self, device: Device, terminal: TextIO) -> None:
        self._device, self._terminal = device, terminal
        self.stopped = threading.Event()
        self.mid_line = False  # the program has begun a line, such as a prompt
        self._shown, self._tasks, self._started = False, 0, time.monotonic()

    def draw_until_stopped(self) -> None:
        self.stopped.wait(_QUIET_SECONDS)
        with contextlib.suppress(OSError):  # the terminal may hang up
            while not self.stopped.wait(_FRAME_SECONDS):
                with _lock:
                    self._draw(None if self.mid_line else self._text())
            with _lock:
                self.erase()

    def _text(self) -> str | None:
        """None while the device is idle."""
        ranks = [self._device, *self._device._peers]
        counts = [rank.statistics() for rank in ranks]
        tasks, earlier = sum(each.tasks for each in counts), self._tasks
        self._tasks, unretired = tasks, sum(each.unretired for each in counts)
        if tasks == earlier and not unretired:
            return None
        share = 1 - unretired / max(sum(rank._connection.state.submitted for rank in ranks), 1)
        return (
            f"[{'#' * int(share * _WIDTH):.<{_WIDTH}}] {int(share * 100):3}% of {tasks:,} tasks "
            f"so far, {time.monotonic() - self._started:.0f} s"
        )

    def _draw(self, text: str | None) -> None:
        if text is None:
            self.erase()
        else:
            columns = os.get_terminal_size(self._terminal.fileno()).columns or 80
            self._terminal.write(_ERASE + text[: columns - 1])
            self._terminal.flush()
            self._shown = True

    def erase(self) -> None:
        if self._shown:
            self._terminal.write(_ERASE)
            self._terminal.flush()
            self._shown = False


class _Shared:
    """A stream to the bar's terminal, which takes the bar away before it writes."""

    def __init__(self, stream: TextIO, bar: _Bar) -> None:
        self._stream, self._bar = stream, bar

    def write(self, text: str) -> int:
        with _lock:
            if text:
                self._bar.erase()
                self._bar.mid_line = not text.endswith("\n")
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
