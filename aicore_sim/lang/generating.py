"""Making a tile from scalars."""

from typing import Any

from aicore_sim.lang.values import Extents, Integer, Scalar, Tile, outside_kernel


def full(shape: Extents, value: Scalar, dtype: Any) -> Tile:
    """A tile with `value` in every element."""
    raise outside_kernel("pl.full")


def arange(
    start: Integer, stop: Integer | None = None, step: int = 1, dtype: Any = "int32"
) -> Tile:
    """One row, as `np.arange` gives it. `step` is 1 or -1, and only the length must be static."""
    raise outside_kernel("pl.arange")


def tri(shape: Extents, dtype: Any, diagonal: Integer = 0, upper: bool = False) -> Tile:
    """Ones where `column <= row + diagonal`, or with `upper` where `column >= row + diagonal`."""
    raise outside_kernel("pl.tri")


def random(shape: Extents, key: Integer, counter: Integer = 0) -> Tile:
    """Random uint32 bits, from Philox 4x32-10. The columns must be a multiple of four.

    Each four elements in row-major order are one block, and the blocks count up from `counter`.
    """
    raise outside_kernel("pl.random")
