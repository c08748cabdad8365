"""Which edges of a graph are implied by its other edges, or by the host's having waited.

Searching back from every task would take quadratic time. So tasks are threaded into chains, and
a search has found a producer as soon as it meets any later task of that producer's chain.
"""

from runtime.journal import Reduction
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, array_at, size_of
from runtime.native.system import calloc, free
from runtime.records import I32, I64, Array, Record, record


@record
class _Vertex(Record):
    chain: I32  # its first task
    extended: I32  # a later task continues its chain
    has_consumer: I32
    settled: I32  # the host has waited for it
    seen_by: I32  # the last task whose search came here; never task 0, which has no producers
    # Of a chain's first task: the edge from this chain that the search of `sought_by` is judging.
    sought_by: I32
    sought_edge: I64
    below: I32  # in a search's stack


@export
def reduce_edges(graph: Reduction) -> int:
    """Returns 0 for lack of memory."""
    vertices = array_at(_Vertex, calloc(graph.task_count + 1, size_of(_Vertex)))
    if not address_of(vertices):
        return 0
    graph.checked = graph.task_count
    for task in range(graph.task_count):
        _judge(graph, vertices, task)
        if graph.work_limit < 0:
            graph.checked = task
            break
        vertex = vertices[task]
        vertex.chain = task
        for edge in range(graph.starts[task + 1] - 1, graph.starts[task] - 1, -1):
            producer = vertices[graph.producers[edge]]
            producer.has_consumer = True
            if vertex.chain == task and not producer.extended:
                vertex.chain, producer.extended = producer.chain, True
        if graph.on_host[task]:
            _settle(graph, vertices, task)
    free(address_of(vertices))
    return 1


@native
def _judge(graph: Reduction, vertices: Array[_Vertex], task: int) -> None:
    undecided, floor = 0, task
    for edge in range(graph.starts[task + 1] - 1, graph.starts[task] - 1, -1):
        producer = graph.producers[edge]
        vertex = vertices[producer]
        chain = vertices[vertex.chain]
        if graph.needed[edge]:
            if vertex.settled or producer < graph.drained[task] or chain.sought_by == task:
                graph.needed[edge] = False
            elif vertex.has_consumer:
                chain.sought_by, chain.sought_edge = task, edge
                undecided, floor = undecided + 1, producer
    top, vertices[task].below = task, -1
    while top >= 0 and undecided:
        current, top = top, vertices[top].below
        for edge in range(graph.starts[current + 1] - 1, graph.starts[current] - 1, -1):
            ancestor = graph.producers[edge]
            graph.work_limit -= 1
            if ancestor < floor:
                break
            vertex = vertices[ancestor]
            chain = vertices[vertex.chain]
            sought = chain.sought_edge
            judging = chain.sought_by == task and graph.needed[sought] and sought != edge
            if judging and ancestor >= graph.producers[sought]:
                graph.needed[sought] = False
                undecided -= 1
            if vertex.seen_by != task:
                vertex.seen_by, vertex.below, top = task, top, ancestor


@native
def _settle(graph: Reduction, vertices: Array[_Vertex], task: int) -> None:
    top, vertices[task].below, vertices[task].settled = task, -1, True
    while top >= 0:
        current, top = top, vertices[top].below
        for edge in range(graph.starts[current], graph.starts[current + 1]):
            vertex = vertices[graph.producers[edge]]
            if not vertex.settled:
                vertex.settled, vertex.below, top = True, top, graph.producers[edge]
