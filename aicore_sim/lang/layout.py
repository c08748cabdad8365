"""Moving a tile's elements about on the chip."""

from typing import Any, Literal, TypeAlias

from aicore_sim.lang.values import Extents, Scalar, Tile, outside_kernel

Pattern: TypeAlias = Literal["P0101", "P1010", "P0001", "P0010", "P0100", "P1000", "P1111"]


def copy(tile: Tile) -> Tile:
    """The same elements in other storage."""
    raise outside_kernel("pl.copy")


def transpose(tile: Tile) -> Tile:
    """The tile with rows and columns exchanged, as `tile.T` is."""
    raise outside_kernel("pl.transpose")


def broadcast(tile: Tile, shape: Extents) -> Tile:
    """A single column or row, repeated to fill `shape`. Arithmetic does this by itself."""
    raise outside_kernel("pl.broadcast")


def extract(tile: Tile, at: Extents, shape: Extents) -> Tile:
    """A copy of the window whose first element is `at`. It is valid where the tile is."""
    raise outside_kernel("pl.extract")


def insert(tile: Tile, part: Tile, at: Extents) -> Tile:
    """A copy of `tile`, with the valid region of `part` written inside its own, from `at` on."""
    raise outside_kernel("pl.insert")


def concat(a: Tile, b: Tile) -> Tile:
    """The valid columns of `a` and then those of `b`, in a tile as wide as both."""
    raise outside_kernel("pl.concat")


def reshape(tile: Tile, shape: Extents) -> Tile:
    """The elements of a wholly valid tile, in the same row-major order, in another shape."""
    raise outside_kernel("pl.reshape")


def reinterpret(tile: Tile, dtype: Any) -> Tile:
    """Each row's bits as another type, so with more or fewer columns if the sizes differ.

    A mask has a bit for each column, the lowest first. As uint8 it gives those bytes, with
    zeros after the last valid bit, and uint8 as bool gives a mask of 8 columns a byte.
    """
    raise outside_kernel("pl.reinterpret")


def interleave(a: Tile, b: Tile) -> Tile:
    """A tile twice as wide, with `a` in its even columns and `b` in its odd ones."""
    raise outside_kernel("pl.interleave")


def deinterleave(tile: Tile) -> tuple[Tile, Tile]:
    """The even columns, and the odd ones."""
    raise outside_kernel("pl.deinterleave")


def with_valid(tile: Tile, valid: Extents) -> Tile:
    """The same tile with a smaller valid region. Nothing is moved."""
    raise outside_kernel("pl.with_valid")


def fill_pad(
    tile: Tile, value: Scalar | Literal["zero", "max", "min"] = 0, shape: Extents | None = None
) -> Tile:
    """The valid region with `value` around it, all valid, and grown to `shape` if that is given.

    "max" and "min" are the type's limits: infinities, if it has them.
    """
    raise outside_kernel("pl.fill_pad")


def take(tile: Tile, index: Tile, axis: Literal[0] | None = None) -> Tile:
    """`tile.flat[index]`, shaped like `index`. With `axis=0`, an index picks a row in its column.

    An index of anything but a valid element is `out-of-bounds`.
    """
    raise outside_kernel("pl.take")


def take_bytes(tile: Tile, offset: Tile) -> Tile:
    """`take`, by offsets in bytes, not counting the rows' padding. Each must start an element."""
    raise outside_kernel("pl.take_bytes")


def put(
    tile: Tile, index: Tile, shape: Extents | None = None, axis: Literal[0] | None = None
) -> Tile:
    """The reverse of `take`: zeros of `shape`, by default the tile's, with its elements at `index`.

    Of two elements with one index, the later in row-major order stays.
    """
    raise outside_kernel("pl.put")


def take_pattern(tile: Tile, pattern: Pattern) -> Tile:
    """One of every few columns.

    "P0101" keeps the even ones, "P1010" the odd ones, and "P1111" all. "P0001", "P0010", "P0100"
    and "P1000" keep the first, second, third or fourth of every four.
    """
    raise outside_kernel("pl.take_pattern")


def put_pattern(tile: Tile, pattern: Pattern) -> Tile:
    """The reverse of `take_pattern`: a wider tile, with zeros in the other columns."""
    raise outside_kernel("pl.put_pattern")


def sort32(tile: Tile, index: Tile | None = None) -> Tile:
    """Each run of 32 columns as 8-byte records, descending, and by index where values are equal.

    A record is the value, zeros up to 4 bytes, and a uint32 index, by default its column. So the
    result is 2 or 4 times as wide, and `take_pattern` and `reinterpret` take it apart. NaN is last.
    """
    raise outside_kernel("pl.sort32")


def merge_sorted(*lists: Tile) -> Tile:
    """Merge the valid records of two to four tiles, row by row, in the order of `sort32`."""
    raise outside_kernel("pl.merge_sorted")


def merge_blocks(tile: Tile, block: int) -> Tile:
    """Merge every four neighbouring sorted lists of `block` columns, a multiple of 64, into one."""
    raise outside_kernel("pl.merge_blocks")
