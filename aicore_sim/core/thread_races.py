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
    TAG_SLOT_AT,
    ThreadRace,
    WarpAccess,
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
)
from aicore_sim.core.warps import count_access
from runtime.history import ATOMIC, READ, WRITE
from runtime.limits import MAX_RANK, MAX_TENSORS
from runtime.native.functions import export, native
from runtime.native.pointers import NULL, at, field_address
from runtime.native.system import ceil_log2
from runtime.races.events import history_of

_SHORTEST_RUN = 8  # that is worth vector code


@export
def core_check_lanes(core: Core, tag: int, base: int, access: WarpAccess) -> None:
    count_access(core.warps)
    history, number = core.warps.history, core.warps.running.number
    first_stamp = history.now << TIME_AT | tag & SITE_BITS | number << history.warp_shift
    kind, lanes = tag & TAG_KIND, access.lanes
    # Of the neighbours that do the very same, two say as much as all.
    repeats = access.repeats & lanes & lanes << 1
    lanes &= ~(repeats & repeats << 1)
    follows = access.follows & lanes & lanes << 1
    fenced = has_fenced(history, number)
    may_hand_over = kind == ATOMIC and (fenced or history.flag_count or not _has_room(history))
    while lanes:
        lane = _lowest(lanes)
        offset, stamp = access.offsets[lane], first_stamp + lane
        page, cell, count = _page_of(core, tag, base, offset), offset & PAGE - 1, 1
        if page and tag & TAG_LOGGED:
            if lane < 63 and follows >> lane & 2 and not may_hand_over:
                count = min(_lowest(~(follows >> lane + 1) | 1 << PAGE) + 1, PAGE - cell, 64 - lane)
            if max(page.newest[READ], page.newest[WRITE], page.newest[ATOMIC]) < history.since:
                _begin_page(page, kind, cell, count, stamp, access, lane)
            elif count >= _SHORTEST_RUN and _run_is_clear(history, page, kind, cell, count, stamp):
                _remember(history, page, kind, cell, count, stamp)
                if kind == WRITE:
                    _keep_bits(page, cell, count, access, lane)
            else:
                for step in range(count):
                    _check(core, tag, page, offset + step, stamp + step, access.bits[lane + step])
                    _remember(history, page, kind, cell + step, 1, stamp + step)
                    if kind == WRITE:
                        _keep_bits(page, cell + step, 1, access, lane + step)
        elif tag & TAG_LOGGED and not history_of(core.worker.board).full_blocks:
            history_of(core.worker.board).full_blocks = 1
        if may_hand_over:
            hand_over(history, page, cell, number, tag & TAG_ACQUIRES != 0)
        lanes &= ~((1 << count) - 1 << lane)


@native
def _lowest(bits: int) -> int:
    return ceil_log2(bits & -bits)


@native
def _has_room(history: BlockHistory) -> bool:
    return history.page_count < GM_PAGES


@native
def _page_of(core: Core, tag: int, base: int, offset: int) -> Page:
    """Null for a new part of GM once the pages have run out."""
    history = core.warps.history
    # An element takes a byte or more, so no two arrays or buffers get the same numbers.
    if tag & TAG_IN_UB:
        return history.ub_pages[(base - core.context.ub + offset) >> PAGE_SHIFT]
    key = (base + offset) >> PAGE_SHIFT
    bucket = key * CACHE_HASH >> 64 - BUCKET_BITS & (1 << BUCKET_BITS) - 1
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
def _run_is_clear(
    history: BlockHistory, page: Page, kind: int, first: int, count: int, stamp: int
) -> bool:
    """The quick test of consecutive threads on consecutive elements. If it fails, `_check` each."""
    since, warp_bits, number = history.since, history.warp_bits, stamp & THREAD_BITS
    number >>= history.warp_shift
    met = max(since, history.warps[number].known.times[number] << TIME_AT)
    doubts = 0
    for other in range(KINDS):
        if page.newest[other] >= since and _conflicts(kind, other):
            stamps = page.kinds[other]
            for step in range(count):
                for earlier in (stamps.latest[first + step], stamps.other[first + step]):
                    apart = (earlier ^ stamp + step) & THREAD_BITS
                    doubts |= apart if earlier >= (since if apart & warp_bits else met) else 0
    return doubts == 0


@native
def _check(core: Core, tag: int, page: Page, offset: int, stamp: int, bits: int) -> None:
    history, kind, cell = core.warps.history, tag & TAG_KIND, offset & PAGE - 1
    for other in range(KINDS):
        if page.newest[other] < history.since or not _conflicts(kind, other):
            continue
        if kind == other and bits == page.bits[cell]:
            continue
        for earlier in (page.kinds[other].latest[cell], page.kinds[other].other[cell]):
            is_rival = earlier >= history.since and (earlier ^ stamp) & THREAD_BITS != 0
            if is_rival and not is_ordered(history, earlier, stamp):
                race = at(ThreadRace, field_address(core.context, "fault_values"))
                race.other_site, race.other_kind = (earlier & SITE_BITS) >> TAG_SITE_AT, other
                race.other_thread, race.other_bits = earlier & THREAD_BITS, page.bits[cell]
                race.tag, race.thread, race.bits = tag, stamp & THREAD_BITS, bits
                _report(core, race, offset)


@native
def _report(core: Core, race: ThreadRace, offset: int) -> None:
    race.offset = offset
    if not race.tag & TAG_IN_UB:
        tensor = core.tensors[race.tag >> TAG_SLOT_AT & MAX_TENSORS - 1]
        race.offset -= tensor.origin
        for axis in range(MAX_RANK):
            race.strides[axis] = tensor.strides[axis] if tensor.shape[axis] > 1 else 0
    core_fail(core, race.tag >> TAG_SITE_AT)


@native
def _begin_page(
    page: Page, kind: int, first: int, count: int, stamp: int, access: WarpAccess, lane: int
) -> None:
    """The first access since the barrier loads nothing, so a scatter does not wait for memory."""
    page.newest[kind] = stamp
    for step in range(count):
        page.kinds[kind].latest[first + step] = stamp + step
        if kind == WRITE:
            page.bits[first + step] = access.bits[lane + step]


@native
def _remember(
    history: BlockHistory, page: Page, kind: int, first: int, count: int, stamp: int
) -> None:
    stamps, since, warp_bits = page.kinds[kind], history.since, history.warp_bits
    page.newest[kind] = stamp
    for step in range(count):
        latest, other = stamps.latest[first + step], stamps.other[first + step]
        apart = (latest ^ stamp + step) & THREAD_BITS
        is_far = (other >= since) & ((other ^ stamp) & warp_bits != 0)
        stays = (apart == 0) | (apart & warp_bits == 0) & is_far
        stamps.other[first + step] = other if stays else latest
        stamps.latest[first + step] = stamp + step


@native
def _keep_bits(page: Page, first: int, count: int, access: WarpAccess, lane: int) -> None:
    """A write of new bits follows all the earlier writes, so it can stand for them."""
    others = page.kinds[WRITE].other
    for step in range(count):
        bits, other = access.bits[lane + step], others[first + step]
        others[first + step] = other if bits == page.bits[first + step] else 0
        page.bits[first + step] = bits
