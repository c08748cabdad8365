"""Making tensors, and moving their data between the host and GM."""

import functools
from typing import Any

import numpy as np

from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.diagnosis import Diagnosis
from orchestrator.dlpack import from_dlpack
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.variants import Command
from orchestrator.layout import Layout, checked_dtype, layout_of
from orchestrator.spares import LARGEST_SPARE, Spare
from orchestrator.storage import Allocation, Storage
from orchestrator.tensor import Tensor
from runtime.board import RENEW_FILLED, RENEW_UNCHECKED, RENEW_UNWRITTEN
from runtime.errors import UsageError, invalid_args
from runtime.global_memory import EAGER_BYTES, HUGE_PAGE
from runtime.limits import MAX_ELEMENTS
from runtime.shadow_states import UNWRITTEN, WIDE_MARK, WRITTEN

_SMALL_BYTES = 8 << 10
_new = object.__new__  # half the cost of `Tensor(view, allocation)`


class Transfers:
    def __init__(
        self, connection: Connection, storage: Storage, launcher: Launcher, diagnosis: Diagnosis
    ) -> None:
        self.connection, self._storage = connection, storage
        self._launcher, self._diagnosis = launcher, diagnosis
        self._memory, self._board = connection.memory, connection.board
        self._gm = np.frombuffer(memoryview(connection.memory.bytes), np.uint8)
        self._gm_bytes = self._gm.data

    def upload(self, source: Any, site: CallSite, dtype: Any = None) -> Tensor:
        array = as_array(source, None if dtype is None else checked_dtype(dtype))
        dtype = array.dtype if dtype is None else dtype
        tensor = self._create(layout_of(array.shape, dtype), site, temporary=False)
        self._copy(tensor, array)
        return tensor

    def zeros(self, shape: Any, dtype: Any, site: CallSite) -> Tensor:
        layout = layout_of(shape, dtype)
        tensor = self._create(layout, site, temporary=False)
        offset = tensor._allocation.block.offset
        if layout.size <= _SMALL_BYTES:  # which spares a call through ctypes
            self._gm_bytes[offset : offset + layout.size] = bytes(layout.size)
        else:
            self._memory.zero(offset, layout.size)
        return tensor

    def filled(self, shape: Any, dtype: Any, fill: Any, site: CallSite) -> Tensor:
        is_plain = type(fill) is int or (type(fill) is float and fill != 0)
        value = (_number_as_array if is_plain else as_array)(fill, checked_dtype(dtype))
        if value.ndim:
            raise invalid_args(f"`fill` must be one number, not of shape {value.shape}")
        if self._launcher.recording:
            tensor = self._create(layout_of(shape, dtype), site, temporary=True)
            word = np.full(8 // tensor.dtype.itemsize, value, tensor.dtype).view(np.int64).item()
            self._launcher.command(Command.RENEW, tensor, RENEW_FILLED, word)
        else:
            tensor = self.temporary(shape, dtype, site)
            tensor._view[...] = value
            self._board.buffers[tensor._allocation.block.buffer].tracked = False
        return tensor

    def temporary(self, shape: Any, dtype: Any, site: CallSite) -> Tensor:
        """An unwritten one."""
        if reused := self._storage.reuse_temporary((shape, dtype)):
            allocation, view = reused
            allocation.site, allocation.transfers = site, self
            if journal := self.connection.journal:
                journal.note_allocation(allocation, view.shape, view.dtype, self._storage)
            tensor = _new(Tensor)
            tensor._view, tensor._allocation, tensor._key = view, allocation, allocation.key
            return tensor
        layout = layout_of(shape, dtype)
        tensor = self.unwritten(layout, site, temporary=True)
        block, scope = tensor._allocation.block, tensor._allocation.scope
        reclaimable = scope and scope.depth and not scope.recorded
        if reclaimable and block.size <= LARGEST_SPARE and layout.elements:
            self._storage.spares.adopt(Spare(layout.request, block, tensor._view))
        return tensor

    def unwritten(self, layout: Layout, site: CallSite, *, temporary: bool) -> Tensor:
        tensor = self._create(layout, site, temporary=temporary)
        checked = self.connection.settings.checks == "all"
        if temporary and self._launcher.recording:
            contents = RENEW_UNWRITTEN if checked else RENEW_UNCHECKED
            self._launcher.command(Command.RENEW, tensor, contents, 0)
        elif layout.size < HUGE_PAGE:
            self._storage.renew(tensor._key)
        elif checked:
            buffer = self._board.buffers[tensor._allocation.block.buffer]
            self._memory.zero(buffer.offset + self._board.shadow_distance, buffer.elements)
            buffer.tracked, buffer.unwritten = True, buffer.elements
        return tensor

    def view_of(
        self, offset: int, shape: tuple[int, ...], dtype: np.dtype, site: CallSite
    ) -> Tensor:
        """A tensor over memory that something else owns."""
        layout = layout_of(shape, dtype)
        return self._tensor_of(self._storage.new_view_of(offset, layout), layout, site)

    def read(self, tensor: Tensor, site: CallSite) -> np.ndarray:
        self._diagnosis.races.await_access(self._diagnosis, tensor, Command.HOST_READ, site)
        self.connection.show_prints()
        try:
            self._check_readable(tensor, site)
            if self._board.has_windows:
                return self._diagnosis.races.checked_read(self._diagnosis, tensor, site)
            return tensor._view.copy()
        finally:
            self.connection.check_open()  # closing it, from another thread, zeroes the memory

    def _check_readable(self, tensor: Tensor, site: CallSite) -> None:
        shadow = self._shadow(tensor)
        if shadow is not None and shadow.size:
            highest = int(shadow.max())
            while highest == WIDE_MARK:
                if mark := self._launcher.find_mark(tensor, site):
                    raise self._diagnosis.lost_data(mark, site)
                highest = int(shadow.max()) if self._shadow(tensor) is not None else WRITTEN
            if highest > WRITTEN:
                raise self._diagnosis.lost_data(highest, site)
            if shadow.min() == UNWRITTEN and self.connection.settings.checks == "all":
                raise _uninitialized(tensor, shadow, site)

    def write(self, tensor: Tensor, source: Any, site: CallSite) -> None:
        array = as_array(source, tensor.dtype)
        if array.ndim and array.shape != tensor.shape:
            raise invalid_args(f"cannot copy shape {array.shape} into a tensor of {tensor.shape}")
        self._diagnosis.races.await_access(self._diagnosis, tensor, Command.HOST_WRITE, site)
        if self._board.has_windows:
            self._diagnosis.races.check_write(self._diagnosis, tensor, site)
        self._copy(tensor, array)
        buffer = self._board.buffers[tensor._allocation.block.buffer]
        if tensor.size == buffer.elements:
            buffer.tracked = buffer.marked = False
        elif (shadow := self._shadow(tensor)) is not None:
            shadow[...] = WRITTEN

    def _copy(self, tensor: Tensor, array: np.ndarray) -> None:
        block = tensor._allocation.block
        if block.size > EAGER_BYTES and tensor._view.nbytes >= block.size // 2:
            self._memory.prefault(block.offset, block.size)
        tensor._view[...] = array

    def _create(self, layout: Layout, site: CallSite, *, temporary: bool) -> Tensor:
        if layout.elements > MAX_ELEMENTS and layout.size <= self.connection.settings.gm_bytes:
            raise invalid_args(
                f"a tensor has at most {MAX_ELEMENTS:,} elements, not shape {layout.shape}"
            )
        if temporary:
            return self._tensor_of(self._storage.new_temporary(layout, site), layout, site)
        return self._tensor_of(self._storage.new_tensor(layout), layout, site)

    def _tensor_of(self, allocation: Allocation, layout: Layout, site: CallSite) -> Tensor:
        allocation.site, allocation.transfers = site, self
        if journal := self.connection.journal:
            journal.note_allocation(allocation, layout.shape, layout.dtype, self._storage)
        tensor = _new(Tensor)
        tensor._view = np.ndarray(layout.shape, layout.dtype, self._gm, allocation.block.offset)
        tensor._allocation, tensor._key = allocation, allocation.key
        return tensor

    def _shadow(self, tensor: Tensor) -> np.ndarray | None:
        """The shadow bytes of the view's elements, if the buffer has any."""
        view, buffer = tensor._view, self._board.buffers[tensor._allocation.block.buffer]
        if not (buffer.tracked or buffer.marked) or not view.size:
            return None
        origin = (view.ctypes.data - self._memory.address - buffer.offset) // view.itemsize
        offset = buffer.offset + self._board.shadow_distance + origin
        strides = [stride // view.itemsize for stride in view.strides]
        return np.ndarray(view.shape, np.uint8, self._gm, offset, strides)


def as_array(source: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """The source as an array. With a `dtype`, one whose values that type can take."""
    try:
        if not isinstance(source, np.ndarray) and hasattr(source, "__dlpack__"):
            source = from_dlpack(source)
        array = np.asarray(source)
        if dtype is None or np.can_cast(array.dtype, dtype):
            return array
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            # Rounding to a float type is expected. Wrapping, truncating or overflowing is not.
            if dtype.kind in "iub":
                kept = converted == array
            else:
                kept = np.isfinite(converted) == np.isfinite(array)
                kept &= np.isnan(converted) == np.isnan(array)  # float8_e4m3fn has no infinity
        if array.dtype.kind == "c" or not kept.all():
            raise ValueError(f"its {array.dtype} values do not all fit in {dtype}")
        return converted
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise invalid_args(f"cannot copy from this {type(source).__name__}: {error}") from None


# Checking that a number fits takes far longer than an `alloc`. A cache would take -0.0 for 0.0.
_number_as_array = functools.lru_cache(256, typed=True)(as_array)


def _uninitialized(tensor: Tensor, shadow: np.ndarray, site: CallSite) -> UsageError:
    first = [int(index) for index in np.unravel_index(shadow.argmin(), shadow.shape)]
    count = shadow.size - np.count_nonzero(shadow)
    return UsageError(
        "uninitialized",
        f"nothing has written {count:,} of the {shadow.size:,} elements being read, the first "
        f"being {first} of shape {tensor.shape}. Write them first, read only the written part, or "
        "start from `dev.zeros`.\n"
        f"{source_of(tensor._allocation.site).quoted('allocated at')}\n"
        f"{source_of(site).quoted('read at')}",
    )
