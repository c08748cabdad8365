"""The supervisor's care of runners. It starts none until a core asks."""

import collections
import contextlib
import ctypes
import mmap
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from aicore_sim.core.runner_records import EXITED, LOOK_SIGNAL, NOT_STARTED, SIGNALLED, Runners
from runtime.board import CORES_PER_CLUSTER
from runtime.global_memory import GlobalMemory
from runtime.libc import libc
from runtime.machine_code import LoadedObject

KEEPER_SIGNALS = {LOOK_SIGNAL, signal.SIGALRM}
_WATCH_SECONDS = 0.05


class Keeper:
    def __init__(
        self, memory: GlobalMemory, code: LoadedObject, fork: Callable[[Callable[[], object]], int]
    ) -> None:
        """`code` is the workers'. `fork` runs a function in a new child, and returns its pid."""
        self._memory, self._code, self._fork = memory, code, fork
        self._shared = Runners.from_buffer(mmap.mmap(-1, ctypes.sizeof(Runners)))
        self._shared.supervisor_pid = os.getpid()
        memory.board.runners = ctypes.addressof(self._shared)
        self._indices: dict[int, int] = {}  # by pid
        self._starts = [0] * (memory.board.clusters * CORES_PER_CLUSTER)
        self._cpu_ns: dict[tuple[int, int], int] = {}  # by pid and block, at the last look
        self._looked_ns = 0
        self._looks_again = False

    def wait_for_signal(self, signals: set[int]) -> int:
        """The supervisor's wait, which must include KEEPER_SIGNALS."""
        # Not `sigtimedwait`: if the process is stopped past the timeout, Python returns garbage.
        number = signal.sigwait(signals)
        if self._looks_again or number == LOOK_SIGNAL:
            self._look()
            signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS if self._looks_again else 0)
        return number

    def _look(self) -> None:
        """Do what the cores have asked for, and time the blocks that they wait for."""
        for pid, index in self._indices.items():
            if not self._shared.all[index].wanted:
                os.kill(pid, signal.SIGKILL)
        for index, starts in enumerate(self._starts):
            if self._shared.all[index].starts != starts:
                self._starts[index] += 1
                self._start(index)
        was_watching = self._shared.watching
        self._shared.watching = self._charge_tasks()
        # One look more than seems needed, for a core that read the flag just before it fell.
        self._looks_again = bool(was_watching or self._shared.watching)

    def note_death(self, pid: int, status: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self._announce("end", self._indices.pop(pid), SIGNALLED if code < 0 else EXITED, abs(code))

    def dismiss(self, worker: int) -> list[int]:
        """End a dead worker's runners before its tasks' memory is reused. Returns their pids."""
        workers = self._memory.board.workers
        own = [n for n in range(len(self._starts)) if n // CORES_PER_CLUSTER % workers == worker]
        pids = [pid for pid, index in self._indices.items() if index in own]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            del self._indices[pid]
        for index in own:
            runner = self._shared.all[index]
            runner.in_use = runner.wanted = runner.watched_task = 0
            self._starts[index] = runner.starts
        return pids

    def _start(self, index: int) -> None:
        from aicore_sim.runners.process import serve

        runner = self._shared.all[index]
        try:
            self._indices[self._fork(partial(serve, self._memory, self._code, runner))] = index
        except OSError as error:
            self._announce("end", index, NOT_STARTED, error.errno or 0)

    def _charge_tasks(self) -> bool:
        """Charge each its runners' CPU time, or the time that passed if all of them are blocked.

        So a kernel that sleeps for ever times out, and one that only waits for a CPU does not.
        Returns whether there are any.
        """
        tasks = collections.defaultdict(list)
        for pid, index in self._indices.items():
            if task := self._shared.all[index].watched_task:
                tasks[task].append(pid)
        now = time.monotonic_ns()
        passed = now - self._looked_ns
        if passed < _WATCH_SECONDS * 1e9 / 2:
            return bool(tasks)
        # A longer gap means that everything was stopped, by a debugger or a suspended machine.
        passed = min(passed, int(4 * _WATCH_SECONDS * 1e9))
        before, self._cpu_ns, self._looked_ns = self._cpu_ns, {}, now
        for pids in tasks.values():
            least = 0 if any(map(_is_runnable, pids)) else passed // len(pids)
            for pid in pids:
                index = self._indices[pid]
                block = pid, self._shared.all[index].blocks
                self._cpu_ns[block] = _cpu_ns(pid)
                if block in before:
                    self._announce("time", index, max(self._cpu_ns[block] - before[block], least))
        return bool(tasks)

    def _announce(self, what: str, index: int, *values: int) -> None:
        announce = self._code.function(f"announce_runner_{what}", 1 + len(values))
        announce(ctypes.addressof(self._shared.all[index]), *values)


def _cpu_ns(pid: int) -> int:
    """Of a child, which has a clock until it is reaped."""
    clock = ctypes.c_int()
    libc.clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime_ns(clock.value)


def _is_runnable(pid: int) -> bool:
    with contextlib.suppress(OSError):  # a thread may end while we look
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb") as stat:
                if stat.read().rpartition(b")")[2].split()[0] == b"R":
                    return True
    return False
