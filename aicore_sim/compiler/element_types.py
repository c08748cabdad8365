"""The types of scalars and of tiles' elements, and how they combine."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from runtime.dtypes import as_dtype


class DType:
    """One object for each type, so types compare by identity."""

    def __init__(self, name: str, kind: Literal["bool", "int", "uint", "float"], bits: int) -> None:
        self.name = name
        self.bits = bits
        self.size = max(bits // 8, 1)
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_signed = kind == "int"
        self.is_narrow = self.is_float and bits < 32  # held as its bits, and widened for use
        # The limits of an integer type.
        self.lowest = -(1 << bits - 1) if self.is_signed else 0
        self.highest = (1 << bits - self.is_signed) - 1

    def __repr__(self) -> str:
        return self.name

    def holds(self, number: float) -> bool:
        """Whether the number is in range. A float type may still round it."""
        if not self.is_float:
            return not isinstance(number, float) and self.lowest <= number <= self.highest
        return abs(number) == math.inf or not abs(number) > LARGEST_FINITE[self]

    def wrap(self, number: int) -> int:
        return (number - self.lowest) % (1 << self.bits) + self.lowest

    def nearest(self, number: float) -> np.ndarray:
        """Of a float type: the number, rounded."""
        with np.errstate(over="ignore"):
            return np.array(float(number)).astype(as_dtype(self.name))


BOOL = DType("bool", "bool", 1)
SIGNED = {bits: DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64)}
UNSIGNED = {bits: DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64)}
I8, I16, I32, I64 = SIGNED.values()
U8, U16, U32, U64 = UNSIGNED.values()
F16 = DType("float16", "float", 16)
BF16 = DType("bfloat16", "float", 16)
E4M3 = DType("float8_e4m3fn", "float", 8)
E5M2 = DType("float8_e5m2", "float", 8)
F32 = DType("float32", "float", 32)
# Only for exact intermediate results: kernels cannot name these two.
F64 = DType("float64", "float", 64)
I128 = DType("int128", "int", 128)

LARGEST_FINITE = {F16: 65504.0, BF16: (2 - 2**-7) * 2.0**127, F32: (2 - 2**-23) * 2.0**127}
LARGEST_FINITE |= {E4M3: 448.0, E5M2: 57344.0}

INTEGERS = (*SIGNED.values(), *UNSIGNED.values())
FLOATS = (F16, BF16, F32)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (BOOL, *INTEGERS)
FLOAT8S = (E4M3, E5M2)  # for moving, converting and multiplying as matrices; only the a5 has them
ELEMENTS = (*NUMBERS, *FLOAT8S)  # those that fill whole bytes in a tile
EVERY_TYPE = (BOOL, *ELEMENTS)
BY_NAME = {dtype.name: dtype for dtype in EVERY_TYPE}


def promote(dtypes: Iterable[DType]) -> DType:
    """numpy's common type without float64: a float beats any integer, and uint64 beats int64."""
    distinct = set(dtypes)
    if floats := [dtype for dtype in distinct if dtype.is_float]:
        return floats[0] if len(floats) == 1 else F32
    lowest = min(dtype.lowest for dtype in distinct)
    highest = max(dtype.highest for dtype in distinct)
    fitting = [dtype for dtype in BITS if dtype.lowest <= lowest and highest <= dtype.highest]
    return min(fitting, key=lambda dtype: dtype.bits, default=U64)
