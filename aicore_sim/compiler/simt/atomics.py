"""A thread's atomics, on tensors and shared arrays. The lanes of a warp go one after another."""

import functools
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import FLOATS, I32, I64, U32, U64
from aicore_sim.compiler.global_memory import update_atomically
from aicore_sim.compiler.instructions import views
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.memory import Access
from aicore_sim.compiler.simt.nodes import Array, require_simt, warp_instruction
from aicore_sim.compiler.table import spelled


def _count_down(old: Reg, limit: Reg) -> Reg:
    return (old.equals(0) | (old.bits() > limit.bits())).select(limit, old - 1)


def _in_float32(formula: Callable[..., Reg]) -> Callable[..., Reg]:
    return functools.partial(numerics.in_float32, formula)


_WORDS = (I32, U32, I64, U64)
# The types that each takes, and the element's new value from its old one and the operands.
_ATOMICS: dict[Any, tuple[tuple[Any, ...], Callable[..., Reg]]] = {
    pl.atomic_add: (_WORDS + FLOATS, _in_float32(lambda old, x: old + x)),
    pl.atomic_sub: (_WORDS + FLOATS, _in_float32(lambda old, x: old - x)),
    pl.atomic_max: (_WORDS + FLOATS, _in_float32(numerics.maximum)),
    pl.atomic_min: (_WORDS + FLOATS, _in_float32(numerics.minimum)),
    pl.atomic_exch: (_WORDS + FLOATS, lambda old, x: x),
    pl.atomic_cas: (_WORDS + FLOATS, lambda old, x, y: old.bits().equals(x.bits()).select(y, old)),
    pl.atomic_and: (_WORDS, lambda old, x: old & x),
    pl.atomic_or: (_WORDS, lambda old, x: old | x),
    pl.atomic_xor: (_WORDS, lambda old, x: old ^ x),
    pl.atomic_inc: (_WORDS, lambda old, limit: (old.bits() >= limit.bits()).select(0, old + 1)),
    pl.atomic_dec: (_WORDS, _count_down),
}


def _lower_atomic(lowering: SimtLowering, op: ir.Op) -> Reg:
    code, dtype, function = lowering.code, op.result.dtype, op.options["function"]
    update = _ATOMICS[function][1]

    def apply(address: Reg, *operands: Reg) -> Reg:
        if isinstance(op.view.tensor, Array):  # no other warp of the block runs meanwhile
            old = code.load(address, dtype)
            code.store(address, update(old, *operands))
            return old
        if function is pl.atomic_add and dtype.is_integer:
            text = f"atomicrmw add {code.pointer(address)}, {operands[0]} monotonic"
            return code.value(dtype, 1, text)
        return update_atomically(address, dtype, lambda old: update(old, *operands))

    return Access(lowering, op).update(apply)


ATOMIC = warp_instruction("atomic", _lower_atomic, "varying", gm="update")


def _atomic(b: Builder, t: Any, index: Any, *operands: Any, function: Any) -> Any:
    name, types = function.__name__, _ATOMICS[function][0]
    require_simt(b, name)
    if not isinstance(t, ir.View) or (isinstance(t.tensor, Array) and t.tensor.space == "local"):
        what = "a local array" if isinstance(t, ir.View) else describe(t)
        raise b.error(f"`pl.{name}` works on a tensor or a shared array, not on {what}.")
    if t.dtype not in types:
        raise b.error(f"`pl.{name}` does not take {t.dtype}, only {', '.join(map(str, types))}.")
    element = views.subview(b, t, index)
    if element.axes:
        raise b.error(f"`pl.{name}` needs an integer index for each axis of {describe(t)}.")
    values = [b.convert(b.scalar(x, f"an operand of `pl.{name}`"), t.dtype) for x in operands]
    views.check_in_tensor(b, element)
    return b.emit(ATOMIC, [element, *values], ir.Value(t.dtype), function=function)


for _function in _ATOMICS:
    spelled(_function)(functools.partial(_atomic, function=_function))
