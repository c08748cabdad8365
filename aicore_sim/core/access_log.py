"""A watched core's accesses to GM, on their way to the history (see `runtime.races`).

Small ones wait in a private log, where those that continue each other become one. A tile's are
entered at once, which saves copying its values twice.
"""

from aicore_sim.abi import (
    OPEN_RUNS,
    TAG_BY_LANE,
    TAG_KIND,
    TAG_LOGGED,
    TAG_SHARES_LINE,
    TAG_SHIFT_AT,
    TAG_SITE_AT,
    TAG_SLOT_AT,
    WATCHED,
    Run,
)
from aicore_sim.core.state import LOG_BYTES, PAUSED_RUNS, STORED_LINES, AccessLog, Core, LaneList
from runtime.board import CHECK_FAILED
from runtime.history import EVENTS, READ, WRITE
from runtime.limits import MAX_TENSORS
from runtime.native.functions import apart, export, native
from runtime.native.pointers import address_of, at, copy_record, size_of, words_at
from runtime.native.submissions import tensors_of
from runtime.native.system import load_bits, memcpy, memset, reserve_pages
from runtime.races.events import (
    history_of,
    join,
    lock,
    new_event,
    note_successor,
    race_before,
    unlock,
    watch_at,
)
from runtime.races.planes import aim, enter_range, enter_scalar_stores, fetch_states
from runtime.races.scattered import enter_element, enter_elements
from runtime.races.values import finish_copies
from runtime.records import CACHE_LINE

_LONGEST_RUN_BYTES = 2048  # of a write in the log


@native
def logged_slot(tag: int) -> int:
    return (tag >> TAG_SLOT_AT) % MAX_TENSORS


@native
def begin_log(core: Core, watch_index: int) -> None:
    board = core.worker.board
    if not core.log:
        core.log = at(AccessLog, reserve_pages(size_of(AccessLog)))
        core.log.pid, core.log.visit.board = core.worker.pid, board
        core.log.visit.history = history_of(board)
    log, watch = core.log, watch_at(board, watch_index)
    shares_events = watch.is_in_step != 0 or not watch.synchronises
    log.visit.watch, log.event, log.has_read = watch, watch.start, False
    log.is_open, log.last_acquired, log.fenced_warps = shares_events, 0, 0
    log.visit.access.block, log.visit.access.core = core.status.fault.block, core.index
    core.context.watched, core.context.kept_in_gm = WATCHED | watch.slots, watch.kept_in_gm


@native
def end_log(core: Core) -> None:
    """The core has left its kernel for good."""
    log, history, watch = core.log, core.log.visit.history, core.log.visit.watch
    if history.lock != log.pid:  # it may have failed in the middle of an atomic
        lock(history, log.pid)
    enter_all(core)
    include_unfenced(core)
    if watch.synchronises:
        watch.end = join(history, watch.end, log.event)
    if log.has_read and core.outcome == CHECK_FAILED:
        watch.runs_on = True
    unlock(history)
    core.context.watched = core.context.kept_in_gm = 0


@export
def core_log_element(core: Core, tag: int, address: int, bits: int) -> None:
    shift = tag >> TAG_SHIFT_AT & 3
    place = extend(core, tag, address, 1 << shift)
    if tag & TAG_KIND == WRITE:
        words_at(place)[0] = bits


@export
def core_log_tile(
    core: Core,
    tag: int,
    address: int,
    rows: int,
    columns: int,
    down: int,
    across: int,
    source: int,
    pitch: int,
) -> None:
    shift, writes = tag >> TAG_SHIFT_AT & 3, tag & TAG_KIND == WRITE
    step = 1 << shift  # from one of a row's values to the next
    if not rows or not columns:
        return
    if columns == 1 or (down == 1 and across != 1):
        rows, columns, down, across, pitch, step = columns, rows, across, down, step, pitch
    is_urgent = writes and core.context.kept_in_gm >> logged_slot(tag) & 1 != 0
    is_packed = across == 1 and not (writes and step != 1 << shift)
    if not is_packed and is_urgent:
        for row in range(rows):
            start = address + (row * down << shift)
            _enter_rows(core, tag, start, columns, 1 << shift, across, source + row * pitch, step)
        return
    if not is_packed:
        for row in range(rows):
            for column in range(columns):
                bits = load_bits(source + row * pitch + column * step, shift) if writes else 0
                core_log_element(core, tag, address + (row * down + column * across << shift), bits)
        return
    size = columns << shift
    if down == columns and (not writes or pitch == size):
        rows, size = 1, rows * size
    if rows == 1 and not is_urgent and (not writes or size <= _LONGEST_RUN_BYTES // 4):
        place = extend(core, tag, address, size)
        if writes:
            memcpy(place, source, size)
    else:
        _enter_rows(core, tag, address, rows, size, down, source, pitch)


@native
def _enter_rows(
    core: Core, tag: int, address: int, rows: int, size: int, down: int, source: int, pitch: int
) -> None:
    log, shift = core.log, tag >> TAG_SHIFT_AT & 3
    aim_at(core, tag)
    for row in range(rows):
        fetch_states(log.visit, address + (row * down << shift), size)
    lock(log.visit.history, log.pid)
    _enter_runs(core)
    turn_to(core, tag)
    log.visit.copier = log.pid
    for row in range(rows):
        start = address + (row * down << shift)
        if not enter_range(log.visit, start, start + size, source + row * pitch):
            break
    log.visit.copier = 0
    unlock(log.visit.history)
    finish_copies(log.visit)


@native
def extend(core: Core, tag: int, address: int, size: int) -> int:
    """Log an access to these bytes. Returns where a write's values go; a whole word will fit."""
    run = at(Run, core.context.open_runs[(tag >> TAG_SITE_AT) % OPEN_RUNS])
    if run and run.tag == tag and run.stop == address:
        used = address - run.start
        if tag & TAG_KIND != WRITE or used + size <= run.room - 8:
            run.stop = address + size
            return address_of(run) + size_of(Run) + used
    return _start_run(core, tag, address, size)


@apart
def _start_run(core: Core, tag: int, address: int, size: int) -> int:
    writes = tag & TAG_KIND == WRITE
    latest = (tag >> TAG_SITE_AT) % OPEN_RUNS
    run, room = at(Run, core.context.open_runs[latest]), size
    if run and run.tag == tag and run.stop != address:
        run = _resume_run(core.log, run, address)
        if run.stop == address and (not writes or address - run.start + size <= run.room - 8):
            core.context.open_runs[latest] = address_of(run)
            return extend(core, tag, address, size)
    if run and run.tag == tag:
        if run.stop == address:
            room = max(min(8 * run.room, _LONGEST_RUN_BYTES), size)
        elif not writes and run.start <= address and address + size <= run.stop:
            return 0
    run = new_run(core, tag, address, room + 7 & -8 if writes else 0)
    run.stop = address + size
    return address_of(run) + size_of(Run)


@native
def _resume_run(log: AccessLog, latest: Run, address: int) -> Run:
    """An earlier run of its site that ends at the address, or else the same one.

    In a grid-stride loop, each warp continues where the warp before it left off many runs ago.
    """
    paused = log.paused_runs[_place_of_pause(latest.tag, address)]
    run = paused.run if paused.run and paused.closings == log.closings else latest
    paused = log.paused_runs[_place_of_pause(latest.tag, latest.stop)]
    paused.run, paused.closings = latest, log.closings
    return run if run.tag == latest.tag and run.stop == address else latest


@native
def _place_of_pause(tag: int, stop: int) -> int:
    return ((stop + (tag << 32)) * 0x61C8864680B583EB >> 48) % PAUSED_RUNS


@native
def new_run(core: Core, tag: int, start: int, room: int) -> Run:
    log = core.log
    if log.used + size_of(Run) + room > LOG_BYTES:
        lock(log.visit.history, log.pid)
        _enter_runs(core)
        unlock(log.visit.history)
    run = at(Run, address_of(log.runs) + log.used)
    run.tag, run.start, run.room = tag, start, room
    core.context.open_runs[(tag >> TAG_SITE_AT) % OPEN_RUNS] = address_of(run)
    log.used += size_of(Run) + room
    return run


@native
def _note_scalar_stores(core: Core, run: Run) -> None:
    """A line is entered once, with all the bytes stored to it, unless another needs its place."""
    log = core.log
    for line in range(run.start // CACHE_LINE, (run.stop - 1) // CACHE_LINE + 1):
        slot = (line ^ line // STORED_LINES) % STORED_LINES
        stored = log.stored_lines[slot]
        if not stored.line:
            log.used_lines[log.line_count] = slot
            log.line_count += 1
        elif stored.line != line:
            turn_to(core, stored.tag)
            enter_scalar_stores(log.visit, stored.line, stored.mask)
            turn_to(core, run.tag)
        if stored.line != line:
            stored.line, stored.mask, stored.tag = line, 0, run.tag
        first, stop = max(run.start - line * CACHE_LINE, 0), run.stop - line * CACHE_LINE
        stored.mask |= -1 << first & (-1 if stop >= CACHE_LINE else (1 << stop) - 1)


@native
def enter_all(core: Core) -> None:
    """Before the core's order changes. This and what follows need the lock."""
    log = core.log
    _enter_runs(core)
    tag = -1
    for index in range(log.line_count):
        stored = log.stored_lines[log.used_lines[index]]
        if stored.tag != tag:
            tag = stored.tag
            turn_to(core, tag)
        enter_scalar_stores(log.visit, stored.line, stored.mask)
        stored.line = 0
    log.line_count = 0


@native
def include_unfenced(core: Core) -> None:
    log = core.log
    if log.unfenced:
        log.event, log.is_open = join(log.visit.history, log.event, log.unfenced), False
        log.unfenced = 0


@native
def _enter_runs(core: Core) -> None:
    log = core.log
    if log.used:
        enter_until(core, log.used)
        log.used = log.entered = log.fenced_bytes = 0
        close_runs(core)


@native
def close_runs(core: Core) -> None:
    """What comes next extends none of those in the log."""
    memset(address_of(core.context.open_runs), 0, 8 * OPEN_RUNS)
    core.log.closings += 1


@native
def enter_until(core: Core, stop: int) -> None:
    log, offset, tag = core.log, core.log.entered, -1
    while offset < stop:
        run = at(Run, address_of(log.runs) + offset)
        if run.tag != tag:
            tag = run.tag
            turn_to(core, tag)
        values = address_of(run) + size_of(Run)
        if tag & TAG_SHARES_LINE:
            _note_scalar_stores(core, run)
        if not tag & TAG_LOGGED:
            pass
        elif tag & TAG_BY_LANE:
            listed = at(LaneList, address_of(run))
            values = address_of(run) + size_of(LaneList)
            enter_elements(log.visit, run.start, listed.offsets, listed.count, values)
        elif run.stop - run.start == 1 << (tag >> TAG_SHIFT_AT & 3):
            enter_element(log.visit, run.start, values)
        else:
            fetch_states(log.visit, run.start, run.stop - run.start)
            enter_range(log.visit, run.start, run.stop, values)
        offset += size_of(Run) + run.room
    log.entered = offset


@native
def turn_to(core: Core, tag: int) -> None:
    log, visit, access = core.log, core.log.visit, core.log.visit.access
    if not log.is_open:
        log.event, log.is_open = event_for_accesses(core, core.barriers_passed), True
    access.event, access.kind, access.site = log.event, tag & TAG_KIND, tag >> TAG_SITE_AT
    visit.barriers = core.barriers_passed
    log.has_read |= access.kind == READ
    aim_at(core, tag)


@native
def event_for_accesses(core: Core, barriers: int) -> int:
    """A new one, after the core's latest."""
    history, watch, earlier = core.log.visit.history, core.log.visit.watch, core.log.event
    number = new_event(history, earlier, 0)
    note_successor(history, earlier, number)
    event = history.events[number & EVENTS - 1]
    event.task, event.count = watch.start, barriers
    event.race = race_before(history, earlier, watch.host)
    copy_record(history.parties[number & EVENTS - 1], watch.party)
    return number


@native
def aim_at(core: Core, tag: int) -> None:
    visit = core.log.visit
    visit.access.slot = logged_slot(tag)
    aim(visit, visit.board.buffers[tensors_of(core.submission)[visit.access.slot].buffer])
