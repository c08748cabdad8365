"""The host's side of `pl.printf`: from the workers' rings to whole lines, in a fixed order."""

import ctypes
import itertools
import operator
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aicore_sim import formats
from orchestrator.connection import Connection
from orchestrator.host_code import host_code
from runtime import logs
from runtime.board import MAX_PRINT_BYTES, Print, PrintRing
from runtime.records import fields


class _Piece(NamedTuple):
    task: int
    step: int
    block: int
    member: int
    barriers: int
    thread: int
    text: str


_ORDER = operator.attrgetter(*_Piece._fields[:-1])


class Printer:
    def __init__(self, connection: Connection) -> None:
        self._memory, self._size = connection.memory, connection.settings.printf_buffer_bytes
        links = connection.board.links
        self._rings = [links[index].prints for index in range(connection.settings.workers)]
        for ring in self._rings:
            ring.offset = connection.place(b"", self._size + MAX_PRINT_BYTES)
        self._load_acquire = connection.acquire
        self._store_release = host_code().function("store_release", 2)
        self._unshown: list[_Piece] = []
        self._dropped = 0

    def show(self, below: int) -> None:
        """Write out the prints of the tasks below this one, which must all be over."""
        for ring in self._rings:
            self._take(ring)
        ready = [piece for piece in self._unshown if piece.task < below]
        if ready:
            self._unshown = [piece for piece in self._unshown if piece.task >= below]
            ready.sort(key=operator.itemgetter(slice(-1)))  # stable, so each thread's keep order
            blocks = itertools.groupby(ready, operator.itemgetter(slice(4)))
            text = "".join(line for _, pieces in blocks for line in _lines(pieces))
            print(text, end="", flush=True)
        dropped = sum(ring.dropped for ring in self._rings)
        if dropped > self._dropped:
            logs.logger().warning(
                f"the print buffer was full, and dropped {dropped - self._dropped:,} calls of "
                "`pl.printf`. Print less, wait more often, or raise `printf_buffer_bytes` "
                f"from {self._size:,}."
            )
            self._dropped = dropped

    def _take(self, ring: PrintRing) -> None:
        memory, address, layout = self._memory, ctypes.addressof(ring), fields(PrintRing)
        position, written = ring.read, self._load_acquire(address + layout["written"].offset)
        pieces = []  # kept apart until the end, or after Ctrl-C they would be taken twice
        while position < written:
            start = ring.offset + position % self._size
            record = Print.from_buffer_copy(memory.bytes, start)
            count = record.value_count
            words = struct.unpack_from(f"{count}q", memory.bytes, start + ctypes.sizeof(Print))
            text = formats.apply(ctypes.string_at(memory.address + record.string).decode(), words)
            pieces.append(_Piece._make((*_ORDER(record), text)))
            position += ctypes.sizeof(Print) + 8 * count
        self._unshown += pieces
        self._store_release(address + layout["read"].offset, position)


def _lines(pieces: Iterable[_Piece]) -> Iterator[str]:
    """One block's output. Each thread builds its own lines, and the last needs no newline."""
    begun: dict[int, str] = {}
    for piece in pieces:
        text = begun.pop(piece.thread, "") + piece.text
        whole, newline, begun[piece.thread] = text.rpartition("\n")
        yield whole + newline
    yield from (rest + "\n" for _, rest in sorted(begun.items()) if rest)
