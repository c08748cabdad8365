"""Which of a scatter's sources stays in each slot. The others can race with nothing."""

from aicore_sim import abi
from aicore_sim.compiler.element_types import I64, U32, U64
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering

_ENTRY_BYTES = 2 * U32.size  # one more than the slot, or 0 if it is free; and the source


class LastSources:
    """A hash table in the scratch memory, which is at most half full."""

    def __init__(self, lowering: Lowering, sources: int) -> None:
        self._code, self._table = lowering.code, lowering.core_field("scratch")
        self._bits = (2 * sources - 1).bit_length()

    def clear(self) -> None:
        code = self._code
        with code.loop(_ENTRY_BYTES << self._bits, VECTOR_BYTES) as offset:
            code.store(self._table + offset, code.constant(0, U32, VECTOR_BYTES // U32.size))

    def note(self, slot: Reg, source: Reg) -> None:
        self._code.store(self._entry(slot) + U32.size, source.to(U32))

    def is_last(self, slot: Reg, source: Reg) -> Reg:
        return self._code.load(self._entry(slot) + U32.size, U32).equals(source.to(U32))

    def _entry(self, slot: Reg) -> Reg:
        code, key, again = self._code, (slot + 1).to(U32), self._code.label()
        place = code.variable((slot.to(U64) * abi.CACHE_HASH >> 64 - self._bits).to(I64))
        code.begin(again)
        entry = self._table + (place.get() & (1 << self._bits) - 1) * _ENTRY_BYTES
        found = code.load(entry, U32)
        place.set(place.get() + 1)
        code.jump_if(found.differs(0) & found.differs(key), again)
        code.store(entry, key)
        return entry
