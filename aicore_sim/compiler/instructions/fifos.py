"""Tiles passing between the cores of a MIX task.

A FIFO has a `Channel` for each pair of a producer and a consumer. `cluster` lays them out once
every part has been read, and puts each operation's own in its option `channels`.
"""

from typing import Any, NamedTuple

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics, watching
from aicore_sim.compiler.builder import Builder, describe, escaped
from aicore_sim.compiler.element_types import ELEMENTS, I32, I64, NUMBERS
from aicore_sim.compiler.instructions.signals import acquire, release, wait_for
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for, offset_of
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe
from aicore_sim.lang.cooperation import PLACES
from runtime.records import CACHE_LINE, round_up

COUNTER_BYTES = 8  # of a channel: the tiles pushed, then the tiles popped
_POPPED = 4
_HEADER_BYTES = CACHE_LINE  # of a slot: the valid rows, then the valid columns


class Channel(NamedTuple):
    """A ring of slots in `CoreContext.cluster`."""

    label: str
    producer: int  # a place
    consumer: int
    slots: int
    rows: int
    pitch: int
    first_row: int  # where its rows are in the cube core's tile
    counters_offset: int
    slots_offset: int

    @property
    def slot_bytes(self) -> int:
        return _HEADER_BYTES + round_up(self.rows * self.pitch, CACHE_LINE)


class _Ring:
    """A channel as it stands now. The cores of a cluster take turns, so no access is atomic."""

    def __init__(self, lowering: Lowering, op: ir.Op, channel: Channel) -> None:
        self._lowering, self._op, self._channel = lowering, op, channel
        self._pushed = lowering.core_field("cluster") + channel.counters_offset
        self._popped = self._pushed + _POPPED
        self.first_row = channel.first_row if lowering.program.kernel.core == "aic" else 0

    def _count(self, counter: Reg) -> Reg:
        return self._lowering.code.load(counter, I32).to(I64)

    def _wait(self, counter: Reg, at_least: Reg, why: str) -> None:
        values = [self._count(self._pushed), self._count(self._popped)]
        place = self._op.place
        wait_for(self._lowering, abi.WAIT_IN_CLUSTER, counter, at_least, place, why, values)
        watching.acquire(self._lowering, self._op, counter, at_least)

    def _slot(self, number: Reg) -> Reg:
        channel = self._channel
        index = number - number / channel.slots * channel.slots
        first = self._lowering.core_field("cluster") + channel.slots_offset
        return first + index * channel.slot_bytes

    def free_slot(self) -> Reg:
        channel, pushed = self._channel, self._count(self._pushed)
        why = (
            f"it has pushed {{0}} tiles to {escaped(channel.label)}, and waits for "
            f"{PLACES[channel.consumer]} to pop one and free a slot."
        )
        self._wait(self._popped, pushed - (channel.slots - 1), why)
        return self._slot(pushed)

    def oldest_slot(self) -> Reg:
        channel, popped = self._channel, self._count(self._popped)
        why = (
            f"it has popped {{1}} tiles from {escaped(channel.label)}, and waits for "
            f"{PLACES[channel.producer]} to push another."
        )
        self._wait(self._pushed, popped + 1, why)
        return self._slot(popped)

    def drain(self) -> None:
        channel = self._channel
        why = (
            f"it has returned after pushing {{0}} tiles to {escaped(channel.label)}, and waits for "
            f"{PLACES[channel.consumer]} to pop them all."
        )
        self._wait(self._popped, self._count(self._pushed), why)

    def advance(self) -> None:
        counter = self._pushed if self._op.instruction is TPUSH else self._popped
        with watching.releasing(self._lowering, self._op, counter, self._lowering.reg(1)):
            self._lowering.code.store(counter, (self._count(counter) + 1).to(I32))


def _lower_push(lowering: Lowering, op: ir.Op) -> None:
    (tile,), code, dtype = op.operands, lowering.code, op.options["dtype"]
    lanes = lanes_for([tile, ir.Tile(op.options["slot"], tile.shape)], tile.shape[1])
    release(lowering)
    for channel in op.options["channels"]:
        ring = _Ring(lowering, op, channel)
        slot = ring.free_slot()
        rows = lowering.reg(tile.valid[0]) - ring.first_row
        rows = numerics.minimum(numerics.maximum(rows, rows.like(0)), rows.like(channel.rows))
        columns = lowering.reg(tile.valid[1])
        code.store(slot, rows)
        code.store(slot + I64.size, columns)
        with code.loop(rows) as row, code.loop(columns, lanes) as column:
            values = lowering.read(tile, row + ring.first_row, column, lanes)
            address = slot + _HEADER_BYTES + row * channel.pitch + column * dtype.size
            code.store(address, numerics.convert(values, dtype, saturate=True))
        ring.advance()


def _lower_pop(lowering: Lowering, op: ir.Op) -> None:
    tile, code = op.result, lowering.code
    for channel in op.options["channels"]:
        ring = _Ring(lowering, op, channel)
        data = ring.oldest_slot() + _HEADER_BYTES
        first = lowering.address(tile, ring.first_row)
        if tile.storage.pitch == channel.pitch:
            code.copy_bytes(first, data, code.constant(channel.rows * channel.pitch))
        else:
            run = code.constant(tile.shape[1] * tile.dtype.size)
            with code.loop(channel.rows) as row:
                code.copy_bytes(first + row * tile.storage.pitch, data + row * channel.pitch, run)
        ring.advance()
    acquire(lowering)


def _lower_valid_extent(lowering: Lowering, op: ir.Op) -> Reg:
    """Of the next tile. Two halves join in the largest top-left region that is valid in both."""
    channels, code = op.options["channels"], lowering.code
    slots = [_Ring(lowering, op, channel).oldest_slot() for channel in channels]
    rows, columns = (code.load(slots[0] + offset, I64) for offset in (0, I64.size))
    for slot in slots[1:]:
        more, width = (code.load(slot + offset, I64) for offset in (0, I64.size))
        joins = rows.equals(channels[0].rows) & (more > 0)
        rows = joins.select(rows + more, rows)
        columns = joins.select(numerics.minimum(columns, width), columns)
    return (rows, columns)[op.options["axis"]]


def _lower_drain(lowering: Lowering, op: ir.Op) -> None:
    for channel in op.options["channels"]:
        _Ring(lowering, op, channel).drain()


def _lower_lane(lowering: Lowering, op: ir.Op) -> Reg:
    return lowering.invariant(lowering.core, offset_of(abi.CoreContext, "aiv_lane"), I32)


TPUSH = Instruction(
    "TPUSH",
    Pipe.MTE3,
    _lower_push,
    ELEMENTS,
    orders_cores=True,
    form=Form(
        "Between cores", "fifo.push(a)", "takes a free slot, fills it and publishes it", False
    ),
)
TPOP = Instruction(
    "TPOP",
    Pipe.MTE2,
    _lower_pop,
    ELEMENTS,
    orders_cores=True,
    form=Form("Between cores", "fifo.pop()", "takes the oldest tile, and frees its slot", False),
)
VALID_EXTENT = Instruction("fifo_valid_extent", Pipe.S, _lower_valid_extent, orders_cores=True)
DRAIN = Instruction("fifo_drain", Pipe.S, _lower_drain, orders_cores=True)
AIV_LANE = Instruction("aiv_lane", Pipe.S, _lower_lane)


@spelled((pl, "aiv_lane"))
def _aiv_lane(b: Builder, _: Any) -> Any:
    if b.kernel.core == "aic":
        raise b.error("`pl.aiv_lane` tells two vector cores apart, and this is a cube kernel.")
    return b.seat.place - 1 if b.seat else b.emit(AIV_LANE, [], ir.Value(I64, weak=True))


@spelled(pl.Fifo)
def _new_fifo(b: Builder, *arguments: Any, **keywords: Any) -> None:
    raise b.error("two kernels share a FIFO, so make it outside them, and use it by its name.")


def _end_of(b: Builder, fifo: pl.Fifo) -> tuple[ir.Storage, dict[str, Any]]:
    """A slot as this core sees it, and the options that every FIFO operation has."""
    name = b.constant_names.get(id(fifo), "pl.Fifo")
    if b.kernel.is_simt:
        raise b.error(f"the FIFO `{name}` is for tile kernels, as a SIMT kernel has no tiles.")
    if not b.seat:
        raise b.error(
            f"the FIFO `{name}` joins the cores of a MIX task, and this kernel was submitted "
            "alone. Submit it with the other end, as `pl.mix(aic=..., aiv0=..., aiv1=...)`."
        )
    rows, columns = b.tile_shape(fifo.shape)
    halved = fifo.split and b.kernel.core == "aiv"
    slot = b.new_tile(b.dtype(fifo.dtype), (rows // 2 if halved else rows, columns)).storage
    slot.name, slot.place = name, ir.Place(fifo.source)
    return slot, {"fifo": fifo, "slot": slot, "dtype": slot.dtype}


@spelled(pl.Fifo.push)
def _push(b: Builder, fifo: pl.Fifo, x: Any) -> None:
    (slot, options), tile = _end_of(b, fifo), b.tile(x, "what is pushed")
    is_accumulator = tile.storage.memory == "L0C"
    narrows = is_accumulator and slot.dtype in NUMBERS and slot.dtype.size <= tile.dtype.size
    if tile.shape != slot.shape or (tile.dtype is not slot.dtype and not narrows):
        half = " from each vector core" * (slot.shape != fifo.shape)
        raise b.error(
            f"the FIFO `{slot.name}` takes {describe(ir.Tile(slot, slot.shape))}{half}, not "
            f"{describe(tile)}."
        )
    b.emit(TPUSH, [tile], pipe=Pipe.FIX if is_accumulator else Pipe.MTE3, **options)


@spelled(pl.Fifo.pop)
def _pop(b: Builder, fifo: pl.Fifo) -> Any:
    slot, options = _end_of(b, fifo)
    assert b.seat
    valid: Any = slot.shape
    if fifo in b.seat.ragged:
        valid = tuple(
            b.emit(VALID_EXTENT, [], ir.Value(I64, weak=True), axis=axis, **options)
            for axis in (0, 1)
        )
    return b.emit(TPOP, [], b.new_tile(slot.dtype, slot.shape, valid), **options)
