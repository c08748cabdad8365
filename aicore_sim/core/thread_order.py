"""What orders the threads of one block: barriers, meetings of lanes, and fences with atomics.

A block's warps take turns on one thread of the host, so a single counter tells the time.
"""

from aicore_sim.core.state import Core
from aicore_sim.core.thread_records import (
    BUCKET_BITS,
    FLAGS,
    GM_PAGES,
    LAST_TIME,
    MAX_WARPS,
    MEETINGS,
    PAGE,
    THREAD_BITS,
    TIME_AT,
    BlockHistory,
    Clock,
    Flag,
    Page,
    WarpOrder,
)
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, at, copy_record, field_address, size_of, words_at
from runtime.native.system import ceil_log2, memset, reserve_pages


@native
def begin_history(core: Core) -> None:
    """Before a block's first warp."""
    history, board = core.warps.history, core.worker.board
    if not history:
        history = core.warps.history = at(BlockHistory, reserve_pages(size_of(BlockHistory)))
        history.warp_bits = THREAD_BITS & -board.warp_size
        history.warp_shift = ceil_log2(board.warp_size)
        ub_pages = board.ub_bytes // PAGE
        words_at(field_address(history, "ub_pages"))[0] = reserve_pages(ub_pages * size_of(Page))
        words_at(field_address(history, "gm_pages"))[0] = reserve_pages(GM_PAGES * size_of(Page))
        words_at(field_address(history, "flags"))[0] = reserve_pages(FLAGS * size_of(Flag))
    order_everything(core)


@native
def order_everything(core: Core) -> None:
    """A barrier: nothing that came before can race any more."""
    history = core.warps.history
    history.since = _tick(core) << TIME_AT
    history.page_count = history.flag_count = history.first_release = 0


@native
def _tick(core: Core) -> int:
    history = core.warps.history
    if history.now == LAST_TIME:
        _forget(history, core.worker.board.ub_bytes)
    history.now += 1
    return history.now


@native
def _forget(history: BlockHistory, ub_bytes: int) -> None:
    """Start time again, once in minutes of work at the least."""
    for pages, count in ((history.ub_pages, ub_bytes // PAGE), (history.gm_pages, GM_PAGES)):
        for index in range(count):
            page = pages[index]
            if page.since:  # leave untouched memory so
                memset(address_of(page), 0, size_of(Page))
    memset(address_of(history.warps), 0, MAX_WARPS * size_of(WarpOrder))
    memset(address_of(history.buckets), 0, 8 << BUCKET_BITS)
    memset(address_of(history.flags), 0, size_of(Flag))
    memset(address_of(history.sent), 0, size_of(Clock))
    memset(address_of(history.relayed), 0, size_of(Clock))
    history.now, history.since = 1, 1 << TIME_AT
    history.page_count = history.flag_count = 0


@export
def core_meet(core: Core, lanes: int, absent: int, is_fence: int) -> None:
    now, number = _tick(core), core.warps.running.number
    order = core.warps.history.warps[number]
    if absent:
        _meet_in_part(order, number, lanes, now)
    else:
        order.known.times[number], order.meeting_count = now, 0
    if is_fence:
        copy_record(order.fenced, order.known)
        order.fenced.times[number] = now


@native
def _meet_in_part(order: WarpOrder, number: int, lanes: int, now: int) -> None:
    kept = 0
    for index in range(order.meeting_count):
        meeting = order.meetings[index]
        if index == 0 and order.meeting_count == MEETINGS:
            # Assuming that the whole warp was there can hide a race, but not invent one.
            order.known.times[number] = max(order.known.times[number], meeting.time)
        elif meeting.lanes & ~lanes:  # else this one says all that it did
            copy_record(order.meetings[kept], meeting)
            kept += 1
    order.meetings[kept].lanes, order.meetings[kept].time = lanes, now
    order.meeting_count = kept + 1


@native
def is_ordered(history: BlockHistory, earlier: int, stamp: int) -> bool:
    """Whether an access of another thread, since the last barrier, comes before this one."""
    theirs, own, time = earlier & THREAD_BITS, stamp & THREAD_BITS, earlier >> TIME_AT
    order = history.warps[own >> history.warp_shift]
    if time < order.known.times[theirs >> history.warp_shift]:
        return True
    if (theirs ^ own) & history.warp_bits:
        return False
    both = 1 << (theirs & ~history.warp_bits) | 1 << (own & ~history.warp_bits)
    for index in range(order.meeting_count):
        meeting = order.meetings[index]
        if time < meeting.time and meeting.lanes & both == both:
            return True
    return False


@native
def has_fenced(history: BlockHistory, number: int) -> bool:
    """Whether this warp has, since the last barrier."""
    return history.warps[number].fenced.times[number] << TIME_AT > history.since


@native
def hand_over(history: BlockHistory, page: Page, cell: int, number: int, acquires: bool) -> None:
    """An atomic of warp `number`. It passes on its last fence, and may take the earlier ones'."""
    order = history.warps[number]
    releases = has_fenced(history, number)
    # Flag 0 stands for all the elements for which there is no room.
    flag, owner = history.flags[0], address_of(page) + cell
    if page:
        index = page.flags[cell]
        if 0 < index <= history.flag_count and history.flags[index].owner == owner:
            flag = history.flags[index]
        elif history.flag_count < FLAGS - 1:
            if not releases:
                return
            history.flag_count += 1
            flag, page.flags[cell] = history.flags[history.flag_count], history.flag_count
            flag.owner = owner
            memset(address_of(flag.clock), 0, size_of(Clock))
    if acquires:
        _join(order.known, flag.clock)
    if releases:
        _join(flag.clock, order.fenced)


@native
def send_abroad(core: Core, release: int) -> None:
    """The running warp's atomic has changed an element of GM, where other cores can see it."""
    history, number = core.warps.history, core.warps.running.number
    if has_fenced(history, number):
        history.first_release = history.first_release or release
        _join(history.sent, history.warps[number].fenced)


@native
def receive_from_abroad(core: Core, release: int, acquires: bool) -> None:
    """The running warp's atomic follows this release of another core, or 0.

    Between cores a block counts as one, so nothing says which warps that core had heard from. It
    may be any that has sent. Another warp may be the one to acquire, by a later atomic.
    """
    history = core.warps.history
    if history.first_release:
        if release > history.first_release:
            _join(history.relayed, history.sent)
        if acquires:
            _join(history.warps[core.warps.running.number].known, history.relayed)


@native
def _join(clock: Clock, other: Clock) -> None:
    for warp in range(MAX_WARPS):
        clock.times[warp] = max(clock.times[warp], other.times[warp])
