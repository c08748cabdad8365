"""Tensors: views of GM. Each wraps a numpy view of the same bytes, so indexing is numpy's own."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.call_site import caller
from orchestrator.dlpack import CPU_DEVICE, to_dlpack
from orchestrator.storage import Allocation
from runtime.errors import UsageError, invalid_args
from runtime.limits import MAX_RANK

_new = object.__new__


class Tensor:
    """A strided view of a buffer in GM. `Device` makes tensors, and indexing makes views."""

    # Native code reads `_view` and `_key`. The key is the allocation's, one lookup nearer.
    __slots__ = ("_allocation", "_key", "_view")

    def __init__(self, view: np.ndarray, allocation: Allocation) -> None:
        self._view, self._allocation, self._key = view, allocation, allocation.key

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def T(self) -> "Tensor":
        return Tensor(self._view.T, self._allocation)

    def __getitem__(self, index: Any) -> "Tensor":
        """A view, by numpy's basic indexing with positive steps."""
        # Programs slice once or more for each task, so the common kinds skip every extra call.
        kind = type(index)
        if kind is int:
            index = (index, ...)  # or the last axis would give a number instead of a view
        elif kind is not slice or index.step is not None:
            index = _basic_index(index)
        try:
            view = self._view[index]
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise self._refusal("index", error) from None
        if view.ndim > MAX_RANK:
            raise _too_many_dimensions(view)
        tensor = _new(Tensor)
        tensor._view, tensor._allocation, tensor._key = view, self._allocation, self._key
        return tensor

    def __setitem__(self, index: Any, value: Any) -> None:
        raise invalid_args("the host writes a tensor with `t[...].copy_from(array)`, which waits")

    def reshape(self, *shape: Any) -> "Tensor":
        """A view with another shape. Where numpy would have to copy, this is an error."""
        try:
            view = self._view.reshape(*shape, copy=False)
        except (TypeError, ValueError) as error:
            raise self._refusal("reshape", error) from None
        if view.ndim > MAX_RANK:
            raise _too_many_dimensions(view)
        return Tensor(view, self._allocation)

    def transpose(self, *axes: Any) -> "Tensor":
        """A view with its axes in this order, by default reversed."""
        try:
            return Tensor(self._view.transpose(*axes), self._allocation)
        except (TypeError, ValueError) as error:
            raise self._refusal("transpose", error) from None

    def numpy(self) -> np.ndarray:
        """A copy, once the tasks that write this view have finished."""
        return self._allocation.transfers.read(self, caller())

    def item(self) -> Any:
        """The only element as a Python number, once the tasks that write it have finished."""
        if self.size != 1:
            raise invalid_args(f"`item` needs a tensor of one element, not of shape {self.shape}")
        return self._allocation.transfers.read(self, caller()).item()

    def copy_from(self, array: ArrayLike) -> None:
        """Overwrite the view, once the tasks that read or write it have finished."""
        self._allocation.transfers.write(self, array, caller())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor in GM can only be copied to numpy")
        return np.asarray(self._allocation.transfers.read(self, caller()), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **_: Any) -> object:
        """Always a copy: memory that tasks may change must not be shared."""
        if copy is False:
            raise BufferError("a tensor in GM can only be exported as a copy")
        return to_dlpack(self._allocation.transfers.read(self, caller()))

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise invalid_args("a tensor has no truth value on the host; read it with `.item()`")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):  # or `while flag[0] != 1` would never end
            raise invalid_args("a tensor is not a number on the host; read it with `.item()`")
        return NotImplemented

    __hash__ = object.__hash__

    def __reduce__(self) -> Any:
        raise invalid_args("a tensor cannot be copied or pickled; its `.numpy()` can")

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def _refusal(self, action: str, error: Exception) -> UsageError:
        return invalid_args(f"cannot {action} a tensor of shape {self.shape} as a view: {error}")


def _basic_index(index: Any) -> tuple[Any, ...]:
    parts = index if type(index) is tuple else (index,)
    ending: tuple[Any, ...] = (...,)
    for part in parts:
        kind = type(part)
        if kind is slice:
            if part.step is not None and _is_backward(part.step):
                raise invalid_args(f"a view's steps must be positive, not {part.step}")
        elif part is ...:
            ending = ()
        elif not (kind is int or part is None or isinstance(part, np.integer)):
            raise invalid_args(
                f"a view is indexed by integers, slices, `...` and None, not by a {kind.__name__}"
            )
    return parts + ending


def _is_backward(step: Any) -> bool:
    try:
        return operator.index(step) < 1
    except TypeError:
        return False  # numpy refuses it


def _too_many_dimensions(view: np.ndarray) -> UsageError:
    return invalid_args(f"a tensor has at most {MAX_RANK} dimensions, not shape {view.shape}")
