"""The instructions of a recursive call. Values travel in a buffer, a vector in each slot."""

from aicore_sim.compiler import ir, joins
from aicore_sim.compiler.element_types import I64, U64
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import warp_instruction


def _slot(lowering: SimtLowering, buffer: Reg, slot: int) -> Reg:
    return buffer + slot * lowering.lanes * I64.size


def _put(lowering: SimtLowering, buffer: Reg, op: ir.Op) -> None:
    for slot, value in enumerate(op.operands):
        lowering.code.store(_slot(lowering, buffer, slot), lowering.vector(value))


def _get(lowering: SimtLowering, buffer: Reg, op: ir.Op, lanes: int) -> Reg:
    return lowering.code.load(_slot(lowering, buffer, op.options["slot"]), op.result.dtype, lanes)


def _lower_call(lowering: SimtLowering, op: ir.Op) -> None:
    code, frame, subroutine = lowering.code, lowering.frame, op.options["subroutine"]
    slots = max(len(op.operands), len(list(joins.leaves(subroutine.result))), 1)
    buffer = lowering.last_call = code.stack_space(slots * lowering.lanes * I64.size)
    template = (
        f"calls of `{op.options['helper']}` are {{0:,}} deep, which fits `simt_stack_size` but is "
        "more than the simulator can hold. Replace the recursion by a loop."
    )
    with code.when(buffer.to(U64) < frame.host_stack_limit.to(U64), rarely=True):
        lowering.fail(op.place, "simt-stack", template, [frame.depth + 1])
    lowering.poll(op.place)
    _put(lowering, buffer, op)
    inner = frame._replace(
        mask=lowering.mask.get().to(I64),
        buffer=buffer,
        depth=frame.depth + 1,
        stack_bytes=frame.stack_bytes + op.options["stack_bytes"],
        divergence_bytes=frame.divergence_bytes + op.options["divergence_bytes"],
    )
    code.call(subroutine.symbol, [code.parameters[0], *inner], I64)


CALL = warp_instruction("call", _lower_call)
PARAMETER = warp_instruction(
    "parameter", lambda w, op: _get(w, w.frame.buffer, op, w.lanes), "varying"
)
ARRAY_PARAMETER = warp_instruction("array_parameter", lambda w, op: _get(w, w.frame.buffer, op, 1))
RETURN = warp_instruction("return", lambda w, op: _put(w, w.frame.buffer, op))
RECEIVE = warp_instruction("receive", lambda w, op: _get(w, w.last_call, op, w.lanes), "varying")
