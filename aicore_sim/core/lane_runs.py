"""The log's record of a warp whose lanes are far apart (see `access_log`).

It holds one access of each lane, and then grows for as long as every lane goes on to its next
element. So threads that walk their own rows are entered a row at a time.
"""

from aicore_sim.abi import TAG_KIND, TAG_SHIFT_AT
from aicore_sim.core.state import LaneRun
from runtime.history import WRITE
from runtime.native.functions import native
from runtime.native.pointers import address_of, size_of, uint32s_at
from runtime.native.system import memcpy, prefetch, prefetch_to_read
from runtime.races.planes import enter_element, enter_range
from runtime.races.values import LINE_SHIFT
from runtime.races.visit import Visit
from runtime.records import CACHE_LINE, U32, Array

ROW_BYTES = 2 * CACHE_LINE  # the room for a walking lane's values
_FEW_PIECES = 4


@native
def is_scattered(offsets: Array[U32], lanes: int, mask: int) -> bool:
    pieces = 0
    for lane in range(1, lanes):
        pieces += mask >> lane & (offsets[lane] - offsets[lane - 1] & -2 != 0)
    return pieces > _FEW_PIECES


@native
def continues(run: LaneRun, offsets: Array[U32], mask: int) -> bool:
    differing, steps = 0, run.steps
    for lane in range(run.lanes):
        differing |= offsets[lane] - run.offsets[lane] - steps & -(mask >> lane & 1)
    return differing == 0 and mask == run.mask


@native
def add_step(run: LaneRun, values: int) -> bool:
    """False if there is no room for a write's values."""
    shift, pitch = run.head.tag >> TAG_SHIFT_AT & 3, run.pitch
    if run.head.tag & TAG_KIND == WRITE:
        if run.steps << shift == pitch:
            return False
        place = address_of(run) + size_of(LaneRun) + (run.steps << shift)
        if pitch == 1 << shift:
            memcpy(place, values, run.lanes << shift)
        elif shift == 2:  # the commonest size, without a call for each
            for lane in range(run.lanes):
                uint32s_at(place + lane * pitch)[0] = uint32s_at(values)[lane]
        else:
            for lane in range(run.lanes):
                memcpy(place + lane * pitch, values + (lane << shift), 1 << shift)
    run.steps += 1
    return True


@native
def fetch_history(visit: Visit, run: LaneRun) -> None:
    """So that no cache miss comes under the lock."""
    shift, states = run.head.tag >> TAG_SHIFT_AT & 3, address_of(visit.element_states)
    to_values = visit.to_values * (run.head.tag & TAG_KIND == WRITE)
    for lane in range(run.lanes):
        if run.mask >> lane & 1:
            address = run.head.start + (run.offsets[lane] << shift)
            prefetch_to_read(address_of(visit.line_states) + 4 * (address >> LINE_SHIFT))
            prefetch(states + 4 * (address >> shift))
            prefetch(address + to_values)


@native
def enter_lanes(visit: Visit, run: LaneRun) -> None:
    shift, values = run.head.tag >> TAG_SHIFT_AT & 3, address_of(run) + size_of(LaneRun)
    for lane in range(run.lanes):
        if run.mask >> lane & 1:
            start, source = run.head.start + (run.offsets[lane] << shift), values + lane * run.pitch
            stop = start + (run.steps << shift)
            # A range stops at a race, though a later element may have the pair that comes first.
            if run.steps == 1 or not enter_range(visit, start, stop, source):
                for step in range(run.steps):
                    enter_element(visit, start + (step << shift), source + (step << shift))
