"""The order that barriers, FIFOs and signals give a watched core (see `runtime.races`).

A counter has a chain of *releases*, one for each time that it was raised. A wait follows only as
many of them as it needed, so a producer that happens to be ahead hides no mistake.
"""

from aicore_sim.abi import CLUSTER_COUNTER_BYTES
from aicore_sim.core.access_log import aim_at, enter_all, event_for_accesses, include_unfenced
from aicore_sim.core.state import Core
from runtime.board import CORES_PER_CLUSTER
from runtime.history import EVENTS, History
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, uint32s_at
from runtime.native.submissions import is_covered
from runtime.native.system import load_acquire_int32
from runtime.races.events import event_at, join, lock, new_event, race_before, unlock, widened
from runtime.races.planes import release_slot
from runtime.records import U32, Array


@native
def arrive_at_barrier(core: Core) -> None:
    """Needs the lock."""
    log, history, watch = core.log, core.log.visit.history, core.log.visit.watch
    enter_all(core)
    include_unfenced(core)
    parity = core.barriers_passed & 1
    if not watch.is_in_step:
        watch.arrivals[parity] = join(history, watch.arrivals[parity], log.event)
    elif watch.arrivals[parity] < log.event:  # it is the first to arrive
        watch.arrivals[parity] = event_for_accesses(core, core.barriers_passed + 1)


@native
def leave_barrier(core: Core) -> None:
    """No core can arrive at the barrier after next before this one has arrived at the next."""
    log, watch = core.log, core.log.visit.watch
    log.event, log.is_open = watch.arrivals[core.barriers_passed - 1 & 1], watch.is_in_step


@export
def core_release(core: Core, tag: int, address: int, amount: int) -> None:
    history = core.log.visit.history
    lock(history, core.log.pid)
    if amount > 0:
        enter_all(core)
        newest = newest_release(core, tag, address)
        add_release(core, newest, counter_key(core, tag, address), amount)


@export
def core_unlock(core: Core) -> None:
    unlock(core.log.visit.history)


@export
def core_acquire(core: Core, tag: int, address: int, at_least: int) -> None:
    history = core.log.visit.history
    lock(history, core.log.pid)
    low_bits = newest_release(core, tag, address)[0]
    number = valid_release(history, low_bits, counter_key(core, tag, address))
    if number:
        newest = history.events[number & EVENTS - 1]
        needed = newest.count - max(load_acquire_int32(address) - at_least, 0)
        if event_at(history, newest.last_awaited):
            number = newest.last_awaited
        release = history.events[number & EVENTS - 1]
        while release.count < needed and release.next_release:
            number = release.next_release
            release = history.events[number & EVENTS - 1]
        while event_at(history, release.first) and event_at(history, release.first).count >= needed:
            number = release.first
            release = history.events[number & EVENTS - 1]
        newest.last_awaited = number
        if needed > 0:
            follow_release(core, number)
    unlock(history)


@native
def name_of(core: Core) -> int:
    return core.log.visit.watch.party.rank << 16 | core.index


@native
def newest_release(core: Core, tag: int, address: int) -> Array[U32]:
    """A tag of 0 stands for a FIFO's counter."""
    context, visit = core.context, core.log.visit
    if not tag:
        first = core.index // CORES_PER_CLUSTER * CLUSTER_COUNTER_BYTES
        return uint32s_at(address_of(core.worker.fifo_releases) + first + address - context.cluster)
    aim_at(core, tag)
    if not is_covered(visit.board, visit.buffer):
        return core.log.uncovered_release
    return release_slot(visit, address)


@native
def counter_key(core: Core, tag: int, address: int) -> int:
    """Tells the counter from whatever had its place before. Call it after `newest_release`."""
    visit = core.log.visit
    if not tag:
        return -(visit.watch.start << 16 | visit.access.block)
    return visit.access.serial << 31 ^ address - visit.base


@native
def valid_release(history: History, low_bits: int, key: int) -> int:
    number = widened(history, low_bits)
    release = event_at(history, number)
    return number if release and release.counter == key else 0


@native
def add_release(core: Core, newest: Array[U32], key: int, amount: int) -> None:
    log, history = core.log, core.log.visit.history
    before = valid_release(history, newest[0], key)
    number = new_event(history, before, log.event)
    release, previous = history.events[number & EVENTS - 1], event_at(history, before)
    release.counter, release.count, release.releaser = key, amount, name_of(core)
    if previous:
        previous.next_release, release.last_awaited = number, previous.last_awaited
        release.count += previous.count
    newest[0], log.is_open = number, False


@native
def follow_release(core: Core, release: int) -> None:
    log, history = core.log, core.log.visit.history
    if release and release != log.last_acquired:
        enter_all(core)
        host = log.visit.watch.host
        race = max(race_before(history, log.event, host), race_before(history, release, host))
        log.event, log.is_open = new_event(history, log.event, release), False
        history.events[log.event & EVENTS - 1].race = race
        log.last_acquired = release
