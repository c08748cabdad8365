"""Finds `pipe-hazard`: two pipes' accesses to the same bytes, with no flag or barrier between.

Each pipe has a vector clock, which kernels pass along their flags. An access is logged with its
pipe's tick, and is *unfinished* for every pipe whose clock has not reached that.
"""

from aicore_sim.core.blocks import NOWHERE, first_shared_byte, is_same, set_block, set_rows
from aicore_sim.core.services import core_fail
from aicore_sim.core.state import Core
from aicore_sim.core.transfers import find_index
from aicore_sim.hazard_abi import (
    CLOCK_LANES,
    FINDING,
    INDEX,
    LOGS,
    MAX_LEDGERS,
    OTHER_SITE,
    TAG_PIPE_AT,
    TAG_SITE_AT,
    TAG_SLOT_AT,
    TAG_WRITES,
    UNORDERED,
    WHERE,
    Block,
    Entry,
    Hazards,
    Ledger,
    Log,
)
from runtime.limits import MAX_TENSORS
from runtime.native.functions import export, native
from runtime.native.pointers import (
    NULL,
    address_of,
    array_at,
    copy_record,
    on_stack,
    size_of,
    words_at,
)
from runtime.native.system import allocate, ceil_log2, free, memset, reserve_pages

_WRITE_LOGS = sum(1 << index for index in range(LOGS) if index & TAG_WRITES)
_FIRST_CAPACITY = 32
_PRIME = 0x9E3779B1


@native
def pipe_of(tag: int) -> int:
    return (tag >> TAG_PIPE_AT) % CLOCK_LANES


@native
def slot_of(tag: int) -> int:
    return (tag >> TAG_SLOT_AT) % MAX_TENSORS


@native
def restart_order(core: Core, tensors: int, ledgers: int, pipes: int, pipes_in_gm: int) -> None:
    hazards = core.context.hazards
    if not hazards.ledgers:
        hazards.ledgers = array_at(Ledger, reserve_pages(MAX_LEDGERS * size_of(Ledger)))
    memset(address_of(hazards.clocks), 0, 8 * CLOCK_LANES * CLOCK_LANES)
    for pipe in range(CLOCK_LANES):
        hazards.clocks[pipe * CLOCK_LANES + pipe] = 1
    for index in range(LOGS):
        hazards.transfers[index].tick = hazards.transfers[index].rows = 0
    hazards.tensor_count = tensors
    for index in range(ledgers):
        ledger = hazards.ledgers[index]
        ledger.used, ledger.pipes = 0, pipes_in_gm if index < tensors else pipes
    for slot in range(tensors):
        first = 0
        while core.tensors[first].address != core.tensors[slot].address:
            first += 1
        hazards.ledger_of_slot[slot] = first


@export
def core_drain_pipes(core: Core) -> None:
    clocks = core.context.hazards.clocks
    for pipe in range(CLOCK_LANES):
        tick = clocks[pipe * CLOCK_LANES + pipe]
        for other in range(CLOCK_LANES):
            clocks[other * CLOCK_LANES + pipe] = tick + (other == pipe)


@export
def core_order_on_chip(
    core: Core, number: int, tag: int, address: int, rows: int, width: int, pitch: int
) -> None:
    if not rows or not width:
        return
    hazards, block = core.context.hazards, on_stack(Block)
    set_rows(block, address, rows, width, pitch)
    rival = find_rival(hazards, hazards.ledgers[number], tag, block)
    if rival:
        core.context.fault_values[WHERE] = first_shared_byte(block, rival.block)
        report(core, UNORDERED, tag, rival.tag)
    enter(hazards, hazards.ledgers[number], tag, block, _tick_of(hazards, tag))


@export
def core_rename_tile(
    core: Core, target: int, source: int, address: int, rows: int, width: int, pitch: int
) -> None:
    """A copy that the author cannot see: it is ready when its source is, and is no access."""
    hazards, block, whole = core.context.hazards, on_stack(Block), on_stack(Block)
    set_rows(block, address, rows, width, pitch)
    set_rows(whole, 0, 1, 1, 1)
    ledger = hazards.ledgers[source]
    hazards.ledgers[target].used = 0
    for index in range(LOGS):
        if (ledger.used & _WRITE_LOGS) >> index & 1:
            write = _newest_after(ledger.logs[index], 0, block)
            if write:
                enter(hazards, hazards.ledgers[target], write.tag, whole, write.tick)


@native
def _tick_of(hazards: Hazards, tag: int) -> int:
    return hazards.clocks[pipe_of(tag) * (CLOCK_LANES + 1)]


@native
def enter_in_gm(hazards: Hazards, tag: int, block: Block) -> None:
    enter(hazards, ledger_in_gm(hazards, tag), tag, block, _tick_of(hazards, tag))


@native
def enter_transfers(hazards: Hazards, tag: int) -> None:
    """Those that the kernel has kept to itself, before an access that it could not."""
    block = on_stack(Block)
    for index in range(LOGS):
        kept = hazards.transfers[index]
        if kept.rows and kept.columns:
            set_block(
                block, kept.address, kept.size, kept.rows, kept.down, kept.columns, kept.across
            )
            enter(hazards, ledger_in_gm(hazards, kept.tag), kept.tag, block, kept.tick)
            kept.rows = 0
    hazards.transfers[tag & (1 << TAG_SLOT_AT) - 1].tick = _tick_of(hazards, tag)


@native
def ledger_in_gm(hazards: Hazards, tag: int) -> Ledger:
    return hazards.ledgers[hazards.ledger_of_slot[slot_of(tag)]]


@native
def find_rival(hazards: Hazards, ledger: Ledger, tag: int, block: Block) -> Entry:
    """An unfinished access of another pipe that conflicts with this one, or null."""
    pipe = pipe_of(tag)
    logs = ledger.used & ~(3 << 2 * pipe) & (-1 if tag & TAG_WRITES else _WRITE_LOGS)
    while logs:
        index = ceil_log2(logs & -logs)
        logs &= logs - 1
        finished = hazards.clocks[pipe * CLOCK_LANES + (index >> TAG_PIPE_AT)]
        rival = _newest_after(ledger.logs[index], finished, block)
        if rival:
            return rival
    return NULL


@native
def _newest_after(log: Log, tick: int, block: Block) -> Entry:
    index = log.count
    while index:
        index -= 1
        entry = log.entries[index]
        if entry.tick <= tick or block.start >= entry.reach or block.end <= entry.floor:
            break
        if first_shared_byte(block, entry.block) != NOWHERE:
            return entry
    return NULL


@native
def enter(hazards: Hazards, ledger: Ledger, tag: int, block: Block, tick: int) -> None:
    index = tag & (1 << TAG_SLOT_AT) - 1
    log = ledger.logs[index]
    if not ledger.used >> index & 1:
        ledger.used |= 1 << index
        log.count = 0
    if log.count:
        last = log.entries[log.count - 1]
        if is_same(last.block, block):
            last.tag, last.tick = tag, tick
            return
        is_next = last.block.end == block.start and last.block.rows == block.rows == 1
        if is_next and last.tick == tick and last.tag == tag:  # as a loop over elements is
            set_rows(last.block, last.block.start, 1, last.block.width + block.width, 0)
            last.reach = max(last.reach, block.end)
            return
    if log.count == log.capacity:
        _drop_finished(hazards, log, pipe_of(tag), ledger.pipes)
        if 2 * log.count >= log.capacity:
            _make_room(log)
    _append(log, block, tag, tick)


@native
def _append(log: Log, block: Block, tag: int, tick: int) -> None:
    entry, floor, reach = log.entries[log.count], block.start, block.end
    if log.count:
        last = log.entries[log.count - 1]
        floor, reach = min(floor, last.floor), max(reach, last.reach)
    copy_record(entry.block, block)
    entry.tag, entry.tick, entry.floor, entry.reach = tag, tick, floor, reach
    log.count += 1


@native
def _drop_finished(hazards: Hazards, log: Log, pipe: int, users: int) -> None:
    """Those that every other pipe which uses the ledger has waited for."""
    finished = NOWHERE
    for other in range(CLOCK_LANES):
        if other != pipe and users >> other & 1:
            finished = min(finished, hazards.clocks[other * CLOCK_LANES + pipe])
    count = first = log.count
    while first and log.entries[first - 1].tick > finished:
        first -= 1
    if first:
        log.count = 0
        for index in range(first, count):
            entry = log.entries[index]
            _append(log, entry.block, entry.tag, entry.tick)


@native
def _make_room(log: Log) -> None:
    """Keep the newest access to each block, since the older ones finish before it does."""
    old, count, kept = log.entries, log.count, 0
    places = max(2 * log.capacity, _FIRST_CAPACITY)
    seen = words_at(allocate(8 * places))
    for index in range(count - 1, -1, -1):
        block = old[index].block
        place = (block.start * _PRIME + block.end) * _PRIME >> 32 & places - 1
        while seen[place] and not is_same(old[seen[place] - 1].block, block):
            place = place + 1 & places - 1
        if seen[place]:
            old[index].tick = 0
        else:
            seen[place] = index + 1
            kept += 1
    free(address_of(seen))
    grows = 2 * kept >= log.capacity
    if grows:
        log.entries, log.capacity = array_at(Entry, allocate(places * size_of(Entry))), places
    log.count, moved = 0, on_stack(Entry)
    for index in range(count):
        if old[index].tick:
            copy_record(moved, old[index])
            _append(log, moved.block, moved.tag, moved.tick)
    if grows:
        free(address_of(old))


@native
def report(core: Core, finding: int, tag: int, other_tag: int) -> None:
    """Never returns."""
    values = core.context.fault_values
    values[FINDING], values[OTHER_SITE] = finding, other_tag >> TAG_SITE_AT
    core_fail(core, tag >> TAG_SITE_AT)


@native
def report_in_gm(
    core: Core, finding: int, tag: int, other_tag: int, address: int, shift: int
) -> None:
    """`report`, naming the element at this address by its index in the tensor of `tag`."""
    tensor, values = core.tensors[slot_of(tag)], core.context.fault_values
    offset = address - tensor.address
    values[WHERE] = offset // tensor.peer_stride if tensor.peer_count else 0
    element = offset - values[WHERE] * tensor.peer_stride >> shift
    find_index(tensor, element, words_at(address_of(values) + 8 * INDEX))
    report(core, finding, tag, other_tag)
