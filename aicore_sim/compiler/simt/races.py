"""The calls that let a core look for races: within its block, and between blocks.

They end in `core.thread_races`, and in `core.lane_log` and `core.thread_atomics`.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

from aicore_sim import abi
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.element_types import BOOL, U64
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import offset_of
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Array
from aicore_sim.compiler.simt.rivals import ARITHMETIC
from aicore_sim.compiler.simt_context import simt_field
from runtime.dtypes import as_dtype
from runtime.limits import MAX_ELEMENTS


@contextlib.contextmanager
def checked_access(
    lowering: SimtLowering, op: ir.Op, base: Reg, offsets: Reg, value: Reg | None
) -> Iterator[None]:
    """Around a warp's access. A write gives its value."""
    code, tensor, access = lowering.code, op.view.tensor, lowering.warp_access
    if not lowering.is_checked or (isinstance(tensor, Array) and tensor.space == "local"):
        yield
        return
    is_atomic = op.instruction.gm == "update"
    flags = abi.TAG_LOGGED * (not op.place.allows("data-race"))
    flags |= abi.TAG_ACQUIRES * lowering.is_heeded(op)
    in_block = _any(_reasons_to_check(lowering, op, base))
    watched = None if isinstance(tensor, Array) else watching.is_logged(lowering, op)
    # Without a fence, an atomic can still take a hand-over from another task, or a last ticket.
    on_heeded = is_atomic and tensor in lowering.heeded_tensors
    orders = not isinstance(tensor, Array) and (on_heeded or (is_atomic and lowering.fences_task))
    if orders and (lowering.fences_task or not watched):
        watched = watching.is_set(lowering, abi.WATCHED)
    if told := _any([x for x in (in_block, watched) if x]):
        with code.when(told):
            _describe(lowering, offsets, value)
            if in_block:
                with code.when(in_block):
                    _check_in_block(lowering, op, flags, base, value)
            if watched:
                tag = watching.tag_of(lowering, op, flags | abi.TAG_HEEDED * on_heeded)
                with code.when(watched):
                    service = abi.BEFORE_ATOMICS if orders else abi.LOG_LANES
                    lowering.service(service, tag, base, access)
    yield
    if orders and watched:
        lowering.orders_by_atomics = True
        with code.when(watched):
            lowering.service(abi.AFTER_ATOMICS, tag, base, access)


def _any(conditions: list[Reg]) -> Reg | None:
    return functools.reduce(operator.or_, conditions) if conditions else None


def _check_in_block(
    lowering: SimtLowering, op: ir.Op, flags: int, base: Reg, value: Reg | None
) -> None:
    """One that is allowed is told too, as it may give order, or spin."""
    tensor = op.view.tensor
    tag = watching.KINDS[str(op.instruction.gm)] | flags
    tag |= abi.TAG_IN_UB if isinstance(tensor, Array) else tensor.slot << abi.TAG_SLOT_AT
    spec = TensorSpec(as_dtype(tensor.dtype.name), tensor.sample_shape)
    site = lowering.site(op.place, "data-race", tensor.name)
    lowering.sites[-1] = lowering.sites[-1]._replace(thread_access=spec)
    if value:
        _put(lowering, "bits", _bits(value).to(U64).spread(lowering.lanes))
    lowering.service(abi.CHECK_LANES, site << abi.TAG_SITE_AT | tag, base, lowering.warp_access)


def _reasons_to_check(lowering: SimtLowering, op: ir.Op, base: Reg) -> list[Reg]:
    """If none of these holds, the access cannot race within the block, nor give order there."""
    if op.instruction.gm == "update" and lowering.has_fence:
        return [lowering.code.constant(True, BOOL)]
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


def _describe(lowering: SimtLowering, offsets: Reg, value: Reg | None) -> None:
    """Fill in the `abi.WarpAccess`."""
    lanes = lowering.lanes

    def of_lane_before(x: Reg) -> Reg:
        return x.shuffle([0, *range(lanes - 1)]) if x.lanes > 1 else x

    def packed(condition: Reg) -> Reg:
        return condition.spread(lanes).view(lowering.mask_type).to(U64)

    steps = offsets - of_lane_before(offsets)
    repeats = packed(steps.equals(0))
    if value:
        bits = _bits(value)
        repeats &= packed(bits.equals(of_lane_before(bits)))
        _put(lowering, "values", bits.spread(lanes))
    _put(lowering, "offsets", offsets.spread(lanes))
    _put(lowering, "lanes", lowering.mask.get().to(U64))
    _put(lowering, "follows", packed(steps.equals(1)))
    _put(lowering, "repeats", repeats)


def _put(lowering: SimtLowering, field: str, x: Reg) -> None:
    lowering.code.store(lowering.warp_access + offset_of(abi.WarpAccess, field), x)


def _bits(value: Reg) -> Reg:
    return value if value.dtype is BOOL else value.bits()
