"""What a core keeps to itself while it enters accesses in the history."""

from typing import Annotated

from runtime.board import Board, Buffer
from runtime.history import Access, History, Watch
from runtime.records import I64, U32, Array, Inline, Record, record

REMEMBERED = 256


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
    rival: Access  # that `advance` found it to race with
    rival_is_latest: I64  # the rival's value is the one in the plane
    # See `planes`.
    base: I64
    origin: I64
    planes: I64
    unit: I64
    # The last result of `advance`, for other bits and for the same bits.
    old_states: Annotated[Array[I64], Inline(2)]
    new_states: Annotated[Array[I64], Inline(2)]
    made: Annotated[Array[U32], Inline(REMEMBERED)]  # so that a loop makes no new lists for ever
