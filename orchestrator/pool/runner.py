"""The processes that run a pool's jobs.

    nursery         has done the imports; never runs a client's code
      runner        one per job: a supervisor, just as for `task-submit`
        program     opens a device ahead of time, runs one program, and exits

So every job starts from the same clean interpreter, and nothing that it does reaches the next.
"""

import contextlib
import gc
import json
import os
import shlex
import signal
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from orchestrator.jobs import beacon, processes
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.job import find_job
from orchestrator.jobs.request import Request
from orchestrator.jobs.supervisor import Supervisor
from orchestrator.pool import protocol, spare
from orchestrator.pool.protocol import Message, Submission, failure
from orchestrator.statuses import SUPERVISOR_FAILED, Refusal
from runtime.errors import format_bytes
from runtime.libc import memory_file

# For a client to finish in, before the ending of its job takes the CPUs.
_HEAD_START_SECONDS = 0.005


class Program(NamedTuple):
    """The runner's view of its program process."""

    pid: int
    mark: int
    start: int  # a pipe: the job is written here once it holds its devices
    passed: int  # a socket: the program may say here that it has passed, and exits on an answer
    error: int  # a memory file, where the program leaves its error


def main() -> int:
    """Returns in the nursery when the pool has gone, and in each program when it has run."""
    with socket.socket(fileno=int(sys.argv[1])) as pool:
        spare.preload()
        gc.freeze()  # or each child's first collection would copy every page
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with contextlib.suppress(ConnectionError):
            pool.send(b"!")
            while (order := socket.recv_fds(pool, 1, 3))[0]:
                warm, descriptors = bool(order[0][0]), order[1]
                if os.fork() == 0:
                    pool.close()
                    return _become_runner(warm, *descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # with SIGCHLD ignored, this waits for every runner
    return 0


def _become_runner(warm: bool, control: int, stdout: int, stderr: int) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    mark, error = processes.new_mark(), memory_file("error")
    started, start = os.pipe()
    passed, passing = (end.detach() for end in socket.socketpair())
    if (pid := os.fork()) == 0:
        processes.wear_mark(mark)
        os.setsid()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in (control, start, passed, stdout, stderr):
            os.close(descriptor)
        return spare.serve(warm, started, passing, error)
    for descriptor in (started, passing, stdout, stderr):
        os.close(descriptor)
    _serve(socket.socket(fileno=control), Program(pid, mark, start, passed, error))


def _serve(pool: socket.socket, program: Program) -> NoReturn:
    try:
        _rehearse()
        if job := _receive(pool, program):
            submission, request = Submission(*job[0]), Request(*job[1])
            # Unlike `rmtree`, this also removes folders that the job has made read-only.
            with tempfile.TemporaryDirectory(prefix="ringside-job-") as workspace:
                for message in _run(pool, program, submission, request, workspace):
                    pool.sendall(protocol.pack(message))
    except ConnectionError:
        pass  # the client has gone
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        processes.end(_unreaped)
        os._exit(0)


def _rehearse() -> None:
    """What a job would do for the first time, in a process whose pages are not yet its own."""
    with contextlib.suppress(OSError, Refusal):  # the job will meet the cause, and report it
        tempfile.TemporaryDirectory(prefix="ringside-job-").cleanup()
        find_job(StateFolder(), "task_0")
    json.dumps(protocol.unpack(protocol.pack([shlex.quote(time.strftime("%Y"))])))


def _unreaped() -> list[int]:
    """The processes of a spare that never got to run a job."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return []
    return processes.descendants()


def _receive(pool: socket.socket, program: Program) -> Message | None:
    """The job, or None if the pool or the program ends first."""
    messages = protocol.unpacker()
    # The writing end of a pipe is "ready" once its reader has gone.
    while program.start not in (ready := beacon.ready([pool.fileno(), program.start], 3600)):
        if ready:
            if not (data := pool.recv(protocol.PIECE_BYTES)):
                break
            messages.feed(data)
            for message in messages:
                return message
    return None


def _run(
    pool: socket.socket, program: Program, submission: Submission, request: Request, workspace: str
) -> Iterator[Message]:
    folder = StateFolder()
    try:
        protocol.write_files(workspace, submission.files)
        command = f"pool: {shlex.join([submission.program, *submission.args])}"
        supervisor = Supervisor(folder, command, request, program.mark)
    except (Refusal, OSError) as error:
        yield failure(getattr(error, "status", SUPERVISOR_FAILED), str(error))
        return
    yield ["queued", supervisor.id, workspace]

    def launch(variables: dict[str, str]) -> int:
        with open(program.start, "wb") as pipe:
            pipe.write(protocol.pack([submission._replace(files={}), workspace, variables]))
        return program.pid

    def answer_early() -> None:
        # Files are returned only when no process is left to write to them.
        with contextlib.suppress(OSError):
            passed = os.read(program.passed, 1) and not supervisor.reason
            if passed and not any(_written(workspace, submission)):
                pool.sendall(protocol.pack(["done", 0, supervisor.devices, None]))
                time.sleep(_HEAD_START_SECONDS)
            os.write(program.passed, b"!")

    supervisor.call_when_ready(program.passed, answer_early)
    status = supervisor.run(
        launch, timeout=submission.timeout, max_time=submission.max_time, client=pool.fileno()
    )
    # A sweep would leave thousands of records, which hold nothing that its client does not get.
    if job := find_job(folder, supervisor.id):
        job.remove()
    devices, reason = supervisor.devices, supervisor.reason
    room = protocol.MAX_RETURNED_BYTES
    for size, name in sorted(_written(workspace, submission)):
        room -= size
        try:
            if room < 0:
                raise OSError(f"a job returns at most {format_bytes(protocol.MAX_RETURNED_BYTES)}")
            yield from _pieces(workspace, name)
        except OSError as error:
            status, reason = status or 1, reason or f"{name} was not returned: {error}"
    if reason:
        yield failure(status, reason, devices)
    else:
        left = os.pread(program.error, protocol.PIECE_BYTES, 0)
        yield ["done", status, devices, protocol.unpack(left) if left else None]


def _written(workspace: str, submission: Submission) -> Iterator[tuple[int, str]]:
    """The size and name of each plain file that the program made or changed."""
    for parent, folders, names in os.walk(workspace):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (os.path.join(parent, name) for name in names):
            name, status = os.path.relpath(path, workspace), os.lstat(path)
            if stat.S_ISREG(status.st_mode) and not _holds(path, submission.files.get(name)):
                yield status.st_size, name


def _holds(path: str, content: bytes | None) -> bool:
    """A file's time would not tell: it moves with the file, and is too coarse for a quick job."""
    if content is not None:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(len(content) + 1) == content
    return False


def _pieces(workspace: str, name: str) -> Iterator[Message]:
    with open(os.path.join(workspace, name), "rb") as file:
        yield ["file", name, file.read(protocol.PIECE_BYTES)]  # even if it is empty
        while piece := file.read(protocol.PIECE_BYTES):
            yield ["file", name, piece]


if __name__ == "__main__":
    sys.exit(main())
