"""Finds `data-race` between the threads of one block, as each access is made.

Each element has the stamps of two reads, two writes and two atomics since the last barrier. Any
thread differs from one of the two, so that is enough unless a hand-over orders just those.
"""

from aicore_sim.abi import (
    CACHE_HASH,
    TAG_ACQUIRES,
    TAG_IN_UB,
    TAG_KIND,
    TAG_LOGGED,
    TAG_SITE_AT,
    ThreadRace,
    WarpAccess,
)
from aicore_sim.core.access_log import logged_slot
from aicore_sim.core.lane_runs import (
    first_run,
    has_few_runs,
    length_of,
    lowest_lane,
    repeating_lanes,
)
from aicore_sim.core.services import core_fail
from aicore_sim.core.state import Core
from aicore_sim.core.thread_order import hand_over, has_fenced, is_ordered
from aicore_sim.core.thread_records import (
    BUCKET_BITS,
    GM_PAGES,
    KINDS,
    PAGE,
    PAGE_SHIFT,
    SITE_BITS,
    THREAD_BITS,
    TIME_AT,
    BlockHistory,
    Page,
    Stamps,
)
from aicore_sim.core.warps import count_access
from runtime.history import ATOMIC, READ, WRITE
from runtime.limits import MAX_RANK
from runtime.native.functions import apart, export, native
from runtime.native.pointers import NULL, address_of, at, field_address, words_at
from runtime.native.system import memcpy
from runtime.races.events import history_of
from runtime.records import I64, Array

_SHORTEST_RUN = 8  # that is worth vector code


@export
def core_check_lanes(core: Core, tag: int, base: int, access: WarpAccess) -> None:
    count_access(core.warps)
    history, number = core.warps.history, core.warps.running.number
    stamp = history.now << TIME_AT | tag & SITE_BITS | number << history.warp_shift
    acquires = tag & TAG_ACQUIRES != 0
    # Of the neighbours that do the very same, two say as much as all.
    repeats = repeating_lanes(access)
    lanes = access.lanes & ~(repeats & repeats << 1)
    if not tag & TAG_LOGGED:
        pass
    elif acquires:
        _check_singly(core, tag, base, access, access.lanes, stamp)
    elif has_few_runs(access, lanes, 1 << history.warp_shift):
        _check_runs(core, tag, base, access, lanes, stamp)
    else:
        _check_singly(core, tag, base, access, lanes, stamp)
    may_hand_over = has_fenced(history, number) or history.flag_count or not _has_room(history)
    while lanes and tag & TAG_KIND == ATOMIC and may_hand_over:
        offset = access.offsets[lowest_lane(lanes)]
        hand_over(history, _page_of(core, tag, base, offset), offset & PAGE - 1, number, acquires)
        lanes &= lanes - 1


@native
def _check_runs(
    core: Core, tag: int, base: int, access: WarpAccess, lanes: int, first_stamp: int
) -> None:
    history, kind = core.warps.history, tag & TAG_KIND
    while lanes:
        lane = lowest_lane(lanes)
        offset, stamp = access.offsets[lane], first_stamp + lane
        page, cell = _page_of(core, tag, base, offset), offset & PAGE - 1
        count = min(length_of(first_run(access, lanes)), PAGE - cell)
        run = (1 << count) - 1 << lane
        if page and count >= _SHORTEST_RUN and _is_clear(history, page, kind, cell, count, stamp):
            bits = words_at(address_of(access.bits) + 8 * lane)
            _remember_run(history, page, kind, cell, count, stamp, bits)
        else:
            _check_singly(core, tag, base, access, run, first_stamp)
        lanes ^= run


@apart
def _check_singly(
    core: Core, tag: int, base: int, access: WarpAccess, lanes: int, first_stamp: int
) -> None:
    history, kind = core.warps.history, tag & TAG_KIND
    page, number = NULL, -1
    while lanes:
        lane = lowest_lane(lanes)
        lanes &= lanes - 1
        offset, stamp, bits = access.offsets[lane], first_stamp + lane, access.bits[lane]
        if offset >> PAGE_SHIFT != number:
            page, number = _page_of(core, tag, base, offset), offset >> PAGE_SHIFT
        if not page:
            if not history_of(core.worker.board).full_blocks:  # other workers have its line
                history_of(core.worker.board).full_blocks = 1
            continue
        cell, stamps = offset & PAGE - 1, page.kinds[kind]
        if _conflicting_cells(page, kind) >> cell & 1:
            for other in range(KINDS):
                if page.touched[other] >> cell & 1 and _conflicts(kind, other):
                    _check(core, tag, page, other, offset, stamp, bits)
        # The first access since the barrier loads no stamp, so a scatter does not wait for memory.
        if not page.touched[kind] >> cell & 1:
            page.touched[kind] |= 1 << cell
            stamps.latest[cell] = stamp
            if kind == WRITE:
                page.bits[cell] = bits
        elif tag & TAG_ACQUIRES:  # it follows the earlier atomics, as a last ticket does
            stamps.latest[cell], stamps.other[cell] = stamp, 0
        else:
            _remember(history, stamps, cell, stamp)
            if kind == WRITE:
                _keep_bits(page, cell, bits)


@native
def _has_room(history: BlockHistory) -> bool:
    return history.page_count < GM_PAGES


@native
def _page_of(core: Core, tag: int, base: int, offset: int) -> Page:
    """Null for a new part of GM once the pages have run out."""
    history = core.warps.history
    # An element takes a byte or more, so no two arrays or buffers get the same numbers.
    if tag & TAG_IN_UB:
        page = history.ub_pages[(base - core.context.ub + offset) >> PAGE_SHIFT]
    else:
        page = _page_in_gm(history, (base + offset) >> PAGE_SHIFT)
    if page and page.since != history.since:
        page.since = history.since
        page.touched[READ] = page.touched[WRITE] = page.touched[ATOMIC] = 0
    return page


@native
def _page_in_gm(history: BlockHistory, key: int) -> Page:
    # Neighbouring pages get neighbouring buckets, which share a cache line.
    bucket = key + ((key >> 4) * CACHE_HASH >> 64 - BUCKET_BITS) & (1 << BUCKET_BITS) - 1
    entry, head = history.buckets[bucket], NULL
    if entry >= history.since:
        head = history.gm_pages[entry - history.since]
    page = head
    while page and page.key != key:
        page = page.next
    if page or not _has_room(history):
        return page
    page = history.gm_pages[history.page_count]
    page.key, page.next, history.buckets[bucket] = key, head, history.since + history.page_count
    history.page_count += 1
    return page


@native
def _conflicts(kind: int, other: int) -> bool:
    return kind != other or kind == WRITE


@native
def _conflicting_cells(page: Page, kind: int) -> int:
    cells = 0
    for other in range(KINDS):
        cells |= page.touched[other] * _conflicts(kind, other)
    return cells


@native
def _is_clear(
    history: BlockHistory, page: Page, kind: int, first: int, count: int, stamp: int
) -> bool:
    """The quick test of consecutive threads on consecutive elements. If it fails, check each."""
    since, warp_bits, number = history.since, history.warp_bits, stamp & THREAD_BITS
    number >>= history.warp_shift
    met = max(since, history.warps[number].known.times[number] << TIME_AT)
    doubts = 0
    for other in range(KINDS):
        if page.touched[other] >> first & (1 << count) - 1 and _conflicts(kind, other):
            stamps = page.kinds[other]
            for step in range(count):
                for earlier in (stamps.latest[first + step], stamps.other[first + step]):
                    differing = (earlier ^ stamp + step) & THREAD_BITS
                    oldest = since if differing & warp_bits else met
                    doubts |= differing if earlier >= oldest else 0
    return doubts == 0


@native
def _check(core: Core, tag: int, page: Page, kind: int, offset: int, stamp: int, bits: int) -> None:
    """Against the element's earlier accesses of one kind."""
    history, cell = core.warps.history, offset & PAGE - 1
    if kind == tag & TAG_KIND and bits == page.bits[cell]:
        return
    for earlier in (page.kinds[kind].latest[cell], page.kinds[kind].other[cell]):
        is_rival = earlier >= history.since and (earlier ^ stamp) & THREAD_BITS != 0
        if is_rival and not is_ordered(history, earlier, stamp):
            race = at(ThreadRace, field_address(core.context, "fault_values"))
            race.other_site, race.other_kind = (earlier & SITE_BITS) >> TAG_SITE_AT, kind
            race.other_thread, race.other_bits = earlier & THREAD_BITS, page.bits[cell]
            race.tag, race.thread, race.bits = tag, stamp & THREAD_BITS, bits
            _report(core, race, offset)


@apart
def _report(core: Core, race: ThreadRace, offset: int) -> None:
    race.offset = offset
    if not race.tag & TAG_IN_UB:
        tensor = core.tensors[logged_slot(race.tag)]
        race.offset -= tensor.origin
        for axis in range(MAX_RANK):
            race.strides[axis] = tensor.strides[axis] if tensor.shape[axis] > 1 else 0
    core_fail(core, race.tag >> TAG_SITE_AT)


@native
def _remember_run(
    history: BlockHistory,
    page: Page,
    kind: int,
    first: int,
    count: int,
    stamp: int,
    bits: Array[I64],
) -> None:
    stamps, cells = page.kinds[kind], (1 << count) - 1 << first
    if page.touched[kind] & cells:
        for step in range(count):
            _remember(history, stamps, first + step, stamp + step)
        for step in range(count if kind == WRITE else 0):
            _keep_bits(page, first + step, bits[step])
    else:
        for step in range(count):
            stamps.latest[first + step] = stamp + step
        if kind == WRITE:
            memcpy(address_of(page.bits) + 8 * first, address_of(bits), 8 * count)
    page.touched[kind] |= cells


@native
def _remember(history: BlockHistory, stamps: Stamps, cell: int, stamp: int) -> None:
    latest, other, warp_bits = stamps.latest[cell], stamps.other[cell], history.warp_bits
    differing = (latest ^ stamp) & THREAD_BITS
    is_far = (other >= history.since) & ((other ^ stamp) & warp_bits != 0)
    stays = (differing == 0) | (differing & warp_bits == 0) & is_far
    stamps.latest[cell], stamps.other[cell] = stamp, other if stays else latest


@native
def _keep_bits(page: Page, cell: int, bits: int) -> None:
    """A write of new bits follows all the earlier writes, so it can stand for them."""
    others = page.kinds[WRITE].other
    other = others[cell]
    others[cell], page.bits[cell] = other if bits == page.bits[cell] else 0, bits
