"""Nodes, the edges between them, and the queues that they wait in."""

from runtime.aicpu.state import Aicpu, Edge, Node, Queue, Sequence, take
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, at, size_of
from runtime.native.system import memset


@native
def task_node(tasks: Sequence, task: int) -> Node:
    return tasks.nodes[task & tasks.node_mask]


@native
def reset(node: Node) -> None:
    memset(address_of(node), 0, size_of(Node))
    node.leads_on = -1


@native
def new_join(cpu: Aicpu) -> Node:
    join = at(Node, take(cpu.joins, size_of(Node)))
    reset(join)
    graph = cpu.inferring
    if graph:
        join.graph, join.next_join, graph.joins = graph, graph.joins, join
    return join


@native
def add_edge(cpu: Aicpu, producer: Node, consumer: Node, explicit: bool) -> None:
    last = producer.last_edge
    if last and last.consumer == consumer:
        return
    edge = at(Edge, take(cpu.edges, size_of(Edge)))
    edge.next, edge.consumer, edge.explicit, edge.counted = NULL, consumer, explicit, False
    if last:
        last.next = edge
    else:
        producer.first_edge = edge
    producer.last_edge = edge
    consumer.pending += 1
    cpu.edge_count += 1
    if producer.leads_on >= 0:
        count_behind(producer, edge)


@native
def count_behind(producer: Node, edge: Edge) -> None:
    """Note that the edge's producer is queued on a worker."""
    consumer = edge.consumer
    if consumer.behind == 0:
        consumer.home, consumer.is_behind_unannounced = producer.leads_on, False
    if consumer.home == producer.leads_on:
        consumer.behind += 1
        consumer.is_behind_unannounced |= not (edge.explicit and producer.watch)
        edge.counted = True


@native
def push_back(queue: Queue, node: Node) -> None:
    node.queue, node.previous, node.next = queue, queue.last, NULL
    if queue.last:
        queue.last.next = node
    else:
        queue.first = node
    queue.last = node


@native
def push_front(queue: Queue, node: Node) -> None:
    node.queue, node.previous, node.next = queue, NULL, queue.first
    if queue.first:
        queue.first.previous = node
    else:
        queue.last = node
    queue.first = node


@native
def leave_queue(node: Node) -> None:
    queue = node.queue
    if not queue:
        return
    if node.previous:
        node.previous.next = node.next
    else:
        queue.first = node.next
    if node.next:
        node.next.previous = node.previous
    else:
        queue.last = node.previous
    node.queue = NULL
