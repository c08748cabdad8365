"""A job as other processes see it: a record to read, a beacon to watch, a pipe for orders."""

import contextlib
import json
import os
import re
from typing import NamedTuple

from orchestrator.jobs import beacon, processes
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.request import Request
from orchestrator.statuses import KILLED

# Orders to a supervisor. A running job ignores the first two.
CANCEL, GIVE_UP, KILL = b"c", b"g", b"k"


class Record(NamedTuple):
    command: str
    request: Request
    mark: int
    submitted: float
    started: float | None = None
    ended: float | None = None
    devices: tuple[int, ...] = ()
    pid: int | None = None  # of the supervisor, once it holds the devices
    status: int | None = None


class Job(NamedTuple):
    """A snapshot. `owner` is the owner of the record's file, which nobody can forge."""

    id: str
    path: str
    owner: int
    supervised: bool
    record: Record

    @property
    def status(self) -> int | None:
        """The exit status, once there is one."""
        return KILLED if self.abandoned else self.record.status

    @property
    def abandoned(self) -> bool:
        """Whether its supervisor was killed, so that its processes may still run."""
        return not self.supervised and self.record.status is None

    @property
    def state(self) -> str:
        if self.status is not None:
            return "completed"
        return "pending" if self.record.started is None else "running"

    @property
    def mine(self) -> bool:
        return self.owner == os.geteuid()

    def watch(self) -> int | None:
        """A descriptor that becomes ready once the job has freed its devices; None if it has."""
        return beacon.watch(os.path.join(self.path, "alive"))

    def order(self, order: bytes) -> None:
        with contextlib.suppress(OSError):  # it has ended
            pipe = os.open(os.path.join(self.path, "orders"), os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as file:
                file.write(order)

    def clear_survivors(self) -> bool:
        """End what an abandoned job left running. False if that is another user's, and runs on."""
        if not self.abandoned:
            return True
        if not self.mine:
            return not (self._survivors() or self._survivors())
        processes.end(self._survivors)
        return True

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # another process is removing it too
            for name in os.listdir(self.path):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.path, name))
            os.rmdir(self.path)

    def _survivors(self) -> list[int]:
        return processes.marked(self.record.mark, self.id)


def find_job(folder: StateFolder, job_id: str) -> Job | None:
    if not re.fullmatch(r"task_[0-9_]{1,64}", job_id):
        return None
    path = folder.join("jobs", job_id)
    try:
        # The beacon first: a supervisor writes the status before it lets the beacon go out.
        alive = beacon.watch(os.path.join(path, "alive"))
        if alive is not None:
            os.close(alive)
        with open(os.path.join(path, "record.json"), encoding="utf-8") as file:
            owner, record = os.fstat(file.fileno()).st_uid, Record(**json.load(file))
        record = record._replace(request=Request(*record.request))
    except (FileNotFoundError, PermissionError, ValueError, TypeError):
        return None  # not yet written, just removed, or cut short by a power failure
    return Job(job_id, path, owner, alive is not None, record)


def all_jobs(folder: StateFolder) -> list[Job]:
    """Oldest first."""
    jobs = (find_job(folder, name) for name in os.listdir(folder.join("jobs")))
    return sorted(filter(None, jobs), key=lambda job: job.record.submitted)
