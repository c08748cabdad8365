"""The host's part in finding races: telling the devices what it has waited for, and its windows."""

import ctypes
import functools
import math
import time
from typing import TYPE_CHECKING

import numpy as np

from aicore_sim.core.thread_records import GM_PAGES, PAGE
from orchestrator.call_site import CallSite
from orchestrator.connection import Connection
from orchestrator.deadlock import is_up, progress_if_quiet
from orchestrator.launch.variants import Command
from orchestrator.native_code import native_code
from orchestrator.race_reports import explain_hosts_race
from orchestrator.tensor import Tensor
from runtime import logs
from runtime.board import RACED, Failure, TensorArgument
from runtime.errors import UsageError, format_bytes
from runtime.history import (
    ACCESSES,
    ATOMIC,
    EVENTS,
    MAX_WATCHED_BYTES,
    RACES,
    READ,
    WRITE,
    Side,
)
from runtime.machine_code import LoadedObject

if TYPE_CHECKING:
    from orchestrator.diagnosis import Diagnosis

_SETTLE_SECONDS = 0.002
_WINDOW_SECONDS = 1.0  # another rank may be spinning until the host has used the window


class RaceWatch:
    """Serves a device and the other ranks of its group."""

    def __init__(self) -> None:
        self.raised: set[int] = set()
        self._forgotten = self._full_blocks = 0
        self._race_of: dict[tuple[int, int], int] = {}  # by rank and task
        self._race_in: dict[tuple[int, int], int] = {}  # by rank and a manual scope's domain
        self._failures_seen: dict[int, int] = {}  # by rank

    def race_behind(self, connection: Connection, failure: Failure, read_unwritten: bool) -> int:
        """The number of the race that explains this failure, or 0.

        A task that reads too early may fail before its rival has run, and the race is found.
        If it read unwritten data, any race between its manual scope's tasks will do: only one pair
        is kept, and the task that should have written may have been cancelled.
        """
        rank, count = connection.rank, len(connection.failures)
        for other in connection.failures[self._failures_seen.get(rank, 0) : count]:
            if other.fault.cause == RACED:
                race = connection.history.races[other.fault.values[0] % RACES]
                for party in (race.sides[0].party, race.sides[1].party):
                    if party.rank == rank and not race.false_sharing:
                        self._race_of.setdefault((rank, party.task), other.fault.values[0])
                        if not race.confined_to:
                            scope = rank, race.sides[0].access.domain
                            self._race_in.setdefault(scope, other.fault.values[0])
        self._failures_seen[rank] = count
        in_scope = self._race_in.get((rank, failure.domain), 0) if read_unwritten else 0
        return self._race_of.get((rank, failure.task), in_scope)

    def await_access(
        self, rank: "Diagnosis", tensor: Tensor, access: Command, site: CallSite
    ) -> None:
        """Wait for the tasks that conflict with the host's access.

        Before a read, wait too for those that could still turn out to have raced with them.
        """
        rank.launcher.await_access(tensor, access, site)
        if access is Command.HOST_READ and _settle(rank):
            rank.launcher.await_access(tensor, access, site)
        self._pass_on(rank)

    def checked_read(self, rank: "Diagnosis", tensor: Tensor, site: CallSite) -> np.ndarray:
        """Its values, unless it is part of a window and another rank's access races with this."""
        view = _settled_window(rank, tensor)
        values = tensor._view.copy()  # first, so that it follows every notification that it shows
        if view:
            self._judge(rank, view, READ, site, polls=tensor.dtype == np.int32)
        return values

    def check_write(self, rank: "Diagnosis", tensor: Tensor, site: CallSite) -> None:
        if view := _settled_window(rank, tensor):
            self._judge(rank, view, WRITE, site, polls=False)

    def _judge(
        self, rank: "Diagnosis", view: TensorArgument, kind: int, site: CallSite, polls: bool
    ) -> None:
        connection, history, rival = rank.connection, rank.connection.history, Side()
        if history.access_count < history.window_floor:
            return
        board, find = connection.memory.address, _worker_code().function("find_hosts_rival", 4)
        if find(board, ctypes.addressof(view), ATOMIC if polls else kind, ctypes.addressof(rival)):
            raise UsageError("data-race", explain_hosts_race(rank, rival, kind, site))
        self._pass_on(rank)

    def after_draining(self, rank: "Diagnosis") -> None:
        if rank.connection.has_race_news() and not rank.launcher.recording:
            task = rank.launcher.command(Command.HOST_WAITED)
            rank.launcher.await_grant(task)
        self._pass_on(rank)
        if rank.connection.board.has_windows:
            connections = [other.connection for other in _open_ranks(rank)]
            history = rank.connection.history
            floor = history.access_count + 1
            if all(c.retired() == c.state.submitted and not c.board.tracing for c in connections):
                history.window_floor = floor
                for connection in connections:
                    connection.board.used_windows = False

    def _pass_on(self, rank: "Diagnosis") -> None:
        """Whatever is submitted from now on, to any rank, follows what the host has waited for."""
        history = rank.connection.history
        if history.host != rank.connection.state.host_event:
            for other in _open_ranks(rank):
                other.connection.state.host_event = history.host
        if history.forgotten and not self._forgotten:
            self._forgotten = history.forgotten
            logs.logger().warning(
                "some accesses were not checked for data races: a task, a manual scope or a group "
                f"went back further than the last {EVENTS:,} steps or {ACCESSES:,} accesses that "
                f"are kept, a tensor lay past the first {format_bytes(MAX_WATCHED_BYTES)} of GM, "
                "or a worker died. Use smaller tasks and scopes, or wait for a group now and then."
            )
        if history.full_blocks and not self._full_blocks:
            self._full_blocks = history.full_blocks
            logs.logger().warning(
                "some accesses were not checked for data races between the threads of a SIMT "
                f"block: it touched more than {GM_PAGES:,} groups of {PAGE} consecutive GM "
                "elements between two barriers. Use more blocks, or call `pl.syncthreads()` now "
                "and then."
            )


def _open_ranks(rank: "Diagnosis") -> list["Diagnosis"]:
    ranks = list(rank.watch.ranks.values())
    return [other for other in ranks if is_up(other.connection)]


def _settle(rank: "Diagnosis") -> bool:
    """Wait for the tasks in doubt, unless they wait for something that is yet to be submitted.

    Returns whether any were in doubt.
    """
    connection, board = rank.connection, rank.connection.board
    if not board.used_windows and board.doubted <= board.retired:
        return board.spreads != connection.history.spreads
    awaited = [(connection, board.doubted)]
    if board.used_windows:
        awaited += _tasks_of_other_ranks(rank)
    return not _await_tasks(rank, awaited) or board.spreads != connection.history.spreads


def _tasks_of_other_ranks(rank: "Diagnosis") -> list[tuple[Connection, int]]:
    others = (other.connection for other in _open_ranks(rank) if other is not rank)
    return [(other, other.state.submitted) for other in others if other.board.has_windows]


def _await_tasks(
    rank: "Diagnosis", awaited: list[tuple[Connection, int]], seconds: float = math.inf
) -> bool:
    """Wait for each device's tasks below that number. False if they cannot end, or not so soon."""
    ranks, deadline, progress = _open_ranks(rank), time.monotonic() + seconds, None
    try:
        for other, task in awaited:
            while is_up(other) and not other.has_retired(task, _SETTLE_SECONDS):
                earlier, progress = progress, progress_if_quiet(ranks)
                if (progress is not None and progress == earlier) or time.monotonic() > deadline:
                    return False
    except KeyboardInterrupt as interrupt:
        rank.connection.interrupted(interrupt)
        raise
    return True


@functools.cache
def _worker_code() -> LoadedObject:
    """It has `runtime.races`, which would take seconds to compile a second time for the host."""
    return LoadedObject(native_code().worker)


def _settled_window(rank: "Diagnosis", tensor: Tensor) -> TensorArgument | None:
    """If it is part of a window: let the other ranks finish, and give it as a task's argument."""
    connection, number, view = rank.connection, tensor._allocation.block.buffer, tensor._view
    buffer = connection.board.buffers[number]
    if not (buffer.peer_count and connection.board.watched_bytes and view.size):
        return None
    _await_tasks(rank, _tasks_of_other_ranks(rank), _WINDOW_SECONDS)
    origin = (view.ctypes.data - connection.memory.address - buffer.offset) // view.itemsize
    shape, strides = view.shape or (1,), tuple(step // view.itemsize for step in view.strides)
    return TensorArgument(
        buffer=number, origin=origin, rank=len(shape), shape=shape, strides=strides
    )
