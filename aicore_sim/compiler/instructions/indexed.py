"""MGATHER and MSCATTER. On the a5 they run as SIMT code, and so need its launch path."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import BF16, BOOL, ELEMENTS, F16, F32, I8, I16, I32, I64, U32
from aicore_sim.compiler.global_memory import Elements, update_atomically
from aicore_sim.compiler.instructions.collisions import LastSources
from aicore_sim.compiler.instructions.elementwise import ATOMIC_STEPS
from aicore_sim.compiler.instructions.movement import fill
from aicore_sim.compiler.instructions.operands import tensor_for, within
from aicore_sim.compiler.instructions.views import NEW_AXIS
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.simt_context import require_simt_context
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

_ATOMIC_TYPES = {
    ("a5", "add"): (I32, U32, F16, BF16, F32),
    ("a5", "max"): (I32, U32, F32),
    ("a5", "min"): (I32, U32, F32),
    ("a2a3", "add"): (I8, I16, I32, F16, BF16, F32),
}


class _Table:
    """The rows, or the elements, of an operation's view that its indices name."""

    def __init__(self, lowering: Lowering, op: ir.Op, data: ir.Tile) -> None:
        self._lowering, self._op, self._data = lowering, op, data
        self._by_row, view = op.options["mode"] == "row", op.view
        self._axes = view.axes[:1] if self._by_row else view.axes
        extents = (lowering.reg(axis.extent) for axis in self._axes)
        self._capacity = functools.reduce(operator.mul, extents)

    def opened(self) -> "_Table":
        """Do what comes before any element moves."""
        lowering, op = self._lowering, self._op
        if op.options["runs_as_simt"]:
            require_simt_context(lowering, op.place)
        Elements(lowering, op).bypass_cache()
        if op.options["oob"] in ("error", "clamp", "wrap"):
            self._check_indices()
        return self

    @contextlib.contextmanager
    def _indices(self) -> Iterator[tuple[Reg, Reg, Reg]]:
        """In row-major order: a row and column of the data, and its index."""
        lowering, index = self._lowering, self._op.operands[1]
        rows, columns = self._data.valid
        with lowering.over((rows, 1 if self._by_row else columns), 1) as (row, column):
            place = (column, row) if self._by_row and index.shape[0] == 1 else (row, column)
            yield row, column, lowering.read(index, *place, 1)

    def _check_indices(self) -> None:
        """Before anything moves. Only an empty table can make clamping or wrapping fail."""
        code, name = self._lowering.code, self._op.view.tensor.name
        what, where = ("rows", "row {1}") if self._by_row else ("elements", "element [{1}, {2}]")
        template = (
            f"the index {{0}}, for {where} of the tile, is outside `{name}`, which has {{3}} "
            f"{what}. Check the indices, or choose a policy with `oob=`."
        )
        may_fail = self._capacity.equals(0) | (self._op.options["oob"] == "error")
        with (
            code.when(may_fail),
            self._indices() as (row, column, index),
            code.when(index.to(U32).to(I64) >= self._capacity, rarely=True),
        ):
            values = [index.to(I64), row, column, self._capacity]
            self._lowering.fail(self._op.place, "out-of-bounds", template, values)

    @contextlib.contextmanager
    def slots(self) -> Iterator[tuple[Reg, Reg, Reg]]:
        """Loop over the data's rows or elements that have a slot in the table, with that slot."""
        policy, capacity = self._op.options["oob"], self._capacity
        with self._indices() as (row, column, index):
            slot = index.to(U32).to(I64)
            if policy == "clamp":
                slot = (slot < capacity).select(slot, capacity - 1)
            elif policy == "wrap":
                slot -= slot / capacity * capacity
            with self._lowering.code.when(slot < capacity):
                yield row, column, slot

    @contextlib.contextmanager
    def parts(self) -> Iterator[tuple[Reg, Reg, Elements]]:
        """The same, each with its place in GM."""
        with self.slots() as (row, column, slot):
            yield row, column, self.part_at(slot)

    def part_at(self, slot: Reg) -> Elements:
        lowering, op, view = self._lowering, self._op, self._op.view
        first = list(view.first)
        for position, axis in reversed(list(enumerate(self._axes))):
            steps = slot
            if position:
                extent = lowering.reg(axis.extent)
                slot = (steps.to(U32) / extent.to(U32)).to(I64)
                steps -= slot * extent
            if axis.along is not None:
                start = lowering.reg(first[axis.along]) + steps * axis.step
                first[axis.along] = variable = ir.Value(I64)
                lowering.assign(variable, start)
        axes = (NEW_AXIS, view.axes[1]._replace(extent=self._data.valid[1])) if self._by_row else ()
        part = ir.View(view.tensor, tuple(first), axes)
        access = ir.Op(op.instruction, (part,), None, op.pipe, op.place, {})
        lowering.check_before(access)
        return Elements(lowering, access)


@contextlib.contextmanager
def scattered_parts(lowering: Lowering, op: ir.Op) -> Iterator[tuple[Reg | ir.Index, ...]]:
    """Loop over what a scatter does not skip of its tile: top, left, rows and columns."""
    tile = op.operands[2]
    with _Table(lowering, op, tile).slots() as (row, column, _):
        yield row, column, 1, tile.valid[1] if op.options["mode"] == "row" else 1


def _lower_gather(lowering: Lowering, op: ir.Op) -> None:
    tile = op.result
    table = _Table(lowering, op, tile).opened()
    if op.options["oob"] == "zero":
        fill(lowering, tile, ir.Value(tile.dtype, constant=0))
    with table.parts() as (row, column, part):
        part.log()
        part.check_written()
        if op.options["mode"] == "row":
            part.copy(lowering.address(tile, row), lowering.reg(0), to_chip=True)
        else:
            lowering.write(tile, row, column, lowering.code.load(part.address, tile.dtype))


def _lower_scatter(lowering: Lowering, op: ir.Op) -> None:
    code, tile, by_row = lowering.code, op.operands[2], op.options["mode"] == "row"
    table, width = _Table(lowering, op, tile).opened(), 1 if by_row else tile.shape[1]
    logged, last = watching.is_logged(lowering, op), LastSources(lowering, tile.shape[0] * width)
    if logged:
        with code.when(logged):
            last.clear()
            with table.slots() as (row, column, slot):
                last.note(slot, row * width + column)
    with table.slots() as (row, column, slot):
        part = table.part_at(slot)
        if by_row:
            source = lowering.address(tile, row)
            part.copy(source, lowering.reg(0), to_chip=False)
        else:
            source = lowering.read(tile, row, column, 1)
            code.store(part.address, source)
        if logged:
            with code.when(logged), code.when(last.is_last(slot, row * width + column)):
                part.log(source)
        part.mark_written()


def _lower_atomic_scatter(lowering: Lowering, op: ir.Op) -> None:
    tile, combine = op.operands[2], ATOMIC_STEPS[op.options["atomic"]].compute
    assert combine
    with _Table(lowering, op, tile).opened().parts() as (row, column, part):
        part.log()
        part.check_written()
        count, stride = (part.counts[1], part.strides[1]) if part.counts else (1, 0)
        with lowering.code.loop(count) as step:
            value = lowering.read(tile, row, column + step, 1)
            address = part.address + step * stride * tile.dtype.size
            update_atomically(address, tile.dtype, lambda old: combine(op, old, value))
        part.mark_written()


MGATHER = Instruction(
    "MGATHER",
    Pipe.V,
    _lower_gather,
    ELEMENTS,
    gm="read",
    form=Form("Memory", "pl.gather(tensor, index)", "rows or elements of GM"),
)
MSCATTER = Instruction(
    "MSCATTER",
    Pipe.V,
    _lower_scatter,
    ELEMENTS,
    cores=("aiv",),
    gm="write",
    form=Form("Memory", "pl.scatter(tensor, a, index)", "to rows or elements of GM"),
)
MSCATTER_ATOMIC = Instruction(
    "MSCATTER_ATOMIC",
    Pipe.V,
    _lower_atomic_scatter,
    ELEMENTS,
    cores=("aiv",),
    gm="update",
    form=Form(
        "Memory",
        'pl.scatter(tensor, a, index, atomic="add")',
        "combining with what GM holds, in fewer types on a2a3",
        False,
    ),
)


def _checked(b: Builder, name: str, t: Any, index: Any, mode: Any) -> dict[str, Any]:
    """Check what the two have in common, and return their options."""
    if tensor_for(b, name, t).dtype is BOOL:
        raise b.error(f"`{name}` moves numbers, and `{t.tensor.name}` is bool. Keep it as uint8.")
    if b.tile(index, "`index`").dtype not in (I32, U32):
        raise b.error(f"`index` must be int32 or uint32, not {describe(index)}. Use `pl.cast`.")
    on_a5 = b.settings.chip.isa == "a5"
    if b.choice(mode, "`mode`", ("row", "elem")) == "row":
        if len(t.axes) != 2:
            raise b.error(f'mode "row" needs a 2-D table, not {describe(t)}. Use mode="elem".')
        if index.shape[0] != 1 and (index.shape[1] != 1 or not on_a5):
            forms = "one row or one column" if on_a5 else "one row"
            raise b.error(f'in mode "row", `index` must be {forms}, not {describe(index)}.')
    _check_table(b, t)
    is_scalar_code = mode == "elem" and index.shape == (1, 1)
    return {"mode": mode, "runs_as_simt": on_a5 and b.kernel.core == "aiv" and not is_scalar_code}


def _check_table(b: Builder, view: ir.View) -> None:
    tensor, last = view.tensor, list(view.first)
    for along, step, extent in view.axes:
        if along is not None:
            last[along] = b.add(last[along], b.add(extent, -1), step)
    whole = {along for along, _, n in view.axes if along is not None and n is tensor.shape[along]}
    for axis in sorted(set(range(len(tensor.shape))) - whole):
        first, size = view.first[axis], tensor.shape[axis]
        starts_inside = b.below(first, b.add(size, 1))  # an empty table may start at the end
        inside = b.all_of(starts_inside, b.apply(operator.lt, last[axis], size))
        template = (
            f"the table is {{}}:{{}} on axis {axis} of `{tensor.name}`, which has {{}} elements "
            "there. Check the slice."
        )
        b.check(inside, "out-of-bounds", template, first, b.add(last[axis], 1), size)


def _row_indices(b: Builder, index: ir.Tile) -> tuple[int, ir.Index]:
    """How many rows it names: at most, and validly."""
    return index.shape[0] * index.shape[1], b.apply(operator.mul, *index.valid)


@spelled(pl.gather)
def _gather(b: Builder, t: Any, index: Any, mode: Any, oob: Any) -> Any:
    options = _checked(b, "pl.gather", t, index, mode)
    b.choice(oob, "`oob`", ("error", "clamp", "wrap", "zero"))
    if mode == "row":
        most, rows = _row_indices(b, index)
        shape = b.tile_shape((most, t.shape[1]))
        result = b.new_tile(t.dtype, shape, (rows, shape[1]))
    else:
        result = b.new_tile(t.dtype, index.shape, index.valid)
    return b.emit(MGATHER, [t, index], result, oob=oob, **options)


@spelled(pl.scatter)
def _scatter(b: Builder, t: Any, x: Any, index: Any, mode: Any, oob: Any, atomic: Any) -> None:
    options, tile = _checked(b, "pl.scatter", t, index, mode), b.tile(x, "what is scattered")
    b.choice(oob, "`oob`", ("error", "clamp", "wrap", "skip"))
    if tile.dtype is not t.dtype:
        raise b.error(
            f"cannot scatter {describe(tile)} into `{t.tensor.name}`, which is {t.dtype}. Use "
            "`pl.cast`."
        )
    if b.choice(atomic, "`atomic`", (None, *ATOMIC_STEPS)):
        types = _ATOMIC_TYPES.get((b.settings.chip.isa, atomic), ())
        if tile.dtype not in types:
            raise b.error(
                f'{b.settings.chip.name} has no scatter with atomic="{atomic}" for {tile.dtype}.'
                + f" Use one of {', '.join(map(str, types))}." * bool(types)
            )
    in_use = tile.valid  # of `index`
    if mode == "row":
        rows, named = tile.valid[0], _row_indices(b, index)[1]
        template = "the tile has {} valid rows, but `index` names only {}."
        b.check(b.apply(operator.le, rows, named), "out-of-bounds", template, rows, named)
        widths = tile.valid[1], t.shape[1]
        template = (
            f"the tile's rows have {{}} valid elements and those of `{t.tensor.name}` have {{}}. "
            'Mode "row" moves whole rows, so they must be equal.'
        )
        b.check(b.apply(operator.eq, *widths), "out-of-bounds", template, *widths)
        in_use = (1, rows) if index.shape[0] == 1 else (rows, 1)
    else:
        covered = within(b, tile.valid, index.valid)
        template = "the tile has {}x{} valid elements, but `index` has only {}x{}."
        b.check(covered, "out-of-bounds", template, *tile.valid, *index.valid)
    index = ir.Tile(index.storage, in_use)  # the checks must not count the rest as read
    instruction = MSCATTER_ATOMIC if atomic else MSCATTER
    b.emit(instruction, [t, index, tile], oob=oob, atomic=atomic, **options)
