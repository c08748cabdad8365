"""A core's side of `pl.printf`: it records the values, and the host formats them."""

from aicore_sim.core.state import Core
from runtime.board import MAX_PRINT_BYTES, Print
from runtime.native.functions import export
from runtime.native.pointers import address_of, at, size_of
from runtime.native.system import memcpy


@export
def core_print(core: Core, string: int, thread: int, value_count: int, values: int) -> None:
    board, ring = core.worker.board, core.worker.link.prints
    # By the largest record, so that a short print never gets in after a long one was dropped.
    if ring.written - ring.read + MAX_PRINT_BYTES > board.print_ring_bytes:
        ring.dropped += 1
        return
    record = at(Print, address_of(board) + ring.offset + ring.written % board.print_ring_bytes)
    record.task, record.step, record.block = core.task, core.submission.id, core.local.block_index
    record.member, record.thread = (
        core.context.place * (board.callables[core.submission.callable].places != 0),
        thread,
    )
    record.barriers = core.warps.barriers_passed if core.submission.has_shape else 0
    record.string = board.callables[core.submission.callable].strings_offset + string
    record.value_count = value_count
    memcpy(address_of(record) + size_of(Print), values, 8 * value_count)
    ring.written += size_of(Print) + 8 * value_count
