"""Hands out ranges of the arena, recently freed ones first because their pages are warm.

Ctrl-C can strike at any call, so none lies between changes that belong together. It may then
lose a range, but never hands one out twice.
"""


class Allocator:
    def __init__(self, start: int, end: int) -> None:
        self._untouched, self._end = start, end
        # Each free range is in all three. Neighbours are merged.
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._bins: list[dict[int, None]] = [{} for _ in range(64)]  # by the size's bit length

    def take(self, size: int) -> int | None:
        """The offset of a range, aligned as all sizes are, or None if there is none."""
        start = self._fitting(size)
        if start is not None:
            spare = self._remove(start) - size
            if spare:
                self._add(start + size, spare)
        elif self._untouched + size <= self._end:
            start = self._untouched
            self._untouched += size
        else:
            return None
        return start

    def give_back(self, start: int, size: int) -> None:
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self._remove(start)
        if start + size == self._untouched:
            self._untouched = start
        else:
            self._add(start, size)

    def _fitting(self, size: int) -> int | None:
        if self._size_at:
            for starts in self._bins[size.bit_length() :]:
                if starts:
                    start = next(reversed(starts))  # only the newest, to take constant time
                    if self._size_at[start] >= size:
                        return start
        return None

    def _add(self, start: int, size: int) -> None:
        starts = self._bins[size.bit_length()]
        self._size_at[start] = size
        self._start_before[start + size] = start
        starts[start] = None

    def _remove(self, start: int) -> int:
        size = self._size_at[start]
        starts = self._bins[size.bit_length()]
        del self._size_at[start], self._start_before[start + size], starts[start]
        return size
