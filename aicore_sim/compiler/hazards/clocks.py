"""The pipes' vector clocks, which flags and barriers pass on (`core.pipe_order`)."""

from aicore_sim import hazard_abi as abi
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.hazards.sites import call, clock_of, number_of
from aicore_sim.compiler.llvm_text import Reg, Variable
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.lang import Pipe


class Clocks(ir.Check):
    """They stay in registers, and go to memory only when the core needs them."""

    def __init__(self, pipes: tuple[Pipe, ...]) -> None:
        self._pipes = pipes
        self._copies: dict[Pipe, Variable] = {}

    def start(self, lowering: Lowering) -> None:
        self._copies = {pipe: Variable(lowering.code, I64, abi.CLOCK_LANES) for pipe in self._pipes}
        self._read(lowering)

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op.pipe is Pipe.ALL or op.instruction.waits_for_blocks:
            self.call(lowering, abi.DRAIN_PIPES)
            self._read(lowering)

    def _read(self, lowering: Lowering) -> None:
        for pipe, copy in self._copies.items():
            copy.set(lowering.code.load(clock_of(lowering, pipe), I64, abi.CLOCK_LANES))

    def call(self, lowering: Lowering, service: str, *operands: Reg | ir.Index) -> None:
        """A service that may read the clocks."""
        for pipe, copy in self._copies.items():
            lowering.code.store(clock_of(lowering, pipe), copy.get())
        call(lowering, service, *operands)

    def tick(self, of: Pipe, known_to: Pipe) -> Reg:
        return self._copies[known_to].get().shuffle([number_of(of)])

    def send(self, lowering: Lowering, pipe: Pipe) -> Reg:
        """A clock that covers the pipe's work so far, and none of its later work."""
        clock = self._copies[pipe].get()
        own_lane = [int(lane == number_of(pipe)) for lane in range(abi.CLOCK_LANES)]
        self._copies[pipe].set(clock + lowering.code.vector(own_lane, I64))
        return clock

    def receive(self, lowering: Lowering, pipe: Pipe, clock: Reg) -> None:
        self._copies[pipe].set(numerics.maximum(self._copies[pipe].get(), clock))
