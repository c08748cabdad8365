"""`dev.record()`: submissions are written down instead of run."""

import ctypes
from collections import deque
from types import TracebackType
from typing import Any

import numpy as np

from orchestrator.call_site import CallSite
from orchestrator.connection import new_serial
from orchestrator.graph import Argument, Graph
from orchestrator.host_code import builtin
from orchestrator.interrupts import Guarded, sure
from orchestrator.launch.launcher import Launcher, Task
from orchestrator.launch.variants import Command
from orchestrator.native.layouts import LaunchState
from orchestrator.storage import Scope, Storage
from orchestrator.tensor import Tensor
from orchestrator.transfer import Transfers
from runtime.board import MAX_SUBMISSION_BYTES, NEVER, Recording, Submission, TensorArgument
from runtime.errors import invalid_args
from runtime.heap import RecordedHeap

_HEADER_BYTES = ctypes.sizeof(Recording)


class Recorder(Guarded):
    """The `with` block that fills a `Graph`. It is a scope too."""

    def __init__(
        self,
        transfers: Transfers,
        storage: Storage,
        launcher: Launcher,
        discarded: "deque[Tensor]",
        site: CallSite,
    ) -> None:
        self._connection = connection = transfers.connection
        self._transfers, self._storage, self._launcher = transfers, storage, launcher
        self._discarded, self._site = discarded, site
        self._scope = Scope(storage, site)
        self._heap = RecordedHeap(least_spares=connection.settings.workers)
        self._graph = Graph(transfers, storage, launcher, discarded)
        self._records = np.zeros(4 * MAX_SUBMISSION_BYTES, np.uint8)
        self._arguments: list[Argument] = []
        self._task_count, self.entered = 0, False
        self.state = state = LaunchState.from_buffer_copy(connection.state)
        state.serial, state.recording, state.ring_mask = new_serial(), True, -1
        state.submitted, state.submitted_bytes = 0, _HEADER_BYTES
        state.diverted, state.task_limit, state.byte_limit = False, NEVER, NEVER
        self._enqueue = builtin("enqueue", ctypes.addressof(state))

    def __enter__(self) -> Graph:
        self.entered = True
        with self._connection.lock:
            if self._launcher.recording or self._storage.innermost().manual:
                raise invalid_args("`dev.record()` cannot be inside a recording or a manual scope")
            while self._discarded:
                self._launcher.command(Command.DISCARD, self._discarded.popleft())
            self._scope.__enter__()
            self._launcher.recording = self
            self._storage.recorded = self._scope.recorded = self._heap
            self._connection.state.diverted = True
        return self._graph

    @sure
    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._launcher.recording is self:
            self._connection.state.diverted = False
            self._launcher.recording = self._storage.recorded = None
        self._scope.__exit__(kind, error, traceback)
        if error is None:
            Recording.from_buffer(self._records.data).task_count = self.state.submitted
            records = self._transfers.upload(
                self._records[: self.state.submitted_bytes], self._site
            )
            self._graph._complete(records, self._arguments, self._heap, self._task_count)
        self.guard = None

    def write(self, call: tuple[Any, ...]) -> Task | None:
        self._storage.require_recorder()
        state, start = self.state, self.state.submitted_bytes
        if start + MAX_SUBMISSION_BYTES > len(self._records):
            self._records = np.concatenate([self._records, np.zeros_like(self._records)])
        state.ring = self._records.ctypes.data
        state.open_manual_scopes = self._connection.state.open_manual_scopes
        task: Task | None = self._enqueue(*call)
        if task is False:
            raise self._connection.lost_error()
        if task:
            kernel, args, *_, when, _ = call
            self._task_count += not isinstance(kernel, Command)
            offset = start + ctypes.sizeof(Submission)
            for tensor in (value for value in (*args, when) if type(value) is Tensor):
                written = TensorArgument.from_buffer_copy(self._records.data, offset)
                if not self._heap.owns(written.buffer):
                    self._arguments.append(Argument(tensor, offset, written.origin, written.access))
                offset += ctypes.sizeof(TensorArgument)
        return task
