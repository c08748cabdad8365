"""What a kernel and its core agree on for the checks within one tile kernel.

`compiler.hazards` emits the calls and the quick tests. The rest is in `core.pipe_order`,
`core.cached_lines` and `core.unwritten`, and `hazard_reports` words what they find.
"""

from typing import Annotated

from runtime.limits import MAX_RANK, MAX_TENSORS
from runtime.records import CACHE_LINE, I32, I64, OWN_LINE, Array, Inline, Record, record

PIPES = ("S", "MTE2", "MTE1", "M", "V", "MTE3", "FIX")
SCALAR_PIPE = PIPES.index("S")
CLOCK_LANES = 8  # one for each pipe, and a spare that makes a clock one vector

# A *tag* describes an access. From the lowest bit: whether it writes, its pipe, its tensor's slot,
# what its line allows, and its site.
TAG_WRITES, TAG_PIPE_AT, TAG_SLOT_AT, TAG_SITE_AT = 1, 1, 4, 13
ALLOWS_PIPE_HAZARD, ALLOWS_STALE_READ, ALLOWS_UNFLUSHED_STORE = 1 << 9, 1 << 10, 1 << 11
ALLOWS_FALSE_SHARING = 1 << 12
LOGS = 2 * len(PIPES)  # the bits of a tag below its slot pick one

# Services, as in `abi`. A *block* is (address, bytes of an item, rows, bytes from row to row,
# columns, bytes from column to column).
START_ORDER = "core_start_order"  # (tensors, ledgers, the bits of the pipes on the chip, and in GM)
DRAIN_PIPES = "core_drain_pipes"  # ()
ORDER_ON_CHIP = "core_order_on_chip"  # (ledger, tag, address, rows, bytes of a row, pitch)
RENAME_TILE = "core_rename_tile"  # (new ledger, ledger, address, rows, bytes of a row, pitch)
BYPASS_LINES = "core_bypass_lines"  # (tag, block): an access to GM that goes round the cache
ORDER_TRANSFER = "core_order_transfer"  # the same, in a kernel that keeps `Transfer`s
USE_LINE = "core_use_line"  # (tag, address, log2 of its bytes): one that goes through it
FLUSH_LINES = "core_flush_lines"  # (block)
FLUSH_ALL_LINES = "core_flush_all_lines"  # ()
REQUIRE_FLUSHED = "core_require_flushed"  # ()
MET_OTHERS = "core_met_others"  # (the pipe that told another core to go on, or -1): after any sync
START_MARKS = "core_start_marks"  # (cells, bytes of marks, how many of the first must be zero)
# These two take (cell, the offset of its marks, their number, how many of those are in use,
# the offset of a part among them, its pitch, marks to an element, rows, columns), and then:
READ_MARKS = "core_read_marks"  # (where to put the part's, their pitch, origin, site)
WRITE_MARKS = "core_write_marks"  # (where to get the part's or 0 for none, their pitch)
REQUIRE_UNMARKED = "core_require_unmarked"  # (site, marks, pitch, top, left, rows, columns)
SERVICES = (
    START_ORDER,
    DRAIN_PIPES,
    ORDER_ON_CHIP,
    RENAME_TILE,
    BYPASS_LINES,
    ORDER_TRANSFER,
    USE_LINE,
    FLUSH_LINES,
    FLUSH_ALL_LINES,
    REQUIRE_FLUSHED,
    MET_OTHERS,
    START_MARKS,
    READ_MARKS,
    WRITE_MARKS,
    REQUIRE_UNMARKED,
)

# The fault values of a report. WHERE is an on-chip address, a flag's id, or how many ranks away a
# tensor's element is. The index of that element, or of one in a tile, starts at INDEX.
FINDING, OTHER_SITE, FILL_SITE, WHERE, INDEX = range(5)
# If another core made a line stale, the last say which. WRITER_CALLABLE is else -1. The place is
# the core, its block and the number of blocks, 16 bits each from the lowest.
WRITER_CALLABLE, WRITER_RANK, WRITER_PLACE = range(INDEX + MAX_RANK, INDEX + MAX_RANK + 3)
UNORDERED, SET_TWICE, LEFT_SET, STALE, ERASES, BYPASSED, LEFT_DIRTY, UNWRITTEN_USE = range(8)

MAX_LEDGERS = 1 << 16  # more than the on-chip memories have addresses for tiles
QUICK_LINE_BITS = 9
NEVER_WRITTEN = 255  # a mark. The others but 0 are the numbers of `Origin`s.


@record
class Block(Record):
    """Runs of `width` bytes, in rows and columns. A row ends before the next one starts."""

    start: I64
    end: I64
    width: I64
    rows: I64
    down: I64
    columns: I64
    across: I64


@record
class Entry(Record):
    block: Annotated[Block, Inline()]
    tag: I64
    tick: I64  # of its pipe's clock
    # The bounds of this entry and all older ones, which let a search stop early.
    floor: I64
    reach: I64


@record
class Log(Record):
    """One pipe's reads, or its writes, oldest first."""

    entries: Array[Entry]
    count: I64
    capacity: I64


@record
class Ledger(Record):
    """The accesses to one tile, one set of overlapping buffers, or one buffer in GM."""

    used: I64  # a bit for each log that counts
    pipes: I64  # a bit for each that may use it
    logs: Annotated[Array[Log], Inline(LOGS)]


@record
class Transfer(Record):
    """The latest of a pipe's reads of GM, or of its writes, where no line is ever cached.

    While each is over before anything could conflict with it, the kernel just overwrites this.
    """

    tick: I64
    tag: I64  # the rest are the operands of BYPASS_LINES
    address: I64
    size: I64
    rows: I64  # 0 once it is in its ledger
    down: I64
    columns: I64
    across: I64


@record
class Line(Record):
    """A line that the chip's data cache may hold."""

    number: I64
    next_in_bucket: "Line"
    older: "Line"
    newer: "Line"
    item_shift: I64
    fill_tag: I64
    fill_event: I64  # in `runtime.races`, if the core is watched
    meetings: I64  # `Hazards.meetings`, when it was last compared with other cores' writes
    dirty: I64
    stale: I64  # bit n: GM's element n has been written since the line came in
    foreign: I64  # bit n: by another core, so that its tag is a state of `runtime.races` instead
    # For each element: the tag of the write that made it stale, else of its scalar store, or 0.
    # Only as many are allocated as the line has elements.
    tags: Annotated[Array[I32], Inline(CACHE_LINE)]


@record
class QuickLine(Record):
    """Lets a kernel use a line with no call, until something else happens to it."""

    readable: I64  # its number, or 0
    writable: I64
    line: Line


@record
class Origin(Record):
    """A read of a buffer that took in something unwritten."""

    site: I64
    address: I64


@record
class Hazards(Record):
    # For each pipe: up to which tick each pipe's work is over before its own next work starts.
    clocks: Annotated[Array[I64], Inline(CLOCK_LANES * CLOCK_LANES), OWN_LINE]
    transfers: Annotated[Array[Transfer], Inline(LOGS)]
    tensor_count: I64
    ledgers: Array[Ledger]  # first one for each tensor
    ledger_of_slot: Annotated[Array[I64], Inline(MAX_TENSORS)]  # views of one buffer share one

    buckets: Array[I64]
    oldest_line: Line
    newest_line: Line
    line_count: I64
    dirty_count: I64
    meetings: I64  # counts the barriers, FIFO operations and signals
    spare_lines: Annotated[Array[I64], Inline(4)]  # a list for each `item_shift`
    spare_bytes: I64
    quick_lines: Annotated[Array[QuickLine], Inline(1 << QUICK_LINE_BITS)]

    cells: Array[I64]  # for each buffer's slot: how many of its marks are set, or -1 for all
    marks: I64
    marks_capacity: I64
    zeros_owed: I64  # the first marks stand for a tile that has none, and are cleared when needed
    found_marks: I64  # by the last READ_MARKS
    origins: Annotated[Array[Origin], Inline(NEVER_WRITTEN)]
