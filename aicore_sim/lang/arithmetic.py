"""Computing with tiles. The elementwise functions take scalars too."""

from typing import Any, Literal, TypeAlias, TypeVar

from aicore_sim.lang.values import Extents, Tile, outside_kernel

Operand = TypeVar("Operand", Tile, float)
Rounding: TypeAlias = Literal["rint", "round", "floor", "ceil", "trunc", "odd"]


def full(shape: Extents, value: float, dtype: Any) -> Tile:
    """A tile with `value` in every element."""
    raise outside_kernel("pl.full")


def abs(x: Operand) -> Operand:
    """The magnitude of each element."""
    raise outside_kernel("pl.abs")


def exp(x: Operand) -> Operand:
    """e to the power of each element."""
    raise outside_kernel("pl.exp")


def sqrt(x: Operand) -> Operand:
    """The square root of each element."""
    raise outside_kernel("pl.sqrt")


def maximum(a: Tile | float, b: Tile | float) -> Any:
    """The larger of each pair. A number beats NaN, and +0 beats -0."""
    raise outside_kernel("pl.maximum")


def minimum(a: Tile | float, b: Tile | float) -> Any:
    """The smaller of each pair. A number beats NaN, and -0 beats +0."""
    raise outside_kernel("pl.minimum")


def select(comparison: Tile | bool, if_true: Tile | float, if_false: Tile | float) -> Any:
    """`if_true` where the comparison holds, and `if_false` elsewhere."""
    raise outside_kernel("pl.select")


def cast(
    tile: Operand, dtype: Any, mode: Rounding | None = None, saturate: bool | None = None
) -> Operand:
    """Convert each element.

    `mode` defaults to "trunc" from a float to an integer, and else to "rint" (ties to even);
    "round" takes ties away from zero. `saturate` clamps what is out of range. As on the a5, it
    is on except from float16 to int8, uint8 or int16, from float32 or int32 to int16, and from
    int64 to int32.
    """
    raise outside_kernel("pl.cast")


def row_sum(tile: Tile) -> Tile:
    """One column, with the sum of each row's valid elements, in the tile's own type."""
    raise outside_kernel("pl.row_sum")


def row_max(tile: Tile) -> Tile:
    """One column, with the largest of each row's valid elements."""
    raise outside_kernel("pl.row_max")


def col_sum(tile: Tile) -> Tile:
    """One row, with the sum of each column's valid elements, in the tile's own type."""
    raise outside_kernel("pl.col_sum")


def transpose(tile: Tile) -> Tile:
    """The tile with rows and columns exchanged, as `tile.T` is."""
    raise outside_kernel("pl.transpose")


def matmul(a: Tile, b: Tile, acc: Tile | None = None) -> Tile:
    """`a @ b`, plus `acc` if given, on a cube core. It is float32, or int32 from int8."""
    raise outside_kernel("pl.matmul")
