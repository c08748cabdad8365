"""From a range of GM to its elements' states.

A line whose elements all have one state keeps just that. Any other is *split*, and has a state
for each element. Nothing is ever cleared: a state of another buffer, or of a domain that is over,
counts as empty.
"""

from runtime.board import Board, Buffer
from runtime.history import (
    ELEMENTS_PLANE,
    LINES_PLANE,
    STORED_BYTES_PLANE,
    STORERS_PLANE,
    VALUES_PLANE,
    WINDOWS,
    WRITE,
    History,
)
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, size_of, uint32s_at, words_at
from runtime.native.submissions import serial_of, span_of
from runtime.native.system import load_bits, memcpy
from runtime.races.accesses import STATE_MASK, advance, living
from runtime.races.verdicts import record_race
from runtime.races.visit import Visit
from runtime.records import CACHE_LINE, U32, Array

_SPLIT = STATE_MASK + 1  # with the low bits of the buffer's serial number
_LINE_SHIFT = CACHE_LINE.bit_length() - 1
_ALL_DIFFER, _ALL_SAME, _SOME_SAME = range(3)
_STOP = -1


@native
def aim(visit: Visit, buffer: Buffer) -> None:
    """Turn to a buffer. A window's planes are rank 0's, and hold every rank's part."""
    board, access = visit.board, visit.access
    home = address_of(board)
    visit.buffer, visit.base = buffer, home + buffer.offset
    access.serial, access.domain = serial_of(buffer), visit.watch.domain
    visit.floor = visit.watch.floor
    if buffer.peer_count:
        home += board.leader_offset
        visit.base -= buffer.peer_rank * buffer.peer_stride
        access.domain, visit.floor = WINDOWS, visit.history.window_floor
    visit.origin = home + size_of(Board)
    visit.planes = home + board.history_offset + size_of(History)
    visit.unit = board.watched_bytes // 16
    visit.old_states[0] = visit.old_states[1] = -1


@native
def _line_states(visit: Visit, plane: int) -> Array[U32]:
    """Indexed by an address's line."""
    return uint32s_at(visit.planes + plane * visit.unit - 4 * (visit.origin >> _LINE_SHIFT))


@native
def _element_states(visit: Visit) -> Array[U32]:
    """Indexed by an address over the size of an element."""
    first = visit.planes + ELEMENTS_PLANE * visit.unit + 4 * (visit.base - visit.origin)
    return uint32s_at(first - 4 * (visit.base >> visit.buffer.item_shift))


@native
def release_slot(visit: Visit, address: int) -> Array[U32]:
    """Where a counter's newest release is kept. Counters are wide, so their states leave room."""
    states = address_of(_element_states(visit)) + 4 * (address >> visit.buffer.item_shift)
    return uint32s_at(states + 2 * span_of(visit.buffer))


@native
def _value_at(visit: Visit, address: int) -> int:
    return visit.planes + VALUES_PLANE * visit.unit + address - visit.origin


@native
def enter_range(visit: Visit, start: int, stop: int, source: int) -> bool:
    """Enter an access to these bytes. A write's bits are at `source`. False if it lost a race."""
    lines, writes = _line_states(visit, LINES_PLANE), visit.access.kind == WRITE
    address, to_source = start, source - start
    while address < stop:
        line = address >> _LINE_SHIFT
        state = lines[line]
        end = min(line + 1 << _LINE_SHIFT, stop)
        likeness = _SOME_SAME
        if end - address == CACHE_LINE and (state < _SPLIT or state != _split_state(visit)):
            old = state if state < _SPLIT else 0
            compares = writes and living(visit, old) != 0
            likeness = _compare_line(visit, address, to_source) if compares else _ALL_DIFFER
            if likeness != _SOME_SAME:
                new = _next_state(visit, old, likeness == _ALL_SAME, address, to_source)
                if new == _STOP:
                    break
                lines[line] = new
                while end + CACHE_LINE <= stop and lines[end >> _LINE_SHIFT] == state:
                    if compares and _compare_line(visit, end, to_source) != likeness:
                        break
                    lines[end >> _LINE_SHIFT] = new
                    end += CACHE_LINE
        if likeness == _SOME_SAME and not _enter_elements(visit, address, end, to_source):
            break
        address = end
    if writes:
        memcpy(_value_at(visit, start), source, address - start)
    return address == stop


@native
def _split_state(visit: Visit) -> int:
    return _SPLIT | visit.access.serial & STATE_MASK


@native
def _compare_line(visit: Visit, address: int, to_source: int) -> int:
    bits = 8 << visit.buffer.item_shift
    lowest = 1  # bit of each element in a word
    for width in (8, 16, 32):
        lowest |= lowest << width if width >= bits else 0
    old, new = words_at(_value_at(visit, address)), words_at(address + to_source)
    differing = equal = 0
    for word in range(CACHE_LINE // 8):
        difference = old[word] ^ new[word]
        differing |= difference
        equal |= difference - lowest & ~difference  # an element's top bit, if one of them is zero
    if not differing:
        return _ALL_SAME
    return _SOME_SAME if equal & lowest << bits - 1 else _ALL_DIFFER


@native
def _enter_elements(visit: Visit, start: int, stop: int, to_source: int) -> bool:
    """Within one line."""
    shift, lines = visit.buffer.item_shift, _line_states(visit, LINES_PLANE)
    states, line = _element_states(visit), start >> _LINE_SHIFT
    first, count = line << _LINE_SHIFT - shift, CACHE_LINE >> shift
    whole = lines[line]
    if whole != _split_state(visit):
        for element in range(first, first + count):
            states[element] = whole if whole < _SPLIT else 0
        lines[line] = _split_state(visit)
    writes, new = visit.access.kind == WRITE, 0
    for element in range(start >> shift, stop >> shift):
        address, old, same = element << shift, states[element], False
        if writes and old:
            bits = load_bits(address + to_source, shift)
            same = bits == load_bits(_value_at(visit, address), shift)
        new = _next_state(visit, old, same, address, to_source)
        if new == _STOP:
            return False
        states[element] = new
    if stop & CACHE_LINE - 1 == 0:
        differing = 0
        for element in range(first, first + count):
            differing |= states[element] ^ new
        if not differing:
            lines[line] = new
    return True


@native
def _next_state(visit: Visit, old: int, same: bool, address: int, to_source: int) -> int:
    known = 1 if same else 0
    if visit.old_states[known] != old:
        visit.rival = NULL
        new = advance(visit, old, same and living(visit, old) != 0)
        if visit.rival:
            shift = visit.buffer.item_shift
            bits = load_bits(address + to_source, shift) if visit.access.kind == WRITE else 0
            rival_bits = load_bits(_value_at(visit, address), shift)
            if not record_race(visit, False, address, bits, address, rival_bits):
                return _STOP
        visit.old_states[known], visit.new_states[known] = old, new
    return visit.new_states[known]


@native
def enter_scalar_stores(visit: Visit, line: int, stored: int) -> None:
    """Enter the bytes of a line that a core's scalar stores changed, a bit for each.

    The chip writes the whole line back. So this is a write of the line, which only a write of
    the same bytes does not race with.
    """
    storers = _line_states(visit, STORERS_PLANE)
    masks = words_at(visit.planes + STORED_BYTES_PLANE * visit.unit)
    index = line - (visit.origin >> _LINE_SHIFT)
    old = living(visit, storers[line])
    visit.rival = NULL
    new = advance(visit, old, old != 0 and masks[index] == stored)
    if visit.rival:
        theirs, start = masks[index], line << _LINE_SHIFT
        ours_at = start + _lowest_bit(stored & ~theirs or stored)
        theirs_at = start + _lowest_bit(theirs & ~stored or theirs)
        if not record_race(visit, True, ours_at, 0, theirs_at, 0):
            return
    storers[line], masks[index] = new, stored


@native
def _lowest_bit(mask: int) -> int:
    bit = 0
    while bit < CACHE_LINE - 1 and not mask >> bit & 1:
        bit += 1
    return bit
