"""A node's way from waiting, through a ready queue, to retirement."""

from runtime.aicpu.failures import (
    leave_marks,
    mark_on_inputs,
    publish_failure,
    reads_marked_buffer,
)
from runtime.aicpu.graph import leave_queue, push_back, task_node
from runtime.aicpu.state import Aicpu, Node, give_back
from runtime.aicpu.tensormap import forget
from runtime.board import HOST_ACCESS, NEVER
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
        plain = needs_core and submission.blocks == 1 and not submission.sync_start
        if plain and not (node.queue or node.mark or reads_marked_buffer(cpu, submission)):
            push_back(cpu.workers[node.home].followers, node)
        return
    leave_queue(node)
    if needs_core and not node.mark and reads_marked_buffer(cpu, submission):
        node.mark = mark_on_inputs(cpu, submission)
    push_back(cpu.ready[node.core_type] if needs_core and not node.mark else cpu.settled, node)


@native
def finish(cpu: Aicpu, node: Node) -> None:
    if node.failure:
        publish_failure(cpu, node)
    if node.mark:
        leave_marks(cpu, node)
    forget(cpu, node)
    node.done = True
    edge = node.first_edge
    while edge:
        following, consumer = edge.next, edge.consumer
        consumer.pending -= 1
        consumer.behind -= edge.counted
        if edge.explicit and not consumer.mark:
            consumer.mark = node.mark
        advance(cpu, consumer)
        give_back(cpu.edges, address_of(edge))
        edge = following
    if not node.submission:
        give_back(cpu.joins, address_of(node))
    elif node.submission.callable == HOST_ACCESS:
        cpu.board.granted_access = node.submission.id
        ring(cpu.board.host_bell)


@native
def finish_settled(cpu: Aicpu) -> None:
    """Finish joins, cancelled tasks and others that need no core, without recursion."""
    while cpu.settled.first:
        node = cpu.settled.first
        leave_queue(node)
        finish(cpu, node)


@native
def retire(cpu: Aicpu) -> None:
    """Move the watermark past finished tasks, which frees their ring space and their memory."""
    board, before = cpu.board, cpu.retired
    while cpu.retired < cpu.accepted and task_node(cpu, cpu.retired).done:
        cpu.retired_bytes += task_node(cpu, cpu.retired).submission.size
        cpu.retired += 1
    if cpu.retired == before:
        return
    board.edge_count = cpu.edge_count
    board.retired_bytes = cpu.retired_bytes
    board.retired = cpu.retired
    full_fence()  # a host that sets `wake_host_at` after our look must see the new watermark
    wanted = board.wake_host_at
    if cpu.retired >= wanted:
        compare_and_swap(field_address(board, "wake_host_at"), wanted, NEVER)
        ring(board.host_bell)
