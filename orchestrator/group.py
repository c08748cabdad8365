"""Several chips, and the windows through which their kernels reach each other."""

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from orchestrator.call_site import CallSite, caller
from orchestrator.connection import Connection
from orchestrator.layout import checked_dtype, checked_shape
from orchestrator.tensor import Tensor
from runtime.board import BUFFER_INDEX_BITS
from runtime.records import CACHE_LINE, round_up

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from orchestrator.device import Device


class Group(Sequence["Device"]):
    """Devices by rank. `Device.group` makes one."""

    def __init__(self, devices: list["Device"], windows: "Windows") -> None:
        self._devices, self._windows = devices, windows

    @overload
    def __getitem__(self, rank: int) -> "Device": ...
    @overload
    def __getitem__(self, rank: slice) -> Sequence["Device"]: ...
    def __getitem__(self, rank: Any) -> Any:
        return self._devices[rank]

    def __len__(self) -> int:
        return len(self._devices)

    def window(self, shape: int | Sequence[int], dtype: "DTypeLike" = "float32") -> list[Tensor]:
        """A zeroed tensor for each rank. In a kernel, `pl.peer` gives another rank's."""
        return self._windows.make(self._devices, shape, dtype, caller())

    def wait(self) -> None:
        """Wait for every rank, then raise the first error of the lowest rank that has one."""
        for device in self._devices:
            device._drain()
        for device in self._devices:
            device.wait()

    def __repr__(self) -> str:
        return f"<Group of {len(self)} devices>"


class _Window(NamedTuple):
    memory: Tensor  # of rank 0, with every rank's part
    connections: list[Connection]
    parts: list["weakref.ref[Any]"]
    free_at: list[int]  # for each rank, once the program has dropped every part


class Windows:
    """Keeps a window's memory for as long as any rank's tasks may use it."""

    def __init__(self) -> None:
        self._windows: dict[int, _Window] = {}  # by their memory's key
        self._dropped: list[int] = []  # those that have lost a part, so no search covers them all

    def make(self, devices: list["Device"], shape: Any, dtype: Any, site: CallSite) -> list[Tensor]:
        leader = devices[0]._transfers
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
        self._release_unused()
        stride = round_up(math.prod(shape) * dtype.itemsize, CACHE_LINE)
        memory = leader.zeros((len(devices), stride // dtype.itemsize), dtype, site)
        parts = []
        for rank, device in enumerate(devices):
            board = device._connection.board
            offset = board.leader_offset + memory._allocation.block.offset + rank * stride
            parts.append(device._transfers.view_of(offset, shape, dtype, site))
            buffer = board.buffers[parts[-1]._allocation.block.buffer]
            buffer.window_serial = memory._allocation.key >> BUFFER_INDEX_BITS
            board.has_windows = True
            buffer.peer_rank, buffer.peer_count, buffer.peer_stride = rank, len(devices), stride
        connections = [device._connection for device in devices]
        key, dropped = memory._key, self._dropped
        references = [
            weakref.ref(part._allocation, lambda _: dropped.append(key)) for part in parts
        ]
        self._windows[key] = _Window(memory, connections, references, [])
        return parts

    def _release_unused(self) -> None:
        keys = self._dropped[:]
        del self._dropped[: len(keys)]  # the collector may add more at any time
        for key in set(keys):
            window = self._windows.get(key)
            if window and not any(part() for part in window.parts):
                if _in_use(window):
                    self._dropped.append(key)
                else:
                    self._windows.pop(key, None)


def _in_use(window: _Window) -> bool:
    if not window.free_at:
        window.free_at.extend(connection.state.submitted for connection in window.connections)
    return any(
        connection.state.open and connection.retired() < free_at
        for connection, free_at in zip(window.connections, window.free_at, strict=True)
    )
