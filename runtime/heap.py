"""Heap rings: memory that waits, oldest first, for the tasks that may still use it.

A ring is one in its order and its capacity, but its blocks need not be neighbours. So every byte
is usable, and whether an allocation fits never depends on where a cursor happened to stand.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

# How much memory may wait for its last tasks before it is reused instead of touching new pages.
WARM_HEAP_BYTES = 8 << 20
_PATIENCE_SECONDS = 0.02


class Block(NamedTuple):
    buffer: int  # its record's index
    offset: int
    size: int


class Progress(Protocol):
    retired: Callable[[], int]  # every task with a lower id is over

    def wait_until(self, retired: int, timeout: float | None = None) -> bool:
        """Returns False if the time ran out first."""


class HeapRing:
    def __init__(
        self,
        progress: Progress,
        release: Callable[[list[Block]], None],
        *,
        soft_limit: int,
        least_batches: int,
    ) -> None:
        self.waiting_bytes = 0
        self._progress, self._release = progress, release
        self._soft_limit, self._least_batches = soft_limit, least_batches
        # Each has the value of `retired` that frees it, its size and its blocks.
        self._batches: deque[tuple[int, int, list[Block]]] = deque()

    def add(self, blocks: list[Block], size: int, free_at: int) -> None:
        self.waiting_bytes += size  # Ctrl-C strikes only once a call has returned
        self._batches.append((free_at, size, blocks))

    def reclaim(self) -> None:
        batches = self._batches
        retired = self._progress.retired() if batches else 0
        while batches and batches[0][0] <= retired:
            _, size, blocks = batches[0]
            del batches[0]  # not a call, so that Ctrl-C cannot part it from the next line
            self.waiting_bytes -= size
            self._release(blocks)

    def shrink_to(self, limit: int) -> None:
        """Block until at most `limit` bytes are waiting."""
        while self.waiting_bytes > limit:
            self._progress.wait_until(self._batches[0][0])
            self.reclaim()

    def throttle(self) -> None:
        """Let the device catch up, so that new blocks reuse warm pages instead of touching new.

        This never waits for long: if the device is slow, the limit grows instead.
        """
        batches = self._batches
        if self.waiting_bytes <= self._soft_limit:
            return
        self.reclaim()
        if self.waiting_bytes > self._soft_limit and len(batches) > self._least_batches:
            self._progress.wait_until(batches[len(batches) // 4][0], _PATIENCE_SECONDS)
            before = self.waiting_bytes
            self.reclaim()
            if self.waiting_bytes == before:
                self._soft_limit = 2 * self.waiting_bytes


class RecordedHeap:
    """A recording's temporaries, which it owns for good.

    A block is reused as the very same buffer, so inference orders its new tasks after its old.
    """

    def __init__(self, least_spares: int) -> None:
        self.owners: list[object] = []
        self._least_spares = least_spares
        self._layouts: dict[int, Hashable] = {}  # by buffer
        self._spares: defaultdict[Hashable, deque[Block]] = defaultdict(deque)
        self._spare_bytes = 0

    def adopt(self, owner: object, block: Block, layout: Hashable) -> Block:
        self.owners.append(owner)
        self._layouts[block.buffer] = layout
        return block

    def owns(self, buffer: int) -> bool:
        return buffer in self._layouts

    def give_back(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._spares[self._layouts[block.buffer]].append(block)
            self._spare_bytes += block.size

    def reuse(self, layout: Hashable) -> Block | None:
        """The oldest spare block, once there are so many that waiting for it costs little."""
        spares = self._spares[layout]
        if self._spare_bytes <= WARM_HEAP_BYTES or len(spares) < self._least_spares:
            return None
        self._spare_bytes -= spares[0].size
        return spares.popleft()
