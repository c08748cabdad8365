"""Whether another process has ended."""

from select import POLLIN

from runtime.native.functions import external, native
from runtime.native.pointers import address_of, on_stack
from runtime.native.system import kill, syscall
from runtime.records import I32, U16, Record, record

_SYS_PIDFD_OPEN = 434  # on every architecture


@record
class _Watched(Record):
    """C's `struct pollfd`."""

    file: I32
    events: U16
    found_events: U16


@external
def poll(files: int, count: int, milliseconds: I32) -> I32: ...
@external
def close(file: I32) -> I32: ...


@native
def has_died(pid: int) -> bool:
    """`kill` alone would take for living one that nobody has reaped."""
    watched = on_stack(_Watched)
    watched.file, watched.events = syscall(_SYS_PIDFD_OPEN, pid, 0, 0, 0), POLLIN
    if watched.file < 0:
        return kill(pid, 0) != 0
    has_ended = poll(address_of(watched), 1, 0) > 0
    close(watched.file)
    return has_ended
