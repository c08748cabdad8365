"""The calls that tell a watched core what its kernel does in GM (see `runtime.races`).

Whether a task is watched is only known when it runs, so each call hangs on a bit of
`CoreContext.watched`. An access whose line allows the hazard is simply not told.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

from aicore_sim import abi
from aicore_sim.compiled import FixedAccess, Watching
from aicore_sim.compiler import ir
from aicore_sim.compiler.block_parts import private_slots, private_slots_in_block
from aicore_sim.compiler.element_types import BOOL, I64, U8
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from aicore_sim.compiler.whole_views import elements_of, fixed_accesses
from runtime.board import NO_SITE
from runtime.history import ATOMIC, IN_STEP, READ, SYNCHRONISES, USES_SIGNALS, WRITE

KINDS = {"read": READ, "write": WRITE, "update": ATOMIC}
_LARGE_TILE_BYTES = 1024  # worth taking the lock for


def summary(lowering: Lowering, programs: Sequence[ir.Program]) -> Watching:
    """Once the kernel has been lowered. A MIX task has a program for each core."""
    kinds = lowering.logged_kinds
    ops = [op for program in programs for op in ir.operations(program.body)]
    orders = [op for op in ops if op.instruction.orders_cores]
    order = SYNCHRONISES * bool(orders or lowering.orders_by_atomics)
    order |= USES_SIGNALS * any(op.instruction.gm for op in orders)
    kernel, is_checked = programs[0].kernel, lowering.settings.checks == "all"
    is_plain = is_checked and type(lowering) is Lowering
    is_alone = is_plain or (is_checked and kernel.is_simt)  # not a MIX task
    # A manual kernel asks which writes came before a line was cached, so it needs its own events.
    if is_alone and orders and kernel.sync != "manual" and not lowering.orders_by_atomics:
        order |= IN_STEP * all(op.instruction.waits_for_blocks for op in orders)
    grid_axes = is_checked * (3 if kernel.is_simt else 1)
    return Watching(
        logged_slots=sum(1 << slot for slot in kinds),
        atomic_slots=sum(1 << slot for slot in kinds if kinds[slot] == {ATOMIC}),
        private_slots=tuple(private_slots(programs, axis) for axis in range(grid_axes)),
        private_in_block=private_slots_in_block(programs) if grid_axes and programs[1:] else -1,
        tile_slots=_tile_slots(ops) if is_plain else 0,
        order=order,
        fixed_accesses=_fixed_accesses(lowering, programs[0]) if is_plain else None,
    )


def _tile_slots(ops: Sequence[ir.Op]) -> int:
    slots = -1
    for op in ops:
        if op.instruction.gm in ("write", "update"):
            is_logged_tile = op.instruction.mnemonic == "TSTORE" and _hazards(op, False)
            if not is_logged_tile or op.operands[1].storage.nbytes < _LARGE_TILE_BYTES:
                slots &= ~(1 << op.view.tensor.slot)
    return slots


def _fixed_accesses(lowering: Lowering, program: ir.Program) -> tuple[FixedAccess, ...] | None:
    if (accesses := fixed_accesses(program)) is None:
        return None
    by_slot = [FixedAccess()] * len(program.tensors)
    for op in accesses:
        slot, field = op.view.tensor.slot, "load_site" if op.result else "store_site"
        if getattr(by_slot[slot], field) == NO_SITE:
            by_slot[slot] = by_slot[slot]._replace(
                elements=elements_of(op), **{field: _site(lowering, op)}
            )
    return tuple(by_slot)


def _site(lowering: Lowering, op: ir.Op) -> int:
    return int(lowering.site(op.place, "data-race", op.view.tensor.name).name)


def _hazards(op: ir.Op, in_cache: bool) -> int:
    """The bits of a tag that say what to look for."""
    shares_line = in_cache and op.instruction.gm == "write" and not op.place.allows("false-sharing")
    return abi.TAG_LOGGED * (not op.place.allows("data-race")) | abi.TAG_SHARES_LINE * shares_line


def tag_of(lowering: Lowering, op: ir.Op, flags: int) -> Reg:
    tensor, kind = op.view.tensor, KINDS[str(op.instruction.gm)]
    site = _site(lowering, op)
    shift = tensor.dtype.size.bit_length() - 1
    place = site << abi.TAG_SITE_AT | tensor.slot << abi.TAG_SLOT_AT | shift << abi.TAG_SHIFT_AT
    return lowering.code.constant(place | flags | kind)


def is_set(lowering: Lowering, bit: int) -> Reg:
    return (lowering.core_field("watched") & bit).differs(0)


def is_logged(lowering: Lowering, op: ir.Op, in_cache: bool = False) -> Reg | None:
    """Whether the core wants to be told of the access; None if it never does."""
    if lowering.settings.checks != "all" or not _hazards(op, in_cache):
        return None
    slot = op.view.tensor.slot
    lowering.logged_kinds.setdefault(slot, set()).add(KINDS[str(op.instruction.gm)])
    return is_set(lowering, 1 << slot)


def is_left_to_store(lowering: Lowering, op: ir.Op) -> Reg:
    """Whether the tile has yet to reach GM, once it has been logged."""
    if lowering.settings.checks != "all":
        return lowering.reg(0).equals(0)
    return (lowering.core_field("kept_in_gm") & 1 << op.view.tensor.slot).equals(0)


def log_element(lowering: Lowering, op: ir.Op, address: Reg, value: Reg | None) -> None:
    in_cache = op.instruction.cached
    if logged := is_logged(lowering, op, in_cache):
        with lowering.code.when(logged):
            tag, done = tag_of(lowering, op, _hazards(op, in_cache)), lowering.code.label()
            if in_cache and lowering.loop_depth:
                _extend_run(lowering, op, tag, address, value, done)
            bits = lowering.reg(0) if value is None else _as_stored(value).bits().to(I64)
            lowering.service(abi.LOG_ELEMENT, tag, address, bits)
            lowering.code.begin(done)


def _extend_run(
    lowering: Lowering, op: ir.Op, tag: Reg, address: Reg, value: Reg | None, done: str
) -> None:
    """Jump to `done` if the element continues its site's run, which a call would cost more than."""
    code, size = lowering.code, op.view.dtype.size
    latest = (int(tag.name) >> abi.TAG_SITE_AT) % abi.OPEN_RUNS * I64.size
    run = code.load(lowering.core + (offset_of(abi.CoreContext, "open_runs") + latest), I64)

    def field(name: str) -> Reg:
        return code.load(run + offset_of(abi.Run, name), I64)

    # A branch for each test, as that takes half the instructions of combining them.
    otherwise = code.label()
    code.jump_if(run.equals(0), otherwise, rarely=True)
    code.jump_if(field("tag").differs(tag), otherwise, rarely=True)
    code.jump_if(field("stop").differs(address), otherwise, rarely=True)
    if value is not None:
        used = address - field("start")
        code.jump_if(used + (size + I64.size) > field("room"), otherwise, rarely=True)
        code.store(run + used + ctypes.sizeof(abi.Run), value)
    code.store(run + offset_of(abi.Run, "stop"), address + size)
    code.jump(done)
    code.begin(otherwise)


def log_tile(lowering: Lowering, op: ir.Op, *operands: Reg) -> None:
    """The operands are those of `abi.LOG_TILE` after its tag."""
    if logged := is_logged(lowering, op):
        with lowering.code.when(logged):
            lowering.service(abi.LOG_TILE, tag_of(lowering, op, abi.TAG_LOGGED), *operands)


def _as_stored(value: Reg) -> Reg:
    return value.to(U8) if value.dtype is BOOL else value


def tell(lowering: Lowering, service: str, *operands: Reg) -> None:
    if lowering.settings.checks == "all":
        with lowering.code.when(is_set(lowering, abi.WATCHED)):
            lowering.service(service, *operands)


def _counter_tag(lowering: Lowering, op: ir.Op) -> Reg:
    return tag_of(lowering, op, abi.TAG_LOGGED) if op.instruction.gm else lowering.reg(0)


@contextlib.contextmanager
def releasing(lowering: Lowering, op: ir.Op, counter: Reg, amount: Reg) -> Iterator[None]:
    """Around the code that adds to a signal's or a FIFO's counter."""
    tell(lowering, abi.RELEASE, _counter_tag(lowering, op), counter, amount)
    yield
    tell(lowering, abi.UNLOCK)


def acquire(lowering: Lowering, op: ir.Op, counter: Reg, at_least: Reg) -> None:
    """After the wait for such a counter."""
    tell(lowering, abi.ACQUIRE, _counter_tag(lowering, op), counter, at_least)
