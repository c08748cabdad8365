"""The state of each flag, and the clock that it carries from one pipe to another."""

from collections.abc import Iterator

from aicore_sim import abi, hazard_abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.hazards.clocks import Clocks
from aicore_sim.compiler.hazards.sites import Sites, fail
from aicore_sim.compiler.instructions.flags import FLAG_IDS, SET_FLAG, WAIT_FLAG
from aicore_sim.compiler.llvm_text import Reg, Variable
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.hazard_abi import CLOCK_LANES
from aicore_sim.lang import Pipe

_CLOCK_BYTES = CLOCK_LANES * I64.size
# A flag's state is one of these, or else the site that set it.
_SET_UNCHECKED, _CLEAR, _AWAITED = -1, -2, -3
Pair = tuple[Pipe, Pipe]  # the source, and the destination


def _pair_of(op: ir.Op) -> Pair:
    return op.options["src"], op.options["dst"]


def _sets_in_reach(wait: ir.Op, following: ir.Block) -> Iterator[ir.Op]:
    """The later sets that could end a wait before its pipe has work. S issues them, so not its."""
    for op in following if wait.pipe is not Pipe.S else ():
        if not isinstance(op, ir.Op) or op.instruction.orders_cores:
            return
        if op.instruction is not WAIT_FLAG and op.pipe in (wait.pipe, Pipe.ALL):
            return
        if op.instruction is SET_FLAG and _pair_of(op) == _pair_of(wait):
            yield op


class Flags(ir.Check):
    """A wait that nothing set is always reported, and the rest only with `clocks`."""

    def __init__(self, program: ir.Program, sites: Sites, clocks: Clocks | None) -> None:
        self._sites, self._clocks = sites, clocks
        self._pairs: dict[Pair, list[ir.Index]] = {}  # with their flags' ids
        self._late_sets: dict[ir.Op, list[ir.Op]] = {}  # by wait
        for block in ir.blocks(program.body):
            for position, op in enumerate(block):
                if isinstance(op, ir.Op) and op.instruction in (SET_FLAG, WAIT_FLAG):
                    self._pairs.setdefault(_pair_of(op), []).append(op.operands[0])
                if isinstance(op, ir.Op) and op.instruction is WAIT_FLAG:
                    self._late_sets[op] = list(_sets_in_reach(op, block[position + 1 :]))
        self._states: dict[Pair, Reg] = {}
        self._saved: dict[Pair, Reg] = {}
        # Where a pair's ids are all known, its clocks can stay in registers instead.
        self._held: dict[tuple[Pair, ir.Index], Variable] = {}

    def start(self, lowering: Lowering) -> None:
        code = lowering.code
        for pair, ids in self._pairs.items():
            self._states[pair] = code.stack_space(FLAG_IDS * I64.size)
            code.store(self._states[pair], code.constant(_CLEAR, I64, FLAG_IDS))
            if self._clocks and all(type(n) is int for n in ids):
                self._held |= {(pair, n): Variable(code, I64, CLOCK_LANES) for n in set(ids)}
            elif self._clocks:
                self._saved[pair] = code.stack_space(FLAG_IDS * _CLOCK_BYTES)

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op.instruction is SET_FLAG:
            self._set(lowering, op)
            self._end_early_waits(lowering, op)
        elif op.instruction is WAIT_FLAG:
            self._wait(lowering, op)

    def _flag(self, lowering: Lowering, op: ir.Op) -> Reg:
        return self._states[_pair_of(op)] + lowering.reg(op.operands[0]) * I64.size

    def _set(self, lowering: Lowering, op: ir.Op) -> None:
        code, pair, site = lowering.code, _pair_of(op), _SET_UNCHECKED
        number, flag = lowering.reg(op.operands[0]), self._flag(lowering, op)
        state = code.load(flag, I64)
        if self._clocks and (held := self._held.get((pair, op.operands[0]))):
            held.set(self._clocks.send(lowering, pair[0]))
        elif self._clocks:
            code.store(
                self._saved[pair] + number * _CLOCK_BYTES, self._clocks.send(lowering, pair[0])
            )
        if self._clocks and not op.place.allows("pipe-hazard"):
            site = self._sites.new(lowering, op, pair[1].name)
            with code.when(state >= 0, rarely=True):
                fail(lowering, hazard_abi.SET_TWICE, code.constant(site), state, number)
        code.store(flag, code.constant(site))
        if any(op in sets for sets in self._late_sets.values()):
            with code.when(state.equals(_AWAITED), rarely=True):
                self._consume(lowering, op)

    def _wait(self, lowering: Lowering, op: ir.Op) -> None:
        code, flag = lowering.code, self._flag(lowering, op)
        state, done = code.load(flag, I64), code.label()
        if self._late_sets[op]:
            with code.when(state.equals(_CLEAR), rarely=True):
                code.store(flag, code.constant(_AWAITED))
                code.jump(done)
        with code.when(state < _SET_UNCHECKED, rarely=True):
            _hang(lowering, op)
        self._consume(lowering, op)
        code.begin(done)

    def _end_early_waits(self, lowering: Lowering, last_set: ir.Op) -> None:
        for wait, sets in self._late_sets.items():
            if sets[-1:] == [last_set]:
                state = lowering.code.load(self._flag(lowering, wait), I64)
                with lowering.code.when(state.equals(_AWAITED), rarely=True):
                    _hang(lowering, wait)

    def _consume(self, lowering: Lowering, op: ir.Op) -> None:
        code, pair = lowering.code, _pair_of(op)
        code.store(self._flag(lowering, op), code.constant(_CLEAR))
        if self._clocks and (held := self._held.get((pair, op.operands[0]))):
            self._clocks.receive(lowering, pair[1], held.get())
        elif self._clocks:
            saved = self._saved[pair] + lowering.reg(op.operands[0]) * _CLOCK_BYTES
            self._clocks.receive(lowering, pair[1], code.load(saved, I64, CLOCK_LANES))

    def finish(self, lowering: Lowering) -> None:
        code = lowering.code
        for states in self._states.values() if self._clocks else ():
            is_set = code.load(states, I64, FLAG_IDS) >= 0
            with code.when(is_set.any(), rarely=True):
                number = is_set.first()
                setter = code.load(states + number * I64.size, I64)
                fail(lowering, hazard_abi.LEFT_SET, setter, setter, number)


def _hang(lowering: Lowering, wait: ir.Op) -> None:
    src, dst = (pipe.name for pipe in _pair_of(wait))
    template = (
        f"its {dst} pipe waits for flag {{0}} from {src}, which is not set by the time that {dst} "
        "is needed. If it never is, the chip hangs. Each wait needs a set of its own: put "
        f"`pl.set_flag(pl.Pipe.{src}, pl.Pipe.{dst}, {{0}})` before it."
    )
    lowering.fail(wait.place, "deadlock", template, [lowering.reg(wait.operands[0])], abi.HANG)
