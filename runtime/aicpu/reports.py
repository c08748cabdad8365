"""Hearing from workers: finished blocks, failures, suspensions and deaths.

Queueing behind a producer is sound only while a worker runs its tokens in order and all succeed.
When that ends, the worker begins a new epoch and skips the tokens of the old one, and we *recall*
them: they go back to waiting, as if never issued.
"""

from runtime.aicpu.completion import finish
from runtime.aicpu.cores import hold_core, release_core
from runtime.aicpu.failures import note_fault
from runtime.aicpu.graph import leave_queue, push_front
from runtime.aicpu.snapshots import take_snapshot
from runtime.aicpu.state import Aicpu, Node, ReturnedBlock, Worker, take
from runtime.board import (
    CHECK_FAILED,
    CORES_PER_CLUSTER,
    CRASHED,
    FINISHED,
    NOT_WAITING,
    REPORT_SLOTS,
    RING_AHEAD,
    SUSPENDED,
    TIMED_OUT,
    TOKEN_SLOTS,
    Report,
)
from runtime.native.functions import native
from runtime.native.pointers import address_of, at, field_address, size_of
from runtime.native.system import atomic_min, prefetch_to_read
from runtime.native.waiting import ring, wake_workers


@native
def hear_from(cpu: Aicpu, worker: Worker) -> bool:
    """Act on the worker's news. Returns whether there was any."""
    link = worker.link
    # In this order: each of these values is complete only once the later ones have been read.
    deaths = link.deaths
    worker.taken = link.taken
    reported = link.reported
    news = worker.reports_read != reported
    while worker.reports_read != reported:
        ahead = min(worker.reports_read + RING_AHEAD, reported - 1)
        prefetch_to_read(address_of(link.reports[ahead % REPORT_SLOTS]))
        _read_report(cpu, worker, link.reports[worker.reports_read % REPORT_SLOTS])
        worker.reports_read += 1
    if deaths != link.recoveries:
        _recover(cpu, worker)
        link.recoveries = deaths
        ring(worker.bell)
        return True
    return news


@native
def _read_report(cpu: Aicpu, worker: Worker, report: Report) -> None:
    node = at(Node, report.node)
    if report.token >= 0:
        worker.heard = report.token + 1
        worker.load_ns -= report.charge_ns
        cpu.holds[report.core].queued -= 1
    else:
        release_core(cpu, worker, report.core)
    if report.measured_ns:
        _learn_cost(cpu, node.submission.callable, report.measured_ns, report.recall != 0)
    if report.recall:
        _recall(cpu, worker)
    if report.outcome != FINISHED:
        _stop_leading(node)
    if report.outcome == SUSPENDED:
        hold_core(cpu, worker, report.core, node, report.token)
    else:
        _end_block(cpu, node, report.core, report.outcome >= CHECK_FAILED)


@native
def _learn_cost(cpu: Aicpu, callable_: int, measured: int, overran: bool) -> None:
    known = cpu.cost_ns[callable_]
    if overran or not known:
        cpu.cost_ns[callable_] = measured
    else:  # Rise slowly and fall fast: a long sample may only mean that the worker lost its CPU.
        cpu.cost_ns[callable_] = min((3 * known + min(measured, 4 * known)) // 4, 2 * measured)


@native
def _end_block(cpu: Aicpu, node: Node, core: int, failed: bool) -> None:
    if failed:
        fault = cpu.board.cores[core].fault
        note_fault(node, core, fault)
        snapshot = cpu.board.at_timeout
        if fault.cause == TIMED_OUT and not snapshot.taken:  # before its consumers are cancelled
            take_snapshot(cpu, snapshot)
            snapshot.cores[core].submission = address_of(node.submission) - address_of(cpu.board)
            snapshot.taken = node.task + 1
        atomic_min(field_address(node.submission, "failed_block"), fault.block)
        wake_workers(cpu.board, cpu.board.rank)  # other blocks may be waiting for this one
    place = node.task - cpu.proof.first_task
    if node.is_trusted and 0 <= place < cpu.proof.unlogged:
        cpu.proof.cores[place] = core
    node.unfinished_runs -= 1
    if node.unfinished_runs == 0:
        finish(cpu, node)


@native
def _recall(cpu: Aicpu, worker: Worker) -> None:
    link = worker.link
    # Newest first, so that they return to the front of their queues in their old order.
    for number in range(worker.issued - 1, max(worker.heard, worker.issued - TOKEN_SLOTS) - 1, -1):
        token = link.tokens[number % TOKEN_SLOTS]
        if token.epoch != link.epoch:
            continue
        node = at(Node, token.node)
        worker.load_ns -= token.charge_ns
        cpu.holds[token.core].queued -= 1
        returned = at(ReturnedBlock, take(cpu.returned_blocks, size_of(ReturnedBlock)))
        returned.block, returned.next, node.returned = token.block, node.returned, returned
        _stop_leading(node)
        if node.pending:
            node.issued = False
        elif not node.queue:
            push_front(cpu.ready[node.core_type], node)
    link.epoch += 1


@native
def _stop_leading(node: Node) -> None:
    node.leads_on = -1
    edge = node.first_edge
    while edge:
        if edge.counted:
            edge.counted = False
            edge.consumer.behind -= 1
            leave_queue(edge.consumer)
        edge = edge.next


@native
def _recover(cpu: Aicpu, worker: Worker) -> None:
    """The worker died. What it had started fails, and the rest is issued again."""
    link = worker.link
    last = link.tokens[(worker.taken - 1) % TOKEN_SLOTS]
    if worker.taken > worker.heard and last.epoch == link.epoch:
        node = at(Node, last.node)
        worker.heard = worker.taken
        worker.load_ns -= last.charge_ns
        cpu.holds[last.core].queued -= 1
        _stop_leading(node)
        hold_core(cpu, worker, last.core, node, worker.taken - 1)
    _recall(cpu, worker)
    for cluster in range(worker.index, cpu.board.clusters, cpu.board.workers):
        for core in range(cluster * CORES_PER_CLUSTER, (cluster + 1) * CORES_PER_CLUSTER):
            node, status = cpu.holds[core].node, cpu.board.cores[core]
            status.submission, status.waiting = 0, NOT_WAITING
            # A promised core whose token was not yet taken is left to the next worker.
            if node and cpu.holds[core].token < worker.taken:
                status.fault.cause, status.fault.values[0] = CRASHED, link.exit_signal
                release_core(cpu, worker, core)
                _end_block(cpu, node, core, True)
