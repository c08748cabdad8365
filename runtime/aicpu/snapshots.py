"""Telling the host what every unfinished task is doing, which only the AICPU knows."""

from runtime.aicpu.graph import leave_queue, push_back, task_node
from runtime.aicpu.hindsight import find_reason
from runtime.aicpu.state import Aicpu, Edge, Graph, Node, Queue
from runtime.board import (
    CORES_PER_CLUSTER,
    REPLAY,
    SNAPSHOT_PRODUCERS,
    SNAPSHOT_TASKS,
    Recording,
    Snapshot,
    TaskState,
)
from runtime.journal import AFTER, NO_ARGUMENT, Dependency
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, at, copy_record, on_stack, size_of
from runtime.native.submissions import binding_of
from runtime.native.system import memset


@native
def take_snapshot(cpu: Aicpu, snapshot: Snapshot) -> None:
    """Its slots hold the window's tasks in order, and then the tasks of each running replay."""
    board, tasks = cpu.board, cpu.tasks
    cpu.snapshots += 1
    for core in range(board.clusters * CORES_PER_CLUSTER):
        copy_record(snapshot.cores[core], board.cores[core])
    window = cpu.accepted - tasks.retired
    snapshot.task_count, snapshot.unlisted = 0, board.submitted - cpu.accepted
    for task in range(tasks.retired, cpu.accepted):
        _add(cpu, snapshot, task_node(tasks, task), not task_node(tasks, task).done)
    for slot in range(window):
        node = task_node(tasks, tasks.retired + slot)
        _tell_consumers(cpu, snapshot, node, slot, -tasks.retired)
        graph = _running_graph(cpu, node)
        first = snapshot.task_count
        for index in range(graph.task_count if graph else 0):
            step = graph.tasks.nodes[index]
            running = step.issued and step.unfinished_runs > 0
            _add(cpu, snapshot, step, running or step.pending > 0 or bool(step.queue))
        for index in range(snapshot.task_count - first):
            _tell_consumers(cpu, snapshot, graph.tasks.nodes[index], first + index, first)


@native
def _running_graph(cpu: Aicpu, node: Node) -> Graph:
    if node.done or not node.issued or node.submission.callable != REPLAY:
        return NULL
    offset = binding_of(cpu.board, node.submission).recording
    return at(Graph, at(Recording, address_of(cpu.board) + offset).graph)


@native
def _add(cpu: Aicpu, snapshot: Snapshot, node: Node, unfinished: bool) -> None:
    if snapshot.task_count == SNAPSHOT_TASKS:
        snapshot.unlisted += unfinished
        return
    state = snapshot.tasks[snapshot.task_count]
    snapshot.task_count += 1
    memset(address_of(state), 0, size_of(TaskState))
    if unfinished:
        state.offset = address_of(node.submission) - address_of(cpu.board)
        copy_record(state.submission, node.submission)


@native
def _tell_consumers(cpu: Aicpu, snapshot: Snapshot, producer: Node, slot: int, first: int) -> None:
    """A consumer's slot is `first` more than its id."""
    if slot >= snapshot.task_count or not snapshot.tasks[slot].offset:
        return
    joins = on_stack(Queue)  # their chains can be too long to recurse along
    joins.first = joins.last = NULL
    via = producer
    while via:
        edge = via.first_edge
        while edge:
            consumer = edge.consumer
            if not consumer.submission:
                if consumer.task != cpu.snapshots:  # a join has no other use for that field
                    consumer.task = cpu.snapshots
                    push_back(joins, consumer)  # it is in no other queue, as it still waits
            elif first + consumer.submission.id < snapshot.task_count:
                state = snapshot.tasks[first + consumer.submission.id]
                _add_producer(cpu, state, producer, slot, edge)
                state.awaits_group |= via != producer
            edge = edge.next
        via = joins.first
        if via:
            leave_queue(via)


@native
def _add_producer(cpu: Aicpu, state: TaskState, producer: Node, slot: int, edge: Edge) -> None:
    if state.producer_count < SNAPSHOT_PRODUCERS:
        awaited, consumer = state.producers[state.producer_count], edge.consumer.submission
        awaited.slot, awaited.argument = slot, NO_ARGUMENT
        awaited.kind = AFTER if edge.explicit else NO_ARGUMENT
        found = on_stack(Dependency)
        for argument in range(0 if edge.explicit else consumer.tensor_count):
            if find_reason(cpu.board, producer.submission, consumer, argument, found):
                awaited.kind, awaited.argument = found.kind, argument
                break
    state.producer_count += 1
