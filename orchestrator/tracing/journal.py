"""Keeping a device's journal: native code copies the submissions, and this notes the rest."""

import contextlib
import ctypes
import math
import mmap
from array import array
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from orchestrator.call_site import CallSite
from orchestrator.native.layouts import LaunchState
from runtime import journal as layouts
from runtime.board import MAX_SUBMISSION_BYTES, Board
from runtime.errors import UsageError
from runtime.global_memory import HUGE_PAGE
from runtime.libc import MAP_NORESERVE
from runtime.limits import MAX_BUFFERS

if TYPE_CHECKING:
    from orchestrator.storage import Allocation, Storage

_BYTES_PER_TASK = 1024  # on average; that is 17 tensors
_SAMPLES_PER_TASK = 4
# A sample of memory use costs half as much as a small allocation, so a long run takes fewer.
_EXACT_SAMPLES, _BYTES_PER_LATER_SAMPLE = 4096, 64 << 10


class Description(NamedTuple):
    """What the allocations of one line of the program may have in common."""

    site: CallSite
    shape: tuple[int, ...]
    dtype: np.dtype
    temporary: bool


class Journal:
    """Holds the first `limit` tasks. Its pages cost nothing until they are filled."""

    def __init__(self, state: LaunchState, limit: int, timed: bool) -> None:
        assert not state.submitted
        self._state = state
        self.record = record = layouts.Journal(task_limit=limit, timed=timed)
        record.byte_limit = limit * _BYTES_PER_TASK + MAX_SUBMISSION_BYTES
        self._parts: dict[str, np.ndarray] = {}
        self._reserve("board", np.uint8, ctypes.sizeof(Board))
        self.records = self._reserve("records", np.uint8, record.byte_limit)
        self._reserve("handles", np.int32, layouts.HANDLES_PER_TASK * limit)
        self._tasks = self._reserve("tasks", layouts.JournalTask, limit)
        self._descriptions = self._reserve("descriptions", np.int32, MAX_BUFFERS)
        self._live_descriptions = self._reserve("live_descriptions", np.int32, MAX_BUFFERS).data
        self._reserve("tenants", layouts.Tenant, MAX_BUFFERS)
        self.descriptions: list[Description] = []
        self._description_numbers: dict[tuple[Any, ...], int] = {}
        self.sites: dict[int, CallSite] = {}  # of host accesses and replays, by the device's id
        self.waits = array("q")  # the tasks that each waited for, and its start and end
        self.memory = array("q")  # a time, the scope depth, its heap ring's bytes, and all of GM's
        self._sample_count, self._sample_limit = 0, _SAMPLES_PER_TASK * limit
        self._bytes_to_next_sample = 0 if timed else math.inf
        self.samples_dropped = False
        self.started_ns = monotonic_ns()
        state.journal = ctypes.addressof(record)  # type: ignore[assignment]

    def _reserve(self, field: str, item: Any, count: int) -> np.ndarray:
        dtype = np.dtype(item)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        try:
            pages = mmap.mmap(-1, count * dtype.itemsize, flags)
        except OSError as error:
            raise UsageError(
                "out-of-memory",
                f"no room for a journal of {self.record.task_limit:,} tasks: {error}. Raise this "
                "process's limits (`ulimit -a`), or lower `trace_tasks`.",
            ) from None
        if len(pages) > HUGE_PAGE:  # a long run fills huge pages far sooner, and a short one none
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE, HUGE_PAGE)
        part = self._parts[field] = np.frombuffer(pages, dtype)
        setattr(self.record, field, part.ctypes.data)
        return part

    @property
    def tasks(self) -> np.ndarray:
        return self._tasks[: self.record.task_count]

    @property
    def tensor_descriptions(self) -> np.ndarray:
        return self._descriptions[: self.record.buffer_count]

    def note_allocation(
        self, allocation: "Allocation", shape: tuple[int, ...], dtype: np.dtype, storage: "Storage"
    ) -> None:
        if self.record.full:
            return
        site, temporary = allocation.site, allocation.scope is not None
        key = id(site[0]), site[1], shape, dtype, temporary  # hashing the code itself is slow
        if (number := self._description_numbers.get(key)) is None:
            number = self._description_numbers[key] = len(self.descriptions)
            self.descriptions.append(Description(site, shape, dtype, temporary))
        block = allocation.block
        self._live_descriptions[block.buffer] = number
        self._bytes_to_next_sample -= block.size
        if self._bytes_to_next_sample <= 0:
            self._sample(storage)

    def _sample(self, storage: "Storage") -> None:
        if self._sample_count == self._sample_limit:
            self.samples_dropped, self._bytes_to_next_sample = True, math.inf
            return
        self.memory.extend((monotonic_ns(), *storage.usage()))
        self._sample_count += 1
        self._bytes_to_next_sample = _BYTES_PER_LATER_SAMPLE * (
            self._sample_count >= _EXACT_SAMPLES
        )

    def note_site(self, task: int, site: CallSite) -> None:
        if not self.record.full:
            self.sites[task] = site

    def note_wait(self, submitted: int, started_ns: int) -> None:
        """The host has waited for every task below `submitted`, from then until now."""
        is_news = submitted > (self.waits[-3] if self.waits else 0)
        if is_news and submitted == self._state.submitted and not self.record.full:
            self.waits.extend((submitted, started_ns, monotonic_ns()))
