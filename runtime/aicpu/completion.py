"""A node's way from waiting, through a ready queue, to retirement."""

from runtime.aicpu.catching_up import catch_up
from runtime.aicpu.failures import (
    leave_marks,
    mark_on_inputs,
    publish_failure,
    reads_marked_buffer,
)
from runtime.aicpu.graph import leave_queue, push_back, task_node
from runtime.aicpu.predicates import predicate_holds
from runtime.aicpu.race_losses import close_watch
from runtime.aicpu.state import Aicpu, Node, give_back
from runtime.aicpu.tensormap import forget
from runtime.aicpu.watching import domain_of_scope, must_start_afresh
from runtime.board import MIX, NEVER
from runtime.native.functions import native
from runtime.native.pointers import address_of, field_address
from runtime.native.system import compare_and_swap, full_fence
from runtime.native.waiting import ring


@native
def advance(cpu: Aicpu, node: Node) -> None:
    """Queue the node if its producers now allow it."""
    if node.issued or node.behind < node.pending:
        return
    submission = node.submission
    needs_core = bool(submission) and submission.callable >= 0
    if node.pending:
        # All that it waits for is queued on one worker, which runs its tokens in order. Queueing
        # it there too saves a round trip through the AICPU for each link of a chain.
        if needs_core and not node.queue and _can_follow(cpu, node):
            push_back(cpu.workers[node.home].followers, node)
        return
    leave_queue(node)
    runs = needs_core and not node.mark
    if runs and submission.has_predicate:
        runs = predicate_holds(cpu, node)
    if runs and reads_marked_buffer(cpu, submission):
        node.mark = mark_on_inputs(cpu, submission)
        runs = not node.mark
    push_back(cpu.ready[node.core_type] if runs else cpu.settled, node)


@native
def _can_follow(cpu: Aicpu, node: Node) -> bool:
    """Whether it takes one core, and nothing about it is left to decide."""
    submission = node.submission
    if submission.blocks != 1 or submission.sync_start or node.core_type == MIX:
        return False
    if must_start_afresh(cpu, node):
        return False
    return not (submission.has_predicate or node.mark or reads_marked_buffer(cpu, submission))


@native
def finish(cpu: Aicpu, node: Node) -> None:
    if node.watch or cpu.watching.is_tracing:
        close_watch(cpu, node)
    if node.failure:
        node.failure.domain = domain_of_scope(cpu, node)
        publish_failure(cpu, node)
    if node.mark:
        leave_marks(cpu, node)
    if node == cpu.proof.gate:
        catch_up(cpu)
    graph = node.graph
    if not graph:
        forget(cpu, node)
        node.done = True
    edge = node.first_edge
    while edge:
        following, consumer = edge.next, edge.consumer
        consumer.pending -= 1
        consumer.behind -= edge.counted
        edge.counted = False
        if edge.explicit and not consumer.mark:
            consumer.mark = node.mark
        advance(cpu, consumer)
        if not graph:
            give_back(cpu.edges, address_of(edge))
        edge = following
    if graph:
        graph.unfinished -= 1
        if not graph.unfinished:
            push_back(cpu.settled, graph.replay)
    elif not node.submission:
        give_back(cpu.joins, address_of(node))


@native
def retire(cpu: Aicpu) -> None:
    """Move the watermark past finished tasks, which frees their ring space and their memory."""
    board, tasks = cpu.board, cpu.tasks
    before = tasks.retired
    while tasks.retired < cpu.accepted and task_node(tasks, tasks.retired).done:
        cpu.retired_bytes += task_node(tasks, tasks.retired).submission.size
        tasks.retired += 1
    if tasks.retired == before:
        return
    board.edge_count = cpu.edge_count
    board.retired_bytes = cpu.retired_bytes
    board.retired = tasks.retired
    full_fence()  # a host that sets `wake_host_at` after our look must see the new watermark
    wanted = board.wake_host_at
    if tasks.retired >= wanted:
        compare_and_swap(field_address(board, "wake_host_at"), wanted, NEVER)
        ring(board.host_bell)
