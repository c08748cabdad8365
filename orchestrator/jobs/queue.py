"""The queue and the device locks.

The locks alone keep two jobs off one device. The queue adds fairness, by one rule: a job never
takes a device that an older waiting job could use. So a wide job cannot starve, and a job that
waits for one particular device delays nobody who can use another.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable

from orchestrator.jobs import beacon
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.job import find_job
from orchestrator.jobs.request import Request

# Beacons announce every job that starts or ends. These two pauses are for what has no beacon.
_SETTINGS_PAUSE = 1.0  # a change of pool, or the end of maintenance
_STRANGER_PAUSE = 0.05  # survivors, or a lock that no live job admits to


class Claim:
    """One job's place in the queue, and then its locks."""

    def __init__(self, folder: StateFolder, job_id: str, request: Request) -> None:
        self._folder, self._job_id, self._request = folder, job_id, request
        self._locks: dict[int, int] = {}
        self._ticket = f"{time.monotonic_ns():020}-{job_id}"
        # Lit before it enters the queue, where a dark beacon is swept away.
        draft = folder.join("jobs", job_id, "ticket")
        self.beacon: int | None = beacon.light(draft)
        os.rename(draft, folder.join("queue", self._ticket))

    def acquire(self, sleep: Callable[[list[int], float], None]) -> list[int]:
        """Wait for the devices. `sleep(descriptors, seconds)` gives up by raising."""
        while True:
            watched: list[int] = []
            try:
                pause = self._attempt(watched)
                if pause is None:
                    break
                sleep(watched, pause)
            finally:
                for descriptor in watched:
                    os.close(descriptor)
        for lock in self._locks.values():
            os.ftruncate(lock, 0)
            os.pwrite(lock, self._job_id.encode(), 0)
        self.leave_queue()
        return list(self._locks)

    def leave_queue(self) -> None:
        if self.beacon is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._folder.join("queue", self._ticket))
            os.close(self.beacon)
            self.beacon = None

    def release(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])

    def _attempt(self, watched: list[int]) -> float | None:
        """Take all the devices; or take none, fill `watched` and return how long to sleep on it."""
        pause = _SETTINGS_PAUSE
        if self._folder.in_maintenance():
            return pause
        devices = self._unreserved(watched)
        if len(devices) < self._request.number:
            return pause
        for device in devices:
            if len(self._locks) < self._request.number and not self._try_lock(device, watched):
                pause = _STRANGER_PAUSE
        if len(self._locks) == self._request.number:
            return None
        self.release()
        return pause

    def _unreserved(self, watched: list[int]) -> list[int]:
        """The candidates that no older job is waiting for."""
        devices, pool = self._folder.candidates(self._request), self._folder.chosen_pool()
        older = (name for name in os.listdir(self._folder.join("queue")) if name < self._ticket)
        # Nearest first, and no further than needed: then a change wakes one job, not the queue.
        for ticket in sorted(older, reverse=True):
            if not devices or len(devices) < self._request.number:
                break
            path = self._folder.join("queue", ticket)
            descriptor = beacon.watch(path)
            if descriptor is None:
                with contextlib.suppress(OSError):  # gone already, or another user's
                    os.unlink(path)
                continue
            job = find_job(self._folder, ticket.partition("-")[2])
            reserved = set(job.record.request.candidates(pool) if job else ())
            if reserved.isdisjoint(devices):
                os.close(descriptor)
            else:
                watched.append(descriptor)
                devices = [device for device in devices if device not in reserved]
        return devices

    def _try_lock(self, device: int, watched: list[int]) -> bool:
        """Take the device or watch its holder. False if it is busy with nothing to watch."""
        lock = self._folder.open_lock(device)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            locked = False
        last = find_job(self._folder, os.pread(lock, 128, 0).decode(errors="replace"))
        if locked and (last is None or (last.status is not None and last.clear_survivors())):
            self._locks[device] = lock
            return True
        os.close(lock)
        descriptor = last.watch() if last else None
        if descriptor is not None:
            watched.append(descriptor)
        return descriptor is not None
