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


def create_file(arena_bytes: int) -> int:
    file = os.memfd_create("ringside-gm")
    try:
        os.ftruncate(file, ARENA_START + 2 * arena_bytes)
    except OSError:
        os.close(file)
        raise
    return file


class GlobalMemory:
    """A mapping of the file. It lasts as long as anything refers to `bytes` or `board`."""

    def __init__(self, file: int) -> None:
        size = os.fstat(file).st_size
        # Python's mmap would keep a descriptor open for as long as any tensor exists.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = libc.mmap(None, size, access, mmap.MAP_SHARED, file, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        libc.madvise(self.address, size, mmap.MADV_DONTDUMP)
        self.bytes = (ctypes.c_uint8 * size).from_address(self.address)
        self.board = Board.from_buffer(self.bytes)
        weakref.finalize(self.bytes, libc.munmap, self.address, size).atexit = False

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
