"""From a SIMT kernel's IR to LLVM's text. The core calls the result once for each warp.

No code runs under an empty mask, so uniform values and accesses need none.
"""

import contextlib
import ctypes
import itertools
import string
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from aicore_sim import abi
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import escaped
from aicore_sim.compiler.element_types import BOOL, I32, I64, U8, U64, UNSIGNED, DType
from aicore_sim.compiler.instructions.elementwise import FLOOR_DIVIDE, TREM
from aicore_sim.compiler.llvm_text import Function, Reg, Variable
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering, offset_of
from aicore_sim.compiler.simt.nodes import (
    Array,
    Subroutine,
    WarpInstruction,
    declared_arrays,
    is_invariant,
)
from aicore_sim.compiler.simt.rivals import Rivals
from aicore_sim.compiler.simt.uniformity import Uniformity
from aicore_sim.compiler.simt_context import require_simt_context, simt_field
from runtime.settings import Settings
from runtime.shadow_states import UNWRITTEN

_WARP = "warp"
_WAITING_HINT = (
    " Lanes of one warp must not wait for each other: with a lock, do the work and release it "
    "inside the loop that tries for it."
)


class Frame(NamedTuple):
    """What a function is told of its warp and its callers."""

    first_thread: Reg
    stack_base: Reg
    host_stack_limit: Reg
    mask: Reg
    buffer: Reg  # of its arguments and results
    depth: Reg  # of recursive calls
    stack_bytes: Reg  # that the callers have taken, and likewise:
    divergence_bytes: Reg


class SimtLowering(Lowering):
    frame: Frame
    mask: Variable  # a bit for each active lane
    last_call: Reg  # its buffer
    warp_access: Reg  # room for an `abi.WarpAccess`

    def __init__(self, program: ir.Program, settings: Settings, features: frozenset[str]) -> None:
        super().__init__(program, settings, features)
        self.cached_tensors.clear()
        self.lanes = settings.chip.warp_size
        self.mask_type = UNSIGNED[self.lanes]
        self._facts = Uniformity(program.body)
        self._waiting: dict[ir.Region, Variable] = {}  # the lanes at each divergent region's end
        self._spill_slots: list[Reg] = []
        self._spills = 0
        self.is_checked = settings.checks == "all"
        ops = list(ir.operations(program.body))
        scopes = {op.options["scope"] for op in ops if op.instruction.mnemonic == "threadfence"}
        self.has_fence, self.fences_task = bool(scopes), "task" in scopes
        self.heeded_tensors = {op.view.tensor for op in ops if self.is_heeded(op)}
        self.rivals = Rivals(program.body)

    def text(self) -> str:
        require_simt_context(self, ir.Place(self.program.kernel.source))
        for op in declared_arrays(self.program.body, "shared") if self.is_checked else ():
            array = op.options["array"]
            marks = self.marks_of(array, self.reg(array.address))
            # Past its end lie only other arrays' marks.
            with self.code.loop(array.nbytes // array.dtype.size, VECTOR_BYTES) as element:
                self.code.store(marks + element, self.code.constant(UNWRITTEN, U8, VECTOR_BYTES))
        function = self.code.value(I64, 1, f"ptrtoint ptr @{_WARP} to i64")
        self.service(abi.RUN_WARPS, function, self.code.constant(self.is_checked))
        self.code.line("ret void")
        for region in self.program.body:
            assert isinstance(region, ir.Region)
            self._function(region)
        return self.code.module.text()

    def _function(self, region: ir.Region) -> None:
        symbol = region.symbol if isinstance(region, Subroutine) else _WARP
        count = 1 if symbol == _WARP else 1 + len(Frame._fields)
        code = self.code = Function(self.code.module, symbol, count)
        self._values, self._variables, self._invariants, self._spill_slots = {}, {}, {}, []
        self.core = self.argument(abi.CORE_CONTEXT_SLOT)
        self.warp_access = code.stack_space(ctypes.sizeof(abi.WarpAccess))
        if symbol == _WARP:
            own = [simt_field(self, name) for name in Frame._fields[:3]]
            self.frame = Frame(*own, *[code.constant(0)] * 5)
            self.mask = code.variable(self.existing_lanes())
        else:
            self.frame = Frame(*code.parameters[1:])
            self.mask = code.variable(self.frame.mask.to(self.mask_type))
        self._Region(region)
        code.line("ret i64 0")

    # Control flow

    def block(self, block: ir.Block) -> None:
        end = self.code.label()
        for node in block:
            kind = "Region" if isinstance(node, ir.Region) else type(node).__name__
            getattr(self, f"_{kind}")(node)
            if node in self._facts.lossy and node is not block[-1]:
                self.code.jump_if(self.mask.get().equals(0), end)
        self.code.begin(end)

    def _If(self, node: ir.If) -> None:
        if node not in self._facts.divergent:
            super()._If(node)
            return
        code, before = self.code, self.mask.get()
        taken = self.active_where(self.reg(node.condition))
        remaining = []
        for block, lanes in ((node.then, taken), (node.otherwise, before ^ taken)):
            self.mask.set(lanes)
            if block:
                with code.when(lanes.differs(0)):
                    self.block(block)
            remaining.append(self.mask.get())
        self.mask.set(remaining[0] | remaining[1] if node in self._facts.lossy else before)

    def _Region(self, node: ir.Region) -> None:
        if node not in self._facts.divergent:
            super()._Region(node)
            return
        before = self.mask.get()
        waiting = self._waiting[node] = self.code.variable(before.like(0))
        self.block(node.body)
        self.mask.set(self.mask.get() | waiting.get() if node in self._facts.lossy else before)

    def _Exit(self, node: ir.Exit) -> None:
        if node.region not in self._facts.divergent:
            super()._Exit(node)
            return
        waiting, lanes = self._waiting[node.region], self.mask.get()
        waiting.set(waiting.get() | lanes)
        self.mask.set(lanes.like(0))

    def _Loop(self, node: ir.Loop) -> None:
        code, start = self.code, self.code.label()
        code.begin(start)
        self.block(node.body)
        may_wait = any(map(self.is_heeded, ir.operations(node.body)))
        if may_wait:
            self.service(abi.SPIN_WARP, self.site(node.place, "timeout", _WAITING_HINT))
        self.poll(node.place, _WAITING_HINT * may_wait)
        if node in self._facts.lossy:
            code.jump_if(self.mask.get().differs(0), start)
        else:
            code.jump(start)

    def poll(self, place: ir.Place, hint: str = "") -> None:
        attention = self.code.load_atomic(self.core + offset_of(abi.CoreContext, "attention"), I64)
        with self.code.when(attention.differs(0), rarely=True):
            self.service(abi.POLL_WARP, self.site(place, "timeout", hint))

    def is_heeded(self, op: ir.Op) -> bool:
        """Whether it is an atomic whose result is used."""
        return op.instruction.gm == "update" and op.result in self._facts.used

    # Values

    def _Op(self, op: ir.Op) -> None:
        self._spills = 0
        if op.result and is_invariant(op.result):
            return
        if self.is_checked and isinstance(op.instruction, WarpInstruction) and op.instruction.meets:
            here, is_fence = (
                self.mask.get(),
                self.reg(int(op.instruction.mnemonic == "threadfence")),
            )
            self.service(abi.MEET, here.to(I64), (self.existing_lanes() ^ here).to(I64), is_fence)
        result: Reg | None
        if op.instruction.mnemonic == "assign":
            result = self.reg(op.operands[0])
        elif op.instruction.compute:
            result = self._compute(op, op.instruction.compute)
        else:
            result = op.instruction.lower(self, op)
        if result is None:
            return
        result = result.spread(self.lanes if op.result in self._facts.varying else 1)
        if op in self._facts.masked:
            result = self.active().select(result, self.reg(op.result))
        if self._is_stored(op.result):
            self.assign(op.result, result)
        else:
            self._values[op.result] = result

    def _is_stored(self, value: ir.Value) -> bool:
        return value.is_variable or value in self._facts.escaping

    def reg(self, x: ir.Index) -> Reg:
        if isinstance(x, int) or x.constant is not None:
            return super().reg(x)
        if x.producer and is_invariant(x):
            result = x.producer.instruction.lower(self, x.producer)
            assert result
            return result
        return self._variable(x).get() if self._is_stored(x) else self._values[x]

    def vector(self, x: ir.Index) -> Reg:
        return self.reg(x).spread(self.lanes)

    def _variable(self, value: ir.Value) -> Variable:
        if value not in self._variables:
            lanes = self.lanes if value in self._facts.varying else 1
            with self.code.at_entry():
                self._variables[value] = self.code.variable(
                    self.code.constant(0, value.dtype, lanes)
                )
        return self._variables[value]

    def _compute(self, op: ir.Op, compute: Callable[..., Reg]) -> Reg:
        operands = [self.reg(x) for x in op.operands]
        lanes = max(x.lanes for x in operands)
        if lanes > 1 and op.instruction in (FLOOR_DIVIDE, TREM) and op.result.dtype.is_integer:
            divisor = op.operands[1].constant
            if divisor and divisor > 0 and divisor.bit_count() == 1:
                x = operands[0]
                return x & divisor - 1 if op.instruction is TREM else x >> divisor.bit_length() - 1
            if op.result.dtype.bits == 64:
                return self._divide_wide(op, compute)
        return compute(op, *(x.spread(lanes) for x in operands))

    def _divide_wide(self, op: ir.Op, compute: Callable[..., Reg]) -> Reg:
        """No processor divides vectors of int64, but most of these hold small indices."""
        a, b = map(self.vector, op.operands)
        result = Variable(self.code, a.dtype, self.lanes)

        def small() -> None:
            x, y = a.to(I32), b.to(I32)
            quotient = numerics.divide(x, y)
            result.set((x - quotient * y if op.instruction is TREM else quotient).to(a.dtype))

        def large() -> None:
            result.set(self.lane_by_lane(a.dtype, lambda _, x, y: compute(op, x, y), a, b))

        self.code.either(self.active_where((a | b).to(U64) >= 1 << 31).equals(0), small, large)
        return result.get()

    def marks_of(self, array: Array, address: Reg) -> Reg:
        """The address of a byte for each element, which says whether it has been written."""
        if array.space == "shared":
            return address - self.core_field("ub") + self.core_field("scratch") + abi.MARGIN_BYTES
        return address + self.lanes * self.settings.simt_stack_size

    # Lanes

    def lane_numbers(self, dtype: DType) -> Reg:
        return self.code.vector(range(self.lanes), dtype)

    def existing_lanes(self) -> Reg:
        """All of them, except in the last warp of a block that ends within it."""
        count = (simt_field(self, "threads") - self.frame.first_thread).to(self.mask_type)
        some = (count.like(1) << (count & self.lanes - 1)) - 1
        return (count < self.lanes).select(some, -1)

    def active(self) -> Reg:
        return self.mask.get().view(BOOL)

    def active_where(self, condition: Reg) -> Reg:
        """The bits of the active lanes in which it holds."""
        return condition.spread(self.lanes).view(self.mask_type) & self.mask.get()

    def store_active(self, address: Reg, value: Reg) -> None:
        """It stores the other lanes' bytes again, so no other core may have them."""
        value = value.to(U8) if value.dtype is BOOL else value
        others = self.code.load(address, value.dtype, self.lanes)
        self.code.store(address, self.active().select(value, others))

    def lowest(self, bits: Reg) -> Reg:
        return count_zeros(bits, "cttz").to(I64)

    def in_lane(self, x: Reg, lane: Reg) -> Reg:
        return x if x.lanes == 1 else self.code.value(x.dtype, 1, f"extractelement {x}, {lane}")

    def spill_slot(self) -> Reg:
        """Room for a vector, until the next operation."""
        if self._spills == len(self._spill_slots):
            self._spill_slots.append(self.code.stack_space(self.lanes * I64.size))
        self._spills += 1
        return self._spill_slots[self._spills - 1]

    @contextlib.contextmanager
    def each_lane(self, *values: Reg) -> Iterator[list[Reg]]:
        """Loop over the active lanes, from the lowest. Gives the lane, then its values."""
        code, again = self.code, self.code.label()
        slots = {x: self.spill_slot() for x in values if x.lanes > 1}
        for x, slot in slots.items():
            code.store(slot, x)
        remaining = code.variable(self.mask.get().to(U64))
        code.begin(again)
        bits = remaining.get()
        lane = self.lowest(bits)
        own = {x: code.load(slot + lane * x.dtype.size, x.dtype) for x, slot in slots.items()}
        yield [lane, *(own.get(x, x) for x in values)]
        remaining.set(bits & bits - 1)
        code.jump_if(remaining.get().differs(0), again)

    def lane_by_lane(self, dtype: DType, compute: Callable[..., Reg], *values: Reg) -> Reg:
        """The vector of `compute(lane, *its values)` for the active lanes."""
        results = self.spill_slot()
        with self.each_lane(*values) as own:
            self.code.store(results + own[0] * dtype.size, compute(*own))
        return self.code.load(results, dtype, self.lanes)

    def fail_in_lane(
        self, lane: Reg, place: ir.Place, kind: str, template: str, values: Sequence[Reg]
    ) -> None:
        shown = [self.in_lane(x, lane) for x in values]
        if len(shown) < abi.FAULT_VALUES:
            template = f"in thread {{{len(shown)}}}, {_numbered(template)}"
            shown.append(self.frame.first_thread + lane)
        self.fail(place, kind, template, shown)


def count_zeros(x: Reg, intrinsic: str) -> Reg:
    """Leading ("ctlz") or trailing ("cttz"); the width if there is no other bit."""
    suffix = f"v{x.lanes}" * (x.lanes > 1) + f"i{x.dtype.bits}"
    zero_is_poison = x.code.constant(0, BOOL)
    return x.code.call(f"llvm.{intrinsic}.{suffix}", [x, zero_is_poison], x.dtype, x.lanes)


def _numbered(template: str) -> str:
    """With numbers in its fields, since a template cannot mix `{}` with `{0}`."""
    numbers = itertools.count()
    return "".join(
        escaped(text) + ("" if field is None else f"{{{field or next(numbers)}:{spec}}}")
        for text, field, spec, _ in string.Formatter().parse(template)
    )
