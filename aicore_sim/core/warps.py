"""Runs a block's warps in order, each until it ends or waits at a barrier.

A warp that waits keeps a fiber of its own. One that ends leaves its fiber to the next.
"""

from aicore_sim.core.fibers import fiber_start, fiber_switch, new_stack
from aicore_sim.core.services import TICKS_BEFORE_SHARING, core_hang, core_poll
from aicore_sim.core.state import Core, Warp, Warps
from aicore_sim.core.thread_order import begin_history, order_everything
from runtime.board import Board
from runtime.native.functions import export, native
from runtime.native.pointers import NULL, address_of, field_address
from runtime.native.system import reserve_pages
from runtime.records import CACHE_LINE

_ENDED, _READY, _AT_BARRIER, _STALLED = range(4)

# A warp may be waiting for another, so a turn has an end. The checks count its accesses, which
# gives the same order, and so the same report, on every run. Time is then only a last resort.
_ACCESSES_A_TURN = 4096
_ACCESSES_A_SPIN = _ACCESSES_A_TURN // 64
_TICKS_A_TURN, _TICKS_A_CHECKED_TURN = 2, 250
_TURNS_AFTER_STALL = 256

# A call takes 16 bytes of a thread's stack, and kilobytes of the real one for its warp's vectors.
_HOST_BYTES_PER_STACK_BYTE = 2048
_MOST_HOST_BYTES = 256 << 20
_HEADROOM_BYTES = 1 << 20  # for the frame of the last call that is let through
_STAGGER_BYTES = 11 * CACHE_LINE  # or every fiber's frame would want the same sets of the cache


@export
def core_run_warps(core: Core, function: int, is_checked: int) -> None:
    board, simt, warps = core.worker.board, core.context.simt, core.warps
    count = (simt.threads + board.warp_size - 1) // board.warp_size
    host_bytes = min(board.simt_stack_size * _HOST_BYTES_PER_STACK_BYTE, _MOST_HOST_BYTES)
    warps.barriers_passed, warps.is_checked, warps.stalled = 0, is_checked, NULL
    if is_checked:
        begin_history(core)
    kept = 0
    for number in range(count):
        warp = warps.fibers[kept]
        if not warp.stack_top:
            _make_fiber(board, warp, host_bytes, kept)
        simt.first_thread, simt.stack_base = number * board.warp_size, warp.thread_stacks
        simt.host_stack_limit = warp.stack_top - host_bytes
        warp.number, warp.state, warp.next_kept, warps.running = number, _ENDED, NULL, warp
        warps.ticks = warps.accesses = 0
        save_at = field_address(warps, "stack_pointer")
        fiber_start(save_at, warp.stack_top, function, address_of(core.args))
        kept += warp.state != _ENDED
    for index in range(1, kept):
        warps.fibers[index - 1].next_kept = warps.fibers[index]
    while not warps.stalled and (_resume(warps, kept) or _open_barrier(core, kept, count)):
        pass
    if warps.stalled:
        for _ in range(_TURNS_AFTER_STALL):
            _resume(warps, kept)
        warps.running = warps.stalled
        fiber_switch(field_address(warps, "stack_pointer"), warps.stalled.stack_pointer)


@export
def core_sync_threads(core: Core, site: int) -> None:
    core.warps.running.site = site
    _pause(core.warps, _AT_BARRIER)


@export
def core_poll_warp(core: Core, site: int) -> None:
    core_poll(core, site)
    warps = core.warps
    warps.ticks += 1
    if warps.ticks >= (_TICKS_A_CHECKED_TURN if warps.is_checked else _TICKS_A_TURN):
        _pause(warps, _READY)


@export
def core_spin_warp(core: Core, site: int) -> None:
    warps = core.warps
    warps.accesses += _ACCESSES_A_SPIN
    if warps.accesses >= _ACCESSES_A_TURN:
        if core.ticks >= TICKS_BEFORE_SHARING:  # it may be waiting for another of its worker's
            core_poll(core, site)
        _pause(warps, _READY)


@export
def core_stall_warp(core: Core) -> None:
    if not core.warps.stalled:
        core.warps.stalled = core.warps.running
    _pause(core.warps, _STALLED)


@native
def count_access(warps: Warps) -> None:
    warps.accesses += 1
    if warps.accesses >= _ACCESSES_A_TURN:
        _pause(warps, _READY)


@native
def _make_fiber(board: Board, warp: Warp, host_bytes: int, index: int) -> None:
    warp.stack_top = new_stack(host_bytes + _HEADROOM_BYTES) - index * _STAGGER_BYTES
    # The second half says which elements have been written.
    warp.thread_stacks = reserve_pages(max(2 * board.warp_size * board.simt_stack_size, 1))


@native
def _pause(warps: Warps, state: int) -> None:
    warp = warps.running
    warp.state, following, target = state, warp.next_kept, warps.stack_pointer
    # Going straight on halves the switches, and lets the processor predict each one's returns.
    if following and following.state == _READY:
        following.state, warps.running, target = _ENDED, following, following.stack_pointer
    fiber_switch(field_address(warp, "stack_pointer"), target)
    warps.ticks = warps.accesses = 0


@native
def _resume(warps: Warps, kept: int) -> bool:
    """Give each ready warp a turn. Returns whether there was any."""
    resumed = False
    for index in range(kept):
        warp = warps.fibers[index]
        if warp.state == _READY:
            warp.state, warps.running = _ENDED, warp
            fiber_switch(field_address(warps, "stack_pointer"), warp.stack_pointer)
            resumed = True
    return resumed


@native
def _open_barrier(core: Core, kept: int, count: int) -> bool:
    """With no warp ready, all must have ended or be at one barrier. Returns whether at one."""
    warps, first, arrived = core.warps, NULL, 0
    for index in range(kept):
        warp = warps.fibers[index]
        if warp.state == _AT_BARRIER:
            if not first:
                first = warp
            if warp.site == first.site and warp.number == arrived:
                arrived += 1
            warp.state = _READY
    if not first:
        return False
    if arrived < count:
        warp_size = core.worker.board.warp_size
        core.context.fault_values[0] = arrived * warp_size
        core.context.fault_values[1] = first.number * warp_size
        core_hang(core, first.site)
    warps.barriers_passed += 1
    if warps.is_checked:
        order_everything(core)
    return True
