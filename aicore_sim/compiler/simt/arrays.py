"""Shared and local arrays: where they lie, and the marks of their written elements."""

import functools
import math
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import U8
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Array, Space, require_simt, warp_instruction
from aicore_sim.compiler.table import spelled
from runtime.limits import MAX_ELEMENTS, MAX_RANK
from runtime.shadow_states import UNWRITTEN


def _lower_array(lowering: SimtLowering, op: ir.Op) -> Reg:
    array = op.options["array"]
    if array.space == "shared":
        return lowering.core_field("ub") + array.offset
    frame = lowering.frame
    return frame.stack_base + (frame.stack_bytes + array.offset) * lowering.lanes


def _lower_renewal(lowering: SimtLowering, op: ir.Op) -> None:
    """Each time that a thread declares a local array, it is unwritten."""
    code, array, lanes = lowering.code, op.options["renewed"], lowering.lanes
    marks = lowering.marks_of(array, lowering.reg(op.operands[0]))
    with code.loop(math.prod(array.shape) * lanes, lanes) as offset:
        lowering.store_active(marks + offset, code.constant(UNWRITTEN, U8))


ARRAY = warp_instruction("array", _lower_array)
RENEWAL = warp_instruction("renew_array", _lower_renewal)


def _declare(b: Builder, shape: Any, dtype: Any, *, space: Space) -> ir.View:
    require_simt(b, f"{space}_array")
    extents = shape if isinstance(shape, tuple) else (shape,)
    extents = b.static(tuple(b.index(x, "an extent") for x in extents), "an array's shape")
    if not 1 <= len(extents) <= MAX_RANK or min(extents) < 1 or math.prod(extents) > MAX_ELEMENTS:
        raise b.error(f"an array cannot have the shape {extents}.")
    array = Array(space, b.dtype(dtype), extents)
    b.emit(ARRAY, [], array.address, array=array)
    if space == "local" and b.settings.checks == "all":
        b.emit(RENEWAL, [array.address], renewed=array)
    axes = tuple(ir.Axis(axis, 1, extent) for axis, extent in enumerate(extents))
    return ir.View(array, (0,) * len(extents), axes)


spelled(pl.shared_array)(functools.partial(_declare, space="shared"))
spelled(pl.local_array)(functools.partial(_declare, space="local"))
