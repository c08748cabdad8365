"""The AICPU's part in finding races: which tasks to watch, and failing those that raced.

A task is watched if it has several cores. It is also *traced* if it could race with other tasks:
through signals or windows, or in a manual scope unless `proofs` trusts it. From the first traced
task until the host has waited for them all, every task passes on the events that it follows
(`lineage`).
"""

from runtime.aicpu.failures import mark_tensor, publish
from runtime.aicpu.graph import task_node
from runtime.aicpu.lineage import announce, bequeath, inherit, may_race, oldest_scope
from runtime.aicpu.regions import describe_claim, overlap
from runtime.aicpu.state import OUTPUTS, SCOPE_FLOORS, Aicpu, Legacies, Node, Region
from runtime.board import (
    DEADLOCKED,
    HOST_ACCESS,
    MIX,
    NO_KERNEL,
    NO_SITE,
    RACED,
    REPLAY,
    WHOLE_LINES,
    WRITES,
    Buffer,
    Failure,
    TensorArgument,
)
from runtime.history import (
    EVENTS,
    HOST,
    IN_STEP,
    RACES,
    SYNCHRONISES,
    USES_SIGNALS,
    VIEWS,
    WINDOWS,
    History,
    Watch,
)
from runtime.limits import MAX_BUFFERS
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, array_at, copy_record, on_stack, size_of
from runtime.native.submissions import binding_of, is_covered, shape_of, slots_of, tensors_of
from runtime.native.system import free, getpid, reserve_pages
from runtime.races.events import (
    history_of,
    join,
    lock,
    new_event,
    race_before,
    unlock,
    watch_at,
    widened,
)
from runtime.records import CACHE_LINE, Array


@native
def start_watching(cpu: Aicpu) -> None:
    watching = cpu.watching
    watching.history, watching.pid = history_of(cpu.board), getpid()
    watching.legacies = array_at(Legacies, reserve_pages(size_of(Legacies) * MAX_BUFFERS))


@native
def reaches_out(cpu: Aicpu, node: Node) -> bool:
    """Whether it uses signals or windows."""
    board, submission = cpu.board, node.submission
    if board.callables[submission.callable].order & USES_SIGNALS:
        return True
    if board.has_windows:
        for index in range(submission.tensor_count):
            if board.buffers[tensors_of(submission)[index].buffer].peer_count:
                return True
    return False


@native
def must_start_afresh(cpu: Aicpu, node: Node) -> bool:
    """Whether its order is only known once its producers are over, so it cannot queue behind."""
    if not cpu.board.watched_bytes:
        return False
    if reaches_out(cpu, node):
        return True
    if not _is_suspect(node):
        return False
    return cpu.watching.signalled != 0 or cpu.board.callables[node.submission.callable].order != 0


@native
def _is_suspect(node: Node) -> bool:
    """Whether it may race with another task of its manual scope."""
    return node.submission.manual_scope != 0 and not node.is_trusted


@native
def trace_from_now(cpu: Aicpu) -> None:
    if not cpu.watching.is_tracing:
        cpu.watching.is_tracing = cpu.board.tracing = True


@native
def open_watch(cpu: Aicpu, node: Node) -> None:
    """Before the task's first block is issued."""
    board, watching, submission = cpu.board, cpu.watching, node.submission
    if node.watch or not board.watched_bytes:
        return
    goes_abroad = reaches_out(cpu, node)
    is_traced = goes_abroad or _is_suspect(node)
    if is_traced or submission.blocks > 1 or node.core_type == MIX:
        slots = _slots_to_log(cpu, node)
        if is_traced:
            kernel = board.callables[submission.callable]
            watching.signalled |= goes_abroad or kernel.order != 0
            trace_from_now(cpu)
        # A SIMT block's threads may hand over to each other by way of other blocks.
        relays = submission.has_shape and board.callables[submission.callable].order
        if is_traced or slots or relays:
            start_watch(cpu, node, slots)


@native
def _slots_to_log(cpu: Aicpu, node: Node) -> int:
    board, submission = cpu.board, node.submission
    kernel, tensors = board.callables[submission.callable], tensors_of(submission)
    count, slots = submission.tensor_count - submission.has_predicate, 0
    private_slots = kernel.private_in_block
    if submission.blocks > 1 and not submission.has_shape:
        private_slots &= kernel.private_slots[0]
    for axis in range(3 * submission.has_shape):
        if shape_of(submission).blocks[axis] > 1:
            private_slots &= kernel.private_slots[axis]
    for slot in range(count):
        buffer = board.buffers[tensors[slot].buffer]
        aliases, is_written = 0, False
        for other in range(count):
            if kernel.logged_slots >> other & 1 and _meet(buffer, tensors[slot], tensors[other]):
                aliases |= 1 << other
                is_written |= tensors[other].access & WRITES != 0
        is_private = aliases == private_slots & 1 << slot
        if tensors[slot].access & WHOLE_LINES:
            is_private &= _rows_start_lines(buffer, tensors[slot])
        may_conflict = is_written and aliases & ~kernel.atomic_slots != 0 and not is_private
        if may_conflict or buffer.peer_count or _is_suspect(node):
            if is_covered(board, buffer):
                slots |= kernel.logged_slots & 1 << slot
            else:
                cpu.watching.history.forgotten += 1
            if buffer.peer_count and not board.used_windows:
                board.used_windows = True
    return slots


@native
def _rows_start_lines(buffer: Buffer, tensor: TensorArgument) -> bool:
    """If so, no two rows share a line."""
    last, starts = tensor.rank - 1, tensor.origin
    for axis in range(last):
        starts |= tensor.strides[axis] if tensor.shape[axis] > 1 else 0
    is_packed = tensor.shape[last] == 1 or tensor.strides[last] == 1
    return is_packed and (starts << buffer.item_shift) % CACHE_LINE == 0


@native
def _meet(buffer: Buffer, first: TensorArgument, second: TensorArgument) -> bool:
    a, b = on_stack(Region), on_stack(Region)
    if first.buffer != second.buffer or not describe_claim(a, first, buffer):
        return False
    return describe_claim(b, second, buffer) and overlap(a, b)


@native
def start_watch(cpu: Aicpu, node: Node, slots: int) -> None:
    board, watching, submission = cpu.board, cpu.watching, node.submission
    history, index = watching.history, watching.free_watch
    if index:
        watching.free_watch = watch_at(board, index).next_free
    else:
        watching.watch_count += 1
        index = watching.watch_count
    watch = watch_at(board, index)
    watch.slots, watch.race, watch.end, watch.runs_on = slots, 0, 0, False
    watch.arrivals[0] = watch.arrivals[1] = 0
    order = board.callables[submission.callable].order
    watch.synchronises, watch.is_in_step = order & SYNCHRONISES, order & IN_STEP
    watch.retired, watch.oldest_domain = cpu.tasks.retired, _domain(cpu, oldest_scope(cpu), 0)
    watch.beside_scopes = watching.is_tracing
    party = watch.party
    party.task, party.step, party.rank = node.task, submission.id, board.rank
    party.site_code, party.site_instruction = submission.site_code, submission.site_instruction
    party.callable, party.blocks = submission.callable, submission.blocks

    lock(history, watching.pid)
    party.first_view = history.view_count
    for slot in range(submission.tensor_count):
        copy_record(history.views[(party.first_view + slot) % VIEWS], tensors_of(submission)[slot])
    history.view_count += submission.tensor_count
    watch.host = _host_event(cpu, node)
    inherited = _inherit(cpu, node) if watching.is_tracing else 0
    watch.start = new_event(history, inherited, watch.host)
    event = history.events[watch.start & EVENTS - 1]
    event.task, event.race = watch.start, race_before(history, inherited, watch.host)
    copy_record(history.parties[watch.start & EVENTS - 1], party)
    if watching.is_tracing:
        announce(cpu, node, watch.start)
    _choose_domain(cpu, node, watch)
    unlock(history)
    node.watch = index


@native
def _domain(cpu: Aicpu, scope: int, replay: int) -> int:
    """Each replay runs its scopes anew, and so does a scope once the host has waited within it."""
    run = 2 * (replay or cpu.watching.era) + (replay != 0)
    return WINDOWS - 1 - ((run & (1 << 30) - 1) << 32 | scope)


@native
def _choose_domain(cpu: Aicpu, node: Node, watch: Watch) -> None:
    watch.domain, watch.floor = watch.start, cpu.watching.history.access_count + 1
    if _is_suspect(node):
        scope = node.submission.manual_scope
        watch.domain = _domain(cpu, scope, node.task + 1 if node.graph else 0)
        known = cpu.watching.scope_floors[-watch.domain % SCOPE_FLOORS]
        if known.domain != watch.domain:
            # If it has lost its place to another scope, only an older floor is safe.
            evicted = known.last_task >= cpu.tasks.retired and known.domain != 0
            known.domain, known.floor = watch.domain, known.floor if evicted else watch.floor
        known.last_task, watch.floor = max(known.last_task, node.task), known.floor


@native
def _host_event(cpu: Aicpu, node: Node) -> int:
    known = (node.graph.replay if node.graph else node).submission.host_event
    return max(widened(cpu.watching.history, known) if known else 0, cpu.watching.era)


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
def _inherit(cpu: Aicpu, node: Node) -> int:
    return inherit(cpu, node, _claims(cpu, node), _claim_count(cpu, node))


@native
def first_event_of_replay(cpu: Aicpu, replay: Node) -> int:
    if cpu.watching.is_tracing:
        lock(cpu.watching.history, cpu.watching.pid)
        replay.event = _inherit(cpu, replay)
        unlock(cpu.watching.history)
    return replay.event


@native
def close_watch(cpu: Aicpu, node: Node) -> None:
    """A node is over. If it raced, or follows a task that did, give it that race's mark."""
    watching, submission = cpu.watching, node.submission
    history, command = watching.history, submission.callable if submission else NO_KERNEL
    if command == HOST_ACCESS or not (submission or node.graph):
        return
    event, race = node.event, 0
    lock(history, watching.pid)
    if node.watch:
        watch = watch_at(cpu.board, node.watch)
        event, race = watch.end or watch.start, watch.race
        if not race and node.failure and node.failure.fault.cause == DEADLOCKED:
            race = _race_since(history, watch.host)
        watch.next_free, watching.free_watch = watching.free_watch, node.watch
    elif submission and command != REPLAY:
        event = _inherit(cpu, node)
    if watching.is_tracing and event:
        if not submission:
            bequeath(cpu, node, event, NULL, 0)
        else:
            announce(cpu, node, event)
            bequeath(cpu, node, event, _claims(cpu, node), _claim_count(cpu, node))
        if not node.graph and (node.watch or command == REPLAY):
            watching.all_ended = join(history, watching.all_ended, event)
        if command >= 0:
            race = race or race_before(history, event, _host_event(cpu, node))
            if not race:
                _note_outputs(cpu, node, event)
    # Whatever else went wrong may be a data race's doing. False sharing loses nothing here.
    if race and not (node.failure and history.races[race % RACES].false_sharing):
        node.mark = _mark_of(cpu, race)
        free(address_of(node.failure))
        node.failure = NULL
    unlock(history)
    node.watch = node.event = 0


@native
def _race_since(history: History, host: int) -> int:
    """The latest race between tasks, unless the host has waited since.

    It cancels the tasks that follow it if it is found in time, and a signal then never comes.
    """
    race = history.races[history.race_count % RACES]
    is_recent = history.race_count != 0 and race.found_at >= host
    return history.race_count if is_recent and race.sides[0].access.domain < 0 else 0


@native
def _note_outputs(cpu: Aicpu, node: Node, event: int) -> None:
    watching, submission = cpu.watching, node.submission
    for index in range(submission.tensor_count):
        tensor = tensors_of(submission)[index]
        if tensor.access & WRITES:
            output = watching.outputs[watching.output_count % OUTPUTS]
            watching.output_count += 1
            output.event, output.host = event, _host_event(cpu, node)
            output.key = cpu.board.buffers[tensor.buffer].key
            copy_record(output.tensor, tensor)


@native
def _mark_of(cpu: Aicpu, number: int) -> int:
    """The first time, this tells the host."""
    race, rank = cpu.watching.history.races[number % RACES], cpu.board.rank
    if not race.marks[rank]:
        party, failure = race.sides[1].party, on_stack(Failure)
        if party.rank != rank:
            party = race.sides[0].party
        failure.task, failure.callable = party.task if party.rank == rank else 0, party.callable
        failure.site_code, failure.site_instruction = party.site_code, party.site_instruction
        failure.blocks, failure.core = party.blocks, race.sides[1].access.core
        fault = failure.fault
        fault.cause, fault.block, fault.site, fault.values[0] = RACED, 0, NO_SITE, number
        race.published, race.marks[rank] = True, publish(cpu, failure)
    return race.marks[rank]


@native
def before_host_access(cpu: Aicpu, node: Node) -> None:
    """The host will have waited for the node's producers; if it has no tensor, for every task."""
    board, watching, tasks = cpu.board, cpu.watching, cpu.tasks
    history, has_tensor = watching.history, node.submission.tensor_count != 0
    if not board.watched_bytes or not (watching.is_tracing or history.spreads != board.spreads):
        return
    lock(history, watching.pid)
    if history.spreads != board.spreads:
        board.spreads = history.spreads
        _mark_late_losses(cpu)
    seen = _inherit(cpu, node) if has_tensor else watching.all_ended
    if seen:
        history.host = new_event(history, history.host, seen)
        event = history.events[history.host & EVENTS - 1]
        event.task, event.race = HOST, 0
    if has_tensor and seen:
        for task in range(node.task - 1, tasks.retired - 1, -1):
            other = task_node(tasks, task)
            if other.done or not _is_suspect(other):
                continue
            if may_race(cpu, other):
                board.doubted = max(board.doubted, task + 1)
                break
    elif not has_tensor and tasks.retired == node.task == cpu.accepted - 1:
        watching.era, watching.all_ended = history.host, 0
        watching.is_tracing = watching.signalled = board.tracing = False
    unlock(history)


@native
def _mark_late_losses(cpu: Aicpu) -> None:
    """Mark the outputs of the tasks that were over before their race was found."""
    board, watching = cpu.board, cpu.watching
    for index in range(min(watching.output_count, OUTPUTS)):
        output = watching.outputs[index]
        race = race_before(watching.history, output.event, output.host)
        if race:
            output.event, mark = 0, _mark_of(cpu, race)
            if 0 < output.key == board.buffers[output.tensor.buffer].key:
                mark_tensor(cpu, output.tensor, mark)
