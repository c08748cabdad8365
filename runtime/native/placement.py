"""Keeps the device's processes off the CPU of a host that is busy submitting.

With short tasks the host sets the pace, and the AICPU and one worker together need less than a CPU.
The system cannot see that, since a process that spins looks as busy as one that works.
"""

from typing import Annotated

from runtime.board import Board
from runtime.native.functions import apart, external, native
from runtime.native.pointers import address_of, on_stack, size_of
from runtime.native.system import wall_ns
from runtime.native.waiting import Patience
from runtime.records import I32, I64, Array, Inline, Record, record

STREAM_TASKS = 256  # the host says where it is this often
_PAUSE_NS = 1_000_000  # between moves, each of which takes some tens of microseconds
_MOST_CPUS = 1024


@record
class _CpuSet(Record):
    words: Annotated[Array[I64], Inline(_MOST_CPUS // 64)]


@external
def sched_getcpu() -> I32: ...
@external
def sched_getaffinity(pid: I32, size: int, cpus: int) -> I32: ...
@external
def sched_setaffinity(pid: I32, size: int, cpus: int) -> I32: ...


@native
def avoid_the_host(board: Board, patience: Patience) -> None:
    cpu = board.host_cpu
    if 0 <= cpu < _MOST_CPUS and cpu == sched_getcpu() and wall_ns() > patience.stays_until:
        _leave(cpu)
        patience.stays_until = wall_ns() + _PAUSE_NS


@apart
def _leave(cpu: int) -> None:
    """Banning the CPU for a moment moves this process, and leaves the system free afterwards."""
    allowed, bit = on_stack(_CpuSet), 1 << cpu % 64
    if sched_getaffinity(0, size_of(_CpuSet), address_of(allowed)):
        return
    own = allowed.words[cpu // 64]
    allowed.words[cpu // 64] = own & ~bit
    if sched_setaffinity(0, size_of(_CpuSet), address_of(allowed)) == 0:  # unless none is left
        allowed.words[cpu // 64] = own
        sched_setaffinity(0, size_of(_CpuSet), address_of(allowed))
