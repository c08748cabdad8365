"""Attributes and views of tensors. These emit only index arithmetic and checks."""

import functools
import operator
from typing import Any

import numpy as np

from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.table import spelled
from runtime.dtypes import as_dtype
from runtime.limits import MAX_ELEMENTS

NEW_AXIS = ir.Axis(None, 1, 1)


@spelled((ir.View, "shape"), (ir.Tile, "shape"), (ir.Buffer, "shape"))
def _shape(b: Builder, x: ir.View | ir.Tile) -> tuple[ir.Index, ...]:
    return x.shape


@spelled((ir.View, "ndim"), (ir.Tile, "ndim"))
def _ndim(b: Builder, x: ir.View | ir.Tile) -> int:
    return len(x.shape)


@spelled((ir.View, "size"), (ir.Tile, "size"))
def _size(b: Builder, x: ir.View | ir.Tile) -> Any:
    return functools.reduce(functools.partial(b.apply, operator.mul), x.shape)


@spelled((ir.View, "dtype"), (ir.Tile, "dtype"), (ir.Buffer, "dtype"), (ir.Value, "dtype"))
def _dtype(b: Builder, x: ir.View | ir.Tile | ir.Value) -> np.dtype:
    return as_dtype(x.dtype.name)


@spelled((ir.View, "T"))
def _transposed(b: Builder, view: ir.View) -> ir.View:
    return ir.View(view.tensor, view.first, view.axes[::-1])


def full_key(b: Builder, x: ir.View | ir.Tile | ir.Buffer, key: Any) -> list[Any]:
    """An item for each axis, and None for each axis to add."""
    items = list(key) if isinstance(key, tuple) else [key]
    gaps = [position for position, item in enumerate(items) if item is ...]
    missing = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(gaps) > 1:
        raise b.error(f"too many indices for {describe(x)}.")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    return items


def wrapped_index(b: Builder, item: Any, extent: ir.Index) -> ir.Index:
    """Only a constant counts from the end: a run-time index below zero is a mistake to report."""
    index = b.index(item, "an index")
    return b.add(extent, index) if isinstance(index, int) and index < 0 else index


def slice_bounds(b: Builder, item: slice, extent: ir.Index) -> tuple[ir.Index, ir.Index, int]:
    """The start, the distance from there to the stop, and the step."""
    step = 1 if item.step is None else b.static(b.index(item.step, "a step"), "a slice's step")
    if not 0 < step <= MAX_ELEMENTS:
        raise b.error(f"a slice's step must be from 1 to {MAX_ELEMENTS}, not {step}.")
    start = 0 if item.start is None else wrapped_index(b, item.start, extent)
    stop = extent if item.stop is None else wrapped_index(b, item.stop, extent)
    return start, stop if start == 0 else b.apply(operator.sub, stop, start), step


def subview(b: Builder, view: ir.View, key: Any) -> ir.View:
    """Basic indexing. With an integer for every axis, the view is one element and has no axes."""
    first, axes, remaining = list(view.first), [], iter(view.axes)
    for item in full_key(b, view, key):
        axis = NEW_AXIS if item is None else next(remaining)
        if item is None or item == slice(None):
            axes.append(axis)
            continue
        if isinstance(item, slice):
            start, length, step = slice_bounds(b, item, axis.extent)
            b.check(
                b.all_of(b.apply(operator.ge, start, 0), b.apply(operator.ge, length, 0)),
                "out-of-bounds",
                f"the slice {{}}:{{}} of `{view.tensor.name}` starts below 0 or after its end.",
                start,
                b.add(start, length),
            )
            check_within_view(b, view, axis, start, length)
            if step != 1:
                length = b.apply(operator.floordiv, b.add(length, step - 1), step)
            axes.append(ir.Axis(axis.along, min(axis.step * step, MAX_ELEMENTS), length))
        else:
            start = wrapped_index(b, item, axis.extent)
            check_within_view(b, view, axis, start, 1)
        if axis.along is not None:
            first[axis.along] = b.add(first[axis.along], start, axis.step)
    return ir.View(view.tensor, tuple(first), tuple(axes))


def check_within_view(
    b: Builder, view: ir.View, axis: ir.Axis, start: ir.Index, count: ir.Index, remedy: str = ""
) -> None:
    """Keep an index inside a slice. An axis that is still whole is left to `check_in_tensor`."""
    if axis.along is not None and axis.extent is view.tensor.shape[axis.along]:
        return
    room = b.apply(operator.sub, axis.extent, start)
    inside = b.all_of(b.apply(operator.ge, start, 0), b.apply(operator.le, count, room))
    b.check(
        _unless_empty(b, inside, [count]),
        "out-of-bounds",
        f"{{}}:{{}} is outside a view of `{view.tensor.name}` that has {{}} elements on that axis."
        + (remedy and f" {remedy}"),
        start,
        b.add(start, count),
        axis.extent,
    )


def check_in_tensor(b: Builder, view: ir.View, remedy: str = "Check the index.") -> None:
    """The check that makes an access safe: every element of the view is one of the tensor's."""
    tensor, rank = view.tensor, len(view.tensor.shape)
    inside = list(map(b.below, view.first, tensor.shape))
    for along, step, extent in view.axes:
        if along is not None and extent != 1:
            last = b.add(view.first[along], b.add(extent, -1), step)
            inside.append(b.below(last, tensor.shape[along]))
    fields = ", ".join(["{}"] * rank)
    where = f"`{tensor.name}[{fields}]`"
    what = f"a {{}}x{{}} tile at {where} reaches" if view.axes else f"{where} is"
    b.check(
        _unless_empty(b, b.all_of(*inside), list(view.shape)),
        "out-of-bounds",
        f"{what} outside `{tensor.name}`, whose shape is ({fields}{',' * (rank == 1)}). {remedy}",
        *view.shape,
        *view.first[:rank],
        *tensor.shape,
    )


def _unless_empty(b: Builder, condition: Any, counts: list[ir.Index]) -> Any:
    for count in counts:
        # Never negative. LLVM pairs `== 0` with `count - 1`, and starts a pass again for each.
        is_empty = b.apply(operator.le, count, 0)
        if is_empty is not False and condition is not True:
            condition = b.apply(operator.or_, condition, is_empty)
    return condition
