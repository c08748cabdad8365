"""What the checks have in common: their sites and tags, and where their state is."""

from aicore_sim import hazard_abi as abi
from aicore_sim.abi import FAIL
from aicore_sim.compiled import Access, BufferLayout
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.instructions.flags import FLAG_IDS, SET_FLAG, WAIT_FLAG
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from aicore_sim.lang import Pipe

_ALLOWANCES = {
    "pipe-hazard": abi.ALLOWS_PIPE_HAZARD,
    "stale-read": abi.ALLOWS_STALE_READ,
    "unflushed-store": abi.ALLOWS_UNFLUSHED_STORE,
    "false-sharing": abi.ALLOWS_FALSE_SHARING,
}


def state(lowering: Lowering, field: str) -> Reg:
    """The address of a field of the core's `Hazards`."""
    return lowering.core_field("hazards") + offset_of(abi.Hazards, field)


def number_of(pipe: Pipe) -> int:
    return abi.PIPES.index(pipe.name)


def clock_of(lowering: Lowering, pipe: Pipe) -> Reg:
    return state(lowering, "clocks") + number_of(pipe) * abi.CLOCK_LANES * I64.size


def fail(lowering: Lowering, finding: int, site: Reg, other_site: Reg, where: Reg) -> None:
    lowering.set_fault_values([lowering.reg(finding), other_site, other_site, where])
    lowering.service(FAIL, site)
    lowering.code.leave("unreachable")


def call(lowering: Lowering, service: str, *operands: Reg | ir.Index) -> None:
    lowering.service(service, *(x if isinstance(x, Reg) else lowering.reg(x) for x in operands))


def overlapping_buffers(ops: list[ir.Op]) -> list[list[ir.Buffer]]:
    """The buffers in use, in sets that share no byte with another set. Each is in address order."""
    tiles = (x for op in ops for x in (*op.reads, op.writes))
    buffers = dict.fromkeys(x.buffer for x in tiles if isinstance(x, ir.Window))
    sets: list[list[ir.Buffer]] = []
    for buffer in sorted(buffers, key=lambda each: (each.slot.memory, each.slot.address)):
        is_beside = sets and sets[-1][0].slot.memory == buffer.slot.memory
        if is_beside and buffer.slot.address < end_of(sets[-1]):
            sets[-1].append(buffer)
        else:
            sets.append([buffer])
    return sets


def end_of(buffers: list[ir.Buffer]) -> int:
    return max(buffer.slot.address + buffer.nbytes for buffer in buffers)


def layout_of(buffer: ir.Buffer, start: int, unit: int = 1) -> BufferLayout:
    """As it lies from `start` on, in steps of `unit` bytes."""
    slot = buffer.slot
    steps = (n // unit for n in (slot.nbytes, slot.pitch, slot.dtype.size))
    return BufferLayout(buffer.shape, start, *steps)


def extents_read(lowering: Lowering, op: ir.Op, tile: ir.Tile) -> tuple[Reg, Reg]:
    """How many of an operand's rows and columns have a say in the result."""
    rows, columns = map(lowering.reg, tile.valid)
    if op.instruction.compute and tile.valid != op.result.valid:
        rows, columns = map(numerics.minimum, (rows, columns), map(lowering.reg, op.result.valid))
    return rows, columns


class Sites:
    def __init__(self, ops: list[ir.Op]) -> None:
        used: dict[tuple[str, str], set[ir.Index]] = {}
        for op in ops:
            if op.instruction in (SET_FLAG, WAIT_FLAG):
                pair = op.options["src"].name, op.options["dst"].name
                used.setdefault(pair, set()).add(op.operands[0])
        spare_flags = {}
        for pair, ids in used.items():
            # An id that is worked out at run time is most likely a low one.
            spare = [n for n in range(FLAG_IDS) if n not in ids] or [FLAG_IDS - 1]
            spare_flags[pair] = spare[0 if all(type(n) is int for n in ids) else -1]
        self._spare_flags = tuple(spare_flags.items())

    def new(
        self,
        lowering: Lowering,
        op: ir.Op,
        name: str | None,
        writes: bool = False,
        rank: int | None = None,
        layout: BufferLayout | None = None,
    ) -> int:
        lowering.site(op.place, "pipe-hazard", name or "")
        access = Access(op.pipe.name, writes, name, rank, layout, self._spare_flags)
        lowering.sites[-1] = lowering.sites[-1]._replace(access=access)
        return len(lowering.sites) - 1


def tag_of(op: ir.Op, site: int, writes: bool, slot: int = 0) -> int:
    allowed = sum(bit for hazard, bit in _ALLOWANCES.items() if op.place.allows(hazard))
    place = site << abi.TAG_SITE_AT | slot << abi.TAG_SLOT_AT
    return place | allowed | number_of(op.pipe) << abi.TAG_PIPE_AT | writes * abi.TAG_WRITES
