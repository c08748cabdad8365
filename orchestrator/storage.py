"""Who owns which part of GM: tensors that live while referenced, and scopes' temporaries."""

import gc
import itertools
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar, Token
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.interrupts import Guarded, sure
from orchestrator.layout import Layout
from orchestrator.spares import MOST_SPARE_BYTES, Spares
from runtime.board import BUFFER_INDEX_BITS
from runtime.errors import UsageError, format_bytes, invalid_args
from runtime.global_memory import DISCARD_BYTES, EAGER_BYTES, HUGE_PAGE
from runtime.heap import WARM_HEAP_BYTES, Block, HeapRing, RecordedHeap
from runtime.limits import MAX_BUFFERS, MAX_SCOPE_DEPTH
from runtime.records import CACHE_LINE, round_up
from runtime.settings import HEAP_UNIT

if TYPE_CHECKING:
    from orchestrator.transfer import Transfers

_WARM_DROPPED_BYTES = 64 << 20  # as WARM_HEAP_BYTES, for tensors that the program has dropped
_new_tuple = tuple.__new__  # half the cost of calling a NamedTuple
_MANUAL_IDS = (1 << 32) - 1
_serials = itertools.count(1)  # shared by all devices, so that a key also tells them apart


class Scope(Guarded):
    """`with dev.scope():` owns the temporaries that `dev.alloc` makes inside it."""

    __slots__ = (
        *("_storage", "blocks", "depth", "ended", "manual", "manual_id"),
        *("outer", "recorded", "site", "size", "token"),
    )
    # Set when it is entered.
    depth: int
    manual_id: int  # of the outermost manual scope around it, or 0. Native code reads it.
    recorded: RecordedHeap | None  # of the recording that it is part of

    def __init__(
        self, storage: "Storage | None", site: CallSite | None, manual: bool = False
    ) -> None:
        self._storage, self.site, self.manual = storage, site, manual
        self.blocks: list[Block] = []
        self.size = 0
        self.entered = self.ended = False
        self.token: Token[Scope] | None = None
        self.outer: Scope | None = None

    def __enter__(self) -> None:
        if self.entered or not self._storage:
            raise invalid_args("a scope can be entered once; call `dev.scope()` again")
        self.entered = True
        self._storage.enter(self)

    @sure
    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.ended, self.manual_id = True, 0
        if self.outer and self._storage:
            self._storage.leave(self)
        self._storage = self.guard = None  # a context may outlast the device


class Allocation:
    """What all the views of one buffer share."""

    __slots__ = ("__weakref__", "block", "key", "scope", "site", "transfers")
    block: Block
    key: int
    site: CallSite
    transfers: "Transfers"
    scope: Scope | None  # of a temporary


class _Referenced(Allocation):
    """Any but a temporary: it lives while something refers to it."""

    __slots__ = ("dropped",)
    dropped: "deque[Block]"

    def __del__(self) -> None:
        # This can run in the middle of anything, so it only leaves a note.
        self.dropped.append(self.block)


class Storage:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._settings = connection.settings
        self._describe_buffer = connection.builtin("describe_buffer")
        self.renew = connection.builtin("renew_buffer")
        self._revoke = connection.builtin("revoke_buffers")
        self.spares = Spares(self._free)
        root = Scope(None, None)
        root.depth, root.manual_id, root.recorded = 0, 0, None
        # Each thread and asyncio task nests its own scopes, or one would end another's temporaries.
        self._entered = ContextVar("scope", default=root)
        connection.state.scope_variable = id(self._entered)
        self._heaps = [self._new_ring(WARM_HEAP_BYTES)]  # one for each depth
        self._dropped: deque[Block] = deque()
        self._dropped_ring = self._new_ring(_WARM_DROPPED_BYTES)
        self._free_indices: list[int] = []
        self._index_count = 0
        self._taken_bytes = 0  # with the spares
        self.recorded: RecordedHeap | None = None  # while recording
        self._manual_scopes = 0

    def _new_ring(self, soft_limit: int) -> HeapRing:
        least = 2 * self._settings.workers  # so that every worker has a scope to work on
        release = self.spares.release
        return HeapRing(self._connection, release, soft_limit=soft_limit, least_batches=least)

    @property
    def used_bytes(self) -> int:
        return self._taken_bytes - self.spares.ready_bytes

    def innermost(self) -> Scope:
        """The caller's."""
        scope = self._entered.get()
        while scope.ended:  # generators interleaved, or an asyncio task outlived its maker's scope
            assert scope.outer
            scope = scope.outer
        return scope

    @property
    def scope_bytes(self) -> int:
        scope = self.innermost()
        total = scope.size
        while scope.outer:
            scope = scope.outer
            total += 0 if scope.ended else scope.size
        return total

    def usage(self) -> tuple[int, int, int]:
        """The scope depth, the bytes in its heap ring, and the bytes in all of GM."""
        scope = self.innermost()
        return scope.depth, scope.size + self._heaps[scope.depth].waiting_bytes, self.used_bytes

    def enter(self, scope: Scope) -> None:
        with self._connection.lock:
            self._connection.check_open()
            outer = self.innermost()
            if outer.depth == MAX_SCOPE_DEPTH:
                raise invalid_args(f"scopes nest at most {MAX_SCOPE_DEPTH} deep")
            if outer.manual and not scope.manual:
                raise invalid_args("a scope inside a manual scope must be manual too")
            scope.outer, scope.depth = outer, outer.depth + 1
            scope.manual_id, scope.recorded = outer.manual_id, outer.recorded
            if scope.manual and not outer.manual:
                self._manual_scopes += 1
                scope.manual_id = self._manual_scopes % _MANUAL_IDS + 1
            if scope.manual:
                self._connection.state.open_manual_scopes += 1
            if len(self._heaps) == scope.depth:
                self._heaps.append(self._new_ring(WARM_HEAP_BYTES))
            scope.token = self._entered.set(scope)

    def leave(self, scope: Scope) -> None:
        """After Ctrl-C, this is called again."""
        if self._entered.get() is scope and scope.token:
            try:  # noqa: SIM105  (`suppress` would double the cost of a scope)
                self._entered.reset(scope.token)
            except ValueError:  # it was entered in another context
                pass
        with self._connection.lock:
            if scope.manual:
                scope.manual = False
                state = self._connection.state
                state.open_manual_scopes -= 1
                if not (state.open_manual_scopes or state.recording):
                    self._connection.board.manual_until = state.submitted
            if scope.blocks and self._connection.state.open:
                self._revoke(scope.blocks)
                blocks, scope.blocks = scope.blocks, []
                if scope.recorded:
                    scope.recorded.give_back(blocks)
                else:
                    submitted = self._connection.state.submitted
                    self._heaps[scope.depth].add(blocks, scope.size, submitted)
            scope.recorded = None  # a temporary that outlives it must not keep a graph's memory

    def require_recorder(self) -> None:
        """Nothing tells whether another thread's work is meant to be part of a recording."""
        if self.innermost().recorded is not self.recorded:
            raise invalid_args(
                "another thread or asyncio task is inside this device's `dev.record()`. Until that "
                "ends, no other may submit or allocate temporaries."
            )

    def new_tensor(self, layout: Layout) -> Allocation:
        with self._connection.lock:
            self._connection.check_open()
            if self._dropped or self._dropped_ring.waiting_bytes:
                self._collect_dropped()
                self._dropped_ring.throttle()
                self._dropped_ring.reclaim()
            return self._describe(self._allocate(round_up(layout.size, CACHE_LINE)), layout)

    def reuse_temporary(self, request: Hashable) -> tuple[Allocation, np.ndarray] | None:
        """A spare, with nothing written. None if this takes more: see `new_temporary`."""
        with self._connection.lock:
            scope = self._entered.get()
            heap = self._heaps[scope.depth]
            if scope.ended or scope.recorded or self.recorded or not self._connection.state.open:
                return None
            if not scope.blocks:
                heap.throttle()
            try:
                ready = self.spares.ready.get(request)
            except TypeError:  # such as a list for a shape
                return None
            if not ready:
                heap.reclaim()
                if not (ready := self.spares.ready.get(request)):
                    return None
            spare = ready[-1]
            block = spare.block
            index, _, size = block
            if scope.size + size + heap.waiting_bytes > self._settings.heap_bytes:
                return None
            del ready[-1]
            self.spares.ready_bytes -= size
            scope.blocks.append(block)
            scope.size += size
            allocation = Allocation()
            allocation.block, allocation.scope = block, scope
            allocation.key = key = next(_serials) << BUFFER_INDEX_BITS | index
            self.renew(key)
            return allocation, spare.view

    def new_temporary(self, layout: Layout, site: CallSite) -> Allocation:
        with self._connection.lock:
            self._connection.check_open()
            self.require_recorder()
            scope = self.innermost()
            heap = self._heaps[scope.depth]
            size = round_up(layout.size, HEAP_UNIT)
            spare = self._settings.heap_bytes - scope.size - size
            if spare < 0:
                raise self._heap_deadlock(scope, size, site)
            if self.recorded:
                block = self._recorded_temporary(scope, layout)
            else:
                if not scope.blocks:
                    heap.throttle()
                    heap.reclaim()
                heap.shrink_to(spare)
                block = self._allocate(size)
            scope.blocks.append(block)
            scope.size += size
            return self._describe(block, layout, scope)

    def _recorded_temporary(self, scope: Scope, layout: Layout) -> Block:
        assert self.recorded
        # Only inference could order a manual scope's tasks after the memory's last users.
        block = None if scope.manual else self.recorded.reuse(layout.described)
        if block is None:
            owner = self.new_tensor(layout)
            block = self.recorded.adopt(owner, owner.block, layout.described)
        return block

    def new_view_of(self, offset: int, layout: Layout) -> Allocation:
        """A buffer over memory that something else owns."""
        with self._connection.lock:
            self._connection.check_open()
            return self._describe(Block(self._new_index(), offset, 0), layout)

    def reclaim(self) -> None:
        """Free whatever no task can use any more."""
        if self._dropped or self._dropped_ring.waiting_bytes:
            with self._connection.lock:
                self._collect_dropped()
                self._dropped_ring.reclaim()

    def _collect_dropped(self) -> None:
        while self._dropped:
            block = self._dropped.popleft()
            self._revoke([block])  # in case a finaliser brought a tensor back
            self._dropped_ring.add([block], block.size, self._connection.state.submitted)

    def _allocate(self, size: int) -> Block:
        if self.spares.ready_bytes > MOST_SPARE_BYTES:  # the program has moved on to other shapes
            self.spares.give_up(size)
        return self._take(size) or self._take_after_draining(size)

    def _describe(self, block: Block, layout: Layout, scope: Scope | None = None) -> Allocation:
        if scope:
            allocation = Allocation()
        else:
            allocation = _Referenced()
            allocation.dropped = self._dropped
        allocation.block, allocation.scope = block, scope
        allocation.key = key = next(_serials) << BUFFER_INDEX_BITS | block.buffer
        self._describe_buffer(key, block.offset, layout.described)
        return allocation

    def _take(self, size: int) -> Block | None:
        has_index = self._free_indices or self._index_count < MAX_BUFFERS
        if not has_index or self._taken_bytes + size > self._settings.gm_bytes:
            return None
        offset = self._connection.allocator.take(size)
        if offset is None:
            return None
        self._taken_bytes += size
        if HUGE_PAGE <= size <= EAGER_BYTES:
            self._connection.memory.prefault(offset, size)
        return _new_tuple(Block, (self._new_index(), offset, size))

    def _new_index(self) -> int:
        if self._free_indices:
            return self._free_indices.pop()
        if self._index_count == MAX_BUFFERS:
            raise UsageError("out-of-memory", f"a device has at most {MAX_BUFFERS:,} buffers")
        self._index_count += 1
        return self._index_count - 1

    def _take_after_draining(self, size: int) -> Block:
        if size <= self._settings.gm_bytes:
            self.spares.clear()
            if block := self._take(size):
                return block
            for ring in (self._dropped_ring, *self._heaps):
                ring.shrink_to(0)
            self.spares.clear()
            if block := self._take(size):
                return block
            gc.collect()  # reference cycles may hold tensors that the program has dropped
            self._collect_dropped()
            self._dropped_ring.shrink_to(0)
            if block := self._take(size):
                return block
        raise UsageError(
            "out-of-memory",
            f"no room in GM for {format_bytes(size)}: "
            f"{self._index_count - len(self._free_indices):,} buffers (at most {MAX_BUFFERS:,}) "
            f"hold {format_bytes(self.used_bytes)} of {format_bytes(self._settings.gm_bytes)}. "
            "Drop tensors that are no longer needed, or raise `gm_bytes`.",
        )

    def _free(self, block: Block) -> None:
        connection = self._connection
        if block.size >= DISCARD_BYTES:
            connection.memory.discard(block.offset, block.size)
            connection.memory.discard(block.offset + connection.board.shadow_distance, block.size)
            connection.memory.discard_planes(block.offset, block.size)
        if block.size:
            connection.allocator.give_back(block.offset, block.size)
        self._free_indices.append(block.buffer)
        self._taken_bytes -= block.size

    def _heap_deadlock(self, scope: Scope, size: int, site: CallSite) -> UsageError:
        """Only this scope's end could free enough, and the host cannot reach it while it waits."""
        owner = "the root scope, which ends only with the device,"
        if scope.site:
            owner = f"the scope opened at {source_of(scope.site)}"
        return UsageError(
            "heap-deadlock",
            f"the heap ring of scope depth {scope.depth} can never free {format_bytes(size)}: it "
            f"has {format_bytes(self._settings.heap_bytes)}, and {owner} holds "
            f"{format_bytes(scope.size)} in {len(scope.blocks):,} temporaries until it ends. Give "
            "shorter-lived temporaries a `with dev.scope():` of their own, or raise `heap_bytes` "
            f"to at least {scope.size + size:,}.\n" + source_of(site).quoted("allocated at"),
        )
