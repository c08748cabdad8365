"""Follows what nothing wrote from a buffer, through tiles, to where it would be a result.

The core keeps the buffers' marks (`core.unwritten`). A tile that is computed from a buffer has a
flag, and while that is set, a uint8 tile of marks. `spreading` works those out.
"""

import functools
import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from aicore_sim import hazard_abi as abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL, I64, U8
from aicore_sim.compiler.hazards import spreading
from aicore_sim.compiler.hazards.sites import (
    Sites,
    call,
    end_of,
    extents_read,
    layout_of,
    overlapping_buffers,
    state,
)
from aicore_sim.compiler.instructions.indexed import scattered_parts
from aicore_sim.compiler.instructions.movement import TILE_ELEMENT
from aicore_sim.compiler.llvm_text import Reg, Variable
from aicore_sim.compiler.lowering import Lowering
from runtime.records import CACHE_LINE, round_up


class _Cells(NamedTuple):
    """Where a buffer's marks are."""

    number: int  # of its first cell
    first: int  # that cell's first mark
    size: int  # the marks of a cell
    in_use: int  # those of them that are not padding
    unit: int  # the bytes that a mark stands for
    skipped: int  # the marks before the buffer's first, which belong to others that it overlaps


class _Marks(NamedTuple):
    flag: Reg
    tile: ir.Tile


class Unwritten(ir.Check):
    def __init__(self, ops: list[ir.Op], sites: Sites) -> None:
        self._sites = sites
        self._derived: dict[ir.Storage, None] = {}  # the tiles that may get marks
        while found := {
            op.writes: None
            for op in ops
            if op.writes and not self._may_be_marked(op.writes)
            if any(map(self._may_be_marked, op.reads))
        }:
            self._derived.update(found)
        tiles = (tile for op in ops for tile in op.reads)
        self._zeros = max(
            (_marks_storage(tile.shape, tile.place).nbytes for tile in tiles), default=0
        )
        self._top = round_up(self._zeros, CACHE_LINE)
        self._cells: dict[ir.Buffer, _Cells] = {}
        self._cell_count = self._origins = 0
        for buffers in overlapping_buffers(ops):
            self._add_cells(buffers)
        self._homes: dict[ir.Storage, int] = {}
        for tile in self._derived:
            self._homes[tile] = self._reserve(_marks_storage(tile.shape, tile.place).nbytes)
        self._lasting = self._top  # marks above this last for one operation
        self._room = max(map(self._room_for, ops))
        self._flags: dict[ir.Storage, Variable] = {}

    def _may_be_marked(self, tile: ir.Storage) -> bool:
        return isinstance(tile, ir.Window) or tile in self._derived

    def _reserve(self, size: int) -> int:
        first, self._top = self._top, self._top + round_up(size, CACHE_LINE)
        return first

    def _room_for(self, op: ir.Op) -> int:
        tiles = filter(None, (*op.reads, op.writes))
        sizes = (_marks_storage(tile.shape, tile.place).nbytes + CACHE_LINE for tile in tiles)
        return sum(sizes) * spreading.MOST_TILES_PER_OPERAND

    def _add_cells(self, buffers: list[ir.Buffer]) -> None:
        slot, unit = buffers[0].slot, min(buffer.dtype.size for buffer in buffers)
        total = (end_of(buffers) - slot.address) // unit
        count, size, in_use = 1, total, total
        if len(buffers) == 1:
            count, size, in_use = (
                buffers[0].count,
                slot.nbytes // unit,
                slot.shape[0] * slot.shape[1],
            )
        first = self._reserve(total)
        for buffer in buffers:
            skipped = (buffer.slot.address - slot.address) // unit
            self._cells[buffer] = _Cells(self._cell_count, first, size, in_use, unit, skipped)
        self._cell_count += count

    def start(self, lowering: Lowering) -> None:
        code = lowering.code
        call(lowering, abi.START_MARKS, self._cell_count, self._lasting + self._room, self._zeros)
        self._counts, self._marks = (code.load(state(lowering, x), I64) for x in ("cells", "marks"))
        self._flags = {tile: code.variable(code.constant(0, BOOL)) for tile in self._derived}

    def before(self, lowering: Lowering, op: ir.Op) -> None:
        code, self._top = lowering.code, self._lasting
        operands = {} if op.place.allows("uninitialized") else self._read_operands(lowering, op)
        for position in spreading.used_as_they_are(op):
            if position in operands:
                self._require_unmarked(lowering, op, position, operands.pop(position))
        if not op.writes or not self._may_be_marked(op.writes):
            return
        flags = (marks.flag for marks in operands.values())
        is_marked = functools.reduce(operator.or_, flags, code.constant(0, BOOL))
        result = self._tile(lowering, op.result, self._homes.get(op.writes))
        if operands:
            with code.when(is_marked, rarely=True):
                self._spread(lowering, op, operands, result)
        if isinstance(op.writes, ir.Window):
            count, part = self._part(lowering, op.writes, op.result.valid)
            with code.when(is_marked | count.differs(0), rarely=True):
                source = is_marked.select(lowering.address(result), 0)
                call(lowering, abi.WRITE_MARKS, *part, source, result.storage.pitch)
        else:
            self._flags[op.writes].set(is_marked)

    def _tile(self, lowering: Lowering, like: ir.Tile, first: int | None = None) -> ir.Tile:
        """A tile of marks: those from `first` on, or else new ones."""
        storage = _marks_storage(like.shape, like.storage.place)
        address = self._marks + (self._reserve(storage.nbytes) if first is None else first)
        assert self._top <= self._lasting + self._room
        lowering.forwarded[storage] = address, lowering.reg(storage.pitch)
        return ir.Tile(storage, like.valid)

    def _part(
        self, lowering: Lowering, window: ir.Window, extents: tuple[ir.Index, ir.Index]
    ) -> tuple[Reg, list[Reg | ir.Index]]:
        """The count of a window's cell, and the window as the services take it."""
        cells = self._cells[window.buffer]
        offset = lowering.reg(window.offset) / cells.unit + cells.skipped
        later = offset / cells.size
        number, start = later + cells.number, later * cells.size
        steps = window.pitch // cells.unit, window.dtype.size // cells.unit
        part: list[Reg | ir.Index]
        part = [number, start + cells.first, cells.size, cells.in_use, offset - start]
        return lowering.code.load(self._counts + number * I64.size, I64), [*part, *steps, *extents]

    def _read_operands(self, lowering: Lowering, op: ir.Op) -> dict[int, _Marks]:
        """By position, for those that may have marks."""
        found = {}
        for position, tile in enumerate(op.operands):
            if isinstance(tile, ir.Tile) and isinstance(tile.storage, ir.Window):
                found[position] = self._read_buffer(lowering, op, tile, tile.storage)
            elif isinstance(tile, ir.Tile) and tile.storage in self._derived:
                marks = self._tile(lowering, tile, self._homes[tile.storage])
                found[position] = _Marks(self._flags[tile.storage].get(), marks)
        return found

    def _read_buffer(
        self, lowering: Lowering, op: ir.Op, tile: ir.Tile, window: ir.Window
    ) -> _Marks:
        code, cells, marks = lowering.code, self._cells[window.buffer], self._tile(lowering, tile)
        layout = layout_of(window.buffer, cells.first + cells.skipped, cells.unit)
        site = self._sites.new(lowering, op, window.buffer.slot.name, layout=layout)
        self._origins = self._origins % (abi.NEVER_WRITTEN - 1) + 1
        count, part = self._part(lowering, window, tile.valid)
        flag = code.variable(code.constant(0, BOOL))
        with code.when(count.differs(0), rarely=True):
            target = lowering.address(marks), marks.storage.pitch
            call(lowering, abi.READ_MARKS, *part, *target, self._origins, site)
            flag.set(code.load(state(lowering, "found_marks"), I64).differs(0))
        return _Marks(flag.get(), marks)

    def _require_unmarked(
        self, lowering: Lowering, op: ir.Op, position: int, marks: _Marks
    ) -> None:
        tile, site = marks.tile, self._sites.new(lowering, op, None)
        with (
            lowering.code.when(marks.flag, rarely=True),
            _parts_in_use(lowering, op, position) as part,
        ):
            where = lowering.address(tile), tile.storage.pitch
            call(lowering, abi.REQUIRE_UNMARKED, site, *where, *part)

    def _spread(
        self, lowering: Lowering, op: ir.Op, operands: dict[int, _Marks], result: ir.Tile
    ) -> None:
        tiles = {}
        for position, tile in enumerate(op.operands):
            if isinstance(tile, ir.Tile):
                tiles[position] = zeros = self._tile(lowering, tile, 0)
                if position in operands:
                    flag, marks = operands[position]
                    address = flag.select(lowering.address(marks), self._marks)
                    lowering.forwarded[zeros.storage] = address, lowering.reg(marks.storage.pitch)
        spreading.spread(lowering, op, tiles, result, functools.partial(self._tile, lowering))


def _parts_in_use(lowering: Lowering, op: ir.Op, position: int) -> AbstractContextManager[Any]:
    """Loop over what an operation takes of an operand: each part's top, left, rows and columns."""
    if op.instruction is TILE_ELEMENT:
        return nullcontext((*op.operands[1:], 1, 1))
    if op.options.get("oob") == "skip" and position == 2:
        return scattered_parts(lowering, op)
    return nullcontext((0, 0, *extents_read(lowering, op, op.operands[position])))


def _marks_storage(shape: tuple[int, int], place: ir.Place) -> ir.Storage:
    return ir.Storage(U8, shape, "UB", place)
