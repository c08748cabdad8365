"""A worker's private records."""

from typing import Annotated

from aicore_sim.abi import (
    ARG_SLOTS,
    CLUSTER_COUNTER_BYTES,
    CoreContext,
    LocalContext,
    Run,
    TensorDescriptor,
)
from aicore_sim.core.thread_records import BlockHistory
from runtime.board import CORES_PER_CLUSTER, Board, CoreRun, CoreStatus, Doorbell, Link, Submission
from runtime.limits import MAX_CLUSTERS, MAX_TENSORS, MAX_THREADS
from runtime.races.visit import Visit
from runtime.records import I64, OWN_LINE, U8, U32, Array, Inline, Record, Shared, record

LOG_BYTES = 32 << 10
STORED_LINES, PAUSED_RUNS = 1024, 512
LISTED_LANES = 256


@record
class Warp(Record):
    """A fiber within a core's, and the warp that it runs."""

    stack_top: I64  # 0 until it is first used
    stack_pointer: I64
    thread_stacks: I64
    next_kept: "Warp"
    number: I64
    state: I64
    site: I64  # of the barrier that it waits at


@record
class Warps(Record):
    stack_pointer: I64  # of the core's own fiber, while a warp runs
    running: Warp
    # In its present turn, the running warp's:
    ticks: I64
    accesses: I64
    barriers_passed: I64
    is_checked: I64
    history: BlockHistory  # null until a block is checked
    stalled: Warp  # the first that is about to fail
    fibers: Annotated[Array[Warp], Inline(MAX_THREADS // 32)]


@record
class LaneList(Record):
    """Single elements that one site has touched. A write's values follow, and a spare word."""

    head: Annotated[Run, Inline()]  # its `start` is the buffer's, and its `stop` is unused
    count: I64
    offsets: Annotated[Array[U32], Inline(LISTED_LANES)]


@record
class StoredLine(Record):
    line: I64
    mask: I64  # bit n: a scalar store changed byte n
    tag: I64  # of the first


@record
class PausedRun(Record):
    run: Run
    closings: I64  # it may be extended while the log has the same count


@record
class AccessLog(Record):
    """See `aicore_sim.core.access_log`."""

    pid: I64
    event: I64  # the core's latest
    is_open: I64  # that event stands for the accesses that come now
    last_acquired: I64
    has_read: I64
    used: I64  # bytes of `runs`
    entered: I64  # those that are in the history already
    line_count: I64
    closings: I64
    # Of a SIMT block, whose atomics pass on only what came before a fence.
    fenced_warps: I64  # a bit for each
    first_fence: I64  # the block's barriers before it
    fenced_bytes: I64  # of `runs`, at the last fence
    unfenced: I64  # an event after the accesses that `event` leaves out for want of one, or 0
    fenced_since: I64  # a fence has followed those
    uncovered_release: Annotated[Array[U32], Inline(1)]
    visit: Annotated[Visit, Inline()]
    old_bits: Annotated[Array[I64], Inline(64)]  # before each lane's atomic
    used_lines: Annotated[Array[U32], Inline(STORED_LINES)]
    runs: Annotated[Array[U8], Inline(LOG_BYTES)]
    paused_runs: Annotated[Array[PausedRun], Inline(PAUSED_RUNS)]
    stored_lines: Annotated[Array[StoredLine], Inline(STORED_LINES)]


@record
class Core(Record):
    context: Annotated[CoreContext, Inline()]  # first, so that a kernel's pointer to it is a Core
    worker: "Worker"
    index: I64
    status: CoreStatus
    stack_top: I64  # 0 until the core is first used
    stack_pointer: I64  # while it is suspended
    # The block that it runs.
    submission: Submission
    node: I64
    run: CoreRun  # its record in the trace, if it has one
    task: I64
    outcome: I64
    held: I64  # the AICPU knows that it is busy, and names other cores
    ticks: I64
    barriers_passed: I64
    is_uncounted: I64  # it is at a barrier, and `count_arrivals` has yet to say so
    awaited_counter: I64  # an address; 0 if it only waits for its turn
    awaited_count: I64
    next_suspended: "Core"
    log: AccessLog  # null until it is first watched
    warps: Warps  # null until it first runs SIMT code
    local: Annotated[LocalContext, Inline()]
    args: Annotated[Array[I64], Inline(ARG_SLOTS)]
    tensors: Annotated[Array[TensorDescriptor], Inline(MAX_TENSORS), OWN_LINE]


@record
class Worker(Record):
    board: Board
    link: Link
    bell: Doorbell
    # What to call for each callable, or 0 until `load` has been called. Where that is
    # `launch_simt`, the kernel's own function pointer is MAX_CALLABLES further on.
    entries: Array[I64]
    load: I64
    pid: I64
    epoch: I64
    taken: I64
    reported: I64
    stack_pointer: I64  # of the dispatch loop, while a core runs
    running: Shared  # that core's address, for the timer's signal handler
    last_tick_ns: I64
    first_suspended: Core
    last_suspended: Core
    suspended_count: I64
    has_arrivals: I64  # one of those may be uncounted
    # For each of a cluster's FIFO counters: its newest release.
    fifo_releases: Annotated[Array[U8], Inline(MAX_CLUSTERS * CLUSTER_COUNTER_BYTES)]
    cluster_memories: Annotated[Array[I64], Inline(MAX_CLUSTERS)]
    cores: Annotated[Array[Core], Inline(MAX_CLUSTERS * CORES_PER_CLUSTER), OWN_LINE]
