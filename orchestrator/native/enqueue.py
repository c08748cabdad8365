"""The host's native code: writing a task into the ring, and waiting for the AICPU.

`enqueue` is a CPython built-in function. It holds the GIL and runs no Python code while a record is
half written, so threads, signal handlers and finalisers can never interleave with it.
"""

from orchestrator.native import (
    buffers,  # noqa: F401  (for its exports)
    formatting,  # noqa: F401  (for its export)
)
from orchestrator.native import cpython as py
from orchestrator.native.cpython import borrowed, type_of
from orchestrator.native.journalling import note_submission
from orchestrator.native.layouts import (
    ANY,
    BOOL,
    CONST,
    FLOAT,
    NUMBER,
    TASK_ID_BITS,
    TENSOR,
    Guard,
    LaunchState,
    Variant,
)
from orchestrator.native.matching import (
    captures_hold,
    first_candidate,
    first_group,
    key_of,
    same,
    view_of,
)
from runtime.board import (
    BUFFER_INDEX_BITS,
    MAX_AFTER,
    NO_BLOCK,
    NO_CPU,
    Board,
    Submission,
    TensorArgument,
)
from runtime.limits import MAX_BLOCKS, MAX_THREADS
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, at, field_address, on_stack, words_at
from runtime.native.submissions import after_of, scalars_of, shape_of, tensors_of
from runtime.native.system import (
    atomic_min,
    float32_bits,
    full_fence,
    prefetch,
    process_word,
    sched_getcpu,
)
from runtime.native.waiting import SPIN_NS, Patience, rest, ring, wake_workers
from runtime.records import CACHE_LINE, I32, I64, Array, Record, Shared, record

_AHEAD_BYTES = 512
_STREAM_TASKS = 256  # the host says on which CPU it is this often


@record
class _SharedWord(Record):
    value: Shared


@export
def enqueue(state_address: int, call: Array[I64], count: int) -> int:
    """`enqueue(kernel, args, frame, blocks, sync_start, after, when, threads)`

    Returns the task's handle; False if the ring is full; None if no variant accepts the call.
    """
    state = at(LaunchState, py.PyLong_AsLong(state_address))
    kernel, args, frame = call[0], call[1], call[2]
    group = first_group(state, kernel)
    while group:
        variant = first_candidate(state, group, args)
        while variant:
            # Reading a captured attribute may run Python code, so it comes before anything else.
            counted = variant.required <= py.PyTuple_Size(args) <= variant.guard_count
            if counted and captures_hold(state, variant):
                if not _has_room(state):
                    return py.new_reference(state.false)
                submission = at(Submission, state.ring + (state.submitted_bytes & state.ring_mask))
                if _write_arguments(state, submission, variant, args, call[6]):
                    blocks = _write_shape(state, submission, variant, call[3], call[7])
                    if not _write_options(state, submission, variant, blocks, call[4], call[5]):
                        py.PyErr_Clear()
                        return py.new_reference(state.none)
                    _write_site(state, submission, frame)
                    return _publish(state, submission)
            variant = variant.next_alike
        group = group.next_group
    py.PyErr_Clear()
    return py.new_reference(state.none)


@export
def wait_until(board: Board, retired: int, access: int, sleep_ns: int) -> int:
    """Wait for the watermark, or for a host access to be granted. Sleeps at most once.

    Returns 0 on giving up, so that Python can handle signals and look for a lost device.
    """
    patience = on_stack(Patience)
    crowded_until = words_at(process_word())  # remembered from one wait to the next
    patience.spin_until, patience.ticket, patience.crowded_until = 0, 0, crowded_until[0]
    if board.host_cpu != NO_CPU:
        board.host_cpu = NO_CPU
    slept, grant = False, board.grants[access % board.task_window]
    while True:
        if patience.ticket:
            atomic_min(field_address(board, "wake_host_at"), retired)
            full_fence()
        arrived = board.retired >= retired or grant.through > access
        if arrived or slept or board.lost:
            crowded_until[0] = patience.crowded_until
            return arrived
        slept = rest(patience, board.host_bell, SPIN_NS, sleep_ns)


@export
def wake_own_workers(board: Board) -> None:
    wake_workers(board, board.rank)


@export
def request_snapshot(board: Board) -> None:
    board.snapshot_wanted = board.submitted + 1
    ring(board.aicpu_bell)


@export
def load_acquire(address: int) -> int:
    return at(_SharedWord, address).value


@export
def store_release(address: int, value: int) -> None:
    at(_SharedWord, address).value = value


@native
def _has_room(state: LaunchState) -> bool:
    if not state.open or state.diverted or state.board.lost:
        return False
    return state.submitted < state.task_limit and state.submitted_bytes <= state.byte_limit


@native
def _write_arguments(
    state: LaunchState, submission: Submission, variant: Variant, args: int, when: int
) -> bool:
    submission.has_predicate = when != state.none
    submission.tensor_count = variant.tensor_count + submission.has_predicate
    submission.scalar_count = variant.scalar_count
    if submission.has_predicate:
        predicate = tensors_of(submission)[variant.tensor_count]
        if not _write_tensor(state, predicate, state.predicate, when):
            return False
    tensors, scalars, given = 0, 0, py.PyTuple_Size(args)
    for index in range(variant.guard_count):
        guard = variant.guards[index]
        value = py.PyTuple_GetItem(args, index) if index < given else guard.default
        if guard.kind == TENSOR:
            accepted = _write_tensor(state, tensors_of(submission)[tensors], guard, value)
            tensors += 1
        elif guard.kind == CONST:
            accepted = same(state, value, guard.constant)
        else:
            accepted = _write_scalar(state, scalars_of(submission), scalars, guard, value)
            scalars += 1
        if not accepted:
            return False
    return True


@native
def _write_tensor(state: LaunchState, tensor: TensorArgument, guard: Guard, value: int) -> bool:
    if type_of(value) != state.tensor_type:
        return False
    key, view = key_of(state, value), view_of(state, value)
    index = key & ((1 << BUFFER_INDEX_BITS) - 1)
    buffer = state.board.buffers[index]
    rank = max(view.rank, 1)  # a single element travels as one of shape (1,)
    # Keys are never reused, so this refuses ended scopes and other devices' tensors alike.
    if buffer.key != key or guard.dtype not in (ANY, buffer.dtype) or guard.rank not in (ANY, rank):
        return False
    for axis in range(rank):
        size = view.shape[axis] if view.rank else 1
        if guard.shape[axis] not in (ANY, size):
            return False
        tensor.shape[axis] = size
        tensor.strides[axis] = view.strides[axis] >> buffer.item_shift if size > 1 else 1
    tensor.origin = (view.data - address_of(state.board) - buffer.offset) >> buffer.item_shift
    tensor.buffer, tensor.access, tensor.rank = index, guard.access, rank
    return True


@native
def _write_scalar(
    state: LaunchState, scalars: Array[I64], index: int, guard: Guard, value: int
) -> bool:
    if guard.kind == BOOL:
        scalars[index] = value == state.true
        return value in (state.true, state.false)
    is_float = guard.kind == FLOAT or (
        guard.kind == NUMBER and py.PySet_Contains(state.int_types, type_of(value)) != 1
    )
    types = state.float_types if is_float else state.int_types
    if py.PySet_Contains(types, type_of(value)) != 1:
        return False
    if is_float:
        scalars[index] = float32_bits(py.PyFloat_AsDouble(value))
    else:
        scalars[index] = py.PyLong_AsLong(value)
    if py.PyErr_Occurred():  # too large
        py.PyErr_Clear()
        return False
    return True


@native
def _write_shape(
    state: LaunchState, submission: Submission, variant: Variant, blocks: int, threads: int
) -> int:
    """Returns the number of blocks, or 0 to decline."""
    submission.has_shape = variant.is_simt
    if not variant.is_simt:
        plain = type_of(blocks) == state.int_type and threads == state.none
        return py.PyLong_AsLong(blocks) if plain else 0
    shape = shape_of(submission)
    if not 1 <= _write_extents(state, shape.threads, threads) <= MAX_THREADS:
        return 0
    return _write_extents(state, shape.blocks, blocks)


@native
def _write_extents(state: LaunchState, extents: Array[I32], value: int) -> int:
    """An int, or a tuple of up to three. Returns their product, or 0 to decline."""
    is_tuple = type_of(value) == state.tuple_type
    count = py.PyTuple_Size(value) if is_tuple else 1
    if not 1 <= count <= 3:
        return 0
    extents[1] = extents[2] = 1
    for axis in range(count):
        item = py.PyTuple_GetItem(value, axis) if is_tuple else value
        extent = py.PyLong_AsLong(item) if type_of(item) == state.int_type else 0
        if not 1 <= extent <= MAX_BLOCKS:
            return 0
        extents[axis] = extent
    return extents[0] * extents[1] * extents[2]


@native
def _write_options(
    state: LaunchState,
    submission: Submission,
    variant: Variant,
    block_count: int,
    sync_start: int,
    after: int,
) -> bool:
    if sync_start not in (state.true, state.false):
        return False
    if type_of(after) not in (state.tuple_type, state.list_type):
        return False
    after_count = py.PySequence_Size(after)
    together = variant.sync_start or sync_start == state.true
    most_blocks = variant.core_count if together else MAX_BLOCKS
    if not 1 <= block_count <= most_blocks or after_count > MAX_AFTER:
        return False
    for index in range(after_count):
        item = borrowed(py.PySequence_GetItem(after, index))
        if type_of(item) != state.task_type:
            return False
        task = py.PyLong_AsLong(item) - (state.serial << TASK_ID_BITS)
        if not 0 <= task < state.submitted:
            return False
        after_of(submission)[index] = task
    submission.callable, submission.blocks = variant.callable, block_count
    submission.sync_start, submission.after_count = together, after_count
    return True


@native
def _write_site(state: LaunchState, submission: Submission, frame: int) -> None:
    """Finding the line costs microseconds, so that is left until there is an error to report."""
    code = borrowed(py.PyFrame_GetCode(frame))
    if code != state.last_site_code:
        key = py.PyLong_FromLongLong(code)
        py.PyDict_SetItem(state.site_codes, key, code)
        py.Py_DecRef(key)
        state.last_site_code = code
    submission.site_code, submission.site_instruction = code, py.PyFrame_GetLasti(frame)


@native
def _manual_scope(state: LaunchState) -> int:
    """A manual scope must not take away the order of other threads' tasks."""
    if not state.open_manual_scopes:
        return 0
    scope = on_stack(_SharedWord)
    py.PyContextVar_Get(state.scope_variable, 0, address_of(scope))
    manual_id = py.PyObject_GetAttr(borrowed(scope.value), state.manual_id_name)
    return py.PyLong_AsLong(borrowed(manual_id))


@native
def _publish(state: LaunchState, submission: Submission) -> int:
    task = state.submitted
    size = address_of(after_of(submission)) + 8 * submission.after_count - address_of(submission)
    submission.id, submission.size = task, size + -size % CACHE_LINE
    submission.manual_scope, submission.failed_block = _manual_scope(state), NO_BLOCK
    submission.host_event = state.host_event
    submission.run_ns = submission.arrivals = submission.exits = 0
    state.submitted += 1
    state.submitted_bytes += submission.size
    if not state.recording:
        if state.journal:
            note_submission(state.journal, state.board, submission)
        state.board.submitted = state.submitted
        for ahead in range(0, submission.size, CACHE_LINE):  # or the bell's fence waits for them
            prefetch(state.ring + (state.submitted_bytes + _AHEAD_BYTES + ahead & state.ring_mask))
        if state.submitted % _STREAM_TASKS == 0:
            state.board.host_cpu = sched_getcpu()
    number = py.PyLong_FromLongLong(state.serial << TASK_ID_BITS | task)
    handle = py.PyObject_CallOneArg(state.task_type, number)
    py.Py_DecRef(number)
    if not state.recording:  # last, as by now the bell's fence has the fewest stores to wait for
        ring(state.board.aicpu_bell)
    return handle
