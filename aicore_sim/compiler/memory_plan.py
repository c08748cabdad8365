"""Gives every tile an on-chip address. Tiles that are never needed together may share bytes."""

from collections.abc import Iterable

from aicore_sim.compiler import ir
from aicore_sim.compiler.lifetimes import Lifetimes, Live, outside_buffers
from runtime.errors import CompileError, format_bytes
from runtime.records import CACHE_LINE, round_up
from runtime.settings import Chip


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
    lifetimes = Lifetimes()
    lifetimes.live_before(program.body, frozenset())
    lifetimes.drop_unused_joins(program.body)
    ops = [op for op in ir.operations(program.body) if outside_buffers([op.writes])]
    manual = program.kernel.sync == "manual"
    slots = _share_slots(ops, lifetimes.after, manual)
    every_buffer = [op.options.get("buffer") for op in ir.operations(program.body)]
    used = {}
    for memory, capacity in capacities(chip).items():
        own = [slot for slot in dict.fromkeys(slots.values()) if slot.tiles[0].memory == memory]
        buffers = [each for each in every_buffer if each and each.slot.memory == memory]
        used[memory] = _pack(own, _place_buffers(program, chip, buffers), capacity)
        if used[memory] > capacity:
            moments = [
                (
                    op.place,
                    {
                        slots[t]
                        for t in outside_buffers([*lifetimes.after[op], *op.reads, op.writes])
                    },
                )
                for op in ops
            ]
            place, live = max(
                moments or [(buffers[-1].slot.place, set())],
                key=lambda moment: sum(slot.nbytes for slot in moment[1].intersection(own)),
            )
            held = [(1, slot.best_known) for slot in own if manual or slot in live]
            held += [(buffer.count, buffer.slot) for buffer in buffers]
            raise _overflow(program, chip, held, used[memory], place)
    lifetimes.refuse_stale_views(program.kernel)
    return used


def _first_gap(taken: Iterable[tuple[int, int]], nbytes: int, alignment: int) -> int:
    address = 0
    for start, size in sorted(taken):
        if address + nbytes <= start:
            break
        address = max(address, round_up(start + size, alignment))
    return address


def _place_buffers(
    program: ir.Program, chip: Chip, buffers: list[ir.Buffer]
) -> list[tuple[int, int]]:
    """Returns the address and size of each. Only those that the author placed may overlap."""
    taken: list[tuple[int, int]] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.at is None):
        slot, capacity = buffer.slot, capacities(chip)[buffer.slot.memory]
        if buffer.at is None:
            slot.address = _first_gap(taken, buffer.nbytes, ir.ROW_ALIGNMENT)
        elif buffer.at + buffer.nbytes <= capacity:
            slot.address = buffer.at
        else:
            raise CompileError(
                "ub-overflow",
                f"`{program.kernel.name}`: {buffer.label} takes {format_bytes(buffer.nbytes)} from "
                f"{buffer.at:#x} to {buffer.at + buffer.nbytes:#x}, and the usable {slot.memory} "
                f"of {chip.name} ends at {capacity:#x} ({format_bytes(capacity)}). Place it lower "
                f"or make it smaller.\n{slot.place.quoted()}",
            )
        taken.append((slot.address, buffer.nbytes))
    return taken


class _Slot:
    """Tiles of one layout that have the same address."""

    def __init__(self, tile: ir.Storage) -> None:
        self.tiles = [tile]
        self.nbytes = tile.nbytes
        self.rivals: set[ir.Storage] = set()  # the tiles that it must not overlap

    @property
    def best_known(self) -> ir.Storage:
        return min(self.tiles, key=lambda tile: (not tile.name, tile.place.source))


def _share_slots(
    ops: list[ir.Op], after: dict[ir.Op, Live], manual: bool
) -> dict[ir.Storage, _Slot]:
    """With `manual` sync, sharing would need flags that the author cannot know of."""
    slots: dict[ir.Storage, _Slot] = {}
    for op in ops:
        slots.update((tile, _Slot(tile)) for tile in outside_buffers([*op.reads, op.writes]))

    def keep_apart(tile: ir.Storage, others: Iterable[ir.Storage]) -> None:
        for other in outside_buffers(others):
            if slots[other] is not slots[tile] and other.memory == tile.memory:
                slots[tile].rivals.add(other)
                slots[other].rivals.add(tile)

    for op in ops:
        keep_apart(op.result.storage, after[op])
        if not op.instruction.in_place:
            keep_apart(op.result.storage, op.reads)
    # Joins first: sharing there saves a copy as well as space.
    for op in sorted(ops, key=lambda op: "joins_paths" not in op.options):
        for operand in (
            outside_buffers(op.reads) if "joins_paths" in op.options or not manual else ()
        ):
            kept, merged = slots[operand], slots[op.result.storage]
            alike = operand.layout == op.result.storage.layout
            if alike and kept is not merged and kept.rivals.isdisjoint(merged.tiles):
                kept.tiles += merged.tiles
                kept.rivals |= merged.rivals
                slots.update(dict.fromkeys(merged.tiles, kept))
    for op in ops:  # an operand that the result does not replace exactly must stay clear of it
        keep_apart(op.result.storage, slots if manual else op.reads)
    return slots


def _pack(slots: list[_Slot], buffers: list[tuple[int, int]], capacity: int) -> int:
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
            taken = [(tile.address, tile.nbytes) for tile in slot.rivals & placed]
            address = _first_gap(taken + buffers, slot.nbytes, alignment)
            for tile in slot.tiles:
                tile.address = address
            placed.update(slot.tiles)
        ends = [tile.address + tile.nbytes for tile in placed]
        tops.append(max([0, *ends, *map(sum, buffers)]))
        if tops[-1] <= capacity:
            break
    return min(tops)


def _overflow(
    program: ir.Program,
    chip: Chip,
    held: list[tuple[int, ir.Storage]],
    needed: int,
    place: ir.Place,
) -> CompileError:
    """`held` is what the memory holds when it is fullest: tiles, and how many of each."""
    held = sorted(held, key=lambda item: -item[0] * item[1].nbytes)
    total = sum(count * tile.nbytes for count, tile in held)
    memory = held[0][1].memory
    capacity = capacities(chip)[memory]
    gaps = "" if total > capacity else ", counting the gaps that earlier tiles leave,"
    lines = [
        f"`{program.kernel.name}` needs {format_bytes(total if total > capacity else needed)} of "
        f"{memory}{gaps} and {chip.name} has {format_bytes(capacity)}. It holds these at once:"
    ]
    for count, tile in held:
        name = f"`{tile.name}`" if tile.name else "a temporary"
        slots = f"{count} slots of " if count > 1 else ""
        lines.append(
            f"  {name} ({tile.place.source}), {tile.shape[0]}x{tile.shape[1]} {tile.dtype}, "
            f"takes {slots}{format_bytes(tile.nbytes)}"
        )
    split = "operands of `pl.matmul`, adding up with `acc=`" if memory[:2] == "L0" else "largest"
    lines.append(f"Work in smaller tiles: loop over parts of the {split}.")
    count, largest = held[0]
    room = largest.nbytes - -(-(total - capacity) // count)
    if memory == "UB" and ir.ROW_ALIGNMENT <= room < largest.nbytes:
        columns = room // ir.ROW_ALIGNMENT * ir.ROW_ALIGNMENT * 8 // largest.dtype.bits
        rows, columns = max(room // largest.pitch, 1), min(columns, largest.shape[1])
        lines[-1] += f" Beside the rest, that would fit as {rows}x{columns}."
    return CompileError("ub-overflow", "\n".join([*lines, place.quoted()]))
