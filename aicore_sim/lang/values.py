"""The types that kernels are annotated with. They inform editors; no instance ever exists."""

import enum
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np

from runtime.errors import UsageError

Const: TypeAlias = Annotated[Any, "a number, string, tuple or dtype, fixed at compile time"]
"""Annotates a parameter that is fixed at compile time: a number, string, dtype, None or tuple."""

# Kernels write typed numbers as numpy's, such as `np.uint32(x)`.
Integer: TypeAlias = int | np.integer
Scalar: TypeAlias = float | np.integer | np.floating
Extents: TypeAlias = Integer | tuple[Integer, ...]


class Pipe(enum.Enum):
    """The units of a core that work at the same time."""

    S = "scalar code"
    MTE2 = "loads from GM"
    MTE1 = "moves from L1 to L0"
    M = "matrix products"
    V = "vector operations"
    MTE3 = "stores to GM"
    FIX = "moves and stores of accumulators"
    ALL = "every pipe, for `pipe_barrier`"


class Tensor:
    """A view of global memory. Indexing gives an element, or a smaller view."""

    shape: tuple[int, ...]
    ndim: int
    size: int
    dtype: np.dtype
    T: "Tensor"

    if TYPE_CHECKING:

        def __len__(self) -> int: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


class In(Tensor):
    """A tensor that the kernel only reads."""


class Out(Tensor):
    """A tensor that the kernel only writes. What it leaves alone keeps its value."""


class InOut(Tensor):
    """A tensor that the kernel may read and write."""


class Tile:
    """A 2-D value on the chip, with a static shape and a valid top-left region."""

    shape: tuple[int, int]
    valid: tuple[int, int]
    dtype: np.dtype
    T: "Tile"

    if TYPE_CHECKING:

        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...  # if it is part of a buffer
        def __neg__(self) -> "Tile": ...
        def __add__(self, other: "Tile | Scalar") -> "Tile": ...
        def __eq__(self, other: "Tile | Scalar") -> "Tile": ...  # type: ignore[override]
        def __ne__(self, other: "Tile | Scalar") -> "Tile": ...  # type: ignore[override]

        __invert__ = __abs__ = __pos__ = __neg__
        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __matmul__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rpow__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__


def outside_kernel(name: str) -> UsageError:
    return UsageError(
        "compile",
        f"`{name}` was used from plain Python, but it works only inside a function marked "
        "`@pl.kernel`, `@pl.simt` or `@pl.func`.",
    )
