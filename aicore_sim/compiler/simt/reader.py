"""Reads a SIMT kernel. Unlike a tile kernel, it has arrays of its own, and real recursion."""

import ast
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, joins
from aicore_sim.compiler.builder import Builder, describe, is_number, is_scalar, is_weak, type_of
from aicore_sim.compiler.expressions import RESULT, Unreachable
from aicore_sim.compiler.simt import calls, warps
from aicore_sim.compiler.simt.nodes import (
    REPLACEMENTS,
    Array,
    Call,
    Subroutine,
    WarpInstruction,
    is_invariant,
)
from aicore_sim.compiler.statements import FunctionReader
from aicore_sim.compiler.surroundings import Surroundings
from aicore_sim.compiler.table import SPELLINGS, Instruction
from aicore_sim.lang.definitions import Definition
from aicore_sim.lang.warps import WarpValue
from runtime.settings import Settings

_SHARED_WITH_TILE_KERNELS = ("argument", "extent", "assign")


class SimtBuilder(Builder):
    def __init__(self, kernel: pl.Kernel, settings: Settings) -> None:
        super().__init__(kernel, settings)
        if not settings.chip.simt_ub_bytes:
            raise self.error(f"{settings.chip.name} has no SIMT unit. Use the platform a5.")
        if settings.chip.warp_size not in (32, 64):
            raise self.error(f"a warp has 32 or 64 lanes, not {settings.chip.warp_size}.")
        self.subroutines: dict[Hashable, Subroutine] = {}
        self.being_read: dict[pl.Func, dict[str, Any]] = {}  # with their arguments

    def emit(
        self,
        instruction: Instruction,
        operands: Sequence[Any],
        result: Any = None,
        pipe: pl.Pipe | None = None,
        **options: Any,
    ) -> Any:
        instruction = REPLACEMENTS.get(instruction.mnemonic, instruction)
        is_arithmetic = instruction.compute and isinstance(result, ir.Value)
        is_shared = is_arithmetic or instruction.mnemonic in _SHARED_WITH_TILE_KERNELS
        if not is_shared and not isinstance(instruction, WarpInstruction):
            raise self.error(
                f"{instruction.mnemonic} is for tile kernels. A thread of a SIMT kernel works on "
                "single elements, such as `x[i]`."
            )
        if instruction.mnemonic == "TCVT":
            warps.check_conversion(self, operands[0], result.dtype)
        return super().emit(instruction, operands, result, pipe, **options)


class SimtReader(FunctionReader):
    b: SimtBuilder

    def __init__(self, b: Builder, surroundings: Surroundings, definition: Definition) -> None:
        super().__init__(b, surroundings, definition)
        if not self._is_kernel:
            self._returns.region = Call(definition.name, b.place._replace(calls=b.place.calls[1:]))

    def _Name(self, node: ast.Name) -> Any:
        value = super()._Name(node)
        return SPELLINGS[pl, value.name](self.b, pl) if isinstance(value, WarpValue) else value

    def _assign(self, target: ast.expr, value: Any) -> None:
        super()._assign(target, value)
        array = value.tensor if isinstance(value, ir.View) else None
        if isinstance(target, ast.Name) and isinstance(array, Array) and not array.is_named:
            array.name, array.is_named = target.id, True

    def _jump(self, target: Any, result: Any = None) -> None:
        if target.region is self.b.whole_kernel and target is not self._returns:
            raise Unreachable  # after a failed `assert`, which no lane gets past
        super()._jump(target, result)

    def call_helper(self, helper: pl.Func, arguments: dict[str, Any]) -> Any:
        b = self.b
        if helper not in b.being_read:
            return self._inline(helper, arguments)
        signature = _Signature()
        outer = b.being_read[helper]
        parameters = {name: signature.parameter(x, outer[name]) for name, x in arguments.items()}
        key = helper, *signature.key
        if key not in b.subroutines:
            b.subroutines[key] = Subroutine(f"recursive{len(b.subroutines)}")
            self._read_subroutine(b.subroutines[key], helper, parameters, signature)
        subroutine = b.subroutines[key]
        passed = [b.convert(x, into.dtype, into.weak) for into, x in signature.passed]
        result = joins.detached(subroutine.result)
        received = list(joins.leaves(result))
        b.emit(calls.CALL, passed, subroutine=subroutine, helper=helper.name)
        if not subroutine.returns:
            raise Unreachable
        for slot, value in enumerate(received):
            b.emit(calls.RECEIVE, [], value, slot=slot)
        return result

    def _inline(self, helper: pl.Func, arguments: dict[str, Any]) -> Any:
        outer = self.b.being_read
        self.b.being_read = outer | {helper: dict(arguments)}
        given = set(_local_arrays(tuple(arguments.values())))
        try:
            result = super().call_helper(helper, arguments)
        finally:
            self.b.being_read = outer
        if own := [array for array in _local_arrays(result) if array not in given]:
            raise self.b.error(
                f"`{helper.name}` returns its local array `{own[0].name}`, whose bytes the next "
                "call takes over. Declare the array in the caller, and pass it in."
            )
        return result

    def _read_subroutine(
        self,
        subroutine: Subroutine,
        helper: pl.Func,
        parameters: dict[str, Any],
        signature: "_Signature",
    ) -> None:
        b, place, known = self.b, self.b.place, dict(self.b.subroutines)

        def body() -> Any:
            for slot, (value, _) in enumerate(signature.passed):
                is_address = value in signature.addresses
                b.emit(
                    calls.ARRAY_PARAMETER if is_address else calls.PARAMETER, [], value, slot=slot
                )
            return self._inline(helper, dict(parameters))

        # The result's type depends on that of the inner calls, so read until it settles. At first
        # they are taken never to return, which leaves the base cases.
        while True:
            subroutine.body.clear()
            b.subroutines = dict(known)
            paths = self.follow(subroutine.body, body)
            b.place = place
            if not paths:
                return
            result = paths[0].names[RESULT]
            _require_scalars(b, helper, result)
            if not subroutine.returns:
                subroutine.returns, subroutine.result = True, joins.loosened(result)
                continue
            variables = list(joins.leaves(subroutine.result))
            joined = joins.join(b, [subroutine.result, result], variables)
            if joined is subroutine.result:
                break
            subroutine.result = self.usable(joined, f"the result of `{helper.name}`")
        joins.assign(b, paths[0], {RESULT: subroutine.result})
        with b.inside(subroutine.body):
            b.emit(calls.RETURN, variables)


def _local_arrays(x: Any) -> Iterator[Array]:
    if isinstance(x, ir.View) and isinstance(x.tensor, Array) and x.tensor.space == "local":
        yield x.tensor
    for item in x if isinstance(x, tuple) else ():
        yield from _local_arrays(item)


def _require_scalars(b: Builder, helper: pl.Func, result: Any) -> None:
    if isinstance(result, ir.View):
        raise b.error(f"`{helper.name}` is recursive, so it cannot return {describe(result)}.")
    for item in result if isinstance(result, tuple) else ():
        _require_scalars(b, helper, item)


class _Signature:
    """What a recursive call passes at run time, and a key for all that is fixed in its callee."""

    def __init__(self) -> None:
        self.passed: list[tuple[ir.Value, Any]] = []  # each parameter, and its argument
        self.addresses: set[ir.Value] = set()
        self.key: list[Hashable] = []

    def parameter(self, x: Any, outer: Any) -> Any:
        """What stands for `x` in the callee. A number that is passed on unchanged stays fixed."""
        if isinstance(x, tuple):
            self.key.append(("tuple", len(x)))
            alike = isinstance(outer, tuple) and len(outer) == len(x)
            items = map(self.parameter, x, outer if alike else [None] * len(x))
            return getattr(x, "_make", tuple)(list(items))
        if isinstance(x, ir.View):
            return self._view(x, outer)
        if is_number(x) and repr(x) == repr(outer):
            self.key.append(("number", repr(x)))
            return x
        if not is_scalar(x) or (x is outer and (is_invariant(x) or x.constant is not None)):
            self.key.append(x if isinstance(x, Hashable) else id(x))
            return x
        value = ir.Value(type_of(x), is_weak(x))
        self.key.append((value.dtype, value.weak))
        self.passed.append((value, x))
        return value

    def _view(self, view: ir.View, outer: Any) -> ir.View:
        tensor = view.tensor
        if isinstance(tensor, Array):
            array = Array(tensor.space, tensor.dtype, tensor.shape)
            array.name, array.is_named = tensor.name, True
            self.key.append((array.space, array.dtype, array.shape, array.name))
            self.passed.append((array.address, tensor.address))
            self.addresses.add(array.address)
            tensor = array
        else:
            self.key.append(tensor)
        self.key.append(tuple(axis[:2] for axis in view.axes))
        before = (outer.first, outer.shape) if isinstance(outer, ir.View) else None
        first, shape = self.parameter((view.first, view.shape), before)
        axes = (axis._replace(extent=n) for axis, n in zip(view.axes, shape, strict=True))
        return ir.View(tensor, first, tuple(axes))
