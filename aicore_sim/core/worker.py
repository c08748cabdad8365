"""A worker's dispatch loop. For each token: invalidate, ACK, call the kernel, FIN."""

from aicore_sim.abi import (
    CLUSTER_BYTES,
    CLUSTER_COUNTER_BYTES,
    CORE_CONTEXT_SLOT,
    LOCAL_CONTEXT_SLOT,
    MARGIN_BYTES,
    SCRATCH_BYTES,
    STACK_BYTES,
    DataCache,
)
from aicore_sim.core import (  # noqa: F401  (for their exports)
    cached_lines,
    lane_log,
    printing,
    proxy,
    runner,
    simt_launch,
    thread_atomics,
    thread_races,
    transfers,
    unwritten,
)
from aicore_sim.core.access_log import begin_log, end_log
from aicore_sim.core.arguments import count_new_writes, gather_arguments
from aicore_sim.core.data_cache import core_cache_invalidate
from aicore_sim.core.fibers import fiber_start, fiber_switch, new_stack
from aicore_sim.core.state import Core, Worker
from aicore_sim.core.waits import can_resume, count_arrivals, note_if_stuck
from aicore_sim.hazard_abi import Hazards
from runtime.board import (
    ABANDONED,
    CHEAP_NS,
    CORES_PER_CLUSTER,
    FINISHED,
    NO_SITE,
    QUEUE_NS,
    REPORT_SLOTS,
    RESERVED,
    RING_AHEAD,
    SUSPENDED,
    TOKEN_SLOTS,
    Board,
    CoreRun,
    Token,
)
from runtime.native.functions import export, native
from runtime.native.pointers import NULL, address_of, at, field_address, size_of, words_at
from runtime.native.system import (
    allocate,
    atomic_add,
    call_pointer,
    cpu_ns,
    getpid,
    memset,
    prefetch,
    prefetch_to_read,
    process_word,
    reserve_pages,
    wall_ns,
)
from runtime.native.waiting import (
    LONG_SLEEP_NS,
    SPIN_NS,
    Patience,
    found_work,
    rest,
    ring,
    wake_workers,
    worker_bell,
)
from runtime.races import host  # noqa: F401  (for its export)
from runtime.races.events import watch_at
from runtime.records import I64, Array

_TIMED_EVERY = 16  # of cheap blocks; reading the clock costs as much as running one
_ANNOUNCE_NS = QUEUE_NS // 4
_LONGEST_SAMPLE_NS = 1_000_000_000


@export
def worker_main(board: Board, index: int, entries: Array[I64], load: int) -> None:
    """Serve for ever. `load(callable)` fills in `entries[callable]`."""
    worker = at(Worker, reserve_pages(size_of(Worker)))
    link = board.links[index]
    worker.board, worker.link, worker.entries, worker.load = board, link, entries, load
    worker.bell, worker.pid = worker_bell(board, board.rank, index), getpid()
    patience = at(Patience, allocate(size_of(Patience)))
    while link.recoveries != link.deaths:
        rest(patience, worker.bell, 0, LONG_SLEEP_NS)
    worker.epoch, worker.taken, worker.reported = link.epoch, link.taken, link.reported
    worker.last_tick_ns = cpu_ns()
    words_at(process_word())[0] = address_of(worker)
    found_work(patience)
    while True:
        busy = _take_tokens(worker)
        busy |= _resume_cores(worker)
        if worker.has_arrivals:
            count_arrivals(worker)
        if busy:
            found_work(patience)
        else:
            if worker.bell.has_waiters != (worker.suspended_count != 0):
                worker.bell.has_waiters = worker.suspended_count != 0
            rest(patience, worker.bell, SPIN_NS, LONG_SLEEP_NS)


@native
def _take_tokens(worker: Worker) -> bool:
    link = worker.link
    issued = link.issued
    if worker.taken == issued:
        return False
    unannounced_ns = -1  # the estimated work since the first report that has not been rung for
    while worker.taken != issued:
        token = link.tokens[worker.taken % TOKEN_SLOTS]
        if worker.taken + RING_AHEAD < issued:
            prefetch_to_read(address_of(link.tokens[(worker.taken + RING_AHEAD) % TOKEN_SLOTS]))
            prefetch(address_of(link.reports[(worker.reported + RING_AHEAD) % REPORT_SLOTS]))
        if token.epoch == worker.epoch or token.epoch == RESERVED:
            # Ringing costs a fence, and often a wake-up, so a run of short blocks rings once.
            if unannounced_ns >= 0:
                unannounced_ns += QUEUE_NS if token.epoch == RESERVED else token.charge_ns
                if unannounced_ns > _ANNOUNCE_NS:
                    ring(worker.board.aicpu_bell)
            _start_block(worker, token)
        else:
            _acknowledge(worker)
        if not 0 <= unannounced_ns <= _ANNOUNCE_NS:
            unannounced_ns = 0
    ring(worker.board.aicpu_bell)
    return True


@native
def _acknowledge(worker: Worker) -> None:
    worker.taken += 1
    worker.link.taken = worker.taken


@native
def _start_block(worker: Worker, token: Token) -> None:
    board, submission, core = worker.board, token.submission, worker.cores[token.core]
    number, block, charge_ns = worker.taken, token.block, token.charge_ns
    watch = token.watch
    if not core.stack_top:
        _power_on(worker, core, token.core)
    core.submission, core.held = submission, token.epoch == RESERVED
    core.node, core.task = token.node, token.task
    core.ticks = core.barriers_passed = core.is_uncounted = 0
    if core.held:
        places = board.callables[submission.callable].places
        if places & -places == 1 << core.context.place:  # a MIX block's first core
            memset(core.context.cluster, 0, CLUSTER_COUNTER_BYTES)
    core.status.fault.block, core.status.fault.site = block, NO_SITE
    core.status.submission = address_of(submission) - address_of(board)
    if not board.skip_invalidate:
        core_cache_invalidate(core.context)
    _acknowledge(worker)

    timed = charge_ns != 0 or number % _TIMED_EVERY == 0
    measured_ns = 0
    if submission.failed_block < block and not (watch and watch_at(board, watch).runs_on):
        core.outcome = ABANDONED
    else:
        if not worker.entries[submission.callable]:
            call_pointer(worker.load, submission.callable)
        gather_arguments(core, block)
        if watch:
            begin_log(core, watch)
        if board.runs_offset:
            _begin_run(board, core, block)
        started = wall_ns() if timed else 0
        core.outcome = FINISHED
        worker.running = address_of(core)
        fiber_start(
            field_address(worker, "stack_pointer"),
            core.stack_top,
            worker.entries[submission.callable],
            address_of(core.args),
        )
        worker.running = 0
        if timed:
            measured_ns = min(wall_ns() - started + 1, _LONGEST_SAMPLE_NS)
    _conclude(worker, core, number, charge_ns, measured_ns)


@native
def _begin_run(board: Board, core: Core, block: int) -> None:
    number = atomic_add(field_address(board, "run_count"), 1)
    if number < board.run_limit:
        run = core.run = at(
            CoreRun, address_of(board) + board.runs_offset + number * size_of(CoreRun)
        )
        run.task, run.step, run.block, run.core = core.task, core.submission.id, block, core.index
        run.started_ns = wall_ns()


@native
def _resume_cores(worker: Worker) -> bool:
    """Give each suspended core a turn, until new tokens arrive. Returns whether any ran."""
    ran = False
    for _ in range(worker.suspended_count):
        core = worker.first_suspended
        worker.first_suspended = core.next_suspended
        worker.suspended_count -= 1
        if not can_resume(core):
            note_if_stuck(core)
            _suspend(worker, core)
            continue
        worker.link.turns += 1
        worker.running = address_of(core)
        fiber_switch(field_address(worker, "stack_pointer"), core.stack_pointer)
        worker.running = 0
        _conclude(worker, core, 0, 0, 0)
        if core.outcome != SUSPENDED:
            ring(worker.board.aicpu_bell)
        ran = True
        if worker.link.issued != worker.taken:
            break
    return ran


@native
def _suspend(worker: Worker, core: Core) -> None:
    core.next_suspended = NULL
    if worker.suspended_count:
        worker.last_suspended.next_suspended = core
    else:
        worker.first_suspended = core
    worker.last_suspended = core
    worker.suspended_count += 1


@native
def _conclude(worker: Worker, core: Core, token: int, charge_ns: int, measured_ns: int) -> None:
    """The core has left its kernel: tell the AICPU whatever it does not know."""
    link, submission, outcome, was_held = worker.link, core.submission, core.outcome, core.held
    if outcome == SUSPENDED:
        _suspend(worker, core)
        if was_held:
            return
        core.held = True
    else:
        if core.run:
            core.run.outcome = outcome
            core.run.ended_ns, core.run = wall_ns(), NULL
        count_new_writes(core)
        if core.context.watched:
            end_log(core)
        core.status.submission = 0
        if submission.sync_start and outcome == FINISHED:
            atomic_add(field_address(submission, "exits"), 1)
            wake_workers(worker.board, worker.board.rank)
    report = link.reports[worker.reported % REPORT_SLOTS]
    report.node, report.core, report.outcome = core.node, core.index, outcome
    report.token = -1 if was_held else token
    report.charge_ns, report.measured_ns = charge_ns, measured_ns
    # Later tokens may need this core, or this block's results. And if blocks take far longer than
    # the AICPU thought, other workers should get a share of those that wait here.
    overran = (
        measured_ns > 8 * max(charge_ns, CHEAP_NS)
        and measured_ns * (link.issued - worker.taken) > 4 * QUEUE_NS
    )
    recall = overran or (outcome != FINISHED and outcome != ABANDONED)
    report.recall = recall
    worker.epoch += recall
    worker.reported += 1
    link.reported = worker.reported


@native
def _power_on(worker: Worker, core: Core, index: int) -> None:
    board, context = worker.board, core.context
    core.worker, core.index, core.status = worker, index, board.cores[index]
    core.stack_top = new_stack(STACK_BYTES)
    core.args[LOCAL_CONTEXT_SLOT] = address_of(core.local)
    core.args[CORE_CONTEXT_SLOT] = address_of(context)
    core.local.task_token = -1
    context.scratch = reserve_pages(SCRATCH_BYTES)
    context.cache = at(DataCache, reserve_pages(size_of(DataCache)))
    context.hazards = at(Hazards, reserve_pages(size_of(Hazards)))
    cluster = index // CORES_PER_CLUSTER
    if not worker.cluster_memories[cluster]:
        worker.cluster_memories[cluster] = reserve_pages(CLUSTER_BYTES)
    context.cluster, context.place = worker.cluster_memories[cluster], index % CORES_PER_CLUSTER
    if context.place:
        context.aiv_lane = context.place - 1
        context.ub = reserve_pages(board.ub_bytes + 2 * MARGIN_BYTES) + MARGIN_BYTES
    else:
        context.l1, context.l0a = reserve_pages(board.l1_bytes), reserve_pages(board.l0a_bytes)
        context.l0b, context.l0c = reserve_pages(board.l0b_bytes), reserve_pages(board.l0c_bytes)
