"""Which events a task follows through its dependencies.

The tensormap forgets a task once it is over, but happens-before may not depend on who finished
first. So a finished task leaves its last event on the regions that it claimed, and a task that
starts takes up those that conflict with its own. All of this needs the history's lock.
"""

from runtime.aicpu.graph import task_node
from runtime.aicpu.regions import covers, describe_claim, identical, overlap
from runtime.aicpu.state import LAST_EVENTS, Aicpu, Legacy, Node, Region, give_back, take
from runtime.aicpu.tensormap import claim_kind, kinds_conflict
from runtime.board import HOST_ACCESS, REPLAY, TensorArgument
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, at, copy_record, on_stack, size_of
from runtime.native.submissions import after_of, binding_of, serial_of, slots_of, tensors_of
from runtime.races.events import join, note_successor
from runtime.records import Array

# Regions of one buffer. More are merged, which can only add order.
_MOST_LEGACIES = 12


@native
def inherit(cpu: Aicpu, node: Node) -> int:
    """An event after everything that the task waited for."""
    history, submission = cpu.watching.history, node.submission
    event = node.event
    for index in range(submission.after_count):
        event = join(history, event, last_event(cpu, node, after_of(submission)[index]))
    if node.graph:  # it keeps its edges, so `bequeath` follows those
        return join(history, event, node.graph.first_event)
    scope = 0 if submission.callable == HOST_ACCESS else submission.manual_scope
    region = on_stack(Region)
    for index in range(_claim_count(cpu, node)):
        tensor = _claims(cpu, node)[index]
        legacy = _legacies(cpu, tensor.buffer)
        if legacy and describe_claim(region, tensor, cpu.board.buffers[tensor.buffer]):
            while legacy:
                if (not scope or legacy.scope != scope) and _conflicts(legacy, tensor, region):
                    event = join(history, event, legacy.event)
                legacy = legacy.next
    return event


@native
def _claims(cpu: Aicpu, node: Node) -> Array[TensorArgument]:
    if node.submission.callable == REPLAY:
        return slots_of(binding_of(cpu.board, node.submission))
    return tensors_of(node.submission)


@native
def _claim_count(cpu: Aicpu, node: Node) -> int:
    if node.submission.callable == REPLAY:
        return binding_of(cpu.board, node.submission).slot_count
    return node.submission.tensor_count


@native
def announce(cpu: Aicpu, node: Node, event: int) -> None:
    """Make this the event that `after` the task means."""
    submission = node.submission
    for index in range(submission.after_count):
        earlier = last_event(cpu, node, after_of(submission)[index])
        note_successor(cpu.watching.history, earlier, event)
    node.event = event
    if not node.graph:
        last = cpu.watching.last_events[node.task % LAST_EVENTS]
        last.task, last.event = node.task, event


@native
def last_event(cpu: Aicpu, node: Node, task: int) -> int:
    if node.graph:
        return node.graph.tasks.nodes[task].event
    last = cpu.watching.last_events[task % LAST_EVENTS]
    return last.event if last.task >= task else 0


@native
def bequeath(cpu: Aicpu, node: Node, event: int) -> None:
    """Leave a finished node's last event for those that wait for it."""
    watching, graph = cpu.watching, node.graph
    if not graph:
        for index in range(_claim_count(cpu, node)):
            _leave(cpu, node, event, _claims(cpu, node)[index], index)
        return
    edge = node.first_edge
    if not edge:
        graph.replay.event = join(watching.history, graph.replay.event, event)
    while edge:
        if not edge.consumer.watch:
            edge.consumer.event = join(watching.history, edge.consumer.event, event)
        edge = edge.next


@native
def _leave(cpu: Aicpu, node: Node, event: int, tensor: TensorArgument, slot: int) -> None:
    watching, buffer, region = cpu.watching, cpu.board.buffers[tensor.buffer], on_stack(Region)
    if not describe_claim(region, tensor, buffer):
        return
    scope, kind = node.submission.manual_scope, claim_kind(tensor)
    is_used = may_use(cpu, node, slot)
    count, previous, alike = 0, NULL, NULL
    legacy = _legacies(cpu, tensor.buffer)
    while legacy:
        following = legacy.next
        if legacy.scope != scope and not is_open(cpu, legacy.scope, legacy.task):
            legacy.scope = 0
        follows = not scope or (not legacy.scope and legacy.task < node.task)
        if follows and kinds_conflict(kind, kind) and covers(region, legacy.region):
            if previous:
                previous.next = following
            else:
                watching.legacies[tensor.buffer].first = following
            give_back(watching.spare_legacies, address_of(legacy))
        else:
            if legacy.scope == scope and legacy.kind == kind:
                if identical(legacy.region, region):
                    alike, count = legacy, _MOST_LEGACIES
                    break
                alike = legacy
            count, previous = count + 1, legacy
        legacy = following
    if alike and count >= _MOST_LEGACIES:
        hull = alike.region
        if not identical(hull, region):
            hull.start, hull.end = min(hull.start, region.start), max(hull.end, region.end)
            hull.width, hull.rank = hull.end - hull.start, 0
        alike.event, alike.task = join(watching.history, alike.event, event), node.task
        alike.is_used |= is_used
        return
    legacy = at(Legacy, take(watching.spare_legacies, size_of(Legacy)))
    legacy.event, legacy.task, legacy.scope, legacy.kind = event, node.task, scope, kind
    legacy.is_used = is_used
    copy_record(legacy.region, region)
    legacy.next = watching.legacies[tensor.buffer].first
    watching.legacies[tensor.buffer].first = legacy


@native
def _legacies(cpu: Aicpu, buffer: int) -> Legacy:
    """Those of an earlier buffer, or from before the host last waited, are dropped first."""
    watching = cpu.watching
    legacies = watching.legacies[buffer]
    serial = serial_of(cpu.board.buffers[buffer])
    if legacies.serial != serial or legacies.era != watching.era:
        legacies.serial, legacies.era = serial, watching.era
        while legacies.first:
            legacy = legacies.first
            legacies.first = legacy.next
            give_back(watching.spare_legacies, address_of(legacy))
    return legacies.first


@native
def _conflicts(legacy: Legacy, tensor: TensorArgument, region: Region) -> bool:
    return kinds_conflict(legacy.kind, claim_kind(tensor)) and overlap(legacy.region, region)


@native
def may_use(cpu: Aicpu, node: Node, slot: int) -> bool:
    callable_ = node.submission.callable
    return callable_ < 0 or cpu.board.callables[callable_].logged_slots >> slot & 1 != 0


@native
def oldest_scope(cpu: Aicpu) -> int:
    """The only manual scope that can have both retired tasks and tasks to come, or 0."""
    tasks = cpu.tasks
    if tasks.retired == cpu.accepted:
        return tasks.manual_scope
    return task_node(tasks, tasks.retired).submission.manual_scope


@native
def is_open(cpu: Aicpu, scope: int, task: int) -> bool:
    return scope != 0 and (task >= cpu.tasks.retired or scope == oldest_scope(cpu))


@native
def may_race(cpu: Aicpu, node: Node) -> bool:
    """Whether an unfinished task of a manual scope may yet race with one that has finished."""
    submission, region = node.submission, on_stack(Region)
    for index in range(submission.tensor_count):
        tensor = tensors_of(submission)[index]
        legacy = _legacies(cpu, tensor.buffer)
        buffer = cpu.board.buffers[tensor.buffer]
        if not (may_use(cpu, node, index) and describe_claim(region, tensor, buffer)):
            continue
        while legacy:
            is_rival = legacy.is_used and legacy.scope == submission.manual_scope
            if is_rival and _conflicts(legacy, tensor, region):
                for after in range(submission.after_count):
                    is_rival &= last_event(cpu, node, after_of(submission)[after]) != legacy.event
                if is_rival:
                    return True
            legacy = legacy.next
    return False
