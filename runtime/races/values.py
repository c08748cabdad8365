"""Each element's last value, and its *changer*: the write that last made it different.

Writes since the changer have all written that value, so a write of it races with none of them.
Neither is kept for a write that `rewrites`, since no bits excuse a race with it.

Where only tiles write, GM itself serves as the plane of values, and keeping them is the store.
"""

from runtime.history import COPIERS, HUGE_PAGE, MADV_COLLAPSE, MADV_POPULATE_WRITE
from runtime.native.functions import native
from runtime.native.liveness import has_died
from runtime.native.pointers import address_of, uint32s_at, words_at
from runtime.native.system import load_bits, madvise, memcpy, prefetch, sched_yield
from runtime.races.visit import COPIES, Visit
from runtime.records import CACHE_LINE

LINE_SHIFT = CACHE_LINE.bit_length() - 1
_BY_ELEMENT = 0xFFFFFFFF  # in place of a line's changer
_CHUNK_BYTES = 2048
_COPIES_AHEAD = 4
_NONE, _SOME, _ALL = range(3)


@native
def changer_of(visit: Visit, address: int) -> int:
    changer = visit.line_changers[address >> LINE_SHIFT]
    if changer == _BY_ELEMENT:
        return visit.element_changers[address >> visit.buffer.item_shift]
    return changer


@native
def keep_values(visit: Visit, start: int, stop: int, to_source: int, write: int) -> None:
    """`write` is the state of the access, or 0 if no earlier write's bits can matter.

    Copying is most of what a tile costs, so its whole lines wait for `finish_copies`.
    """
    if to_source == visit.to_values:  # an update in place that has been made in GM already
        return
    place = visit.history.copiers[visit.copier % COPIERS]
    is_whole = (start | stop) & CACHE_LINE - 1 == 0
    if visit.copier and is_whole and visit.copy_count < COPIES and place.pid in (0, visit.copier):
        visit.place, place.pid = place, visit.copier
        copy = visit.copies[visit.copy_count]
        copy.start, copy.stop, copy.to_source, copy.write = start, stop, to_source, write
        visit.copy_count += 1
    else:
        _copy(visit, start, stop, to_source, write)


@native
def finish_copies(visit: Visit) -> None:
    """This needs no lock, as only a core that is not ordered after this one could come first."""
    if visit.copy_count:
        for index in range(visit.copy_count):
            if index + _COPIES_AHEAD < visit.copy_count:  # rows are too short to be seen coming
                ahead = visit.copies[index + _COPIES_AHEAD]
                stop = min(ahead.stop, ahead.start + _CHUNK_BYTES)
                for line in range(ahead.start, stop, CACHE_LINE):
                    prefetch(line + visit.to_values)
            copy = visit.copies[index]
            _copy(visit, copy.start, copy.stop, copy.to_source, copy.write)
        visit.copy_count = visit.place.pid = 0


@native
def await_copies(visit: Visit) -> None:
    """Such a core calls this before it looks at values."""
    history = visit.history
    finish_copies(visit)
    for index in range(COPIERS):
        place = history.copiers[index]
        pid = place.pid  # which no other can replace, as that takes the lock
        while place.pid:
            sched_yield()
            if has_died(pid) and place.pid:
                place.pid = 0
                history.forgotten += 1


@native
def want_huge_page(visit: Visit, address: int) -> None:
    """For a large buffer's planes. See `GlobalMemory.prefault`."""
    page = address // HUGE_PAGE
    asked, index = visit.home.huge_pages, page - address_of(visit.home) // HUGE_PAGE
    if visit.is_large and index >= 0 and not asked[index]:
        asked[index] = True
        madvise(page * HUGE_PAGE, 1, MADV_POPULATE_WRITE)
        madvise(page * HUGE_PAGE, HUGE_PAGE, MADV_COLLAPSE)


@native
def _copy(visit: Visit, start: int, stop: int, to_source: int, write: int) -> None:
    want_huge_page(visit, start + visit.to_values)
    if not write:
        memcpy(start + visit.to_values, start + to_source, stop - start)
        return
    lines = visit.line_changers
    while start < stop:
        end = min(start + _CHUNK_BYTES, stop)
        is_whole = (start | end) & CACHE_LINE - 1 == 0
        changed = _count_changes(visit, start, end, to_source) if is_whole else _SOME
        if changed == _ALL:
            for line in range(start >> LINE_SHIFT, end >> LINE_SHIFT):
                lines[line] = write
        elif changed == _SOME:
            _note_each_change(visit, start, end, to_source, write)
        if changed != _NONE:
            memcpy(start + visit.to_values, start + to_source, end - start)
        start = end


@native
def _count_changes(visit: Visit, start: int, stop: int, to_source: int) -> int:
    bits = 8 << visit.buffer.item_shift
    lowest = 1  # bit of each element in a word
    for width in (8, 16, 32):
        lowest |= lowest << width if width >= bits else 0
    old, new = words_at(start + visit.to_values), words_at(start + to_source)
    differing = equal = 0
    for word in range(stop - start >> 3):
        difference = old[word] ^ new[word]
        differing |= difference
        equal |= difference - lowest & ~difference  # an element's top bit, if one of them is zero
    if not differing:
        return _NONE
    return _SOME if equal & lowest << bits - 1 else _ALL


@native
def _note_each_change(visit: Visit, start: int, stop: int, to_source: int, write: int) -> None:
    shift, lines, changers = visit.buffer.item_shift, visit.line_changers, visit.element_changers
    for line in range(start >> LINE_SHIFT, (stop - 1 >> LINE_SHIFT) + 1):
        changer = lines[line]
        if changer != _BY_ELEMENT:
            for element in range(line << LINE_SHIFT - shift, line + 1 << LINE_SHIFT - shift):
                changers[element] = changer
            lines[line] = _BY_ELEMENT
    first, old, new = start >> shift, start + visit.to_values, start + to_source
    if shift == 2:  # the commonest size, in a form that becomes vector code
        for index in range(stop - start >> 2):
            differs = uint32s_at(old)[index] != uint32s_at(new)[index]
            changers[first + index] = write if differs else changers[first + index]
    else:
        for offset in range(0, stop - start, 1 << shift):
            differs = load_bits(old + offset, shift) != load_bits(new + offset, shift)
            element = first + (offset >> shift)
            changers[element] = write if differs else changers[element]
