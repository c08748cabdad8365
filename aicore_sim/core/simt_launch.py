"""What a core calls in place of a kernel that cannot take the plain path."""

from aicore_sim.abi import CORE_CONTEXT_SLOT, SIMT_ALIGNMENT, SimtContext
from aicore_sim.core.services import core_hang
from aicore_sim.core.state import Core, Warps
from runtime.board import LaunchShape
from runtime.limits import MAX_CALLABLES, MAX_THREADS
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, at, field_address, size_of, words_at
from runtime.native.submissions import shape_of
from runtime.native.system import allocate, call_pointer, reserve_pages
from runtime.records import I64, Array

_INDEXED_THREADS = 32 * 32  # that a tile kernel's gathers and scatters run as


@export
def launch_misaligned(args: Array[I64]) -> None:
    core = at(Core, args[CORE_CONTEXT_SLOT])
    code = core.worker.board.callables[core.submission.callable]
    core.context.fault_values[0] = code.code_offset
    core.context.fault_values[1] = code.code_offset % SIMT_ALIGNMENT
    core_hang(core, code.misaligned_site)


@export
def launch_simt(args: Array[I64]) -> None:
    """Set up the SIMT context, then call the kernel's function pointer."""
    core = at(Core, args[CORE_CONTEXT_SLOT])
    simt = core.context.simt
    if not core.warps:
        core.warps = at(Warps, allocate(size_of(Warps)))
        words_at(field_address(simt, "thread_idx"))[0] = reserve_pages(3 * 4 * MAX_THREADS)
    if core.submission.has_shape:
        _describe_block(simt, shape_of(core.submission), core.local.block_index)
    else:
        simt.threads = _INDEXED_THREADS
    call_pointer(core.worker.entries[MAX_CALLABLES + core.submission.callable], address_of(args))
    simt.threads = 0


@native
def _describe_block(simt: SimtContext, shape: LaunchShape, block: int) -> None:
    reshaped = False
    for axis in range(3):
        reshaped |= simt.block_dim[axis] != shape.threads[axis]
        simt.block_dim[axis], simt.grid_dim[axis] = shape.threads[axis], shape.blocks[axis]
        simt.block_idx[axis] = block % shape.blocks[axis]
        block //= shape.blocks[axis]
    simt.threads = shape.threads[0] * shape.threads[1] * shape.threads[2]
    if reshaped:
        for thread in range(simt.threads):
            rest = thread
            for axis in range(3):
                simt.thread_idx[axis * MAX_THREADS + thread] = rest % shape.threads[axis]
                rest //= shape.threads[axis]
