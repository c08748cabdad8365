"""`with` blocks that end whenever Ctrl-C strikes.

Python may raise KeyboardInterrupt as `__enter__` returns, or before the first line of `__exit__`,
where no `try` can catch it. But a `with` statement holds the bound `__exit__` for exactly as long
as it lasts, so a weak reference to that tells when the statement is over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref


class Guarded:
    """Its `__enter__` sets `entered` first. Its `__exit__` is `@sure`, and clears `guard` last.

    If it was cut short, `__exit__` is called again with a KeyboardInterrupt.
    """

    __slots__ = ("entered", "guard")
    entered: bool
    guard: object

    def finish(self: Any, _: object) -> None:
        if self.entered:
            self.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


class sure:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: Guarded | None, owner: type | None = None) -> Callable[..., None]:
        if block is None:
            return self._method
        bound = partial(self._method, block)  # a bound method is let go of before it is called
        if not block.entered:
            block.guard = ref(bound, block.finish)
        return bound
