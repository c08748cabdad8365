"""The start of GM: every record that the host, the AICPU and the workers share.

Arrays have room for the largest settings, since untouched pages cost nothing. The device's
processes all map GM at one address and may exchange pointers; the host maps it elsewhere, so what
it reads and writes are offsets and indices.
"""

from typing import Annotated

from runtime.limits import (
    FAULT_VALUES,
    MAX_BUFFERS,
    MAX_CALLABLES,
    MAX_CLUSTERS,
    MAX_PRINT_VALUES,
    MAX_RANK,
    MAX_RANKS,
    MAX_TASK_WINDOW,
    MAX_TENSORS,
    MAX_WORKERS,
)
from runtime.records import I32, I64, OWN_LINE, U8, U16, U32, Array, Inline, Record, Shared, record

# What a block runs on. Cluster c has the cores 3c (AIC), 3c + 1 and 3c + 2 (AIV).
AIC, AIV, MIX = range(3)
CORES_PER_CLUSTER = 3

# Bits of `TensorArgument.access`. With SIGNALS, the task only notifies or waits.
READS, WRITES, WHOLE_LINES, SIGNALS = 1, 2, 4, 8

# Values of `Submission.callable` that need no core; see `runtime.aicpu.commands`.
NO_KERNEL, HOST_ACCESS, REPLAY, RENEW, DISCARD = range(-1, -6, -1)
# What RENEW leaves in a temporary.
RENEW_UNCHECKED, RENEW_UNWRITTEN, RENEW_FILLED = range(3)

# `Report.outcome`, and from CHECK_FAILED on also `Fault.cause`.
FINISHED, SUSPENDED, ABANDONED, CHECK_FAILED, TIMED_OUT = range(5)
BARRIER_BROKEN, DEADLOCKED, CRASHED, UNWRITTEN_PREDICATE, RUNNER_ENDED, RACED = range(5, 11)

# `CoreStatus.waiting`. A core is STUCK once all its MIX partners have left or wait for each other.
NOT_WAITING, AT_BARRIER, FOR_SIGNAL, IN_CLUSTER, STUCK = range(5)

OUT_OF_MEMORY_STATUS = 12  # with which a process exits
NO_SITE = NO_CPU = -1
NO_BLOCK = 1 << 30
NEVER = 1 << 62
BUFFER_INDEX_BITS = (MAX_BUFFERS - 1).bit_length()

SNAPSHOT_TASKS, SNAPSHOT_PRODUCERS = 1 << 16, 3
MAX_AFTER = 256  # in one record; the host joins longer lists first
MAX_SUBMISSION_BYTES = 8192
MAX_PRINT_BYTES = 64 + 8 * MAX_PRINT_VALUES
# The host reads failures once a window. Even a small window may hold many, in replays.
FAILURE_SLOTS = 2 * MAX_TASK_WINDOW
RING_BYTES_PER_TASK = 256
TOKEN_SLOTS = 1024
REPORT_SLOTS = 4 * TOKEN_SLOTS  # a token is reported at most twice, and held cores add a few
RING_AHEAD = 16  # slots, at which each side asks for the cache lines that the other had last
# How much estimated work may wait in a worker's ring: enough to cover the AICPU's time to wake.
QUEUE_NS = 500_000
# A block shorter than this costs more to spread over workers than to run, so it adds no load.
CHEAP_NS = 1_000


@record
class Doorbell(Record):
    """A futex word; see `runtime.native.waiting`."""

    state: Annotated[Shared, OWN_LINE]
    slept_on: Shared  # while this is the state too, its owner has nothing to do
    has_waiters: Shared  # of a worker: one of its cores is suspended


@record
class Buffer(Record):
    """An allocation. All its views have one dtype, so regions and shadows count elements."""

    key: Annotated[I64, OWN_LINE]  # what its tensors must carry; negated once they may not be used
    offset: I64
    elements: U32
    window_serial: U32  # the same for every rank's part of a window
    pitch: U32  # the length of a row of the tensor that it was made for
    dtype: U8
    item_shift: U8  # log2 of an element's bytes
    peer_rank: U8
    peer_count: U8  # 0 unless it is a group's window
    peer_stride: I64
    # The shadow is valid while either of these is set.
    tracked: Shared  # some element may be unwritten
    marked: Shared  # some element may carry a failure mark
    unwritten: Shared  # an estimate; at 0 a worker counts, and clears `tracked` if it agrees


@record
class FixedAccess(Record):
    """What every run of a kernel does to one of its tensors."""

    elements: U32  # that it loads or stores, or 0
    load_site: I32  # or NO_SITE
    store_site: I32


@record
class Callable(Record):
    code_offset: I64
    code_bytes: I64
    core_type: I64
    places: I64  # of a MIX task: bit n is set if core n of the cluster takes part
    cores_per_block: I64
    is_native: I64  # its code is shared libraries; see `aicore_sim.runners`
    metadata_offset: I64  # of its TLVs; see `aicore_sim.metadata`
    metadata_bytes: I64
    strings_offset: I64  # of its `pl.printf` formats
    logged_slots: I64  # see `aicore_sim.compiled.Watching`
    atomic_slots: I64
    private_slots: Annotated[Array[I64], Inline(3)]
    private_in_block: I64
    tile_slots: I64
    order: I64
    has_fixed_accesses: I64
    misaligned_site: I64  # what to report if the code cannot run from `code_offset`
    fixed_accesses: Annotated[Array[FixedAccess], Inline(MAX_TENSORS)]


@record
class Submission(Record):
    """A task. Its `TensorArgument`s follow, then its scalars, then a SIMT kernel's
    `LaunchShape`, then the ids of its `after`.

    It stays in the ring until the task retires, so cores read their arguments from here.
    """

    id: I64
    site_code: I64  # the host's id of the submitting code object
    site_instruction: I32
    callable: I32
    manual_scope: U32  # its number, or 0 outside one
    blocks: U16
    size: U16
    after_count: U16
    has_predicate: U8  # the last tensor is `when`, and not the kernel's
    tensor_count: U8
    scalar_count: U8
    sync_start: U8
    has_shape: U8
    host_event: U32  # the low bits of `History.host`, as the host knew it
    run_ns: Shared
    failed_block: Shared  # the lowest, or NO_BLOCK
    arrivals: Shared  # at every `sync_all` so far
    exits: Shared


@record
class TensorArgument(Record):
    origin: I64
    buffer: I32
    access: U8
    rank: U8
    shape: Annotated[Array[U32], Inline(MAX_RANK)]
    strides: Annotated[Array[U32], Inline(MAX_RANK)]


@record
class Recording(Record):
    """A recorded graph. Its submissions follow, numbered from 0."""

    task_count: Annotated[I64, OWN_LINE]
    graph: I64  # the AICPU's address of what it inferred, once it has been replayed


@record
class Binding(Record):
    """The tensors of one replay. A `TensorArgument` follows for each *slot*: what it may touch."""

    serial: I64
    recording: I64  # offsets in GM
    moves: I64
    move_count: I64
    slot_count: I64


@record
class Move(Record):
    """Where a recorded argument lies within its slot."""

    argument: I64  # its offset in the recording
    slot: I64
    distance: I64  # from the slot's origin


@record
class LaunchShape(Record):
    """Extents along x, y and z."""

    blocks: Annotated[Array[I32], Inline(3)]
    threads: Annotated[Array[I32], Inline(3)]


@record
class Print(Record):
    """One call of `pl.printf`. Its values follow, a word each."""

    task: I64
    step: I64  # its task's place in a replay
    string: I64  # the offset in GM of the format
    block: I32
    member: I32  # the core's place in its cluster, for a MIX task
    barriers: I32  # the `pl.syncthreads()` calls before it
    thread: I32
    value_count: I64


@record
class PrintRing(Record):
    """One worker's prints. A record that starts near the ring's end runs on past it."""

    offset: I64  # in GM; 0 until a kernel that prints is loaded
    written: Shared  # bytes, ever
    dropped: Shared  # prints, ever
    read: Shared


@record
class Token(Record):
    """Tells a core to run one block of a task."""

    submission: Submission
    node: I64  # the AICPU's, handed back in reports
    task: I64  # the submission's id, or that of the replay that it is part of
    epoch: I64  # void unless it is the worker's own, or RESERVED
    block: I32
    core: I32
    charge_ns: I32  # what the AICPU added to the worker's load for it
    watch: I32  # its index in `History.watches`, or 0


RESERVED = -1


@record
class Report(Record):
    node: I64
    token: I64  # its number in the ring; -1 once the core is held
    charge_ns: I32
    measured_ns: I32  # 0 if it was not timed
    core: I32
    outcome: U8
    recall: U8  # the worker began a new epoch: its unstarted tokens must be issued again


@record
class Link(Record):
    """The rings between the AICPU and one worker."""

    issued: Annotated[Shared, OWN_LINE]
    epoch: I64  # the AICPU's
    taken: Annotated[Shared, OWN_LINE]  # tokens acknowledged or skipped
    reported: Shared
    turns: I64  # given to suspended cores
    pid: Annotated[I64, OWN_LINE]
    exit_signal: I64
    deaths: Shared  # counted by the supervisor
    recoveries: Shared  # a new worker starts once the AICPU has cleared up after each death
    prints: Annotated[PrintRing, Inline(), OWN_LINE]
    tokens: Annotated[Array[Token], Inline(TOKEN_SLOTS), OWN_LINE]
    reports: Annotated[Array[Report], Inline(REPORT_SLOTS)]


@record
class Fault(Record):
    cause: I32
    block: I32
    site: I64  # in the kernel: where it failed, or was last seen
    values: Annotated[Array[I64], Inline(FAULT_VALUES)]


@record
class CoreStatus(Record):
    submission: Annotated[Shared, OWN_LINE]  # the offset in GM of what it runs, or 0
    waiting: Shared
    wait_number: I64
    condemned: Shared  # the number of a wait that the host has proven endless
    fault: Annotated[Fault, Inline()]  # `block` and `site` are current; `values` too, in a wait


@record
class Failure(Record):
    """What the host needs to write a task's error message."""

    domain: I64  # of its manual scope (see `runtime.history.Access`), or 0
    task: I64
    site_code: I64
    replay_code: I64  # the site of the replay that ran it, or 0
    site_instruction: I32
    replay_instruction: I32
    callable: I32
    blocks: I32
    core: I32
    fault: Annotated[Fault, Inline()]


@record
class CoreRun(Record):
    """One core's time on one block, for a trace."""

    started_ns: Shared  # 0 until the rest is there
    ended_ns: Shared  # 0 until then
    task: I64  # as in its token
    step: I64  # its submission's own id
    block: I32
    core: U16
    outcome: U8


@record
class Awaited(Record):
    slot: I32  # in the snapshot
    kind: I32  # as in a journal's `Dependency`, or -1 if it is not known
    argument: I32


@record
class TaskState(Record):
    offset: I64  # of its submission in GM, or 0 if it has finished
    submission: Annotated[Submission, Inline()]
    producer_count: I32
    awaits_group: I32  # it waits for a join, which counts as one producer
    producers: Annotated[Array[Awaited], Inline(SNAPSHOT_PRODUCERS)]


@record
class Snapshot(Record):
    """What the cores and the unfinished tasks were doing at one moment."""

    taken: Annotated[Shared, OWN_LINE]  # 1 + the task that timed out, until the host clears it
    task_count: I64
    unlisted: I64
    cores: Annotated[Array[CoreStatus], Inline(MAX_CLUSTERS * CORES_PER_CLUSTER), OWN_LINE]
    tasks: Annotated[Array[TaskState], Inline(SNAPSHOT_TASKS)]


@record
class Grant(Record):
    through: Shared  # 1 + the id of the last HOST_ACCESS here whose turn came


@record
class Board(Record):
    # Set by the host before the device starts.
    clusters: I64
    workers: I64
    task_window: I64
    ring_bytes: I64  # a power of two
    timeout_ns: I64
    shadow_distance: I64  # from a buffer to its shadow
    history_offset: I64
    watched_bytes: I64  # of the arena, where races can be found; 0 if they are not checked
    has_windows: I64
    rank: I64
    leader_offset: I64  # to the board of rank 0, whose GM the other ranks map after their own
    seed: I64
    skip_invalidate: I64
    skip_simt_context: I64
    hang_like_hardware: I64
    warp_size: I64
    simt_stack_size: I64
    print_ring_bytes: I64
    ub_bytes: I64
    l1_bytes: I64
    l0a_bytes: I64
    l0b_bytes: I64
    l0c_bytes: I64
    runs_offset: I64  # of `run_limit` `CoreRun`s in GM, or 0 without a trace
    run_limit: I64
    aicpu_code: Annotated[Callable, Inline()]
    worker_code: Annotated[Callable, Inline()]
    # Set by the supervisor.
    aicpu_pid: I64
    runners: I64  # the address of the records for `pl.native` kernels
    lost: Shared
    # The host asks for `on_request` by setting this to `submitted` + 1, and the AICPU clears it.
    snapshot_wanted: Shared
    found_mark: I64  # the answer to the last HOST_ACCESS that asked for one
    manual_until: Shared  # the value of `submitted` when a manual scope last ended, leaving none
    run_count: Annotated[Shared, OWN_LINE]  # those past the limit too
    # The host's side of the submission ring.
    submitted: Annotated[Shared, OWN_LINE]
    host_cpu: Annotated[Shared, OWN_LINE]  # while it is busy submitting; see `aicpu.placement`
    wake_host_at: Annotated[Shared, OWN_LINE]  # a value of `retired`, or NEVER
    # The AICPU's side. Tasks retire in order, so every task below `retired` is over.
    retired: Annotated[Shared, OWN_LINE]
    retired_bytes: Shared
    failure_count: Shared
    edge_count: Annotated[I64, OWN_LINE]
    # See `runtime.aicpu.watching`.
    tracing: Annotated[Shared, OWN_LINE]
    used_windows: Shared  # since the host last waited for the whole group
    spreads: Shared  # the value of `History.spreads` whose losses have been marked
    doubted: Shared  # what the host reads may prove racy until `retired` reaches this

    host_bell: Annotated[Doorbell, Inline(), OWN_LINE]
    aicpu_bell: Annotated[Doorbell, Inline()]
    # Rank 0 holds every rank's, so that a core can wake the workers of another chip.
    worker_bells: Annotated[Array[Doorbell], Inline(MAX_RANKS * MAX_WORKERS), OWN_LINE]
    cores: Annotated[Array[CoreStatus], Inline(MAX_CLUSTERS * CORES_PER_CLUSTER), OWN_LINE]
    links: Annotated[Array[Link], Inline(MAX_WORKERS)]
    on_request: Annotated[Snapshot, Inline(), OWN_LINE]
    at_timeout: Annotated[Snapshot, Inline()]
    buffers: Annotated[Array[Buffer], Inline(MAX_BUFFERS)]
    callables: Annotated[Array[Callable], Inline(MAX_CALLABLES)]
    # One for each place in the task window, since several threads may be waiting.
    grants: Annotated[Array[Grant], Inline(MAX_TASK_WINDOW)]
    failures: Annotated[Array[Failure], Inline(FAILURE_SLOTS)]
    # A record that starts near the ring's end runs on past it, and is never split.
    ring: Annotated[
        Array[U8], Inline(MAX_TASK_WINDOW * RING_BYTES_PER_TASK + MAX_SUBMISSION_BYTES), OWN_LINE
    ]
