"""Judging a task's `when`."""

from runtime.aicpu.failures import mark_of_element, note_fault
from runtime.aicpu.state import Aicpu, Node
from runtime.board import NO_SITE, UNWRITTEN_PREDICATE, Fault
from runtime.dtypes import DTYPE_CODES
from runtime.native.functions import native
from runtime.native.pointers import address_of, bytes_at, on_stack
from runtime.native.submissions import tensors_of
from runtime.shadow_states import UNWRITTEN, WRITTEN

_FLOATS = sum(1 << code for name, code in DTYPE_CODES.items() if "float" in name)
_NO_CORE = -1


@native
def predicate_holds(cpu: Aicpu, node: Node) -> bool:
    """If the element was lost or never written, this also cancels or fails the task."""
    board, submission = cpu.board, node.submission
    predicate = tensors_of(submission)[submission.tensor_count - 1]
    buffer = board.buffers[predicate.buffer]
    if buffer.tracked or buffer.marked:
        state = mark_of_element(cpu, predicate.buffer, predicate.origin)
        if state == UNWRITTEN:
            fault = on_stack(Fault)
            fault.cause, fault.block, fault.site = UNWRITTEN_PREDICATE, 0, NO_SITE
            note_fault(node, _NO_CORE, fault)
            return False
        if state != WRITTEN:
            node.mark = state
            return False
    size = 1 << buffer.item_shift
    element = bytes_at(address_of(board) + buffer.offset + predicate.origin * size)
    bits = element[size - 1] & (0x7F if _FLOATS >> buffer.dtype & 1 else 0xFF)  # -0.0 is zero
    for byte in range(size - 1):
        bits |= element[byte]
    return bits != 0
