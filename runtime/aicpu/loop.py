"""The AICPU's main loop."""

from runtime.aicpu import hindsight, reduction  # noqa: F401  (for their exports)
from runtime.aicpu.commands import run_settled
from runtime.aicpu.completion import advance, retire
from runtime.aicpu.cores import find_open_cores
from runtime.aicpu.dispatch import dispatch
from runtime.aicpu.ordering import admit
from runtime.aicpu.placement import make_way_for_host
from runtime.aicpu.proofs import conclude, prove
from runtime.aicpu.reports import hear_from
from runtime.aicpu.snapshots import take_snapshot
from runtime.aicpu.state import Aicpu, Bucket, Grids, Node, Proof, WideMarks, Worker
from runtime.aicpu.watching import start_watching
from runtime.board import NEVER, NO_CPU, Board, Submission
from runtime.limits import MAX_BUFFERS
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, array_at, at, size_of
from runtime.native.system import allocate, ceil_log2, prefetch_to_read, reserve_pages, wall_ns
from runtime.native.waiting import (
    LONG_SLEEP_NS,
    SPIN_NS,
    Patience,
    found_work,
    rest,
    ring,
    worker_bell,
)
from runtime.records import CACHE_LINE

_GATHER_NS = 20_000
_LEAST_BACKLOG, _SHORTEST_BLOCK_NS = 16, 20
_AHEAD_LINES = 8
_BATCH = 256  # submissions accepted before the workers are looked after again


@export
def aicpu_main(board: Board) -> None:
    cpu = _start(board)
    patience = at(Patience, allocate(size_of(Patience)))
    while True:
        # Each look takes a cache line from its writer, so streams of news are left to gather.
        busy, now = False, NEVER if patience.ticket else wall_ns()  # but not before sleep
        for index in range(board.workers):
            busy |= _hear_if_due(cpu, cpu.workers[index], now)
        for left in range(_new_submissions(cpu, now), 0, -1):
            _accept(cpu, left)
            busy = True
        if cpu.proof.holds and board.manual_until == cpu.accepted:
            conclude(cpu, cpu.tasks, cpu.accepted)
        run_settled(cpu)
        busy |= dispatch(cpu)
        retire(cpu)
        if 0 < board.snapshot_wanted <= cpu.accepted + 1:
            take_snapshot(cpu, board.on_request)
            board.snapshot_wanted = 0
        if busy:
            found_work(patience)
            make_way_for_host(cpu)
        else:
            rest(patience, board.aicpu_bell, _spin_ns(cpu), LONG_SLEEP_NS)


@export
def announce_worker_death(board: Board, worker: int, exit_signal: int) -> None:
    link = board.links[worker]
    link.exit_signal = exit_signal
    link.deaths += 1
    ring(board.aicpu_bell)


@export
def announce_device_lost(board: Board) -> None:
    board.lost = True
    ring(board.host_bell)


@native
def _start(board: Board) -> Aicpu:
    cpu = at(Aicpu, reserve_pages(size_of(Aicpu)))
    cpu.board = board
    start_watching(cpu)
    cpu.proof = at(Proof, reserve_pages(size_of(Proof)))
    cpu.recorded_proof = at(Proof, reserve_pages(size_of(Proof)))
    window_shift = ceil_log2(board.task_window)
    cpu.tasks.grids = array_at(Grids, reserve_pages(size_of(Grids) * MAX_BUFFERS))
    cpu.recording_grids = array_at(Grids, reserve_pages(size_of(Grids) * MAX_BUFFERS))
    cpu.wide_marks = array_at(WideMarks, reserve_pages(size_of(WideMarks) * MAX_BUFFERS))
    cpu.tasks.node_mask = (1 << window_shift) - 1
    cpu.tasks.nodes = array_at(Node, reserve_pages(size_of(Node) << window_shift))
    cpu.bucket_shift = max(window_shift + 2, 10)
    cpu.buckets = array_at(Bucket, reserve_pages(size_of(Bucket) << cpu.bucket_shift))
    for index in range(board.workers):
        worker = cpu.workers[index]
        worker.index, worker.link = index, board.links[index]
        worker.bell = worker_bell(board, board.rank, index)
        find_open_cores(cpu, worker)
    return cpu


@native
def _hear_if_due(cpu: Aicpu, worker: Worker, now: int) -> bool:
    if now < worker.next_look_ns:
        return False
    news = hear_from(cpu, worker)
    backlog = worker.issued - worker.taken
    if now != NEVER and backlog >= _LEAST_BACKLOG:
        worker.next_look_ns = now + min(backlog * _SHORTEST_BLOCK_NS, _GATHER_NS)
    return news


@native
def _new_submissions(cpu: Aicpu, now: int) -> int:
    is_streaming = cpu.board.host_cpu != NO_CPU and now != NEVER
    if is_streaming and now < cpu.next_look_ns:
        return 0
    count = cpu.board.submitted - cpu.accepted
    if is_streaming and count < _BATCH:
        cpu.next_look_ns = now + _GATHER_NS
    return min(count, _BATCH)


@native
def _accept(cpu: Aicpu, left: int) -> None:
    board = cpu.board
    position = cpu.accepted_bytes & (board.ring_bytes - 1)
    submission = at(Submission, address_of(board.ring) + position)
    if left > _AHEAD_LINES:  # further on, the host is still writing
        for line in range(submission.size // CACHE_LINE):
            prefetch_to_read(address_of(submission) + (_AHEAD_LINES + line) * CACHE_LINE)
    node = admit(cpu, cpu.tasks, submission)
    cpu.accepted += 1
    cpu.accepted_bytes += submission.size
    prove(cpu, cpu.tasks, node)
    advance(cpu, node)


@native
def _spin_ns(cpu: Aicpu) -> int:
    """While a worker has long tasks queued, spinning would only take its CPU."""
    for index in range(cpu.board.workers):
        if cpu.workers[index].load_ns > SPIN_NS:
            return 0
    return SPIN_NS
