"""Writes the trace of a device, and of the other ranks of its group, when it closes."""

import os
import sys
import traceback

from orchestrator.activity import INTERRUPTED, describe_activity
from orchestrator.call_site import users_frames
from orchestrator.diagnosis import Diagnosis
from orchestrator.tracing import folder
from orchestrator.tracing.graph_file import graph_json
from orchestrator.tracing.page import Problem, page_html
from orchestrator.tracing.perfetto import perfetto_json
from orchestrator.tracing.regions import Regions
from orchestrator.tracing.task_graph import TOO_LARGE, TaskGraph
from orchestrator.tracing.timeline import Observed, Timeline, observe, start_timing
from runtime.errors import RingsideError, SourceLine

_LISTED_FAILURES = 20


class _Rank:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.connection = diagnosis, diagnosis.connection
        self.messages: dict[int, str] = {}  # of the earliest failures, by their numbers
        self.seen: Observed | None = None
        self.unfinished: list[str] = []
        start_timing(self.connection)

    def observe(self) -> None:
        if self.seen is None:
            if self.connection.retired() < self.connection.state.submitted:
                self.unfinished = describe_activity(self.diagnosis)
            self.seen = observe(self.connection)
            failures = self.seen.failures
            by_task = sorted(range(len(failures)), key=lambda number: failures[number].task)
            for number in by_task[:_LISTED_FAILURES]:
                error = RingsideError(*self.diagnosis.explain(failures[number]))
                self.messages[number] = str(error)


class Tracer:
    def __init__(self, path: str) -> None:
        self._folder = folder.prepare(path)
        self._ranks: list[_Rank] = []
        self._ending: Problem | None = None
        self._pid = os.getpid()
        self.graphs: list[TaskGraph] = []
        self.page: str | None = None  # its path, once it has been written

    def watch(self, diagnosis: Diagnosis) -> None:
        """Add the next rank."""
        self._ranks.append(_Rank(diagnosis))

    def note_error(self, error: BaseException) -> None:
        """The program ends with this."""
        if isinstance(error, SystemExit) and not error.code:
            return
        message = str(error)
        if not isinstance(error, RingsideError):
            message = "".join(traceback.format_exception_only(error)).rstrip("\n")
        lines = (SourceLine(frame.filename, frame.lineno or 0) for frame in users_frames(error))
        self._ending = Problem(message, sources=tuple(("at", line) for line in lines)[-2:])

    def observe(self, rank: int) -> None:
        """Call it before that rank closes."""
        if os.getpid() == self._pid and self._ranks:
            try:
                self._ranks[rank].observe()
            except MemoryError:
                self._give_up(TOO_LARGE)

    def finish(self) -> None:
        """A failure to write is only reported, so that it never hides the program's own error."""
        if os.getpid() != self._pid or not self._ranks:
            return
        try:
            for rank in self._ranks:
                rank.observe()
            self._write()
        except (OSError, MemoryError) as error:
            self._give_up(str(error) if isinstance(error, OSError) else TOO_LARGE)
        finally:
            self._ranks.clear()

    def _give_up(self, cause: str) -> None:
        self._ranks.clear()
        # Not by the logger, whose import needs memory too.
        print(f"cannot write the trace to {self._folder}: {cause}", file=sys.stderr)

    def _write(self) -> None:
        folder.clear(self._folder)
        suffixes = [f".rank{rank}" * (rank > 0) for rank in range(len(self._ranks))]
        pages = [folder.free_name(self._folder, f"report{suffix}.html") for suffix in suffixes]
        devices = []
        with folder.writing_beside(self._folder) as write_beside:
            for rank, suffix, page in zip(self._ranks, suffixes, pages, strict=True):
                connection = rank.connection
                assert rank.seen and connection.journal
                graph = TaskGraph(connection.journal, rank.diagnosis.launcher)
                self.graphs.append(graph)
                regions = Regions(graph)
                write_beside(f"graph{suffix}.json", graph_json(graph, regions))
                timeline = Timeline(graph, rank.seen, connection)
                title = f"{connection.settings.chip.name}, device {connection.settings.id}"
                title += f", rank {connection.rank}" * (len(pages) > 1)
                problems = self._problems(rank, timeline)
                html = page_html(title, graph, regions, timeline, problems, pages)
                path = folder.write(self._folder, page, html)
                self.page = self.page or path
                devices.append((title, graph, timeline))
            folder.write(self._folder, "perfetto.json", perfetto_json(devices))

    def _problems(self, rank: _Rank, timeline: Timeline) -> list[Problem]:
        tasks = timeline.failed_tasks
        problems = [Problem(message, tasks[number]) for number, message in rank.messages.items()]
        if len(tasks) > len(problems):
            problems.append(Problem(f"{len(tasks) - len(problems):,} more tasks failed."))
        ending = self._ending
        if ending and not any(ending.message.startswith(each.message) for each in problems):
            problems.append(ending)
        if rank.unfinished and not (ending and INTERRUPTED in ending.message):
            problems.append(Problem("\n  ".join(["Unfinished at the end:", *rank.unfinished])))
        return problems
