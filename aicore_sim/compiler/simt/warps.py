"""Votes, shuffles and reductions across a warp, and the checks of their masks."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.broadcasting import entry
from aicore_sim.compiler.builder import Builder, describe, is_weak, type_of
from aicore_sim.compiler.element_types import BOOL, I32, I64, INTEGERS, U32, U64, UNSIGNED, DType
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering, count_zeros
from aicore_sim.compiler.simt.nodes import require_simt, warp_instruction
from aicore_sim.compiler.table import Instruction, spelled

_GARBAGE = 0x7FF7_7FF7_7FF7_7FF7  # NaN in every float type, and no likely integer
_THREADS = "threads {}\N{EN DASH}{}"


def _mask_type(b: Builder) -> DType:
    return UNSIGNED[b.settings.chip.warp_size]


def _span(lowering: SimtLowering, bits: Reg) -> list[Reg]:
    """The first and last of the threads with these bits."""
    highest = (~count_zeros(bits, "ctlz")).to(I64) & lowering.lanes - 1
    return [lowering.frame.first_thread + lane for lane in (lowering.lowest(bits), highest)]


def _refuse_lost_lanes(
    lowering: SimtLowering, op: ir.Op, problem: str, values: list[Reg], votes: Reg, kept: Reg
) -> None:
    """Fail, and show what the threads whose votes are lost would have got."""
    remedy = (
        f" A warp of {lowering.settings.chip.name} has {lowering.lanes} lanes: use all "
        f"{lowering.lanes} bits of masks and ballots, and count lanes with `pl.warp_size`."
    )
    lost = votes & ~kept
    with lowering.code.when(lost.differs(0)):
        # A fault's values are signed, so each half of a ballot is one of its own.
        halves = [
            x.to(U64) >> shift & 0xFFFFFFFF for x in (votes & kept, votes) for shift in (32, 0)
        ]
        shown = [*values, *_span(lowering, lost), *halves]
        effect = (
            f" {_THREADS.capitalize()} vote true, but would have seen {{:#010x}}{{:08x}} in place "
            "of {:#010x}{:08x}."
        )
        with lowering.code.when((votes & kept).equals(0)):
            nothing = effect.replace("{:#010x}{:08x}", "0", 1)
            lowering.fail(
                op.place, "warp-mask", problem + nothing + remedy, shown[:-4] + shown[-2:]
            )
        lowering.fail(op.place, "warp-mask", problem + effect + remedy, shown)
    lowering.fail(op.place, "warp-mask", problem + remedy, values)


def _lower_mask_check(lowering: SimtLowering, op: ir.Op) -> None:
    mask, predicate = map(lowering.reg, op.operands)
    if mask.lanes == 1:
        left_out = lowering.mask.get() & ~mask
    else:
        left_out = lowering.active_where((mask >> lowering.lane_numbers(mask.dtype) & 1).equals(0))
    with lowering.code.when(left_out.differs(0), rarely=True):
        own = lowering.in_lane(mask, lowering.lowest(left_out))
        problem = f"the mask of `pl.{op.options['name']}` leaves out {_THREADS}, which call it."
        votes = lowering.active_where(predicate)
        _refuse_lost_lanes(lowering, op, problem, _span(lowering, left_out), votes, own)


def _lower_narrowing(lowering: SimtLowering, op: ir.Op) -> None:
    dtype = op.options["dtype"]
    votes = lowering.in_lane(lowering.reg(op.operands[0]), lowering.lowest(lowering.mask.get()))
    problem = f"a ballot of {lowering.lanes} lanes is converted to {dtype}."
    _refuse_lost_lanes(lowering, op, problem, [], votes, votes.like((1 << dtype.bits) - 1))


def _lower_shuffle(lowering: SimtLowering, op: ir.Op) -> Reg:
    code, lanes, function = lowering.code, lowering.lanes, op.options["function"]
    value, amount, width = lowering.vector(op.operands[0]), *map(lowering.reg, op.operands[1:])
    lane, width = lowering.lane_numbers(I32), width.to(I32)
    group = lane & -width
    step = (amount.to(U64) < lanes).select(amount, lanes).to(I32)
    if function is pl.shfl:
        source = group + (amount.to(I32) & width - 1)
    elif function is pl.shfl_up:
        source = (lane - step >= group).select(lane - step, lane)
    else:
        source = lane + step if function is pl.shfl_down else lane ^ step
        source = (source < group + width).select(source, lane)
    garbage = code.constant(_GARBAGE, UNSIGNED[value.dtype.bits]).view(value.dtype)
    offered = lowering.active().select(value, garbage)
    if function is pl.shfl_xor and step.lanes == 1:
        for bit in (1 << n for n in range(lanes.bit_length() - 1)):
            swapped = offered.shuffle([own ^ bit for own in range(lanes)])
            offered = (step & bit).differs(0).select(swapped, offered)
        return source.equals(lane).select(value, offered)
    values = code.stack_space(3 * lanes * value.dtype.size)  # with room to shift either way

    def at(lane: Reg) -> Reg:
        return values + (lane.to(I64) + lanes) * value.dtype.size

    code.store(at(code.constant(0)), offered)
    if function in (pl.shfl_up, pl.shfl_down) and step.lanes == 1:
        shifted = code.load(at(-step if function is pl.shfl_up else step), value.dtype, lanes)
        return source.equals(lane).select(value, shifted)
    if function is pl.shfl and step.lanes == 1 and op.operands[2] == lanes:
        return code.load(at(amount & lanes - 1), value.dtype)
    return lowering.lane_by_lane(value.dtype, lambda _, n: code.load(at(n), value.dtype), source)


# How each combines two values, and the integer and the float that change nothing.
_REDUCTIONS: dict[Any, tuple[Callable[..., Reg], Callable[[DType], int], float]] = {
    pl.reduce_add: (operator.add, lambda dtype: 0, -0.0),
    pl.reduce_max: (numerics.maximum, lambda dtype: dtype.lowest, math.nan),
    pl.reduce_min: (numerics.minimum, lambda dtype: dtype.highest, math.nan),
}


def _lower_reduce(lowering: SimtLowering, op: ir.Op) -> Reg:
    combine, neutral_integer, neutral_float = _REDUCTIONS[op.options["function"]]
    x = lowering.vector(op.operands[0])
    x = lowering.active().select(x, neutral_float if x.dtype.is_float else neutral_integer(x.dtype))
    while x.lanes > 1:
        half = x.lanes // 2
        x = numerics.in_float32(combine, x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


LANE = warp_instruction("lane_id", lambda lowering, _: lowering.lane_numbers(I64), "varying")
BALLOT = warp_instruction(
    "ballot", lambda w, op: w.active_where(w.reg(op.operands[0])), "uniform", meets=True
)
MASKED_BALLOT = warp_instruction(
    "masked_ballot", lambda w, op: operator.and_(*map(w.reg, op.operands))
)
MASK_CHECK = warp_instruction("mask_check", _lower_mask_check)
NARROWING = warp_instruction("narrowed_ballot", _lower_narrowing)
SHUFFLE = warp_instruction("shuffle", _lower_shuffle, "varying", meets=True)
REDUCE = warp_instruction("warp_reduce", _lower_reduce, "uniform", meets=True)


def check_conversion(b: Builder, x: Any, dtype: DType) -> None:
    """Whatever the votes are, since code that assumes a narrower warp is wrong for some."""
    is_ballot = (
        isinstance(x, ir.Value) and x.producer and x.producer.instruction in (BALLOT, MASKED_BALLOT)
    )
    if is_ballot and dtype.is_integer and dtype.bits < x.dtype.bits:
        b.emit(NARROWING, [x], dtype=dtype)


@spelled((pl, "warp_size"))
def _warp_size(b: Builder, _: Any) -> int:
    return b.settings.chip.warp_size


@spelled((pl, "lane_id"))
def _lane_id(b: Builder, _: Any = None) -> Any:
    require_simt(b, "lane_id")
    return b.emit(LANE, [], ir.Value(I64, weak=True))


def _checked_mask(b: Builder, name: str, mask: Any, predicate: Any = False) -> ir.Value:
    if not type_of(b.scalar(mask, "`mask`")).is_integer:
        raise b.error(f"`mask` must be an integer, not {describe(mask)}.")
    bits = b.convert(mask, _mask_type(b))
    b.emit(MASK_CHECK, [bits, b.convert(predicate, BOOL)], name=name)
    return bits


@spelled(pl.ballot)
def _ballot(b: Builder, predicate: Any, mask: Any, name: str = "ballot") -> Any:
    require_simt(b, name)
    predicate = b.convert(b.truth(predicate), BOOL)
    votes = b.emit(BALLOT, [predicate], ir.Value(_mask_type(b)))
    if mask is None:
        return votes
    bits = _checked_mask(b, name, mask, predicate if name == "ballot" else False)
    return b.emit(MASKED_BALLOT, [votes, bits], ir.Value(votes.dtype))


@spelled(pl.activemask)
def _activemask(b: Builder) -> Any:
    return _ballot(b, True, None, "activemask")


@spelled(pl.any)
def _any(b: Builder, predicate: Any, mask: Any) -> Any:
    return b.apply(operator.ne, _ballot(b, predicate, mask, "any"), 0)


@spelled(pl.all)
def _all(b: Builder, predicate: Any, mask: Any) -> Any:
    fails = b.apply(operator.xor, b.truth(predicate), True)
    return b.apply(operator.eq, _ballot(b, fails, mask, "all"), 0)


def _typed(b: Builder, x: Any, function: Any) -> ir.Value:
    require_simt(b, function.__name__)
    return b.convert(b.scalar(x, f"the value of `pl.{function.__name__}`"), type_of(x), is_weak(x))


def _shuffle(b: Builder, x: Any, amount: Any, width: Any, mask: Any, *, function: Any) -> Any:
    value, lanes = _typed(b, x, function), b.settings.chip.warp_size
    if value.dtype is BOOL:
        return b.truth(_shuffle(b, b.convert(value, U32), amount, width, mask, function=function))
    width = lanes if width is None else b.index(width, "`width`")
    lower = b.add(width, -1)
    fits = b.all_of(
        b.below(lower, lanes), b.apply(operator.eq, b.apply(operator.and_, width, lower), 0)
    )
    b.check(fits, "warp-mask", f"`width` is {{}}, and must be a power of two up to {lanes}.", width)
    if mask is not None:
        _checked_mask(b, function.__name__, mask)
    operands = [value, b.index(amount, "a shuffle's lane or distance"), width]
    return b.emit(SHUFFLE, operands, ir.Value(value.dtype, value.weak), function=function)


def _reduce(b: Builder, x: Any, *, function: Any) -> Any:
    value = _typed(b, x, function)
    value = b.convert(value, I64, weak=True) if value.dtype is BOOL else value
    return b.emit(REDUCE, [value], ir.Value(value.dtype, value.weak), function=function)


def _lanemask(b: Builder, *, below: bool, own: bool, above: bool) -> Any:
    require_simt(b, "lanemask_*")
    dtype = _mask_type(b)
    bit = b.apply(operator.lshift, b.convert(1, dtype), b.convert(_lane_id(b), dtype))
    lower = b.apply(operator.sub, bit, 1)
    if above:
        return b.apply(operator.invert, lower if own else b.apply(operator.or_, lower, bit))
    return b.apply(operator.or_, lower if below else 0, bit if own else 0)


for _function in (pl.shfl, pl.shfl_up, pl.shfl_down, pl.shfl_xor):
    spelled(_function)(functools.partial(_shuffle, function=_function))
for _function in _REDUCTIONS:
    spelled(_function)(functools.partial(_reduce, function=_function))
for _test in (operator.eq, operator.lt, operator.le, operator.gt, operator.ge):
    _holds = {"below": _test(0, 1), "own": _test(1, 1), "above": _test(2, 1)}
    spelled(getattr(pl, f"lanemask_{_test.__name__}"))(functools.partial(_lanemask, **_holds))


def _count_bits(b: Builder, x: Any, *, instruction: Instruction) -> Any:
    value = b.convert(b.scalar(x, f"the argument of `pl.{instruction.mnemonic}`"), type_of(x))
    b.require_type(instruction, value.dtype)
    return b.emit(instruction, [value], ir.Value(I64, weak=True))


_BIT_COUNTS: dict[Any, Callable[[Reg], Reg]] = {
    pl.popc: lambda x: x.intrinsic("ctpop"),
    pl.clz: lambda x: count_zeros(x, "ctlz"),
    pl.ffs: lambda x: x.equals(0).select(0, count_zeros(x, "cttz") + 1),
}
for _counter, _count in _BIT_COUNTS.items():
    _entry = entry(_counter.__name__, INTEGERS, lambda _, x, count=_count: count(x).to(I64))
    spelled(_counter)(functools.partial(_count_bits, instruction=_entry))
