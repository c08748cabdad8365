"""What a core keeps to itself while it enters accesses in the history."""

from typing import Annotated

from runtime.board import Board, Buffer
from runtime.history import Access, Copier, History, Watch
from runtime.records import I64, U32, Array, Inline, Record, record

REMEMBERED = 256
COPIES = 256


@record
class Copy(Record):
    """The arguments of a `keep_values` that is put off until the lock is free."""

    start: I64
    stop: I64
    to_source: I64
    write: I64


@record
class Visit(Record):
    """A core's accesses from one site to one buffer."""

    board: Board
    history: History
    watch: Watch
    buffer: Buffer
    access: Annotated[Access, Inline()]  # what each list gets
    barriers: I64  # that the core has passed
    floor: I64
    dead_below: I64  # an access below this number is of no use to any domain
    rival: Access  # that `advance` found it to race with
    rival_state: I64
    # The planes, placed so that an address over the size of a line or an element indexes them.
    home: History  # that they follow
    is_large: I64
    base: I64  # the buffer's address
    to_values: I64  # from an address
    element_states: Array[U32]
    element_changers: Array[U32]
    stored_bytes: Array[I64]
    line_states: Array[U32]
    line_changers: Array[U32]
    storer_states: Array[U32]
    storer_changers: Array[U32]
    # The last state that was judged, what of it is living, and what follows: 0 if it has a rival.
    old_state: I64
    living_state: I64
    new_state: I64
    changer: I64  # with which a write's values are then kept, or `planes.NOT_KEPT`
    copier: I64  # the core's pid, while it may put copies off
    place: Copier  # that shows it, while it has some
    copy_count: I64
    copies: Annotated[Array[Copy], Inline(COPIES)]
    made: Annotated[Array[U32], Inline(REMEMBERED)]  # so that a loop makes no new lists for ever
