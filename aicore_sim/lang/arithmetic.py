"""Computing with each element of a tile. Most of these take scalars too."""

from typing import Any, Literal, TypeAlias, TypeVar

from aicore_sim.lang.values import Tile, outside_kernel

Operand = TypeVar("Operand", Tile, float)
Rounding: TypeAlias = Literal["rint", "round", "floor", "ceil", "trunc", "odd"]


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


def log(x: Operand) -> Operand:
    """The natural logarithm of each element."""
    raise outside_kernel("pl.log")


def rsqrt(x: Operand) -> Operand:
    """One over the square root of each element."""
    raise outside_kernel("pl.rsqrt")


def reciprocal(x: Operand) -> Operand:
    """One over each element."""
    raise outside_kernel("pl.reciprocal")


def relu(x: Operand) -> Operand:
    """The larger of each element and zero. NaN gives zero."""
    raise outside_kernel("pl.relu")


def leaky_relu(x: Tile | float, slope: Tile | float) -> Any:
    """`x` where it is positive, else `x * slope`."""
    raise outside_kernel("pl.leaky_relu")


def power(a: Tile | float, b: Tile | float) -> Any:
    """Floats `a` to the power `b`, with C's rules for signs, zeros and infinities."""
    raise outside_kernel("pl.power")


def fmod(a: Tile | float, b: Tile | float) -> Any:
    """The remainder with the sign of `a`, where `a % b` has the sign of `b`."""
    raise outside_kernel("pl.fmod")


def exp_diff(a: Tile, b: Tile | float) -> Tile:
    """`exp(a - b)`: one instruction if `b` is a single column or row, as in a softmax."""
    raise outside_kernel("pl.exp_diff")


def add_add(a: Tile, b: Tile | float, c: Tile) -> Tile:
    """`a + b + c` in one instruction."""
    raise outside_kernel("pl.add_add")


def sub_add(a: Tile, b: Tile | float, c: Tile) -> Tile:
    """`a - b + c` in one instruction."""
    raise outside_kernel("pl.sub_add")


def axpy(alpha: float, x: Tile, y: Tile) -> Tile:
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


def fma(a: Tile | float, b: Tile | float, c: Tile | float) -> Any:
    """`a * b + c`, with the product not rounded if the host has a fused multiply-add."""
    raise outside_kernel("pl.fma")


def add_relu_cast(a: Tile, b: Tile, dtype: Any) -> Tile:
    """`relu(a + b)`, rounded and clamped: float32 to 16 bits, or float16 or int16 to int8."""
    raise outside_kernel("pl.add_relu_cast")


def sub_relu_cast(a: Tile, b: Tile, dtype: Any) -> Tile:
    """`relu(a - b)`, rounded and clamped: float32 to 16 bits, or float16 or int16 to int8."""
    raise outside_kernel("pl.sub_relu_cast")


def add_dequantize_relu(a: Tile, b: Tile, scale: Tile | float) -> Tile:
    """`relu((a + b) * scale)` of int32 tiles, as float16."""
    raise outside_kernel("pl.add_dequantize_relu")


def quantize(x: Tile, scale: Tile | float, offset: Tile | float = 0, dtype: Any = "int8") -> Tile:
    """`x / scale` rounded to even, plus `offset`, clamped to int8 or uint8.

    `scale` and `offset` are float32, and may be a column, to give each row its own.
    """
    raise outside_kernel("pl.quantize")


def dequantize(x: Tile, scale: Tile | float, offset: Tile | float = 0) -> Tile:
    """`(x - offset) * scale` as float32: the inverse of `quantize`."""
    raise outside_kernel("pl.dequantize")
