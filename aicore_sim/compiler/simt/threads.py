"""A thread's position, checks and prints, and the barriers and fences between threads."""

import functools
from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import I64, U32
from aicore_sim.compiler.instructions.launch import SYNCALL
from aicore_sim.compiler.instructions.printing import record_print
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import require_simt, warp_instruction
from aicore_sim.compiler.simt_context import simt_field
from aicore_sim.compiler.table import spelled
from runtime.limits import MAX_THREADS

_SKIPPED_BARRIER = (
    "thread {1} waits at this barrier, but thread {0} has returned or gone another way, so the "
    "chip would hang. Every thread of the block must reach the same `pl.syncthreads()`: move it "
    "out of the branch, and guard the work instead of returning early."
)


def _lower_block_position(lowering: SimtLowering, op: ir.Op) -> Reg:
    return simt_field(lowering, op.options["name"], op.options.get("axis", 0))


def _lower_thread_position(lowering: SimtLowering, op: ir.Op) -> Reg:
    first = lowering.frame.first_thread + op.options["axis"] * MAX_THREADS
    address = simt_field(lowering, "thread_idx") + first * U32.size
    return lowering.code.load(address, U32, lowering.lanes).to(I64)


def _lower_check(lowering: SimtLowering, op: ir.Op) -> None:
    code, holds = lowering.code, lowering.reg(op.operands[0])
    failing = lowering.active_where(~holds) if holds.lanes > 1 else lowering.mask.get()
    with code.when(failing.differs(0) if holds.lanes > 1 else ~holds, rarely=True):
        values = [lowering.reg(x) for x in op.operands[1:]]
        kind, template = op.options["kind"], op.options["template"]
        lowering.fail_in_lane(lowering.lowest(failing), op.place, kind, template, values)


def _lower_print(lowering: SimtLowering, op: ir.Op) -> None:
    with lowering.each_lane(*map(lowering.reg, op.operands)) as (lane, *values):
        record_print(lowering, op, lowering.frame.first_thread + lane, values)


def _lower_barrier(lowering: SimtLowering, op: ir.Op) -> None:
    here = lowering.mask.get()
    missing = lowering.existing_lanes() ^ here
    with lowering.code.when(missing.differs(0), rarely=True):
        threads = [lowering.frame.first_thread + lowering.lowest(x) for x in (missing, here)]
        lowering.fail(op.place, "barrier-divergence", _SKIPPED_BARRIER, threads, abi.HANG)
    site = lowering.site(op.place, "barrier-divergence", _SKIPPED_BARRIER)
    lowering.service(abi.SYNC_THREADS, site)


def _lower_sync_all(lowering: SimtLowering, op: ir.Op) -> None:
    _lower_barrier(lowering, op)
    with lowering.code.when(lowering.frame.first_thread.equals(0)):
        SYNCALL.lower(lowering, op)
    _lower_barrier(lowering, op)


def _lower_fence(lowering: SimtLowering, op: ir.Op) -> None:
    # A block's warps all run on one thread of the host.
    scope = 'syncscope("singlethread")' if op.options["scope"] == "block" else ""
    lowering.code.line(f"fence {scope} seq_cst")
    if op.options["scope"] == "task":
        watching.tell(lowering, abi.FENCE)


BLOCK_POSITION = warp_instruction("block_position", _lower_block_position, replaces="position")
THREAD_POSITION = warp_instruction("thread_position", _lower_thread_position, "varying")
SYNC_THREADS = warp_instruction("syncthreads", _lower_barrier)
FENCE = warp_instruction("threadfence", _lower_fence, meets=True)
warp_instruction("thread_check", _lower_check, replaces="check")
warp_instruction("thread_print", _lower_print, replaces="print")
warp_instruction("thread_sync_all", _lower_sync_all, replaces="SYNCALL", waits_for_blocks=True)


def _position(b: Builder, position: Any, axis: int) -> Any:
    require_simt(b, f"{position.name}.{'xyz'[axis]}")
    instruction = THREAD_POSITION if position is pl.thread_idx else BLOCK_POSITION
    return b.emit(instruction, [], ir.Value(I64, weak=True), name=position.name, axis=axis)


for _axis, _name in enumerate("xyz"):
    # Tile kernels have the `.x` of the other two.
    _holders = (pl.thread_idx, pl.block_dim, *((pl.block_idx, pl.grid_dim) if _axis else ()))
    spelled(*((holder, _name) for holder in _holders))(functools.partial(_position, axis=_axis))


@spelled(pl.syncthreads)
def _syncthreads(b: Builder) -> None:
    require_simt(b, "syncthreads")
    b.emit(SYNC_THREADS, [])


@spelled(pl.threadfence)
def _threadfence(b: Builder) -> None:
    require_simt(b, "threadfence")
    b.emit(FENCE, [], scope="task")


@spelled(pl.threadfence_block)
def _threadfence_block(b: Builder) -> None:
    require_simt(b, "threadfence_block")
    b.emit(FENCE, [], scope="block")
