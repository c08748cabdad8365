"""The element types of tensors, numbered as in simpler's tensor descriptor."""

import functools
from typing import Any

import numpy as np

# By name, because importing ml_dtypes takes longer than a whole small run. Only a program that
# uses one of its types should pay for that.
DTYPE_CODES = {
    "float32": 0,
    "float16": 1,
    "int32": 2,
    "int16": 3,
    "int8": 4,
    "uint8": 5,
    "bfloat16": 6,
    "int64": 7,
    "uint64": 8,
    "uint16": 9,
    "uint32": 10,
    "bool": 11,
    "float8_e4m3fn": 12,
    "float8_e5m2": 15,  # our number: simpler has none for it, and gives 13 and 14 to other types
}


def as_dtype(description: Any) -> np.dtype:
    """`np.dtype`, also for the names of ml_dtypes' types. Raises TypeError as that does."""
    if isinstance(description, str) and description.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (teaches numpy the names)
    dtype: np.dtype = np.dtype(description)
    return dtype


@functools.cache
def dtype_code(dtype: np.dtype) -> int:
    """Cached, because numpy takes microseconds to work out a dtype's name."""
    return DTYPE_CODES[dtype.name]
