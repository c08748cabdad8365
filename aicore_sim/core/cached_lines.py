"""Finds `stale-read` and `unflushed-store`, by following what the chip's data cache may hold.

Here a line stays from its first use until `pl.dcci`. So no verdict depends on the evictions of
`data_cache`, which go by addresses and by time.
"""

from aicore_sim.abi import CACHE_HASH
from aicore_sim.core.blocks import first_shared_byte, next_byte, set_block, set_rows
from aicore_sim.core.pipe_order import (
    enter_in_gm,
    find_rival,
    ledger_in_gm,
    pipe_of,
    report_in_gm,
    restart_order,
)
from aicore_sim.core.state import Core
from aicore_sim.hazard_abi import (
    ALLOWS_PIPE_HAZARD,
    ALLOWS_STALE_READ,
    ALLOWS_UNFLUSHED_STORE,
    BYPASSED,
    ERASES,
    FILL_SITE,
    LEFT_DIRTY,
    QUICK_LINE_BITS,
    SCALAR_PIPE,
    STALE,
    TAG_SITE_AT,
    TAG_WRITES,
    UNORDERED,
    Block,
    Hazards,
    Line,
    QuickLine,
)
from runtime.native.functions import export, native
from runtime.native.pointers import NULL, address_of, at, on_stack, size_of, words_at
from runtime.native.system import allocate, ceil_log2, free, memset, reserve_pages
from runtime.records import CACHE_LINE

_BUCKETS = 65_521  # a prime, so that neighbours stay neighbours and strides do not collide
_MOST_SPARES = 1 << 16
_FLUSH = -1  # in place of a tag


@export
def core_start_order(core: Core, tensors: int, ledgers: int) -> None:
    hazards = core.context.hazards
    restart_order(core, tensors, ledgers)
    if not hazards.buckets:
        hazards.buckets = words_at(reserve_pages(8 * _BUCKETS))
    while hazards.newest_line:
        _forget(hazards, hazards.newest_line)


@export
def core_use_line(core: Core, tag: int, address: int, shift: int) -> None:
    """A scalar access. It is over before the core starts anything else, so it is not logged."""
    hazards, number, block = core.context.hazards, address // CACHE_LINE, on_stack(Block)
    set_rows(block, number * CACHE_LINE, 1, CACHE_LINE, 0)
    is_busy = bool(find_rival(hazards, ledger_in_gm(hazards, tag), tag, block))
    if is_busy:
        set_rows(block, address, 1, 1 << shift, 0)
        _require_order(core, tag, block, shift)
    line, element = _find(hazards, number), address % CACHE_LINE >> shift
    if not line:
        line = _bring_in(hazards, number, tag, shift)
        if is_busy:
            _note_unfinished_writes(hazards, line)
    if tag & TAG_WRITES:
        line.dirty, line.tags[element] = True, tag
        line.stale &= ~(1 << element)
    elif line.stale >> element & 1 and not tag & ALLOWS_STALE_READ:
        core.context.fault_values[FILL_SITE] = line.fill_tag >> TAG_SITE_AT
        report_in_gm(core, STALE, tag, line.tags[element], address, shift)
    if not (is_busy or line.stale):
        quick = _quick(hazards, number)
        if tag & TAG_WRITES:
            quick.writable, quick.line = number, line
        else:
            quick.readable = number


@native
def _require_order(core: Core, tag: int, block: Block, shift: int) -> None:
    hazards = core.context.hazards
    if not tag & ALLOWS_PIPE_HAZARD:
        rival = find_rival(hazards, ledger_in_gm(hazards, tag), tag, block)
        if rival:
            address = first_shared_byte(block, rival.block)
            report_in_gm(core, UNORDERED, tag, rival.tag, address, shift)


@native
def _note_unfinished_writes(hazards: Hazards, line: Line) -> None:
    """The line may have come in before they landed."""
    block, read = on_stack(Block), line.fill_tag & ~TAG_WRITES
    for element in range(CACHE_LINE >> line.item_shift):
        set_rows(block, address_in(line, element), 1, 1, 0)
        write = find_rival(hazards, ledger_in_gm(hazards, read), read, block)
        if write:
            _make_stale(line, element, write.tag)


@native
def _make_stale(line: Line, element: int, tag: int) -> None:
    if not tag & ALLOWS_STALE_READ:
        line.stale |= 1 << element
        line.tags[element] = tag


@export
def core_bypass_lines(
    core: Core, tag: int, address: int, size: int, rows: int, down: int, columns: int, across: int
) -> None:
    if rows and columns:
        block = on_stack(Block)
        set_block(block, address, size, rows, down, columns, across)
        _require_order(core, tag, block, ceil_log2(size))
        _visit_lines(core, block, tag)
        if pipe_of(tag) != SCALAR_PIPE and not tag & ALLOWS_PIPE_HAZARD:
            enter_in_gm(core.context.hazards, tag, block)


@export
def core_flush_lines(
    core: Core, address: int, size: int, rows: int, down: int, columns: int, across: int
) -> None:
    if rows and columns:
        block = on_stack(Block)
        set_block(block, address, size, rows, down, columns, across)
        _visit_lines(core, block, _FLUSH)


@export
def core_flush_all_lines(core: Core) -> None:
    while core.context.hazards.oldest_line:
        _flush(core, core.context.hazards.oldest_line)


@export
def core_require_flushed(core: Core) -> None:
    line = core.context.hazards.oldest_line
    while line:
        for element in range(CACHE_LINE >> line.item_shift if line.dirty else 0):
            store = store_in(line, element, ALLOWS_UNFLUSHED_STORE)
            if store:
                address = address_in(line, element)
                report_in_gm(core, LEFT_DIRTY, store, store, address, line.item_shift)
        line = line.newer


@native
def address_in(line: Line, element: int) -> int:
    return line.number * CACHE_LINE + (element << line.item_shift)


@native
def store_in(line: Line, element: int, allowance: int) -> int:
    """The tag of the scalar store that the element holds, unless that has the allowance; or 0."""
    tag = line.tags[element]
    return 0 if line.stale >> element & 1 or tag & allowance else tag


@native
def _visit_lines(core: Core, block: Block, tag: int) -> None:
    """Those that the block touches: by looking them up, or by going through all, if fewer."""
    hazards = core.context.hazards
    if block.rows * block.columns * (block.width // CACHE_LINE + 1) < hazards.line_count:
        address = block.start
        while address < block.end:
            line = _find(hazards, address // CACHE_LINE)
            if line:
                _visit(core, line, block, tag)
            address = next_byte(block, (address | CACHE_LINE - 1) + 1)
        return
    line = hazards.oldest_line
    while line:
        start, following = line.number * CACHE_LINE, line.newer
        if next_byte(block, start) < start + CACHE_LINE:
            _visit(core, line, block, tag)
        line = following


@native
def _visit(core: Core, line: Line, block: Block, tag: int) -> None:
    if tag == _FLUSH:
        _flush(core, line)
        return
    slow_down(core.context.hazards, line)
    writes = tag & TAG_WRITES != 0
    for element in range(CACHE_LINE >> line.item_shift if writes or line.dirty else 0):
        address = address_in(line, element)
        is_touched = next_byte(block, address) == address
        store = store_in(line, element, ALLOWS_UNFLUSHED_STORE)
        # The whole line is written back later, over any part that this writes.
        if store and (is_touched or writes) and not tag & ALLOWS_UNFLUSHED_STORE:
            report_in_gm(core, BYPASSED, store, tag, address, line.item_shift)
        if is_touched and writes:
            _make_stale(line, element, tag)
        if writes and store_in(line, element, 0):
            line.tags[element] |= ALLOWS_STALE_READ  # it was allowed, so the flush says nothing


@native
def _flush(core: Core, line: Line) -> None:
    for element in range(CACHE_LINE >> line.item_shift if line.dirty and line.stale else 0):
        store = store_in(line, element, ALLOWS_STALE_READ)
        if store:
            write = line.tags[ceil_log2(line.stale & -line.stale)]
            core.context.fault_values[FILL_SITE] = line.fill_tag >> TAG_SITE_AT
            report_in_gm(core, ERASES, store, write, address_in(line, element), line.item_shift)
    _forget(core.context.hazards, line)


@native
def _quick(hazards: Hazards, number: int) -> QuickLine:
    place = (number * CACHE_HASH >> 64 - QUICK_LINE_BITS) % (1 << QUICK_LINE_BITS)
    return hazards.quick_lines[place]


@native
def slow_down(hazards: Hazards, line: Line) -> None:
    """Have the kernel call `core_use_line` the next time."""
    quick = _quick(hazards, line.number)
    quick.readable = quick.writable = 0


@native
def _find(hazards: Hazards, number: int) -> Line:
    line = at(Line, hazards.buckets[number % _BUCKETS])
    while line and line.number != number:
        line = line.next_in_bucket
    return line


@native
def _bring_in(hazards: Hazards, number: int, tag: int, shift: int) -> Line:
    line = hazards.spare_lines
    if line:
        hazards.spare_lines = line.newer
        hazards.spare_count -= 1
        memset(address_of(line.tags), 0, 4 * CACHE_LINE >> shift)
    else:
        line = at(Line, allocate(size_of(Line)))
    line.number, line.item_shift, line.fill_tag = number, shift, tag
    line.dirty = line.stale = 0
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
def _forget(hazards: Hazards, line: Line) -> None:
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
    if hazards.spare_count < _MOST_SPARES:
        line.newer, hazards.spare_lines = hazards.spare_lines, line
        hazards.spare_count += 1
    else:
        free(address_of(line))
