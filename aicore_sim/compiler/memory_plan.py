"""Gives every tile an on-chip address. Tiles that are never needed together may share bytes."""

import collections
from collections.abc import Iterable

from aicore_sim.compiler import ir
from runtime.errors import CompileError, format_bytes
from runtime.records import CACHE_LINE, round_up
from runtime.settings import Chip

Live = frozenset[ir.Storage]


def capacities(chip: Chip) -> dict[ir.Memory, int]:
    return {
        "UB": chip.ub_bytes,
        "L1": chip.l1_bytes,
        "L0A": chip.l0a_bytes,
        "L0B": chip.l0b_bytes,
        "L0C": chip.l0c_bytes,
    }


def place_tiles(program: ir.Program, chip: Chip) -> dict[ir.Memory, int]:
    """Set each `Storage.address`, and return the bytes used of each memory."""
    lifetimes = _Lifetimes()
    lifetimes.live_before(program.body, frozenset())
    lifetimes.drop_unused_joins(program.body)
    ops = [op for op in ir.operations(program.body) if op.writes]
    slots = _share_slots(ops, lifetimes.after)
    used = {}
    for memory, capacity in capacities(chip).items():
        own = [slot for slot in dict.fromkeys(slots.values()) if slot.tiles[0].memory == memory]
        used[memory] = _pack(own, capacity)
        if used[memory] > capacity:
            moments = [
                (op, {slots[tile] for tile in (*lifetimes.after[op], *op.reads, op.writes) if tile})
                for op in ops
            ]
            raise _overflow(program, chip, own, moments, used[memory])
    return used


class _Lifetimes:
    """Which tiles still have a reader after each operation."""

    def __init__(self) -> None:
        self.after: dict[ir.Op, Live] = {}
        self._at: dict[ir.Region | ir.Loop, Live] = {}  # a region's end, or a loop's start

    def live_before(self, block: ir.Block, live: Live) -> Live:
        for node in reversed(block):
            if isinstance(node, ir.Op):
                self.after[node] = live
                if (node.reads or node.writes) and not self._is_unused_join(node):
                    live = live.difference([node.writes]).union(node.reads)
            elif isinstance(node, ir.If):
                live = self.live_before(node.then, live) | self.live_before(node.otherwise, live)
            elif isinstance(node, ir.Region):
                self._at[node] = live
                live = self.live_before(node.body, live)
            elif isinstance(node, ir.Exit):
                live = self._at[node.region]
            else:
                start = self._at.setdefault(node, frozenset())
                while (live := self.live_before(node.body, start)) != start:
                    self._at[node] = start = live
        return live

    def _is_unused_join(self, op: ir.Op) -> bool:
        return "joins_paths" in op.options and op.writes not in self.after[op]

    def drop_unused_joins(self, body: ir.Block) -> None:
        for block in ir.blocks(body):
            block[:] = [n for n in block if not (isinstance(n, ir.Op) and self._is_unused_join(n))]


class _Slot:
    """Tiles of one layout that have the same address."""

    def __init__(self, tile: ir.Storage) -> None:
        self.tiles = [tile]
        self.nbytes = tile.nbytes
        self.rivals: set[ir.Storage] = set()  # the tiles that it must not overlap


def _share_slots(ops: list[ir.Op], after: dict[ir.Op, Live]) -> dict[ir.Storage, _Slot]:
    slots: dict[ir.Storage, _Slot] = {}
    for op in ops:
        slots.update((tile, _Slot(tile)) for tile in (*op.reads, op.result.storage))

    def keep_apart(tile: ir.Storage, others: Iterable[ir.Storage]) -> None:
        for other in others:
            if slots[other] is not slots[tile] and other.memory == tile.memory:
                slots[tile].rivals.add(other)
                slots[other].rivals.add(tile)

    def layout(tile: ir.Storage) -> object:
        return tile.memory, tile.shape, tile.dtype.size

    for op in ops:
        keep_apart(op.result.storage, after[op])
        if not op.instruction.in_place:
            keep_apart(op.result.storage, op.reads)
    # Joins first: sharing there saves a copy as well as space.
    for op in sorted(ops, key=lambda op: "joins_paths" not in op.options):
        for operand in op.reads:
            kept, merged = slots[operand], slots[op.result.storage]
            alike = layout(operand) == layout(op.result.storage)
            if alike and kept is not merged and kept.rivals.isdisjoint(merged.tiles):
                kept.tiles += merged.tiles
                kept.rivals |= merged.rivals
                slots.update(dict.fromkeys(merged.tiles, kept))
    for op in ops:  # an operand that the result does not replace exactly must stay clear of it
        keep_apart(op.result.storage, op.reads)
    return slots


def _pack(slots: list[_Slot], capacity: int) -> int:
    """First fit. The host is quicker on whole cache lines, so those are tried first."""
    by_size = sorted(slots, key=lambda slot: -slot.nbytes)
    by_rivals = sorted(slots, key=lambda slot: -len(slot.rivals))
    tops = []
    for order, alignment in (
        (by_size, CACHE_LINE),
        (by_size, ir.ROW_ALIGNMENT),
        (slots, ir.ROW_ALIGNMENT),
        (by_rivals, ir.ROW_ALIGNMENT),
    ):
        placed: set[ir.Storage] = set()
        for slot in order:
            address = 0
            for start, size in sorted((t.address, t.nbytes) for t in slot.rivals & placed):
                if address + slot.nbytes <= start:
                    break
                address = max(address, round_up(start + size, alignment))
            for tile in slot.tiles:
                tile.address = address
            placed.update(slot.tiles)
        tops.append(max((tile.address + tile.nbytes for tile in placed), default=0))
        if tops[-1] <= capacity:
            break
    return min(tops)


def _overflow(
    program: ir.Program,
    chip: Chip,
    slots: list[_Slot],
    moments: list[tuple[ir.Op, set[_Slot]]],
    needed: int,
) -> CompileError:
    memory = slots[0].tiles[0].memory
    totals = collections.Counter[int]()
    for number, (_, live) in enumerate(moments):
        totals[number] = sum(slot.nbytes for slot in live.intersection(slots))
    [(fullest, total)] = totals.most_common(1)
    op, live = moments[fullest]
    capacity = capacities(chip)[memory]
    gaps = "" if total > capacity else ", counting the gaps that earlier tiles leave,"
    lines = [
        f"`{program.kernel.name}` needs {format_bytes(total if total > capacity else needed)} of "
        f"{memory}{gaps} and {chip.name} has {format_bytes(capacity)}. It holds these at once:"
    ]
    for slot in sorted((slot for slot in slots if slot in live), key=lambda slot: -slot.nbytes):
        tile = min(slot.tiles, key=lambda tile: (not tile.name, tile.place.source))
        name = f"`{tile.name}`" if tile.name else "a temporary"
        lines.append(
            f"  {name} ({tile.place.source}), {tile.shape[0]}x{tile.shape[1]} {tile.dtype}, "
            f"takes {format_bytes(slot.nbytes)}"
        )
    split = "operands of `pl.matmul`, adding up with `acc=`" if memory[:2] == "L0" else "largest"
    lines.append(f"Work in smaller tiles: loop over parts of the {split}.")
    return CompileError("ub-overflow", "\n".join([*lines, op.place.quoted()]))
