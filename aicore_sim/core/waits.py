"""Cores that wait for each other: at barriers, on FIFOs and for signals.

A waiting core is suspended until a counter is high enough. It shows what it awaits in its
`CoreStatus`, from which the host proves a deadlock (`orchestrator.deadlock`).
"""

from aicore_sim.core.ordering import arrive_at_barrier, leave_barrier
from aicore_sim.core.services import leave, show_site, stop, stop_if_overdue
from aicore_sim.core.state import Core, Worker
from runtime.board import (
    ABANDONED,
    AT_BARRIER,
    BARRIER_BROKEN,
    CORES_PER_CLUSTER,
    DEADLOCKED,
    FOR_SIGNAL,
    IN_CLUSTER,
    NO_BLOCK,
    NOT_WAITING,
    STUCK,
    SUSPENDED,
)
from runtime.native.functions import export, native
from runtime.native.pointers import field_address
from runtime.native.system import atomic_add, load_acquire_int32
from runtime.native.waiting import wake_workers
from runtime.races.events import history_of, lock, unlock


@export
def core_sync_all(core: Core, site: int) -> None:
    if core.context.watched:
        core.is_uncounted = core.worker.has_arrivals = True
    else:
        _count_arrival(core)
    arrivals = field_address(core.submission, "arrivals")
    _wait(core, site, AT_BARRIER, arrivals, _arrivals_needed(core))
    core.barriers_passed += 1
    if core.context.watched:
        leave_barrier(core)


@native
def count_arrivals(worker: Worker) -> None:
    """Those of watched cores. Their logs are entered together, so the lock moves only once."""
    history, worker.has_arrivals = history_of(worker.board), False
    lock(history, worker.pid)
    core = worker.first_suspended
    for _ in range(worker.suspended_count):
        if core.is_uncounted:
            core.is_uncounted = False
            arrive_at_barrier(core)
            _count_arrival(core)
        core = core.next_suspended
    unlock(history)


@native
def _count_arrival(core: Core) -> None:
    if atomic_add(field_address(core.submission, "arrivals"), 1) + 1 == _arrivals_needed(core):
        wake_workers(core.worker.board, core.worker.board.rank)


@native
def _arrivals_needed(core: Core) -> int:
    submission = core.submission
    cores = submission.blocks * core.worker.board.callables[submission.callable].cores_per_block
    return (core.barriers_passed + 1) * cores


@export
def core_wait_in_cluster(core: Core, site: int, counter: int, at_least: int) -> None:
    _wait(core, site, IN_CLUSTER, counter, at_least)


@export
def core_wait_for_signal(core: Core, site: int, counter: int, at_least: int) -> None:
    _wait(core, site, FOR_SIGNAL, counter, at_least)


@export
def core_wake_rank(core: Core, rank: int) -> None:
    board = core.worker.board
    wake_workers(board, board.rank if rank < 0 else rank)


@native
def _wait(core: Core, site: int, kind: int, counter: int, at_least: int) -> None:
    status, submission = core.status, core.submission
    status.fault.site = site
    stop_if_overdue(core)
    core.awaited_counter, core.awaited_count = counter, at_least
    while not _arrived(core, kind):  # a signal's counter may fall again before the core resumes
        show_site(core, site)
        status.wait_number += 1
        status.waiting = kind
        leave(core, SUSPENDED)
        status.waiting = NOT_WAITING
        exits = submission.exits  # read first: a block that passed a barrier arrived before it left
        if _arrived(core, kind):
            break
        core.awaited_counter = 0
        if status.condemned == status.wait_number:
            status.fault.values[0] = status.wait_number
            stop(core, DEADLOCKED)
        if kind == AT_BARRIER and exits:
            status.fault.values[0] = core.barriers_passed + 1
            stop(core, BARRIER_BROKEN)
        if submission.failed_block != NO_BLOCK:
            stop(core, ABANDONED)
        core.awaited_counter = counter
    core.awaited_counter = 0


@native
def _arrived(core: Core, kind: int) -> bool:
    if kind == AT_BARRIER:
        return core.submission.arrivals >= core.awaited_count
    return load_acquire_int32(core.awaited_counter) >= core.awaited_count


@native
def can_resume(core: Core) -> bool:
    status, submission = core.status, core.submission
    if not core.awaited_counter or _arrived(core, status.waiting):
        return True
    broken = status.waiting == AT_BARRIER and submission.exits != 0
    return broken or submission.failed_block != NO_BLOCK or status.condemned == status.wait_number


@native
def note_if_stuck(core: Core) -> None:
    """Only its partners could end a wait on a FIFO, so this needs nothing else to be idle."""
    if core.status.waiting != IN_CLUSTER:
        return
    first = core.index - core.context.place
    for index in range(first, first + CORES_PER_CLUSTER):
        status = core.worker.board.cores[index]
        is_partner = status.submission == core.status.submission
        if is_partner and (status.waiting < IN_CLUSTER or can_resume(core.worker.cores[index])):
            return
    core.status.waiting = STUCK
