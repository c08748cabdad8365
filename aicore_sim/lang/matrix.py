"""The cube core's work."""

from typing import Any

from aicore_sim.lang.values import Extents, Tile, outside_kernel


def matmul(a: Tile, b: Tile, acc: Tile | None = None, bias: Tile | None = None) -> Tile:
    """`a @ b`, on a cube core. It is float32, or int32 from int8.

    `acc` adds a tile of the result's type and shape, or `bias` adds one such row to every row.
    """
    raise outside_kernel("pl.matmul")


def matmul_mx(a: Tile, b: Tile, a_scale: Tile, b_scale: Tile, acc: Tile | None = None) -> Tile:
    """`a @ b` of 8-bit floats, with a scale for every 32 elements along the summed axis.

    The scales are e8m0 bits in uint8 tiles, M x K/32 and K/32 x N: a byte `e` is `2 ** (e - 127)`.
    """
    raise outside_kernel("pl.matmul_mx")


def requantize(product: Tile, scale: Tile, dtype: Any) -> Tile:
    """A `matmul` result times one float32 row, rounded and clamped to an 8-bit or 16-bit type."""
    raise outside_kernel("pl.requantize")


def img2col(
    tile: Tile,
    image: Extents,
    kernel: Extents,
    stride: Extents = 1,
    padding: Extents = 0,
    dilation: Extents = 1,
) -> Tile:
    """The patches of a convolution, as the left operand of `matmul`.

    `tile` has a row for each pixel of the (height, width) `image`, and a column for each channel.
    The result has a row for each output pixel, and its columns run over the kernel's rows, then its
    columns, then the channels. The padding is zeros.
    """
    raise outside_kernel("pl.img2col")
