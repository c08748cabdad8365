"""The order that fences and atomics give between SIMT blocks, each of which counts as one.

An atomic that changes its element is a release (see `ordering`), and one whose result is used
follows the element's releases. A release passes on `log.event`, so what the block has done since
its last fence is entered under an event of its own, which the next fence takes in.
"""

from aicore_sim.abi import (
    TAG_ACQUIRES,
    TAG_HEEDED,
    TAG_LOGGED,
    TAG_SHIFT_AT,
    WarpAccess,
)
from aicore_sim.core.access_log import (
    close_runs,
    enter_all,
    enter_until,
    include_unfenced,
    logged_slot,
    turn_to,
)
from aicore_sim.core.lane_log import core_log_lanes
from aicore_sim.core.lane_runs import lowest_lane, repeating_lanes
from aicore_sim.core.ordering import (
    add_release,
    counter_key,
    follow_release,
    name_of,
    newest_release,
    valid_release,
)
from aicore_sim.core.state import Core
from aicore_sim.core.thread_order import receive_from_abroad, send_abroad
from runtime.history import EVENTS
from runtime.native.functions import export, native
from runtime.native.system import load_bits
from runtime.races.events import join, lock, unlock
from runtime.races.scattered import enter_element


@export
def core_fence(core: Core) -> None:
    """Every warp may call this, so the work waits for an atomic."""
    log = core.log
    if log.fenced_bytes != log.used:
        close_runs(core)
    if not log.fenced_warps:
        log.first_fence = core.warps.barriers_passed
    log.fenced_warps |= 1 << core.warps.running.number
    log.fenced_bytes, log.fenced_since = log.used, True


@export
def core_before_atomics(core: Core, tag: int, base: int, access: WarpAccess) -> None:
    log, shift, lanes = core.log, tag >> TAG_SHIFT_AT & 3, access.lanes ^ repeating_lanes(access)
    is_logged = tag & TAG_LOGGED and _is_watched(core, tag)
    if not (_releases(core, tag) or tag & TAG_ACQUIRES):
        if is_logged:
            core_log_lanes(core, tag, base, access)
        return
    lock(log.visit.history, log.pid)
    _enter_log(core)
    if is_logged:
        turn_to(core, tag)
    while lanes:
        lane = lowest_lane(lanes)
        address = base + (access.offsets[lane] << shift)
        log.old_bits[lane] = load_bits(address, shift)
        if is_logged:
            enter_element(log.visit, address, 0)
        lanes &= lanes - 1


@export
def core_after_atomics(core: Core, tag: int, base: int, access: WarpAccess) -> None:
    log, shift, lanes = core.log, tag >> TAG_SHIFT_AT & 3, access.lanes ^ repeating_lanes(access)
    history, acquires, releases = log.visit.history, tag & TAG_ACQUIRES != 0, _releases(core, tag)
    if not (releases or acquires):
        return
    while lanes:
        lane = lowest_lane(lanes)
        address = base + (access.offsets[lane] << shift)
        newest, key = newest_release(core, tag, address), counter_key(core, tag, address)
        before = valid_release(history, newest[0], key)
        if acquires:
            follow_release(core, before)
        is_own = history.events[before & EVENTS - 1].releaser == name_of(core)
        receive_from_abroad(core, 0 if is_own else before, acquires)
        # One that changes nothing, as a spin lock's does, cannot be noticed.
        if releases and load_bits(address, shift) != log.old_bits[lane]:
            add_release(core, newest, key, 1)
            send_abroad(core, history.event_count)
        lanes &= lanes - 1
    unlock(history)


@native
def _is_watched(core: Core, tag: int) -> bool:
    return core.context.watched >> logged_slot(tag) & 1 != 0


@native
def _releases(core: Core, tag: int) -> bool:
    """With no fence it passes on only itself, which matters if a last ticket resets a counter."""
    return _follows_fence(core) or (tag & TAG_HEEDED != 0 and _is_watched(core, tag))


@native
def _follows_fence(core: Core) -> bool:
    """Its own warp's, or any warp's before a barrier."""
    log, warps = core.log, core.warps
    if warps.barriers_passed > log.first_fence:
        return log.fenced_warps != 0
    return log.fenced_warps >> warps.running.number & 1 != 0


@native
def _enter_log(core: Core) -> None:
    log = core.log
    enter_until(core, log.fenced_bytes)
    if log.fenced_since:
        include_unfenced(core)
    log.fenced_since = False
    if log.used > log.fenced_bytes:
        passed_on, log.is_open = log.event, False
        enter_all(core)
        log.unfenced = join(log.visit.history, log.unfenced, log.event)
        log.event, log.is_open = passed_on, False
    enter_all(core)
