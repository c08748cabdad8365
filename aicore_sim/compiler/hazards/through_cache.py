"""Tells the core of a manual kernel's accesses to GM, and of its flushes (`core.cached_lines`)."""

import contextlib
import ctypes
import functools
import operator
from collections.abc import Iterator

from aicore_sim import hazard_abi as abi
from aicore_sim.abi import CACHE_HASH
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import I32, I64, U64
from aicore_sim.compiler.global_memory import Elements
from aicore_sim.compiler.hazards.clocks import Clocks
from aicore_sim.compiler.hazards.sites import Sites, call, number_of, state, tag_of
from aicore_sim.compiler.instructions.fifos import TPOP, TPUSH
from aicore_sim.compiler.instructions.flags import DCCI
from aicore_sim.compiler.instructions.launch import SYNCALL
from aicore_sim.compiler.instructions.signals import TNOTIFY
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from aicore_sim.lang import Pipe
from runtime.records import CACHE_LINE

_QUICK_LINE_BYTES = 3 * I64.size


def _writes(op: ir.Op) -> bool:
    return op.instruction.gm != "read"


def _may_conflict(a: ir.Op, b: ir.Op) -> bool:
    if a.instruction.cached and b.instruction.cached:
        return False
    is_apart = a.pipe is not b.pipe or a.instruction.cached != b.instruction.cached
    return is_apart and (_writes(a) or _writes(b))


class GmOrder(ir.Check):
    def __init__(self, ops: list[ir.Op], sites: Sites, clocks: Clocks) -> None:
        self._sites, self._clocks = sites, clocks
        accesses = [op for op in ops if op.instruction.gm]
        kinds = {(op.view.tensor, op.pipe, op.instruction): op for op in accesses}
        self._kinds = list(kinds.values())
        self._uses_cache = any(op.instruction.cached for op in accesses)
        self._meets_others = any(op.instruction.orders_cores for op in ops)
        # Whether every access is a transfer that only the kernel's other transfers care about.
        self._keeps_transfers = not (self._uses_cache or self._meets_others) and all(
            op.pipe is not Pipe.S and "mode" not in op.options for op in accesses
        )

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op.instruction is DCCI and self._uses_cache:
            self._flush(lowering, op)
        # A gather or a scatter comes here again with each part of its table.
        elif op.instruction.gm and "mode" not in op.options:
            matters = self._matters(lowering, op)
            if matters:
                with lowering.code.when(matters):
                    self._tell(lowering, op)

    def after(self, lowering: Lowering, op: ir.Op) -> None:
        if op.instruction.orders_cores:
            tells = op.instruction in (SYNCALL, TNOTIFY, TPUSH, TPOP)
            self._clocks.call(lowering, abi.MET_OTHERS, number_of(op.pipe) if tells else -1)

    def finish(self, lowering: Lowering) -> None:
        if any(lowering.cached_tensors.values()):
            call(lowering, abi.REQUIRE_FLUSHED)

    def _matters(self, lowering: Lowering, op: ir.Op) -> Reg | None:
        """Whether another of the kernel's accesses, or another core's, could conflict with it."""
        tensor = op.view.tensor
        rivals = dict.fromkeys(x.view.tensor for x in self._kinds if _may_conflict(op, x))
        if tensor in rivals or (op.instruction.cached and _writes(op)):
            return lowering.reg(0).equals(0)
        buffer = lowering.descriptor(tensor, "address")
        shared = [lowering.descriptor(other, "address").equals(buffer) for other in rivals]
        if self._meets_others:
            shared.append((lowering.core_field("watched") >> tensor.slot & 1).differs(0))
        return functools.reduce(operator.or_, shared) if shared else None

    def _tell(self, lowering: Lowering, op: ir.Op) -> None:
        tensor, elements = op.view.tensor, Elements(lowering, op)
        site = self._sites.new(lowering, op, tensor.name, _writes(op), len(tensor.shape))
        tag = tag_of(op, site, _writes(op), tensor.slot)
        if op.instruction.cached:
            _use_line(
                lowering, self._clocks, tag, elements.address, tensor.dtype.size.bit_length() - 1
            )
        else:
            with _blocks(lowering, elements, tensor.dtype.size) as block:
                if self._keeps_transfers and not tag & abi.ALLOWS_PIPE_HAZARD:
                    self._keep_transfer(lowering, op, [tag, *block])
                else:
                    self._clocks.call(lowering, abi.BYPASS_LINES, tag, *block)

    def _keep_transfer(self, lowering: Lowering, op: ir.Op, operands: list[Reg | int]) -> None:
        """With no call, if all its rivals are over, and each of them has waited for its last."""
        code, tick = lowering.code, self._clocks.tick

        def latest(pipe: Pipe, writes: bool) -> Reg:
            index = number_of(pipe) << abi.TAG_PIPE_AT | writes * abi.TAG_WRITES
            return state(lowering, "transfers") + index * ctypes.sizeof(abi.Transfer)

        def keep() -> None:
            for index, word in enumerate([tick(op.pipe, op.pipe), *operands]):
                code.store(own + index * I64.size, code.integer(word))

        own, overlaps = latest(op.pipe, _writes(op)), []
        for pipe, writes in dict.fromkeys(
            (other.pipe, _writes(other)) for other in self._kinds if _may_conflict(op, other)
        ):
            overlaps.append(code.load(latest(pipe, writes), I64) > tick(pipe, op.pipe))
            overlaps.append(code.load(own, I64) > tick(op.pipe, pipe))
        tell = functools.partial(self._clocks.call, lowering, abi.ORDER_TRANSFER, *operands)
        code.either(functools.reduce(operator.or_, overlaps), tell, keep)

    def _flush(self, lowering: Lowering, op: ir.Op) -> None:
        if not op.operands:
            call(lowering, abi.FLUSH_ALL_LINES)
            return
        with _blocks(lowering, Elements(lowering, op), op.view.dtype.size) as block:
            call(lowering, abi.FLUSH_LINES, *block)


@contextlib.contextmanager
def _blocks(lowering: Lowering, elements: Elements, size: int) -> Iterator[list[Reg | int]]:
    """Loop over the 2-D blocks of a view."""
    one = lowering.reg(1)
    axes = [(one, one), (one, one), *zip(elements.counts, elements.strides, strict=True)]
    address = elements.address
    with contextlib.ExitStack() as loops:
        for count, stride in axes[:-2]:
            address += loops.enter_context(lowering.code.loop(count)) * stride * size
        (rows, down), (columns, across) = axes[-2:]
        yield [address, size, rows, down * size, columns, across * size]


def _use_line(lowering: Lowering, clocks: Clocks, tag: int, address: Reg, shift: int) -> None:
    code, writes = lowering.code, tag & abi.TAG_WRITES
    number = address.to(U64) >> CACHE_LINE.bit_length() - 1
    place = (number * CACHE_HASH >> 64 - abi.QUICK_LINE_BITS).to(I64)
    quick = state(lowering, "quick_lines") + place * _QUICK_LINE_BYTES
    known = code.load(quick + offset_of(abi.QuickLine, "writable" if writes else "readable"), U64)
    done = code.label()
    with code.when(known.differs(number), rarely=True):
        clocks.call(lowering, abi.USE_LINE, tag, address, shift)
        code.jump(done)
    if writes:
        line = code.load(quick + offset_of(abi.QuickLine, "line"), I64)
        element = (address & CACHE_LINE - 1) >> shift
        code.store(line + offset_of(abi.Line, "tags") + element * I32.size, code.constant(tag, I32))
    code.begin(done)
