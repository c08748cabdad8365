"""What a core runs in place of a `pl.native` kernel: it hands the block to a runner, and waits.

It keeps its worker for as long as a compiled block may, so quick blocks run one after another on
one runner. Then it is suspended like any other core, and the next block gets another runner.
"""

from aicore_sim.abi import CORE_CONTEXT_SLOT, LOCAL_CONTEXT_SLOT, TensorDescriptor
from aicore_sim.core.runner_records import LOOK_SIGNAL, NOT_LOADED, OVERDUE, Runner, Runners
from aicore_sim.core.services import leave, stop
from aicore_sim.core.state import Core
from runtime.board import ABANDONED, CORES_PER_CLUSTER, NO_BLOCK, RUNNER_ENDED, SUSPENDED, WRITES
from runtime.native.functions import export, native
from runtime.native.pointers import (
    NULL,
    address_of,
    at,
    bytes_at,
    copy_record,
    field_address,
    on_stack,
    size_of,
)
from runtime.native.submissions import tensors_of
from runtime.native.system import atomic_add, full_fence, kill, memset, wall_ns
from runtime.native.waiting import SPIN_NS, Patience, rest, ring
from runtime.records import I64, Array, Record, record
from runtime.shadow_states import UNWRITTEN, WRITTEN

_KEEPS_WORKER_NS = 20_000_000
_LOADING_NS = 200_000_000  # as above, while the runner starts and loads the library
_NAP_NS = 5_000_000


@record
class Result(Record):
    """How a block ended. All is zero if its kernels returned."""

    known: I64
    abandoned: I64
    ending: I64
    ending_number: I64
    culprits: I64  # a bit for each seat


@export
def launch_native(args: Array[I64]) -> None:
    core = at(Core, args[CORE_CONTEXT_SLOT])
    places = core.worker.board.callables[core.submission.callable].places
    seat = core.context.place if places else 0
    result = at(Result, core.context.cluster) if places else on_stack(Result)
    if places >> seat > 1:  # a MIX block's last core to start acts for all of them
        while not result.known and core.submission.failed_block == NO_BLOCK:
            _suspend_until(core, field_address(result, "known"), 1)
    else:
        memset(address_of(result), 0, size_of(Result))
        _run_block(core, places or 1, result)
        if core.local.block_index == 0:  # if any block fails, failure marks replace these
            _count_outputs_as_written(core)
        result.known = True
    if result.culprits >> seat & 1:
        values = core.status.fault.values
        values[0], values[1] = result.ending, result.ending_number
        stop(core, RUNNER_ENDED)
    if result.abandoned or not result.known:
        stop(core, ABANDONED)


@native
def _run_block(core: Core, seats: int, result: Result) -> None:
    runner = _free_runner(core)
    runner.in_use = True
    while True:
        is_new = not runner.wanted or runner.ending != 0
        if is_new:
            _ask_for_process(core, runner)
        _hand_over(core, runner, seats)
        # Blocks that start together may wait for each other.
        if not (core.submission.sync_start and core.submission.blocks > 1):
            _wait_in_place(core, runner)
        if _is_running(runner):
            _wait_suspended(core, runner, result)
        # If an old runner died before any kernel was called, it may be no fault of this task's.
        if is_new or runner.begun_ns or not runner.wanted:
            break
    if runner.unfinished and not result.abandoned:
        _explain(runner, result)
    runner.in_use = False


@native
def _free_runner(core: Core) -> Runner:
    """The worker has as many as it has cores, so there always is one."""
    board = core.worker.board
    first_cluster = core.index // CORES_PER_CLUSTER % board.workers
    for cluster in range(first_cluster, board.clusters, board.workers):
        for index in range(cluster * CORES_PER_CLUSTER, (cluster + 1) * CORES_PER_CLUSTER):
            runner = at(Runners, board.runners).all[index]
            if not runner.in_use:
                return runner
    return NULL


@native
def _ask_for_process(core: Core, runner: Runner) -> None:
    runner.ending = runner.culprits = runner.not_loaded = 0
    for place in range(CORES_PER_CLUSTER):
        runner.seats[place].busy = False
    runner.worker_bell, runner.wanted = core.worker.bell, True
    runner.starts += 1
    _call_supervisor(core)


@native
def _hand_over(core: Core, runner: Runner, seats: int) -> None:
    submission = core.submission
    tensors = submission.tensor_count - submission.has_predicate
    callable_ = core.worker.board.callables[submission.callable]
    runner.callable, runner.unfinished = submission.callable, callable_.cores_per_block
    runner.begun_ns = runner.charged_ns = runner.news = 0
    runner.blocks += 1
    runner.tensor_count = tensors
    for index in range(tensors):
        copy_record(runner.tensors[index], core.tensors[index])
    for place in range(CORES_PER_CLUSTER):
        if not seats >> place & 1:
            continue
        seat = runner.seats[place]
        for index in range(tensors):
            seat.args[index] = address_of(runner.tensors[index])
        for index in range(tensors, LOCAL_CONTEXT_SLOT):
            seat.args[index] = core.args[index] * (index < tensors + submission.scalar_count)
        seat.args[LOCAL_CONTEXT_SLOT] = address_of(seat.local)
        seat.args[CORE_CONTEXT_SLOT] = address_of(seat.context)
        copy_record(seat.local, core.local)
        seat.context.aiv_lane = max(place - 1, 0) if callable_.places else core.context.aiv_lane
        seat.busy = True
        ring(seat.bell)


@native
def _is_running(runner: Runner) -> bool:
    return runner.unfinished != 0 and not runner.ending


@native
def _wait_in_place(core: Core, runner: Runner) -> None:
    patience, started = on_stack(Patience), wall_ns()
    patience.spin_until = patience.ticket = 0
    patience.crowded_until = runner.crowded_until
    while _is_running(runner):
        if rest(patience, core.worker.bell, SPIN_NS, _NAP_NS):
            begun = runner.begun_ns
            if wall_ns() > (begun + _KEEPS_WORKER_NS if begun else started + _LOADING_NS):
                break
    runner.crowded_until = patience.crowded_until


@native
def _wait_suspended(core: Core, runner: Runner, result: Result) -> None:
    """Even a hopeless block is waited for: until its runner is gone, it may still write to GM."""
    board, submission = core.worker.board, core.submission
    runner.watched_task = address_of(submission)
    full_fence()
    if not at(Runners, board.runners).watching:
        _call_supervisor(core)
    while True:
        news = runner.news
        if not _is_running(runner):
            break
        charged = runner.charged_ns
        atomic_add(field_address(runner, "charged_ns"), -charged)
        spent = atomic_add(field_address(submission, "run_ns"), charged) + charged
        failed = submission.failed_block != NO_BLOCK
        if runner.wanted and (failed or 0 < board.timeout_ns < spent):
            result.abandoned, runner.wanted = failed, False
            _call_supervisor(core)
        _suspend_until(core, field_address(runner, "news"), news + 1)
    runner.watched_task = 0
    # If the kernel returned just as it was condemned, the record is not free until the kill.
    while not runner.wanted:
        news = runner.news
        if runner.ending:
            break
        _suspend_until(core, field_address(runner, "news"), news + 1)


@native
def _suspend_until(core: Core, counter: int, at_least: int) -> None:
    """Or until the task fails. To the host the core is running, so this is never a deadlock."""
    core.status.wait_number += 1
    core.awaited_counter, core.awaited_count = counter, at_least
    leave(core, SUSPENDED)
    core.awaited_counter = 0


@native
def _call_supervisor(core: Core) -> None:
    kill(at(Runners, core.worker.board.runners).supervisor_pid, LOOK_SIGNAL)


@native
def _explain(runner: Runner, result: Result) -> None:
    result.ending, result.ending_number = runner.ending, runner.ending_number
    if runner.not_loaded:
        result.ending = NOT_LOADED
    elif not runner.wanted:
        result.ending = OVERDUE
    result.culprits = runner.culprits
    if not result.culprits:
        for place in range(CORES_PER_CLUSTER):
            result.culprits |= runner.seats[place].busy << place
    # Whatever the kernel has overwritten, some core must report the failure.
    result.culprits = result.culprits or -1


@native
def _count_outputs_as_written(core: Core) -> None:
    submission = core.submission
    for index in range(submission.tensor_count - submission.has_predicate):
        tensor = core.tensors[index]
        if tensor.shadow and tensors_of(submission)[index].access & WRITES:
            _mark_written(tensor)


@native
def _mark_written(tensor: TensorDescriptor) -> None:
    outer, width = tensor.rank, 1
    while outer and (tensor.strides[outer - 1] == width or tensor.shape[outer - 1] == 1):
        outer -= 1
        width *= tensor.shape[outer]
    runs = 1
    for axis in range(outer):
        runs *= tensor.shape[axis]
    new = 0
    for run in range(runs):
        start, remaining = tensor.shadow + tensor.origin, run
        for axis in range(outer - 1, -1, -1):
            start += remaining % tensor.shape[axis] * tensor.strides[axis]
            remaining //= tensor.shape[axis]
        shadow = bytes_at(start)
        for element in range(width):
            new += shadow[element] == UNWRITTEN
            shadow[element] = WRITTEN
    tensor.newly_written = new
