"""Getting "which kernel is on which core, at which line" into the log of a job that overran.

The supervisor cannot name kernels and lines, and the job's signals and output are the user's. So
each process with a device answers on a socket of its own, from a thread that otherwise sleeps.
"""

import contextlib
import os
import socket
import struct
import threading
import time
import weakref
from typing import Protocol

_REPORT_SECONDS = 2.0


class Reporter(Protocol):
    @property
    def closed(self) -> bool: ...

    def activity(self) -> list[str]: ...


_devices: "weakref.WeakSet[Reporter]" = weakref.WeakSet()
_listening_pid = None
_guard = threading.Lock()


def report_on_overrun(device: Reporter, job_id: str) -> None:
    global _listening_pid
    with _guard:
        if _listening_pid != os.getpid():
            _listening_pid = os.getpid()
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(_address(job_id, os.getpid()))
            listener.listen()
            threading.Thread(target=_answer, args=[listener], name="overrun", daemon=True).start()
        _devices.add(device)


def collect_reports(job_id: str, pids: list[int]) -> str:
    """For the supervisor: what the devices of these processes are doing."""
    deadline, reports = time.monotonic() + _REPORT_SECONDS, []
    for pid in pids:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(max(deadline - time.monotonic(), 0.05))
            if connection.connect_ex(_address(job_id, pid)) or not _same_user(connection):
                continue
            try:
                reports.append(connection.makefile(encoding="utf-8").read())
            except OSError:
                reports.append(f"process {pid} has a device, but is stopped or too busy to answer")
    return "\n".join(filter(None, reports))


def _answer(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        with connection, contextlib.suppress(OSError):
            if _same_user(connection):
                with _guard:
                    devices = list(_devices)
                report = "\n".join(_describe(device) for device in devices if not device.closed)
                connection.sendall(report.encode(errors="replace"), socket.MSG_NOSIGNAL)


def _describe(device: Reporter) -> str:
    lines = device.activity() or ["no kernel is running"]
    return "\n  ".join([f"{device!r} of process {os.getpid()}:", *lines])


def _address(job_id: str, pid: int) -> str:
    return f"\0ringside/{job_id}/{pid}"  # abstract, so that it goes when the process does


def _same_user(connection: socket.socket) -> bool:
    _, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return uid == os.geteuid()
