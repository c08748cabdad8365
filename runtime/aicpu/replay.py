"""Running a recorded graph.

The first replay infers the edges with a tensormap of its own, and keeps them. Later ones only
reset the counts. To the rest of the device a replay is one task, which claims its recording too,
so one graph never runs twice at once.
"""

from runtime.aicpu.completion import advance
from runtime.aicpu.ordering import admit
from runtime.aicpu.proofs import conclude, prove
from runtime.aicpu.state import Aicpu, Graph, Node, give_back
from runtime.aicpu.tensormap import forget
from runtime.aicpu.watching import first_event_of_replay
from runtime.board import NO_BLOCK, RENEW, Recording, Submission
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, array_at, at, size_of
from runtime.native.submissions import bind_arguments, binding_of
from runtime.native.system import allocate, free


@native
def start_replay(cpu: Aicpu, replay: Node) -> None:
    binding = binding_of(cpu.board, replay.submission)
    recording = at(Recording, address_of(cpu.board) + binding.recording)
    if not recording.graph:
        recording.graph = address_of(_infer_graph(cpu, recording))
    graph = at(Graph, recording.graph)
    if graph.binding != binding.serial:
        bind_arguments(cpu.board, address_of(recording), binding)
        graph.binding = binding.serial
    graph.replay, graph.unfinished = replay, graph.task_count
    graph.first_event = first_event_of_replay(cpu, replay)
    join = graph.joins
    while join:
        join.pending = join.producer_count
        graph.unfinished += 1
        join = join.next_join
    for index in range(graph.task_count):
        node = graph.tasks.nodes[index]
        submission = node.submission
        node.task, node.mark, node.pending = replay.task, replay.mark, node.producer_count
        node.issued, node.next_block, node.leads_on = False, 0, -1
        if submission.callable >= 0:
            cores_per_block = cpu.board.callables[submission.callable].cores_per_block
            node.unfinished_runs = submission.blocks * cores_per_block
        # Only when needed, so that the record stays in the workers' caches.
        if submission.run_ns or submission.exits or submission.failed_block != NO_BLOCK:
            submission.run_ns = submission.arrivals = submission.exits = 0
            submission.failed_block = NO_BLOCK
        if not node.pending:
            advance(cpu, node)


@native
def _infer_graph(cpu: Aicpu, recording: Recording) -> Graph:
    graph = at(Graph, allocate(size_of(Graph)))
    graph.task_count, tasks = recording.task_count, graph.tasks
    tasks.nodes = array_at(Node, allocate(graph.task_count * size_of(Node)))
    tasks.node_mask, tasks.grids = -1, cpu.recording_grids
    cpu.inferring = graph
    # A temporary made in a manual scope is new memory, and must be ready before any task there.
    for early in (True, False):
        address = address_of(recording) + size_of(Recording)
        for _ in range(graph.task_count):
            submission = at(Submission, address)
            if early and submission.callable == RENEW and submission.manual_scope:
                submission.manual_scope = 0
                admit(cpu, tasks, submission).graph = graph
            elif not early and not tasks.nodes[submission.id].graph:
                admit(cpu, tasks, submission).graph = graph
            address += submission.size
    for index in range(graph.task_count):
        prove(cpu, tasks, tasks.nodes[index])
    conclude(cpu, tasks, graph.task_count)
    cpu.inferring = NULL
    for index in range(graph.task_count):
        _keep(cpu, tasks.nodes[index])
    join = graph.joins
    while join:
        _keep(cpu, join)
        join = join.next_join
    return graph


@native
def _keep(cpu: Aicpu, node: Node) -> None:
    forget(cpu, node)
    node.producer_count = node.pending


@native
def discard_graph(cpu: Aicpu, recording: Recording) -> None:
    graph = at(Graph, recording.graph)
    if not graph:
        return
    for index in range(graph.task_count):
        _drop_edges(cpu, graph.tasks.nodes[index])
    while graph.joins:
        join = graph.joins
        graph.joins = join.next_join
        _drop_edges(cpu, join)
        give_back(cpu.joins, address_of(join))
    free(address_of(graph.tasks.nodes))
    free(address_of(graph))


@native
def _drop_edges(cpu: Aicpu, node: Node) -> None:
    while node.first_edge:
        edge = node.first_edge
        node.first_edge = edge.next
        give_back(cpu.edges, address_of(edge))
