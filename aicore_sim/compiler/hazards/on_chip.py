"""Tells the core of the accesses to tiles and buffers that two pipes share (`core.pipe_order`)."""

import collections
from collections.abc import Hashable

from aicore_sim import hazard_abi as abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL
from aicore_sim.compiler.hazards.clocks import Clocks
from aicore_sim.compiler.hazards.sites import (
    Sites,
    call,
    extents_read,
    layout_of,
    number_of,
    overlapping_buffers,
    tag_of,
)
from aicore_sim.compiler.hazards.stamps import MOST_SLOTS, Stamps, Use
from aicore_sim.compiler.instructions.movement import TEXTRACT, TILE_ELEMENT, TMOV
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.lang import Pipe


def _feeds_product(op: ir.Op) -> bool:
    """Whether it is a move that `pl.matmul` makes by itself, and so orders by itself."""
    is_plain_move = op.instruction is TMOV and "joins_paths" not in op.options
    return is_plain_move and type(op.writes) is ir.Storage and op.writes.memory.startswith("L0")


def _accesses(op: ir.Op) -> list[tuple[ir.Tile, bool]]:
    """Each tile, and whether it is written."""
    reads = [(x, False) for x in op.operands if isinstance(x, ir.Tile)]
    return [*reads, (op.result, True)] if op.writes and not _feeds_product(op) else reads


class OnChipOrder(ir.Check):
    def __init__(self, program: ir.Program, ops: list[ir.Op], sites: Sites, clocks: Clocks) -> None:
        self._sites, self._clocks = sites, clocks
        self._tensor_count = max((tensor.slot + 1 for tensor in program.tensors), default=0)
        self._sets = {each: group[0] for group in overlapping_buffers(ops) for each in group}
        self._ledgers: dict[Hashable, int] = {}
        loads = (op for op in ops if op.instruction.mnemonic == "TLOAD")
        unpacked = {op.writes for op in loads if op.view.dtype is BOOL}
        # Copies that the author cannot see, and so could put no flag before.
        self._renames = {
            op for op in ops if "joins_paths" in op.options or unpacked.intersection(op.reads)
        }
        self._idle = {
            op
            for op in self._renames
            if self._ledger(op.reads[0]) == self._ledger(op.result.storage)
        }
        self._renames -= self._idle
        ops = [op for op in ops if op not in self._idle]
        self._uses = collections.defaultdict[int, dict[Use, None]](dict)
        self._slots: dict[int, int] = {}
        self._in_parts: set[int] = set()  # the ledgers that need the core's logs
        for op in ops:
            for tile, writes in _accesses(op):
                ledger, storage = self._ledger(tile.storage), tile.storage
                self._uses[ledger][op.pipe, writes] = None
                self._slots[ledger] = storage.buffer.count if isinstance(storage, ir.Window) else 1
                if op in self._renames or not self._is_whole(op, tile):
                    self._in_parts.add(ledger)
        # Which pipes a renamed tile stands for depends on the path, so it is always followed.
        self._shared = {self._ledger(x.storage) for op in self._renames for x, _ in _accesses(op)}
        self._shared |= {n for n, uses in self._uses.items() if len({use[0] for use in uses}) > 1}
        on_chip = [op for op in ops if op.reads or op.writes]
        in_gm = [op for op in ops if op.instruction.gm or op.instruction.orders_cores]
        self._pipes = [sum({1 << number_of(op.pipe) for op in each}) for each in (on_chip, in_gm)]
        self._stamps: dict[int, Stamps] = {}

    def _is_whole(self, op: ir.Op, tile: ir.Tile) -> bool:
        if not isinstance(tile.storage, ir.Window):
            return True
        buffer = tile.storage.buffer
        is_alone = list(self._sets.values()).count(self._sets[buffer]) == 1
        is_cut = op.instruction in (TEXTRACT, TILE_ELEMENT) or (
            op.instruction.compute is not None and op.result.valid != op.result.shape
        )
        fills_slot = tile.valid == buffer.slot.shape
        return is_alone and fills_slot and not is_cut and buffer.count <= MOST_SLOTS

    def _ledger(self, tile: ir.Storage) -> int:
        is_buffer = isinstance(tile, ir.Window)
        key = self._sets[tile.buffer] if isinstance(tile, ir.Window) else tile.address
        number = self._tensor_count + len(self._ledgers)
        return self._ledgers.setdefault((is_buffer, tile.memory, key), number)

    def start(self, lowering: Lowering) -> None:
        count = self._tensor_count
        call(lowering, abi.START_ORDER, count, count + len(self._ledgers), *self._pipes)
        for ledger in sorted(self._shared - self._in_parts):
            self._stamps[ledger] = Stamps(
                lowering, self._clocks, list(self._uses[ledger]), self._slots[ledger]
            )

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        if op in self._idle:
            return
        if op in self._renames:
            (source,), target = op.operands, self._ledger(op.result.storage)
            block = _block(lowering, source, *map(lowering.reg, source.shape))
            self._clocks.call(
                lowering, abi.RENAME_TILE, target, self._ledger(source.storage), *block
            )
            return
        for tile, writes in _accesses(op):
            self._tell(lowering, op, tile, writes)
        if _feeds_product(op):
            self._clocks.receive(lowering, Pipe.M, self._clocks.send(lowering, op.pipe))

    def _tell(self, lowering: Lowering, op: ir.Op, tile: ir.Tile, writes: bool) -> None:
        storage, ledger = tile.storage, self._ledger(tile.storage)
        if ledger not in self._shared or op.place.allows("pipe-hazard") or not storage.nbytes:
            return
        name, layout = storage.name, None
        if isinstance(storage, ir.Window):
            name = storage.buffer.slot.name
            layout = layout_of(storage.buffer, storage.buffer.slot.address)
        site = self._sites.new(lowering, op, name, writes, layout=layout)
        if ledger in self._stamps:
            rows, columns = map(lowering.reg, tile.valid)
            with lowering.code.when((rows * columns).differs(0)):
                self._stamps[ledger].access(lowering, storage, (op.pipe, writes), site)
            return
        if writes or op.instruction not in (TEXTRACT, TILE_ELEMENT):
            block = _block(lowering, tile, *extents_read(lowering, op, tile))
        else:
            rows, columns = map(lowering.reg, op.result.valid if op.writes else (1, 1))
            block = _block(lowering, tile, rows, columns, *map(lowering.reg, op.operands[1:]))
        self._clocks.call(lowering, abi.ORDER_ON_CHIP, ledger, tag_of(op, site, writes), *block)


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
