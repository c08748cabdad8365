"""Every dependency of a journal's tasks, found by a tensormap in which no task ever finishes.

The host calls this in its own process, which running out of memory must not end. So all the memory
that the tensormap could need is reserved beforehand.
"""

from runtime.aicpu.ordering import admit
from runtime.aicpu.regions import describe, describe_claim, overlap
from runtime.aicpu.state import (
    Aicpu,
    Bucket,
    Edge,
    Entry,
    Grid,
    Grids,
    Node,
    Region,
    give_back,
)
from runtime.aicpu.tensormap import claim_kind, forget_buffer, kinds_conflict
from runtime.board import READS, SIGNALS, WRITES, Board, Submission, TensorArgument
from runtime.journal import (
    AFTER,
    CACHE_LINE_SHARED,
    NO_ARGUMENT,
    READ_AFTER_WRITE,
    SIGNAL,
    WRITE_AFTER_READ,
    WRITE_AFTER_WRITE,
    Dependency,
    Inference,
    Journal,
)
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, array_at, at, copy_record, on_stack, size_of
from runtime.native.submissions import tensors_of
from runtime.native.system import calloc, ceil_log2, free, munmap, try_reserve_pages
from runtime.records import I64, Array, Record, record

_NO_REASON = CACHE_LINE_SHARED + 1


@record
class _Use(Record):
    """Of a buffer. No claim on it matters after its last task, so their memory is used again."""

    last_task: I64
    changes: I64  # if no task changes it, then no claim matters at all
    claims: Entry  # linked by `next_of_node`


@export
def infer_dependencies(journal: Journal, inference: Inference) -> int:
    """Returns 0 for lack of memory."""
    count, buffers, claims = inference.task_count, journal.buffer_count, 1
    for task in range(count):
        claims += at(Submission, journal.records + journal.tasks[task].offset).tensor_count
    bucket_shift = ceil_log2(count + 256) + 2
    # Each part starts where the last ends. A claim makes one grid at most, and the task that passes
    # the limit on edges has at most one from each other task.
    nodes = size_of(Aicpu)
    grids = nodes + size_of(Node) * count
    buckets = grids + size_of(Grids) * buffers
    uses = buckets + (size_of(Bucket) << bucket_shift)
    entries = uses + size_of(_Use) * buffers
    spare_grids = entries + size_of(Entry) * claims
    edges = spare_grids + size_of(Grid) * claims
    size = edges + size_of(Edge) * (min(inference.edge_limit, count * count) + count)
    start = try_reserve_pages(size)
    if not start:
        return 0
    cpu = at(Aicpu, start)
    cpu.board, cpu.exact_work, cpu.is_exact = journal.board, inference.work_limit, True
    cpu.tasks.nodes, cpu.tasks.node_mask = array_at(Node, start + nodes), -1
    cpu.tasks.grids = array_at(Grids, start + grids)
    cpu.buckets, cpu.bucket_shift = array_at(Bucket, start + buckets), bucket_shift
    cpu.entries.unused, cpu.spare_grids.unused = start + entries, start + spare_grids
    cpu.edges.unused = start + edges
    most = _admit_all(cpu, journal, inference, array_at(_Use, start + uses))
    found = calloc(most, size_of(Dependency))
    if found:
        inference.dependencies = array_at(Dependency, found)
        _list_dependencies(cpu, inference)
    munmap(start, size)
    return found != 0


@native
def _admit_all(cpu: Aicpu, journal: Journal, inference: Inference, uses: Array[_Use]) -> int:
    """Returns the most dependencies that their edges can give."""
    count, tasks = inference.task_count, cpu.tasks
    for task in range(count):
        submission = at(Submission, journal.records + journal.tasks[task].offset)
        for index in range(submission.tensor_count):
            tensor = tensors_of(submission)[index]
            uses[tensor.buffer].last_task = task
            uses[tensor.buffer].changes |= tensor.access & (WRITES | SIGNALS)
    most = 1  # an edge gives a dependency for `after`, and one for each tensor
    for task in range(count):
        node = admit(cpu, tasks, at(Submission, journal.records + journal.tasks[task].offset))
        if cpu.exact_work <= 0 or cpu.edge_count > inference.edge_limit:
            inference.task_count = task
            break
        most += node.pending * (node.submission.tensor_count + 1)
        _file_claims(cpu, node, uses)
    return most


@native
def _file_claims(cpu: Aicpu, node: Node, uses: Array[_Use]) -> None:
    submission = node.submission
    while node.entries and not submission.manual_scope:  # which needs them when it ends
        claim = node.entries
        node.entries, claim.next_of_node = claim.next_of_node, uses[claim.buffer].claims
        uses[claim.buffer].claims = claim
    for index in range(submission.tensor_count):
        buffer = tensors_of(submission)[index].buffer
        if uses[buffer].last_task == node.task or not uses[buffer].changes:
            _release(cpu, buffer, uses[buffer])


@native
def _release(cpu: Aicpu, buffer: int, use: _Use) -> None:
    forget_buffer(cpu.tasks, buffer)
    while use.claims:
        claim = use.claims
        use.claims = claim.next_of_node
        give_back(cpu.entries, address_of(claim))
    grids = cpu.tasks.grids[buffer]
    while grids.first:
        grid = grids.first
        grids.first = grid.next
        give_back(cpu.spare_grids, address_of(grid))


@export
def free_dependencies(inference: Inference) -> int:
    free(address_of(inference.dependencies))
    return 1


@native
def _list_dependencies(cpu: Aicpu, inference: Inference) -> None:
    found = on_stack(Dependency)
    for task in range(inference.task_count):
        producer = cpu.tasks.nodes[task]
        edge = producer.first_edge
        while edge and edge.consumer.task < inference.task_count:
            consumer = edge.consumer.submission
            found.producer, found.consumer = task, consumer.id
            if edge.explicit:
                found.kind = AFTER
                found.producer_argument = found.consumer_argument = NO_ARGUMENT
                _add(inference, found)
            # Within a manual scope tensors order nothing, but the host's accesses still wait.
            scope = consumer.manual_scope
            if not (edge.explicit and scope and scope == producer.submission.manual_scope):
                for argument in range(consumer.tensor_count):
                    if find_reason(cpu.board, producer.submission, consumer, argument, found):
                        _add(inference, found)
            edge = edge.next


@native
def _add(inference: Inference, found: Dependency) -> None:
    copy_record(inference.dependencies[inference.dependency_count], found)
    inference.dependency_count += 1


@native
def find_reason(
    board: Board, producer: Submission, consumer: Submission, argument: int, found: Dependency
) -> bool:
    """Whether this tensor of the consumer's makes it wait for the producer. If so, notes why."""
    later = tensors_of(consumer)[argument]
    found.kind, found.consumer_argument = _NO_REASON, argument
    for index in range(producer.tensor_count):
        kind = _reason(board, tensors_of(producer)[index], later)
        if kind < found.kind:
            found.kind, found.producer_argument = kind, index
    return found.kind != _NO_REASON


@native
def _reason(board: Board, earlier: TensorArgument, later: TensorArgument) -> int:
    if earlier.buffer != later.buffer or not kinds_conflict(claim_kind(earlier), claim_kind(later)):
        return _NO_REASON
    a, b, buffer = on_stack(Region), on_stack(Region), board.buffers[later.buffer]
    if not (describe(a, earlier) and describe(b, later)):
        return _NO_REASON
    if not overlap(a, b):
        describe_claim(a, earlier, buffer)
        describe_claim(b, later, buffer)
        return CACHE_LINE_SHARED if overlap(a, b) else _NO_REASON
    if earlier.access & WRITES:
        return READ_AFTER_WRITE if later.access & READS else WRITE_AFTER_WRITE
    return WRITE_AFTER_READ if later.access & WRITES else SIGNAL
