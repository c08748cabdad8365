"""Where a manual kernel's cache and pipes meet other cores, by way of `runtime.races`.

A barrier, FIFO or signal does not cover a store that is still in the cache, or a transfer that is
still under way. So each is entered again afterwards, as a *late* access, and races with whatever
relied on that order. A line that was cached earlier is compared with the writes now ordered first.
"""

from aicore_sim import abi
from aicore_sim.core.access_log import core_log_element, core_log_tile, enter_all, turn_to
from aicore_sim.core.pipe_order import slot_of
from aicore_sim.core.state import Core
from aicore_sim.hazard_abi import (
    ALLOWS_FALSE_SHARING,
    CLOCK_LANES,
    LOGS,
    SCALAR_PIPE,
    TAG_PIPE_AT,
    TAG_SITE_AT,
    TAG_WRITES,
    Entry,
    Line,
)
from runtime.history import ATOMIC, LATE, READ
from runtime.native.functions import native
from runtime.native.submissions import tensors_of
from runtime.races.accesses import write_since
from runtime.races.events import lock, unlock
from runtime.races.planes import state_at
from runtime.records import CACHE_LINE


@native
def is_watched(core: Core, tag: int) -> bool:
    return core.context.watched >> slot_of(tag) & 1 != 0


@native
def _late_tag(tag: int, shift: int) -> int:
    """A late write counts as an atomic: that conflicts with reads and writes, and has no value."""
    place = (tag >> TAG_SITE_AT | LATE) << abi.TAG_SITE_AT | slot_of(tag) << abi.TAG_SLOT_AT
    kind = ATOMIC if tag & TAG_WRITES else READ
    return place | shift << abi.TAG_SHIFT_AT | abi.TAG_LOGGED | kind


@native
def log_late_store(core: Core, tag: int, address: int, shift: int) -> None:
    shares_line = 0 if tag & ALLOWS_FALSE_SHARING else abi.TAG_SHARES_LINE
    core_log_element(core, _late_tag(tag, shift) | shares_line, address, 0)


@native
def log_late_transfers(core: Core, pipe: int) -> None:
    """Those that neither the pipe which told another core, nor the scalar pipe, has waited for."""
    hazards = core.context.hazards
    for slot in range(hazards.tensor_count):
        ledger = hazards.ledgers[slot]
        for index in range(LOGS if ledger.used else 0):
            other, log = index >> TAG_PIPE_AT, ledger.logs[index]
            finished = max(
                hazards.clocks[pipe * CLOCK_LANES + other],
                hazards.clocks[SCALAR_PIPE * CLOCK_LANES + other],
            )
            count = log.count if ledger.used >> index & 1 else 0
            while count and log.entries[count - 1].tick > finished:
                count -= 1
                if is_watched(core, log.entries[count].tag):
                    _log_late_transfer(core, log.entries[count])


@native
def _log_late_transfer(core: Core, entry: Entry) -> None:
    tensor = tensors_of(core.submission)[slot_of(entry.tag)]
    block, shift = entry.block, core.worker.board.buffers[tensor.buffer].item_shift
    columns, across = block.width >> shift, 1
    if block.columns > 1:
        columns, across = block.columns, block.across >> shift
    tag = _late_tag(entry.tag, shift)
    core_log_tile(core, tag, block.start, block.rows, columns, block.down >> shift, across, 0, 0)


@native
def enter_late_stores(core: Core) -> None:
    """Before the log can join them with new stores to the same lines."""
    lock(core.log.visit.history, core.log.pid)
    enter_all(core)
    unlock(core.log.visit.history)


@native
def note_others_writes(core: Core, line: Line) -> None:
    """Make stale what other cores wrote before this moment, but not before the line came in."""
    log, shift = core.log, line.item_shift
    lock(log.visit.history, log.pid)
    turn_to(core, _late_tag(line.fill_tag & ~TAG_WRITES, shift))
    known = write = 0
    for element in range(CACHE_LINE >> shift):
        state = state_at(log.visit, line.number * CACHE_LINE + (element << shift))
        if state != known:
            known, write = state, write_since(log.visit, state, line.fill_event)
        if write and not line.tags[element]:
            line.stale |= 1 << element
            line.foreign |= 1 << element
            line.tags[element] = write
    unlock(log.visit.history)
