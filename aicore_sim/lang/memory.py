"""Moving tiles between global memory and the core."""

from typing import Literal

from aicore_sim.lang.values import Extents, Scalar, Tensor, Tile, outside_kernel


def load(
    t: Tensor,
    at: Extents | None = None,
    shape: Extents | None = None,
    valid: Extents | None = None,
    pad: Scalar | Literal["zero", "max", "min"] | None = None,
) -> Tile:
    """Copy a tile from the last two axes of `t`. A 1-D tensor gives one row.

    `at` is the first element, with an index for each axis. `shape` is static, and defaults to
    the rest of `t`. Only the `valid` rows and columns are bounds-checked and moved; `pad` fills
    the others and makes them valid.
    """
    raise outside_kernel("pl.load")


def store(
    t: Tensor,
    tile: Tile,
    at: Extents | None = None,
    atomic: Literal["add", "max", "min"] | None = None,
) -> None:
    """Copy the tile's valid region into `t`, starting at the element `at`.

    With `atomic`, each element is combined with what is there, and `t` must be `pl.InOut`.
    The types must agree, except that a `pl.matmul` result is converted on the way.
    """
    raise outside_kernel("pl.store")


def prefetch(t: Tensor, asynchronous: bool = False) -> None:
    """A hint that `t` will be loaded soon. It changes no result."""
    raise outside_kernel("pl.prefetch")
