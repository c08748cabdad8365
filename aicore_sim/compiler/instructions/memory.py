"""Instructions that move tiles and scalars between GM and the core."""

import operator
from collections.abc import Sequence
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics, watching
from aicore_sim.compiler.broadcasting import emit
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import BOOL, ELEMENTS, NUMBERS, U8
from aicore_sim.compiler.global_memory import Elements, update_atomically, widest_atomic
from aicore_sim.compiler.instructions import views
from aicore_sim.compiler.instructions.elementwise import ATOMIC_STEPS, TCVT
from aicore_sim.compiler.instructions.movement import fill, pad_value
from aicore_sim.compiler.instructions.operands import tensor_for
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe
from runtime.records import round_up


def _lower_load(lowering: Lowering, op: ir.Op) -> None:
    elements = Elements(lowering, op)
    elements.bypass_cache()
    elements.log()
    elements.check_written()
    if len(op.operands) > 1:
        fill(lowering, op.result, op.operands[1])
    home = lowering.home(op.result.storage)
    if op in lowering.forwarding.loads:
        in_place = elements.strides[1].equals(1)
        with lowering.code.when(~in_place):
            elements.copy_by_core(*home, to_chip=True)
        lowering.forwarded[op.result.storage] = elements.rows_if(in_place, home)
    else:
        elements.copy(*home, to_chip=True)


def _compute_into_gm(lowering: Lowering, store: ir.Op, elements: Elements) -> None:
    producer = lowering.forwarding.stores[store]
    result = producer.result
    direct = elements.strides[1].equals(1)
    address, pitch = elements.rows()
    # The log needs values that no other core can have changed, except for an update in place.
    if needs_values := watching.is_logged(lowering, store):
        for load in lowering.forwarding.replaced[store]:
            if load in lowering.forwarding.loads and not load.place.allows("data-race"):
                start, step = lowering.forwarded[load.result.storage]
                needs_values &= start.differs(address) | step.differs(pitch)
        direct &= ~needs_values

    def end(tile: ir.Storage, first: Reg, down: Reg) -> Reg:
        return first + down * (tile.shape[0] - 1) + tile.pitch

    # An operand that lies in GM must be clear of the result, or exactly where that goes.
    for operand in filter(lowering.forwarded.__contains__, producer.reads):
        start, step = lowering.forwarded[operand]
        is_safe = end(operand, start, step) <= address
        is_safe |= end(result.storage, address, pitch) <= start
        alike = (operand.shape, operand.dtype) == (result.shape, result.dtype)
        if alike and producer.instruction.in_place:
            is_safe |= start.equals(address) & step.equals(pitch)
        direct &= is_safe
    home = lowering.home(result.storage)
    lowering.forwarded[result.storage] = elements.rows_if(direct, home)
    producer.instruction.lower(lowering, producer)
    elements.log(*lowering.forwarded[result.storage])
    with lowering.code.when(~direct & watching.is_left_to_store(lowering, store)):
        elements.copy_by_core(*home, to_chip=False)


def _clear_of(lowering: Lowering, tile: ir.Tile, target: Elements) -> tuple[Reg, Reg]:
    """The rows of a tile that lies in GM, or of its copy on the chip if the target overlaps it."""
    (start, step), (rows, columns) = lowering.forwarded[tile.storage], target.counts
    first, down = target.rows()
    end = first + (rows - 1) * down + columns * target.strides[1] * tile.dtype.size
    overlaps = (start < end) & (first < start + step * (tile.shape[0] - 1) + tile.storage.pitch)
    home, pitch = lowering.home(tile.storage)
    with lowering.code.when(overlaps), lowering.code.loop(rows) as row:
        lowering.code.copy_bytes(home + row * pitch, start + row * step, pitch)
    return overlaps.select(home, start), overlaps.select(pitch, step)


def _lower_store(lowering: Lowering, op: ir.Op) -> None:
    (view, tile), elements = op.operands, Elements(lowering, op)
    elements.bypass_cache()
    address, pitch = lowering.home(tile.storage)
    if tile.dtype is not view.dtype or tile.dtype is BOOL:
        address, lanes = lowering.core_field("scratch"), lanes_for([tile], tile.shape[1])
        pitch = lowering.reg(round_up(tile.shape[1], lanes) * view.dtype.size)
        with lowering.over(tile.valid, lanes) as (row, column):
            values = _converted(lowering.read(tile, row, column, lanes), view)
            lowering.code.store(address + row * pitch + column * view.dtype.size, values)
    elif tile.storage in lowering.forwarded:
        address, pitch = _clear_of(lowering, tile, elements)
    if op in lowering.forwarding.stores:
        _compute_into_gm(lowering, op, elements)
    else:
        elements.log(address, pitch)
        with lowering.code.when(watching.is_left_to_store(lowering, op)):
            elements.copy(address, pitch, to_chip=False)
    elements.mark_written()


def _converted(values: Reg, view: ir.View) -> Reg:
    return numerics.convert(values, view.dtype, saturate=True)


def _lower_atomic_store(lowering: Lowering, op: ir.Op) -> None:
    (view, tile), elements = op.operands, Elements(lowering, op)
    combine = ATOMIC_STEPS[op.options["atomic"]].compute
    assert combine
    elements.bypass_cache()
    elements.log()
    elements.check_written()
    code, size, columns = lowering.code, view.dtype.size, lowering.reg(tile.valid[1])
    down, across = (stride * size for stride in elements.strides)
    most = widest_atomic(code) // size if tile.shape[1] > 1 else 1

    def update(row: Reg, start: Reg | int, stop: Reg, lanes: int) -> None:
        with code.loop(stop, lanes, start) as column:
            values = _converted(lowering.read(tile, row, column, lanes), view)
            address = elements.address + row * down + column * across
            update_atomically(address, view.dtype, lambda old: combine(op, old, values), lanes)

    # An exchange costs the same whatever its width, so the aligned middle of a row goes in words.
    with code.loop(lowering.reg(tile.valid[0])) as row:
        unaligned = (-(elements.address + row * down) & most * size - 1) / size
        start = across.equals(size).select(numerics.minimum(unaligned, columns), columns)
        stop = start + (columns - start & -most)
        update(row, 0, start, 1)
        update(row, start, stop, most)
        update(row, stop, columns, 1)
    elements.mark_written()


def _lower_scalar_load(lowering: Lowering, op: ir.Op) -> Reg:
    element = Elements(lowering, op)
    element.log()
    element.check_written()
    return element.load_scalar()


def _lower_scalar_store(lowering: Lowering, op: ir.Op) -> None:
    element = Elements(lowering, op)
    element.store_scalar(lowering.reg(op.operands[1]))
    element.log(lowering.reg(op.operands[1]))
    element.mark_written()


def _form(usage: str, meaning: str, bundle: bool = False) -> Form:
    return Form("Memory", usage, meaning, bundle)


TLOAD = Instruction(
    "TLOAD",
    Pipe.MTE2,
    _lower_load,
    gm="read",
    form=_form("pl.load(tensor)", "from GM", bundle=True),
)
TSTORE = Instruction(
    "TSTORE",
    Pipe.MTE3,
    _lower_store,
    gm="write",
    form=_form(
        "pl.store(tensor, a)", "to GM; a product goes on FIX, and may be narrowed", bundle=True
    ),
)
TSTORE_ATOMIC = Instruction(
    "TSTORE_ATOMIC",
    Pipe.MTE3,
    _lower_atomic_store,
    NUMBERS,
    gm="update",
    form=_form('pl.store(tensor, a, atomic="add")', "combines with what GM holds"),
)
TPREFETCH = Instruction(
    "TPREFETCH",
    Pipe.MTE2,
    lambda *_: None,
    form=_form("pl.prefetch(tensor)", "a hint, which changes no result", bundle=True),
)
TPREFETCH_ASYNC = Instruction(
    "TPREFETCH_ASYNC",
    Pipe.MTE2,
    lambda *_: None,
    form=_form("pl.prefetch(tensor, asynchronous=True)", "the same, not waited for"),
)
SCALAR_LOAD = Instruction("scalar_load", Pipe.S, _lower_scalar_load, gm="read", cached=True)
SCALAR_STORE = Instruction("scalar_store", Pipe.S, _lower_scalar_store, gm="write", cached=True)


def _plane(b: Builder, view: ir.View, at: Any) -> tuple[ir.View, list[ir.Index]]:
    """The 2-D view that a tile is part of, and the tile's first row and column in it."""
    rank = len(view.axes)
    if at is None:
        leading = b.static(view.shape[:-2], "the extent of a leading axis")
        if any(extent != 1 for extent in leading):
            raise b.error(
                f"tiles are 2-D, and this is {describe(view)}. Index its leading axes, or pass "
                "`at=` with an index for each axis."
            )
        at = (0,) * rank
    starts = [b.index(x, "`at`") for x in (at if isinstance(at, tuple) else (at,))]
    if len(starts) != rank:
        raise b.error(f"`at` needs an index for each axis of {describe(view)}, not {len(starts)}.")
    if rank == 1:
        return views.subview(b, view, None), [0, *starts]
    return views.subview(b, view, tuple(starts[:-2])), starts[-2:]


def _window(
    b: Builder, plane: ir.View, starts: list[ir.Index], counts: Sequence[ir.Index], remedy: str
) -> ir.View:
    """Exactly the elements that move, checked."""
    first, axes = list(plane.first), []
    for axis, start, count in zip(plane.axes, starts, counts, strict=True):
        views.check_within_view(b, plane, axis, start, count, remedy)
        axes.append(axis._replace(extent=count))
        if axis.along is not None:
            first[axis.along] = b.add(first[axis.along], start, axis.step)
    window = ir.View(plane.tensor, tuple(first), tuple(axes))
    views.check_in_tensor(b, window, remedy)
    return window


@spelled(pl.load)
def _load(b: Builder, t: Any, at: Any, shape: Any, valid: Any, pad: Any) -> Any:
    plane, starts = _plane(b, tensor_for(b, "pl.load", t), at)
    if shape is None:
        rest = (b.apply(operator.sub, *pair) for pair in zip(plane.shape, starts, strict=True))
        hint = " For a size that varies, load the largest and pass `valid=(rows, columns)`."
        shape = b.static(tuple(rest), "without `shape=`, the size of what is loaded", hint)
    shape = b.tile_shape(shape)
    counts = shape if valid is None else b.pair(valid, "`valid`")
    b.check(
        b.all_of(*(b.below(count, n + 1) for count, n in zip(counts, shape, strict=True))),
        "out-of-bounds",
        f"`valid` is ({{}}, {{}}), which is not within the tile's shape, {shape}.",
        *counts,
    )
    window = _window(b, plane, starts, counts, "Pass `valid=` to `pl.load` for a partial tile.")
    dtype = U8 if plane.dtype is BOOL else plane.dtype  # a bool is a byte in GM, and then a bit
    if pad is None or counts == shape:
        tile = b.emit(TLOAD, [window], b.new_tile(dtype, shape, counts))
    else:
        padding = b.convert(pad_value(b, pad, plane.dtype), dtype)
        tile = b.emit(TLOAD, [window, padding], b.new_tile(dtype, shape))
    return tile if dtype is plane.dtype else emit(b, TCVT, [tile], BOOL)


@spelled(pl.prefetch)
def _prefetch(b: Builder, t: Any, asynchronous: Any) -> None:
    later = b.choice(asynchronous, "`asynchronous`", (True, False))
    b.emit(TPREFETCH_ASYNC if later else TPREFETCH, [tensor_for(b, "pl.prefetch", t)])


@spelled(pl.store)
def _store(b: Builder, t: Any, x: Any, at: Any = None, atomic: Any = None) -> None:
    view, tile = tensor_for(b, "pl.store", t), b.tile(x, "what `pl.store` stores")
    b.choice(atomic, "`atomic`", (None, *ATOMIC_STEPS))
    is_accumulator = tile.storage.memory == "L0C"
    converts = is_accumulator and view.dtype in ELEMENTS and view.dtype.size <= tile.dtype.size
    if tile.dtype is not view.dtype and not converts:
        raise b.error(
            f"cannot store {describe(tile)} in `{view.tensor.name}`, which is {view.dtype}. A "
            "store only narrows the result of `pl.matmul`; on a vector core, use `pl.cast`."
        )
    plane, starts = _plane(b, view, at)
    if len(view.axes) == 1 and tile.shape[0] != 1:
        if tile.shape[1] != 1:
            raise b.error(f"{describe(view)} takes one row or one column, not {describe(tile)}.")
        plane, starts = ir.View(plane.tensor, plane.first, plane.axes[::-1]), starts[::-1]
    remedy = "A store writes the tile's whole valid region, which `pl.with_valid` narrows."
    operands = [_window(b, plane, starts, tile.valid, remedy), tile]
    pipe = Pipe.FIX if is_accumulator else Pipe.MTE3
    if atomic:
        b.require_type(TSTORE_ATOMIC, view.dtype)
        b.emit(TSTORE_ATOMIC, operands, pipe=pipe, atomic=atomic)
    else:
        b.emit(TSTORE, operands, pipe=pipe)


@spelled((ir.View, "[]"))
def _get_item(b: Builder, view: ir.View, key: Any) -> Any:
    part = views.subview(b, view, key)
    if part.axes:
        return part
    views.check_in_tensor(b, part)
    return b.emit(SCALAR_LOAD, [part], ir.Value(part.dtype))


@spelled((ir.View, "[]="))
def _set_item(b: Builder, view: ir.View, key: Any, value: Any) -> None:
    part = views.subview(b, view, key)
    if part.axes:
        raise b.error(
            f"this assigns to {describe(part)}. Give an integer index for each axis, or use "
            "`pl.store` with a tile."
        )
    stored = b.convert(b.scalar(value, "what is stored in one element"), part.dtype)
    views.check_in_tensor(b, part)
    b.emit(SCALAR_STORE, [part, stored])
