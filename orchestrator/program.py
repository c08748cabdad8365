"""Running a user's program: a file with a `main(dev)`."""

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType

from orchestrator.call_site import users_frames
from orchestrator.device import Device
from orchestrator.examples import bundled, find_program
from orchestrator.progress import progress_bar
from orchestrator.statuses import BAD_USAGE, FAILED, Refusal
from orchestrator.testing import Comparison, recorded_comparisons
from orchestrator.tracing import missed
from orchestrator.tracing.task_graph import TOO_LARGE, TaskGraph
from runtime.errors import RingsideError, SourceLine, UsageError

MODULE_NAME = "__program__"  # not `__main__`, so that a script's own entry point stays quiet
_LISTED_COMPARISONS = 20


def load_program(path: Path) -> ModuleType:
    """Import the file. As with `python FILE`, it can import the modules beside it."""
    if path not in bundled().values():
        sys.path.insert(0, str(path.parent))
    loader = _ScriptLoader(MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(MODULE_NAME, path, loader=loader)
    assert spec
    module = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


class _ScriptLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        """Always from source: a .pyc misses an edit of the same length within the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)


def open_and_run(
    program: str,
    arguments: list[str],
    open_device: Callable[[], Device],
    on_error: Callable[[Exception], object] = lambda _: None,
    on_passed: Callable[[Device], object] = lambda _: None,
) -> int:
    """Run a file or an example on a device of its own. Raises Refusal if it cannot start.

    `on_passed` is called when all that is left to do is to close the device.
    """
    try:
        path, device = find_program(program), open_device()
        device._keep_journal()
    except (LookupError, UsageError) as error:
        raise Refusal(error) from None
    if device.settings.trace:  # a job's time limit must not cost it its trace
        signal.signal(signal.SIGTERM, functools.partial(_interrupt, os.getpid()))
    try:
        status = _run(path, arguments, device, on_error)
        if status == 0:
            on_passed(device)
        return status
    except KeyboardInterrupt as interrupt:
        device._note_ending(interrupt)
        print(*interrupt.__notes__, sep="\n", file=sys.stderr)
        if interrupt.args == ("SIGTERM",):
            device.close()
            sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        device.close()


def _interrupt(owner: int, number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.getpid() != owner:  # a child that the program forked
        signal.raise_signal(signal.SIGTERM)
    raise KeyboardInterrupt("SIGTERM")


def _run(
    path: Path, arguments: list[str], device: Device, on_error: Callable[[Exception], object]
) -> int:
    """Run it to its end, print any error and a summary, and return the exit status."""
    sys.argv = [str(path), *arguments]
    started, status = time.perf_counter(), 0
    with recorded_comparisons() as comparisons, progress_bar(device):
        try:
            main = getattr(load_program(path), "main", None)
            if not callable(main):
                print(f"{path} has no function `main(dev)` to run", file=sys.stderr)
                return BAD_USAGE
            status = _call_main(main, device)
        except SystemExit as exit_:  # while it was imported
            status = _status_of(exit_)
        except RingsideError as error:
            print(f"error: {error}", file=sys.stderr)
            if "\n" not in error.message:  # it quotes no line of the program, so find one
                print(_innermost_line(error), file=sys.stderr)
            device._note_ending(error)
            on_error(error)
            status = FAILED
        except Exception as error:
            device._note_ending(error)
            print_traceback(error, path)
            on_error(error)
            status = FAILED
    seconds = time.perf_counter() - started
    if status or device._tracer:  # closing shows what unfinished tasks printed, and writes a trace
        device.close()
    _print_summary(path, device, comparisons, seconds, status)
    return status


def print_traceback(error: Exception, program: Path) -> None:
    """As `python FILE` would: without the frames that loaded and called it."""
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename != str(program):
        start = start.tb_next
    if start is None and not isinstance(error, SyntaxError):  # it did not come through the program
        start = error.__traceback__
    traceback.print_exception(type(error), error, start)


def _call_main(main: Callable[[Device], object], device: Device) -> int:
    status = 0
    try:
        result = main(device)
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)
    except SystemExit as exit_:
        status = _status_of(exit_)
    if status == 0:  # even `sys.exit(0)` must not hide a failed task
        device._wait_with_peers()
    return status


def _status_of(exit_: SystemExit) -> int:
    if exit_.code is None or exit_.code == 0:
        return 0
    if isinstance(exit_.code, int):
        return BAD_USAGE if exit_.code == BAD_USAGE else FAILED
    print(exit_.code, file=sys.stderr)
    return FAILED


def _innermost_line(error: Exception) -> str:
    """The last line of the traceback that is not Ringside's own."""
    theirs = users_frames(error)
    return SourceLine(theirs[-1].filename, theirs[-1].lineno or 0).quoted("at") if theirs else ""


def _task_graphs(device: Device) -> list[TaskGraph]:
    if device._tracer and device._tracer.page:
        return device._tracer.graphs
    journals = ((rank._connection.journal, rank._launcher) for rank in (device, *device._peers))
    return [TaskGraph(journal, launcher) for journal, launcher in journals if journal]


def _print_summary(
    path: Path, device: Device, comparisons: list[Comparison], seconds: float, status: int
) -> None:
    shown = comparisons[-_LISTED_COMPARISONS:]
    if earlier := comparisons[: len(comparisons) - len(shown)]:
        print(
            f"{len(earlier):,} earlier comparisons: max diff "
            f"{max(each.max_diff for each in earlier):.3g}, "
            f"{sum(each.errors for each in earlier):,} errors"
        )
    for each in shown:
        print(
            f"{each.source}: max diff {each.max_diff:.3g}, "
            f"{each.errors:,} errors in {each.elements:,} elements"
        )
    try:
        print(*missed.summary(_task_graphs(device)), sep="\n")
    except MemoryError:
        print(f"cannot count what simpler would miss: {TOO_LARGE}")
    statistics = device.statistics()
    tasks = sum(each.tasks for each in (statistics, *statistics.peers))
    print(
        f"{path.stem} {'failed' if status else 'passed'}: {tasks:,} tasks on "
        f"{device.chip.name} in {seconds:.2f} s"
    )
