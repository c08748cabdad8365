"""`python -m aicore_sim.supervisor LIFELINE GM [LEADER_GM]`: the parent of a device's processes.

It is a clean, single-threaded process, so it can fork safely. It replaces workers that die, and
ends everything when the host's end of the lifeline closes, which even SIGKILL does.
"""

import ctypes
import fcntl
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable as Function
from functools import partial

import llvmlite.binding as llvm

from aicore_sim import abi, metadata
from aicore_sim.runners.keeper import KEEPER_SIGNALS, Keeper
from runtime import logs
from runtime.board import CORES_PER_CLUSTER, OUT_OF_MEMORY_STATUS, Callable, Submission
from runtime.global_memory import GlobalMemory
from runtime.libc import libc
from runtime.limits import MAX_CALLABLES
from runtime.machine_code import LoadedObject

# A linked kernel takes 50 KB and two mappings, of the 65,530 that Linux gives a process by default.
# So a worker keeps this many, and links an older one again when it is needed.
MOST_LINKED = 4096
_TICK_SECONDS = 0.004
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_WATCHED = {signal.SIGCHLD, signal.SIGIO, signal.SIGTERM, signal.SIGHUP, *KEEPER_SIGNALS}
_AICPU, _RUNNER = -1, -2  # among worker indices


class Supervisor:
    def __init__(self, memory: GlobalMemory) -> None:
        self._memory = memory
        self._board = memory.board
        self._aicpu_code = self._link(self._board.aicpu_code)
        self._worker_code = self._link(self._board.worker_code)
        self._children: dict[int, int] = {}  # pid: worker index
        fork_runner = partial(self._fork, _RUNNER, "ringside-native")
        self._keeper = Keeper(memory, self._worker_code, fork_runner)
        for service in abi.SERVICES:
            llvm.add_symbol(service, self._worker_code.address(service))
        libm = ctypes.CDLL("libm.so.6")
        for symbol in abi.MATHS_SYMBOLS:
            llvm.add_symbol(symbol, ctypes.cast(libm[symbol], ctypes.c_void_p).value)

    def run(self, lifeline: int) -> None:
        try:
            serve = partial(self._aicpu_code.function("aicpu_main", 1), self._memory.address)
            self._board.aicpu_pid = self._fork(_AICPU, "ringside-aicpu", serve)
            for index in range(self._board.workers):
                self._start_worker(index)
            while not _hung_up(lifeline) and self._replace_the_dead():
                if self._keeper.wait_for_signal(_WATCHED) in (signal.SIGTERM, signal.SIGHUP):
                    break
        finally:
            self._aicpu_code.function("announce_device_lost", 1)(self._memory.address)
            for pid in self._children:
                os.kill(pid, signal.SIGKILL)
            for pid in self._children:
                os.waitpid(pid, 0)

    def _replace_the_dead(self) -> bool:
        """Returns False if the device cannot go on."""
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            index = self._children.pop(pid)
            if index == _RUNNER:
                self._keeper.note_death(pid, status)
                continue
            if os.waitstatus_to_exitcode(status) == OUT_OF_MEMORY_STATUS:
                logs.logger().error("a process of the device ran out of memory", pid=pid)
            # A worker that exits by itself could not be set up, and nor could the next.
            if index == _AICPU or not os.WIFSIGNALED(status):
                return False
            for runner in self._keeper.dismiss(index):
                del self._children[runner]
            self._board.links[index].pid = 0
            announce = self._aicpu_code.function("announce_worker_death", 3)
            announce(self._memory.address, index, os.WTERMSIG(status))
            self._start_worker(index)
            logs.logger().warning("replaced a worker", worker=index, signal=os.WTERMSIG(status))
        return True

    def _start_worker(self, index: int) -> None:
        serve = partial(self._serve_as_worker, index)
        self._board.links[index].pid = self._fork(index, f"ringside-core{index}", serve)

    def _fork(self, index: int, name: str, serve: Function[[], object]) -> int:
        parent = os.getpid()
        if pid := os.fork():
            self._children[pid] = index
            return pid
        try:
            libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            libc.prctl(_PR_SET_NAME, name.encode())
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if os.getppid() == parent:
                serve()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _serve_as_worker(self, index: int) -> None:
        entries = (ctypes.c_int64 * (2 * MAX_CALLABLES))()
        kernels: dict[int, LoadedObject] = {}  # oldest first

        @ctypes.CFUNCTYPE(None, ctypes.c_int64)
        def load(number: int) -> None:
            if self._board.callables[number].is_native:
                entries[number] = self._worker_code.address("launch_native")
                return
            if len(kernels) == MOST_LINKED:
                running = self._running_callables()
                oldest = next(each for each in kernels if each not in running)
                entries[oldest] = 0
                del kernels[oldest]
            kernels[number] = self._link(self._board.callables[number])
            entries[number] = kernels[number].address(abi.KERNEL_ENTRY)
            if path := self._launch_path(self._board.callables[number]):
                entries[MAX_CALLABLES + number] = entries[number]
                entries[number] = self._worker_code.address(path)

        libc.signal(signal.SIGPROF, ctypes.c_void_p(self._worker_code.address("on_timer_tick")))
        signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
        self._worker_code.function("worker_main", 4)(
            self._memory.address,
            index,
            ctypes.addressof(entries),
            ctypes.cast(load, ctypes.c_void_p).value,
        )

    def _running_callables(self) -> set[int]:
        """A core that waits, or has been paused, is still inside its kernel's code."""
        cores = range(self._board.clusters * CORES_PER_CLUSTER)
        offsets = filter(None, (self._board.cores[core].submission for core in cores))
        return {Submission.from_buffer(self._memory.bytes, offset).callable for offset in offsets}

    def _launch_path(self, code: Callable) -> str | None:
        """What the core calls in place of the kernel, given its bytes and where they lie."""
        tlvs = metadata.decode(self._memory.read(code.metadata_offset, code.metadata_bytes))
        is_simt = metadata.bears_simt(tlvs)
        if code.code_offset % (abi.SIMT_ALIGNMENT if is_simt else abi.SIMD_ALIGNMENT):
            return "launch_misaligned"
        return "launch_simt" if is_simt and not self._board.skip_simt_context else None

    def _link(self, code: Callable) -> LoadedObject:
        return LoadedObject(self._memory.read(code.code_offset, code.code_bytes))


def _hung_up(lifeline: int) -> bool:
    watcher = select.poll()
    watcher.register(lifeline, select.POLLHUP)
    return bool(watcher.poll(0))


def main(lifeline: int, *gm_files: int) -> None:
    # Blocked signals wait for `sigwait`, so none is lost between a check and the wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited as ignored, nothing is reaped
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler never runs in native code
    if not os.read(lifeline, 1):  # the host sends a byte once the board is filled in
        return
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    Supervisor(GlobalMemory(*gm_files)).run(lifeline)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    os._exit(0)  # the host is waiting, and there is nothing to tidy
