"""From a range of GM to its elements' states.

A line whose elements all have one state keeps just that. Any other is *split*, and has a state
for each element. Nothing is ever cleared: a state of another buffer, or of a domain that is over,
counts as empty.
"""

from runtime.board import Board, Buffer
from runtime.history import (
    ACCESSES,
    ELEMENT_CHANGERS,
    ELEMENT_STATES,
    HUGE_PAGE,
    LINE_CHANGERS,
    LINE_STATES,
    READ,
    STORED_BYTES,
    STORER_CHANGERS,
    STORER_STATES,
    VALUES,
    WINDOWS,
    WRITE,
    History,
)
from runtime.native.functions import native
from runtime.native.pointers import address_of, at, size_of, uint32s_at, words_at
from runtime.native.submissions import serial_of, span_of
from runtime.native.system import load_bits, prefetch
from runtime.races.accesses import NO_EXCUSE, STATE_MASK, advance, living, number_of, prepend
from runtime.races.values import LINE_SHIFT, await_copies, changer_of, keep_values, want_huge_page
from runtime.races.verdicts import record_race
from runtime.races.visit import Visit
from runtime.records import CACHE_LINE, U32, Array

_SPLIT = STATE_MASK + 1  # with the low bits of the buffer's serial number
NOT_KEPT = -1
_FETCHED_BYTES = 4096


@native
def aim(visit: Visit, buffer: Buffer) -> None:
    """Turn to a buffer. A window's planes are rank 0's, and hold every rank's part."""
    board, access, shift = visit.board, visit.access, buffer.item_shift
    home = address_of(board)
    visit.buffer, visit.base, visit.old_state = buffer, home + buffer.offset, -1
    access.serial, access.domain = serial_of(buffer), visit.watch.domain
    visit.floor = visit.watch.floor
    if buffer.peer_count:
        home += board.leader_offset
        visit.base -= buffer.peer_rank * buffer.peer_stride
        access.domain, visit.floor = WINDOWS, visit.history.window_floor
    is_alone = access.kind == WRITE or buffer.peer_count != 0 or not visit.watch.beside_scopes
    visit.dead_below = visit.floor if is_alone else 0
    origin, unit = home + size_of(Board), board.watched_bytes // 16
    planes = home + board.history_offset + size_of(History)
    visit.home = at(History, home + board.history_offset)
    visit.is_large = span_of(buffer) >= HUGE_PAGE
    is_kept_in_gm = visit.watch.kept_in_gm >> access.slot & 1
    visit.to_values = 0 if is_kept_in_gm else planes + VALUES * unit - origin
    by_element = planes + 4 * (visit.base - origin - (visit.base >> shift))
    visit.element_states = uint32s_at(by_element + ELEMENT_STATES * unit)
    visit.element_changers = uint32s_at(by_element + ELEMENT_CHANGERS * unit)
    visit.stored_bytes = words_at(planes + STORED_BYTES * unit - 8 * (origin >> LINE_SHIFT))
    by_line = planes - 4 * (origin >> LINE_SHIFT)
    visit.line_states = uint32s_at(by_line + LINE_STATES * unit)
    visit.line_changers = uint32s_at(by_line + LINE_CHANGERS * unit)
    visit.storer_states = uint32s_at(by_line + STORER_STATES * unit)
    visit.storer_changers = uint32s_at(by_line + STORER_CHANGERS * unit)


@native
def state_at(visit: Visit, address: int) -> int:
    state = visit.line_states[address >> LINE_SHIFT]
    if state == split_state(visit):
        return visit.element_states[address >> visit.buffer.item_shift]
    return state if state < _SPLIT else 0


@native
def release_slot(visit: Visit, address: int) -> Array[U32]:
    """Where a counter's newest release is kept. Counters are wide, so their states leave room."""
    state = address_of(visit.element_states) + 4 * (address >> visit.buffer.item_shift)
    return uint32s_at(state + 2 * span_of(visit.buffer))


@native
def fetch_states(visit: Visit, start: int, size: int) -> None:
    """Other CPUs may have them. Asked for together, they take the time of one cache miss."""
    first = address_of(visit.line_states) + 4 * (start >> LINE_SHIFT)
    for offset in range(0, min(4 * (size >> LINE_SHIFT) + 1, _FETCHED_BYTES), CACHE_LINE):
        prefetch(first + offset)


@native
def enter_range(visit: Visit, start: int, stop: int, source: int) -> bool:
    """Enter an access to these bytes. A write's bits are at `source`. False if it lost a race."""
    lines, to_source = visit.line_states, source - start
    while start < stop:
        line = start >> LINE_SHIFT
        state, end = lines[line], min(line + 1 << LINE_SHIFT, stop)
        if end - start < CACHE_LINE or state == split_state(visit):
            if not _enter_elements(visit, start, end, to_source):
                return False
        else:
            following = _end_of_run(lines, line, stop >> LINE_SHIFT)
            end = following << LINE_SHIFT
            new = enter_alike(visit, state if state < _SPLIT else 0, start, end, to_source)
            if not new:
                return False
            for index in range(line, following):
                lines[index] = new
        start = end
    return True


@native
def split_state(visit: Visit) -> int:
    return _SPLIT | visit.access.serial & STATE_MASK


@native
def _end_of_run(states: Array[U32], first: int, stop: int) -> int:
    """The first index whose state is not that of `first`."""
    state, index = states[first], first
    while index + 16 <= stop:
        pairs, differing = words_at(address_of(states) + 4 * index), 0
        for ahead in range(8):
            differing |= pairs[ahead] ^ (state << 32 | state)
        if differing:
            break
        index += 16
    while index < stop and states[index] == state:
        index += 1
    return index


@native
def split_line(visit: Visit, line: int) -> None:
    shift, lines, states = visit.buffer.item_shift, visit.line_states, visit.element_states
    first, whole = line << LINE_SHIFT - shift, lines[line]
    if whole != split_state(visit):
        want_huge_page(visit, address_of(states) + 4 * first)
        want_huge_page(visit, address_of(lines) + 4 * line)
        for index in range(first, line + 1 << LINE_SHIFT - shift):
            states[index] = whole if whole < _SPLIT else 0
        lines[line] = split_state(visit)


@native
def _enter_elements(visit: Visit, start: int, stop: int, to_source: int) -> bool:
    """Within one line."""
    shift, lines, states = visit.buffer.item_shift, visit.line_states, visit.element_states
    line = start >> LINE_SHIFT
    first, last = line << LINE_SHIFT - shift, line + 1 << LINE_SHIFT - shift
    split_line(visit, line)
    element = start >> shift
    while element < stop >> shift:
        following = _end_of_run(states, element, stop >> shift)
        new = enter_alike(visit, states[element], element << shift, following << shift, to_source)
        if not new:
            return False
        for index in range(element, following):
            states[index] = new
        element = following
    if element == last and _end_of_run(states, first, last) == last:
        lines[line] = states[first]
    return True


@native
def _judge(visit: Visit, state: int) -> None:
    if number_of(visit.history, state) < visit.dead_below:
        state = 0
    if state != visit.old_state:
        visit.old_state, visit.living_state = state, living(visit, state)
        visit.new_state = advance(visit, visit.living_state, NO_EXCUSE)
        visit.changer = _changer(visit, visit.living_state, visit.new_state)


@native
def _changer(visit: Visit, older: int, new: int) -> int:
    """What `keep_values` is told of an access that has no rival, or NOT_KEPT."""
    accesses = visit.history.accesses
    if visit.access.kind != WRITE:
        return NOT_KEPT
    if accesses[new & ACCESSES - 1].rewrites:
        return NOT_KEPT if visit.to_values else 0
    # A write that is not ordered after a read races with it, so it needs no excuse from the writes
    # before that read.
    return new if older != 0 and accesses[older & ACCESSES - 1].kind != READ else 0


@native
def enter_alike(visit: Visit, state: int, start: int, stop: int, to_source: int) -> int:
    """For elements that have one state. Returns their new one, or 0 if the access lost a race."""
    _judge(visit, state)
    if not visit.new_state:
        return _enter_contested(visit, start, stop, to_source)
    if visit.changer != NOT_KEPT:
        keep_values(visit, start, stop, to_source, visit.changer)
    return visit.new_state


@native
def _enter_contested(visit: Visit, start: int, stop: int, to_source: int) -> int:
    """Something is not ordered before the access, which is a race unless the bits are the same."""
    shift, head = visit.buffer.item_shift, visit.living_state
    new, judged = head, NO_EXCUSE - 1
    await_copies(visit)
    for address in range(start, stop, 1 << shift):
        source = address + to_source
        excuse = excuse_for(visit, address, source)
        if excuse != judged:
            judged, state = excuse, advance(visit, head, excuse)
            if not state:
                changer = changer_of(visit, address)
                if not record_race(visit, False, address, address, source, changer):
                    return 0
                new = prepend(visit, 0, True)
                if visit.access.kind == WRITE:
                    keep_values(visit, start, stop, to_source, new)
                break
            new = new if state == head else state
    return new


@native
def excuse_for(visit: Visit, address: int, source: int) -> int:
    """The `changer` that `advance` takes."""
    shift, kept = visit.buffer.item_shift, address + visit.to_values
    if visit.access.kind == WRITE and load_bits(source, shift) == load_bits(kept, shift):
        return changer_of(visit, address)
    return NO_EXCUSE


@native
def enter_scalar_stores(visit: Visit, line: int, stored: int) -> None:
    """Enter the bytes of a line that a core's scalar stores changed, a bit for each.

    The chip writes the whole line back. So this is a write of the line, which only a write of
    the same bytes does not race with.
    """
    _judge(visit, visit.storer_states[line])
    new, theirs = visit.new_state, visit.stored_bytes[line]
    if not new:
        excuse = visit.storer_changers[line] if stored == theirs else NO_EXCUSE
        new = advance(visit, visit.living_state, excuse)
    if not new:
        start = line << LINE_SHIFT
        ours_at = start + _lowest_bit(stored & ~theirs or stored)
        theirs_at = start + _lowest_bit(theirs & ~stored or theirs)
        if not record_race(visit, True, ours_at, theirs_at, start, NO_EXCUSE):
            return
        new = prepend(visit, 0, True)
    if stored != theirs:
        visit.storer_changers[line], visit.stored_bytes[line] = new, stored
    visit.storer_states[line] = new


@native
def _lowest_bit(mask: int) -> int:
    bit = 0
    while bit < CACHE_LINE - 1 and not mask >> bit & 1:
        bit += 1
    return bit
