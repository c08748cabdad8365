"""From placed IR to LLVM's text: control flow, checks, and what every instruction's code needs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from aicore_sim import abi
from aicore_sim.compiled import Site
from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL, I64, U8, U32, UNSIGNED, DType
from aicore_sim.compiler.forwarding import Forwarding
from aicore_sim.compiler.llvm_text import Function, Module, Reg, Variable
from runtime.records import Record, fields
from runtime.settings import Settings

VECTOR_BYTES = 64  # LLVM splits such a vector where the processor's are shorter
_STAGING_ADDRESS = abi.SCRATCH_BYTES * 3 // 4  # instructions use the scratch memory below it
_fields = functools.cache(fields)


def offset_of(record: type[Record], field: str) -> int:
    return _fields(record)[field].offset


def lanes_for(tiles: Sequence[ir.Tile], columns: int, limit: int | None = None) -> int:
    """The most lanes with which whole vectors cover the columns and stay inside each padded row."""
    widest = max(4 if tile.dtype.is_float else tile.dtype.size for tile in tiles)
    room = min(tile.storage.row_bytes * 8 // tile.dtype.bits for tile in tiles)
    lanes = limit or VECTOR_BYTES // widest
    while lanes > 1 and (-(-columns // lanes) * lanes > room or lanes >= 2 * columns):
        lanes //= 2
    return lanes


def _stays_in_window(op: ir.Op, window: ir.Window) -> bool:
    """Whether an operation's code writes just its valid region, and no source on the way."""
    if op.instruction.mnemonic in ("TLOAD", "set_element") and len(op.operands) == 1:
        return True
    unpadded = window.row_bytes == window.shape[1] * window.dtype.size
    whole = window.memory == "UB" and op.result.valid == window.shape and unpadded
    return whole and not any(map(window.may_overlap, op.reads))


class Lowering:
    def __init__(self, program: ir.Program, settings: Settings, features: frozenset[str]) -> None:
        self.settings = settings
        self.code = Function(Module(features), abi.KERNEL_ENTRY, 1, exported=True)
        self.sites: list[Site] = []
        self.logged_kinds: dict[int, set[int]] = {}  # of access, by tensor slot; see `watching`
        self.orders_by_atomics = False
        self.loop_depth = 0
        self.turn_to(program)
        # The address and pitch of each tile that may lie in GM instead of on the chip.
        self.forwarded: dict[ir.Storage, tuple[Reg, Reg]] = {}
        self._values: dict[ir.Value, Reg] = {}
        self._variables: dict[ir.Value, Variable] = {}
        self._ends: dict[ir.Region, str] = {}
        self._invariants: dict[tuple[str, int], Reg] = {}
        self.core = self.argument(abi.CORE_CONTEXT_SLOT)

    def turn_to(self, program: ir.Program) -> None:
        self.program = program
        # Where the compiler keeps the data cache right, no result depends on it, so it is skipped.
        shows = program.kernel.sync == "manual" or self.settings.faults.skip_invalidate
        cached = [op for op in ir.operations(program.body) if op.instruction.cached and shows]
        # The tensors that are reached through the data cache, and whether to write them.
        self.cached_tensors = dict.fromkeys((op.view.tensor for op in cached), False)
        self.cached_tensors.update((op.view.tensor, True) for op in cached if not op.result)
        self.forwarding = Forwarding(program)

    def text(self) -> str:
        """The whole kernel."""
        self.body()
        self.code.line("ret void")
        return self.code.module.text()

    def body(self) -> None:
        for check in self.program.checks:
            check.start(self)
        self.block(self.program.body)
        for check in self.program.checks:
            check.finish(self)
        if any(self.cached_tensors.values()):
            self.service(abi.CACHE_WRITE_BACK)

    def block(self, block: ir.Block) -> None:
        for node in block:
            if self.program.checks and isinstance(node, ir.Op):
                self.check_before(node)
                self._Op(node)
                for check in self.program.checks:
                    check.after(self, node)
            else:
                getattr(self, f"_{type(node).__name__}")(node)

    def check_before(self, op: ir.Op) -> None:
        for check in self.program.checks:
            check.before(self, op)

    def _Op(self, op: ir.Op) -> None:
        if isinstance(op.writes, ir.Window) and not _stays_in_window(op, op.writes):
            self._write_through_scratch(op)
            return
        result = None if op in self.forwarding.postponed else op.instruction.lower(self, op)
        if result is not None:
            self._values[op.result] = result

    def _write_through_scratch(self, op: ir.Op) -> None:
        """So that sources are read first, and the buffer's other elements keep their values."""
        target = op.result
        staged = self.scratch_tile(target, _STAGING_ADDRESS)
        self._Op(ir.Op(op.instruction, op.operands, staged, op.pipe, op.place, op.options))
        self.copy_block(target, staged, target.valid)

    def _If(self, node: ir.If) -> None:
        condition = self.reg(node.condition)
        self.code.either(
            condition, lambda: self.block(node.then), lambda: self.block(node.otherwise)
        )

    def _Region(self, node: ir.Region) -> None:
        self._ends[node] = self.code.label()
        self.block(node.body)
        self.code.begin(self._ends[node])

    def _Exit(self, node: ir.Exit) -> None:
        self.code.jump(self._ends[node.region])

    def _Loop(self, node: ir.Loop) -> None:
        start = self.code.label()
        self.code.begin(start)
        self.loop_depth += 1
        self.block(node.body)
        self.loop_depth -= 1
        self.poll(node.place)
        self.code.jump(start)

    def poll(self, place: ir.Place) -> None:
        attention = self.code.load_atomic(self.core + offset_of(abi.CoreContext, "attention"), I64)
        with self.code.when(attention.differs(0), rarely=True):
            self.service(abi.POLL, self.site(place, "timeout", ""))

    # Scalars

    def reg(self, x: ir.Index) -> Reg:
        if isinstance(x, int):
            return self.code.constant(x)
        if x.constant is not None:
            return self.code.constant(x.constant, x.dtype)
        return self._variable(x).get() if x.is_variable else self._values[x]

    def assign(self, variable: ir.Value, value: Reg) -> None:
        self._variable(variable).set(value)

    def _variable(self, value: ir.Value) -> Variable:
        if value not in self._variables:
            self._variables[value] = Variable(self.code, value.dtype)
        return self._variables[value]

    # The arguments and the core

    def invariant(self, base: Reg, offset: int, dtype: DType = I64) -> Reg:
        """An integer field that stays the same while the kernel runs, read once, as an int64."""
        key = base.name, offset
        if key not in self._invariants:
            with self.code.at_entry():
                self._invariants[key] = self.code.load(base + offset, dtype).to(I64)
        return self._invariants[key]

    def argument(self, slot: int) -> Reg:
        return self.invariant(self.code.parameters[0], slot * 8)

    def core_field(self, name: str) -> Reg:
        return self.invariant(self.core, offset_of(abi.CoreContext, name))

    def descriptor(self, tensor: ir.Tensor, field: str, axis: int | None = None) -> Reg:
        base, offset = self.argument(tensor.slot), offset_of(abi.TensorDescriptor, field)
        if axis is None:
            return self.invariant(base, offset)
        return self.invariant(base, offset + axis * U32.size, U32)

    def service(self, name: str, *operands: Reg) -> None:
        self.code.call_void(name, [self.core, *operands])

    def site(self, place: ir.Place, kind: str, template: str) -> Reg:
        self.sites.append(Site(kind, place.source, template, place.calls))
        return self.code.constant(len(self.sites) - 1)

    def set_fault_values(self, values: Sequence[Reg]) -> None:
        assert len(values) <= abi.FAULT_VALUES
        first = offset_of(abi.CoreContext, "fault_values")
        for number, value in enumerate(values):
            self.code.store(self.core + (first + number * 8), value)

    def fail(
        self,
        place: ir.Place,
        kind: str,
        template: str,
        values: Sequence[Reg],
        service: str = abi.FAIL,
    ) -> None:
        self.set_fault_values(values)
        self.service(service, self.site(place, kind, template))
        self.code.leave("unreachable")

    # Tiles

    def address(self, tile: ir.Tile, row: Reg | int = 0, column: Reg | int = 0) -> Reg:
        with self.code.as_soon_as(row):
            start, pitch = self.forwarded.get(tile.storage) or self.home(tile.storage)
            start += pitch * row
        return start + (column >> 3 if tile.dtype is BOOL else column * tile.dtype.size)

    def home(self, storage: ir.Storage) -> tuple[Reg, Reg]:
        """The address and pitch of a tile's own bytes."""
        start = self.core_field(storage.memory.lower())
        if isinstance(storage, ir.Window):
            start += self.reg(storage.offset) + storage.buffer.slot.address
        else:
            start += storage.address
        return start, self.code.constant(storage.pitch)

    def scratch_tile(self, like: ir.Tile, address: int = 0) -> ir.Tile:
        """A tile of the same layout in the scratch memory, which lasts for one operation."""
        storage = ir.Storage(like.dtype, like.shape, like.storage.memory, like.storage.place)
        storage.memory, storage.address = "SCRATCH", address
        return ir.Tile(storage, like.valid)

    def read(self, operand: Any, row: Reg | int, column: Reg | int, lanes: int) -> Reg:
        """Lanes of a tile's row. A scalar, a lone row or a lone column is broadcast."""
        if not isinstance(operand, ir.Tile):
            return self.reg(operand).spread(lanes)
        rows, columns = operand.shape
        column, count = (0, 1) if columns == 1 else (column, lanes)
        address = self.address(operand, 0 if rows == 1 else row, column)
        if operand.dtype is not BOOL:
            return self.code.load(address, operand.dtype, count).spread(lanes)
        bits = self.code.load(address, UNSIGNED[max(count, 8)])
        if count < 8:
            bits = (bits >> self._bit_number(column)).to(DType("bits", "uint", count))
        return bits.view(BOOL).spread(lanes)

    def write(self, tile: ir.Tile, row: Reg | int, column: Reg | int, value: Reg) -> None:
        """As with `read`, the lanes of a bool tile start at a multiple of their number."""
        address, lanes = self.address(tile, row, column), value.lanes
        if tile.dtype is BOOL:
            value = value.view(DType("bits", "uint", lanes))
            if lanes < 8:
                shift, ones = self._bit_number(column), self.code.constant(2**lanes - 1, U8)
                value = self.code.load(address, U8) & ~(ones << shift) | value.to(U8) << shift
        self.code.store(address, value)

    def _bit_number(self, column: Reg | int) -> Reg:
        return (self.code.integer(column) & 7).to(U8)

    def copy_block(
        self,
        target: ir.Tile,
        source: ir.Tile,
        extents: Sequence[ir.Index],
        to: Sequence[ir.Index] = (0, 0),
    ) -> None:
        """Copy exactly these first rows and columns of `source`, to this row and column."""
        (rows, columns), (top, left) = map(self.reg, extents), map(self.reg, to)
        with self.code.loop(rows) as row:
            ends = self.address(target, top + row, left), self.address(source, row)
            self.code.copy_bytes(*ends, columns * source.dtype.size)

    @contextlib.contextmanager
    def over(
        self, extents: Sequence[ir.Index], lanes: int, rows: int = 1
    ) -> Iterator[tuple[Reg, Reg]]:
        """Loop over rows and columns, in blocks of `rows` by `lanes`."""
        height, width = map(self.reg, extents)
        with self.code.loop(height, rows) as row, self.code.loop(width, lanes) as column:
            yield row, column

    def valid_lanes(self, tile: ir.Tile, column: Reg, lanes: int) -> Reg:
        """Which of the lanes from this column on are in the tile's valid region."""
        width = tile.valid[1]
        if isinstance(width, int) and width % lanes == 0:
            return self.code.constant(0).equals(0).spread(lanes)
        return self.code.vector(range(lanes), U32) < (self.reg(width) - column).to(U32)
