"""A device's global memory: one `memfd` that holds the board, the arena and the arena's shadow.

Pages exist only once touched, and the file has no name, so nothing outlives its processes.
"""

import ctypes
import mmap
import os
import weakref

from runtime.board import Board
from runtime.records import round_up

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

ARENA_START = round_up(ctypes.sizeof(Board), mmap.PAGESIZE)
# Smaller ranges keep their pages, since a warm page is twenty times quicker to use than a new one.
DISCARD_BYTES = 32 << 20
_MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def create_file(arena_bytes: int) -> int:
    # Through libc, because conda's Pythons are built without `os.memfd_create`.
    file: int = libc.memfd_create(b"ringside-gm", _MFD_CLOEXEC)
    if file == -1:
        raise _last_error()
    try:
        os.ftruncate(file, ARENA_START + 2 * arena_bytes)
    except OSError:
        os.close(file)
        raise
    return file


def _map(address: int | None, size: int, file: int) -> int:
    # Python's mmap would keep a descriptor open for as long as any tensor exists.
    flags = mmap.MAP_SHARED | (0 if address is None else _MAP_FIXED)
    mapped: int = libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0)
    if mapped == -1:
        raise _last_error()
    libc.madvise(mapped, size, mmap.MADV_DONTDUMP)
    return mapped


class GlobalMemory:
    """A mapping of the file. It lasts as long as anything refers to `bytes` or `board`.

    A group's windows lie in the GM of its rank 0. Every other rank maps that file too, straight
    after its own, so that one offset reaches a window in each of its processes.
    """

    def __init__(self, file: int, leader_file: int | None = None) -> None:
        self.size = os.fstat(file).st_size
        mapped = self.size if leader_file is None else 2 * self.size
        self.address = _map(None, mapped, file)
        self.bytes = (ctypes.c_uint8 * mapped).from_address(self.address)
        self.board = Board.from_buffer(self.bytes)
        weakref.finalize(self.bytes, libc.munmap, self.address, mapped).atexit = False
        if leader_file is not None:
            _map(self.address + self.size, self.size, leader_file)

    def read(self, offset: int, size: int) -> bytes:
        return ctypes.string_at(self.address + offset, size)

    def write(self, offset: int, content: bytes) -> None:
        ctypes.memmove(self.address + offset, content, len(content))

    def zero(self, offset: int, size: int) -> None:
        if size < DISCARD_BYTES:
            ctypes.memset(self.address + offset, 0, size)
        else:
            self.discard(offset, size)

    def discard(self, offset: int, size: int) -> None:
        """Zero the range, and give its whole pages back to the system."""
        end = offset + size
        first, last = round_up(offset, mmap.PAGESIZE), end - end % mmap.PAGESIZE
        if first >= last or libc.madvise(self.address + first, last - first, mmap.MADV_REMOVE):
            first = last = end
        ctypes.memset(self.address + offset, 0, first - offset)
        ctypes.memset(self.address + last, 0, end - last)

    def prefault(self, offset: int, size: int) -> None:
        """A hint before a large write: one call is quicker than a fault for each page."""
        start = offset - offset % mmap.PAGESIZE
        libc.madvise(self.address + start, offset + size - start, _MADV_POPULATE_WRITE)
