"""Where paths meet, a name whose value differs between them becomes a variable."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import (
    Builder,
    common_type,
    describe,
    is_constant,
    is_number,
    is_scalar,
    is_weak,
    type_of,
)
from aicore_sim.compiler.element_types import promote
from aicore_sim.compiler.table import INSTRUCTIONS

_Compound = tuple | ir.Tile | ir.View | ir.Window  # made of parts that are joined one by one


class Unusable:
    """Stands for a name that has no one type here. That is an error only if the name is read."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


UNASSIGNED = Unusable("is not assigned on every path to this line. Give it a value earlier.")


class Path(NamedTuple):
    """One way to reach a meeting point: the block that ends there, and its names' values."""

    block: ir.Block
    names: dict[str, Any]


def merge(b: Builder, paths: Sequence[Path]) -> dict[str, Any]:
    """The names after the paths meet. Each path gets the assignments that it needs."""
    names = dict.fromkeys(name for path in paths for name in path.names)
    merged = {name: join(b, [path.names.get(name, UNASSIGNED) for path in paths]) for name in names}
    for path in paths:
        assign(b, path, merged)
    return merged


def join(b: Builder, values: Sequence[Any], reusable: Collection[Any] = ()) -> Any:
    """What can stand for all the values: the first if it will do, else new variables.

    The first will do if they are all the same, or if it is one of the `reusable` variables and
    has the right type.
    """
    first = values[0]
    if all(_same(first, value) for value in values[1:]):
        return first
    if unusable := next((value for value in values if isinstance(value, Unusable)), None):
        return unusable
    if all(map(is_scalar, values)):
        joined = _scalar_variable(values)
        fits = first in reusable and vars(first) == vars(joined)
        return first if fits else joined
    if other := [value for value in values if _form(value) != _form(first)]:
        is_tile = [isinstance(value, ir.Tile) for value in (first, other[0])]
        hint = " Start a tile with `pl.full`." if is_tile == [False, True] else ""
        if all(isinstance(x, ir.View) for x in values) and first.tensor is not other[0].tensor:
            hint = " To swap two arrays, make them rows of one: `a, b = both[0], both[1]`."
        return Unusable(
            f"is {describe(first)} on one path to this line and {describe(other[0])} on another. "
            f"It must have one type and shape on all of them.{hint}"
        )
    if all(isinstance(x, ir.Window) for x in values):
        if other := [window for window in values if window.buffer is not first.buffer]:
            return Unusable(  # a variable would be a copy, and miss later writes to the buffer
                f"is a view of {first.buffer.label} on one path to this line and of "
                f"{other[0].buffer.label} on another. Make them slots of one buffer, and choose "
                "with an index such as `buf[i % 2]`."
            )
        offset = join(b, [window.offset for window in values], reusable)
        return first if offset is first.offset else ir.Window(first.buffer, first.shape, offset)
    if isinstance(first, ir.Storage):
        memory = "L0C" if any(value.memory == "L0C" for value in values) else first.memory
        viewed = frozenset().union(*(value.viewed for value in values))
        if first in reusable and (first.memory, first.viewed) == (memory, viewed):
            return first
        variable = _storage_variable(first, memory)
        variable.name = next(x.name for x in values if not isinstance(x, ir.Window))
        variable.viewed = viewed
        return variable
    parts = [join(b, column, reusable) for column in zip(*map(_parts, values), strict=True)]
    if unusable := next((part for part in parts if isinstance(part, Unusable)), None):
        return unusable
    return first if all(map(_same, parts, _parts(first))) else _rebuilt(first, parts)


def mixed_view_problem(name: str | None, buffer: ir.Buffer, consequence: str) -> str:
    """For a variable that is a copy of a view, where that would show."""
    label = f"`{name}`" if name else "a tile that is used later"
    return (
        f"{label} is a view of {buffer.label} on one path to this line and a separate tile on "
        f"another, so {consequence}. Write `pl.copy(...)` around the view, or keep both in slots "
        "of the buffer."
    )


def loosened(value: Any) -> Any:
    """A first guess at what stands for a name that a loop assigns: variables for its data."""
    if is_scalar(value):
        return _scalar_variable([value])
    if ir.is_buffer_view(value):
        return value
    if isinstance(value, ir.Tile):
        return ir.Tile(_storage_variable(value.storage, value.storage.memory), value.valid)
    return tuple(map(loosened, value)) if isinstance(value, tuple) else value


def detached(value: Any) -> Any:
    """New variables for every run-time part, so that the value can outlive its loop."""
    if isinstance(value, ir.Window) or (isinstance(value, _Compound) and not is_constant(value)):
        return _rebuilt(value, [detached(part) for part in _parts(value)])
    if isinstance(value, ir.Storage):
        return _storage_variable(value, value.memory)
    return _scalar_variable([value]) if isinstance(value, ir.Value) else value


def leaves(value: Any) -> Iterator[Any]:
    """The scalars and storage that a value is made of."""
    if isinstance(value, _Compound):
        for part in _parts(value):
            yield from leaves(part)
    elif isinstance(value, ir.Value | ir.Storage):
        yield value


def assign(b: Builder, path: Path, targets: dict[str, Any]) -> None:
    """End the path by giving all the targets' variables their values, as if at once."""
    moves = [move for name in targets for move in _moves(targets[name], path.names.get(name))]
    overwritten = {target for target, _ in moves}
    exits = [path.block.pop()] if path.block and isinstance(path.block[-1], ir.Exit) else []
    with b.inside(path.block):
        saved = [
            _copy(b, source) if overwritten.intersection(leaves(source)) else source
            for _, source in moves
        ]
        for (target, _), source in zip(moves, saved, strict=True):
            _move(b, target, source)
    path.block.extend(exits)


def _moves(target: Any, source: Any) -> Iterator[tuple[Any, Any]]:
    if target is source:
        return
    if isinstance(target, _Compound):
        for pair in zip(_parts(target), _parts(source), strict=True):
            yield from _moves(*pair)
    elif isinstance(target, ir.Value | ir.Storage):
        yield target, source


def _copy(b: Builder, source: Any) -> Any:
    copy = _storage_variable(source, source.memory) if isinstance(source, ir.Storage) else None
    target = copy or ir.Value(source.dtype, source.weak)
    _move(b, target, source)
    return target


def _move(b: Builder, target: Any, source: Any) -> None:
    if isinstance(target, ir.Storage):
        tiles = [ir.Tile(storage, storage.shape) for storage in (source, target)]
        b.emit(INSTRUCTIONS["TMOV"], tiles[:1], tiles[1], joins_paths=True)
    else:
        b.emit(INSTRUCTIONS["assign"], [b.convert(source, target.dtype, target.weak)], target)


def _scalar_variable(values: Sequence[Any]) -> ir.Value:
    literals = [frozenset([x]) if is_number(x) else x.literals for x in values]
    dtype, weak = common_type(values)
    # Unlike an operand, a Python number must keep its value here: it adapts only if sure to fit.
    for value, known in zip(values, literals, strict=True):
        if is_weak(value) and (known is None or not all(map(dtype.holds, known))):
            dtype = promote([dtype, type_of(value)])
    variable = ir.Value(dtype, weak)
    if None not in literals:
        variable.literals = frozenset().union(*literals)
    return variable


def _storage_variable(like: ir.Storage, memory: ir.Memory) -> ir.Storage:
    variable = ir.Storage(like.dtype, like.shape, memory, like.place)
    variable.name, variable.viewed = like.name, like.viewed
    return variable


def _same(a: Any, b: Any) -> bool:
    # By `repr`, since 0.0 equals -0.0 and 1 equals True.
    plain = isinstance(a, int | float | str | tuple) and is_constant(a) and is_constant(b)
    return a is b or (plain and repr(a) == repr(b))


def _form(value: Any) -> Any:
    """What values must share to be joined part by part."""
    if isinstance(value, ir.Tile | ir.Storage):
        return value.dtype, value.shape
    if isinstance(value, ir.View):
        return value.tensor, [(axis.along, axis.step) for axis in value.axes]
    return ("tuple", len(value)) if isinstance(value, tuple) else id(value)


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, ir.Window):
        return (value.offset,)
    if isinstance(value, ir.Tile):
        return value.storage, value.valid
    return (value.first, value.shape) if isinstance(value, ir.View) else tuple(value)


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    if isinstance(like, ir.Window):
        return ir.Window(like.buffer, like.shape, *parts)
    if isinstance(like, ir.Tile):
        return ir.Tile(*parts)
    if isinstance(like, ir.View):
        first, shape = parts
        axes = (axis._replace(extent=n) for axis, n in zip(like.axes, shape, strict=True))
        return ir.View(like.tensor, first, tuple(axes))
    return tuple(parts)
