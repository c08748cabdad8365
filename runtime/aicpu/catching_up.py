"""Entering in the history what the tasks that a proof trusted in advance have done (see `proofs`).

Their arguments are their accesses, and GM still has the values that can matter.
"""

from runtime.aicpu.failures import mark_of_task
from runtime.aicpu.lineage import last_event
from runtime.aicpu.race_losses import close_watch
from runtime.aicpu.regions import describe, run_count, run_start
from runtime.aicpu.state import OUTPUTS, Aicpu, Node, Region
from runtime.aicpu.watching import start_watch, trace_from_now
from runtime.board import TensorArgument
from runtime.history import READ, WRITE
from runtime.native.functions import apart, native
from runtime.native.pointers import NULL, address_of, on_stack
from runtime.native.submissions import serial_of, tensors_of
from runtime.races.events import lock, unlock, watch_at
from runtime.races.planes import aim, enter_range
from runtime.races.visit import Visit


@apart
def catch_up(cpu: Aicpu) -> None:
    proof, watching = cpu.proof, cpu.watching
    proof.gate, first_output = NULL, watching.output_count
    for index in range(proof.unlogged):
        trace_from_now(cpu)
        node = proof.map.tasks.nodes[index]
        place_in_proof, node.event = node.event, last_event(cpu, node, node.task)
        _drop_freed_tensors(cpu, node)
        if node.submission.callable >= 0:
            start_watch(cpu, node, 0)
            if proof.cores[index] >= 0:
                _enter_accesses(cpu, node, proof.cores[index])
        close_watch(cpu, node)
        node.event = place_in_proof
    # Nothing has kept the host from freeing a buffer meanwhile, and from using its index again.
    for index in range(max(first_output, watching.output_count - OUTPUTS), watching.output_count):
        output = watching.outputs[index % OUTPUTS]
        output.key = proof.buffers[output.tensor.buffer].buffer.key


@native
def _drop_freed_tensors(cpu: Aicpu, node: Node) -> None:
    for slot in range(node.submission.tensor_count):
        tensor = tensors_of(node.submission)[slot]
        known = cpu.proof.buffers[tensor.buffer]
        is_gone = serial_of(known.buffer) != serial_of(cpu.board.buffers[tensor.buffer])
        if is_gone or node.task < known.first_task:
            tensor.shape[0] = 0


@native
def _enter_accesses(cpu: Aicpu, node: Node, core: int) -> None:
    """Of a task that failed, only the reads: one that came too early may be why it did."""
    board, submission, visit = cpu.board, node.submission, cpu.proof.visit
    visit.board, visit.history = board, cpu.watching.history
    visit.watch = watch_at(board, node.watch)
    access = visit.access
    access.event, access.core, failed = visit.watch.start, core, mark_of_task(cpu, node.task) != 0
    lock(visit.history, cpu.watching.pid)
    for kind in (READ, WRITE):
        for slot in range(submission.tensor_count):
            fixed = board.callables[submission.callable].fixed_accesses[slot]
            site = fixed.load_site if kind == READ else fixed.store_site
            if site >= 0 and not (failed and kind == WRITE):
                tensor = tensors_of(submission)[slot]
                access.kind, access.site, access.slot = kind, site, slot
                aim(visit, cpu.proof.buffers[tensor.buffer].buffer)
                _enter_view(visit, tensor)
    unlock(visit.history)


@native
def _enter_view(visit: Visit, tensor: TensorArgument) -> None:
    region, shift = on_stack(Region), visit.buffer.item_shift
    first = address_of(visit.board) + visit.buffer.offset
    for run in range(run_count(region) if describe(region, tensor) else 0):
        start = first + (run_start(region, run) << shift)
        enter_range(visit, start, start + (region.width << shift), start)
