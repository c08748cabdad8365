"""The state of each flag, and the clocks that flags and barriers pass between pipes."""

from aicore_sim import abi, hazard_abi
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.hazards.sites import Sites, clock_of, fail, number_of
from aicore_sim.compiler.instructions.flags import FLAG_IDS, SET_FLAG, WAIT_FLAG
from aicore_sim.compiler.llvm_text import Reg, Variable
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.hazard_abi import CLOCK_LANES
from aicore_sim.lang import Pipe

_CLOCK_BYTES = CLOCK_LANES * I64.size
# A flag's state is one of these, or else the site that set it.
_CLEAR, _SET_UNCHECKED = -1, -2


def send(lowering: Lowering, pipe: Pipe) -> Reg:
    """A clock that covers the pipe's work so far, and none of its later work."""
    code, address = lowering.code, clock_of(lowering, pipe)
    clock = code.load(address, I64, CLOCK_LANES)
    own_lane = [int(lane == number_of(pipe)) for lane in range(CLOCK_LANES)]
    code.store(address, clock + code.vector(own_lane, I64))
    return clock


def receive(lowering: Lowering, pipe: Pipe, clock: Reg) -> None:
    code, address = lowering.code, clock_of(lowering, pipe)
    code.store(address, numerics.maximum(code.load(address, I64, CLOCK_LANES), clock))


class Flags(ir.Check):
    """A wait that nothing set is always reported, and the rest only with `hazards`."""

    def __init__(self, ops: list[ir.Op], sites: Sites, hazards: bool) -> None:
        self._sites, self._hazards = sites, hazards
        self._pairs: dict[tuple[Pipe, Pipe], list[ir.Index]] = {}  # with their flags' ids
        for op in ops:
            if op.instruction in (SET_FLAG, WAIT_FLAG):
                pair = op.options["src"], op.options["dst"]
                self._pairs.setdefault(pair, []).append(op.operands[0])
        self._states: dict[tuple[Pipe, Pipe], Reg] = {}
        self._clocks: dict[tuple[Pipe, Pipe], Reg] = {}
        # Where a pair's ids are all known, its clocks can stay in registers instead.
        self._held: dict[tuple[tuple[Pipe, Pipe], ir.Index], Variable] = {}

    def start(self, lowering: Lowering) -> None:
        code = lowering.code
        for pair, ids in self._pairs.items():
            self._states[pair] = code.stack_space(FLAG_IDS * I64.size)
            code.store(self._states[pair], code.constant(_CLEAR, I64, FLAG_IDS))
            if self._hazards and all(type(n) is int for n in ids):
                self._held |= {(pair, n): Variable(code, I64, CLOCK_LANES) for n in set(ids)}
            elif self._hazards:
                self._clocks[pair] = code.stack_space(FLAG_IDS * _CLOCK_BYTES)

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op.instruction in (SET_FLAG, WAIT_FLAG):
            pair, number = (op.options["src"], op.options["dst"]), lowering.reg(op.operands[0])
            step = self._set if op.instruction is SET_FLAG else self._wait
            step(lowering, op, pair, number, self._states[pair] + number * I64.size)
        elif self._hazards and (op.pipe is Pipe.ALL or op.instruction.waits_for_blocks):
            lowering.service(hazard_abi.DRAIN_PIPES)

    def _set(
        self, lowering: Lowering, op: ir.Op, pair: tuple[Pipe, Pipe], number: Reg, flag: Reg
    ) -> None:
        code, site = lowering.code, _SET_UNCHECKED
        if held := self._held.get((pair, op.operands[0])):
            held.set(send(lowering, pair[0]))
        elif self._hazards:
            code.store(self._clocks[pair] + number * _CLOCK_BYTES, send(lowering, pair[0]))
        if self._hazards and not op.place.allows("pipe-hazard"):
            site, setter = self._sites.new(lowering, op, pair[1].name), code.load(flag, I64)
            with code.when(setter >= 0, rarely=True):
                fail(lowering, hazard_abi.SET_TWICE, code.constant(site), setter, number)
        code.store(flag, code.constant(site))

    def _wait(
        self, lowering: Lowering, op: ir.Op, pair: tuple[Pipe, Pipe], number: Reg, flag: Reg
    ) -> None:
        code, (src, dst) = lowering.code, (pipe.name for pipe in pair)
        template = (
            f"its {dst} pipe waits for flag {{0}} from {src}, which is not set, so the chip hangs. "
            f"Each wait needs a set of its own: add `pl.set_flag(pl.Pipe.{src}, pl.Pipe.{dst}, "
            "{0})` before it."
        )
        with code.when(code.load(flag, I64).equals(_CLEAR), rarely=True):
            lowering.fail(op.place, "deadlock", template, [number], abi.HANG)
        code.store(flag, code.constant(_CLEAR))
        if held := self._held.get((pair, op.operands[0])):
            receive(lowering, pair[1], held.get())
        elif self._hazards:
            clock = code.load(self._clocks[pair] + number * _CLOCK_BYTES, I64, CLOCK_LANES)
            receive(lowering, pair[1], clock)

    def finish(self, lowering: Lowering) -> None:
        code = lowering.code
        for states in self._states.values() if self._hazards else ():
            is_set = code.load(states, I64, FLAG_IDS) >= 0
            with code.when(is_set.any(), rarely=True):
                number = is_set.first()
                setter = code.load(states + number * I64.size, I64)
                fail(lowering, hazard_abi.LEFT_SET, setter, setter, number)
