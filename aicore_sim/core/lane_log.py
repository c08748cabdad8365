"""A warp's accesses to GM, on their way into its core's `access_log`.

Long runs go in as a scalar loop's do. Other lanes are added to a `LaneList` of their site.
"""

from aicore_sim.abi import (
    OPEN_RUNS,
    TAG_BY_LANE,
    TAG_KIND,
    TAG_SHIFT_AT,
    TAG_SITE_AT,
    Run,
    WarpAccess,
)
from aicore_sim.core.access_log import aim_at, extend, new_run
from aicore_sim.core.lane_runs import (
    first_run,
    has_few_runs,
    length_of,
    lowest_lane,
    repeating_lanes,
)
from aicore_sim.core.state import LISTED_LANES, Core, LaneList
from runtime.history import WRITE
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, at, size_of, words_at
from runtime.native.system import memcpy
from runtime.races.scattered import are_far_apart, fetch_element


@export
def core_log_lanes(core: Core, tag: int, base: int, access: WarpAccess) -> None:
    shift, lanes = tag >> TAG_SHIFT_AT & 3, access.lanes ^ repeating_lanes(access)
    if not has_few_runs(access, lanes, core.worker.board.warp_size):
        _list_lanes(core, tag | TAG_BY_LANE, base, access, lanes)
        return
    while lanes:
        lane, run = lowest_lane(lanes), first_run(access, lanes)
        size = length_of(run) << shift
        place = extend(core, tag, base + (access.offsets[lane] << shift), size)
        if tag & TAG_KIND == WRITE:
            memcpy(place, address_of(access.values) + (lane << shift), size)
        lanes ^= run


@native
def _list_lanes(core: Core, tag: int, base: int, access: WarpAccess, lanes: int) -> None:
    shift, writes = tag >> TAG_SHIFT_AT & 3, tag & TAG_KIND == WRITE
    listed = at(LaneList, core.context.open_runs[(tag >> TAG_SITE_AT) % OPEN_RUNS])
    warp_size = core.worker.board.warp_size
    if not listed or listed.head.tag != tag or listed.count + warp_size > LISTED_LANES:
        room = size_of(LaneList) - size_of(Run) + ((LISTED_LANES << shift) + 8) * writes
        listed = at(LaneList, address_of(new_run(core, tag, base, room)))
        listed.count = 0
    first = count = listed.count
    values = address_of(listed) + size_of(LaneList)
    while lanes:
        lane = lowest_lane(lanes)
        listed.offsets[count] = access.offsets[lane]
        if writes:  # a whole word, whose rest the next value replaces
            word = words_at(address_of(access.values) + (lane << shift))[0]
            words_at(values + (count << shift))[0] = word
        count += 1
        lanes &= lanes - 1
    listed.count = count
    if are_far_apart(listed.offsets, first, count):
        aim_at(core, tag)
        for index in range(first, count):
            fetch_element(core.log.visit, base + (listed.offsets[index] << shift), writes)
