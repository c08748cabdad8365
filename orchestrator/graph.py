"""A recorded graph, and binding it to tensors for a replay.

The recorded arguments are sorted into *slots*: one for each swapped tensor, and one for the rest
of each buffer. A replay claims its slots, and the AICPU moves each argument with its slot, so the
host's work does not grow with the tasks.
"""

import ctypes
import functools
import itertools
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from sys import _getframe
from typing import Any, NamedTuple

import numpy as np

from orchestrator.call_site import CallSite, caller, source_of
from orchestrator.launch.arguments import check_tensor
from orchestrator.launch.launcher import Launcher, Task
from orchestrator.launch.variants import Command
from orchestrator.storage import Allocation, Storage
from orchestrator.tensor import Tensor
from orchestrator.transfer import Transfers
from runtime.board import (
    SIGNALS,
    WRITES,
    Binding,
    Move,
    Recording,
    TensorArgument,
)
from runtime.errors import UsageError, invalid_args

_MOVE = np.dtype(Move)
_serials = itertools.count(1)


class Argument(NamedTuple):
    """A recorded tensor argument that is no temporary of the graph."""

    tensor: Tensor
    offset: int  # of its record, in the recording
    origin: int
    access: int


class _Layout(NamedTuple):
    """A view, in elements. Axes of one element have the stride 1."""

    buffer: int
    origin: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        reach = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.origin + (reach + 1 if all(self.shape) else 0)


class _Slot(NamedTuple):
    layout: _Layout
    access: int
    arguments: list[Argument]


class _Plan(NamedTuple):
    """The slots for one choice of tensors to swap."""

    swapped: list[_Slot]
    fixed: dict[int, _Slot]  # by buffer
    claims: bytes  # of the fixed slots, and of the recording itself
    moves: Tensor
    scoped: list[Tensor]  # fixed tensors that a scope could end


class Graph:
    """What `with dev.record() as graph:` recorded."""

    def __init__(
        self, transfers: Transfers, storage: Storage, launcher: Launcher, discarded: deque[Tensor]
    ) -> None:
        self._transfers, self._storage = transfers, storage
        self._launcher, self._discarded = launcher, discarded
        self._records: Tensor | None = None
        self._plans: dict[tuple[tuple[int, _Layout], ...], _Plan] = {}
        self._unswapped: Tensor | None = None

    def _complete(
        self, records: Tensor, arguments: list[Argument], heap: object, tasks: int
    ) -> None:
        self._records, self._arguments, self._temporaries = records, arguments, heap
        self._task_count = tasks
        # The AICPU is told at the next recording, as a finaliser must not submit. Held from here,
        # the records outlive the graph even when it is collected as part of a cycle.
        weakref.finalize(self, self._discarded.append, records)

    def replay(
        self, swap: Mapping[Tensor, Tensor] | None = None, *, after: Iterable[Task] | Task = ()
    ) -> Task:
        """Run the recorded tasks again, ordered against other work as one task would be.

        `swap` maps recorded tensors to others of the same shape, strides and dtype. Every recorded
        view that lies inside one of its keys moves with it.
        """
        site, connection = caller(), self._transfers.connection
        connection.check_open()
        try:
            if self._records is None:
                raise invalid_args("the graph's `with dev.record()` block has not finished")
            if self._launcher.recording or self._storage.innermost().manual:
                raise invalid_args("a graph cannot be replayed in a recording or a manual scope")
            binding = self._bind({} if swap is None else swap, site)
            waits_for = self._launcher.checked_after(after)
        except UsageError as error:
            replayed = source_of(site).quoted("replayed at")
            raise UsageError(error.kind, f"{error.message}\n{replayed}") from None
        is_empty = self._records.size == ctypes.sizeof(Recording)
        call = (None,) if is_empty else (Command.REPLAY, binding._allocation.block.offset)
        task: Task = self._launcher.command(*call, after=waits_for, site=site, frame=_getframe(1))
        self._launcher.uncounted -= self._task_count
        return task

    def _bind(self, swap: Any, site: CallSite) -> Tensor:
        """A `Binding` in GM."""
        assert self._records is not None
        if not isinstance(swap, Mapping):
            raise invalid_args("`swap` must be a dict from recorded tensors to their replacements")
        for old, new in swap.items():
            self._check_pair(old, new)
        plan = self._plan_for(list(swap), site)
        for tensor in plan.scoped:
            check_tensor(self._transfers.connection, tensor, "a tensor of the graph")
        if not swap and self._unswapped is not None:
            return self._unswapped
        layouts = [self._layout(new) for new in swap.values()]
        self._check_aliasing(plan, list(swap.values()), layouts)
        claims = b"".join(
            _claim(layout, slot.access) for layout, slot in zip(layouts, plan.swapped, strict=True)
        )
        header = Binding(
            serial=next(_serials),
            recording=self._records._allocation.block.offset,
            moves=plan.moves._allocation.block.offset,
            move_count=plan.moves.size // ctypes.sizeof(Move),
            slot_count=len(plan.swapped) + len(plan.fixed) + 1,
        )
        content = np.frombuffer(bytes(header) + claims + plan.claims, np.uint8)
        binding = self._transfers.upload(content, site)
        if not swap:
            self._unswapped = binding
        return binding

    def _check_pair(self, old: Any, new: Any) -> None:
        if type(old) is not Tensor or type(new) is not Tensor:
            raise invalid_args("`swap` must map tensors to tensors")
        if old._allocation.transfers is not self._transfers:
            raise invalid_args("a key of `swap` belongs to another device")
        check_tensor(self._transfers.connection, new, "a value of `swap`")
        was, now = self._layout(old), self._layout(new)
        if (old.shape, was.strides, old.dtype) != (new.shape, now.strides, new.dtype):
            raise invalid_args(
                f"`swap` needs the same layout: {old.dtype} {old.shape} with strides {was.strides} "
                f"was recorded, and this is {new.dtype} {new.shape} with strides {now.strides}"
            )

    def _plan_for(self, keys: list[Tensor], site: CallSite) -> _Plan:
        name = tuple((key._key, self._layout(key)) for key in keys)
        if name not in self._plans:
            self._plans[name] = self._new_plan(keys, site)
        return self._plans[name]

    def _new_plan(self, keys: list[Tensor], site: CallSite) -> _Plan:
        assert self._records is not None
        unclaimed = {each.offset: each for each in self._arguments if each.tensor.size}
        recorded, outers = list(unclaimed.values()), [self._layout(key) for key in keys]
        inners = {each.offset: self._layout(each.tensor) for each in recorded}
        near: list[list[Argument]] = [[] for _ in keys]
        for number, other in _within_reach(outers, list(inners.values())):
            if recorded[other].tensor._allocation is keys[number]._allocation:
                near[number].append(recorded[other])
        swapped = []
        for key, outer, arguments in zip(keys, outers, near, strict=True):
            inside = self._inside(key, [each for each in arguments if each.offset in unclaimed])
            swapped.append(_Slot(outer, _joint_access(inside), inside))
            for argument in inside:
                del unclaimed[argument.offset]
        by_allocation: defaultdict[Allocation, list[Argument]] = defaultdict(list)
        for argument in unclaimed.values():
            by_allocation[argument.tensor._allocation].append(argument)
        fixed = {}
        for allocation, arguments in by_allocation.items():
            first = min(argument.origin for argument in arguments)
            end = max(inners[argument.offset].end for argument in arguments)
            layout = _Layout(allocation.block.buffer, first, (end - first,), (1,))
            fixed[layout.buffer] = _Slot(layout, _joint_access(arguments), arguments)
        moves = [
            (argument.offset, number, argument.origin - slot.layout.origin)
            for number, slot in enumerate([*swapped, *fixed.values()])
            for argument in slot.arguments
        ]
        table = np.array(moves, _MOVE).view(np.uint8)
        claims = [_claim(slot.layout, slot.access) for slot in fixed.values()]
        claims.append(_claim(self._layout(self._records), WRITES))
        firsts = (slot.arguments[0].tensor for slot in fixed.values())
        scoped = [tensor for tensor in firsts if tensor._allocation.scope]
        return _Plan(swapped, fixed, b"".join(claims), self._transfers.upload(table, site), scoped)

    def _inside(self, key: Tensor, arguments: list[Argument]) -> list[Argument]:
        """The arguments that lie inside the key. The others must lie outside it."""
        outer = self._layout(key)
        inside: list[Argument] = []
        covered = None
        if outer.end - outer.origin != key.size:  # it has gaps
            covered = np.zeros(outer.end - outer.origin, bool)
            np.ndarray(outer.shape, bool, covered, 0, outer.strides)[...] = True
        for argument in arguments:
            if not np.shares_memory(argument.tensor._view, key._view):
                continue
            inner = self._layout(argument.tensor)
            within = outer.origin <= inner.origin and inner.end <= outer.end
            if within and covered is not None:
                start = inner.origin - outer.origin
                within = bool(np.ndarray(inner.shape, bool, covered, start, inner.strides).all())
            if not within:
                raise invalid_args(
                    f"a recorded argument of shape {argument.tensor.shape} lies only partly inside "
                    f"a key of `swap` of shape {key.shape}. Swap a tensor that holds all of it."
                )
            inside.append(argument)
        if not inside:
            raise invalid_args(
                f"no recorded argument lies inside the key of `swap` of shape {key.shape}, other "
                "than the graph's own temporaries and what an earlier key took"
            )
        return inside

    def _check_aliasing(self, plan: _Plan, values: list[Tensor], layouts: list[_Layout]) -> None:
        """The recorded order is right only if what was apart, and is written, stays apart."""
        near: list[list[tuple[Tensor, int]]] = [[] for _ in values]
        for number, earlier in _within_reach(layouts, layouts) if len(values) > 1 else ():
            if earlier < number:
                near[number].append((values[earlier], plan.swapped[earlier].access))
        for value, layout, slot, others in zip(values, layouts, plan.swapped, near, strict=True):
            rest = plan.fixed.get(layout.buffer)
            if rest and rest.layout.origin < layout.end and layout.origin < rest.layout.end:
                others += ((argument.tensor, argument.access) for argument in rest.arguments)
            for other, access in others:
                if (access | slot.access) & WRITES and np.shares_memory(value._view, other._view):
                    raise invalid_args(
                        f"after `swap`, a tensor of shape {value.shape} would overlap another that "
                        "was apart from it when recorded, and the graph writes one of them. Use "
                        "another tensor, or record this case as a graph of its own."
                    )

    def _layout(self, tensor: Tensor) -> _Layout:
        view, block = tensor._view, tensor._allocation.block
        start = view.ctypes.data - self._transfers.connection.memory.address - block.offset
        pairs = zip(view.shape, view.strides, strict=True)
        strides = tuple(stride // view.itemsize if size > 1 else 1 for size, stride in pairs)
        return _Layout(block.buffer, start // view.itemsize, view.shape or (1,), strides or (1,))


def _within_reach(left: list[_Layout], right: list[_Layout]) -> Iterator[tuple[int, int]]:
    """The numbers of a left and a right view that may overlap, without trying every pair."""
    starts = sorted(
        ((layout.buffer, layout.origin), (layout.buffer, layout.end), side, number)
        for side, layouts in enumerate((left, right))
        for number, layout in enumerate(layouts)
    )
    begun: list[list[tuple[tuple[int, int], int]]] = [[], []]
    for start, end, side, number in starts:
        begun[1 - side] = [other for other in begun[1 - side] if other[0] > start]
        yield from ((other, number) if side else (number, other) for _, other in begun[1 - side])
        begun[side].append((end, number))


def _joint_access(arguments: list[Argument]) -> int:
    accesses = {argument.access for argument in arguments}
    joint = functools.reduce(operator.or_, accesses)
    return joint if all(access & SIGNALS for access in accesses) else joint & ~SIGNALS


def _claim(layout: _Layout, access: int) -> bytes:
    return bytes(TensorArgument(access=access, rank=len(layout.shape), **layout._asdict()))
