"""Moving rows or elements between a tile and the places in GM that indices name."""

from typing import Literal

from aicore_sim.lang.values import Tensor, Tile, outside_kernel


def gather(
    t: Tensor,
    index: Tile,
    mode: Literal["row", "elem"] = "row",
    oob: Literal["error", "clamp", "wrap", "zero"] = "error",
) -> Tile:
    """The rows of `t`, or its elements counted flat, that an int32 or uint32 tile names.

    Indices are read as unsigned, so -1 is out of range. `oob` says what such an index does.
    """
    raise outside_kernel("pl.gather")


def scatter(
    t: Tensor,
    tile: Tile,
    index: Tile,
    mode: Literal["row", "elem"] = "row",
    oob: Literal["error", "clamp", "wrap", "skip"] = "error",
    atomic: Literal["add", "max", "min"] | None = None,
) -> None:
    """Store the tile's valid rows, or elements, where the indices say, as for `gather`.

    Of two that go to one place the later stays, unless `atomic` combines them.
    """
    raise outside_kernel("pl.scatter")
