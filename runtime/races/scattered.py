"""Enters elements that are not neighbours, in code so short that their cache misses overlap."""

from runtime.history import ACCESSES, WRITE, Access
from runtime.native.functions import apart, native
from runtime.native.pointers import address_of, size_of
from runtime.native.system import copy_element, prefetch, prefetch_to_read
from runtime.races.accesses import number_of, two_stand_for_it
from runtime.races.planes import NOT_KEPT, enter_alike, excuse_for, split_line, split_state
from runtime.races.values import LINE_SHIFT, want_huge_page
from runtime.races.visit import Visit
from runtime.records import U32, Array

_NEAR = 1024  # elements within which the processor fetches ahead by itself
_SAMPLE = 8


@native
def are_far_apart(offsets: Array[U32], first: int, stop: int) -> bool:
    return abs(offsets[stop - 1] - offsets[first]) > _NEAR


@native
def fetch_element(visit: Visit, address: int, writes: bool) -> None:
    """Some time before it is entered, so that no cache miss comes under the lock."""
    prefetch_to_read(address_of(visit.line_states) + 4 * (address >> LINE_SHIFT))
    prefetch(address_of(visit.element_states) + 4 * (address >> visit.buffer.item_shift))
    if writes:
        prefetch(address + visit.to_values)


@native
def enter_elements(visit: Visit, base: int, offsets: Array[U32], count: int, values: int) -> None:
    """A write's values lie one after another. This uses both arrays up."""
    shift = visit.buffer.item_shift
    if are_far_apart(offsets, 0, min(count, _SAMPLE)):
        count = _enter_those_with_no_past(visit, base, offsets, count, values)
    for index in range(count):
        enter_element(visit, base + (offsets[index] << shift), values + (index << shift))


@native
def _enter_those_with_no_past(
    visit: Visit, base: int, offsets: Array[U32], count: int, values: int
) -> int:
    """They share one verdict. Returns how many others are left, whose past is being fetched."""
    shift, accesses, later = visit.buffer.item_shift, visit.history.accesses, 0
    for index in range(count):
        address, source = base + (offsets[index] << shift), values + (index << shift)
        state = _state_of(visit, address)
        if state:
            newest = address_of(accesses[state & ACCESSES - 1])
            prefetch_to_read(newest)
            prefetch_to_read(newest + size_of(Access) - 1)
            offsets[later] = offsets[index]
            if visit.access.kind == WRITE:
                copy_element(values + (later << shift), source, shift)
            later += 1
        else:
            _enter(visit, 0, address, source)
    return later


@native
def enter_element(visit: Visit, address: int, source: int) -> None:
    _enter(visit, _state_of(visit, address), address, source)


@native
def _state_of(visit: Visit, address: int) -> int:
    """With its line split. 0 for one that is dead."""
    if visit.line_states[address >> LINE_SHIFT] != split_state(visit):
        _split(visit, address)
    state = visit.element_states[address >> visit.buffer.item_shift]
    return state if number_of(visit.history, state) >= visit.dead_below else 0


@apart
def _split(visit: Visit, address: int) -> None:
    split_line(visit, address >> LINE_SHIFT)
    if visit.access.kind == WRITE:
        want_huge_page(visit, address + visit.to_values)


@native
def _enter(visit: Visit, state: int, address: int, source: int) -> None:
    shift = visit.buffer.item_shift
    if state == visit.old_state and visit.new_state and visit.changer <= 0:
        visit.element_states[address >> shift] = visit.new_state
        if visit.changer != NOT_KEPT:
            copy_element(address + visit.to_values, source, shift)
    else:
        _enter_unlike_the_last(visit, state, address, source)


@apart
def _enter_unlike_the_last(visit: Visit, state: int, address: int, source: int) -> None:
    shift = visit.buffer.item_shift
    if state and two_stand_for_it(visit, state, excuse_for(visit, address, source)):
        return
    new = enter_alike(visit, state, address, address + (1 << shift), source - address)
    if new:
        visit.element_states[address >> shift] = new
