"""An element's list of accesses, and whether a new one races with any of them.

Elements with the same past share one list, so a whole tile is judged by one call of `advance`.
"""

from runtime.history import ACCESSES, EVENTS, LATE, READ, WINDOWS, WRITE, Access, History
from runtime.native.functions import native
from runtime.native.pointers import NULL, copy_record
from runtime.races.events import event_at, precedes
from runtime.races.visit import REMEMBERED, Visit

STATE_MASK = (1 << 31) - 1
NO_EXCUSE = -1
# Steps of a search. Where order would only save work, a glance is enough.
_GLANCE, _THOROUGH = 48, 2 * EVENTS


@native
def advance(visit: Visit, head: int, changer: int) -> int:
    """The state that the visit's access makes of a living one. If it races: 0, and `visit.rival`.

    For a write of the bits that are there already, `changer` is the write that brought them. That
    and later ones are then no rivals. For any other access it is NO_EXCUSE.
    """
    new, older = visit.access, head
    own, own_writes = _access_at(visit, head), 0
    while own and _is_own(new, own):
        if own.kind == new.kind and new.kind != WRITE:
            return head
        own_writes += own.kind == WRITE
        own = _access_at(visit, own.older)
    newest = _access_at(visit, head)
    if new.kind == WRITE and own_writes > 1 and newest.kind == WRITE:
        older = newest.older  # a core's first write stands for all that it has since replaced
    if two_stand_for_it(visit, head, changer):
        return head
    visit.rival, new.witness = NULL, 0
    _find_rival(visit, head, changer)
    return 0 if visit.rival else prepend(visit, older, changer == NO_EXCUSE)


@native
def is_excused(visit: Visit, state: int, changer: int) -> bool:
    """Whether the write with this state wrote the bits that are there now."""
    history = visit.history
    return changer != NO_EXCUSE and number_of(history, state) >= number_of(history, changer)


@native
def living(visit: Visit, state: int) -> int:
    """The state, without the newest accesses that can no longer race with anything."""
    new, watch = visit.access, visit.watch
    while True:
        access = _access_at(visit, state)
        if not access or access.serial != new.serial:
            return 0
        if access.domain == new.domain:
            return state if number_of(visit.history, state) >= visit.floor else 0
        # Another scope's tasks may still be reading beside this one, but not beside a write.
        if access.domain < WINDOWS and new.kind != WRITE and event_at(visit.history, access.event):
            task = visit.history.parties[access.event & EVENTS - 1].task
            if task >= watch.retired or access.domain == watch.oldest_domain:
                return state
        if not access.mixed:
            return 0
        state = access.older


@native
def number_of(history: History, state: int) -> int:
    return history.access_count - (history.access_count - state & STATE_MASK)


@native
def _access_at(visit: Visit, state: int) -> Access:
    history = visit.history
    if not state:
        return NULL
    if history.access_count - state & STATE_MASK < ACCESSES:
        return history.accesses[state & ACCESSES - 1]
    if number_of(history, state) >= visit.floor:
        history.forgotten += 1
    return NULL


@native
def _is_own(new: Access, old: Access) -> bool:
    return old.event == new.event and old.block == new.block and old.core == new.core


@native
def two_stand_for_it(visit: Visit, state: int, changer: int) -> bool:
    """Whatever races with a third block's like access races with one of the first two."""
    new, head = visit.access, _access_at(visit, state)
    if not head or head.event != new.event or head.kind != new.kind or head.block > new.block:
        return False
    second = _access_at(visit, head.older)
    if not second or second.event != new.event or second.kind != new.kind:
        return False
    if new.kind == WRITE and not is_excused(visit, head.older, changer):
        return False
    return second.block != head.block and second.block <= new.block


@native
def _find_rival(visit: Visit, state: int, changer: int) -> None:
    new = visit.access
    while state:
        old = _access_at(visit, state)
        if not old:
            return
        following = old.older
        if old.domain != new.domain:
            pass
        elif old.kind == new.kind and new.kind != WRITE:
            if not old.skip:
                return
            if _is_before(visit, old, _GLANCE):
                new.witness = old.event
                return
            if precedes(visit.history, old.witness, new.event, _GLANCE):
                new.witness = old.witness
                return
            following = old.skip
        elif old.kind == WRITE and is_excused(visit, state, changer):
            if not old.covers:
                following = old.skip
            elif _is_before(visit, old, _GLANCE):
                return
        elif not _is_before(visit, old, _THOROUGH):
            if not (old.rewrites and new.kind == WRITE):  # its bits are unknown, so name the read
                visit.rival, visit.rival_state = old, state
                if not old.site & LATE:  # else the access that it stands for may race as well
                    return
        elif old.covers:
            return
        state = following


@native
def write_since(visit: Visit, state: int, event: int) -> int:
    """The state of another core's write that precedes the access but not this event, or 0."""
    new, history = visit.access, visit.history
    state = living(visit, state) if event_at(history, event) else 0
    while state:
        old = _access_at(visit, state)
        written = event_at(history, old.event) if old else NULL
        if not written:
            break
        same_run = old.block == new.block and old.core == new.core
        is_own = same_run and written.task == visit.watch.start
        counts = old.domain == new.domain and old.kind != READ and not old.site & LATE
        if counts and _is_before(visit, old, _THOROUGH):
            if not (is_own or old.event == event or precedes(history, old.event, event, _THOROUGH)):
                return state
            if old.covers:
                break
        state = old.skip if old.kind == READ else old.older
    return 0


@native
def lowest_rival(visit: Visit) -> Access:
    """Of the rival and the like accesses beside it. Blocks come in any order, unlike a report."""
    rival = other = visit.rival
    while not other.covers:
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
def prepend(visit: Visit, older: int, follows_all: bool) -> int:
    new, history = visit.access, visit.history
    new.covers = follows_all and new.kind == WRITE
    place = (older * 5 + new.site * 37 + new.covers) % REMEMBERED
    state = visit.made[place]
    if history.access_count - state & STATE_MASK < ACCESSES:
        known = history.accesses[state & ACCESSES - 1]
        alike = known.site == new.site and known.kind == new.kind and known.covers == new.covers
        if alike and known.older == older and _is_own(new, known):
            return state
    new.older, new.skip, new.mixed, new.rewrites = older, older, False, False
    previous = _access_at(visit, older)
    if previous:
        new.mixed = previous.mixed or previous.domain != new.domain
        alike = previous.kind == new.kind and previous.domain == new.domain
        if alike and not previous.covers:
            new.skip = previous.skip
        if new.covers and _is_own(new, previous):
            new.rewrites = previous.rewrites or (previous.kind == READ and not previous.site & LATE)
    number = history.access_count + 1
    if not number & STATE_MASK:  # from here on, the oldest states could be taken for new ones
        number += 1
        history.forgotten += 1
    copy_record(history.accesses[number & ACCESSES - 1], new)
    history.access_count = number
    visit.made[place] = number & STATE_MASK
    return number & STATE_MASK
