"""Cores that work together: MIX tasks and their FIFOs, and signals within and between chips."""

import functools
import operator
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from aicore_sim.compiled import TENSOR_KINDS, Parameter
from aicore_sim.lang.definitions import Definition, Kernel
from aicore_sim.lang.values import Extents, Integer, Tensor, Tile, outside_kernel
from runtime.dtypes import DTYPE_CODES, as_dtype
from runtime.errors import CompileError, SourceLine

PLACES = ("aic", "aiv0", "aiv1")  # the cores of a cluster, by `CoreContext.place`

aiv_lane: Any = object()
"""Which of its cluster's two vector cores this is: 0 or 1."""


def _caller(depth: int) -> SourceLine:
    frame = sys._getframe(depth + 1)
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


class Mix(Kernel):
    """Kernels that run at the same time on the cores of one cluster, with one argument list."""

    def __init__(self, parts: tuple[Kernel | None, ...]) -> None:
        present = [part for part in parts if part]
        longest = max(present, key=lambda part: len(part.parameters))
        vars(self).update(vars(longest))
        self.name = "+".join(dict.fromkeys(part.name for part in present))
        self.parts = parts  # by place
        # For each part: where each of its parameters is in the task's list.
        self.positions = {part: _positions(part, longest) for part in present}
        merged = list(longest.parameters)
        for part in present:
            for own, position in zip(part.parameters, self.positions[part], strict=True):
                merged[position] = _merged(part, own, merged[position])
        self.parameters = tuple(merged)


def _positions(part: Kernel, longest: Kernel) -> tuple[int, ...]:
    names, own = ([parameter.name for parameter in k.parameters] for k in (longest, part))
    if set(own) <= set(names):
        return tuple(map(names.index, own))
    moved = [name for at, name in enumerate(own) if name in names and names[at] != name]
    if len(own) == len(names) and not moved:
        return tuple(range(len(own)))
    raise part.error(
        f"the kernels of a MIX task share one argument list, but it takes ({', '.join(own)}) and "
        f"`{longest.name}` takes ({', '.join(names)}). Give one of them every parameter, and the "
        "other those that it needs, under the same names."
    )


def _merged(part: Kernel, own: Parameter, shared: Parameter) -> Parameter:
    if own.kind == shared.kind:
        return shared
    if own.kind in TENSOR_KINDS and shared.kind in TENSOR_KINDS:
        return shared._replace(kind="inout")
    ours, theirs = ("tensor" if p.kind in TENSOR_KINDS else p.kind for p in (own, shared))
    raise part.error(
        f"it takes `{own.name}` as {ours}, and another kernel of the MIX task takes the same "
        f"argument as {theirs}. Annotate them alike."
    )


# `pl.mix(...)` written inside a loop of submits must not make a new kernel each time.
_joined = functools.lru_cache(maxsize=1024)(Mix)


def mix(aic: Kernel | None = None, aiv0: Kernel | None = None, aiv1: Kernel | None = None) -> Mix:
    """A MIX task: each block runs these kernels together, on the cores of one cluster.

    The longest parameter list is the task's. Each other kernel names those that it needs, or
    takes them all in the same order.
    """
    parts = (aic, aiv0, aiv1)
    problem = "it needs at least one kernel." if all(part is None for part in parts) else None
    for place, part in zip(PLACES, parts, strict=True):
        if part is None:
            continue
        if not isinstance(part, Kernel) or isinstance(part, Mix) or part.is_simt:
            given = part if isinstance(part, Definition) else f"this {type(part).__name__}"
            problem = f"`{place}` must be a tile kernel, marked `@pl.kernel`, not {given}."
        elif part.core != place[:3]:
            problem = f'`{place}` needs `core="{place[:3]}"`, but `{part.name}` has "{part.core}".'
    if not problem and len({part.is_native for part in parts if part}) > 1:
        problem = "its kernels must all be `pl.native`, or none: the two kinds share no FIFO."
    if problem:
        raise CompileError("compile", f"`pl.mix`: {problem}\n{_caller(1).quoted('at')}")
    return _joined(parts)


@dataclass(frozen=True, eq=False)
class Fifo:
    """A queue of tiles from one core of a MIX task to another. Kernels take it as a constant.

    With `split="rows"`, the cube core pushes or pops tiles of `shape`, and each vector core the
    half of the rows that `pl.aiv_lane` numbers. The slots take the consumer's UB or L1.
    """

    shape: tuple[int, int]
    dtype: Any
    slots: int = 2
    split: Literal["rows"] | None = None
    source: SourceLine = field(init=False, repr=False)

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        settle("source", _caller(2))
        try:
            settle("shape", tuple(map(operator.index, self.shape)))
            settle("slots", operator.index(self.slots))
        except TypeError:
            raise self._error("its shape is (rows, columns), and `slots` an integer.") from None
        try:
            settle("dtype", as_dtype(self.dtype))
        except (TypeError, ValueError):
            raise self._error(f"{self.dtype!r} is not a dtype.") from None
        if len(self.shape) != 2 or min(*self.shape, self.slots) < 1:
            raise self._error("it needs a positive number of rows, of columns and of slots.")
        if self.dtype.name not in DTYPE_CODES or self.dtype == bool:
            raise self._error(f"it holds the chip's types of number, and {self.dtype} is not one.")
        if self.split not in (None, "rows"):
            raise self._error(f'`split` must be "rows" or None, not {self.split!r}.')
        if self.split and self.shape[0] % 2:
            raise self._error(f"{self.shape[0]} rows cannot be split in half.")

    def _error(self, problem: str) -> CompileError:
        return CompileError("compile", f"`pl.Fifo`: {problem}\n{self.source.quoted('at')}")

    def push(self, tile: Tile) -> None:
        """Wait for a free slot, and copy the tile there. A `pl.matmul` result may be narrowed."""
        raise outside_kernel("Fifo.push")

    def pop(self) -> Tile:
        """Wait for the oldest tile, take it with its valid region, and free its slot."""
        raise outside_kernel("Fifo.pop")


def peer(t: Tensor, rank: Integer) -> Tensor:
    """The same part of a group's window, in the copy that this rank has."""
    raise outside_kernel("pl.peer")


def notify(t: Tensor, index: Extents, value: Integer = 1) -> None:
    """Add to the int32 counter `t[index]`. Whoever waits for that sees what was stored before."""
    raise outside_kernel("pl.notify")


def wait(t: Tensor, index: Extents, at_least: Integer) -> None:
    """Block until the int32 counter `t[index]`, on this chip, is at least this."""
    raise outside_kernel("pl.wait")
