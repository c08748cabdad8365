"""The lines that `cached_lines` follows: a hash table, and a list in the order they came in."""

from aicore_sim.abi import CACHE_HASH
from aicore_sim.hazard_abi import QUICK_LINE_BITS, Hazards, Line, QuickLine
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, at, size_of, words_at
from runtime.native.system import allocate, free, memset, reserve_pages
from runtime.records import CACHE_LINE

_BUCKETS = 65_521  # a prime, so that neighbours stay neighbours and strides do not collide
_MOST_SPARE_BYTES = 24 << 20


@native
def forget_all(hazards: Hazards) -> None:
    if not hazards.buckets:
        hazards.buckets = words_at(reserve_pages(8 * _BUCKETS))
    while hazards.newest_line:
        forget(hazards, hazards.newest_line)


@native
def quick_line(hazards: Hazards, number: int) -> QuickLine:
    place = (number * CACHE_HASH >> 64 - QUICK_LINE_BITS) % (1 << QUICK_LINE_BITS)
    return hazards.quick_lines[place]


@native
def slow_down(hazards: Hazards, line: Line) -> None:
    """Have the kernel call `core_use_line` the next time."""
    quick = quick_line(hazards, line.number)
    quick.readable = quick.writable = 0


@native
def find_line(hazards: Hazards, number: int) -> Line:
    line = at(Line, hazards.buckets[number % _BUCKETS])
    while line and line.number != number:
        line = line.next_in_bucket
    return line


@native
def _line_bytes(shift: int) -> int:
    return size_of(Line) - 4 * (CACHE_LINE - (CACHE_LINE >> shift))


@native
def bring_in(hazards: Hazards, number: int, tag: int, shift: int) -> Line:
    line = at(Line, hazards.spare_lines[shift])
    if line:
        hazards.spare_lines[shift] = address_of(line.newer)
        hazards.spare_bytes -= _line_bytes(shift)
        memset(address_of(line.tags), 0, 4 * CACHE_LINE >> shift)
    else:
        line = at(Line, allocate(_line_bytes(shift)))
    line.number, line.item_shift, line.fill_tag = number, shift, tag
    line.dirty = line.stale = line.foreign = 0
    line.meetings = hazards.meetings
    line.next_in_bucket = at(Line, hazards.buckets[number % _BUCKETS])
    hazards.buckets[number % _BUCKETS] = address_of(line)
    line.older, line.newer = hazards.newest_line, NULL
    if line.older:
        line.older.newer = line
    else:
        hazards.oldest_line = line
    hazards.newest_line = line
    hazards.line_count += 1
    return line


@native
def forget(hazards: Hazards, line: Line) -> None:
    slow_down(hazards, line)
    before = at(Line, hazards.buckets[line.number % _BUCKETS])
    if before == line:
        hazards.buckets[line.number % _BUCKETS] = address_of(line.next_in_bucket)
    else:
        while before.next_in_bucket != line:
            before = before.next_in_bucket
        before.next_in_bucket = line.next_in_bucket
    if line.older:
        line.older.newer = line.newer
    else:
        hazards.oldest_line = line.newer
    if line.newer:
        line.newer.older = line.older
    else:
        hazards.newest_line = line.older
    hazards.line_count -= 1
    hazards.dirty_count -= line.dirty
    if hazards.spare_bytes < _MOST_SPARE_BYTES:
        line.newer = at(Line, hazards.spare_lines[line.item_shift])
        hazards.spare_lines[line.item_shift] = address_of(line)
        hazards.spare_bytes += _line_bytes(line.item_shift)
    else:
        free(address_of(line))
