"""`Device`: one simulated chip."""

import numbers
import os
import time
import weakref
from collections import deque
from dataclasses import dataclass, replace
from sys import _getframe
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from orchestrator.activity import describe_activity, note_activity
from orchestrator.call_site import caller
from orchestrator.connection import NAP_SECONDS, Connection
from orchestrator.deadlock import DeadlockWatch
from orchestrator.diagnosis import Diagnosis
from orchestrator.group import Group, Windows
from orchestrator.jobs.inside import default_id, ids_for_group, require_held
from orchestrator.launch.launcher import Launcher, Task
from orchestrator.layout import layout_of
from orchestrator.races import RaceWatch
from orchestrator.storage import Scope, Storage
from orchestrator.tensor import Tensor
from orchestrator.transfer import Transfers
from runtime.errors import invalid_args
from runtime.limits import MAX_RANKS
from runtime.settings import Chip, Settings, load_settings

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import SupportsIndex

    from numpy.typing import ArrayLike, DTypeLike

    from aicore_sim.lang import Kernel
    from orchestrator.recording import Recorder
    from orchestrator.tracing.tracer import Tracer

    Shape = SupportsIndex | Sequence[SupportsIndex]

_UNKNOWN_KEYWORD = "Device.submit() got an unexpected keyword argument"
_POSITIONAL = (
    "A kernel's arguments are given by position. The keywords of `submit` are `blocks`, `threads`, "
    "`sync_start`, `after` and `when`."
)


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
    peers: tuple["Statistics", ...]  # of the devices that `group` has opened
    aicpu_pid: int | None  # each pid is None until the process has started
    worker_pids: tuple[int | None, ...]


class Device:
    """A simulated chip: an AICPU process, AICore worker processes, and their global memory.

    Results equal those of running the submitted tasks one by one. `docs/settings.md` lists the
    settings; a keyword beats the `config` file, which beats the platform's profile.
    """

    def __init__(
        self, platform: str = "a5", *, config: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        self._open(load_settings(platform, config, default_id(), **settings))

    def _open(self, settings: Settings, leader: "Device | None" = None, rank: int = 0) -> None:
        require_held(settings.id)
        self._tracer: Tracer | None = leader._tracer if leader else None
        if settings.trace and not leader:
            from orchestrator.tracing import tracer

            self._tracer = tracer.Tracer(settings.trace)
        self.settings: Settings = settings
        self.chip: Chip = settings.chip
        self._connection: Connection = Connection(
            settings, leader._connection if leader else None, rank
        )
        connection = self._connection
        connection.on_interrupt = weakref.WeakMethod(self._note_ending)
        self._peers: list[Device] = []  # of ranks 1 and up
        self._windows = Windows()
        self._discarded_graphs: deque[Tensor] = deque()
        self._storage = Storage(connection)
        self._launcher = Launcher(connection)
        self._enqueue = self._launcher.enqueue
        watch = leader._diagnosis.watch if leader else DeadlockWatch()
        races = leader._diagnosis.races if leader else RaceWatch()
        self._diagnosis: Diagnosis = Diagnosis(connection, self._launcher, watch, races)
        self._transfers = Transfers(connection, self._storage, self._launcher, self._diagnosis)
        if self._tracer or (leader and leader._connection.journal):
            self._keep_journal()
        if self._tracer:
            self._tracer.watch(self._diagnosis)
            # For a device that is never closed. At exit, the newest finaliser runs first.
            weakref.finalize(leader or self, self._tracer.finish)
        self._report_to_job()

    def _keep_journal(self) -> None:
        """Call it before anything is allocated or submitted."""
        from orchestrator.tracing.journal import Journal

        connection, settings = self._connection, self.settings
        if not connection.journal:
            connection.journal = Journal(connection.state, settings.trace_tasks, bool(self._tracer))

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

    def tensor(self, array: "ArrayLike", dtype: "DTypeLike | None" = None) -> Tensor:
        """A copy in GM of an array or a DLPack tensor. `dtype` converts as `copy_from` does."""
        return self._transfers.upload(array, caller(), dtype)

    def zeros(self, shape: "Shape", dtype: "DTypeLike" = "float32") -> Tensor:
        """A tensor of zeros."""
        return self._transfers.zeros(shape, dtype, caller())

    def empty(self, shape: "Shape", dtype: "DTypeLike" = "float32") -> Tensor:
        """A tensor whose elements must be written before they are read."""
        return self._transfers.unwritten(layout_of(shape, dtype), caller(), temporary=False)

    def alloc(self, shape: "Shape", dtype: "DTypeLike" = "float32", fill: Any = None) -> Tensor:
        """A temporary of the current scope. Blocks while the scope's heap ring is full."""
        frame = _getframe(1)  # as `caller` does, which would add a tenth
        if fill is None:
            return self._transfers.temporary(shape, dtype, (frame.f_code, frame.f_lasti))
        return self._transfers.filled(shape, dtype, fill, (frame.f_code, frame.f_lasti))

    def scope(self, *, manual: bool = False) -> Scope:
        """A `with` block whose temporaries are reclaimed once it and its tasks have ended.

        Among the tasks of a manual scope nothing is inferred: only `after` orders them.
        """
        frame = _getframe(1)  # `caller`, without its call
        return Scope(self._storage, (frame.f_code, frame.f_lasti), manual)

    def record(self) -> "Recorder":
        """`with dev.record() as graph:` notes the block's tasks for `graph.replay()` to run."""
        from orchestrator.recording import Recorder

        self._connection.check_open()
        return Recorder(
            self._transfers, self._storage, self._launcher, self._discarded_graphs, caller()
        )

    def group(self, ranks: int | None = None) -> Group:
        """This device and as many more as make `ranks`, with its settings. They close with it.

        Devices that an earlier call opened are used again. Without `ranks`, it is all of those.
        """
        self._connection.check_open()
        ranks = 1 + len(self._peers) if ranks is None else ranks
        if not isinstance(ranks, numbers.Integral) or not 1 <= ranks <= MAX_RANKS:
            raise invalid_args(f"a group has 1 to {MAX_RANKS} ranks, not {ranks!r}")
        if self._connection.leader:
            raise invalid_args("this device is already part of a group; ask its rank 0")
        for rank, peer in enumerate(self._peers[: ranks - 1], 1):
            if peer.closed:
                raise invalid_args(
                    f"rank {rank} of this device's group has been closed, and a rank cannot be "
                    "opened again. Open a new Device, and take its group."
                )
        ids = ids_for_group(self.settings.id, ranks)
        for rank in range(1 + len(self._peers), ranks):
            peer = Device.__new__(Device)
            peer._open(replace(self.settings, id=ids[rank]), self, rank)
            self._peers.append(peer)
        return Group([self, *self._peers[: ranks - 1]], self._windows)

    def submit(
        self,
        kernel: "Kernel | None",
        *args: Any,
        blocks: "Shape" = 1,
        threads: "Shape | None" = None,
        sync_start: bool = False,
        after: "Iterable[Task] | Task" = (),
        when: Tensor | None = None,
    ) -> Task:
        """Queue `blocks` runs of the kernel, and return at once unless the ring is full.

        The task waits for earlier tasks whose tensors conflict with its own, and for those in
        `after`. With `sync_start`, all its blocks hold cores at once. It is skipped if the one
        element of `when` is zero by then. A kernel of None only joins dependencies.
        A SIMT kernel also takes `threads`; that and its `blocks` may each have up to three extents.
        """
        frame = _getframe(1)
        return self._enqueue(kernel, args, frame, blocks, sync_start, after, when, threads) or (
            self._launcher.submit(kernel, args, frame, blocks, sync_start, after, when, threads)
        )

    def wait(self) -> None:
        """Wait for every task so far, and raise the first error that has not been raised."""
        self._drain()
        self._after_draining()

    def _drain(self) -> None:
        connection = self._connection
        connection.check_open()
        submitted = connection.state.submitted
        started = time.monotonic_ns() if connection.journal else 0
        connection.wait_until(submitted)
        if connection.journal:
            connection.journal.note_wait(submitted, started)
        self._diagnosis.races.after_draining(self._diagnosis)

    async def wait_async(self) -> None:
        """`wait`, without blocking the event loop."""
        import asyncio

        connection = self._connection
        connection.check_open()
        submitted, started = connection.state.submitted, time.monotonic()
        looked = started
        while connection.retired() < submitted:
            # Each sleep is a tenth of the time so far, which bounds both the delay and the cost.
            now = time.monotonic()
            try:
                await asyncio.sleep(min((now - started) / 10, NAP_SECONDS) * (now - started > 1e-3))
            except asyncio.CancelledError as cancelled:  # which is how Ctrl-C reaches a coroutine
                note_activity(cancelled, self._diagnosis)
                raise
            connection.check_alive()
            if now - looked >= NAP_SECONDS:
                looked = now
                connection.stalled(host_is_busy=len(asyncio.all_tasks()) > 1)
        if connection.journal:
            connection.journal.note_wait(submitted, int(started * 1e9))
        self._diagnosis.races.after_draining(self._diagnosis)
        self._after_draining()

    def _after_draining(self) -> None:
        self._connection.show_prints()
        self._storage.reclaim()
        self._diagnosis.raise_next()

    def running(self) -> list[str]:
        """A line for each busy core: its kernel, the line it has reached, and the submit's."""
        return self._diagnosis.running() if self._connection.state.open else []

    def activity(self) -> list[str]:
        """`running`, and then the tasks that wait, with what each awaits."""
        return describe_activity(self._diagnosis)

    def _note_ending(self, error: BaseException) -> None:
        """When this error ends a wait, or is about to close the device."""
        if isinstance(error, KeyboardInterrupt):
            note_activity(error, self._diagnosis)
        # `submit` could say this itself, but taking `**keywords` would add 20 ns to every task.
        is_keyword = isinstance(error, TypeError) and str(error).startswith(_UNKNOWN_KEYWORD)
        if is_keyword and _POSITIONAL not in getattr(error, "__notes__", ()):
            error.add_note(_POSITIONAL)
        if self._tracer:
            self._tracer.note_error(error)

    def statistics(self) -> Statistics:
        """A snapshot of the device's tasks, failures, memory and processes."""
        connection, board = self._connection, self._connection.board
        workers = range(board.workers if connection.state.open else 0)
        return Statistics(
            tasks=connection.state.submitted - self._launcher.uncounted,
            unretired=connection.state.submitted - board.retired,
            failures=board.failure_count,
            edges=board.edge_count,
            gm_bytes=self._storage.used_bytes,
            scope_depth=self._storage.innermost().depth,
            scope_bytes=self._storage.scope_bytes,
            peers=tuple(peer.statistics() for peer in self._peers),
            aicpu_pid=board.aicpu_pid or None,
            worker_pids=tuple(board.links[index].pid or None for index in workers),
        )

    @property
    def closed(self) -> bool:
        return not self._connection.state.open

    def close(self) -> None:
        """End the device's processes now, and free its memory. Unfinished tasks are dropped."""
        if self._tracer and not self.closed:
            self._tracer.observe(self._connection.rank)
        for peer in self._peers:
            peer.close()
        try:
            self._connection.show_prints(unfinished_too=True)
        finally:
            self._connection.close()
            if self._tracer and not self._connection.leader:
                self._tracer.finish()

    def _wait_with_peers(self) -> None:
        Group(
            [device for device in (self, *self._peers) if not device.closed], self._windows
        ).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
                self._wait_with_peers()
            else:
                self._note_ending(error)
        except BaseException as failure:
            self._note_ending(failure)
            raise
        finally:
            self.close()

    def __reduce__(self) -> Any:
        raise invalid_args("a device cannot be copied or pickled; open one in each process")

    def __repr__(self) -> str:
        return f"<Device {self.settings.id}: {self.chip.name}{', closed' * self.closed}>"
