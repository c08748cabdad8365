"""An element's list of accesses, and whether a new one races with any of them.

Elements with the same past share one list, so a whole tile is judged by one call of `advance`.
"""

from runtime.history import ACCESSES, EVENTS, WINDOWS, WRITE, Access, History
from runtime.native.functions import native
from runtime.native.pointers import NULL, copy_record
from runtime.races.events import event_at, precedes
from runtime.races.visit import REMEMBERED, Visit

STATE_MASK = (1 << 31) - 1
# Steps of a search. Where order would only save work, a glance is enough.
_GLANCE, _THOROUGH = 48, 2 * EVENTS


@native
def advance(visit: Visit, state: int, same: bool) -> int:
    """The state after the visit's access. `same`: it writes the bits that were last written.

    If it races, this sets `visit.rival`.
    """
    new, head = visit.access, living(visit, state)
    older = head
    own, is_latest = _access_at(visit, head), True
    probe = head
    while own and _is_own(new, own):
        if own.kind == new.kind and (new.kind != WRITE or (same and is_latest)):
            return head
        if own.kind == WRITE and new.kind == WRITE:
            older = probe  # two different writes of its own are enough to race with any other
        is_latest &= own.kind != WRITE
        probe = own.older
        own = _access_at(visit, probe)
    if _two_stand_for_it(visit, head, same):
        return head
    new.changed, new.covers, new.witness = new.kind == WRITE and not same, new.kind == WRITE, 0
    _find_rival(visit, head, same)
    return _prepend(visit, 0 if visit.rival else older)


@native
def living(visit: Visit, state: int) -> int:
    """The state, without the newest accesses that can no longer race with anything."""
    new, watch = visit.access, visit.watch
    while True:
        access = _access_at(visit, state)
        if not access or access.serial != new.serial:
            return 0
        if access.domain == new.domain:
            return state if _number(visit.history, state) >= visit.floor else 0
        # Another scope's tasks may still be reading beside this one, but not beside a write.
        if access.domain < WINDOWS and new.kind != WRITE and event_at(visit.history, access.event):
            task = visit.history.parties[access.event & EVENTS - 1].task
            if task >= watch.retired or access.domain == watch.oldest_domain:
                return state
        if not access.mixed:
            return 0
        state = access.older


@native
def _number(history: History, state: int) -> int:
    return history.access_count - (history.access_count - state & STATE_MASK)


@native
def _access_at(visit: Visit, state: int) -> Access:
    history = visit.history
    if not state:
        return NULL
    if history.access_count - state & STATE_MASK < ACCESSES:
        return history.accesses[state & ACCESSES - 1]
    if _number(history, state) >= visit.floor:
        history.forgotten += 1
    return NULL


@native
def _is_own(new: Access, old: Access) -> bool:
    return old.event == new.event and old.block == new.block and old.core == new.core


@native
def _two_stand_for_it(visit: Visit, state: int, same: bool) -> bool:
    """Whatever races with a third block's like access races with one of the first two."""
    new, head = visit.access, _access_at(visit, state)
    if not head or head.event != new.event or head.kind != new.kind or head.block > new.block:
        return False
    if new.kind == WRITE and (head.changed or not same):
        return False
    second = _access_at(visit, head.older)
    if not second or second.event != new.event or second.kind != new.kind:
        return False
    return second.block != head.block and second.block <= new.block


@native
def _find_rival(visit: Visit, state: int, same: bool) -> None:
    new, history = visit.access, visit.history
    excused, is_latest = same and new.kind == WRITE, True
    while state:
        old = _access_at(visit, state)
        if not old:
            return
        state = old.older
        if old.domain != new.domain:
            continue
        if old.kind == new.kind and new.kind != WRITE:
            if not old.skip:
                return
            if _is_before(visit, old, _GLANCE):
                new.witness = old.event
                return
            if precedes(history, old.witness, new.event, _GLANCE):
                new.witness = old.witness
                return
            state = old.skip
        elif old.kind == WRITE and excused:
            is_before = _is_before(visit, old, _GLANCE)
            if is_before and old.covers:
                return
            new.covers &= is_before
            excused = is_latest = not old.changed
            if not (is_before or old.changed or old.covers):
                state = old.skip
        elif not _is_before(visit, old, _THOROUGH):
            visit.rival, visit.rival_is_latest = _lowest_like(visit, old), is_latest
            return
        elif old.covers:
            return
        elif old.changed:
            is_latest = False


@native
def _lowest_like(visit: Visit, rival: Access) -> Access:
    """Blocks come in any order, and the report should not show it."""
    other = rival
    while not other.changed:
        other = _access_at(visit, other.older)
        if not other or other.kind != rival.kind or other.domain != rival.domain:
            break
        if comes_first(visit, other, rival) and not _is_before(visit, other, _THOROUGH):
            rival = other
    return rival


@native
def comes_first(visit: Visit, a: Access, b: Access) -> bool:
    """In the order of rank, task, block and core."""
    p, q = visit.history.parties[a.event & EVENTS - 1], visit.history.parties[b.event & EVENTS - 1]
    difference = p.rank - q.rank or p.task - q.task or p.step - q.step
    return (difference or a.block - b.block or a.core - b.core) < 0


@native
def _is_before(visit: Visit, old: Access, steps: int) -> bool:
    new, history = visit.access, visit.history
    same_run = old.block == new.block and old.core == new.core
    if old.event == new.event or (same_run and old.domain == visit.watch.start):
        return same_run
    event = event_at(history, old.event)
    if not event:
        history.forgotten += steps == _THOROUGH
        return steps == _THOROUGH
    if event.task == visit.watch.start and (same_run or event.count < visit.barriers):
        return True
    return precedes(history, old.event, new.event, steps)


@native
def _prepend(visit: Visit, older: int) -> int:
    new, history = visit.access, visit.history
    place = (older * 5 + new.site * 37 + new.changed) % REMEMBERED
    state = visit.made[place]
    if history.access_count - state & STATE_MASK < ACCESSES:
        known = history.accesses[state & ACCESSES - 1]
        alike = known.site == new.site and known.kind == new.kind and known.changed == new.changed
        if alike and known.older == older and _is_own(new, known):
            return state
    new.older, new.skip, new.mixed = older, older, False
    previous = _access_at(visit, older)
    if previous:
        new.mixed = previous.mixed or previous.domain != new.domain
        alike = previous.kind == new.kind and previous.domain == new.domain
        if alike and not (previous.changed or previous.covers):
            new.skip = previous.skip
    number = history.access_count + 1
    if not number & STATE_MASK:  # from here on, the oldest states could be taken for new ones
        number += 1
        history.forgotten += 1
    copy_record(history.accesses[number & ACCESSES - 1], new)
    history.access_count = number
    visit.made[place] = number & STATE_MASK
    return number & STATE_MASK
