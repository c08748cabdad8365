"""Turns what the device recorded into messages in the kernel author's terms."""

import heapq
import signal

from aicore_sim.compiled import Site
from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.variants import Loaded
from runtime.board import (
    BARRIER_BROKEN,
    CHECK_FAILED,
    CORES_PER_CLUSTER,
    TIMED_OUT,
    Failure,
    Fault,
    Submission,
)
from runtime.errors import TaskError
from runtime.shadow_states import FAILURE_MARKS, FIRST_FAILURE_MARK


class Diagnosis:
    def __init__(self, connection: Connection, launcher: Launcher) -> None:
        self._connection, self._launcher = connection, launcher
        self._queued = 0
        self._unraised: list[tuple[int, int]] = []  # a heap of (task, failure number)
        self._raised: set[int] = set()

    def raise_next(self) -> None:
        """Raise the error of the earliest failed task that the program has not yet been told of."""
        connection = self._connection
        connection.collect_failures()
        if self._queued == len(connection.failures) and not self._unraised:
            return
        with connection.lock:
            for number in range(self._queued, len(connection.failures)):
                heapq.heappush(self._unraised, (connection.failures[number].task, number))
            self._queued = len(connection.failures)
            while self._unraised:
                _, number = heapq.heappop(self._unraised)
                if number not in self._raised:
                    raise self._error(number)

    def lost_data(self, mark: int, site: CallSite) -> TaskError:
        """The error for reading an element that carries this failure mark."""
        self._connection.collect_failures()
        last = len(self._connection.failures) - 1
        # Marks go round, so this is the latest failure that had this one.
        number = last - (last - (mark - FIRST_FAILURE_MARK)) % FAILURE_MARKS
        return self._error(number, "\n" + source_of(site).quoted("its lost results were read at"))

    def running(self) -> list[str]:
        """What each busy core is doing at this moment."""
        connection, lines = self._connection, []
        for core in range(connection.board.clusters * CORES_PER_CLUSTER):
            status = connection.board.cores[core]
            if offset := status.submission:
                task = Submission.from_buffer_copy(connection.memory.bytes, offset)
                fault = Fault.from_buffer_copy(status.fault)
                if status.submission == offset:  # or the copy may be of a later record
                    loaded = self._launcher.variants.loaded[task.callable]
                    site = _site_of(loaded, fault)
                    submitted = self._launcher.site_of(task.site_code, task.site_instruction)
                    lines.append(
                        f"{_who(loaded, core, fault.block, task.blocks)} is at "
                        f"{site.source if site else loaded.source}, submitted at {submitted}"
                    )
        return lines

    def _error(self, number: int, ending: str = "") -> TaskError:
        self._raised.add(number)
        failure = self._connection.failures[number]
        loaded = self._launcher.variants.loaded[failure.callable]
        site = _site_of(loaded, failure.fault)
        kind, what = self._what_happened(failure, site)
        submitted = self._launcher.site_of(failure.site_code, failure.site_instruction)
        lines = [
            f"{_who(loaded, failure.core, failure.fault.block, failure.blocks)}: {what}",
            site.source.quoted("at") if site else loaded.source.quoted("in the kernel at"),
            *(call.quoted("called from") for call in (site.calls if site else ())),
            submitted.quoted("submitted at"),
        ]
        return TaskError(kind, "\n".join(lines) + ending)

    def _what_happened(self, failure: Failure, site: Site | None) -> tuple[str, str]:
        cause, values = failure.fault.cause, list(failure.fault.values)  # type: ignore[call-overload]
        if cause == CHECK_FAILED:
            assert site
            return site.kind, site.template.format(*values)
        if cause == TIMED_OUT:
            return "timeout", (
                f"still running after {self._connection.settings.task_timeout:g} s of CPU time. If "
                "it is only slow, raise `task_timeout` (0 is no limit)."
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


def _site_of(loaded: Loaded, fault: Fault) -> Site | None:
    return loaded.sites[fault.site] if 0 <= fault.site < len(loaded.sites) else None


def _who(loaded: Loaded, core: int, block: int, blocks: int) -> str:
    cluster, place = divmod(core, CORES_PER_CLUSTER)
    name = f"aiv{2 * cluster + place - 1}" if place else f"aic{cluster}"
    return f"kernel `{loaded.name}` on core {name}" + (
        f", block {block} of {blocks}" * (blocks > 1)
    )
