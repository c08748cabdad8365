"""Keeps the device's processes off the CPU of a host that is busy submitting.

With short tasks the host sets the pace, and the AICPU and one worker together need less than a CPU.
The system cannot see that, since a process that spins looks as busy as one that works.
"""

from typing import Annotated

from runtime.aicpu.state import Aicpu
from runtime.native.functions import apart, external, native
from runtime.native.pointers import address_of, on_stack, size_of
from runtime.native.system import sched_getcpu, wall_ns
from runtime.records import I32, I64, Array, Inline, Record, record

_PAUSE_NS = 500_000  # between tries. A move takes some tens of microseconds.
_MOST_CPUS = 1024


@record
class _CpuSet(Record):
    words: Annotated[Array[I64], Inline(_MOST_CPUS // 64)]


@external
def sched_getaffinity(pid: I32, size: int, cpus: int) -> I32: ...
@external
def sched_setaffinity(pid: I32, size: int, cpus: int) -> I32: ...


@native
def make_way_for_host(cpu: Aicpu) -> None:
    hosts = cpu.board.host_cpu
    if not 0 <= hosts < _MOST_CPUS or wall_ns() < cpu.next_move_ns:
        return
    if sched_getcpu() == hosts:
        _move_off(0, hosts)
    for index in range(cpu.board.workers):
        worker = cpu.workers[index]
        # It cannot be left to move itself, as it may not run until the host's time slice ends.
        if worker.issued != worker.heard and not worker.load_ns:
            _move_off(worker.link.pid, hosts)
    cpu.next_move_ns = wall_ns() + _PAUSE_NS


@apart
def _move_off(pid: int, number: int) -> None:
    """Banning the CPU for a moment moves the process, and leaves the system free afterwards."""
    allowed, size = on_stack(_CpuSet), size_of(_CpuSet)
    if sched_getaffinity(pid, size, address_of(allowed)):
        return
    word = allowed.words[number // 64]
    allowed.words[number // 64] = word & ~(1 << number % 64)
    if sched_setaffinity(pid, size, address_of(allowed)) == 0:  # unless no other is left
        allowed.words[number // 64] = word
        sched_setaffinity(pid, size, address_of(allowed))
