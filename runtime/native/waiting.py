"""Spin briefly, then sleep on a futex.

A waiter loops: look for work; if there is some, `found_work`; if not, `rest`. Whoever publishes
work calls `ring` afterwards. Before it sleeps, `rest` arms the bell and returns once more, so
either the waiter's last look sees the work or the publisher sees the armed bell.
"""

import platform

from runtime.board import Board, Doorbell
from runtime.native.functions import native
from runtime.native.pointers import address_of, at, on_stack
from runtime.native.system import (
    Timespec,
    atomic_or,
    compare_and_swap,
    full_fence,
    sched_yield,
    syscall,
    wall_ns,
)
from runtime.records import I64, Record, record

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_EVERY_WAITER = (1 << 31) - 1
_ARMED = 1

SPIN_NS = 100_000
# No sleep is for ever: a process that is killed just as it disarms a bell never wakes the sleeper,
# and then nobody else would.
LONG_SLEEP_NS = 500_000_000
# A yield that takes this long gave the CPU to a busy process for a whole time slice. A sleeper
# would have been woken ahead of that process, so spinning stops for a while.
_CROWDED_NS = 1_000_000
_CROWDED_BACKOFF = 4


@record
class Patience(Record):
    spin_until: I64  # 0 while there is work
    crowded_until: I64
    ticket: I64  # the bell's value when it was armed, or 0


@native
def ring(bell: Doorbell) -> None:
    full_fence()
    state = bell.state
    # Adding one disarms the bell and changes the futex word, so a late sleeper returns at once.
    if state & _ARMED and compare_and_swap(address_of(bell), state, state + 1):
        syscall(_SYS_FUTEX, address_of(bell), _FUTEX_WAKE, _EVERY_WAITER, 0)


@native
def worker_bell(board: Board, rank: int, worker: int) -> Doorbell:
    leader = at(Board, address_of(board) + board.leader_offset)
    return leader.worker_bells[rank * board.workers + worker]


@native
def wake_workers(board: Board, rank: int) -> None:
    """Those whose cores wait for something. A worker says so before it arms its bell."""
    full_fence()
    for worker in range(board.workers):
        bell = worker_bell(board, rank, worker)
        if bell.has_waiters:
            ring(bell)


@native
def found_work(patience: Patience) -> None:
    patience.spin_until = 0
    patience.ticket = 0


@native
def rest(patience: Patience, bell: Doorbell, spin_ns: int, sleep_ns: int) -> bool:
    """Take one step towards sleep. Returns whether this step slept (for under a second)."""
    if patience.ticket:
        limit = on_stack(Timespec)
        limit.seconds, limit.nanoseconds = 0, sleep_ns
        bell.slept_on, expected = patience.ticket, patience.ticket & 0xFFFFFFFF
        syscall(_SYS_FUTEX, address_of(bell), _FUTEX_WAIT, expected, address_of(limit))
        patience.ticket = 0
        return True
    now = wall_ns()
    if not patience.spin_until:
        patience.spin_until = now + spin_ns
    if patience.crowded_until <= now < patience.spin_until:
        # There are often fewer CPUs than processes, and whom we wait for may need this one.
        sched_yield()
        lost = wall_ns() - now
        if lost > _CROWDED_NS:
            patience.crowded_until = now + min(lost, 10 * _CROWDED_NS) * _CROWDED_BACKOFF
    else:
        patience.ticket = atomic_or(address_of(bell), _ARMED) | _ARMED
        full_fence()
    return False
