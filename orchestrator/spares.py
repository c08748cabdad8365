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
# Beyond this, a request that no spare suits takes the place of some. So a scope with a great many
# temporaries finds them all again, and yet spares add no more than this to the peak.
MOST_SPARE_BYTES = 2 * WARM_HEAP_BYTES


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

    def give_up(self, size: int) -> None:
        """Free this many bytes, or all that are ready. The oldest kinds go first."""
        while size > 0 and self.ready:
            request, spares = next(iter(self.ready.items()))
            if not spares:
                del self.ready[request]
                continue
            block = spares[-1].block
            # No call parts these, so that Ctrl-C cannot leave a block both free and ready.
            del spares[-1], self._known[block.buffer]
            self.ready_bytes -= block.size
            size -= block.size
            self._free(block)

    def clear(self) -> None:
        self.give_up(self.ready_bytes)
