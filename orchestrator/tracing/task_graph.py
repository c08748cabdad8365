"""A journal as a graph, in columns. The same program always gives the same one."""

import ctypes
import functools
from typing import Any

import numpy as np

from orchestrator.call_site import source_of
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.variants import Loaded
from orchestrator.tracing.columns import call_native, distinct, gather
from orchestrator.tracing.journal import Journal
from orchestrator.tracing.missed import find_missed
from runtime.board import (
    DISCARD,
    HOST_ACCESS,
    NO_KERNEL,
    RENEW,
    REPLAY,
    WRITES,
    Submission,
    TensorArgument,
)
from runtime.errors import SourceLine
from runtime.journal import NO_ARGUMENT, REPLAY_END, WHOLE_REPLAY, Dependency, Inference

TOO_LARGE = "too little memory is left. Results are not affected; lower `trace_tasks`."
_COMMAND_NAMES = {NO_KERNEL: "join", REPLAY: "replay", REPLAY_END: "end of replay"}
_EDGES_PER_TASK = 8  # of the journal's limit
_WORK_PER_TASK = 1024


class TaskGraph:
    """Task ids count from 0 in submission order, so every edge leads to a higher one."""

    def __init__(self, journal: Journal, launcher: Launcher) -> None:
        self.journal, self.loaded = journal, launcher.variants.loaded
        limit = journal.record.task_limit
        self.work_limit = (limit + 4096) * _WORK_PER_TASK
        self.dropped: list[str] = []
        logged, edges = self._infer((limit + 4096) * _EDGES_PER_TASK)
        shown = (logged["callable"] != RENEW) & (logged["callable"] != DISCARD)
        self.logged = logged
        self.id_of_logged = np.cumsum(shown) - 1
        tasks = logged[shown]
        self.count = len(tasks)
        self.callables, self.device_ids = tasks["callable"], tasks["task"]
        self.submitted_ns = tasks["submitted_ns"]
        # For a task of a replay, the id of that replay's start.
        self.replays = np.where(tasks["replay"] < 0, -1, self.id_of_logged[tasks["replay"]])
        self.submissions = gather(journal.records, tasks["offset"], Submission)
        self._find_arguments(tasks["offset"])
        self._find_sites(launcher)
        for end in ("producer", "consumer"):
            edges[end] = self.id_of_logged[edges[end]]
        edges = np.concatenate([edges, *self._replay_edges(edges)])
        self.edges = edges[np.lexsort((edges["producer"], edges["consumer"]))]
        self.missed = find_missed(self)

    def _infer(self, edge_limit: int) -> tuple[np.ndarray, np.ndarray]:
        record, logged = self.journal.record, self.journal.tasks
        inference = Inference(edge_limit, self.work_limit, task_count=len(logged))
        call_native("infer_dependencies", record, inference)
        found = Dependency * inference.dependency_count
        address: Any = inference.dependencies
        try:
            edges = np.frombuffer(bytearray(found.from_address(address)), np.dtype(Dependency))
        finally:
            call_native("free_dependencies", inference)
        count = inference.task_count
        if count < len(logged):
            if logged["replay"][count] >= 0:  # a replay is there whole, or not at all
                count = logged["replay"][count]
            elif logged["callable"][count] == REPLAY_END:
                count = logged["task"].searchsorted(logged["task"][count])
            self.dropped.append(
                "The later tasks were dropped, as the graph became too dense for `trace_tasks`."
            )
        elif record.full:
            self.dropped.append(
                f"The later tasks were dropped, as `trace_tasks` is {record.task_limit:,}."
            )
        return logged[:count], edges[edges["consumer"] < count]

    def _find_arguments(self, offsets: np.ndarray) -> None:
        """Task n's tensors are the `arguments` from `first_argument[n]` to the next task's."""
        counts = self.submissions["tensor_count"].astype(np.int64)
        self.first_argument = np.concatenate([[0], np.cumsum(counts)])
        self.owners = np.repeat(np.arange(self.count), counts)
        self.positions = np.arange(len(self.owners)) - self.first_argument[self.owners]
        starts = offsets[self.owners] + ctypes.sizeof(Submission)
        starts += self.positions * ctypes.sizeof(TensorArgument)
        self.arguments = gather(self.journal.records, starts, TensorArgument)

    def _find_sites(self, launcher: Launcher) -> None:
        """Task n was submitted at `sites[site_numbers[n]]`."""
        numbers: dict[SourceLine, int] = {}
        keys, firsts = distinct(self.submissions["site_code"], self.submissions["site_instruction"])
        lines = [
            launcher.site_of(int(first["site_code"]), int(first["site_instruction"]))
            for first in self.submissions[firsts]
        ]
        self.site_numbers = np.array(
            [numbers.setdefault(line, len(numbers)) for line in lines], np.int64
        )[keys]
        line_of = functools.cache(source_of)
        for task in np.flatnonzero(self.callables < 0).tolist():
            if site := self.journal.sites.get(self.device_ids[task]):
                self.site_numbers[task] = numbers.setdefault(line_of(site), len(numbers))
        self.sites = list(numbers)

    def as_whole_replays(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their producers and consumers, where a replay stands for its tasks, seen from outside."""
        producers, consumers = edges["producer"].copy(), edges["consumer"].copy()
        source, target = self.replays[producers], self.replays[consumers]
        crossing = (source != target) & (edges["kind"] != WHOLE_REPLAY)
        leaving, entering = crossing & (source >= 0), crossing & (target >= 0)
        ends = np.flatnonzero(self.callables == REPLAY_END)
        producers[leaving] = ends[ends.searchsorted(producers[leaving])]
        consumers[entering] = target[entering]
        return producers, consumers

    def _replay_edges(self, edges: np.ndarray) -> list[np.ndarray]:
        """From a replay's start to its first tasks, from its last to its end, and around it."""
        ends = np.flatnonzero(self.callables == REPLAY_END)
        if not len(ends):
            return []
        producers, consumers = self.as_whole_replays(edges)
        outer = (producers != edges["producer"]) | (consumers != edges["consumer"])
        around = np.unique(producers[outer].astype(np.int64) * self.count + consumers[outer])
        is_first, is_last = self.replays >= 0, (self.replays >= 0) | (self.callables == REPLAY)
        is_first[consumers[~outer]] = is_last[producers[~outer]] = False
        is_last[self.replays[is_first]] = False
        firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(is_last)
        parts = []
        for sources, targets in (
            np.divmod(around, self.count),
            (self.replays[firsts], firsts),
            (lasts, ends[ends.searchsorted(lasts)]),
        ):
            parts.append(part := np.full(len(sources), NO_ARGUMENT, edges.dtype))
            part["producer"], part["consumer"], part["kind"] = sources, targets, WHOLE_REPLAY
        return parts

    def arguments_of(self, edges: np.ndarray, end: str) -> np.ndarray:
        """The index in `arguments` of each edge's tensor at this end, or NO_ARGUMENT."""
        position = edges[f"{end}_argument"]
        return np.where(position < 0, NO_ARGUMENT, self.first_argument[edges[end]] + position)

    def kernel_of(self, task: int) -> Loaded | None:
        return self.loaded[self.callables[task]] if self.callables[task] >= 0 else None

    def name_of(self, task: int) -> str:
        if kernel := self.kernel_of(task):
            return kernel.name
        if self.callables[task] == HOST_ACCESS:
            writes = self.arguments["access"][self.first_argument[task]] & WRITES
            return "host write" if writes else "host read"
        return _COMMAND_NAMES[self.callables[task]]

    def name_of_argument(self, argument: int) -> str:
        task = self.owners[argument]
        if kernel := self.kernel_of(task):
            return kernel.tensor_name(self.positions[argument])
        return "tensor" if self.callables[task] == HOST_ACCESS else "when"

    @functools.cached_property
    def names(self) -> tuple[np.ndarray, list[str]]:
        """Each task's number in a list of names, and that list."""
        accesses = np.append(self.arguments["access"], 0)[self.first_argument[:-1]]
        numbers, firsts = distinct(self.callables, accesses * (self.callables == HOST_ACCESS))
        names: dict[str, int] = {}  # a kernel's variants share theirs
        merged = [names.setdefault(self.name_of(task), len(names)) for task in firsts]
        return np.array(merged, np.int64)[numbers], list(names)

    @functools.cached_property
    def argument_names(self) -> tuple[np.ndarray, list[str]]:
        numbers, firsts = distinct(self.callables[self.owners], self.positions)
        return numbers, [self.name_of_argument(argument) for argument in firsts]
