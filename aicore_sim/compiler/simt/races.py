"""The calls that let a core look for races within its block (see `core.thread_races`)."""

import contextlib
import functools
import operator

from aicore_sim import abi
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.element_types import BOOL, U64
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import offset_of
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Array
from runtime.dtypes import as_dtype


def check_lanes(
    lowering: SimtLowering, op: ir.Op, base: Reg, offsets: Reg, values: list[Reg]
) -> None:
    """Before a warp's access. One that is allowed is told too, as it may give order, or spin."""
    code, tensor = lowering.code, op.view.tensor
    is_array = isinstance(tensor, Array)
    if not lowering.is_checked or (isinstance(tensor, Array) and tensor.space == "local"):
        return
    tag = watching.KINDS[str(op.instruction.gm)] | abi.TAG_LOGGED * (
        not op.place.allows("data-race")
    )
    acquires = op.instruction.gm == "update" and op.result in lowering.used_values
    tag |= abi.TAG_ACQUIRES * acquires
    tag |= abi.TAG_IN_UB if is_array else tensor.slot << abi.TAG_SLOT_AT
    may_order = acquires or (op.instruction.gm == "update" and lowering.has_fence)
    rivals = [tensor] if is_array or may_order else _rivals(lowering, op)
    if not rivals:
        return
    spec = TensorSpec(as_dtype(tensor.dtype.name), tensor.sample_shape)
    site = lowering.site(op.place, "data-race", tensor.name)
    lowering.sites[-1] = lowering.sites[-1]._replace(thread_access=spec)
    with contextlib.ExitStack() as guard:
        if tensor not in rivals:  # two parameters can be views of one buffer
            same = (lowering.descriptor(other, "address").equals(base) for other in rivals)
            guard.enter_context(code.when(functools.reduce(operator.or_, same), rarely=True))
        access = _describe(lowering, offsets, values[0] if op.instruction.gm == "write" else None)
        lowering.service(abi.CHECK_LANES, site << abi.TAG_SITE_AT | tag, base, access)


def _rivals(lowering: SimtLowering, op: ir.Op) -> list[ir.Tensor]:
    """The parameters with an access that conflicts with this one, if they share an element."""
    own = op.instruction.gm
    kinds = lowering.tensor_accesses
    return [tensor for tensor in kinds if own == "write" or kinds[tensor] != {own}]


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
