"""Submitting a shell command, and following a job to its end."""

import argparse
import contextlib
import math
import os
import re
import signal
import sys
import time
from typing import NoReturn

from orchestrator.jobs import beacon, processes
from orchestrator.jobs.environment import automatic_request, job_environment
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.job import GIVE_UP, KILL, Job, find_job
from orchestrator.jobs.request import DEFAULT_TIMEOUT, Request, parse_ids
from orchestrator.jobs.supervisor import STOP_SIGNALS, Supervisor
from orchestrator.statuses import FAILED, INTERRUPTED, TERMINATED, Refusal

_PLACES_IDS = r"\{\}|\$\{?TASK_DEVICE|--device|(?<!\S)-d [0-9]"
# Several commands, a here-document, or an ending after which bash takes no argument.
_HAS_NO_ONE_END = r"\||&&|;|(?<!<)<<(?!<)|(?:&|\n\s*(?:done|fi|esac|[)}]))\s*$"


def submit(folder: StateFolder, options: argparse.Namespace) -> int:
    if os.environ.get("TASKQUEUE_INSIDE"):
        raise Refusal("a job cannot submit another: it could wait for the devices that it holds")
    if options.interactive and not (options.run and os.isatty(0)):
        raise Refusal("--interactive needs --run and a terminal")
    request = _request(options)
    environment = job_environment(options.env, options.env_file)
    # A job may outlive its caller, so it must not keep the caller's pipes and locks open.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    # Held back until each process has its handlers, so that a stop is always an orderly one.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    mark = processes.new_mark()
    supervisor = Supervisor(folder, options.command, request, mark)
    client_gone, client_here = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(client_here)
            _supervise(supervisor, options, environment, mark, client_gone)
        finally:
            os._exit(0)
    supervisor.hand_over()
    if not options.run:
        print(supervisor.id)
        return 0
    status = follow(folder, supervisor.id, timeout=0)
    with contextlib.suppress(ChildProcessError):  # the caller had SIGCHLD ignored
        os.waitpid(pid, 0)
    return status


def follow(folder: StateFolder, job_id: str, timeout: float) -> int:
    """Print the job's whole log as it grows, and return its status. A signal ends the job."""
    job = own_job(folder, job_id)
    signalled = []

    def stop(number: int, _frame: object) -> None:
        signalled.append(INTERRUPTED if number == signal.SIGINT else TERMINATED)
        job.order(KILL)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    alive, pause, deadline = job.watch(), 0.005, time.monotonic() + (timeout or math.inf)
    with open(f"{job.path}/log", "rb", buffering=0) as log:
        ended = False
        while not ended:
            ended = alive is None or bool(beacon.ready([alive], pause))
            pause = min(2 * pause, 0.2)
            if time.monotonic() >= deadline:
                job.order(GIVE_UP)
                deadline = math.inf
            while data := log.read(1 << 16):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
                pause = 0.005
    job = own_job(folder, job_id)
    if job.abandoned:
        print(
            f"[task-submit] the job's supervisor was killed, or {folder.path} had no room for "
            "its log",
            flush=True,
        )
        job.clear_survivors()
    assert job.status is not None
    return signalled[0] if signalled else job.status


def own_job(folder: StateFolder, job_id: str) -> Job:
    job = find_job(folder, job_id)
    if job is None:
        raise Refusal(f"there is no job {job_id} in {folder.path}", FAILED)
    if not job.mine:
        raise Refusal(f"{job_id} belongs to another user", FAILED)
    return job


def final_command(command: str, ids: str | None, append: bool) -> str:
    if ids is None:
        return command
    if append and not re.search(f"{_PLACES_IDS}|{_HAS_NO_ONE_END}", command):
        return f"{command.rstrip()} --device {ids}"
    return command.replace("{}", ids)


def _request(options: argparse.Namespace) -> Request:
    if _is_automatic(options):
        return automatic_request(options.device_num or 1, options.ignore_whitelist)
    if options.device_num:
        raise Refusal(f"--device-num goes with --device auto, not --device {options.device}")
    try:
        ids = [] if options.device in (None, "none") else parse_ids(options.device)
    except ValueError as error:
        raise Refusal(f"--device takes auto, none or ids: {error}") from None
    return Request(len(ids), ids)


def _is_automatic(options: argparse.Namespace) -> bool:
    return options.device == "auto" or (options.device is None and bool(options.device_num))


def _supervise(
    supervisor: Supervisor,
    options: argparse.Namespace,
    environment: dict[str, str],
    mark: int,
    client_gone: int,
) -> None:
    os.setsid()
    processes.adopt_orphans()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (1, 2) if options.interactive else (0, 1, 2):
        os.dup2(nothing, descriptor)

    def launch(variables: dict[str, str]) -> int:
        append = _is_automatic(options) and not options.no_append
        command = final_command(options.command, variables.get("TASK_DEVICE"), append)
        supervisor.note(f"{supervisor.id} runs: {command}")
        output = supervisor.log_pipe()
        pid = os.fork()
        if pid == 0:
            _become_job(command, environment | variables, output, mark)
        os.close(output)
        return pid

    # Nobody waits for a detached job, so by default it keeps its place for as long as it takes.
    default_timeout = DEFAULT_TIMEOUT if options.run else 0
    supervisor.run(
        launch,
        timeout=default_timeout if options.timeout is None else options.timeout,
        max_time=options.max_time,
        client=client_gone if options.run else None,
    )


def _become_job(command: str, environment: dict[str, str], output: int, mark: int) -> NoReturn:
    try:
        # The locks are open here until `exec`, so no unmarked process ever runs without them.
        processes.wear_mark(mark)
        os.setsid()  # so that the job's `kill 0` spares the supervisor
        os.dup2(output, 1)
        os.dup2(output, 2)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve("/bin/bash", ["bash", "-c", "--", command], environment)
    except OSError as error:
        os.write(output, f"[task-submit] cannot start bash: {error}\n".encode())
    finally:
        os._exit(126)
