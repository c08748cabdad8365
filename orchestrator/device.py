"""`Device`: one simulated chip."""

import os
from dataclasses import dataclass, replace
from sys import _getframe
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from orchestrator.call_site import caller
from orchestrator.connection import Connection
from orchestrator.diagnosis import Diagnosis
from orchestrator.jobs.inside import default_id, require_held
from orchestrator.launch.launcher import Launcher, Task
from orchestrator.storage import Scope, Storage
from orchestrator.tensor import Tensor
from orchestrator.transfer import Transfers
from runtime.settings import Chip, Settings, load_settings

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from numpy.typing import ArrayLike, DTypeLike

    from aicore_sim.lang import Kernel

    Shape = int | Sequence[int]

_ASYNC_STEP_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A snapshot of a device."""

    tasks: int  # submitted
    unretired: int  # from the oldest unfinished task to the newest
    failures: int
    edges: int  # that the AICPU added between unfinished tasks, as of the last retirement
    gm_bytes: int  # in use, or waiting for a task that may use them
    scope_depth: int
    scope_bytes: int  # in temporaries of the scopes that are still open, the root's included
    aicpu_pid: int  # each pid is 0 until the process has started
    worker_pids: tuple[int, ...]


class Device:
    """A simulated chip: an AICPU process, AICore worker processes, and their global memory.

    Results equal those of running the submitted tasks one by one. `docs/settings.md` lists the
    settings; a keyword beats the `config` file, which beats the platform's profile.
    """

    def __init__(
        self, platform: str = "a5", *, config: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        self.settings: Settings = load_settings(platform, config, default_id(), **settings)
        require_held(self.settings.id)
        self.chip: Chip = self.settings.chip
        self._connection = connection = Connection(self.settings)
        self._storage = Storage(connection)
        self._launcher = Launcher(connection)
        self._enqueue = self._launcher.enqueue
        self._diagnosis = Diagnosis(connection, self._launcher)
        self._transfers = Transfers(connection, self._storage, self._launcher, self._diagnosis)
        self._report_to_job()

    def _report_to_job(self) -> None:
        if job_id := os.environ.get("TASKQUEUE_TASK_ID"):
            from orchestrator.jobs.overrun import report_on_overrun

            report_on_overrun(self, job_id)

    def _reassign(self, settings: Settings) -> bool:
        """For a pool's spare: become a job's device, if the settings differ in their id at most."""
        if replace(self.settings, id=settings.id) != settings:
            return False
        require_held(settings.id)
        self.settings = self._connection.settings = settings
        self._report_to_job()
        return True

    def tensor(self, array: "ArrayLike") -> Tensor:
        """A copy in GM of a numpy array or a DLPack tensor."""
        return self._transfers.upload(array, caller())

    def zeros(self, shape: "Shape", dtype: "DTypeLike" = "float32") -> Tensor:
        return self._transfers.zeros(shape, dtype, caller())

    def empty(self, shape: "Shape", dtype: "DTypeLike" = "float32") -> Tensor:
        """A tensor whose elements must be written before they are read."""
        return self._transfers.unwritten(shape, dtype, caller(), temporary=False)

    def alloc(self, shape: "Shape", dtype: "DTypeLike" = "float32", fill: Any = None) -> Tensor:
        """A temporary of the current scope. Blocks while the scope's heap ring is full."""
        if fill is None:
            return self._transfers.unwritten(shape, dtype, caller(), temporary=True)
        return self._transfers.filled(shape, dtype, fill, caller())

    def scope(self) -> Scope:
        """A `with` block whose temporaries are reclaimed once it and its tasks have ended."""
        return Scope(self._storage, caller())

    def submit(
        self,
        kernel: "Kernel | None",
        *args: Any,
        blocks: int = 1,
        sync_start: bool = False,
        after: "Iterable[Task] | Task" = (),
    ) -> Task:
        """Queue `blocks` runs of the kernel, and return at once unless the ring is full.

        The task waits for earlier tasks whose tensors conflict with its own, and for those in
        `after`. With `sync_start`, all its blocks hold cores at once. A kernel of None only joins.
        """
        frame = _getframe(1)
        return self._enqueue(kernel, args, frame, blocks, sync_start, after) or (
            self._launcher.submit(kernel, args, frame, blocks, sync_start, after)
        )

    def wait(self) -> None:
        """Wait for every task so far, and raise the first error that has not been raised."""
        connection = self._connection
        connection.check_open()
        connection.wait_until(connection.state.submitted)
        self._after_draining()

    async def wait_async(self) -> None:
        """`wait`, without blocking the event loop."""
        import asyncio

        connection = self._connection
        connection.check_open()
        submitted = connection.state.submitted
        # In steps, so that a cancelled wait does not leave a thread blocked.
        while connection.retired() < submitted:
            await asyncio.to_thread(connection.wait_until, submitted, _ASYNC_STEP_SECONDS)
        self._after_draining()

    def _after_draining(self) -> None:
        self._storage.reclaim()
        self._diagnosis.raise_next()

    def running(self) -> list[str]:
        """A line for each busy core: its kernel, the line it has reached, and the submit's."""
        return self._diagnosis.running() if self._connection.state.open else []

    def statistics(self) -> Statistics:
        connection, board = self._connection, self._connection.board
        workers = range(board.workers if connection.state.open else 0)
        return Statistics(
            tasks=connection.state.submitted - self._launcher.host_accesses,
            unretired=connection.state.submitted - board.retired,
            failures=board.failure_count,
            edges=board.edge_count,
            gm_bytes=self._storage.used_bytes,
            scope_depth=self._storage.depth,
            scope_bytes=self._storage.scope_bytes,
            aicpu_pid=board.aicpu_pid,
            worker_pids=tuple(board.links[index].pid for index in workers),
        )

    @property
    def closed(self) -> bool:
        return not self._connection.state.open

    def close(self) -> None:
        """End the device's processes now, and free its memory. Unfinished tasks are dropped."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None and not self.closed:
                self.wait()
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Device {self.settings.id}: {self.chip.name}{', closed' * self.closed}>"
