"""When each task of a graph ran, and how it ended. Times are in ns since the device opened."""

import ctypes
from time import monotonic_ns
from typing import NamedTuple

import numpy as np

from orchestrator.connection import Connection
from orchestrator.diagnosis import core_name
from orchestrator.tracing.task_graph import TaskGraph
from runtime.board import CHECK_FAILED, HOST_ACCESS, REPLAY, CoreRun, Failure

STATES = (
    "finished",
    "failed",
    "running",
    "not started",
    "cancelled",
    "skipped",
    "skipped or cancelled",
    "not recorded",
)
_RUNS_PER_TASK = 2
_SERIES_POINTS = 4000


def start_timing(connection: Connection) -> None:
    """Have the cores note their runs, in GM."""
    limit = _RUNS_PER_TASK * connection.settings.trace_tasks
    connection.board.run_limit = limit
    connection.board.runs_offset = connection.place(b"", limit * ctypes.sizeof(CoreRun))


class Observed(NamedTuple):
    """What the cores had done by one moment. GM is wiped when its device closes."""

    runs: np.ndarray
    run_count: int
    retired: int
    failures: list[Failure]
    now_ns: int


def observe(connection: Connection) -> Observed:
    board, retired = connection.board, connection.retired()
    connection.collect_failures()
    count = board.run_count
    content = connection.memory.read(
        board.runs_offset, min(count, board.run_limit) * ctypes.sizeof(CoreRun)
    )
    runs = np.frombuffer(content, np.dtype(CoreRun))
    return Observed(runs, count, retired, list(connection.failures), monotonic_ns())


class Series(NamedTuple):
    name: str
    unit: str
    capacity: int
    times: list[int]
    values: list[int]


class Timeline:
    def __init__(self, graph: TaskGraph, seen: Observed, connection: Connection) -> None:
        self._graph, self._origin = graph, graph.journal.started_ns
        self.span = seen.now_ns - self._origin
        self.submitted = graph.submitted_ns - self._origin
        self.dropped: list[str] = []
        runs = seen.runs[seen.runs["started_ns"] != 0]
        tasks = self._tasks_of(runs["task"], runs["step"])
        order = np.flatnonzero(tasks >= 0)
        order = order[np.lexsort((runs["started_ns"][order], runs["core"][order]))]
        runs, self.run_tasks = runs[order], tasks[order]
        cores, self.run_lanes = np.unique(runs["core"], return_inverse=True)
        self.lanes = [core_name(core) for core in cores.tolist()]
        self.run_blocks = runs["block"]
        self.failed_tasks = [self._task_of_failure(failure, runs) for failure in seen.failures]
        self._find_states(runs, seen)
        unended = runs["ended_ns"] == 0
        crashed = unended & (self.states[self.run_tasks] == STATES.index("failed"))
        ends = np.select([crashed, unended], [runs["started_ns"], seen.now_ns], runs["ended_ns"])
        self.run_starts, self.run_ends = runs["started_ns"] - self._origin, ends - self._origin
        self._find_task_times()
        self.waits = np.array(graph.journal.waits, np.int64).reshape(-1, 3)[:, 1:] - self._origin
        self.series = [self._ring_use(seen, connection), *self._memory_use(connection)]

    def _tasks_of(self, device_ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Their ids in the graph, or -1 for those that it does not reach."""
        logged = self._graph.logged
        places = logged["task"].searchsorted(device_ids)
        places += (np.append(logged["callable"], 0)[places] == REPLAY) * (steps + 1)
        found: np.ndarray = np.append(self._graph.id_of_logged, -1)[places]
        return found

    def _task_of_failure(self, failure: Failure, runs: np.ndarray) -> int:
        graph = self._graph
        first, end = graph.device_ids.searchsorted([failure.task, failure.task + 1])
        if end - first <= 1:
            return int(first) if first < end else -1
        # In a replay: the task of that line and kernel that failed, died, or never ran.
        submissions = graph.submissions[first:end]
        alike = submissions["site_instruction"] == failure.site_instruction
        suspects = first + np.flatnonzero(alike & (submissions["callable"] == failure.callable))
        stopped = (runs["outcome"] >= CHECK_FAILED) | (runs["ended_ns"] == 0)
        guilty = np.intersect1d(suspects, self.run_tasks[stopped])
        return int((*guilty, *np.setdiff1d(suspects, self.run_tasks), first)[0])

    def _find_states(self, runs: np.ndarray, seen: Observed) -> None:
        graph, state = self._graph, STATES.index
        retired = graph.device_ids < seen.retired
        idle = np.where(
            graph.submissions["has_predicate"],
            state("skipped or cancelled" if seen.failures else "skipped"),
            state("cancelled"),
        )
        self.states = np.where(retired, idle, state("not started"))
        if seen.run_count > len(seen.runs):
            self.states[:] = state("not recorded")
            self.dropped.append(
                f"The times of the last {seen.run_count - len(seen.runs):,} of {seen.run_count:,} "
                f"blocks were dropped: a trace keeps {_RUNS_PER_TASK} times `trace_tasks`."
            )
        self.states[retired & (graph.callables < 0)] = state("finished")
        begun = np.bincount(self.run_tasks, minlength=graph.count)
        self.states[begun > 0] = state("finished")
        blocks_left = (begun > 0) & (begun < graph.submissions["blocks"]) & ~retired
        self.states[blocks_left] = state("running")
        self.states[self.run_tasks[runs["ended_ns"] == 0]] = state("running")
        self.states[self.run_tasks[runs["outcome"] >= CHECK_FAILED]] = state("failed")
        self.states[[task for task in self.failed_tasks if task >= 0]] = state("failed")

    def _find_task_times(self) -> None:
        """A task that used no core is given the moment when its last producer ended."""
        graph = self._graph
        self.ends = self.submitted.copy()
        np.maximum.at(self.ends, self.run_tasks, self.run_ends)
        self.ran = np.zeros(graph.count, bool)
        self.ran[self.run_tasks] = True
        producers = np.ascontiguousarray(graph.edges["producer"])
        first_edge = graph.edges["consumer"].searchsorted(np.arange(graph.count + 1))
        ends, firsts = self.ends, first_edge.tolist()
        for task in np.flatnonzero(~self.ran & (np.diff(first_edge) > 0)).tolist():
            ends[task] = max(ends[task], ends[producers[firsts[task] : firsts[task + 1]]].max())
        self.starts = np.where(graph.callables == HOST_ACCESS, self.submitted, ends)
        np.minimum.at(self.starts, self.run_tasks, self.run_starts)

    def _ring_use(self, seen: Observed, connection: Connection) -> Series:
        """Tasks retire in order, and a replay takes one place."""
        ids = self._graph.device_ids
        last = np.flatnonzero(np.diff(ids, append=-1))
        left = np.maximum.accumulate(self.ends)[last][ids[last] < seen.retired]
        times = np.concatenate([self.submitted[last], left])
        order = times.argsort(kind="stable")
        values = np.cumsum(np.where(order < len(last), 1, -1))
        return _series("task ring", "tasks", connection.settings.task_window, times[order], values)

    def _memory_use(self, connection: Connection) -> list[Series]:
        journal, settings = self._graph.journal, connection.settings
        times, depths, heap, total = np.array(journal.memory, np.int64).reshape(-1, 4).T
        times = times - self._origin
        if journal.samples_dropped:
            self.dropped.append("The later samples of memory use were dropped; see `trace_tasks`.")
        rings = (
            _series(
                f"heap ring {depth}",
                "bytes",
                settings.heap_bytes,
                times[depths == depth],
                heap[depths == depth],
            )
            for depth in np.flatnonzero(np.bincount(depths[heap > 0])).tolist()
        )
        return [*rings, _series("all of GM", "bytes", settings.gm_bytes, times, total)]


def _series(name: str, unit: str, capacity: int, times: np.ndarray, values: np.ndarray) -> Series:
    """A long one keeps the peak of each stretch, and its last point."""
    if len(times) > _SERIES_POINTS:
        starts = np.linspace(0, len(times) - 1, _SERIES_POINTS).astype(np.int64)
        times, values = times[starts], np.maximum.reduceat(values, starts)
    return Series(name, unit, capacity, times.tolist(), values.tolist())
