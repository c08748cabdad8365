"""A runner, from its fork until its threads are in native code, and when they need a library."""

import ctypes
import mmap
import os
import signal
import threading

from aicore_sim import abi
from aicore_sim.core.runner_records import PROBLEM_BYTES, Image, Runner
from aicore_sim.runners.symbols import library_of_addresses
from runtime.board import CORES_PER_CLUSTER, Doorbell
from runtime.global_memory import GlobalMemory
from runtime.libc import libc, memory_file
from runtime.machine_code import LoadedObject
from runtime.records import fields

_HOOKS = ("pto_sim_get_subblock_id", "pto_sim_get_pipe_shared_state")
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_LINE_BUFFERED = 1  # _IOLBF


def serve(memory: GlobalMemory, code: LoadedObject, runner: Runner) -> None:
    _open(library_of_addresses({name: code.address(name) for name in _HOOKS}), os.RTLD_GLOBAL)
    _protect(memory.address, len(memory.bytes), mmap.PROT_READ)  # see `core.write_access`
    bell = ctypes.c_int64.from_buffer(runner, fields(Runner)["worker_bell"].offset).value
    _protect(bell, ctypes.sizeof(Doorbell), _READ_WRITE)
    stdout = ctypes.c_void_p.in_dll(libc, "stdout")
    buffer = ctypes.create_string_buffer(1 << 16)
    libc.setvbuf(stdout, buffer, _LINE_BUFFERED, ctypes.c_size_t(len(buffer)))
    loader = _Loader(memory, runner)
    load = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))(loader.load)
    code.function("runner_start", 3)(
        ctypes.addressof(runner), ctypes.cast(load, ctypes.c_void_p).value, stdout.value
    )
    for number in (*_FATAL, signal.SIGABRT):
        libc.signal(number, ctypes.c_void_p(code.address("runner_on_signal")))
    libc.on_exit(ctypes.c_void_p(code.address("runner_on_exit")), None)
    threading.stack_size(abi.STACK_BYTES)
    for seat in range(CORES_PER_CLUSTER):
        loader.threads.append(
            threading.Thread(target=code.function("runner_serve", 1), args=[seat])
        )
        loader.threads[-1].start()
    threading.Event().wait()


class _Loader:
    def __init__(self, memory: GlobalMemory, runner: Runner) -> None:
        self._memory, self._runner = memory, runner
        self.threads: list[threading.Thread] = []  # by seat
        self._entries: dict[tuple[str, bytes], int | None] = {}
        self._lock = threading.Lock()

    def load(self, entry: "ctypes._Pointer[ctypes.c_void_p]") -> None:
        memory, runner = self._memory, self._runner
        seat = self.threads.index(threading.current_thread())
        start = memory.board.callables[runner.callable].code_offset
        part = Image.from_buffer(memory.bytes, start).parts[seat]
        content = memory.read(start + part.offset, part.content_bytes)
        path = os.fsdecode(memory.read(start + part.offset + len(content), part.path_bytes))
        with self._lock:
            try:
                if (path, content) not in self._entries:
                    function = _open_kernel(path, content)[abi.KERNEL_ENTRY]
                    self._entries[path, content] = ctypes.cast(function, ctypes.c_void_p).value
            except (OSError, AttributeError) as error:
                problem = os.fsencode(str(error))[: PROBLEM_BYTES - 1] + b"\0"
                offset = start + fields(Image)["problem"].offset
                _protect(memory.address + offset, len(problem), _READ_WRITE)
                memory.write(offset, problem)
                runner.not_loaded, runner.culprits = True, 1 << seat
                os._exit(1)
        entry[0] = self._entries[path, content]


def _protect(address: int, size: int, access: int) -> None:
    spare = address % mmap.PAGESIZE
    libc.mprotect(ctypes.c_void_p(address - spare), ctypes.c_size_t(size + spare), access)


def _open_kernel(path: str, content: bytes) -> ctypes.CDLL:
    try:
        return _open(content, os.RTLD_LOCAL)
    except OSError:
        # A copy cannot find what lies beside the original (`$ORIGIN`) until that has loaded it.
        ctypes.CDLL(path, os.RTLD_LOCAL)
        return _open(content, os.RTLD_LOCAL)


def _open(content: bytes, mode: int) -> ctypes.CDLL:
    file = memory_file("ringside-library")  # left open: the loader knows libraries by name
    with open(file, "wb", closefd=False) as stream:
        stream.write(content)
    return ctypes.CDLL(f"/proc/{os.readlink('/proc/self')}/fd/{file}", mode)
