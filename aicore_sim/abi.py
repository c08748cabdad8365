"""What a core and the kernel that it calls agree on.

A kernel is `void kernel_entry(int64_t *args)`, as in simpler. `args` holds a pointer to a
`TensorDescriptor` for each tensor, then the scalars (an integer by value, a float as its float32
bits), and the two contexts in the last slots. Our own fields sit where simpler's records have
padding, or after their end.
"""

from typing import Annotated

from aicore_sim import hazard_abi
from runtime.limits import FAULT_VALUES, MAX_RANK, MAX_TENSORS
from runtime.records import (
    CACHE_LINE,
    I32,
    I64,
    OWN_LINE,
    U8,
    U32,
    Array,
    Inline,
    Record,
    Shared,
    record,
)

KERNEL_ENTRY = "kernel_entry"
ARG_SLOTS = 50
LOCAL_CONTEXT_SLOT = 48
CORE_CONTEXT_SLOT = 49

SCRATCH_BYTES = 4 << 20
MARGIN_BYTES = 4096  # on each side of UB, for the lanes of a warp's vector that are not active
STACK_BYTES = 8 << 20
CLUSTER_BYTES = 4 << 20
CLUSTER_COUNTER_BYTES = 512

# The core's services, which kernels call by name. Each takes the `CoreContext` and then the int64
# arguments listed, and returns nothing. A `site` is an index into `CompiledKernel.sites`.
FAIL = "core_fail"  # (site): a check failed, with `fault_values` filled in. Never returns.
POLL = "core_poll"  # (site): `attention` was set. Others may run meanwhile; may never return.
SYNC_ALL = "core_sync_all"  # (site): wait for every block of the task. Leaves the cache alone.
# (log2 of an element's bytes, rows, columns, then for the target and for the source: its address,
# bytes down, bytes across)
COPY_BLOCK = "core_copy_block"
# For a block of a tensor that has a shadow. Each ends with (the `TensorDescriptor`, the first
# element's offset in its buffer, rows, columns, elements down, elements across).
REQUIRE_WRITTEN = "core_require_written"  # (site, ...): FAIL with an unwritten element's index.
MARK_WRITTEN = "core_mark_written"
CACHE_FILL = "core_cache_fill"  # (address): bring in this line, evicting the one in its slot.
CACHE_WRITE_BACK = "core_cache_write_back"  # (): dirty bytes reach GM; the lines stay cached.
CACHE_INVALIDATE = "core_cache_invalidate"  # (): write back, then forget every line.
# (site, address, at_least): wait until the int32 at the address is at least this, with acquire
# ordering. The site's template and `fault_values` say what is awaited, in case it never comes.
WAIT_IN_CLUSTER = "core_wait_in_cluster"  # for a counter in `CoreContext.cluster`
WAIT_FOR_SIGNAL = "core_wait_for_signal"  # for a counter in GM
WAKE_RANK = "core_wake_rank"  # (rank): a counter of that chip, or of this one if -1, was raised.
HANG = "core_hang"  # (site): FAIL, for a mistake on which the chip hangs. Never returns.
PRINT = "core_print"  # (offset of the format, thread, number of values, their address)
RUN_WARPS = "core_run_warps"  # (function, is checked): call `function(args)` once for each warp.
SYNC_THREADS = "core_sync_threads"  # (site): this warp waits for the block's others.
POLL_WARP = "core_poll_warp"  # (site): POLL, which may also let the block's other warps run.
SPIN_WARP = "core_spin_warp"  # (site): a loop has used an atomic's result, perhaps to wait.
# For the checks between cores, while `CoreContext.watched` asks for them.
LOG_ELEMENT = "core_log_element"  # (tag, address, the bits written)
# (tag, address, rows, columns, elements down, elements across, address of the values, their pitch)
LOG_TILE = "core_log_tile"
LOG_LANES = "core_log_lanes"  # (tag, buffer, a `WarpAccess`)
RELEASE = "core_release"  # (tag, counter, amount): the kernel then adds it, and calls UNLOCK.
UNLOCK = "core_unlock"
ACQUIRE = "core_acquire"  # (tag, counter, at_least): after a wait. A FIFO's tag is 0.
BEFORE_ATOMICS = "core_before_atomics"  # the same, in place of LOG_LANES
AFTER_ATOMICS = "core_after_atomics"  # the same
FENCE = "core_fence"  # (): later atomics pass on what the block has done so far.
# For the checks within a SIMT block.
CHECK_LANES = "core_check_lanes"  # (tag, buffer or array, a `WarpAccess`): before that access.
MEET = "core_meet"  # (lanes, the warp's other lanes, is a fence): these lanes act together.
STALL_WARP = "core_stall_warp"  # (): this warp is about to fail. The others go as far as they can.
SERVICES = (
    CHECK_LANES,
    MEET,
    STALL_WARP,
    LOG_ELEMENT,
    LOG_TILE,
    LOG_LANES,
    RELEASE,
    UNLOCK,
    ACQUIRE,
    BEFORE_ATOMICS,
    AFTER_ATOMICS,
    FENCE,
    FAIL,
    POLL,
    SYNC_ALL,
    COPY_BLOCK,
    REQUIRE_WRITTEN,
    MARK_WRITTEN,
    CACHE_FILL,
    CACHE_WRITE_BACK,
    CACHE_INVALIDATE,
    WAIT_IN_CLUSTER,
    WAIT_FOR_SIGNAL,
    WAKE_RANK,
    HANG,
    PRINT,
    RUN_WARPS,
    SYNC_THREADS,
    POLL_WARP,
    SPIN_WARP,
    *hazard_abi.SERVICES,
)

# The functions of the C library that SIMT code may call, each for one float32 at a time.
MATHS_SYMBOLS = (
    *("sinf", "cosf", "tanf", "asinf", "acosf", "atanf", "atan2f", "hypotf"),
    *("sinhf", "coshf", "tanhf", "asinhf", "acoshf", "atanhf", "erff", "erfcf", "lgammaf"),
    *("exp2f", "expm1f", "logf", "log2f", "log10f", "log1pf", "powf", "cbrtf", "fmodf"),
    "copysignf",
)

# A tag describes an access: `Access.kind`, three flags, log2 of an element's bytes, the tensor's
# slot and the site.
TAG_KIND, TAG_LOGGED, TAG_SHARES_LINE, TAG_ACQUIRES = 3, 4, 8, 16
TAG_IN_UB = TAG_SHARES_LINE  # in its place for a thread, which has no data cache
TAG_HEEDED = TAG_SHARES_LINE  # for BEFORE_ATOMICS: the kernel uses an atomic's result on its tensor
TAG_BY_LANE = TAG_ACQUIRES  # in its place in the log, for a `LaneList`
TAG_SHIFT_AT, TAG_SLOT_AT, TAG_SITE_AT = 5, 7, 12
WATCHED = 1 << MAX_TENSORS
OPEN_RUNS = 32

# The alignment of code in GM.
SIMD_ALIGNMENT, SIMT_ALIGNMENT = 4, 16

# The data cache is direct-mapped. The slot of line `address // CACHE_LINE` is the top bits of
# `line * CACHE_HASH`, so that tensors a power of two apart do not collide at every access.
CACHE_HASH = 0x61C8864680B583EB  # 2^64 over the golden ratio squared
CACHE_SLOT_BITS = 9
CACHE_SLOTS = 1 << CACHE_SLOT_BITS


@record
class TensorDescriptor(Record):
    """A view of a buffer. Each core has its own copy."""

    address: Annotated[I64, OWN_LINE]  # of the buffer, which is 64-byte aligned
    buffer_bytes: I64
    creator: I64
    origin: I64  # the view's first element, counted from `address`
    version: I32
    rank: U32
    dtype: U8
    manual_dependency: U8
    contiguous: U8
    address_space: U8
    shape: Annotated[Array[U32], Inline(MAX_RANK)]
    extent: I64
    strides: Annotated[Array[U32], Inline(MAX_RANK)]  # in elements
    # Zero if every element is written. Else the address of one byte per element of the buffer
    # (`runtime.shadow_states`), which a store sets to WRITTEN whatever `checks` is.
    shadow: I64
    # The kernel adds the number of shadow bytes that it changed. Too many is harmless, as the
    # core counts again before it drops the shadow.
    newly_written: I64
    # Of a group's window: rank r's copy is at `address + (r - peer_rank) * peer_stride`, and has
    # no shadow. Any other buffer has a `peer_count` of 0.
    peer_stride: I64
    peer_rank: I32
    peer_count: I32


@record
class LocalContext(Record):
    block_index: I32
    block_count: I32
    deferred_completion: Annotated[Array[I64], Inline(4)]
    task_token: I64


@record
class DataCache(Record):
    """A core's private view of GM for scalar accesses. Nothing keeps it coherent."""

    data: Annotated[Array[U8], Inline(CACHE_SLOTS * CACHE_LINE), OWN_LINE]
    tags: Annotated[Array[I64], Inline(CACHE_SLOTS)]  # the line in each slot, or 0
    dirty: Annotated[Array[I64], Inline(CACHE_SLOTS)]  # bit n: a store changed byte n
    used_slots: Annotated[Array[I32], Inline(CACHE_SLOTS)]
    used_count: I64


@record
class SimtContext(Record):
    """Set up by the SIMT launch path alone. Arrays go by x, y and z."""

    threads: I64  # in the block; 0 if there is no context
    block_dim: Annotated[Array[I64], Inline(3)]
    grid_dim: Annotated[Array[I64], Inline(3)]
    block_idx: Annotated[Array[I64], Inline(3)]
    thread_idx: Array[I32]  # MAX_THREADS values of x, then as many of y, and of z
    # Of the warp that is starting.
    first_thread: I64
    stack_base: I64  # its threads' stacks, interleaved element by element
    host_stack_limit: I64  # no recursive call may start below this real stack address


@record
class WarpAccess(Record):
    offsets: Annotated[Array[U32], Inline(64)]  # of each lane's element
    values: Annotated[Array[U8], Inline(64 * 8)]  # that a write stores, one after another
    bits: Annotated[Array[I64], Inline(64)]  # the same as words, for CHECK_LANES alone
    # A bit for each lane that is active; that has the element after the previous lane's; that has
    # the same element and bits as the previous lane.
    lanes: I64
    follows: I64
    repeats: I64


@record
class ThreadRace(Record):
    """The fault values of a race within a block. The other access is the one that ran first."""

    other_site: I32
    other_kind: I32
    other_thread: I32
    thread: I32
    other_bits: I64
    bits: I64
    tag: I64
    offset: I64  # from the view's first element
    strides: Annotated[Array[U32], Inline(MAX_RANK)]  # of a tensor; 0 on an axis of one element


@record
class Run(Record):
    """Consecutive bytes that one site has touched. A write's values follow."""

    tag: I64
    start: I64
    stop: I64
    room: I64  # for values, and a spare word


@record
class CoreContext(Record):
    aiv_lane: I32
    dma_workspaces: Annotated[Array[I64], Inline(2)]
    # Page-aligned on-chip memories, holding whatever the last kernel left there.
    ub: I64
    l1: I64
    l0a: I64
    l0b: I64
    l0c: I64
    scratch: I64  # SCRATCH_BYTES that the chip does not have, for the simulator's own use
    place: I64  # in its cluster: 0 for the AIC, 1 and 2 for the AIVs
    # CLUSTER_BYTES that the cluster's cores share, for FIFOs. They take turns on one thread. The
    # first CLUSTER_COUNTER_BYTES are zero when a block of a MIX task starts.
    cluster: I64
    cache: DataCache
    hazards: hazard_abi.Hazards
    attention: Shared  # loop back-edges and recursive calls test this, and call POLL if set
    fault_values: Annotated[Array[I64], Inline(FAULT_VALUES)]
    watched: I64  # WATCHED if the task is, and a bit for each tensor whose accesses are logged
    kept_in_gm: I64  # see `runtime.history.Watch`. Logging a store to one of those makes it too.
    # By site: the address of the latest `Run` in the core's log, or 0. A kernel may extend it.
    open_runs: Annotated[Array[I64], Inline(OPEN_RUNS)]
    simt: Annotated[SimtContext, Inline()]
