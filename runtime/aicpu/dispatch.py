"""Choosing a core for each ready block.

A worker runs its tokens in order, each to its end, so ordinary tokens all name the worker's first
free core of their type. A core is *held* only while its task is suspended or has been promised it.
"""

from runtime.aicpu.completion import advance
from runtime.aicpu.graph import count_behind, leave_queue
from runtime.aicpu.state import Aicpu, Node, Worker, give_back
from runtime.board import AIC, AIV, CHEAP_NS, CORES_PER_CLUSTER, QUEUE_NS, RESERVED, TOKEN_SLOTS
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of
from runtime.native.waiting import ring


@native
def dispatch(cpu: Aicpu) -> bool:
    """Issue what there is room for. Returns whether anything was."""
    cube, vector = cpu.ready[AIC], cpu.ready[AIV]
    cube_blocked = vector_blocked = False
    _issue_followers(cpu)
    while True:
        oldest = NULL if cube_blocked else cube.first
        other = NULL if vector_blocked else vector.first
        if not oldest or (other and other.submission.id < oldest.submission.id):
            oldest = other
        if not oldest:
            break
        if not _issue_ready(cpu, oldest):
            cube_blocked |= oldest.core_type == AIC
            vector_blocked |= oldest.core_type == AIV
        elif oldest.first_edge:
            _issue_followers(cpu)
    published = False
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        if worker.published != worker.issued:
            worker.link.issued = worker.published = worker.issued
            ring(worker.link.bell)
            published = True
    return published


@native
def _issue_ready(cpu: Aicpu, node: Node) -> bool:
    if node.submission.sync_start:
        return _issue_together(cpu, node)
    worker = _least_busy(cpu, node.core_type)
    if not worker or not _has_room(worker, node.core_type):
        return False
    _issue(cpu, worker, node)
    return True


@native
def _issue_followers(cpu: Aicpu) -> None:
    for core_type in range(2):
        waiting = cpu.ready[core_type].first
        if waiting and waiting.submission.sync_start:
            return  # a long chain must not starve a task that needs the cores to drain
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        while worker.followers.first and _has_room(worker, worker.followers.first.core_type):
            _issue(cpu, worker, worker.followers.first)


@native
def _least_busy(cpu: Aicpu, core_type: int) -> Worker:
    best, lowest = NULL, 0
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        load = worker.load_ns + worker.held_cores * QUEUE_NS
        if worker.open_core[core_type] >= 0 and (not best or load < lowest):
            best, lowest = worker, load
    return best


@native
def _free_slots(worker: Worker) -> int:
    # The slot of the token that was taken last is kept, in case the worker dies running it.
    return TOKEN_SLOTS - 1 - (worker.issued - worker.taken)


@native
def _has_room(worker: Worker, core_type: int) -> bool:
    has_core = worker.open_core[core_type] >= 0
    return has_core and worker.load_ns < QUEUE_NS and _free_slots(worker) > 0


@native
def _issue(cpu: Aicpu, worker: Worker, node: Node) -> None:
    """Queue the task's next block on the worker."""
    submission = node.submission
    returned = node.returned
    if returned:
        block, node.returned = returned.block, returned.next
        give_back(cpu.returned_blocks, address_of(returned))
    else:
        block = node.next_block
        node.next_block += 1
    cost = cpu.cost_ns[submission.callable] or QUEUE_NS
    charge = 0 if cost < CHEAP_NS else min(cost, QUEUE_NS)
    _write_token(worker, node, block, worker.open_core[node.core_type], worker.link.epoch, charge)
    worker.load_ns += charge
    worker.outstanding[node.core_type] += 1
    if node.next_block == submission.blocks and not node.returned:
        leave_queue(node)
    if submission.blocks == 1:
        node.leads_on = worker.index
        edge = node.first_edge
        while edge:
            count_behind(edge, worker.index)
            advance(cpu, edge.consumer)
            edge = edge.next


@native
def _issue_together(cpu: Aicpu, node: Node) -> bool:
    """Give every block a core of its own, or none. The task stays first in line until it fits."""
    board, core_type = cpu.board, node.core_type
    blocks = node.submission.blocks
    for index in range(board.workers):
        worker = cpu.workers[index]
        if worker.outstanding[core_type] or _free_slots(worker) < blocks:
            return False
    idle = 0
    for core in range(board.clusters * CORES_PER_CLUSTER):
        idle += _is_free(cpu, core, core_type)
    if idle < blocks:
        return False
    turn = 0
    while node.next_block < blocks:
        worker = cpu.workers[turn % board.workers]
        core = worker.open_core[core_type]
        if core >= 0:
            hold_core(cpu, worker, core, node, worker.issued)
            _write_token(worker, node, node.next_block, core, RESERVED, 0)
            node.next_block += 1
        turn += 1
    leave_queue(node)
    return True


@native
def _write_token(
    worker: Worker, node: Node, block: int, core: int, epoch: int, charge: int
) -> None:
    token = worker.link.tokens[worker.issued % TOKEN_SLOTS]
    token.submission, token.block, token.core = node.submission, block, core
    token.epoch, token.charge_ns = epoch, charge
    worker.issued += 1
    node.issued = True


@native
def hold_core(cpu: Aicpu, worker: Worker, core: int, node: Node, token: int) -> None:
    cpu.holds[core].node, cpu.holds[core].token = node, token
    worker.held_cores += 1
    find_open_core(cpu, worker, node.core_type)


@native
def release_core(cpu: Aicpu, worker: Worker, core: int) -> None:
    core_type = cpu.holds[core].node.core_type
    cpu.holds[core].node = NULL
    worker.held_cores -= 1
    find_open_core(cpu, worker, core_type)


@native
def find_open_core(cpu: Aicpu, worker: Worker, core_type: int) -> None:
    for cluster in range(worker.index, cpu.board.clusters, cpu.board.workers):
        for core in range(cluster * CORES_PER_CLUSTER, (cluster + 1) * CORES_PER_CLUSTER):
            if _is_free(cpu, core, core_type):
                worker.open_core[core_type] = core
                return
    worker.open_core[core_type] = -1


@native
def _is_free(cpu: Aicpu, core: int, core_type: int) -> bool:
    return (AIV if core % CORES_PER_CLUSTER else AIC) == core_type and not cpu.holds[core].node
