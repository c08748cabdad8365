"""The records of a *journal*: the host's own copy of what it submitted, and the graph found in it.

The live tensormap forgets finished tasks, so its edges depend on timing. A journal's do not.
"""

from runtime.board import Board
from runtime.records import I32, I64, U8, Array, Record, record

# Besides those of `Submission.callable`. A replay's tasks lie between its REPLAY and this.
REPLAY_END = -100
NO_REPLAY = NO_ARGUMENT = -1
HANDLES_PER_TASK = 4  # some of the device's ids go to commands that a journal leaves out

# Why one task waits for another. Of two reasons that an argument gives, the lower is kept.
AFTER, READ_AFTER_WRITE, WRITE_AFTER_WRITE, WRITE_AFTER_READ, SIGNAL, CACHE_LINE_SHARED = range(6)
WHOLE_REPLAY = 6  # a replay is ordered against other work as one task is
EDGE_KINDS = (
    "after",
    "read-after-write",
    "write-after-write",
    "write-after-read",
    "signal",
    "cache-line",
    "replay",
)


@record
class JournalTask(Record):
    """Its index is its id in the journal, where each task of a replay has one too."""

    offset: I64  # of its `Submission`, among the journal's records
    task: I64  # the device's id for it, or for its replay
    submitted_ns: I64
    callable: I32
    replay: I32  # the id of the REPLAY that it is part of


@record
class Tenant(Record):
    """The allocation that had a buffer index of the device when a task last used it."""

    key: I64  # as in its `Buffer`
    number: I64  # one more than its index in the journal, or 0 if no task has used it


@record
class Journal(Record):
    board: Board  # only its `buffers` are used, and no index is used twice
    buffer_count: I64
    # The host's numbers for where an allocation was made, and in what shape.
    descriptions: Array[I32]  # for each buffer of the journal
    live_descriptions: Array[I32]  # for each of the device
    tenants: Array[Tenant]
    tasks: Array[JournalTask]
    task_count: I64
    task_limit: I64
    handles: Array[I32]  # for each of the device's ids, the task that an `after` of it means
    records: I64  # an address
    record_bytes: I64
    byte_limit: I64
    timed: I64
    full: I64


@record
class Dependency(Record):
    producer: I32
    consumer: I32
    producer_argument: I32  # among its tensors, or NO_ARGUMENT
    consumer_argument: I32
    kind: I32


@record
class Inference(Record):
    edge_limit: I64
    work_limit: I64
    # The results.
    task_count: I64  # whose dependencies were found within the limits
    dependencies: Array[Dependency]  # by producer, then consumer; the caller frees them
    dependency_count: I64


@record
class Reduction(Record):
    """Asks which of some edges of a graph order two tasks that nothing else orders."""

    task_count: I64
    starts: Array[I64]  # task n's edges are those from starts[n] to starts[n + 1]
    producers: Array[I64]  # ascending for each consumer
    needed: Array[U8]  # for each edge: set to ask, and cleared if it is implied
    on_host: Array[U8]  # the program waits for this task before it submits the next
    drained: Array[I64]  # it had waited for every task below this when it submitted this one
    work_limit: I64
    checked: I64  # the tasks whose edges were judged within the limit
