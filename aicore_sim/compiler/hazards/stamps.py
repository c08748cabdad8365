"""The quick way to order a tile or buffer whose slots are only ever used whole.

All that counts then is each pipe's latest read and write of a slot, which the kernel keeps itself.
"""

from aicore_sim import hazard_abi as abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.hazards.clocks import Clocks
from aicore_sim.compiler.hazards.sites import fail
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.lang import Pipe

MOST_SLOTS = 64
_STAMP_BYTES = 2 * I64.size  # a tick, then a site
Use = tuple[Pipe, bool]  # a pipe, and whether it writes


class Stamps:
    def __init__(self, lowering: Lowering, clocks: Clocks, uses: list[Use], slots: int) -> None:
        code, self._clocks, self._uses = lowering.code, clocks, uses
        self._first = code.stack_space(slots * len(uses) * _STAMP_BYTES)
        with code.loop(slots * len(uses)) as index:
            code.store(self._first + index * _STAMP_BYTES, code.constant(0))

    def access(self, lowering: Lowering, tile: ir.Storage, use: Use, site: int) -> None:
        code, (pipe, writes) = lowering.code, use
        slot, address = lowering.reg(0), lowering.reg(0)
        if isinstance(tile, ir.Window):
            slot = lowering.reg(tile.offset) / tile.buffer.slot.nbytes
            address = lowering.reg(tile.offset) + tile.buffer.slot.address

        def stamp(of: Use) -> Reg:
            return self._first + (slot * len(self._uses) + self._uses.index(of)) * _STAMP_BYTES

        for other, other_writes in self._uses:
            if other is not pipe and (writes or other_writes):
                theirs = stamp((other, other_writes))
                with code.when(
                    code.load(theirs, I64) > self._clocks.tick(other, pipe), rarely=True
                ):
                    rival = code.load(theirs + I64.size, I64)
                    fail(lowering, abi.UNORDERED, lowering.reg(site), rival, address)
        own = stamp(use)
        code.store(own, self._clocks.tick(pipe, pipe))
        code.store(own + I64.size, lowering.reg(site))
