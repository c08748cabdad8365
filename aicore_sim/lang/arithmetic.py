"""Computing with each element of a tile. Most of these take scalars too."""

from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np

from aicore_sim.lang.values import Scalar, Tile, outside_kernel

Operand = TypeVar("Operand", Tile, float, np.floating)
Unchanged = TypeVar("Unchanged", bound=Tile | Scalar)
Rounding: TypeAlias = Literal["rint", "round", "floor", "ceil", "trunc", "odd"]


def abs(x: Unchanged) -> Unchanged:
    """The magnitude of each element."""
    raise outside_kernel("pl.abs")


def exp(x: Operand) -> Operand:
    """e to the power of each element."""
    raise outside_kernel("pl.exp")


def sqrt(x: Operand) -> Operand:
    """The square root of each element."""
    raise outside_kernel("pl.sqrt")


def maximum(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """The larger of each pair. A number beats NaN, and +0 beats -0."""
    raise outside_kernel("pl.maximum")


def minimum(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """The smaller of each pair. A number beats NaN, and -0 beats +0."""
    raise outside_kernel("pl.minimum")


def select(comparison: Tile | bool, if_true: Tile | Scalar, if_false: Tile | Scalar) -> Any:
    """`if_true` where the comparison holds, and `if_false` elsewhere."""
    raise outside_kernel("pl.select")


@overload
def cast(
    tile: Tile, dtype: Any, mode: Rounding | None = ..., saturate: bool | None = ...
) -> Tile: ...
@overload
def cast(
    tile: Scalar, dtype: Any, mode: Rounding | None = ..., saturate: bool | None = ...
) -> Any: ...
def cast(tile: Any, dtype: Any, mode: Rounding | None = None, saturate: bool | None = None) -> Any:
    """Convert each element.

    `mode` defaults to "trunc" from a float to an integer, and else to "rint" (ties to even);
    "round" takes ties away from zero. `saturate` clamps what is out of range. As on the a5, it
    is on except from float16 to int8, uint8 or int16, from float32 or int32 to int16, and from
    int64 to int32.
    """
    raise outside_kernel("pl.cast")


def log(x: Operand) -> Operand:
    """The natural logarithm of each element."""
    raise outside_kernel("pl.log")


def rsqrt(x: Operand) -> Operand:
    """One over the square root of each element."""
    raise outside_kernel("pl.rsqrt")


def reciprocal(x: Operand) -> Operand:
    """One over each element."""
    raise outside_kernel("pl.reciprocal")


def relu(x: Unchanged) -> Unchanged:
    """The larger of each element and zero. NaN gives zero."""
    raise outside_kernel("pl.relu")


def leaky_relu(x: Tile | Scalar, slope: Tile | Scalar) -> Any:
    """`x` where it is positive, else `x * slope`."""
    raise outside_kernel("pl.leaky_relu")


def power(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """Floats `a` to the power `b`, with C's rules for signs, zeros and infinities."""
    raise outside_kernel("pl.power")


def fmod(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """The remainder with the sign of `a`, where `a % b` has the sign of `b`."""
    raise outside_kernel("pl.fmod")


def exp_diff(a: Tile, b: Tile | Scalar) -> Tile:
    """`exp(a - b)`: one instruction if `b` is a single column or row, as in a softmax."""
    raise outside_kernel("pl.exp_diff")


def add_add(a: Tile, b: Tile | Scalar, c: Tile) -> Tile:
    """`a + b + c` in one instruction."""
    raise outside_kernel("pl.add_add")


def sub_add(a: Tile, b: Tile | Scalar, c: Tile) -> Tile:
    """`a - b + c` in one instruction."""
    raise outside_kernel("pl.sub_add")


def axpy(alpha: Scalar, x: Tile, y: Tile) -> Tile:
    """`alpha * x + y` in one instruction."""
    raise outside_kernel("pl.axpy")


def mul_add(a: Tile, b: Tile, total: Tile) -> Tile:
    """`a * b + total`, which the chip computes over `total`."""
    raise outside_kernel("pl.mul_add")


def scale_add(x: Tile, factor: Tile, addend: Tile) -> Tile:
    """`x * factor + addend`, which the chip computes over `x`."""
    raise outside_kernel("pl.scale_add")


def scale_add_relu(x: Tile, factor: Tile, addend: Tile) -> Tile:
    """`relu(x * factor + addend)` in one instruction."""
    raise outside_kernel("pl.scale_add_relu")


def sub_relu(a: Tile, b: Tile) -> Tile:
    """`relu(a - b)` in one instruction."""
    raise outside_kernel("pl.sub_relu")


def fma(a: Tile | Scalar, b: Tile | Scalar, c: Tile | Scalar) -> Any:
    """`a * b + c`, with the product not rounded if the host has a fused multiply-add."""
    raise outside_kernel("pl.fma")


def add_relu_cast(a: Tile, b: Tile, dtype: Any) -> Tile:
    """`relu(a + b)`, rounded and clamped: float32 to 16 bits, or float16 or int16 to int8."""
    raise outside_kernel("pl.add_relu_cast")


def sub_relu_cast(a: Tile, b: Tile, dtype: Any) -> Tile:
    """`relu(a - b)`, rounded and clamped: float32 to 16 bits, or float16 or int16 to int8."""
    raise outside_kernel("pl.sub_relu_cast")


def add_dequantize_relu(a: Tile, b: Tile, scale: Tile | Scalar) -> Tile:
    """`relu((a + b) * scale)` of int32 tiles, as float16."""
    raise outside_kernel("pl.add_dequantize_relu")


def quantize(x: Tile, scale: Tile | Scalar, offset: Tile | Scalar = 0, dtype: Any = "int8") -> Tile:
    """`x / scale` rounded to even, plus `offset`, clamped to int8 or uint8.

    `scale` and `offset` are float32, and may be a column, to give each row its own.
    """
    raise outside_kernel("pl.quantize")


def dequantize(x: Tile, scale: Tile | Scalar, offset: Tile | Scalar = 0) -> Tile:
    """`(x - offset) * scale` as float32: the inverse of `quantize`."""
    raise outside_kernel("pl.dequantize")
