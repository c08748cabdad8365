"""A runner's native code: its threads' loop, the hooks, and the supervisor's announcements."""

from typing import Annotated

from aicore_sim.core.runner_records import Runner
from aicore_sim.core.write_access import Access, grant_access
from runtime.board import CORES_PER_CLUSTER
from runtime.limits import MAX_CALLABLES
from runtime.native.functions import export, external, native
from runtime.native.pointers import address_of, at, field_address, size_of, words_at
from runtime.native.system import (
    _exit,
    allocate,
    atomic_add,
    call_pointer,
    memset,
    process_word,
    reserve_pages,
    wall_ns,
)
from runtime.native.waiting import LONG_SLEEP_NS, SPIN_NS, Patience, found_work, rest, ring
from runtime.records import I32, I64, Array, Inline, Record, record

_SIG_DFL = 0
# Address space is free, and cores need not all ask for the same size.
_LEAST_PIPE_BYTES = 16 << 20


@external
def fflush(stream: int) -> I32: ...
@external
def fflush_unlocked(stream: int) -> I32: ...
@external
def signal(number: I32, handler: int) -> int: ...
@external
def pthread_self() -> int: ...
@external
def pthread_kill(thread: int, number: I32) -> I32: ...
@external
def pthread_mutex_lock(mutex: int) -> I32: ...
@external
def pthread_mutex_unlock(mutex: int) -> I32: ...


@record
class Pipe(Record):
    """Storage that the cores of a block share."""

    next: "Pipe"
    key: I64
    address: I64
    capacity: I64
    block: I64  # the last that asked for it, by `Runner.blocks`
    zeroed: I64  # bytes, for that block


@record
class Process(Record):
    runner: Runner
    load: I64
    stdout: I64
    threads: Annotated[Array[I64], Inline(CORES_PER_CLUSTER)]  # by seat
    block: I64  # the one that `access` is for
    access: Annotated[Access, Inline()]
    pipes: Pipe
    mutex: Annotated[Array[I64], Inline(8)]  # zeros are an unlocked pthread_mutex_t


@export
def runner_start(runner: Runner, load: int, stdout: int) -> None:
    """`load(address)` stores there the entry of the calling thread's kernel, or never returns."""
    process = at(Process, allocate(size_of(Process)))
    process.runner, process.load, process.stdout = runner, load, stdout
    words_at(process_word())[0] = address_of(process)


@export
def runner_serve(place: int) -> None:
    process = _process()
    runner = process.runner
    seat = runner.seats[place]
    process.threads[place] = pthread_self()
    entries = words_at(reserve_pages(8 * MAX_CALLABLES))
    patience = at(Patience, allocate(size_of(Patience)))
    while True:
        if not seat.busy:
            rest(patience, seat.bell, SPIN_NS, LONG_SLEEP_NS)
            continue
        found_work(patience)
        if not entries[runner.callable]:
            call_pointer(process.load, address_of(entries) + 8 * runner.callable)
        _prepare_block(process)
        runner.begun_ns = wall_ns()
        call_pointer(entries[runner.callable], address_of(seat.args))
        fflush(process.stdout)
        seat.busy = False
        if atomic_add(field_address(runner, "unfinished"), -1) == 1:
            _announce(runner)


@native
def _prepare_block(process: Process) -> None:
    """The first of its threads does the work."""
    pthread_mutex_lock(address_of(process.mutex))
    if process.block != process.runner.blocks:
        process.block = process.runner.blocks
        grant_access(process.access, process.runner)
    pthread_mutex_unlock(address_of(process.mutex))


@export
def pto_sim_get_subblock_id() -> int:
    return _process().runner.seats[max(_calling_seat(), 0)].context.aiv_lane


@export
def pto_sim_get_pipe_shared_state(key: int, size: int) -> int:
    process = _process()
    pthread_mutex_lock(address_of(process.mutex))
    pipe = process.pipes
    while pipe and (pipe.key != key or pipe.capacity < size):
        pipe = pipe.next
    if not pipe:
        pipe = at(Pipe, allocate(size_of(Pipe)))
        pipe.key, pipe.capacity = key, max(size, _LEAST_PIPE_BYTES)
        pipe.address = reserve_pages(pipe.capacity)
        pipe.next, process.pipes = process.pipes, pipe
    if pipe.block != process.runner.blocks:
        pipe.block, pipe.zeroed = process.runner.blocks, 0
    if size > pipe.zeroed:
        memset(pipe.address + pipe.zeroed, 0, size - pipe.zeroed)
        pipe.zeroed = size
    pthread_mutex_unlock(address_of(process.mutex))
    return pipe.address


@export
def runner_on_signal(number: I32) -> None:
    _last_words()
    signal(number, _SIG_DFL)
    pthread_kill(pthread_self(), number)


@export
def runner_on_exit(status: I32) -> None:
    """Ends the process before LLVM's destructors run, since other threads are in its code."""
    _last_words()
    _exit(status)


@native
def _last_words() -> None:
    process, seat = _process(), _calling_seat()
    if seat >= 0 and not process.runner.culprits:
        process.runner.culprits = 1 << seat
    fflush_unlocked(process.stdout)  # the lock's holder may never let go


@native
def _process() -> Process:
    return at(Process, words_at(process_word())[0])


@native
def _calling_seat() -> int:
    """-1 on a thread that a kernel has started itself."""
    for place in range(CORES_PER_CLUSTER):
        if _process().threads[place] == pthread_self():
            return place
    return -1


@export
def announce_runner_time(runner: Runner, nanoseconds: int) -> None:
    atomic_add(field_address(runner, "charged_ns"), nanoseconds)
    _announce(runner)


@export
def announce_runner_end(runner: Runner, ending: int, number: int) -> None:
    runner.ending_number = number
    runner.ending = ending
    _announce(runner)


@native
def _announce(runner: Runner) -> None:
    atomic_add(field_address(runner, "news"), 1)
    ring(runner.worker_bell)
