"""The AICPU's part in finding races: which tasks to watch. `race_losses` acts on the verdicts.

A task is watched if it has several cores. It is also *traced* if it could race with other tasks:
through signals or windows, or in a manual scope unless `proofs` trusts it. From the first traced
task until the host has waited for them all, every task passes on the events that it follows
(`lineage`).
"""

from runtime.aicpu.lineage import announce, inherit, oldest_scope
from runtime.aicpu.regions import describe_claim, overlap
from runtime.aicpu.state import SCOPE_FLOORS, Aicpu, Legacies, Node, Region
from runtime.board import (
    MIX,
    WHOLE_LINES,
    WRITES,
    Buffer,
    TensorArgument,
)
from runtime.history import (
    EVENTS,
    IN_STEP,
    SYNCHRONISES,
    USES_SIGNALS,
    VIEWS,
    WINDOWS,
    Watch,
)
from runtime.limits import MAX_BUFFERS
from runtime.native.functions import native
from runtime.native.pointers import array_at, copy_record, on_stack, size_of
from runtime.native.submissions import is_covered, shape_of, tensors_of
from runtime.native.system import getpid, reserve_pages
from runtime.races.events import (
    history_of,
    lock,
    new_event,
    race_before,
    unlock,
    watch_at,
    widened,
)
from runtime.records import CACHE_LINE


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
    if not is_suspect(node):
        return False
    synchronises = cpu.board.callables[node.submission.callable].order != 0
    return synchronises or cpu.watching.signalled != 0 or node.is_behind_unannounced != 0


@native
def is_suspect(node: Node) -> bool:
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
    is_traced = goes_abroad or is_suspect(node)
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
            if kernel.logged_slots >> other & 1 and meet(buffer, tensors[slot], tensors[other]):
                aliases |= 1 << other
                is_written |= tensors[other].access & WRITES != 0
        is_private = aliases == private_slots & 1 << slot
        if tensors[slot].access & WHOLE_LINES:
            is_private &= _rows_start_lines(buffer, tensors[slot])
        may_conflict = is_written and aliases & ~kernel.atomic_slots != 0 and not is_private
        if may_conflict or buffer.peer_count or is_suspect(node):
            if is_covered(board, buffer):
                slots |= kernel.logged_slots & 1 << slot
            else:
                cpu.watching.history.forgotten += 1
            if buffer.peer_count and not board.used_windows:
                board.used_windows = True
    return slots


@native
def _slots_kept_in_gm(cpu: Aicpu, node: Node, logged: int) -> int:
    """Every write that could race with theirs must come through the same argument."""
    board, submission, tensors = cpu.board, node.submission, tensors_of(node.submission)
    slots = 0 if is_suspect(node) else logged & board.callables[submission.callable].tile_slots
    for slot in range(submission.tensor_count if slots else 0):
        buffer = board.buffers[tensors[slot].buffer]
        for other in range(submission.tensor_count):
            is_rival = other != slot and tensors[other].access & WRITES != 0
            if buffer.peer_count or (is_rival and meet(buffer, tensors[slot], tensors[other])):
                slots &= ~(1 << slot)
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
def meet(buffer: Buffer, first: TensorArgument, second: TensorArgument) -> bool:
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
    watch.kept_in_gm = _slots_kept_in_gm(cpu, node, slots)
    watch.arrivals[0] = watch.arrivals[1] = 0
    order = board.callables[submission.callable].order
    watch.synchronises, watch.is_in_step = order & SYNCHRONISES, order & IN_STEP
    watch.retired, watch.oldest_domain = cpu.tasks.retired, _domain(cpu, oldest_scope(cpu), 0)
    watch.beside_scopes = watching.is_tracing
    party = watch.party
    party.task, party.step, party.rank = node.task, submission.id, board.rank
    party.site_code, party.site_instruction = submission.site_code, submission.site_instruction
    party.callable, party.blocks, party.replay_code = submission.callable, submission.blocks, 0
    if node.graph:
        replay = node.graph.replay.submission
        party.replay_code, party.replay_instruction = replay.site_code, replay.site_instruction

    lock(history, watching.pid)
    party.first_view = history.view_count
    for slot in range(submission.tensor_count):
        copy_record(history.views[(party.first_view + slot) % VIEWS], tensors_of(submission)[slot])
    history.view_count += submission.tensor_count
    watch.host = host_event_of(cpu, node)
    inherited = inherit(cpu, node) if watching.is_tracing else 0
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
def domain_of_scope(cpu: Aicpu, node: Node) -> int:
    """0 outside a manual scope."""
    scope = node.submission.manual_scope
    return _domain(cpu, scope, node.task + 1 if node.graph else 0) if scope else 0


@native
def _choose_domain(cpu: Aicpu, node: Node, watch: Watch) -> None:
    watch.domain, watch.floor = watch.start, cpu.watching.history.access_count + 1
    if is_suspect(node):
        watch.domain = domain_of_scope(cpu, node)
        known = cpu.watching.scope_floors[-watch.domain % SCOPE_FLOORS]
        if known.domain != watch.domain:
            # If it has lost its place to another scope, only an older floor is safe.
            evicted = known.last_task >= cpu.tasks.retired and known.domain != 0
            known.domain, known.floor = watch.domain, known.floor if evicted else watch.floor
        known.last_task, watch.floor = max(known.last_task, node.task), known.floor


@native
def host_event_of(cpu: Aicpu, node: Node) -> int:
    known = (node.graph.replay if node.graph else node).submission.host_event
    return max(widened(cpu.watching.history, known) if known else 0, cpu.watching.era)


@native
def first_event_of_replay(cpu: Aicpu, replay: Node) -> int:
    if cpu.watching.is_tracing:
        lock(cpu.watching.history, cpu.watching.pid)
        replay.event = inherit(cpu, replay)
        unlock(cpu.watching.history)
    return replay.event
