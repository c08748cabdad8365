"""What a request for a tensor comes to, once its shape and dtype have been checked."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.dtypes import DTYPE_CODES, as_dtype, dtype_code
from runtime.errors import invalid_args
from runtime.limits import MAX_ELEMENTS, MAX_RANK

_MOST_REMEMBERED = 4096
_dtypes: dict[Any, np.dtype] = {}
_layouts: dict[tuple[Any, Any], "Layout"] = {}


@dataclass(slots=True)
class Layout:
    shape: tuple[int, ...]
    dtype: np.dtype
    elements: int
    size: int  # in bytes, and at least 1
    described: tuple[int, int, int, int]  # a `Buffer`'s elements, pitch, dtype and item_shift
    request: tuple[Any, Any]  # as the program wrote it, but never a list or array, which may change


def layout_of(shape: Any, dtype: Any) -> Layout:
    """Remembered, since programs ask for the same few again and again."""
    try:
        layout = _layouts[shape, dtype]
        if type(shape) is int or type(sum(shape)) is int:  # to a dict, 2.0 is 2
            return layout
    except (KeyError, TypeError):
        pass
    extents, checked = checked_shape(shape), checked_dtype(dtype)
    elements, pitch = math.prod(extents), extents[-1] if extents else 1
    described = elements, pitch, dtype_code(checked), checked.itemsize.bit_length() - 1
    request = shape if type(shape) is int else extents, dtype
    layout = Layout(
        extents, checked, elements, elements * checked.itemsize or 1, described, request
    )
    if len(_layouts) >= _MOST_REMEMBERED:
        _layouts.clear()
    _layouts[request] = layout
    return layout


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise invalid_args(f"a shape is a tuple of whole numbers, not {shape!r}") from None
    if len(extents) > MAX_RANK:
        raise invalid_args(f"a tensor has at most {MAX_RANK} dimensions, not shape {extents}")
    if extents and min(extents) < 0:
        raise invalid_args(f"a shape cannot have a negative extent: {extents}")
    if 0 in extents and math.prod(filter(None, extents)) > MAX_ELEMENTS:
        raise invalid_args(f"the extents of shape {extents} are too large")
    return extents


def checked_dtype(description: Any) -> np.dtype:
    try:
        return _dtypes[description]
    except (KeyError, TypeError):
        pass
    try:
        name = as_dtype(description).name
    except (TypeError, ValueError, SyntaxError) as error:
        raise invalid_args(f"{description!r} is not a dtype: {error}") from None
    if name not in DTYPE_CODES:
        raise invalid_args(
            f"the chip has no {name}; name a type, as in `dev.tensor(array, np.float32)`. "
            f"Tensors hold {', '.join(DTYPE_CODES)}."
        )
    dtype = _dtypes[description] = as_dtype(name)  # by name, for native byte order
    return dtype
