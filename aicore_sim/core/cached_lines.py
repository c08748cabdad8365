"""Finds `stale-read` and `unflushed-store`, by following what the chip's data cache may hold.

Here a line stays from its first use until `pl.dcci`. So no verdict depends on the evictions of
`data_cache`, which go by addresses and by time.
"""

from aicore_sim.core.across_cores import (
    enter_late_stores,
    is_watched,
    log_late_store,
    log_late_transfers,
    note_others_writes,
)
from aicore_sim.core.blocks import first_shared_byte, next_byte, set_block, set_rows
from aicore_sim.core.line_table import (
    bring_in,
    find_line,
    forget,
    forget_all,
    quick_line,
    slow_down,
)
from aicore_sim.core.pipe_order import (
    enter_in_gm,
    enter_transfers,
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
    WRITER_CALLABLE,
    WRITER_PLACE,
    WRITER_RANK,
    Block,
    Hazards,
    Line,
    QuickLine,
)
from runtime.history import ACCESSES, EVENTS
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, on_stack, size_of
from runtime.native.system import ceil_log2, memset
from runtime.records import CACHE_LINE

_FLUSH = -1  # in place of a tag


@export
def core_start_order(core: Core, tensors: int, ledgers: int, pipes: int, pipes_in_gm: int) -> None:
    hazards = core.context.hazards
    restart_order(core, tensors, ledgers, pipes, pipes_in_gm)
    forget_all(hazards)


@export
def core_use_line(core: Core, tag: int, address: int, shift: int) -> None:
    """A scalar access. It is over before the core starts anything else, so it is not logged."""
    hazards, number, block = core.context.hazards, address // CACHE_LINE, on_stack(Block)
    set_rows(block, number * CACHE_LINE, 1, CACHE_LINE, 0)
    is_busy = bool(find_rival(hazards, ledger_in_gm(hazards, tag), tag, block))
    if is_busy:
        set_rows(block, address, 1, 1 << shift, 0)
        _require_order(core, tag, block, shift)
    line, element = find_line(hazards, number), address % CACHE_LINE >> shift
    if not line:
        line = bring_in(hazards, number, tag, shift)
        line.fill_event = core.log.event if core.context.watched else 0
        if is_busy:
            _note_unfinished_writes(hazards, line)
    _catch_up(core, line)
    if tag & TAG_WRITES:
        hazards.dirty_count += not line.dirty
        line.dirty, line.tags[element] = True, tag
        line.stale &= ~(1 << element)
    elif line.stale >> element & 1 and not tag & ALLOWS_STALE_READ:
        _report_stale(core, STALE, tag, address, line, element)
    if not (is_busy or line.stale):
        quick = quick_line(hazards, number)
        if tag & TAG_WRITES:
            quick.writable, quick.line = number, line
        else:
            quick.readable = number


@native
def _catch_up(core: Core, line: Line) -> None:
    if line.meetings != core.context.hazards.meetings:
        line.meetings = core.context.hazards.meetings
        if is_watched(core, line.fill_tag):
            note_others_writes(core, line)


@native
def _report_stale(core: Core, finding: int, tag: int, address: int, line: Line, stale: int) -> None:
    values, write = core.context.fault_values, line.tags[stale]
    values[FILL_SITE], values[WRITER_CALLABLE] = line.fill_tag >> TAG_SITE_AT, -1
    if line.foreign >> stale & 1:
        access = core.log.visit.history.accesses[write & ACCESSES - 1]
        party = core.log.visit.history.parties[access.event & EVENTS - 1]
        values[WRITER_CALLABLE], values[WRITER_RANK] = party.callable, party.rank
        values[WRITER_PLACE] = party.blocks << 32 | access.block << 16 | access.core
        write = access.site << TAG_SITE_AT
    report_in_gm(core, finding, tag, write, address, line.item_shift)


@export
def core_met_others(core: Core, pipe: int) -> None:
    hazards = core.context.hazards
    if not core.context.watched:
        return
    hazards.meetings += 1
    if hazards.line_count:
        memset(address_of(hazards.quick_lines), 0, size_of(QuickLine) << QUICK_LINE_BITS)
    if pipe < 0:
        return
    log_late_transfers(core, pipe)
    line, left = hazards.newest_line, hazards.dirty_count
    while left:
        for element in range(CACHE_LINE >> line.item_shift if line.dirty else 0):
            store = store_in(line, element, ALLOWS_UNFLUSHED_STORE)
            if store and is_watched(core, store):
                log_late_store(core, store, address_in(line, element), line.item_shift)
        line, left = line.older, left - line.dirty
    if hazards.dirty_count:
        enter_late_stores(core)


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
        line.foreign &= ~(1 << element)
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
def core_order_transfer(
    core: Core, tag: int, address: int, size: int, rows: int, down: int, columns: int, across: int
) -> None:
    enter_transfers(core.context.hazards, tag)
    core_bypass_lines(core, tag, address, size, rows, down, columns, across)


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
            line = find_line(hazards, address // CACHE_LINE)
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
    if line.dirty:
        _catch_up(core, line)
    for element in range(CACHE_LINE >> line.item_shift if line.dirty and line.stale else 0):
        store = store_in(line, element, ALLOWS_STALE_READ)
        if store:
            stale = ceil_log2(line.stale & -line.stale)
            _report_stale(core, ERASES, store, address_in(line, element), line, stale)
    forget(core.context.hazards, line)
