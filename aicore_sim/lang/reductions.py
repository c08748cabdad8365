"""Folding a tile's rows or columns, and combining partial results."""

from aicore_sim.lang.values import Tile, outside_kernel


def row_sum(tile: Tile) -> Tile:
    """One column, with the sum of each row's valid elements, in the tile's own type."""
    raise outside_kernel("pl.row_sum")


def row_prod(tile: Tile) -> Tile:
    """One column, with the product of each row's valid elements, in the tile's own type."""
    raise outside_kernel("pl.row_prod")


def row_max(tile: Tile) -> Tile:
    """One column, with the largest of each row's valid elements."""
    raise outside_kernel("pl.row_max")


def row_min(tile: Tile) -> Tile:
    """One column, with the smallest of each row's valid elements."""
    raise outside_kernel("pl.row_min")


def row_argmax(tile: Tile) -> Tile:
    """One int32 column, with the first column that holds each row's largest valid element."""
    raise outside_kernel("pl.row_argmax")


def row_argmin(tile: Tile) -> Tile:
    """One int32 column, with the first column that holds each row's smallest valid element."""
    raise outside_kernel("pl.row_argmin")


def col_sum(tile: Tile, tree: bool = False) -> Tile:
    """One row, with the sum of each column's valid elements, in the tile's own type.

    It adds from the top, or with `tree` in neighbouring pairs, which loses less to rounding.
    """
    raise outside_kernel("pl.col_sum")


def col_prod(tile: Tile) -> Tile:
    """One row, with the product of each column's valid elements, in the tile's own type."""
    raise outside_kernel("pl.col_prod")


def col_max(tile: Tile) -> Tile:
    """One row, with the largest of each column's valid elements."""
    raise outside_kernel("pl.col_max")


def col_min(tile: Tile) -> Tile:
    """One row, with the smallest of each column's valid elements."""
    raise outside_kernel("pl.col_min")


def col_argmax(tile: Tile) -> Tile:
    """One int32 row, with the first row that holds each column's largest valid element."""
    raise outside_kernel("pl.col_argmax")


def col_argmin(tile: Tile) -> Tile:
    """One int32 row, with the first row that holds each column's smallest valid element."""
    raise outside_kernel("pl.col_argmin")


def partial_add(a: Tile, b: Tile) -> Tile:
    """The sum where both are valid, else the valid one. One region must contain the other."""
    raise outside_kernel("pl.partial_add")


def partial_mul(a: Tile, b: Tile) -> Tile:
    """The product where both are valid, else the valid one. One region must contain the other."""
    raise outside_kernel("pl.partial_mul")


def partial_max(a: Tile, b: Tile) -> Tile:
    """The larger where both are valid, else the valid one. One region must contain the other."""
    raise outside_kernel("pl.partial_max")


def partial_min(a: Tile, b: Tile) -> Tile:
    """The smaller where both are valid, else the valid one. One region must contain the other."""
    raise outside_kernel("pl.partial_min")


def partial_argmax(a: Tile, a_index: Tile, b: Tile, b_index: Tile) -> tuple[Tile, Tile]:
    """`partial_max`, and the index that goes with each winner. A tie takes the lower index."""
    raise outside_kernel("pl.partial_argmax")


def partial_argmin(a: Tile, a_index: Tile, b: Tile, b_index: Tile) -> tuple[Tile, Tile]:
    """`partial_min`, and the index that goes with each winner. A tie takes the lower index."""
    raise outside_kernel("pl.partial_argmin")
