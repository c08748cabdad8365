"""The subcommands of `task-submit`. Each takes the folder and the options, and returns a status."""

import json
import pwd
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from orchestrator.jobs import beacon, processes
from orchestrator.jobs.environment import automatic_request
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.job import CANCEL, KILL, Job, all_jobs, find_job
from orchestrator.jobs.request import DEFAULT_TIMEOUT, format_ids, parse_ids
from orchestrator.jobs.submit import follow, own_job
from orchestrator.statuses import FAILED, Refusal

_CONFIRM_SECONDS = processes.GRACE_SECONDS + 7
_DONE_SHOWN = 20


def wait(folder: StateFolder, options: Namespace) -> int:
    timeout = DEFAULT_TIMEOUT if options.timeout is None else options.timeout
    return follow(folder, options.wait, timeout)


def status(folder: StateFolder, options: Namespace) -> int:
    job = find_job(folder, options.status)
    print("not_found" if job is None else _state(job))
    return 0


def log(folder: StateFolder, options: Namespace) -> int:
    with open(f"{own_job(folder, options.log).path}/log", "rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
    return 0


def cancel(folder: StateFolder, options: Namespace) -> int:
    job = own_job(folder, options.cancel)
    job.order(CANCEL)
    deadline = time.monotonic() + _CONFIRM_SECONDS
    # It may start before it reads the order, so only its record can tell.
    while job.state == "pending" and time.monotonic() < deadline:
        time.sleep(0.005)
        job = own_job(folder, job.id)
    if job.status is None:
        raise Refusal(f"{job.id} is {job.state}; end it with --kill", FAILED)
    return 0


def kill(folder: StateFolder, options: Namespace) -> int:
    job = own_job(folder, options.kill)
    job.order(KILL)
    alive = job.watch()
    if alive is not None and not beacon.ready([alive], _CONFIRM_SECONDS):
        raise Refusal(f"{job.id} has been told to stop, but has not yet ended", FAILED)
    if ended := find_job(folder, job.id):
        ended.clear_survivors()
    return 0


def show_list(folder: StateFolder, _options: Namespace) -> int:
    jobs = all_jobs(folder)
    print("Devices:")
    for device, holder in _holders(folder, jobs).items():
        print(f"  {device:>3}  {f'{holder.id}  {_user(holder)}' if holder else 'free'}")
    for title, state in (("Pending", "pending"), ("Running", "running"), ("Done", "completed")):
        print(f"{title}:")
        chosen = [job for job in jobs if job.state == state]
        for job in chosen[-_DONE_SHOWN:] if state == "completed" else chosen:
            held = job.record.devices
            where = f"device {format_ids(held)}" if held else job.record.request
            print(f"  {job.id}  {_user(job)}  {_state(job)}  {where}  {_brief(job)}")
    return 0


def find(folder: StateFolder, options: Namespace) -> int:
    for job in all_jobs(folder):
        if job.mine and job.status is None and options.find in job.record.command:
            print(job.id)
    return 0


def clean(folder: StateFolder, options: Namespace) -> int:
    horizon = time.time() - 86_400 * (1 if options.days is None else options.days)
    old = [
        job
        for job in all_jobs(folder)
        if job.mine and not job.supervised and (job.record.ended or job.record.submitted) < horizon
    ]
    for job in old:
        job.clear_survivors()  # only the record says how to find them
        job.remove()
    print(f"removed {len(old)} finished job{'' if len(old) == 1 else 's'}")
    return 0


def devices(folder: StateFolder, options: Namespace) -> int:
    if options.devices != "status":
        try:
            folder.choose_pool(None if options.devices == "reset" else parse_ids(options.devices))
        except ValueError as error:
            raise Refusal(f"--devices takes reset, status or ids: {error}") from None
    print(format_ids(_pool(folder)))
    return 0


def maintenance(folder: StateFolder, options: Namespace) -> int:
    if options.maintenance != "status":
        folder.set_maintenance(options.maintenance == "on")
    print(f"maintenance {'on' if folder.in_maintenance() else 'off'}")
    return 0


def stats(folder: StateFolder, options: Namespace) -> int:
    usage: dict[str, dict[str, float]] = {}
    now = time.time()
    for job in all_jobs(folder):
        row = usage.setdefault(_user(job), {"jobs": 0, "failed": 0, "queue_s": 0, "device_s": 0})
        record = job.record
        end = record.ended or (record.started or record.submitted if job.abandoned else now)
        start = record.started or end
        row["jobs"] += 1
        row["failed"] += bool(job.status)
        row["queue_s"] += start - record.submitted
        row["device_s"] += (end - start) * len(record.devices)
    if options.json:
        print(json.dumps(usage, indent=2))
        return 0
    print(f"{'user':<16}{'jobs':>8}{'failed':>8}{'queue s':>12}{'device s':>12}")
    for user, row in usage.items():
        print("{:<16}{jobs:>8}{failed:>8}{queue_s:>12.1f}{device_s:>12.1f}".format(user, **row))
    return 0


def monitor(folder: StateFolder, options: Namespace) -> int:
    if not options.json:
        return show_list(folder, options)
    found = all_jobs(folder)
    jobs = [_described(job) for job in found]
    snapshot = {
        "maintenance": folder.in_maintenance(),
        "devices": {device: job and job.id for device, job in _holders(folder, found).items()},
        "pending": [job for job in jobs if job["state"] == "pending"],
        "running": [job for job in jobs if job["state"] == "running"],
        "done": [job for job in jobs if job["state"] == "completed"][-_DONE_SHOWN:],
    }
    print(json.dumps(snapshot, indent=2))
    return 0


def _pool(folder: StateFolder) -> Sequence[int]:
    return folder.chosen_pool() or automatic_request(1).default_pool


def _holders(folder: StateFolder, jobs: Sequence[Job]) -> dict[int, Job | None]:
    held = {device: job for job in jobs if job.state == "running" for device in job.record.devices}
    return {device: held.get(device) for device in sorted({*_pool(folder), *held})}


def _described(job: Job) -> dict[str, Any]:
    fields = job.record._asdict()
    del fields["mark"]
    known = {"request": str(job.record.request), "status": job.status}
    return {"id": job.id, "user": _user(job), "state": job.state} | fields | known


def _state(job: Job) -> str:
    return job.state if job.status is None else f"completed (exit={job.status})"


def _user(job: Job) -> str:
    try:
        return pwd.getpwuid(job.owner).pw_name
    except KeyError:
        return str(job.owner)


def _brief(job: Job) -> str:
    """The command on one line. It may be another user's, so it cannot steer the terminal."""
    text = "".join(each if each.isprintable() else " " for each in job.record.command[:81])
    return text if len(text) <= 80 else f"{text[:77]}..."
