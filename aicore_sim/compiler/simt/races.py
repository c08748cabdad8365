"""The calls that let a core look for races within its block (see `core.thread_races`)."""

import functools
import operator

from aicore_sim import abi
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.element_types import BOOL, U64
from aicore_sim.compiler.instructions.indexed import simt_field
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import offset_of
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Array
from aicore_sim.compiler.simt.rivals import ARITHMETIC
from runtime.dtypes import as_dtype
from runtime.limits import MAX_ELEMENTS


def check_lanes(
    lowering: SimtLowering, op: ir.Op, base: Reg, offsets: Reg, values: list[Reg]
) -> None:
    """Before a warp's access. One that is allowed is told too, as it may give order, or spin."""
    code, tensor = lowering.code, op.view.tensor
    if not lowering.is_checked or (isinstance(tensor, Array) and tensor.space == "local"):
        return
    is_atomic = op.instruction.gm == "update"
    acquires = is_atomic and op.result in lowering.used_values
    reasons = (
        [lowering.code.constant(True, BOOL)]
        if acquires or (is_atomic and lowering.has_fence)
        else []
    )
    reasons = reasons or _reasons_to_check(lowering, op, base)
    if not reasons:
        return
    tag = watching.KINDS[str(op.instruction.gm)] | abi.TAG_ACQUIRES * acquires
    tag |= abi.TAG_LOGGED * (not op.place.allows("data-race"))
    tag |= abi.TAG_IN_UB if isinstance(tensor, Array) else tensor.slot << abi.TAG_SLOT_AT
    spec = TensorSpec(as_dtype(tensor.dtype.name), tensor.sample_shape)
    site = lowering.site(op.place, "data-race", tensor.name)
    lowering.sites[-1] = lowering.sites[-1]._replace(thread_access=spec)
    with code.when(functools.reduce(operator.or_, reasons)):
        access = _describe(lowering, offsets, values[0] if op.instruction.gm == "write" else None)
        lowering.service(abi.CHECK_LANES, site << abi.TAG_SITE_AT | tag, base, access)


def _reasons_to_check(lowering: SimtLowering, op: ir.Op, base: Reg) -> list[Reg]:
    """If none of these holds, the access cannot race."""
    others, indices = lowering.rivals.of(op)
    # Two parameters can be views of one buffer.
    reasons = [lowering.descriptor(other, "address").equals(base) for other in others]
    if indices is None:
        return reasons
    if not indices:
        return [lowering.code.constant(True, BOOL)]
    for axis in range(3):
        threads = simt_field(lowering, "block_dim", axis)
        index = next((x for x in indices if x.thread_axis == axis), None)
        if not index:
            reasons.append(threads > 1)
        elif index.step:
            step = _evaluate(lowering, index.step)
            reasons.append((step < threads) | (step > MAX_ELEMENTS))  # the second could wrap
        elif index.width:
            reasons.append(_evaluate(lowering, index.width) > MAX_ELEMENTS)
    return reasons


def _evaluate(lowering: SimtLowering, value: ir.Value) -> Reg:
    """A `rivals.Formula` afresh, as the kernel may not have worked it out yet."""
    op = value.producer
    if not op:
        return lowering.reg(value)
    if op.instruction.mnemonic in ARITHMETIC:
        operands = (_evaluate(lowering, x) for x in op.operands)
        result: Reg = ARITHMETIC[op.instruction.mnemonic](*operands)
        return result
    leaf = op.instruction.lower(lowering, op)
    assert leaf
    return leaf


def _describe(lowering: SimtLowering, offsets: Reg, value: Reg | None) -> Reg:
    """The address of an `abi.WarpAccess`."""
    code, lanes, access = lowering.code, lowering.lanes, lowering.warp_access

    def put(field: str, x: Reg) -> None:
        code.store(access + offset_of(abi.WarpAccess, field), x)

    def of_lane_before(x: Reg) -> Reg:
        return x.shuffle([0, *range(lanes - 1)]) if x.lanes > 1 else x

    def packed(condition: Reg) -> Reg:
        return condition.spread(lanes).view(lowering.mask_type).to(U64)

    steps = offsets - of_lane_before(offsets)
    repeats = packed(steps.equals(0))
    if value:
        bits = value if value.dtype is BOOL else value.bits()
        repeats &= packed(bits.equals(of_lane_before(bits)))
        put("bits", bits.to(U64).spread(lanes))
    put("offsets", offsets.spread(lanes))
    put("lanes", lowering.mask.get().to(U64))
    put("follows", packed(steps.equals(1)))
    put("repeats", repeats)
    return access
