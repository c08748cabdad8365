"""One kernel's variants on one device, arranged so that a submit tries few, however many exist.

Variants that look at the same extents and captured names form a *group*. Within it, a hash of those
things, and of the dtypes and constants, leads to the right one.
"""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aicore_sim.compiled import Capture
from orchestrator.native.layouts import ANY, CONST, TENSOR, CapturedValue, Guard

_TRIED_IN_TURN = 4  # so few are tried sooner than a call is hashed


class Family:
    """Holds all that native code has the address of. It leaves `first_groups` when it dies."""

    def __init__(
        self, kernel: object, first_groups: dict[object, int], fingerprint: Callable[..., int]
    ) -> None:
        self._key = kernel and weakref.ref(kernel)
        self._first_groups, self._fingerprint = first_groups, fingerprint
        self._groups: dict[Hashable, dict[int, int]] = {}
        self._kept: list[object] = []
        self._first = 0

    def add(
        self,
        variant: Any,
        guards: list[Guard],
        captures: Sequence[Capture] = (),
        args: tuple[Any, ...] = (),
    ) -> None:
        """`args` are those of a call that the variant accepts, and hold its constants."""
        plain = [capture for capture in captures if not _is_computed(capture)]
        watched = plain + [_computed(capture) for capture in captures if _is_computed(capture)]
        guard_array = (Guard * len(guards))(*guards)
        values = (CapturedValue * len(watched))(
            *(CapturedValue(*map(id, each)) for each in watched)
        )
        variant.guards, variant.guard_count = ctypes.addressof(guard_array), len(guards)
        variant.captures, variant.capture_count = ctypes.addressof(values), len(watched)
        variant.plain_capture_count = len(plain)
        variant.tensor_count = sum(guard.kind == TENSOR for guard in guards)
        variant.scalar_count = sum(guard.kind not in (TENSOR, CONST) for guard in guards)
        variant.required = sum(not guard.default for guard in guards)
        constants = [arg for arg, guard in zip(args, guards, strict=False) if guard.kind == CONST]
        self._kept.append((variant, guard_array, values, watched, constants))
        address = ctypes.addressof(variant)
        if len(self._kept) > _TRIED_IN_TURN:
            extents = (extent == ANY for guard in guards for extent in guard.shape)  # type: ignore[attr-defined]
            names = ((id(holder), name) for holder, name, _ in plain)
            group = self._groups.setdefault((*extents, *names), {})
            fingerprint, is_new = self._fingerprint(address, args), not group
            variant.next_alike = group.get(fingerprint, 0)
            group[fingerprint] = address
            if not is_new:
                return
            variant.by_fingerprint = id(group)
        variant.next_group = self._first
        self._first = self._first_groups[self._key] = address

    def __del__(self) -> None:
        self._first_groups.pop(self._key, None)


class _Computed:
    """Stands in for a property, which gives a new object each time even if its value stays."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    @property
    def value(self) -> Any:
        holder, name, old = self._capture
        new = getattr(holder, name)
        same = type(new) is type(old) and (new == old or repr(new) == repr(old))
        return old if same else new


def _is_computed(capture: Capture) -> bool:
    holder, name, value = capture
    return type(holder) is not dict and getattr(holder, name) is not value


def _computed(capture: Capture) -> Capture:
    return Capture(_Computed(capture), "value", capture.value)
