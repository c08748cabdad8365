"""Python's `math` on a thread's run-time values, in float32."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, is_weak
from aicore_sim.compiler.element_types import F32, I64
from aicore_sim.compiler.hints import instead_of
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import warp_instruction
from aicore_sim.compiler.table import SPELLINGS, spelled

_OF_TWO = (math.atan2, math.copysign, math.fmod, math.hypot, math.pow)


def _lower_library_call(lowering: SimtLowering, op: ir.Op) -> Reg:
    def call(*operands: Reg) -> Reg:
        return lowering.code.call(op.options["symbol"], operands, F32)

    operands = [lowering.reg(x) for x in op.operands]
    if all(x.lanes == 1 for x in operands):
        return call(*operands)
    return lowering.lane_by_lane(F32, lambda _, *own: call(*own), *operands)


LIBRARY_CALL = warp_instruction("maths_function", _lower_library_call)


def _from_library(b: Builder, *operands: ir.Value, symbol: str) -> Any:
    result = ir.Value(F32, all(x.weak for x in operands))
    return b.emit(LIBRARY_CALL, operands, result, symbol=symbol)


def _rounded(b: Builder, x: ir.Value, *, mode: str) -> Any:
    return b.convert(SPELLINGS[pl.cast](b, x, int, mode, None), I64, weak=True)


def _size_is(b: Builder, x: ir.Value, *, test: Any) -> Any:
    return b.apply(test, b.apply(abs, x), math.inf)


_BUILDS: dict[Any, Callable[..., Any]] = {
    math.sqrt: lambda b, x: b.apply(pl.sqrt, x),
    math.exp: lambda b, x: b.apply(pl.exp, x),
    math.fabs: lambda b, x: b.apply(abs, x),
    math.isnan: lambda b, x: b.apply(operator.ne, x, x),
    math.isinf: functools.partial(_size_is, test=operator.eq),
    math.isfinite: functools.partial(_size_is, test=operator.lt),
    math.floor: functools.partial(_rounded, mode="floor"),
    math.ceil: functools.partial(_rounded, mode="ceil"),
    math.trunc: functools.partial(_rounded, mode="trunc"),
    **{
        getattr(math, symbol[:-1]): functools.partial(_from_library, symbol=symbol)
        for symbol in abi.MATHS_SYMBOLS
    },
}


def _build(b: Builder, *operands: Any, function: Any) -> Any:
    what = f"an argument of `math.{function.__name__}`"
    rounds = function in (math.floor, math.ceil, math.trunc)
    if not b.kernel.is_simt:
        return b.fold(function, *b.static(operands, what, instead_of(function.__name__)))
    if len(operands) != (count := 2 if function in _OF_TWO else 1):
        raise b.error(
            f"`math.{function.__name__}` takes {count} run-time number{'s' * (count > 1)}."
        )
    if rounds and b.scalar(operands[0], what).dtype.is_integer:
        return operands[0]
    return _BUILDS[function](b, *(b.convert(b.scalar(x, what), F32, is_weak(x)) for x in operands))


for _function in _BUILDS:
    spelled(_function)(functools.partial(_build, function=_function))
