"""The ways in which a running kernel stops: failing, and yielding its worker."""

from aicore_sim.core.data_cache import core_cache_invalidate, core_cache_write_back
from aicore_sim.core.fibers import fiber_switch
from aicore_sim.core.state import Core, Worker
from runtime.board import ABANDONED, CHECK_FAILED, FINISHED, NO_BLOCK, NO_SITE, SUSPENDED, TIMED_OUT
from runtime.limits import FAULT_VALUES
from runtime.native.functions import export, native
from runtime.native.pointers import at, field_address, words_at
from runtime.native.system import atomic_add, cpu_ns, process_word

TICKS_BEFORE_SHARING = 5  # a block that has run this long lets the worker's other cores run too


@export
def on_timer_tick() -> None:
    """The handler of a timer that counts the worker's CPU time, so an idle worker has no ticks."""
    worker = at(Worker, words_at(process_word())[0])
    if not worker:
        return
    now = cpu_ns()
    core = at(Core, worker.running)
    if core:
        atomic_add(field_address(core.submission, "run_ns"), now - worker.last_tick_ns)
        core.context.attention = True
    worker.last_tick_ns = now


@export
def core_fail(core: Core, site: int) -> None:
    show_site(core, site)
    stop(core, CHECK_FAILED)


@export
def core_poll(core: Core, site: int) -> None:
    worker = core.worker
    core.context.attention = False
    core.status.fault.site = site
    stop_if_overdue(core)
    core.ticks += 1
    if core.ticks < TICKS_BEFORE_SHARING:
        return
    # A lower block gets this long to fail too, so that the same one is reported on every run.
    if core.submission.failed_block != NO_BLOCK:
        stop(core, ABANDONED)
    # Lines do not stay cached for ever, so a loop that waits for another core's store ends.
    core_cache_invalidate(core.context)
    if not core.held or worker.suspended_count or worker.link.issued != worker.taken:
        leave(core, SUSPENDED)


@export
def core_hang(core: Core, site: int) -> None:
    while core.worker.board.hang_like_hardware:
        if core.context.attention:
            core_poll(core, NO_SITE)
    core_fail(core, site)


@native
def show_site(core: Core, site: int) -> None:
    """Tell the host where the core is, with the values that the site's message needs."""
    fault = core.status.fault
    fault.site = site
    for index in range(FAULT_VALUES):
        fault.values[index] = core.context.fault_values[index]


@native
def stop_if_overdue(core: Core) -> None:
    if 0 < core.worker.board.timeout_ns < core.submission.run_ns:
        stop(core, TIMED_OUT)


@native
def stop(core: Core, outcome: int) -> None:
    """Leave the kernel for good."""
    # Left dirty, these lines would land later, on memory that has another owner by then.
    core_cache_write_back(core.context)
    core.status.fault.cause = outcome
    leave(core, outcome)


@native
def leave(core: Core, outcome: int) -> None:
    core.outcome = outcome
    fiber_switch(field_address(core, "stack_pointer"), core.worker.stack_pointer)
    core.outcome = FINISHED
