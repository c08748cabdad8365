"""Proving that waiting cores wait for something that can never come.

A FIFO wait is hopeless once the task's other cores have left or wait too, which their worker sees
by itself. For anything else, every AICPU and worker of the group must be asleep with nothing to
do, and still be so, with no progress, after being woken to look again. If a core waits for a
signal, the host must be waiting as well, since it could still submit the sender.
"""

import ctypes
import threading
import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.connection import NAP_SECONDS, Connection
from runtime.board import CORES_PER_CLUSTER, FOR_SIGNAL, STUCK, Doorbell

if TYPE_CHECKING:
    from orchestrator.diagnosis import Diagnosis

_LISTED_WAITERS = 24
# When each thread last waited for devices that were getting nowhere.
_last_stuck: "weakref.WeakKeyDictionary[threading.Thread, float]" = weakref.WeakKeyDictionary()


@dataclass
class Verdict:
    """One deadlock, however many tasks it ends."""

    waiters: list[str]
    notes: list[str]
    raised: bool = False

    def __str__(self) -> str:
        hidden = len(self.waiters) - _LISTED_WAITERS
        more = [f"and {hidden} more cores"] * (hidden > 0)
        lines = [*self.waiters[:_LISTED_WAITERS], *more, *self.notes]
        return "it waits for what can never come." + "".join(f"\n  {line}" for line in lines)


class DeadlockWatch:
    """Watches a device and the other ranks of its group."""

    def __init__(self) -> None:
        self.ranks: weakref.WeakValueDictionary[int, Diagnosis] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._progress: object = None
        self._quiet_since = 0.0

    def look(self, host_is_busy: bool) -> None:
        now = time.monotonic()
        with self._lock:
            ranks = [rank for _, rank in sorted(self.ranks.items()) if is_up(rank.connection)]
            waiters = [(rank, core) for rank in ranks for core in _waiting_cores(rank.connection)]
            if not waiters:
                self._progress = None
                return
            if self._condemn_stuck(waiters) or (progress := progress_if_quiet(ranks)) is None:
                return
            if not host_is_busy:
                _last_stuck[threading.current_thread()] = now
            if progress != self._progress:
                self._progress, self._quiet_since = progress, now
                for rank in ranks:
                    rank.connection.wake_workers()
                return
            signals = any(_waiting(rank, core) == FOR_SIGNAL for rank, core in waiters)
            if signals and (host_is_busy or _other_threads_may_submit(now)):
                patience = ranks[0].connection.settings.task_timeout
                if not 0 < patience <= now - self._quiet_since:
                    return
            busy = {rank for rank, _ in waiters}
            absent = [
                rank for _, rank in sorted(self.ranks.items()) if signals and rank not in busy
            ]
            self._condemn(waiters, [rank.describe_absence() for rank in absent])

    def _condemn_stuck(self, waiters: list[tuple["Diagnosis", int]]) -> bool:
        for rank, core in waiters:
            if _waiting(rank, core) == STUCK:
                cores = rank.connection.board.cores
                partners = [
                    (rank, other)
                    for other_rank, other in waiters
                    if other_rank is rank
                    and other // CORES_PER_CLUSTER == core // CORES_PER_CLUSTER
                    and cores[other].submission == cores[core].submission
                ]
                self._condemn(partners, ["the task's other cores, if it has any, have returned"])
                return True
        return False

    def _condemn(self, waiters: list[tuple["Diagnosis", int]], notes: list[str]) -> None:
        numbers = [rank.connection.board.cores[core].wait_number for rank, core in waiters]
        lines = [line for rank, core in waiters if (line := rank.describe_core(core))]
        verdict = Verdict(lines, notes)
        for (rank, core), number in zip(waiters, numbers, strict=True):
            rank.verdicts.setdefault((core, number), verdict)
            rank.connection.board.cores[core].condemned = number
        for rank in {rank for rank, _ in waiters}:
            rank.connection.wake_workers()
        self._progress = None


def is_up(connection: Connection) -> bool:
    alive = connection.state.open and connection.supervisor.poll() is None
    return bool(alive and not connection.board.lost)


def _waiting(rank: "Diagnosis", core: int) -> int:
    return rank.connection.board.cores[core].waiting


def _waiting_cores(connection: Connection) -> list[int]:
    cores = connection.board.cores
    return [n for n in range(connection.board.clusters * CORES_PER_CLUSTER) if cores[n].waiting]


def progress_if_quiet(ranks: list["Diagnosis"]) -> object:
    """Counters that any work would change, or None unless every process is asleep."""
    bells: list[tuple[Connection, Doorbell]] = []
    for rank in ranks:
        connection, board = rank.connection, rank.connection.board
        shared = (connection.leader or connection).board.worker_bells
        first = connection.rank * board.workers
        bells.append((connection, board.aicpu_bell))
        bells += ((connection, shared[first + worker]) for worker in range(board.workers))

    def states() -> list[int]:
        return [connection.acquire(ctypes.addressof(bell)) for connection, bell in bells]

    before = states()
    asleep = all(
        state % 2 and state == bell.slept_on for state, (_, bell) in zip(before, bells, strict=True)
    )
    # A worker also sleeps while its core's `pl.native` kernel runs in another process.
    asleep = asleep and not any(
        core.submission and not core.waiting
        for board in (rank.connection.board for rank in ranks)
        for core in (board.cores[n] for n in range(board.clusters * CORES_PER_CLUSTER))
    )
    progress = [
        (board.submitted, board.links[worker].turns, board.links[worker].reported)
        for board in (rank.connection.board for rank in ranks)
        for worker in range(board.workers)
    ]
    # A state never repeats, so unchanged ones show that all slept at the same moment.
    return progress if asleep and states() == before else None


def _other_threads_may_submit(now: float) -> bool:
    """Daemon threads are taken to be a library's, such as a notebook's."""
    return any(
        not thread.daemon and now - _last_stuck.get(thread, 0) > 2 * NAP_SECONDS
        for thread in threading.enumerate()
    )
