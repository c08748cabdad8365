"""Choosing a worker and a core for each ready block."""

from runtime.aicpu.completion import advance
from runtime.aicpu.cores import count_idle, first_idle, hold_core
from runtime.aicpu.graph import count_behind, leave_queue
from runtime.aicpu.state import Aicpu, Node, Worker, give_back
from runtime.aicpu.watching import open_watch
from runtime.board import (
    CHEAP_NS,
    CORES_PER_CLUSTER,
    MIX,
    QUEUE_NS,
    RESERVED,
    RING_AHEAD,
    TOKEN_SLOTS,
)
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of
from runtime.native.system import prefetch
from runtime.native.waiting import ring

_EVERY_QUEUE = 0b111
# Such tasks cost more to spread: their history moves between CPUs too, and they share its lock.
_CHEAP_IF_WATCHED_NS = 3 * CHEAP_NS
_PRIME_STEPS = (65_539, 65_543, 65_551, 65_557)  # each above any count of blocks


@native
def dispatch(cpu: Aicpu) -> bool:
    """Issue what there is room for, oldest first. Returns whether anything was."""
    blocked = 0  # a bit for each ready queue
    _issue_followers(cpu)
    while True:
        oldest = NULL
        for core_type in range(MIX + 1):
            first = NULL if blocked >> core_type & 1 else cpu.ready[core_type].first
            if first and (not oldest or first.task < oldest.task):
                oldest = first
        if not oldest:
            break
        if _issue_ready(cpu, oldest):
            if oldest.first_edge:
                _issue_followers(cpu)
        # So that a task which needs many cores cannot starve, younger ones leave them alone.
        elif oldest.core_type == MIX:
            blocked = _EVERY_QUEUE
        else:
            blocked |= 1 << oldest.core_type | oldest.submission.sync_start << MIX
    published = False
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        if worker.published != worker.issued:
            worker.link.issued = worker.published = worker.issued
            ring(worker.bell)
            published = True
    return published


@native
def _issue_ready(cpu: Aicpu, node: Node) -> bool:
    if node.submission.sync_start:
        return _issue_together(cpu, node)
    if node.core_type == MIX:
        return _reserve_block(cpu, node)
    worker = _least_busy(cpu, node.core_type)
    if not worker or not _has_room(worker, node.core_type):
        return False
    _issue(cpu, worker, node)
    return True


@native
def _issue_followers(cpu: Aicpu) -> None:
    for core_type in range(MIX + 1):
        waiting = cpu.ready[core_type].first
        if waiting and (core_type == MIX or waiting.submission.sync_start):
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
        if worker.open_core[core_type] >= 0 and (not best or _load(worker) < lowest):
            best, lowest = worker, _load(worker)
    return best


@native
def _load(worker: Worker) -> int:
    return worker.load_ns + worker.held_cores * QUEUE_NS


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
        block = _shuffled(cpu.board.seed, node.next_block, submission.blocks)
        node.next_block += 1
    if not node.issued:
        open_watch(cpu, node)
    cost = cpu.cost_ns[submission.callable] or QUEUE_NS
    cheap_ns = _CHEAP_IF_WATCHED_NS if node.watch and submission.blocks == 1 else CHEAP_NS
    charge = 0 if cost < cheap_ns else min(cost, QUEUE_NS)
    core = worker.open_core[node.core_type]
    _write_token(worker, node, block, core, worker.link.epoch, charge)
    worker.load_ns += charge
    cpu.holds[core].queued += 1
    if node.next_block == submission.blocks and not node.returned:
        leave_queue(node)
    if submission.blocks == 1:
        node.leads_on = worker.index
        edge = node.first_edge
        while edge:
            count_behind(node, edge)
            advance(cpu, edge.consumer)
            edge = edge.next


@native
def _shuffled(seed: int, turn: int, blocks: int) -> int:
    """The block for this turn. Steps that share no factor with the count visit each once."""
    if not seed:
        return turn
    mixed = seed * 0x61C8864680B583EB >> 32 & 0xFFFFFFFF
    return (turn * _PRIME_STEPS[mixed >> 30] + mixed) % blocks


@native
def _issue_together(cpu: Aicpu, node: Node) -> bool:
    """Give every block a core of its own, or none. The task stays first in line until it fits."""
    blocks = node.submission.blocks
    for index in range(cpu.board.workers):
        if _free_slots(cpu.workers[index]) < (blocks + 1) * CORES_PER_CLUSTER:
            return False
    if count_idle(cpu, node.core_type) < blocks:
        return False
    for _ in range(blocks):
        _reserve_block(cpu, node)
    return True


@native
def _reserve_block(cpu: Aicpu, node: Node) -> bool:
    """Promise idle cores to the task's next block, if there are any."""
    best, first = NULL, -1
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        if _free_slots(worker) >= CORES_PER_CLUSTER and (not best or _load(worker) < _load(best)):
            core = first_idle(cpu, worker, node.core_type)
            if core >= 0:
                best, first = worker, core
    if not best:
        return False
    if not node.issued:
        open_watch(cpu, node)
    places = cpu.board.callables[node.submission.callable].places if node.core_type == MIX else 1
    for place in range(CORES_PER_CLUSTER):
        if places >> place & 1:
            hold_core(cpu, best, first + place, node, best.issued)
            _write_token(best, node, node.next_block, first + place, RESERVED, 0)
    node.next_block += 1
    if node.next_block == node.submission.blocks:
        leave_queue(node)
    return True


@native
def _write_token(
    worker: Worker, node: Node, block: int, core: int, epoch: int, charge: int
) -> None:
    token = worker.link.tokens[worker.issued % TOKEN_SLOTS]
    prefetch(address_of(worker.link.tokens[(worker.issued + RING_AHEAD) % TOKEN_SLOTS]))
    token.submission, token.block, token.core = node.submission, block, core
    token.node, token.epoch, token.charge_ns = address_of(node), epoch, charge
    token.task, token.watch = node.task, node.watch
    worker.issued += 1
    node.issued = True
