"""The records of the checks between cores; `runtime.races` says how they are used.

The history follows the arena's shadow in GM, and the planes follow the history. A group shares
rank 0's. Each kind of record has a ring and is known by a number that only grows, so memory is
bounded, and a number that the ring has overtaken can be told.
"""

from typing import Annotated

from runtime.board import TensorArgument
from runtime.limits import MAX_RANKS
from runtime.records import I32, I64, OWN_LINE, U8, U16, U32, Array, Inline, Record, Shared, record

EVENTS = 1 << 19
ACCESSES = 1 << 20
VIEWS = 1 << 18
RACES = 1 << 16
WATCHES = 1 << 18  # more than the workers' rings can hold tokens for
COPIERS = 16
MAX_WATCHED_BYTES = 32 << 30
HUGE_PAGE = 2 << 20
MADV_POPULATE_WRITE, MADV_COLLAPSE = 23, 25

# `Access.kind`
READ, WRITE, ATOMIC = range(3)
# In `Access.site`: it stands for an earlier one that is not over (`aicore_sim.core.across_cores`).
LATE = 1 << 30
# `Event.task`, of what the host has waited for
HOST = -1
# `Access.domain`. A lone task's is its start event, and a manual scope's is below WINDOWS.
WINDOWS = -1

# Where each plane starts, in sixteenths of `Board.watched_bytes`. The first three go by element.
VALUES = 0  # what was last written
ELEMENT_STATES = 16  # in a split line; and of a counter, its last release
ELEMENT_CHANGERS = 80  # where a line's changers differ
STORED_BYTES = 144  # those that the last scalar stores to a line changed, a bit for each
LINE_STATES = 146  # of all the line's elements, or that it is split
LINE_CHANGERS = 147  # the write that last changed each one's value, or that they differ
STORER_STATES, STORER_CHANGERS = 148, 149  # likewise, with STORED_BYTES as a line's value
PLANES = (VALUES, ELEMENT_STATES, ELEMENT_CHANGERS, STORED_BYTES, *range(LINE_STATES, 150))
PLANES_END = 150

# Bits of `Callable.order`
SYNCHRONISES = 1  # its cores order each other while it runs
USES_SIGNALS = 2  # and other tasks too
IN_STEP = 4  # only by barriers, so that one event can stand for all its cores between two


@record
class Event(Record):
    """A point in the happens-before graph. Whatever precedes it has a lower number."""

    first: I64  # the events just before it, or 0
    second: I64
    successor: I64  # some event after it: a short cut for searches
    search: I64  # the last that reached it
    race: I64  # that it is part of or follows, or 0
    task: I64  # the start event of the task whose accesses it stands for; else 0 or HOST
    count: I64  # the barriers before those accesses; of a release, the sum of all so far
    # Of a release. `first` is the counter's release before it.
    counter: I64
    releaser: I64  # its rank and core
    next_release: I64
    last_awaited: I64  # the release that ended the latest wait, where the next one starts looking


@record
class Party(Record):
    """A task, as a report names it."""

    task: I64
    step: I64  # its place in a replay
    site_code: I64
    replay_code: I64  # the site of the replay that ran it, or 0
    first_view: I64
    site_instruction: I32
    replay_instruction: I32
    callable: I32
    blocks: I32
    rank: I32


@record
class Access(Record):
    """The head of a list of an element's accesses, newest first. It never changes.

    An element's *state* is the low 31 bits of its newest access's number, or 0.
    """

    event: I64
    domain: I64  # only accesses of one domain can race: dependencies order the rest
    witness: I64  # an event after all the older accesses that conflict with this kind, or 0
    older: U32
    skip: U32  # the next older state that a like access has to look at
    serial: U32  # of the buffer
    site: I32
    block: U16
    core: U8
    slot: U8
    kind: U8
    covers: U8  # a write that every older access precedes
    rewrites: U8  # a write of what its core has just read: whatever races with it races with that
    mixed: U8  # an older access is of another domain


@record
class Side(Record):
    """One of the two accesses of a race."""

    party: Annotated[Party, Inline()]
    access: Annotated[Access, Inline()]
    tensor: Annotated[TensorArgument, Inline()]  # of rank 0 if it has been forgotten
    element: I64  # of the buffer, or of the part of the window
    bits: I64
    has_bits: I64


@record
class Race(Record):
    found_at: I64  # the newest event then
    confined_to: I64  # the start event of its task, until another task turns out to be part of it
    false_sharing: I64
    barriers: I64
    owner: I64  # the rank whose part of a window it is in, or -1
    dtype: I64
    published: I64  # until then, one that comes first in the program may take its place
    sides: Annotated[Array[Side], Inline(2)]  # in the order of rank, task and block
    marks: Annotated[Array[U32], Inline(MAX_RANKS)]  # its failure mark on each rank, or 0


@record
class Watch(Record):
    """A task whose accesses are being checked."""

    start: Annotated[I64, OWN_LINE]
    host: I64  # the event for what the host had waited for when it submitted the task
    slots: I64  # a bit for each tensor that has to be logged
    kept_in_gm: I64  # and for each of those whose values need no plane; see `races.values`
    domain: I64
    floor: I64  # its domain has no access below this number
    # Other scopes' accesses are of no more use if their task is below this, unless they are of
    # that domain.
    retired: I64
    oldest_domain: I64
    beside_scopes: I64  # if not, there are none
    synchronises: I64  # if not, `start` stands for all its accesses, and for its end
    is_in_step: I64
    party: Annotated[Party, Inline()]
    next_free: I64
    # Written by its cores.
    race: I64
    end: I64
    arrivals: Annotated[Array[I64], Inline(2)]  # at the even barriers, and at the odd
    runs_on: Shared  # a block failed after reading, perhaps what a later block has yet to write


@record
class Copier(Record):
    pid: Annotated[Shared, OWN_LINE]  # of a worker that has yet to copy values to the plane, or 0


@record
class History(Record):
    lock: Annotated[Shared, OWN_LINE]  # the pid of its holder
    event_count: I64
    access_count: I64
    view_count: I64
    race_count: I64
    search_count: I64
    search_start: I64
    frontier_size: I64
    host: Annotated[I64, OWN_LINE]  # the newest HOST event
    window_floor: I64  # the host has waited for every access to a window below this number
    spreads: Shared  # counts the times that events were found to follow a race
    forgotten: Shared  # counts the times that a check needed what is no longer kept
    full_blocks: Shared  # not 0 once a SIMT block has touched more than it can remember
    copiers: Annotated[Array[Copier], Inline(COPIERS), OWN_LINE]  # by pid
    events: Annotated[Array[Event], Inline(EVENTS), OWN_LINE]
    parties: Annotated[Array[Party], Inline(EVENTS)]  # of the events that have a task
    frontier: Annotated[Array[I64], Inline(EVENTS)]  # the search's heap
    accesses: Annotated[Array[Access], Inline(ACCESSES)]
    views: Annotated[Array[TensorArgument], Inline(VIEWS)]
    races: Annotated[Array[Race], Inline(RACES)]
    watches: Annotated[Array[Watch], Inline(WATCHES), OWN_LINE]  # each rank uses its own
    # Likewise. For each huge page from this record's on: whether it has been asked for.
    huge_pages: Annotated[Array[U8], Inline(MAX_WATCHED_BYTES // HUGE_PAGE * PLANES_END // 15)]
