"""What the lanes of a warp do together. The lanes that call an operation take part in it.

A `mask` is for code ported from CUDA: it must have the bit of the lane that passes it.
"""

from typing import Any, TypeVar

from aicore_sim.lang.values import Integer, Scalar, outside_kernel

Number = TypeVar("Number", bound=Scalar)


class WarpValue:
    """A number that only a SIMT kernel knows."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"pl.{self.name}"


warp_size: Any = WarpValue("warp_size")
"""The lanes in a warp: a constant of the chip. On the host it is `dev.chip.warp_size`."""

lane_id: Any = WarpValue("lane_id")
"""This thread's place in its warp."""


def ballot(predicate: Any, mask: Integer | None = None) -> int:
    """`warp_size` unsigned bits, with bit n set if lane n's predicate holds."""
    raise outside_kernel("pl.ballot")


def activemask() -> int:
    """The bits of the lanes that are here."""
    raise outside_kernel("pl.activemask")


def any(predicate: Any, mask: Integer | None = None) -> bool:
    """Whether the predicate holds in some lane."""
    raise outside_kernel("pl.any")


def all(predicate: Any, mask: Integer | None = None) -> bool:
    """Whether the predicate holds in every lane."""
    raise outside_kernel("pl.all")


def shfl(
    value: Number, lane: Integer, width: int | None = None, mask: Integer | None = None
) -> Number:
    """The value of that lane of this one's group of `width`, by default the warp."""
    raise outside_kernel("pl.shfl")


def shfl_up(
    value: Number, delta: Integer, width: int | None = None, mask: Integer | None = None
) -> Number:
    """The value of the lane `delta` lower, or this lane's if that is outside the group."""
    raise outside_kernel("pl.shfl_up")


def shfl_down(
    value: Number, delta: Integer, width: int | None = None, mask: Integer | None = None
) -> Number:
    """The value of the lane `delta` higher, or this lane's if that is outside the group."""
    raise outside_kernel("pl.shfl_down")


def shfl_xor(
    value: Number, bits: Integer, width: int | None = None, mask: Integer | None = None
) -> Number:
    """The value of lane `lane_id ^ bits`, or this lane's if that is in a higher group."""
    raise outside_kernel("pl.shfl_xor")


def reduce_add(value: Number) -> Number:
    """The sum over the lanes."""
    raise outside_kernel("pl.reduce_add")


def reduce_max(value: Number) -> Number:
    """The largest over the lanes."""
    raise outside_kernel("pl.reduce_max")


def reduce_min(value: Number) -> Number:
    """The smallest over the lanes."""
    raise outside_kernel("pl.reduce_min")


def lanemask_eq() -> int:
    """The bit of this lane."""
    raise outside_kernel("pl.lanemask_eq")


def lanemask_lt() -> int:
    """The bits of the lanes below this one."""
    raise outside_kernel("pl.lanemask_lt")


def lanemask_le() -> int:
    """The bits of this lane and those below."""
    raise outside_kernel("pl.lanemask_le")


def lanemask_gt() -> int:
    """The bits of the lanes above this one."""
    raise outside_kernel("pl.lanemask_gt")


def lanemask_ge() -> int:
    """The bits of this lane and those above."""
    raise outside_kernel("pl.lanemask_ge")


def popc(x: Integer) -> int:
    """The number of set bits."""
    raise outside_kernel("pl.popc")


def clz(x: Integer) -> int:
    """The number of zero bits above the highest set one, within the type's width."""
    raise outside_kernel("pl.clz")


def ffs(x: Integer) -> int:
    """The position of the lowest set bit, from 1; or 0 if none is set."""
    raise outside_kernel("pl.ffs")
