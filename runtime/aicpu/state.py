"""The AICPU's private records."""

from typing import Annotated

from runtime.board import (
    CORES_PER_CLUSTER,
    Board,
    Buffer,
    Doorbell,
    Failure,
    Link,
    Submission,
    TensorArgument,
)
from runtime.history import EVENTS, History
from runtime.limits import MAX_CALLABLES, MAX_CLUSTERS, MAX_RANK, MAX_WORKERS
from runtime.native.functions import native
from runtime.native.pointers import words_at
from runtime.native.system import allocate
from runtime.races.visit import Visit
from runtime.records import I32, I64, U8, U32, Array, Inline, Record, record

MARK_PAGE_TASKS = 4096
LAST_EVENTS = EVENTS
OUTPUTS = 1 << 16
SCOPE_FLOORS = 1 << 12
PROOF_TASKS, PROOF_BYTES, PROOF_BUCKET_SHIFT = 1 << 17, 32 << 20, 16


@record
class Pool(Record):
    """Recycles records of one size. A free record's first word points at the next."""

    free: I64
    unused: I64  # if not 0, its owner has set aside enough zeroed memory from here on


@native
def take(pool: Pool, size: int) -> int:
    address = pool.free
    if address:
        pool.free = words_at(address)[0]
        return address
    if not pool.unused:
        return allocate(size)
    pool.unused += size
    return pool.unused - size


@native
def give_back(pool: Pool, address: int) -> None:
    words_at(address)[0] = pool.free
    pool.free = address


@record
class Node(Record):
    """A task, or a join: a node with no submission that stands for a group of others."""

    next: "Node"
    previous: "Node"
    queue: "Queue"  # the one that it is in, if any
    submission: Submission
    first_edge: "Edge"  # to its consumers
    last_edge: "Edge"
    entries: "Entry"  # in the tensormap
    grid: "Grid"  # of a join that stands for a whole grid
    next_join: "Node"  # of its graph
    returned: "ReturnedBlock"
    failure: Failure
    graph: "Graph"  # if it is part of a recording; then it and its edges serve every replay
    task: I64  # the id that the host knows it by
    event: I64  # see `lineage`
    watch: I32  # its index in `History.watches` while it has one, or 0
    producer_count: I32  # in its graph
    pending: I32  # unfinished producers
    behind: I32  # how many of those are queued on the worker `home`
    home: I32
    leads_on: I32  # the worker where its consumers may queue behind it, or -1
    next_block: I32
    unfinished_runs: I32  # one for each core of each block
    mark: U32  # it failed or was cancelled, and this is the failure mark
    core_type: U8
    issued: U8  # a core has been given a block of it
    done: U8
    is_trusted: U8  # though it is in a manual scope; see `proofs`
    is_behind_unannounced: U8  # `lineage` has no event for one of those `behind` until it is over


@record
class Queue(Record):
    first: Node
    last: Node


@record
class Edge(Record):
    next: "Edge"
    consumer: Node
    explicit: U8  # from `after`
    counted: U8  # in the consumer's `behind`


@record
class ReturnedBlock(Record):
    next: "ReturnedBlock"
    block: I64


@record
class Region(Record):
    """Runs of `width` elements from `start`, repeated along `rank` axes, innermost first."""

    start: I64
    end: I64  # one past the last element
    width: I64
    rank: I64
    sizes: Annotated[Array[I64], Inline(MAX_RANK)]
    strides: Annotated[Array[I64], Inline(MAX_RANK)]


@record
class Entry(Record):
    """An unfinished node's claim on a region."""

    next_of_node: "Entry"
    node: Node
    grid: "Grid"  # null once a later claim has taken its place
    next_in_grid: "Entry"
    previous_in_grid: "Entry"
    next_in_bucket: "Entry"
    previous_in_bucket: "Entry"
    bucket: "Bucket"
    buffer: I32
    kind: U8
    slot: U8  # of its tensor
    # Only in a proof. The second is for a write that nothing has read, its own task included.
    is_loaded: U8
    has_unread_values: U8
    joined: U8  # the grid's join waits for it
    overwritten: U8  # at least in part, by a task that waits for it
    region: Annotated[Region, Inline()]


@record
class Bucket(Record):
    first: Entry


@record
class Grid(Record):
    """A buffer's claims of one kind, of one pitch and of about one height and width."""

    next: "Grid"
    serial: I64  # hashed in place of its address, so that every run has the same collisions
    pitch: I64
    height_shift: I32
    width_shift: I32
    kind: I64
    count: I64
    newest: Entry
    join: Node
    credit: I64  # search work that its entries have paid for
    # Bounds on the entries' top left corners and sizes.
    first_row: I64
    last_row: I64
    first_column: I64
    last_column: I64
    max_height: I64
    max_width: I64


@record
class Grids(Record):
    first: Grid


@record
class Sequence(Record):
    """Tasks in submission order: the device's own, or a recording's."""

    nodes: Array[Node]
    node_mask: I64
    retired: I64
    grids: Array[Grids]  # the tensormap, for each buffer
    manual_scope: I64  # of the last task
    manual_start: I64  # that scope's first task


@record
class Graph(Record):
    tasks: Annotated[Sequence, Inline()]
    task_count: I64
    joins: Node
    binding: I64  # the serial number of the one that its arguments now follow
    replay: Node  # the task that is running it
    unfinished: I64
    first_event: I64  # that all its tasks follow in this replay


@record
class MarkPage(Record):
    """The failure marks of consecutive task ids, kept for `after` once the tasks have retired."""

    next: "MarkPage"
    number: I64
    marks: Annotated[Array[U32], Inline(MARK_PAGE_TASKS)]


@record
class WideMarks(Record):
    """The mark of each of a buffer's elements whose shadow byte is WIDE_MARK."""

    elements: I64
    marks: Array[U32]


@record
class CoreHold(Record):
    node: Node  # the task that keeps this core to itself, if any
    token: I64
    queued: I64  # ordinary tokens that name it, and have not been reported


@record
class Worker(Record):
    index: I64
    link: Link
    bell: Doorbell
    issued: I64
    published: I64
    taken: I64  # `link.taken`, read before the reports were: no unread recall needs these slots
    heard: I64  # tokens below this have been reported, or are void
    reports_read: I64
    next_look_ns: I64
    load_ns: I64
    held_cores: I64
    followers: Annotated[Queue, Inline()]
    open_core: Annotated[Array[I64], Inline(2)]  # that ordinary AIC and AIV tokens name, or -1


@record
class Legacy(Record):
    """The last event of the finished tasks that claimed a region."""

    next: "Legacy"
    event: I64
    task: I64  # the latest of them
    scope: I64  # manual, and perhaps still running; or 0
    kind: I32
    is_used: I32  # a kernel has code that reaches it
    region: Annotated[Region, Inline()]


@record
class Legacies(Record):
    first: Legacy
    serial: I64  # of the buffer
    era: I64


@record
class LastEvent(Record):
    task: I64
    event: I64


@record
class Output(Record):
    """What a finished task wrote, in case it turns out to have raced."""

    event: I64
    host: I64
    key: I64  # of the buffer
    tensor: Annotated[TensorArgument, Inline()]


@record
class ScopeFloor(Record):
    domain: I64
    floor: I64  # see `Watch.floor`
    last_task: I64


@record
class Watching(Record):
    """See `runtime.aicpu.watching`."""

    is_tracing: I64
    signalled: I64  # a traced task could order others while it ran
    history: History
    pid: I64
    era: I64  # the HOST event at which tracing last ended
    all_ended: I64  # an event after every watched task that has finished since
    free_watch: I64
    watch_count: I64
    output_count: I64
    legacies: Array[Legacies]  # for each buffer
    spare_legacies: Annotated[Pool, Inline()]
    scope_floors: Annotated[Array[ScopeFloor], Inline(SCOPE_FLOORS)]
    outputs: Annotated[Array[Output], Inline(OUTPUTS)]
    last_events: Annotated[Array[LastEvent], Inline(LAST_EVENTS)]  # by task


@record
class KnownBuffer(Record):
    buffer: Annotated[Buffer, Inline()]
    first_task: I64  # that used it in a proof; earlier ones had another buffer at this index


@record
class Proof(Record):
    """See `runtime.aicpu.proofs`."""

    scope: I64  # or 0
    holds: I64
    may_skip_logs: I64  # so far, every task has been trusted in advance
    gate: Node
    clear_from: I64  # no task from this one on could wait for a signal
    first_task: I64
    task_count: I64
    unlogged: I64  # the tasks that were trusted in advance, which are the first
    records: I64  # the address of copies of their submissions
    used_bytes: I64
    map: "Aicpu"  # for its tensormap and its nodes, which never finish
    order: History  # for its events
    short_cuts: I64  # an event after the distant tasks that the newest was found to follow, or 0
    buffers: Array[KnownBuffer]
    visit: Annotated[Visit, Inline()]
    cores: Annotated[Array[I32], Inline(PROOF_TASKS)]  # where each unlogged task ran, or -1


@record
class Aicpu(Record):
    board: Board
    accepted: I64
    accepted_bytes: I64
    retired_bytes: I64
    next_look_ns: I64
    next_move_ns: I64
    tasks: Annotated[Sequence, Inline()]
    inferring: Graph  # the recording whose edges are being found, if any
    recording_grids: Array[Grids]  # its tensormap
    buckets: Array[Bucket]
    bucket_shift: I64
    grid_count: I64
    is_exact: I64  # for `hindsight` and `proofs`: there are no joins
    judging: Proof  # that hears of each conflict, in place of an edge
    proof: Proof
    recorded_proof: Proof
    exact_work: I64  # how much searching that may still take
    snapshots: I64
    mark_pages: MarkPage
    wide_marks: Array[WideMarks]  # for each buffer
    edge_count: I64
    ready: Annotated[Array[Queue], Inline(3)]  # for each core type
    settled: Annotated[Queue, Inline()]  # nodes that are over, and whose consumers are not yet told
    joins: Annotated[Pool, Inline()]
    edges: Annotated[Pool, Inline()]
    entries: Annotated[Pool, Inline()]
    spare_grids: Annotated[Pool, Inline()]
    returned_blocks: Annotated[Pool, Inline()]
    workers: Annotated[Array[Worker], Inline(MAX_WORKERS)]
    holds: Annotated[Array[CoreHold], Inline(MAX_CLUSTERS * CORES_PER_CLUSTER)]
    cost_ns: Annotated[Array[I64], Inline(MAX_CALLABLES)]  # of a block; 0 until one has been timed
    watching: Annotated[Watching, Inline()]
