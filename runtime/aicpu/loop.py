"""The AICPU's main loop."""

from runtime.aicpu.completion import advance, finish_settled, retire
from runtime.aicpu.dispatch import dispatch, find_open_core
from runtime.aicpu.failures import mark_of_task
from runtime.aicpu.graph import add_edge, reset, task_node
from runtime.aicpu.reports import hear_from
from runtime.aicpu.state import Aicpu, Bucket, Node
from runtime.aicpu.tensormap import infer_order
from runtime.board import AIC, AIV, Board
from runtime.native.functions import export, native
from runtime.native.pointers import array_at, at, size_of
from runtime.native.submissions import after_of, submission_at
from runtime.native.system import allocate, ceil_log2, reserve_pages
from runtime.native.waiting import FOREVER, SPIN_NS, Patience, found_work, rest, ring

_BATCH = 256  # submissions accepted before the workers are looked after again


@export
def aicpu_main(board: Board) -> None:
    cpu = _start(board)
    patience = at(Patience, allocate(size_of(Patience)))
    while True:
        busy = False
        for index in range(board.workers):
            busy |= hear_from(cpu, cpu.workers[index])
        for _ in range(min(board.submitted - cpu.accepted, _BATCH)):
            _accept(cpu)
            busy = True
        finish_settled(cpu)
        busy |= dispatch(cpu)
        retire(cpu)
        if busy:
            found_work(patience)
        else:
            rest(patience, board.aicpu_bell, _spin_ns(cpu), FOREVER)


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
    window_shift = ceil_log2(board.task_window)
    cpu.node_mask = (1 << window_shift) - 1
    cpu.nodes = array_at(Node, reserve_pages(size_of(Node) << window_shift))
    cpu.bucket_shift = max(window_shift + 2, 10)
    cpu.buckets = array_at(Bucket, reserve_pages(size_of(Bucket) << cpu.bucket_shift))
    for index in range(board.workers):
        worker = cpu.workers[index]
        worker.index, worker.link = index, board.links[index]
        find_open_core(cpu, worker, AIC)
        find_open_core(cpu, worker, AIV)
    return cpu


@native
def _accept(cpu: Aicpu) -> None:
    submission = submission_at(cpu.board, cpu.accepted_bytes)
    node = task_node(cpu, cpu.accepted)
    reset(node)
    node.submission, node.unfinished_blocks = submission, submission.blocks
    if submission.callable >= 0:
        node.core_type = cpu.board.callables[submission.callable].core_type
    for index in range(submission.after_count):
        task = after_of(submission)[index]
        if task >= cpu.retired and not task_node(cpu, task).done:
            add_edge(cpu, task_node(cpu, task), node, True)
        elif not node.mark:
            node.mark = mark_of_task(cpu, task)
    infer_order(cpu, node)
    cpu.accepted += 1
    cpu.accepted_bytes += submission.size
    advance(cpu, node)


@native
def _spin_ns(cpu: Aicpu) -> int:
    """While a worker has long tasks queued, spinning would only take its CPU."""
    for index in range(cpu.board.workers):
        if cpu.workers[index].load_ns > SPIN_NS:
            return 0
    return SPIN_NS
