"""Recording a race, and finding what it spoils: both its tasks, and whatever follows them."""

from runtime.history import (
    EVENTS,
    HOST,
    LATE,
    RACES,
    VIEWS,
    WRITE,
    Access,
    History,
    Party,
    Race,
    Side,
)
from runtime.native.functions import native
from runtime.native.pointers import address_of, copy_record, on_stack, size_of
from runtime.native.system import load_bits, memset
from runtime.races.accesses import comes_first, is_excused, lowest_rival
from runtime.races.events import event_at, race_before
from runtime.races.visit import Visit


@native
def record_race(
    visit: Visit, false_sharing: bool, address: int, rival_address: int, source: int, changer: int
) -> bool:
    """A write's bits are at `source`. Returns whether it comes before its rival in the program.

    The one that does stays in the plane, so that the first pair is found in whatever order the
    cores run.
    """
    history, watch, buffer = visit.history, visit.watch, visit.buffer
    is_latest = is_excused(visit, visit.rival_state, changer)
    visit.rival = lowest_rival(visit)
    is_first = comes_first(visit, visit.access, visit.rival)
    race = on_stack(Race)
    memset(address_of(race), 0, size_of(Race))
    race.found_at, race.false_sharing = history.event_count, false_sharing
    if history.events[visit.rival.event & EVENTS - 1].task == watch.start:
        race.confined_to = watch.start
    race.barriers, race.dtype = visit.barriers, buffer.dtype
    race.owner = (address - visit.base) // buffer.peer_stride if buffer.peer_count else -1
    ours, theirs = race.sides[0 if is_first else 1], race.sides[1 if is_first else 0]
    describe_side(visit, ours, watch.party, visit.access, address, source)
    rival_party = history.parties[visit.rival.event & EVENTS - 1]
    describe_side(visit, theirs, rival_party, visit.rival, rival_address, address + visit.to_values)
    theirs.has_bits &= is_latest

    number = watch.race or race_before(history, visit.access.event, watch.host)
    number = number or race_before(history, visit.rival.event, watch.host)
    if not number:
        history.race_count += 1
        number = history.race_count
        copy_record(history.races[number % RACES], race)
    kept = history.races[number % RACES]
    escapes = kept.confined_to != 0 and not race.confined_to
    if escapes:
        kept.confined_to = 0
    if not kept.published and _comes_before(race, kept):
        race.found_at, race.confined_to = kept.found_at, kept.confined_to
        copy_record(kept, race)
    watch.race = number
    _spread(history, visit.access.event, number, False)
    _spread(history, visit.rival.event, number, escapes)
    return is_first


@native
def describe_side(
    visit: Visit, side: Side, party: Party, access: Access, address: int, source: int
) -> None:
    history, buffer = visit.history, visit.buffer
    copy_record(side.party, party)
    copy_record(side.access, access)
    view = party.first_view + access.slot
    if history.view_count - view <= VIEWS:
        copy_record(side.tensor, history.views[view % VIEWS])
    offset = address - visit.base
    if buffer.peer_count:
        offset %= buffer.peer_stride
    side.element = offset >> buffer.item_shift
    if access.kind == WRITE:
        side.bits, side.has_bits = load_bits(source, buffer.item_shift), True


@native
def _is_late(race: Race) -> int:
    return (race.sides[0].access.site | race.sides[1].access.site) & LATE


@native
def _comes_before(a: Race, b: Race) -> bool:
    difference = _is_late(a) - _is_late(b) or a.false_sharing - b.false_sharing
    for index in (1, 0):
        p, q = a.sides[index].party, b.sides[index].party
        difference = difference or p.rank - q.rank or p.task - q.task or p.step - q.step
    difference = difference or a.barriers - b.barriers
    for index in (1, 0):
        difference = difference or a.sides[index].access.block - b.sides[index].access.block
    for index in (1, 0):
        difference = difference or a.sides[index].access.site - b.sides[index].access.site
    return (difference or a.owner - b.owner or a.sides[1].element - b.sides[1].element) < 0


@native
def _spread(history: History, racer: int, race: int, again: bool) -> None:
    """New events inherit a race by themselves. This is for those that exist already.

    It is needed `again` for a race that stopped at its task's end while it was confined to that.
    """
    event = event_at(history, racer)
    if not event or event.race > race or (event.race == race and not again):
        return
    event.race = race
    for number in range(racer + 1, history.event_count + 1):
        event = history.events[number & EVENTS - 1]
        first, second = event_at(history, event.first), event_at(history, event.second)
        follows = (bool(first) and first.race == race) or (bool(second) and second.race == race)
        if follows and event.task != HOST:
            event.race = max(event.race, race)
    history.spreads += 1
