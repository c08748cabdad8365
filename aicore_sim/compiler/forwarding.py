"""Finds the copies between GM and the chip that the host can skip with no visible difference.

A loaded tile may be read where it lies if nothing can change GM before its last use. A
computed result may be written straight to where it is stored. Both still have their on-chip
bytes, which count against the chip's memory and serve whenever strides or overlap forbid this.
"""

import collections

from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL


class Forwarding:
    def __init__(self, program: ir.Program) -> None:
        self.loads: set[ir.Op] = set()
        self.stores: dict[ir.Op, ir.Op] = {}  # each with the operation that computes its tile
        # For each of those stores: the loads just before it whose elements it may replace.
        self.replaced: dict[ir.Op, list[ir.Op]] = {}
        ops = ir.operations(program.body)
        self._readers = collections.Counter(tile for op in ops for tile in op.reads)
        for block in ir.blocks(program.body):
            self._scan(block)
        self.postponed = set(self.stores.values())  # these are generated as part of their store

    def _scan(self, block: ir.Block) -> None:
        loads: dict[ir.Storage, ir.Op] = {}
        uses = collections.Counter[ir.Storage]()
        latest: ir.Op | None = None  # the last operation on tiles
        for op in block:
            if not isinstance(op, ir.Op) or not leaves_gm_alone(op):
                if isinstance(op, ir.Op) and latest and self._feeds_only(latest, op):
                    self.stores[op] = latest
                    self.replaced[op] = [x for x in loads.values() if _is_alike(x.view, op.view)]
                if isinstance(op, ir.Op) and op.instruction.mnemonic == "TSTORE":
                    [tile] = op.reads
                    if tile in loads and uses[tile] + 1 == self._readers[tile]:
                        self.loads.add(loads[tile])  # it is copied from GM to GM
                loads.clear()
                latest = None
                continue
            for tile in op.reads:
                uses[tile] += 1
                if tile in loads and uses[tile] == self._readers[tile]:
                    self.loads.add(loads[tile])
            if (
                op.instruction.mnemonic == "TLOAD"
                and len(op.operands) == 1
                and _is_dense(op.result)
            ):
                loads[op.result.storage] = op
            if op.reads or op.writes:
                latest = op

    def _feeds_only(self, producer: ir.Op, store: ir.Op) -> bool:
        return (
            store.instruction.mnemonic == "TSTORE"
            and _only_makes_a_tile(producer)
            and store.operands[1] is producer.result
            and store.view.dtype is producer.result.dtype
            and self._readers[store.reads[0]] == 1
            and _is_dense(producer.result)
        )


def _is_alike(a: ir.View, b: ir.View) -> bool:
    return a.tensor is b.tensor and a.shape == b.shape


def leaves_gm_alone(op: ir.Op) -> bool:
    instruction = op.instruction
    if instruction.gm not in (None, "read") or instruction.orders_cores:
        return False
    return instruction.mnemonic == "check" or (bool(op.result) and instruction.mnemonic != "assign")


def _only_makes_a_tile(op: ir.Op) -> bool:
    """Whether it is a vector core's own work, which can be done later and written anywhere."""
    if op.instruction.gm or op.instruction.mnemonic == "TMOV":  # a move may be no work at all
        return False
    return op.writes is not None and op.writes.memory == "UB"


def _is_dense(tile: ir.Tile) -> bool:
    """Whether it is all valid and unpadded, so that no vector reaches past its elements."""
    if isinstance(tile.storage, ir.Window) or tile.dtype is BOOL:  # these are not as GM has them
        return False
    return tile.valid == tile.shape and tile.storage.pitch == tile.shape[1] * tile.dtype.size
