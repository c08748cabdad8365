"""Giving a new task its edges: explicit ones, and inferred ones."""

from runtime.aicpu.failures import mark_of_task
from runtime.aicpu.graph import add_edge, reset, task_node
from runtime.aicpu.state import Aicpu, Node, Sequence
from runtime.aicpu.tensormap import (
    conflicts_with,
    describe_claims,
    enter_claims,
    wait_for_conflicts,
)
from runtime.board import HOST_ACCESS, REPLAY, Submission
from runtime.native.functions import native
from runtime.native.submissions import after_of, binding_of, slots_of, tensors_of


@native
def admit(cpu: Aicpu, tasks: Sequence, submission: Submission) -> Node:
    node = task_node(tasks, submission.id)
    reset(node)
    node.submission, node.task = submission, submission.id
    if submission.callable >= 0:
        kernel = cpu.board.callables[submission.callable]
        node.core_type = kernel.core_type
        node.unfinished_runs = submission.blocks * kernel.cores_per_block
    for index in range(submission.after_count):
        task = after_of(submission)[index]
        if task >= tasks.retired and not task_node(tasks, task).done:
            add_edge(cpu, task_node(tasks, task), node, True)
        elif not node.mark:
            node.mark = mark_of_task(cpu, task)
    if submission.callable == REPLAY:
        binding = binding_of(cpu.board, submission)
        describe_claims(cpu, node, slots_of(binding), binding.slot_count)
    else:
        describe_claims(cpu, node, tensors_of(submission), submission.tensor_count)
    _infer(cpu, tasks, node)
    return node


@native
def _infer(cpu: Aicpu, tasks: Sequence, node: Node) -> None:
    """A manual scope's claims enter the map only when it ends, so its tasks never meet."""
    submission = node.submission
    if submission.manual_scope != tasks.manual_scope:
        if tasks.manual_scope:
            for task in range(max(tasks.manual_start, tasks.retired), submission.id):
                earlier = task_node(tasks, task)
                if earlier.entries and earlier.submission.manual_scope:
                    enter_claims(cpu, tasks, earlier)
        tasks.manual_scope, tasks.manual_start = submission.manual_scope, submission.id
    # Every search comes before any insertion, so that a task never finds itself.
    wait_for_conflicts(cpu, tasks, node, not tasks.manual_scope)
    if not tasks.manual_scope:
        enter_claims(cpu, tasks, node)
    elif submission.callable == HOST_ACCESS and node.entries:
        for task in range(max(tasks.manual_start, tasks.retired), submission.id):
            if conflicts_with(task_node(tasks, task), node.entries):
                add_edge(cpu, task_node(tasks, task), node, False)
