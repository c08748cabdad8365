"""What lies where in a core's memories, once `resources` has placed it."""

from collections.abc import Iterator, Sequence
from typing import Any

from aicore_sim.compiled import MemoryMap, Occupant
from aicore_sim.compiler import ir
from aicore_sim.compiler.memory_plan import capacities
from aicore_sim.compiler.resources import Resources
from aicore_sim.compiler.simt.nodes import declared_arrays
from runtime.settings import Chip


def memory_maps(program: ir.Program, resources: Resources, chip: Chip) -> Iterator[MemoryMap]:
    """One for each memory that the kernel's core has."""
    sizes = capacities(chip)
    sizes["UB"] = resources.ub_capacity
    for memory, capacity in sizes.items():
        if (memory == "UB") == (program.kernel.core == "aiv"):
            occupants = set(_occupants(program, memory))
            if memory == "UB" and resources.string_ub_bytes:
                strings = resources.used[memory], resources.string_ub_bytes
                occupants.add(Occupant(*strings, "format strings"))
            yield MemoryMap(program.kernel.name, memory, capacity, tuple(sorted(occupants)))


def _occupants(program: ir.Program, memory: ir.Memory) -> Iterator[Occupant]:
    for op in declared_arrays(program.body, "shared"):
        array = op.options["array"]
        yield Occupant(array.offset, array.nbytes, label_of(array, array.shape, op.place))
    for op in ir.operations(program.body):
        tile, buffer = op.writes, op.options.get("buffer")
        if buffer and buffer.slot.memory == memory:
            label = label_of(buffer.slot, buffer.shape, op.place)
            yield Occupant(buffer.slot.address, buffer.nbytes, label)
        elif tile and tile.memory == memory and not isinstance(tile, ir.Window):
            yield Occupant(tile.address, tile.nbytes, label_of(tile, tile.shape, tile.place))


def label_of(thing: Any, shape: Sequence[int], place: ir.Place) -> str:
    name = f"`{thing.name}`" if thing.name else "a temporary"
    return f"{name}, {'x'.join(map(str, shape))} {thing.dtype} ({place.source})"
