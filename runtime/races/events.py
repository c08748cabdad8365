"""The happens-before graph. Everything here but the lock itself needs the lock."""

from runtime.board import Board
from runtime.history import EVENTS, RACES, Event, History, Watch
from runtime.native.functions import native
from runtime.native.liveness import has_died
from runtime.native.pointers import NULL, address_of, at, field_address, size_of
from runtime.native.system import compare_and_swap, memset, sched_yield, wall_ns

_SPINS = 6  # outlasts a tile's entry, which is shorter than a yield
_FIRST_PAUSE_NS, _LONGEST_PAUSE_NS = 250, 2000
_TRIES_PER_LOOK = 64  # for a dead holder. On a busy machine each try can take a time slice.


@native
def history_of(board: Board) -> History:
    return at(History, address_of(board) + board.leader_offset + board.history_offset)


@native
def watch_at(board: Board, index: int) -> Watch:
    return at(History, address_of(board) + board.history_offset).watches[index]


@native
def lock(history: History, pid: int) -> None:
    word, tries = field_address(history, "lock"), 0
    while True:
        holder = history.lock
        if not holder and compare_and_swap(word, 0, pid):
            return
        tries += 1
        if tries <= _SPINS:
            # Each look takes the line from the holder, which also keeps its counts there.
            until = wall_ns() + min(_FIRST_PAUSE_NS << tries - 1, _LONGEST_PAUSE_NS)
            while wall_ns() < until:
                pass
            continue
        sched_yield()
        died = holder != 0 and tries % _TRIES_PER_LOOK == 0 and has_died(holder)
        if died and compare_and_swap(word, holder, pid):
            history.search_start = 0
            history.forgotten += 1
            return


@native
def unlock(history: History) -> None:
    history.lock = 0


@native
def event_at(history: History, number: int) -> Event:
    """Null for 0, and for one that has been forgotten."""
    if number <= 0 or history.event_count - number >= EVENTS:
        return NULL
    return history.events[number & EVENTS - 1]


@native
def widened(history: History, low_bits: int) -> int:
    """The newest event whose number ends in these 32 bits."""
    return max(history.event_count - (history.event_count - low_bits & 0xFFFFFFFF), 0)


@native
def new_event(history: History, first: int, second: int) -> int:
    race = max(race_before(history, first, 0), race_before(history, second, 0))
    number = history.event_count + 1
    event = history.events[number & EVENTS - 1]
    memset(address_of(event), 0, size_of(Event))
    event.first, event.second, event.race = first, second, race
    history.event_count = number
    return number


@native
def join(history: History, first: int, second: int) -> int:
    """An event that is, or follows, each of these."""
    if first == second or not event_at(history, first):
        return second
    return new_event(history, first, second) if event_at(history, second) else first


@native
def race_before(history: History, number: int, host: int) -> int:
    """The race that spoils what follows this event, or 0.

    A task that was submitted after the host's event `host` need not inherit an older race: by
    then its damage was marked on the tensors.
    """
    event = event_at(history, number)
    if not event or not event.race or history.races[event.race % RACES].found_at < host:
        return 0
    return event.race


@native
def note_successor(history: History, earlier: int, later: int) -> None:
    event = event_at(history, earlier)
    if event and not event.successor and earlier < later:
        event.successor = later


@native
def precedes(history: History, earlier: int, later: int, steps: int) -> bool:
    """Whether a path leads from one event to the other. After this many steps, it says no.

    The search goes back from `later`, newest first, and the next question about the same event
    carries on where it stopped. Meanwhile a probe follows the short cuts on from `earlier`.
    """
    target = probe = event_at(history, earlier)
    if earlier >= later or not target:
        return False
    if history.search_start != later:
        history.search_count += 1
        history.search_start, history.frontier_size = later, 0
        _reach(history, later)
    for _ in range(steps):
        if history.search_count in (target.search, probe.search):
            return True
        if not history.frontier_size or history.frontier[0] <= earlier:
            return False
        event = history.events[_take_newest(history) & EVENTS - 1]
        _reach(history, event.first)
        _reach(history, event.second)
        if 0 < probe.successor <= later and probe.search != history.search_count:
            probe = history.events[probe.successor & EVENTS - 1]
    return False


@native
def _reach(history: History, number: int) -> None:
    event, heap = event_at(history, number), history.frontier
    if not event or event.search == history.search_count:
        return
    event.search = history.search_count
    place = history.frontier_size
    history.frontier_size += 1
    while place and heap[place - 1 >> 1] < number:
        heap[place] = heap[place - 1 >> 1]
        place = place - 1 >> 1
    heap[place] = number


@native
def _take_newest(history: History) -> int:
    heap, size = history.frontier, history.frontier_size - 1
    history.frontier_size = size
    newest, last, place = heap[0], heap[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and heap[child + 1] > heap[child]
        if heap[child] <= last:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = last
    return newest
