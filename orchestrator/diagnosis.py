"""Turns what the device recorded into messages in the kernel author's terms."""

import heapq
import signal
import textwrap
import weakref

from aicore_sim.compiled import Site
from aicore_sim.hazard_abi import OTHER_SITE
from aicore_sim.hazard_reports import explain_hazard, explain_stale_line, writer_of
from orchestrator.activity import describe_snapshot
from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.deadlock import DeadlockWatch, Verdict, is_up
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.variants import Loaded
from orchestrator.race_reports import explain_race
from orchestrator.races import RaceWatch
from orchestrator.thread_races import explain_thread_race
from runtime.board import (
    BARRIER_BROKEN,
    CHECK_FAILED,
    CORES_PER_CLUSTER,
    DEADLOCKED,
    RACED,
    RUNNER_ENDED,
    TIMED_OUT,
    UNWRITTEN_PREDICATE,
    Failure,
    Fault,
    Submission,
)
from runtime.errors import TaskError
from runtime.limits import FAULT_VALUES
from runtime.shadow_states import FIRST_FAILURE_MARK


class Diagnosis:
    def __init__(
        self, connection: Connection, launcher: Launcher, watch: DeadlockWatch, races: RaceWatch
    ) -> None:
        self.races = races
        self.connection, self.launcher, self.watch = connection, launcher, watch
        self.verdicts: dict[tuple[int, int], Verdict] = {}  # by core and wait number
        watch.ranks[connection.rank] = self
        connection.on_stall = weakref.WeakMethod(watch.look)
        self._activity: dict[int, list[str]] = {}  # by the task that timed out
        self._queued = 0
        self._unraised: list[tuple[int, int]] = []  # a heap of (task, failure number)
        self._raised: set[int] = set()

    def raise_next(self) -> None:
        """Raise the error of the earliest failed task that the program has not yet been told of."""
        connection = self.connection
        connection.collect_failures()
        if self._queued == len(connection.failures) and not self._unraised:
            return
        with connection.lock:
            for number in range(self._queued, len(connection.failures)):
                heapq.heappush(self._unraised, (connection.failures[number].task, number))
            self._queued = len(connection.failures)
            while self._unraised:
                _, number = heapq.heappop(self._unraised)
                failure = connection.failures[number]
                verdict = self._verdict_on(failure)
                told = self.race_behind(failure) in self.races.raised
                if number not in self._raised and not (told or (verdict and verdict.raised)):
                    raise self._error(number)

    def lost_data(self, mark: int, site: CallSite) -> TaskError:
        """The error for reading an element that carries this failure mark."""
        self.connection.collect_failures()
        read_at = source_of(site).quoted("its lost results were read at")
        return self._error(mark - FIRST_FAILURE_MARK, "\n" + read_at)

    def running(self) -> list[str]:
        """What each busy core is doing at this moment."""
        cores = range(self.connection.board.clusters * CORES_PER_CLUSTER)
        return [line for core in cores if (line := self.describe_core(core))]

    def describe_core(self, core: int) -> str | None:
        connection, status = self.connection, self.connection.board.cores[core]
        offset, waiting = status.submission, status.waiting
        if not offset:
            return None
        task = Submission.from_buffer_copy(connection.memory.bytes, offset)
        fault = Fault.from_buffer_copy(status.fault)
        if status.submission != offset:  # the copy may be of a later record
            return None
        return self.describe_run(core, task, fault, waiting)

    def describe_run(self, core: int, task: Submission, fault: Fault, waiting: int) -> str:
        loaded = self.launcher.variants.loaded[task.callable]
        site = _site_of(loaded, fault)
        submitted = self.launcher.site_of(task.site_code, task.site_instruction)
        awaited = f": {_filled_in(site, fault)}" if site and waiting else ""
        return (
            f"{self.who(loaded, core, fault.block, task.blocks)} is at "
            f"{site.source if site else loaded.source}, submitted at {submitted}{awaited}"
        )

    def describe_absence(self) -> str:
        """Why this rank sends no signal."""
        connection = self.connection
        who = f"rank {connection.rank}"
        if not connection.state.open:
            return f"{who} has been closed"
        if not is_up(connection):
            return f"{who} has lost its AICPU"
        connection.collect_failures()
        if not connection.failures:
            return f"{who} has no task left to run"
        kind, message = self.explain(connection.failures[-1])
        summary = textwrap.indent(f"[{kind}] {message}", "    ")
        return f"{who} has no task left to run. Its last failure:\n{summary}"

    def _error(self, number: int, ending: str = "") -> TaskError:
        self._raised.add(number)
        failure = self.connection.failures[number]
        if verdict := self._verdict_on(failure):
            verdict.raised = True
        if race := self.race_behind(failure):
            self.races.raised.add(race)
        kind, message = self.explain(failure)
        return TaskError(kind, message + ending)

    def race_behind(self, failure: Failure) -> int:
        if failure.fault.cause == RACED:  # its kernel may be another rank's
            return failure.fault.values[0]
        site = _site_of(self.launcher.variants.loaded[failure.callable], failure.fault)
        read_unwritten = site is not None and site.kind == "uninitialized"
        return self.races.race_behind(self.connection, failure, read_unwritten)

    def explain(self, failure: Failure) -> tuple[str, str]:
        if race := self.race_behind(failure):
            return explain_race(self, race)
        loaded = self.launcher.variants.loaded[failure.callable]
        site = _site_of(loaded, failure.fault)
        kind, what = self._what_happened(failure, site)
        lines = [
            f"{self.who(loaded, failure.core, failure.fault.block, failure.blocks)}: {what}",
            site.source.quoted("at") if site else loaded.source.quoted("in the kernel at"),
            *(call.quoted("called from") for call in (site.calls if site else ())),
            self.launcher.quote_submit(failure),
        ]
        if failure.fault.cause == TIMED_OUT:
            lines += self._activity_at(failure)
        elif self.connection.board.at_timeout.taken == failure.task + 1:
            self.connection.board.at_timeout.taken = 0  # a block timed out, but a lower one failed
        return kind, "\n".join(lines)

    def _activity_at(self, timeout: Failure) -> list[str]:
        """Timeouts that come before the host has looked share one snapshot. The first shows it."""
        connection, snapshot = self.connection, self.connection.board.at_timeout
        with connection.lock:
            if timeout.task not in self._activity and snapshot.taken:
                lines = [
                    "  at the timeout:",
                    *(f"    {x}" for x in describe_snapshot(self, snapshot)),
                ]
                self._activity[timeout.task], snapshot.taken = lines, 0
        return self._activity.get(timeout.task, [])

    def _verdict_on(self, failure: Failure) -> Verdict | None:
        if failure.fault.cause != DEADLOCKED:
            return None
        return self.verdicts[failure.core, failure.fault.values[0]]

    def who(self, loaded: Loaded, core: int, block: int, blocks: int) -> str:
        if core < 0:
            return f"kernel `{loaded.name}`"
        place = core % CORES_PER_CLUSTER
        kernel = loaded.cluster_parts[place] if loaded.cluster_parts else loaded.name
        rank = f" of rank {self.connection.rank}" * (len(self.watch.ranks) > 1)
        which = f", block {block} of {blocks}" * (blocks > 1)
        return f"kernel `{kernel}` on core {core_name(core)}{rank}{which}"

    def _hazard(self, failure: Failure, site: Site) -> tuple[str, str]:
        sites = self.launcher.variants.loaded[failure.callable].sites
        values = [failure.fault.values[index] for index in range(FAULT_VALUES)]
        if not (writer := writer_of(values)):
            return explain_hazard(site, sites, values)
        rank, callable_, *place = writer
        owner = self.watch.ranks[rank]
        loaded = owner.launcher.variants.loaded[callable_]
        write = loaded.sites[values[OTHER_SITE]]
        return explain_stale_line(site, sites, values, owner.who(loaded, *place), write)

    def _what_happened(self, failure: Failure, site: Site | None) -> tuple[str, str]:
        cause, values = failure.fault.cause, failure.fault.values
        if cause == CHECK_FAILED:
            assert site
            if site.access:
                return self._hazard(failure, site)
            if site.thread_access:
                sites = self.launcher.variants.loaded[failure.callable].sites
                lanes = self.connection.settings.chip.warp_size
                return site.kind, explain_thread_race(sites, failure.fault, lanes)
            return site.kind, _filled_in(site, failure.fault)
        if cause == DEADLOCKED:
            return "deadlock", str(self._verdict_on(failure))
        if cause == RUNNER_ENDED:
            from orchestrator.libraries import explain_ending

            return explain_ending(self.connection, failure)
        if cause == UNWRITTEN_PREDICATE:
            return "uninitialized", "nothing has written the element that `when` names."
        if cause == TIMED_OUT:
            hint = site.template if site and site.kind == "timeout" else ""
            return "timeout", (
                f"still running after {self.connection.settings.task_timeout:g} s of CPU time. If "
                f"it is only slow, raise `task_timeout` (0 is no limit).{hint}"
            )
        if cause == BARRIER_BROKEN:
            return "deadlock", (
                f"it waits at its `pl.sync_all()` number {values[0]} for all {failure.blocks} "
                "blocks, but another has returned without getting there. Every block must call "
                "it the same number of times."
            )
        return "core-crash", (
            f"its worker process died of signal {values[0]} ({signal.strsignal(values[0])}). A new "
            "worker has taken its place, so the task can be submitted again."
        )


def core_name(core: int) -> str:
    cluster, place = divmod(core, CORES_PER_CLUSTER)
    return f"aiv{2 * cluster + place - 1}" if place else f"aic{cluster}"


def _site_of(loaded: Loaded, fault: Fault) -> Site | None:
    return loaded.sites[fault.site] if 0 <= fault.site < len(loaded.sites) else None


def _filled_in(site: Site, fault: Fault) -> str:
    return site.template.format(*(fault.values[index] for index in range(FAULT_VALUES)))
