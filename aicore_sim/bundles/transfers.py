"""Where a load or store reaches, in the arrays that stand for GM."""

from typing import NamedTuple

import numpy as np

from aicore_sim.bundles.registers import Registers
from aicore_sim.bundles.syntax import Address, Scalar

MAX_OUTPUT_BYTES = 256 << 20


class Transfer(NamedTuple):
    array: str
    offset: int
    stride: int
    shape: tuple[int, int]
    dtype: np.dtype

    @property
    def end(self) -> int:
        rows, columns = self.shape
        return self.offset + (rows - 1) * self.stride + columns * self.dtype.itemsize

    def view(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        raw, strides = (
            arrays[self.array].reshape(-1).view(np.uint8),
            (self.stride, self.dtype.itemsize),
        )
        return np.ndarray(self.shape, self.dtype, raw, self.offset, strides)


class IndexedTransfer(NamedTuple):
    """A gather or a scatter, whose places are only known once its tile of displacements is."""

    array: str
    offset: int
    dtype: np.dtype

    def elements(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return arrays[self.array].reshape(-1).view(self.dtype)

    def places(self, arrays: dict[str, np.ndarray], displacements: np.ndarray) -> np.ndarray:
        """Among `elements`. Raises ValueError with the rule that is broken."""
        size, room = self.dtype.itemsize, arrays[self.array].nbytes
        exact = displacements.astype(object) + self.offset
        wrong = (exact < 0) | (exact >= room) | (exact % size != 0)
        for row, column in np.argwhere(wrong):
            raise ValueError(
                f"the displacement at [{row}, {column}] leads to byte {exact[row, column]:,} of "
                f"`{self.array}`, which must be a multiple of {size} below {room:,}."
            )
        return exact.astype(np.intp) // size


def _array_at(
    registers: Registers, address: Scalar, dtype: np.dtype, stores: bool
) -> np.ndarray | None:
    """None for an output that no store has made yet."""
    if not isinstance(address, Address):
        raise ValueError("B.IOR's first register must hold an array's address, and holds a number.")
    name = address.array
    array, grows = registers.arrays.get(name), stores and name in registers.outputs
    if array is None and not grows:
        raise ValueError(
            f"no array is called `{name}`. Bind one with --{'store' if stores else 'load'}."
        )
    # Unsigned and untyped arrays are raw bits: `.npy` files have no name for the newer floats.
    if (
        array is not None
        and array.dtype != dtype
        and (array.itemsize != dtype.itemsize or array.dtype.kind not in "uVb")
    ):
        raise ValueError(f"the array `{name}` is {array.dtype}, and the header says {dtype}.")
    return array


def plan_indexed(
    registers: Registers, address: Scalar, dtype: np.dtype, stores: bool
) -> IndexedTransfer:
    """Raises ValueError with the rule that is broken."""
    array = _array_at(registers, address, dtype, stores)
    assert isinstance(address, Address)
    if array is None:
        raise ValueError(f"a scatter cannot make `{address.array}`. Give it a start with --load.")
    return IndexedTransfer(*address, dtype)


def plan_transfer(
    registers: Registers,
    address: Scalar,
    stride: Scalar,
    shape: tuple[int, int],
    dtype: np.dtype,
    stores: bool,
) -> Transfer:
    """Raises ValueError with the rule that is broken. A store creates or grows an output."""
    array = _array_at(registers, address, dtype, stores)
    assert isinstance(address, Address)
    name, size = address.array, dtype.itemsize
    grows = stores and name in registers.outputs
    row_bytes = shape[1] * size
    if stride == 0:
        stride = array.shape[-1] * size if array is not None and array.ndim > 1 else row_bytes
    if not isinstance(stride, int) or stride < 0 or stride % size or address.offset % size:
        raise ValueError(f"the offset and the stride are bytes, in multiples of {size}.")
    if shape[0] > 1 and stride < row_bytes:
        raise ValueError(f"rows of {row_bytes} bytes overlap when they are {stride} apart.")
    transfer = Transfer(name, address.offset, stride if shape[0] > 1 else row_bytes, shape, dtype)
    room = MAX_OUTPUT_BYTES if grows or array is None else array.nbytes
    if max(transfer.end, stride if grows else 0) > room:
        raise ValueError(f"this reaches byte {transfer.end:,} of `{name}`, past its {room:,}.")
    if array is None:
        array = np.zeros((0, stride // size), dtype)
    if transfer.end > array.nbytes:
        grown = np.zeros((-(-transfer.end // (array.shape[1] * size)), array.shape[1]), array.dtype)
        grown[: len(array)] = array
        registers.arrays[name] = grown
    return transfer
