"""Small temporaries that have been reclaimed, kept ready for the next `alloc` of their kind.

Loops ask for the same few shapes again and again. Finding memory, describing it to the device and
building its view cost several times what the tasks' submits do, so all that is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from runtime.heap import WARM_HEAP_BYTES, Block

LARGEST_SPARE = 256 << 10  # beyond this, the tasks that fill a temporary dwarf its allocation
_MOST_SPARE_BYTES = 2 * WARM_HEAP_BYTES


@dataclass(slots=True)
class Spare:
    request: Hashable  # the shape and dtype, as the program wrote them
    block: Block
    view: np.ndarray


class Spares:
    def __init__(self, free: Callable[[Block], None]) -> None:
        self.ready: defaultdict[Hashable, list[Spare]] = defaultdict(list)
        self.ready_bytes = 0
        self._free = free
        self._known: dict[int, Spare] = {}  # by buffer, whether in use or ready

    def adopt(self, spare: Spare) -> None:
        """Keep this temporary when it is released."""
        self._known[spare.block.buffer] = spare

    def release(self, blocks: list[Block]) -> None:
        known, ready = self._known, self.ready
        for block in blocks:
            if spare := known.get(block.buffer):
                self.ready_bytes += block.size  # first: Ctrl-C strikes once a call has returned
                ready[spare.request].append(spare)
            else:
                self._free(block)
        if self.ready_bytes > _MOST_SPARE_BYTES:  # the program has moved on to other shapes
            self.clear()

    def clear(self) -> None:
        # Emptied first, so that Ctrl-C cannot leave a block both free and ready.
        ready, self.ready, self.ready_bytes = self.ready, defaultdict(list), 0
        for spares in ready.values():
            for spare in spares:
                del self._known[spare.block.buffer]
                self._free(spare.block)
