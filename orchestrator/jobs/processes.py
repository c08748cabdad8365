"""Finding and ending a job's processes.

While the supervisor lives, they are its descendants: it adopts every orphan. If it is killed,
they are known by a mark, a random number kept in their limit on file locks. Linux has ignored
that limit since 2.4.25, but every child inherits it, through `setsid` and `env -i` too, and
unlike an environment any user can read it.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator

GRACE_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10


def adopt_orphans() -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "cannot become the reaper of a job's orphans")


def new_mark() -> int:
    return 1 << 62 | int.from_bytes(os.urandom(7))


def wear_mark(mark: int) -> None:
    _, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if hard == resource.RLIM_INFINITY:  # else the job's id in the environment has to do
        resource.setrlimit(_RLIMIT_LOCKS, (mark, hard))


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in _all_pids():
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def marked(mark: int, job_id: str) -> list[int]:
    """The live processes of a job, whoever their parent is now."""
    limit, variable = b" %d " % mark, f"TASKQUEUE_TASK_ID={job_id}\0".encode()
    return [
        pid
        for pid in _all_pids()
        if (limit in _read(pid, "limits") or variable in _read(pid, "environ")) and _is_live(pid)
    ]


def end(find: Callable[[], list[int]], pause: Callable[[float], object] = time.sleep) -> bool:
    """SIGTERM, a grace period, then SIGKILL until `find` finds none. True if that took SIGKILL."""
    pids = find()
    # Only those here now: a handler may start commands of its own to clean up.
    _send(pids, signal.SIGTERM)
    _send(pids, signal.SIGCONT)
    deadline, interval, killed = time.monotonic() + GRACE_SECONDS, 0.001, False
    while pids:
        pause(interval)
        interval = min(2 * interval, 0.05)
        # Twice, since one pass over /proc can miss a process that forks and exits meanwhile.
        pids = find() or find()
        if pids and time.monotonic() >= deadline:
            _send(pids, signal.SIGKILL)
            killed = True
    return killed


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _is_live(pid: int) -> bool:
    # A process whose first thread has exited shows as a zombie while its other threads run.
    status = _read(pid, "status")
    return bool(status) and not (b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status)


def _all_pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has exited, or is another user's
        return b""
