"""What a device does when it is opened inside a job: keep to the job's ids, and report overruns.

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

from orchestrator.jobs.request import format_ids, parse_ids
from runtime.errors import UsageError

_REPORT_SECONDS = 2.0


class Reporter(Protocol):
    def running(self) -> str: ...


_devices: "weakref.WeakSet[Reporter]" = weakref.WeakSet()
_listening_pid = None
_guard = threading.Lock()


def held_ids() -> list[int] | None:
    """The devices of the job that this process is part of, or None outside a job."""
    if text := os.environ.get("TASK_DEVICE"):
        try:
            return parse_ids(text)
        except ValueError as error:
            raise UsageError("config", f"TASK_DEVICE: {error}") from None
    return [] if os.environ.get("TASKQUEUE_INSIDE") else None


def choose_id(wanted: int | None) -> int:
    """The id for a new device: the one asked for if it is allowed, else the first that is."""
    held = held_ids()
    if held is None:
        return wanted or 0
    if not held:
        raise UsageError("config", "this job holds no device. Submit it with `--device auto`.")
    if wanted is not None and wanted not in held:
        raise UsageError(
            "config",
            f"this job does not hold device {wanted}: TASK_DEVICE is {format_ids(held)}. "
            "Leave the id out, or ask task-submit for that device.",
        )
    return held[0] if wanted is None else wanted


def report_on_overrun(device: Reporter) -> None:
    global _listening_pid
    job_id = os.environ.get("TASKQUEUE_TASK_ID")
    if not job_id:
        return
    with _guard:
        if _listening_pid != os.getpid():
            _listening_pid = os.getpid()
            _devices.clear()  # after a fork, those are the parent's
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
                report = "\n".join(filter(None, (device.running() for device in devices)))
                connection.sendall(report.encode(errors="replace"), socket.MSG_NOSIGNAL)


def _address(job_id: str, pid: int) -> str:
    return f"\0ringside/{job_id}/{pid}"  # abstract, so that it goes when the process does


def _same_user(connection: socket.socket) -> bool:
    _, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return uid == os.geteuid()
