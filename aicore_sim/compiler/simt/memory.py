"""A warp's loads and stores, in GM and in arrays.

Lanes on consecutive elements, or on the same one, share a vector access. Others go one by one.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from aicore_sim import abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import I64, U8, U32
from aicore_sim.compiler.global_memory import mark_run_written, unwritten_message
from aicore_sim.compiler.llvm_text import Reg, Variable
from aicore_sim.compiler.simt import races
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Array, warp_instruction
from runtime.records import CACHE_LINE
from runtime.shadow_states import UNWRITTEN, WRITTEN

_PREFETCH_BYTES = 2048
_PICK, _PICKED = "llvm.x86.avx512.vpermi2var.d.512", 16
_FEWEST_LANES = 8  # that are worth a vector
_REMEDIES = {
    "shared": "A shared array starts with what UB held before: write the element first, with "
    "`pl.syncthreads()` after it if another thread reads it.",
    "local": "A local array starts with what the stack held before: write the element first.",
}


class Access:
    """The active lanes' elements of an operation's view, which is already bounds-checked."""

    def __init__(self, lowering: SimtLowering, op: ir.Op) -> None:
        self._lowering, self._op, self._code = lowering, op, lowering.code
        tensor = self._tensor = op.view.tensor
        self._index = [lowering.reg(x) for x in op.view.first]
        self._shadow: Reg | None = None
        axes = range(len(self._index))
        if isinstance(tensor, Array):
            self._base, origin = lowering.reg(tensor.address), lowering.reg(0)
            strides = [lowering.reg(math.prod(tensor.shape[axis + 1 :])) for axis in axes]
            if lowering.is_checked:
                self._shadow = lowering.marks_of(tensor, self._base)
        else:
            self._base, origin, self._shadow = (
                lowering.descriptor(tensor, field) for field in ("address", "origin", "shadow")
            )
            strides = [lowering.descriptor(tensor, "strides", axis) for axis in axes]
        # In elements, of which no buffer has 2**32.
        self._offsets = origin.to(U32)
        for index, stride in zip(self._index, strides, strict=True):
            self._offsets += index.to(U32) * stride.to(U32)
        if isinstance(tensor, Array) and tensor.space == "local":
            self._offsets = self._offsets * lowering.lanes + lowering.lane_numbers(U32)
        self._operands = [lowering.reg(x) for x in op.operands[1:]]

    def load(self) -> Reg:
        lowering, code, dtype = self._lowering, self._code, self._tensor.dtype
        with self._checked():
            if self._offsets.lanes == 1:
                return self._for_first_lane(lambda address: code.load(address, dtype))
            result, apart, done = Variable(code, dtype, lowering.lanes), code.label(), code.label()
            if not isinstance(self._tensor, Array):
                with self._if_whole() as first:
                    result.set(self._load_run(first, lowering.active(), apart))
                    code.jump(done)
            offsets = self._spilled_offsets()
            if self._has_windows():
                self._load_from_window(offsets, result, done)
            self._load_in_pieces(offsets, result, apart)
            code.jump(done)
            code.begin(apart)
            result.set(self._lane_by_lane(lambda address: code.load(address, dtype)))
            code.begin(done)
            return result.get()

    def store(self) -> None:
        lowering, code, [value] = self._lowering, self._code, self._operands
        with self._checked(value):
            if self._offsets.lanes == value.lanes == 1:
                self._for_first_lane(code.store)
                return
            done = code.label()
            if self._offsets.lanes > 1:
                self._store_together(value.spread(lowering.lanes), done)
            with lowering.each_lane(self._offsets, value) as own:
                self._visit(code.store, *own)
            code.begin(done)

    def update(self, visit: Callable[..., Reg]) -> Reg:
        """The vector of `visit(address, *operands)`."""
        with self._checked():
            return self._lane_by_lane(visit)

    def _checked(self, value: Reg | None = None) -> AbstractContextManager[None]:
        return races.checked_access(self._lowering, self._op, self._base, self._offsets, value)

    # Many lanes at once

    @contextmanager
    def _if_whole(self) -> Iterator[Reg]:
        """If a whole warp has consecutive elements of GM. Gives the first one's offset."""
        lowering, code, first = self._lowering, self._code, self._offsets.shuffle([0])
        in_step = self._offsets.equals(lowering.lane_numbers(U32) + first)
        with code.when(lowering.active_where(in_step).equals(-1)):
            # The next warps will most likely go on from here, too far ahead for the host to see.
            ahead = self._address(first.to(I64)) + _PREFETCH_BYTES
            for line in range(0, lowering.lanes * self._tensor.dtype.size, CACHE_LINE):
                code.prefetch(ahead + line)
            yield first.to(I64)

    def _has_windows(self) -> bool:
        """Whether the processor can pick a shared array's elements out of two registers."""
        tensor, features = self._tensor, self._code.module.features
        is_shared = isinstance(tensor, Array) and tensor.space == "shared"
        return is_shared and tensor.dtype.size == U32.size and "avx512f" in features

    def _load_from_window(self, offsets: Reg, result: Variable, done: str) -> None:
        """If all lanes are close behind the lowest, in any pattern, as in a tiled product."""
        lowering, code = self._lowering, self._code
        first = self._led_by_lowest(offsets, lowering.mask.get())[0]
        places = self._offsets - first.to(U32)
        doubts = lowering.active_where(places >= 2 * _PICKED).differs(0)
        if self._shadow and self._checks_written():
            doubts |= code.load(self._shadow + first, U8, 2 * _PICKED).equals(UNWRITTEN).any()
        with code.when(~doubts):
            low, high = (code.load(self._address(first + n), U32, _PICKED) for n in (0, _PICKED))
            parts = [
                code.call(_PICK, [low, places.shuffle(range(n, n + _PICKED)), high], U32, _PICKED)
                for n in range(0, lowering.lanes, _PICKED)
            ]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [x.shuffle(range(2 * x.lanes), y) for x, y in pairs]
            result.set(parts[0].view(self._tensor.dtype))
            code.jump(done)

    def _load_in_pieces(self, offsets: Reg, result: Variable, otherwise: str) -> None:
        """Each piece is the lowest lane that is left, and those in step with it or on its element.

        The vector also takes in the elements around them, for which every memory has a margin.
        """
        lowering, code = self._lowering, self._code
        dtype, remaining = self._tensor.dtype, code.variable(lowering.mask.get())
        result.set(code.constant(0, dtype))
        again = code.label()
        code.begin(again)
        waiting = remaining.get()
        offset, start, in_step = self._led_by_lowest(offsets, waiting)
        alike = self._offsets.equals(offset.to(U32))
        piece = (in_step | alike).view(waiting.dtype) & waiting
        remaining.set(waiting ^ piece)
        goes_on = piece.differs(waiting)
        code.jump_if(goes_on & (piece.intrinsic("ctpop") < _FEWEST_LANES), otherwise)
        run = self._load_run(start, in_step, otherwise)
        same = alike.select(code.load(self._address(offset), dtype), result.get())
        result.set(in_step.select(run, same))
        code.jump_if(goes_on, again)

    def _load_run(self, start: Reg, wanted: Reg, otherwise: str) -> Reg:
        """Jumps to `otherwise`, which reports it, if an element that is wanted is unwritten."""
        lowering, code = self._lowering, self._code
        if self._shadow and self._checks_written():
            with self._if_shadowed(self._shadow):
                unwritten = code.load(self._shadow + start, U8, lowering.lanes).equals(UNWRITTEN)
                code.jump_if(lowering.active_where(unwritten & wanted).differs(0), otherwise)
        return code.load(self._address(start), self._tensor.dtype, lowering.lanes)

    def _store_together(self, value: Reg, done: str) -> None:
        lowering, code, mask = self._lowering, self._code, self._lowering.mask.get()
        if not isinstance(self._tensor, Array):
            with self._if_whole() as first:
                code.store(self._address(first), value)
                self._mark_written(first, value.lanes)
                code.jump(done)
        else:
            _, start, in_step = self._led_by_lowest(self._spilled_offsets(), mask)
            with code.when(lowering.active_where(in_step).equals(mask)):
                lowering.store_active(self._address(start), value)
                if self._shadow:
                    lowering.store_active(self._shadow + start, code.constant(WRITTEN, U8))
                code.jump(done)

    def _spilled_offsets(self) -> Reg:
        slot = self._lowering.spill_slot()
        self._code.store(slot, self._offsets)
        return slot

    def _led_by_lowest(self, offsets: Reg, lanes: Reg) -> tuple[Reg, Reg, Reg]:
        """That lane's offset, what lane 0's would be in step with it, and which lanes are."""
        lane = self._lowering.lowest(lanes)
        offset = self._code.load(offsets + lane * U32.size, U32).to(I64)
        starts = self._offsets - self._lowering.lane_numbers(U32)
        return offset, offset - lane, starts.equals((offset - lane).to(U32))

    # One lane at a time

    def _for_first_lane(self, visit: Callable[..., Any]) -> Any:
        """Where all lanes do the same."""
        lane = self._lowering.lowest(self._lowering.mask.get())
        return self._visit(visit, lane, self._offsets, *self._operands)

    def _lane_by_lane(self, visit: Callable[..., Reg]) -> Reg:
        one = functools.partial(self._visit, visit)
        return self._lowering.lane_by_lane(self._tensor.dtype, one, self._offsets, *self._operands)

    def _visit(self, visit: Callable[..., Any], lane: Reg, offset: Reg, *operands: Reg) -> Any:
        code, offset = self._code, offset.to(I64)
        if self._shadow and self._checks_written():
            with self._if_shadowed(self._shadow, rarely=True):
                state = code.load(self._shadow + offset, U8)
                with code.when(state.equals(UNWRITTEN), rarely=True):
                    self._report_unwritten(lane)
        result = visit(self._address(offset), *operands)
        if self._op.instruction.gm != "read":
            self._mark_written(offset, 1)
        return result

    def _address(self, offset: Reg) -> Reg:
        return self._base + offset * self._tensor.dtype.size

    # Unwritten elements

    def _if_shadowed(self, shadow: Reg, rarely: bool = False) -> AbstractContextManager[None]:
        is_array = isinstance(self._tensor, Array)
        return nullcontext() if is_array else self._code.when(shadow.differs(0), rarely)

    def _report_unwritten(self, lane: Reg) -> None:
        lowering, tensor = self._lowering, self._tensor
        template = unwritten_message(tensor, _REMEDIES.get(getattr(tensor, "space", "")))
        # If another warp is yet to write the element, a race is the better report. But an atomic
        # in GM may hold the lock of the checks between cores.
        if isinstance(tensor, Array) or self._op.instruction.gm == "read":
            lowering.service(abi.STALL_WARP)
        lowering.fail_in_lane(lane, self._op.place, "uninitialized", template, self._index)

    def _mark_written(self, offset: Reg, count: int) -> None:
        code = self._code
        if self._shadow and isinstance(self._tensor, Array):
            code.store(self._shadow + offset, code.constant(WRITTEN, U8, count))
        elif self._shadow:
            with code.when(self._shadow.differs(0)):
                mark_run_written(self._lowering, self._tensor, self._shadow + offset, count)

    def _checks_written(self) -> bool:
        reads = self._op.instruction.gm != "write"
        return self._lowering.is_checked and reads and not self._op.place.allows("uninitialized")


warp_instruction(
    "thread_load", lambda w, op: Access(w, op).load(), replaces="scalar_load", gm="read"
)
warp_instruction(
    "thread_store", lambda w, op: Access(w, op).store(), replaces="scalar_store", gm="write"
)
