"""Fixed on-chip storage. Indexing a buffer gives a tile whose storage is an `ir.Window`."""

import collections
import operator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe, escaped, is_scalar
from aicore_sim.compiler.element_types import BOOL, ELEMENTS
from aicore_sim.compiler.instructions.movement import TEXPANDS, TILE_ELEMENT, TMOV, index_tile
from aicore_sim.compiler.instructions.views import full_key, slice_bounds, wrapped_index
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe
from runtime.limits import MAX_RANK

_MEMORIES = {"aiv": ("UB",), "aic": ("L1", "L0A", "L0B", "L0C")}


def _lower_set_element(lowering: Lowering, op: ir.Op) -> None:
    lowering.write(op.result, 0, 0, lowering.reg(op.operands[0]))


TASSIGN = Instruction(
    "TASSIGN",
    Pipe.S,
    lambda *_: None,
    ELEMENTS,
    form=Form("Storage and order", "pl.buffer(shape, dtype, at=n)", "storage at an address", False),
)
SET_ELEMENT = Instruction("set_element", Pipe.S, _lower_set_element, cores=("aiv",))


@spelled(pl.buffer)
def _buffer(b: Builder, shape: Any, dtype: Any, at: Any, memory: Any) -> Any:
    given = shape if isinstance(shape, tuple) else (shape,)
    extents = b.static(tuple(b.index(n, "an extent") for n in given), "a buffer's shape")
    if not 1 <= len(extents) <= MAX_RANK or min(extents) < 1:
        raise b.error(f"a buffer has 1 to {MAX_RANK} positive extents, not {extents}.")
    memories = _MEMORIES[b.kernel.core]
    memory = b.choice(memory, "on this core, `memory`", (None, *memories)) or memories[0]
    slot = ir.Storage(b.dtype(dtype), b.tile_shape(extents[-2:]), memory, b.place)
    if slot.dtype is BOOL:
        raise b.error("a buffer holds numbers. Keep a mask as `pl.reinterpret(mask, np.uint8)`.")
    if at is not None:
        at = b.static(b.index(at, "`at`"), "a buffer's address")
        if at < 0 or at % ir.ROW_ALIGNMENT:
            raise b.error(
                f"a buffer cannot start at byte {at} of {memory}. On-chip addresses are "
                f"multiples of {ir.ROW_ALIGNMENT}, from 0."
            )
    buffer = ir.Buffer(extents, slot, at)
    b.emit(TASSIGN, [], buffer=buffer)
    return _whole_slot(buffer, 0) if len(extents) == 2 else buffer


def _whole_slot(buffer: ir.Buffer, offset: ir.Index) -> ir.Tile:
    return ir.Tile(ir.Window(buffer, buffer.slot.shape, offset), buffer.slot.shape)


def _require(b: Builder, holds: Any, template: str, *values: ir.Index) -> None:
    """Refuse now what is known to be wrong, and check the rest as the kernel runs."""
    if holds is False and all(isinstance(value, int) for value in values):
        raise b.error(template.format(*values))
    b.check(holds, "out-of-bounds", template, *values)


def _slot(b: Builder, buffer: ir.Buffer, key: Any) -> tuple[ir.Tile, tuple[Any, ...]]:
    """The slot that a key picks, and the key within it."""
    items = full_key(b, buffer, key)
    if None in items:
        raise b.error("`None` cannot add an axis to a buffer.")
    number: ir.Index = 0
    for item, extent in zip(items, buffer.shape[:-2], strict=False):
        if isinstance(item, slice):
            raise b.error(f"tiles are 2-D, so pick one slot of {buffer.label} with an integer.")
        index = wrapped_index(b, item, extent)
        template = f"{escaped(buffer.label)} has {extent} slots on this axis, and no slot {{}}."
        b.check(b.below(index, extent), "out-of-bounds", template, index)
        number = b.add(index, number, extent)
    return _whole_slot(buffer, b.add(0, number, buffer.slot.nbytes)), (0, *items)[-2:]


def _part(b: Builder, tile: ir.Tile, key: Any) -> tuple[ir.Tile, bool]:
    """The window that a key picks from a window, and whether that is one element."""
    window, items = tile.storage, full_key(b, tile, key)
    assert isinstance(window, ir.Window)
    if None in items:
        raise b.error("tiles are always 2-D, so `None` cannot add an axis.")
    label, starts, shape, valid = escaped(window.buffer.label), [], [], []
    for name, item, size, filled in zip(
        ("rows", "columns"), items, tile.shape, tile.valid, strict=True
    ):
        if isinstance(item, slice):
            start, length, step = slice_bounds(b, item, size)
        else:
            start, length, step = wrapped_index(b, item, size), 1, 1
        length = b.static(length, "the length of a buffer's slice")
        if step != 1 or not 0 < length <= size:
            raise b.error(f"a slice of a buffer takes 1 to {size} {name}, with no step.")
        template = f"{name} {{}}:{{}} are outside this part of {label}, which has {size}."
        inside = b.below(start, size - length + 1)
        b.check(inside, "out-of-bounds", template, start, b.add(start, length))
        starts.append(start)
        shape.append(length)
        left = length if filled == size else b.apply(operator.sub, filled, start)
        valid.append(b.apply(max, b.smaller(left, length), 0))
    across = b.add(0, starts[1], tile.dtype.size)
    offset = b.add(b.add(window.offset, starts[0], window.pitch), across)
    is_element = not any(isinstance(item, slice) for item in items)
    if not is_element:
        _require(
            b,
            b.apply(operator.eq, b.apply(operator.mod, across, ir.ROW_ALIGNMENT), 0),
            f"this starts at byte {{}} of a row of {label}, and a tile's address must be a "
            f"multiple of {ir.ROW_ALIGNMENT}. Start at a multiple of "
            f"{ir.ROW_ALIGNMENT // tile.dtype.size} columns, or copy with `pl.extract`.",
            across,
        )
    if window.memory != "UB":
        _require(
            b,
            b.apply(operator.eq, b.apply(operator.mod, starts[0], ir.FRACTAL_ROWS), 0),
            f"this starts at row {{}} of {label}, inside a fractal of {ir.FRACTAL_ROWS} rows.",
            starts[0],
        )
    part = ir.Window(window.buffer, (shape[0], shape[1]), offset)
    return ir.Tile(part, (valid[0], valid[1])), is_element


@spelled((ir.Buffer, "[]"), (ir.Tile, "[]"))
def _get_item(b: Builder, holder: ir.Buffer | ir.Tile, key: Any) -> Any:
    tile, key = _slot(b, holder, key) if isinstance(holder, ir.Buffer) else (holder, key)
    if not isinstance(tile.storage, ir.Window):
        return index_tile(b, tile, key)
    part, is_element = _part(b, tile, key)
    return b.emit(TILE_ELEMENT, [part, 0, 0], ir.Value(part.dtype)) if is_element else part


@spelled((ir.Buffer, "[]="), (ir.Tile, "[]="))
def _set_item(b: Builder, holder: ir.Buffer | ir.Tile, key: Any, value: Any) -> None:
    tile, key = _slot(b, holder, key) if isinstance(holder, ir.Buffer) else (holder, key)
    if not isinstance(tile.storage, ir.Window):
        raise b.error(
            f"{describe(tile)} is a value, and cannot be changed in place. Use `pl.insert`, or "
            "keep it in a `pl.buffer`."
        )
    part, is_element = _part(b, tile, key)
    if is_element or is_scalar(value):
        number = b.convert(b.scalar(value, "what is stored in one element"), part.dtype)
        b.emit(SET_ELEMENT if is_element else TEXPANDS, [number], part)
        return
    source = b.tile(value, "what is written to a buffer")
    if (source.dtype, source.shape) != (part.dtype, part.shape):
        raise b.error(
            f"cannot write {describe(source)} to a part of {tile.storage.buffer.label} that is "
            f"{describe(part)}. They must have one type and shape."
        )
    b.emit(TMOV, [source], ir.Tile(part.storage, source.valid))


def write_in_place(body: ir.Block) -> None:
    """Make `buf[i] = expression` one operation, on the pipe that computes the expression."""
    ops = list(ir.operations(body))
    if not any(op.instruction is TASSIGN for op in ops):
        return
    uses = collections.Counter(tile for op in ops for tile in (*op.reads, op.writes))
    for block in ir.blocks(body):
        kept: ir.Block = []
        latest: ir.Op | None = None  # only index arithmetic has followed it
        for node in block:
            if isinstance(node, ir.Op) and latest and _can_write_directly(latest, node, uses):
                kept.remove(latest)
                latest.result, node = node.result, latest
            kept.append(node)
            if not isinstance(node, ir.Op) or not _only_computes_a_scalar(node):
                latest = node if isinstance(node, ir.Op) and node.writes else None
        block[:] = kept


def _only_computes_a_scalar(op: ir.Op) -> bool:
    name = op.instruction.mnemonic
    return name == "check" or (isinstance(op.result, ir.Value) and name != "assign")


def _can_write_directly(producer: ir.Op, move: ir.Op, uses: collections.Counter[Any]) -> bool:
    if move.instruction is not TMOV or not isinstance(move.writes, ir.Window):
        return False
    temporary = producer.result.storage
    if move.operands[0] is not producer.result or isinstance(temporary, ir.Window):
        return False
    anywhere = producer.instruction in (TEXPANDS, TMOV) or producer.pipe is Pipe.MTE1
    return uses[temporary] == 2 and (anywhere or temporary.memory == move.writes.memory)
