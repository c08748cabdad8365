"""A device's global memory: one `memfd` that holds the board, the arena and the arena's shadow.

The history of `runtime.history` follows them. Pages exist only once touched, and the file has no
name, so nothing outlives its processes.
"""

import ctypes
import itertools
import mmap
import os
import weakref

from runtime.board import Board
from runtime.history import (
    HUGE_PAGE,
    MADV_COLLAPSE,
    MADV_POPULATE_WRITE,
    PLANES,
    PLANES_END,
    History,
)
from runtime.libc import MAP_FIXED, MAP_NORESERVE, checked, libc, memory_file
from runtime.records import fields, round_up

ARENA_START = round_up(ctypes.sizeof(Board), HUGE_PAGE)
# Smaller ranges keep their pages, since a warm page is twenty times quicker to use than a new one.
DISCARD_BYTES = 32 << 20
# Larger buffers get their pages only when touched, as they may be used in part.
EAGER_BYTES = 256 << 20


def create_file(arena_bytes: int, watched_bytes: int) -> int:
    history_bytes = ctypes.sizeof(History) + watched_bytes // 16 * PLANES_END
    file = memory_file("ringside-gm")
    try:
        os.ftruncate(file, ARENA_START + 2 * arena_bytes + round_up(history_bytes, HUGE_PAGE))
    except OSError:
        os.close(file)
        raise
    return file


class GlobalMemory:
    """A mapping of the file. It lasts as long as anything refers to `bytes` or `board`.

    A group's windows lie in the GM of its rank 0. Every other rank maps that file too, straight
    after its own, so that one offset reaches a window in each of its processes.
    """

    def __init__(self, file: int, leader_file: int | None = None) -> None:
        self.size = os.fstat(file).st_size
        files = [file] if leader_file is None else [file, leader_file]
        mapped = self.size * len(files)
        # Python's mmap cannot align a mapping for huge pages, or place two side by side.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        reserved = checked(libc.mmap(None, mapped + HUGE_PAGE, 0, flags, -1, 0))
        self.address = round_up(reserved, HUGE_PAGE)
        self.bytes = (ctypes.c_uint8 * mapped).from_address(self.address)
        weakref.finalize(self.bytes, libc.munmap, reserved, mapped + HUGE_PAGE).atexit = False
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
        for number, each in enumerate(files):
            checked(libc.mmap(self.address + number * self.size, self.size, access, flags, each, 0))
        libc.madvise(self.address, mapped, mmap.MADV_DONTDUMP)
        self.board = Board.from_buffer(self.bytes)

    def read(self, offset: int, size: int) -> bytes:
        return ctypes.string_at(self.address + offset, size)

    def write(self, offset: int, content: bytes) -> None:
        ctypes.memmove(self.address + offset, content, len(content))

    def zero(self, offset: int, size: int) -> None:
        if size <= EAGER_BYTES:
            if size >= HUGE_PAGE:
                self.prefault(offset, size)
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

    def discard_planes(self, offset: int, size: int) -> None:
        """Give back the pages that checking a range for races took."""
        board = self.board
        start = offset - ctypes.sizeof(Board)
        if start + size <= board.watched_bytes:
            for plane, following in itertools.pairwise((*PLANES, PLANES_END)):
                first = plane * board.watched_bytes + start * (following - plane)
                first, length = (
                    ctypes.sizeof(History) + first // 16,
                    size * (following - plane) // 16,
                )
                self.discard(board.history_offset + first, length)
                asked = board.history_offset + fields(History)["huge_pages"].offset
                self.zero(asked + first // HUGE_PAGE, length // HUGE_PAGE + 1)

    def prefault(self, offset: int, size: int) -> None:
        """A hint before a large range is used. Huge pages come ten times quicker than small ones.

        Asking for them works where shared memory gets none by itself, from Linux 6.1 on.
        """
        first, last = round_up(offset, HUGE_PAGE), (offset + size) // HUGE_PAGE * HUGE_PAGE
        for start in range(first, last, HUGE_PAGE):
            self.bytes[start]  # a range with no page at all is not collapsed
        if first < last and libc.madvise(self.address + first, last - first, MADV_COLLAPSE):
            libc.madvise(self.address + first, last - first, MADV_POPULATE_WRITE)
