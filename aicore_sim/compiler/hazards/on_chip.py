"""Tells the core of the accesses to tiles and buffers that two pipes share (`core.pipe_order`)."""

import collections
from collections.abc import Hashable

from aicore_sim import hazard_abi as abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL
from aicore_sim.compiler.hazards.flags import receive, send
from aicore_sim.compiler.hazards.sites import (
    Sites,
    call,
    extents_read,
    layout_of,
    overlapping_buffers,
    tag_of,
)
from aicore_sim.compiler.instructions.movement import TEXTRACT, TILE_ELEMENT, TMOV
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.lang import Pipe


def _feeds_product(op: ir.Op) -> bool:
    """Whether it is a move that `pl.matmul` makes by itself, and so orders by itself."""
    is_plain_move = op.instruction is TMOV and "joins_paths" not in op.options
    return is_plain_move and type(op.writes) is ir.Storage and op.writes.memory.startswith("L0")


class OnChipOrder(ir.Check):
    def __init__(self, program: ir.Program, ops: list[ir.Op], sites: Sites) -> None:
        self._sites = sites
        self._tensor_count = max((tensor.slot + 1 for tensor in program.tensors), default=0)
        self._sets = {each: group[0] for group in overlapping_buffers(ops) for each in group}
        self._ledgers: dict[Hashable, int] = {}
        loads = (op for op in ops if op.instruction.mnemonic == "TLOAD")
        unpacked = {op.writes for op in loads if op.view.dtype is BOOL}
        # Copies that the author cannot see, and so could put no flag before.
        self._renames = {
            op for op in ops if "joins_paths" in op.options or unpacked.intersection(op.reads)
        }
        self._pipes = collections.defaultdict[int, set[Pipe]](set)
        for op in ops:
            tiles = op.reads if _feeds_product(op) else [*op.reads, op.writes]
            for ledger in map(self._ledger, filter(None, tiles)):
                # What a renamed tile's pipes are depends on the path, so it is always followed.
                self._pipes[ledger].update(Pipe if op in self._renames else [op.pipe])

    def _ledger(self, tile: ir.Storage) -> int:
        is_buffer = isinstance(tile, ir.Window)
        key = self._sets[tile.buffer] if isinstance(tile, ir.Window) else tile.address
        number = self._tensor_count + len(self._ledgers)
        return self._ledgers.setdefault((is_buffer, tile.memory, key), number)

    def start(self, lowering: Lowering) -> None:
        call(lowering, abi.START_ORDER, self._tensor_count, self._tensor_count + len(self._ledgers))

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op in self._renames:
            (source,), target = op.operands, self._ledger(op.result.storage)
            if self._ledger(source.storage) != target:
                block = _block(lowering, source, *map(lowering.reg, source.shape))
                call(lowering, abi.RENAME_TILE, target, self._ledger(source.storage), *block)
            return
        for tile in op.operands:
            if isinstance(tile, ir.Tile):
                self._tell(lowering, op, tile, writes=False)
        if _feeds_product(op):
            receive(lowering, Pipe.M, send(lowering, op.pipe))
        elif op.writes:
            self._tell(lowering, op, op.result, writes=True)

    def _tell(self, lowering: Lowering, op: ir.Op, tile: ir.Tile, writes: bool) -> None:
        storage, ledger = tile.storage, self._ledger(tile.storage)
        if len(self._pipes[ledger]) < 2 or op.place.allows("pipe-hazard") or not storage.nbytes:
            return
        name, layout = storage.name, None
        if isinstance(storage, ir.Window):
            name = storage.buffer.slot.name
            layout = layout_of(storage.buffer, storage.buffer.slot.address)
        tag = tag_of(op, self._sites.new(lowering, op, name, writes, layout=layout), writes)
        if writes or op.instruction not in (TEXTRACT, TILE_ELEMENT):
            block = _block(lowering, tile, *extents_read(lowering, op, tile))
        else:
            rows, columns = map(lowering.reg, op.result.valid if op.writes else (1, 1))
            block = _block(lowering, tile, rows, columns, *map(lowering.reg, op.operands[1:]))
        call(lowering, abi.ORDER_ON_CHIP, ledger, tag, *block)


def _block(
    lowering: Lowering,
    tile: ir.Tile,
    rows: Reg,
    columns: Reg,
    top: Reg | int = 0,
    left: Reg | int = 0,
) -> tuple[Reg | int, ...]:
    """The address, rows, bytes of a row and pitch. A tile outside buffers counts as one byte."""
    window, size = tile.storage, tile.dtype.size
    if not isinstance(window, ir.Window):
        return 0, 1, (rows * columns).differs(0).select(1, 0), 1
    start = lowering.reg(window.offset) + window.buffer.slot.address
    return start + top * window.pitch + left * size, rows, columns * size, window.pitch
