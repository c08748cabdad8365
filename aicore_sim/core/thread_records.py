"""What a core remembers of its block's accesses, for `thread_races` and `thread_order`."""

from typing import Annotated

from aicore_sim.abi import TAG_SITE_AT
from runtime.limits import MAX_THREADS
from runtime.records import I64, OWN_LINE, U32, Array, Inline, Record, record

MAX_WARPS = MAX_THREADS // 32
KINDS = 3  # read, write and atomic
PAGE_SHIFT = 5
PAGE = 1 << PAGE_SHIFT
GM_PAGES, BUCKET_BITS = 1 << 15, 13
FLAGS = 1 << 16
MEETINGS = 64

# A stamp is one access: from the top, its time, its site and its thread. So later is greater.
TIME_AT, THREAD_BITS = 31, MAX_THREADS - 1
SITE_BITS = (1 << TIME_AT) - (1 << TAG_SITE_AT)
LAST_TIME = (1 << 32) - 1


@record
class Stamps(Record):
    """For each element of a page, two of the accesses of one kind."""

    latest: Annotated[Array[I64], Inline(PAGE)]
    other: Annotated[Array[I64], Inline(PAGE)]  # by another thread, and another warp if any


@record
class Page(Record):
    """Consecutive elements. Time only goes forward, so a page is reused without being cleared."""

    key: I64
    next: "Page"  # in its bucket
    since: I64  # the history's, when the page was last used
    touched: Annotated[Array[I64], Inline(KINDS)]  # by each kind since then, a bit for each
    kinds: Annotated[Array[Stamps], Inline(KINDS), OWN_LINE]
    bits: Annotated[Array[I64], Inline(PAGE)]  # that the remembered writes stored
    flags: Annotated[Array[U32], Inline(PAGE)]  # the number of each element's `Flag`


@record
class Clock(Record):
    """For each warp, a time: its accesses from before then are covered."""

    times: Annotated[Array[U32], Inline(MAX_WARPS)]


@record
class Flag(Record):
    """What the atomics on one element hand over."""

    owner: I64
    clock: Annotated[Clock, Inline()]


@record
class Meeting(Record):
    lanes: I64
    time: I64


@record
class WarpOrder(Record):
    known: Annotated[Clock, Inline()]  # what comes before this warp's next access
    fenced: Annotated[Clock, Inline()]  # what came before its last fence
    meeting_count: I64
    meetings: Annotated[Array[Meeting], Inline(MEETINGS)]  # of some of its lanes, oldest first


@record
class BlockHistory(Record):
    now: I64
    since: I64  # the lowest stamp after the last barrier; older ones are ordered before all else
    warp_bits: I64  # of a thread's number
    warp_shift: I64
    page_count: I64
    flag_count: I64
    # For order that goes through another core:
    first_release: I64  # the event of the first atomic since the barrier that passed a fence on
    sent: Annotated[Clock, Inline()]  # what the block's atomics in GM have passed on
    relayed: Annotated[Clock, Inline()]  # as much of that as may have come back
    ub_pages: Array[Page]
    gm_pages: Array[Page]
    flags: Array[Flag]
    buckets: Annotated[Array[I64], Inline(1 << BUCKET_BITS)]  # `since` plus a GM page's number
    warps: Annotated[Array[WarpOrder], Inline(MAX_WARPS)]
