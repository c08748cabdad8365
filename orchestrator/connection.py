"""The host's hold on a device: its memory, its processes, and waiting for its progress."""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable as Function
from typing import IO, TYPE_CHECKING, Any

from orchestrator.host_code import builtin, host_code
from orchestrator.native.layouts import TASK_ID_BITS, LaunchState
from orchestrator.native_code import native_code
from runtime import global_memory
from runtime.allocator import Allocator
from runtime.board import (
    FAILURE_SLOTS,
    MAX_SUBMISSION_BYTES,
    NEVER,
    NO_CPU,
    RING_BYTES_PER_TASK,
    Board,
    Callable,
    Failure,
)
from runtime.errors import DeviceLostError, UsageError, format_bytes, invalid_args
from runtime.global_memory import ARENA_START, HUGE_PAGE, GlobalMemory
from runtime.history import MAX_WATCHED_BYTES, History
from runtime.processes import start_module
from runtime.records import CACHE_LINE, fields, round_up
from runtime.settings import Settings
from runtime.streams import fill_closed_streams

if TYPE_CHECKING:
    from orchestrator.printing import Printer
    from orchestrator.tracing.journal import Journal

# A wait wakes this often, to notice a late signal, a dead supervisor or a deadlock.
NAP_SECONDS = 0.05
_SHUTDOWN_SECONDS = 0.5
_CODE_BYTES = 1 << 28  # of the arena, beyond `gm_bytes`
_WATCHED_CODE_BYTES = 32 << 20  # code lies among the buffers
_serials = itertools.count(1)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def new_serial() -> int:
    """Tells one device's, or one recording's, task handles from all others."""
    return next(_serials) % (1 << 63 - TASK_ID_BITS)


class Connection:
    def __init__(
        self, settings: Settings, leader: "Connection | None" = None, rank: int = 0
    ) -> None:
        self.settings, self.leader, self.rank = settings, leader, rank
        # Called now and then while a wait has no end in sight. Weak, so that it makes no cycle.
        self.on_stall: weakref.WeakMethod[Any] | None = None
        self.on_interrupt: weakref.WeakMethod[Any] | None = None  # for Ctrl-C during a wait
        self.lock = threading.RLock()  # for everything but `enqueue`, which the GIL makes atomic
        self.failures: list[Failure] = []  # in the order that the AICPU numbered them
        self.printer: Printer | None = None  # once a kernel that prints is loaded
        self.journal: Journal | None = None  # for a trace, or for the summary of `run`
        self.question_lock = threading.RLock()  # the AICPU has one place for each kind of answer
        self._closed_because = "the device is closed"
        # Twice the capacity, so that gaps between buffers do not make a device look full.
        arena_bytes = round_up(2 * settings.gm_bytes, HUGE_PAGE) + _CODE_BYTES
        self.allocator = Allocator(ARENA_START, ARENA_START + arena_bytes)
        self.state = LaunchState(serial=new_serial(), open=True)
        self._start_processes(arena_bytes)
        _connections.add(self)  # already, as another thread may fork while the runtime compiles
        try:
            self.board = self.memory.board
            self.state.board = self.memory.address  # type: ignore[assignment]
            self._fill_board(arena_bytes)
            with contextlib.suppress(BrokenPipeError):  # the first wait will report it
                self._lifeline.write(b"!")
            self._wait = host_code().function("wait_until", 4)
            self._wake_workers = host_code().function("wake_own_workers", 1)
            self.retired: Function[[], int] = self.builtin("read_retired")
            self.acquire = host_code().function("load_acquire", 1)
        except BaseException:
            self.close()
            raise

    def _start_processes(self, arena_bytes: int) -> None:
        """First of all, so that the supervisor's imports overlap with the host's own work."""
        with contextlib.ExitStack() as inherited, contextlib.ExitStack() as unless_started:
            try:
                fill_closed_streams()
                file = global_memory.create_file(arena_bytes, _watched_bytes(self.settings))
                self.file = unless_started.enter_context(os.fdopen(file, "rb", buffering=0))
                files = (file, self.leader.file.fileno()) if self.leader else (file,)
                self.memory = GlobalMemory(*files)
                listening, holding = os.pipe()
                inherited.callback(os.close, listening)
                self._lifeline = unless_started.enter_context(os.fdopen(holding, "wb", buffering=0))
                self.supervisor = start_module(
                    "aicore_sim.supervisor",
                    listening,
                    *files,
                    pass_fds=(listening, *files),
                )
                unless_started.pop_all()
            except OSError as error:
                raise UsageError(
                    "out-of-memory",
                    f"cannot open a device with {format_bytes(self.settings.gm_bytes)} of GM: "
                    f"{error}. Raise this process's limits (`ulimit -a`), or lower `gm_bytes`.",
                ) from None
        self._shut_down = weakref.finalize(
            self, _shut_down, self.state, self._lifeline, self.file, self.supervisor, self.memory
        )

    def _fill_board(self, arena_bytes: int) -> None:
        board, settings, chip = self.board, self.settings, self.settings.chip
        board.clusters, board.workers = chip.clusters, settings.workers
        board.task_window = settings.task_window
        ring_bytes = max(settings.task_window * RING_BYTES_PER_TASK, 8 * MAX_SUBMISSION_BYTES)
        board.ring_bytes = 1 << (ring_bytes - 1).bit_length()
        self.state.ring = self.memory.address + fields(Board)["ring"].offset
        self.state.ring_mask = board.ring_bytes - 1
        board.rank, board.leader_offset = self.rank, self.memory.size if self.leader else 0
        timeout_ns = min(settings.task_timeout * 1e9, NEVER)
        board.timeout_ns = max(int(timeout_ns), 1) if timeout_ns else 0
        board.shadow_distance, board.seed = arena_bytes, settings.seed
        board.history_offset = ARENA_START + 2 * arena_bytes
        board.watched_bytes = _watched_bytes(settings)
        self.history = History.from_buffer(
            self.memory.bytes, board.leader_offset + board.history_offset
        )
        board.skip_invalidate = settings.faults.skip_invalidate
        board.skip_simt_context = settings.faults.skip_simt_context
        board.hang_like_hardware = settings.faults.hang_like_hardware
        board.warp_size, board.simt_stack_size = chip.warp_size, settings.simt_stack_size
        board.print_ring_bytes = settings.printf_buffer_bytes
        for size in ("ub_bytes", "l1_bytes", "l0a_bytes", "l0b_bytes", "l0c_bytes"):
            setattr(board, size, getattr(chip, size))
        board.wake_host_at, board.host_cpu = NEVER, NO_CPU
        self.place_code(board.aicpu_code, native_code().aicpu)
        self.place_code(board.worker_code, native_code().worker)

    def place_code(self, record: Callable, code: bytes) -> None:
        record.code_offset, record.code_bytes = self.place(code), len(code)

    def place(self, content: bytes, size: int = 0) -> int:
        """Copy something of the runtime's own into GM for good, in at least `size` bytes."""
        offset = self.allocator.take(round_up(max(len(content), size), CACHE_LINE))
        if offset is None:
            raise UsageError("out-of-memory", "GM has no room to load another kernel")
        self.memory.write(offset, content)
        return offset

    def show_prints(self, unfinished_too: bool = False) -> None:
        """Write out what retired tasks have printed."""
        if self.printer and self.state.open:
            with self.lock:
                self.printer.show(NEVER if unfinished_too else self.retired())

    def close(self) -> None:
        self._shut_down()

    def outlive_exit_handlers(self) -> None:
        """Spare Python's exit the wait for the device, which still ends when this process does."""
        self._shut_down.atexit = False

    def check_open(self) -> None:
        if not self.state.open:
            raise invalid_args(self._closed_because)
        if self.board.lost:
            raise self.lost_error()

    def builtin(self, name: str) -> Function[..., Any]:
        return builtin(name, ctypes.addressof(self.state))

    def wait_until(self, retired: int, timeout: float | None = None, access: int = NEVER) -> bool:
        """Wait for every task below `retired`, or for the host access `access` to be granted."""
        nap_ns = int(min(timeout or NAP_SECONDS, NAP_SECONDS) * 1e9)
        started = time.monotonic()
        try:
            while not self._wait(self.memory.address, retired, access, nap_ns):
                self.check_alive()
                if timeout is None:
                    self.stalled()
                elif time.monotonic() - started >= timeout:
                    return False
        except KeyboardInterrupt as interrupt:
            self.interrupted(interrupt)
            raise
        return True

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        if note := self.on_interrupt and self.on_interrupt():
            note(interrupt)

    def has_retired(self, retired: int, seconds: float) -> bool:
        """Wait this long at most, and raise nothing."""
        return bool(self._wait(self.memory.address, retired, NEVER, int(seconds * 1e9)))

    def has_race_news(self) -> bool:
        """Whether the checks between cores need to hear of the host's waits."""
        board = self.board
        in_manual_scope = self.state.open_manual_scopes and board.watched_bytes
        return bool(board.tracing or in_manual_scope or board.spreads != self.history.spreads)

    def check_alive(self) -> None:
        """`check_open`, and a system call to see that the supervisor is still there to tell us."""
        if self.state.open and self.supervisor.poll() is not None:
            self.board.lost = True
        self.check_open()

    def stalled(self, host_is_busy: bool = False) -> None:
        if look_for_deadlock := self.on_stall and self.on_stall():
            look_for_deadlock(host_is_busy)

    def wake_workers(self) -> None:
        self._wake_workers(self.memory.address)

    def make_room(self) -> None:
        """Block until the ring takes another task."""
        state, board = self.state, self.board
        while True:
            self.check_open()
            retired = self.retired()
            retired_bytes = self.board_field("retired_bytes")
            self.collect_failures()
            self.show_prints()
            state.task_limit = retired + board.task_window
            state.byte_limit = retired_bytes + board.ring_bytes - MAX_SUBMISSION_BYTES
            if state.submitted < state.task_limit and state.submitted_bytes <= state.byte_limit:
                return
            # Waiting for many slots saves a wake-up for each. If they are slow, one will do.
            if not self.wait_until(retired + 1 + (state.submitted - retired) // 4, NAP_SECONDS):
                self.wait_until(retired + 1)

    def collect_failures(self) -> None:
        """Copy new failures out of their ring."""
        board = self.board
        if board.failure_count != len(self.failures):
            with self.lock:
                for number in range(len(self.failures), self.board_field("failure_count")):
                    failure = board.failures[number % FAILURE_SLOTS]
                    self.failures.append(Failure.from_buffer_copy(failure))

    def board_field(self, field: str) -> int:
        return self.acquire(self.memory.address + fields(Board)[field].offset)

    def lost_error(self) -> DeviceLostError:
        return DeviceLostError(
            "device-lost",
            f"device {self.settings.id} lost its AICPU (pid {self.board.aicpu_pid}) or the process "
            "that watches over it, perhaps to `kill` or to a lack of memory. Open a new Device.",
        )

    def disown(self) -> None:
        """In a forked child: leave the device to the parent, and do not keep it alive."""
        self._shut_down.detach()
        self._lifeline.close()
        self.file.close()
        self.lock = threading.RLock()  # a thread that the child does not have may hold the old one
        self.state.open = False
        self._closed_because = "the device belongs to the parent process; open one after the fork"


def _watched_bytes(settings: Settings) -> int:
    wanted = round_up(2 * settings.gm_bytes, 1 << 20) + _WATCHED_CODE_BYTES
    return min(wanted, MAX_WATCHED_BYTES) if settings.checks == "all" else 0


def _shut_down(
    state: LaunchState,
    lifeline: IO[bytes],
    file: IO[bytes],
    supervisor: subprocess.Popen[bytes],
    memory: GlobalMemory,
) -> None:
    state.open = False
    lifeline.close()
    file.close()
    try:
        supervisor.wait(_SHUTDOWN_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()
    # Tensors keep the mapping alive, but need not keep its pages.
    start = round_up(fields(Board)["cores"].offset, mmap.PAGESIZE)
    memory.discard(start, memory.size - start)


def _after_fork() -> None:
    for connection in _connections:
        connection.disown()


os.register_at_fork(after_in_child=_after_fork)
