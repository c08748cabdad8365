"""The host's reads and writes of a window, which no dependency orders against other ranks.

They are judged and not entered: whatever is submitted later follows them.
"""

from runtime.board import Board, TensorArgument
from runtime.history import ACCESSES, ATOMIC, EVENTS, HOST, LATE, READ, WRITE, Access, Side, Watch
from runtime.native.functions import export, native
from runtime.native.pointers import NULL, address_of, on_stack, size_of
from runtime.native.submissions import is_covered
from runtime.native.system import getpid, memset
from runtime.races.accesses import living
from runtime.races.events import event_at, history_of, join, lock, new_event, precedes, unlock
from runtime.races.planes import aim, state_at
from runtime.races.verdicts import describe_side
from runtime.races.visit import Visit


@export
def find_hosts_rival(board: Board, view: TensorArgument, kind: int, rival: Side) -> int:
    """Whether another rank's access races with the host's; if so, it is described in `rival`.

    The kind ATOMIC is a read of what may be counters. It follows the notifications that it sees.
    """
    if not is_covered(board, board.buffers[view.buffer]):
        return False
    visit, watch, history = on_stack(Visit), on_stack(Watch), history_of(board)
    memset(address_of(watch), 0, size_of(Watch))
    visit.board, visit.history, visit.watch = board, history, watch
    visit.access.kind, visit.access.slot, visit.rival = kind, 0, NULL
    lock(history, getpid())
    aim(visit, board.buffers[view.buffer])
    visit.access.event = history.host
    address = _first_contested(visit, view)
    if address:
        party = history.parties[visit.rival.event & EVENTS - 1]
        describe_side(visit, rival, party, visit.rival, address, address)
    elif visit.access.event != history.host:
        history.host = new_event(history, visit.access.event, 0)
        event = history.events[history.host & EVENTS - 1]
        event.task, event.race = HOST, 0
    unlock(history)
    return address != 0


@native
def _first_contested(visit: Visit, view: TensorArgument) -> int:
    buffer, last, rows, judged = visit.buffer, view.rank - 1, 1, 0
    for axis in range(last):
        rows *= view.shape[axis]
    for row in range(rows):
        element, rest = view.origin, row
        for axis in range(last - 1, -1, -1):
            element += rest % view.shape[axis] * view.strides[axis]
            rest //= view.shape[axis]
        address = address_of(visit.board) + buffer.offset + (element << buffer.item_shift)
        for _ in range(view.shape[last]):
            state = state_at(visit, address)
            if state != judged:
                judged = state
                _judge(visit, state)
                if visit.rival:
                    return address
            address += view.strides[last] << buffer.item_shift
    return 0


@native
def _judge(visit: Visit, state: int) -> None:
    history, new = visit.history, visit.access
    state, seen = living(visit, state), history.host  # and the element's own notifications
    while state:
        old = history.accesses[state & ACCESSES - 1]
        conflicts = new.kind == WRITE or old.kind != READ
        if conflicts and _is_unordered(visit, old, seen):
            if new.kind != ATOMIC or old.kind != ATOMIC:
                visit.rival = old
                return
            seen = join(history, seen, old.event)
        state = 0 if old.covers else living(visit, old.older if conflicts else old.skip)
    if seen != history.host:
        new.event = join(history, new.event, seen)


@native
def _is_unordered(visit: Visit, old: Access, seen: int) -> bool:
    """An access that is part of a race already, or follows one, has its own report."""
    history, event = visit.history, event_at(visit.history, old.event)
    if not event or event.race or old.site & LATE:
        return False
    is_foreign = history.parties[old.event & EVENTS - 1].rank != visit.board.rank
    return is_foreign and old.event != seen and not precedes(history, old.event, seen, 2 * EVENTS)
