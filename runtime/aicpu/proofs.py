"""Proves from a manual scope's arguments that its tasks cannot race, so that they need no log.

The proof *holds* while `after` orders every two tasks whose claims conflict. If it still does when
the scope ends, the tasks that have not started are *trusted*: they run as any other task does.

A task that could start earlier is trusted in advance if its arguments say exactly what it touches.
At the first task that is not like that, or that breaks the proof, a *gate* holds up all new work
until those are over, and `catching_up` enters their accesses in the history after all.
"""

from runtime.aicpu.catching_up import catch_up
from runtime.aicpu.graph import add_edge, new_join, reset, task_node
from runtime.aicpu.state import (
    PROOF_BUCKET_SHIFT,
    PROOF_BYTES,
    PROOF_TASKS,
    Aicpu,
    Bucket,
    Grids,
    KnownBuffer,
    Node,
    Proof,
    Sequence,
)
from runtime.aicpu.tensormap import describe_claims, enter_claims, forget, forget_buffer, search
from runtime.aicpu.watching import meet, reaches_out
from runtime.board import (
    HOST_ACCESS,
    MAX_AFTER,
    NO_KERNEL,
    RENEW,
    REPLAY,
    WHOLE_LINES,
    WRITES,
    Submission,
)
from runtime.history import EVENTS, History
from runtime.limits import MAX_BUFFERS
from runtime.native.functions import apart, native
from runtime.native.pointers import address_of, array_at, at, copy_record, size_of
from runtime.native.submissions import after_of, is_covered, serial_of, tensors_of
from runtime.native.system import memcpy, reserve_pages
from runtime.races.events import join, new_event, note_successor

# In the tensormap's units. Without joins, N writes and then N reads of them all would take N².
_FREE_WORK, _WORK_PER_TASK = 1 << 20, 1 << 10


@native
def prove(cpu: Aicpu, tasks: Sequence, node: Node) -> None:
    """Call it for each task as it is admitted."""
    if not cpu.board.watched_bytes:
        return
    proof, submission = _proof_for(cpu), node.submission
    follows_all = submission.callable == HOST_ACCESS and not submission.tensor_count
    if follows_all and tasks.retired == submission.id:  # the rest of the scope starts afresh
        conclude(cpu, tasks, submission.id)
    elif submission.manual_scope != proof.scope and submission.callable != RENEW:
        conclude(cpu, tasks, submission.id)
        _begin(cpu, proof, submission)
    if proof.holds:
        _extend(cpu, proof, node)
    if proof.gate:
        add_edge(cpu, proof.gate, node, False)
    if submission.callable == REPLAY or (submission.callable >= 0 and reaches_out(cpu, node)):
        proof.clear_from = submission.id + 1


@native
def _proof_for(cpu: Aicpu) -> Proof:
    return cpu.recorded_proof if cpu.inferring else cpu.proof


@native
def conclude(cpu: Aicpu, tasks: Sequence, stop: int) -> None:
    """The scope has no task from `stop` on."""
    proof = _proof_for(cpu)
    if proof.holds and not proof.may_skip_logs:
        for task in range(max(proof.first_task, tasks.retired), stop):
            node = task_node(tasks, task)
            node.is_trusted |= not (node.issued or node.watch)
    proof.scope, proof.holds, proof.may_skip_logs = 0, False, False


@native
def _begin(cpu: Aicpu, proof: Proof, submission: Submission) -> None:
    proof.scope = submission.manual_scope
    if not proof.scope or proof.gate:  # which still needs the last scope's records
        return
    if not proof.map:
        _reserve(cpu, proof)
    for index in range(proof.task_count):
        forget(proof.map, proof.map.tasks.nodes[index])
    proof.first_task, proof.task_count, proof.used_bytes = submission.id, 0, 0
    proof.order.event_count = proof.order.search_start = proof.unlogged = 0
    proof.map.exact_work, proof.holds = _FREE_WORK, True
    # A gate must not wait for a task that waits for a signal from behind the gate.
    proof.may_skip_logs = not cpu.inferring and proof.clear_from <= cpu.tasks.retired


@apart
def _reserve(cpu: Aicpu, proof: Proof) -> None:
    proof.order = at(History, reserve_pages(size_of(History)))
    if not cpu.inferring:
        proof.buffers = array_at(KnownBuffer, reserve_pages(size_of(KnownBuffer) * MAX_BUFFERS))
    proof.records = reserve_pages(PROOF_BYTES)
    own = proof.map = at(Aicpu, reserve_pages(size_of(Aicpu)))
    own.board, own.is_exact, own.judging = cpu.board, True, proof
    own.tasks.nodes = array_at(Node, reserve_pages(size_of(Node) * PROOF_TASKS))
    own.tasks.grids = array_at(Grids, reserve_pages(size_of(Grids) * MAX_BUFFERS))
    own.bucket_shift = PROOF_BUCKET_SHIFT
    own.buckets = array_at(Bucket, reserve_pages(size_of(Bucket) << PROOF_BUCKET_SHIFT))


@native
def _extend(cpu: Aicpu, proof: Proof, node: Node) -> None:
    submission, was_skipping = node.submission, proof.may_skip_logs
    has_room = proof.task_count < PROOF_TASKS and proof.used_bytes + submission.size <= PROOF_BYTES
    proof.holds = has_room and proof.order.event_count + MAX_AFTER + 1 < EVENTS
    if proof.holds:
        proof.may_skip_logs = was_skipping and _is_known(cpu, node)
        _judge_claims(cpu, proof, _keep(proof, submission))
    proof.may_skip_logs &= proof.holds
    if proof.may_skip_logs:
        proof.cores[proof.unlogged] = -1
        node.is_trusted, proof.unlogged = True, proof.task_count
    elif was_skipping:
        _close_gate(cpu, proof)


@native
def _is_known(cpu: Aicpu, node: Node) -> bool:
    """Whether its arguments say exactly what it reads and writes."""
    board, submission = cpu.board, node.submission
    if submission.callable < 0:
        return submission.callable == NO_KERNEL and not submission.tensor_count
    kernel = board.callables[submission.callable]
    if not kernel.has_fixed_accesses or submission.blocks != 1 or submission.has_predicate:
        return False
    for slot in range(submission.tensor_count):
        tensor, elements = tensors_of(submission)[slot], 1
        for axis in range(tensor.rank):
            elements *= tensor.shape[axis]
        buffer = board.buffers[tensor.buffer]
        if kernel.fixed_accesses[slot].elements not in (0, elements):
            return False
        if buffer.peer_count or not is_covered(board, buffer):
            return False
        for other in range(slot if tensor.access & WRITES else 0):
            earlier = tensors_of(submission)[other]
            if earlier.access & WRITES and meet(buffer, tensor, earlier):
                return False  # GM would keep only the later store's values
    return True


@native
def _keep(proof: Proof, submission: Submission) -> Node:
    """A copy of the task that outlasts it, with its place in the order that `after` gives."""
    nodes, order = proof.map.tasks.nodes, proof.order
    node, copy = nodes[proof.task_count], proof.records + proof.used_bytes
    memcpy(copy, address_of(submission), submission.size)
    proof.task_count, proof.used_bytes = proof.task_count + 1, proof.used_bytes + submission.size
    reset(node)
    node.submission, node.task, event = at(Submission, copy), submission.id, 0
    for index in range(submission.after_count):
        place = after_of(submission)[index] - proof.first_task
        event = join(order, event, nodes[place].event if place >= 0 else 0)
    node.event = new_event(order, event, 0)
    for index in range(submission.after_count):
        place = after_of(submission)[index] - proof.first_task
        note_successor(order, nodes[place].event if place >= 0 else 0, node.event)
    return node


@native
def _judge_claims(cpu: Aicpu, proof: Proof, node: Node) -> None:
    own, submission = proof.map, node.submission
    if submission.callable in (HOST_ACCESS, RENEW):  # these are ordered without `after`
        return
    for slot in range(submission.tensor_count):
        tensor = tensors_of(submission)[slot]
        if not cpu.inferring:
            _note_buffer(cpu, proof, tensor.buffer, node.task)
        elif tensor.access & WHOLE_LINES:  # a swap may move it to other places in its lines
            proof.holds = False
    describe_claims(own, node, tensors_of(submission), submission.tensor_count)
    own.exact_work += _WORK_PER_TASK
    claim = node.entries
    while claim and proof.may_skip_logs:
        access = cpu.board.callables[submission.callable].fixed_accesses[claim.slot]
        is_written = tensors_of(submission)[claim.slot].access & WRITES != 0
        claim.is_loaded = access.load_site >= 0
        claim.has_unread_values = is_written and not claim.is_loaded
        claim = claim.next_of_node
    for loads in (True, False):  # an update in place may come as two arguments
        claim = node.entries
        while claim:
            if (claim.is_loaded != 0) == loads:
                search(own, own.tasks, claim, True)
            claim = claim.next_of_node
    enter_claims(own, own.tasks, node)
    event = join(proof.order, node.event, proof.short_cuts)
    note_successor(proof.order, node.event, event)
    node.event, proof.short_cuts = event, 0
    proof.holds &= own.exact_work > 0


@native
def _note_buffer(cpu: Aicpu, proof: Proof, index: int, task: int) -> None:
    """The host may give a buffer's index to another while the scope lasts."""
    known, buffer = proof.buffers[index], cpu.board.buffers[index]
    if known.first_task < proof.first_task or serial_of(known.buffer) != serial_of(buffer):
        known.first_task = task
        copy_record(known.buffer, buffer)
        forget_buffer(proof.map.tasks, index)


@apart
def _close_gate(cpu: Aicpu, proof: Proof) -> None:
    tasks = cpu.tasks
    for task in range(max(proof.first_task, tasks.retired), proof.first_task + proof.unlogged):
        if not task_node(tasks, task).done:
            proof.gate = proof.gate if proof.gate else new_join(cpu)
            add_edge(cpu, task_node(tasks, task), proof.gate, False)
    if not proof.gate:
        catch_up(cpu)
