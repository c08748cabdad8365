"""The host's part in finding races: telling the devices what it has waited for, and the reports."""

import ctypes
import functools
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from aicore_sim.core.thread_records import GM_PAGES, PAGE
from aicore_sim.hazard_reports import explain_late_access
from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.deadlock import is_up, progress_if_quiet
from orchestrator.launch.variants import Command
from orchestrator.native_code import native_code
from orchestrator.tensor import Tensor
from runtime import logs
from runtime.board import RACED, Failure, TensorArgument
from runtime.dtypes import DTYPE_CODES, as_dtype
from runtime.errors import UsageError, format_bytes
from runtime.history import (
    ACCESSES,
    ATOMIC,
    EVENTS,
    LATE,
    MAX_WATCHED_BYTES,
    RACES,
    READ,
    WRITE,
    Race,
    Side,
)
from runtime.machine_code import LoadedObject

if TYPE_CHECKING:
    from orchestrator.diagnosis import Diagnosis

_VERBS = {READ: "reads", WRITE: "writes", ATOMIC: "atomically updates"}
_SETTLE_SECONDS = 0.002
_WINDOW_SECONDS = 1.0  # another rank may be spinning until the host has used the window


class RaceWatch:
    """Serves a device and the other ranks of its group."""

    def __init__(self) -> None:
        self.raised: set[int] = set()
        self._forgotten = self._full_blocks = 0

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

    def check_window(self, rank: "Diagnosis", tensor: Tensor, kind: int, site: CallSite) -> None:
        """Refuse the host's READ or WRITE of a window, if another rank's access races with it."""
        connection, history = rank.connection, rank.connection.history
        view = _checked_part(connection, tensor)
        if view is None:
            return
        _await_tasks(rank, _tasks_of_other_ranks(rank), _WINDOW_SECONDS)
        if history.access_count < history.window_floor:
            return
        rival, polls = Side(), kind == READ and tensor.dtype == np.int32
        board, find = connection.memory.address, _worker_code().function("find_hosts_rival", 4)
        if find(board, ctypes.addressof(view), ATOMIC if polls else kind, ctypes.addressof(rival)):
            raise UsageError("data-race", _explain_hosts_race(rank, rival, kind, site))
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


def _checked_part(connection: Connection, tensor: Tensor) -> TensorArgument | None:
    """The view as a task's argument would give it, if it is part of a window."""
    number, view = tensor._allocation.block.buffer, tensor._view
    buffer = connection.board.buffers[number]
    if not (buffer.peer_count and connection.board.watched_bytes and view.size):
        return None
    origin = (view.ctypes.data - connection.memory.address - buffer.offset) // view.itemsize
    shape, strides = view.shape or (1,), tuple(step // view.itemsize for step in view.strides)
    return TensorArgument(
        buffer=number, origin=origin, rank=len(shape), shape=shape, strides=strides
    )


def _explain_hosts_race(rank: "Diagnosis", rival: Side, kind: int, site: CallSite) -> str:
    owner, party, access = rank.watch.ranks[rival.party.rank], rival.party, rival.access
    loaded = owner.launcher.variants.loaded[party.callable]
    place, who = (
        loaded.sites[access.site],
        owner.who(loaded, access.core, access.block, party.blocks),
    )
    summary = (
        f"{who}{',' * (party.blocks > 1)} {_VERBS[access.kind]} {_element(place.template, rival)} "
        f"of rank {rank.connection.rank}, and the host {_VERBS[kind]} it. Nothing orders the two: "
        f"the host waits only for rank {rank.connection.rank}'s tasks that use the tensor. Call "
        "`group.wait()` first, or have one of those tasks `pl.wait` for a signal that follows the "
        "access. If it is harmless, end the kernel's line with `# ringside: allow(data-race)`."
    )
    lines = [place.source.quoted("the kernel is at")]
    lines += (call.quoted("called from") for call in place.calls)
    submit = owner.launcher.site_of(party.site_code, party.site_instruction)
    lines += submit.quoted("submitted at"), source_of(site).quoted("the host is at")
    return "\n".join([summary, *lines])


def race_behind(rank: "Diagnosis", failure: Failure) -> int:
    """The number of the race that explains this failure, or 0.

    A task that reads too early may fail before its rival has run, and so before the race is found.
    """
    if failure.fault.cause == RACED:
        return failure.fault.values[0]
    connection = rank.connection
    if connection.history.race_count:
        for other in connection.failures:
            if other.fault.cause == RACED and not _race(rank, other.fault.values[0]).false_sharing:
                parties = (side.party for side in _sides(_race(rank, other.fault.values[0])))
                if any((p.rank, p.task) == (connection.rank, failure.task) for p in parties):
                    return other.fault.values[0]
    return 0


def _race(rank: "Diagnosis", number: int) -> Race:
    return rank.connection.history.races[number % RACES]


def _sides(race: Race) -> tuple[Side, Side]:
    return race.sides[0], race.sides[1]


def explain_race(rank: "Diagnosis", number: int) -> tuple[str, str]:
    """The kind of error, and its message."""
    race = _race(rank, number)
    first, second = _sides(race)
    accesses, places, submits, late = [], [], [], None
    for side, ordinal in ((first, "first"), (second, "second")):
        owner, party, access = rank.watch.ranks[side.party.rank], side.party, side.access
        loaded = owner.launcher.variants.loaded[party.callable]
        site = loaded.sites[access.site & ~LATE]
        if site.access:  # one that is late; see `aicore_sim.core.across_cores`
            late = explain_late_access(site.access, race.owner not in (-1, party.rank))
        element = _element(site.template, side) + f" of rank {race.owner}" * (race.owner >= 0)
        who = owner.who(loaded, access.core, access.block, party.blocks)
        accesses.append(f"{who}{',' * (party.blocks > 1)} {_what(race, side, element)}")
        places.append([site.source.quoted(f"the {ordinal} is at")])
        places[-1] += (call.quoted("called from") for call in site.calls)
        submits.append(owner.launcher.site_of(party.site_code, party.site_instruction))
    if not _same_task(race):
        places[0].append(submits[0].quoted("submitted at"))
    places[1].append(submits[1].quoted("submitted at"))
    kind = "false-sharing" if race.false_sharing else "data-race"
    problem = _SHARED_LINE if race.false_sharing else "Nothing orders the two."
    remedy = _remedy(race, str(submits[0]), rank.watch.ranks[first.party.rank])
    kind, problem, remedy = late or (kind, problem, remedy)
    allowable = "its line" if late else "either line"
    summary = (
        f"{accesses[0]}, and {accesses[1]}. {problem} {remedy} If it is harmless, end {allowable} "
        f"with `# ringside: allow({kind})`."
    )
    return kind, "\n".join([summary, *places[0], *places[1]])


_SHARED_LINE = (
    "These share a 64-byte line, and each core's data cache writes all of it back, so on the chip "
    "one store erases the other."
)


def _same_task(race: Race) -> bool:
    a, b = (side.party for side in _sides(race))
    return (a.rank, a.task, a.step) == (b.rank, b.task, b.step)


def _what(race: Race, side: Side, element: str) -> str:
    if race.false_sharing or (side.access.site & LATE and side.access.kind != READ):
        return f"stores to {element}"
    if any(other.access.kind != WRITE for other in _sides(race)):
        return f"{_VERBS[side.access.kind]} {element}"
    if not side.has_bits:
        return f"writes another value, which it has since replaced, to {element}"
    dtype = next(as_dtype(name) for name, code in DTYPE_CODES.items() if code == race.dtype)
    return f"writes {np.frombuffer(bytes(ctypes.c_int64(side.bits)), dtype)[0]!s} to {element}"


def _element(name: str, side: Side) -> str:
    index = _index_in(side.tensor, side.element)
    if index is None:
        return f"`{name}` (element {side.element} of its buffer)"
    return f"`{name}[{', '.join(map(str, index))}]`"


def _index_in(view: TensorArgument, element: int) -> Sequence[int] | None:
    index, rest = [0] * view.rank, element - view.origin
    for axis in sorted(range(view.rank), key=lambda axis: -view.strides[axis]):
        index[axis] = min(rest // view.strides[axis], view.shape[axis] - 1)
        rest -= index[axis] * view.strides[axis]
    return index if view.rank and not rest and min(index) >= 0 else None


def _remedy(race: Race, first_submit: str, rank: "Diagnosis") -> str:
    first, second = _sides(race)
    if race.false_sharing:
        return "Give each core a line of its own, by padding rows to 64 bytes, or use `pl.store`."
    if first.party.rank != second.party.rank:
        return (
            "Submission order does not reach across chips: add `pl.notify(pl.peer(signals, rank), "
            "i)` after the one that must come first, and `pl.wait(signals, i, n)` before the other."
        )
    if not _same_task(race):
        return (
            "A manual scope infers nothing: keep the handle from the submit at "
            f"{first_submit}, and add `after=[handle]` to the second."
        )
    if first.access.block == second.access.block:
        return (
            "Push to a `pl.Fifo` after the one that must come first and pop before the other, or "
            "put `pl.sync_all()` between them."
        )
    both_write = first.access.kind == second.access.kind
    if rank.launcher.variants.loaded[first.party.callable].is_simt:
        return (
            "Give each block elements of its own, use `pl.atomic_add` or its kin, or move the "
            "later access to a task of its own. An atomic flag or lock gives order only after a "
            "`pl.threadfence()`."
        )
    own = (
        'Give each block elements of its own, store with `atomic="add"`, or put'
        if both_write
        else "Put"
    )
    return f"{own} `pl.sync_all()` between them."
