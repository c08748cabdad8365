"""A pool's work, however the job arrived: give it to a spare process, and relay what comes back."""

import asyncio
import collections
import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Awaitable, Callable
from typing import Self

from orchestrator.jobs import beacon
from orchestrator.jobs.environment import automatic_request
from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.job import Job, find_job
from orchestrator.jobs.request import Request, format_ids, parse_ids
from orchestrator.pool import protocol
from orchestrator.pool.protocol import Message, Submission, failure, pool_error
from orchestrator.statuses import BAD_USAGE, KILLED, NOT_STARTED, SUPERVISOR_FAILED, Refusal
from runtime import logs
from runtime.processes import start_module

MAX_JOBS = 256
_FEW_BYTES, _GATHERING_SECONDS = 16 << 10, 0.002

Send = Callable[[Message], Awaitable[None]]
log = logs.logger()


class ClientGone(Exception):
    """Raised by a `Send` when nobody waits for the job any more."""


class Runner:
    """Our ends of the channels to one process of `orchestrator.pool.runner`, good for one job."""

    def __init__(self, nursery: socket.socket, warm: bool) -> None:
        self.control, control = socket.socketpair()
        # Pipes rather than sockets, which a program could not open as /dev/stdout.
        (self.stdout, stdout), (self.stderr, stderr) = os.pipe(), os.pipe()
        self.control.setblocking(False)
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        try:
            socket.send_fds(nursery, [bytes([warm])], [control.fileno(), stdout, stderr])
        except OSError:
            self.close()
            raise
        finally:
            control.close()
            os.close(stdout)
            os.close(stderr)

    def has_died(self) -> bool:
        return bool(beacon.ready([self.control.fileno()], 0))

    def close(self) -> None:
        """The runner takes this as the end of its client, and ends its job."""
        self.control.close()
        os.close(self.stdout)
        os.close(self.stderr)


class Service:
    def __init__(self, devices: list[int] | None, spares: int) -> None:
        self._folder = StateFolder()
        self._any = (
            Request(1, default_pool=devices, whitelist=devices) if devices else automatic_request(1)
        )
        self._spares: collections.deque[Runner] = collections.deque()
        self._spares_wanted = spares
        self._jobs = 0
        self._closed = False
        self.devices = self._folder.candidates(self._any)

    async def __aenter__(self) -> Self:
        self._start_nursery()
        try:
            if not await asyncio.to_thread(self._nursery.recv, 1):
                raise pool_error("the pool could not load the runtime; the reason is above")
        except BaseException:
            await self.__aexit__()
            raise
        self._refill()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        while self._spares:
            self._spares.pop().close()
        self._nursery.shutdown(socket.SHUT_RDWR)
        await asyncio.to_thread(self._nursery_process.wait)
        self._nursery.close()

    async def answer(self, request: bytes | bytearray, send: Send) -> None:
        """Whatever goes wrong with one request, the others carry on."""
        try:
            try:
                submission = protocol.unpack_request(request)
            except (ValueError, TypeError) as error:
                log.warning("refused a request", reason=str(error))
                await send(failure(BAD_USAGE, f"the pool refused a malformed request: {error}"))
                return
            if submission is None:
                await send(["done", 0, self.devices, None])
            else:
                await self.run(submission, send)
        except ClientGone:
            log.info("a client has gone")
        except Exception:
            log.exception("dropped a job")

    async def run(self, submission: Submission, send: Send) -> None:
        """Run the job, sending its messages up to "done". Being cancelled ends the job."""
        self._jobs += 1
        try:
            request = self._request(submission)
            with contextlib.closing(self._take_runner()) as runner:
                done = await self._relay(runner, [submission, request], send)
        except Refusal as refusal:
            done = failure(refusal.status, str(refusal))
        except OSError as error:
            done = failure(SUPERVISOR_FAILED, f"the pool could not run the job: {error}")
        finally:
            self._jobs -= 1
            # Not sooner: opening a device would take the CPU from a short job and its client.
            asyncio.get_running_loop().call_later(0.02, self._refill)
        await send(done)
        log.info("job ended", program=submission.program, status=done[1], devices=done[2])

    def _request(self, submission: Submission) -> Request:
        if self._jobs > MAX_JOBS:
            raise Refusal(f"the pool already has its limit of {MAX_JOBS} jobs", NOT_STARTED)
        if submission.device is None:
            return self._any._replace(number=submission.device_num)
        ids, served = parse_ids(submission.device), self._folder.candidates(self._any)
        if not set(ids) <= set(served):
            raise Refusal(f"the pool serves device {format_ids(served)}, not {submission.device}")
        return Request(len(ids), ids)

    async def _relay(self, runner: Runner, job: Message, send: Send) -> Message:
        """Everything but the last message, which is returned."""
        control = asyncio.create_task(self._converse(runner.control, job, send))
        pending = {
            control,
            asyncio.create_task(_relay_output("stdout", runner.stdout, send, control)),
            asyncio.create_task(_relay_output("stderr", runner.stderr, send, control)),
        }
        tasks = list(pending)
        try:
            while pending:
                finished, pending = await asyncio.wait(
                    pending, timeout=protocol.ALIVE_SECONDS, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in finished:
                    task.result()
                if pending:
                    await send(["alive"])
                    self._refill()
            return control.result()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _converse(self, control: socket.socket, job: Message, send: Send) -> Message:
        loop, messages = asyncio.get_running_loop(), protocol.unpacker()
        await loop.sock_sendall(control, protocol.pack(job))
        job_id = workspace = ""
        while data := await loop.sock_recv(control, protocol.PIECE_BYTES):
            messages.feed(data)
            for message in messages:
                if message[0] == "queued":
                    _, job_id, workspace = message
                elif message[0] == "done":
                    return message
                else:
                    await send(message)
        if abandoned := find_job(self._folder, job_id):
            await asyncio.to_thread(_clear_up, self._folder, abandoned, workspace)
        return failure(KILLED, "the job's supervisor was killed")

    def _take_runner(self) -> Runner:
        while self._spares:
            runner = self._spares.popleft()
            if not runner.has_died():
                return runner
            runner.close()
        return self._new_runner(warm=False)

    def _refill(self) -> None:
        # While every device is busy, a spare would only wait in the queue with its memory.
        wanted = min(self._spares_wanted, len(self.devices) + 1 - self._jobs)
        with contextlib.suppress(OSError):  # the next job will meet the cause, and report it
            while not self._closed and len(self._spares) < wanted:
                self._spares.append(self._new_runner(warm=True))

    def _new_runner(self, warm: bool) -> Runner:
        if self._nursery_process.poll() is not None:
            self._nursery.close()
            self._start_nursery()
        return Runner(self._nursery, warm)

    def _start_nursery(self) -> None:
        """A clean process that has done the imports, and forks a runner for each job."""
        self._nursery, theirs = socket.socketpair()
        with theirs:
            self._nursery_process = start_module(
                "orchestrator.pool.runner",
                theirs.fileno(),
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
            )


def _clear_up(folder: StateFolder, job: Job, workspace: str) -> None:
    if (alive := job.watch()) is not None:  # a dying process closes its files one by one
        beacon.ready([alive], protocol.SILENCE_SECONDS)
        os.close(alive)
    (find_job(folder, job.id) or job).clear_survivors()
    shutil.rmtree(workspace, ignore_errors=True)


async def _relay_output(stream: str, pipe: int, send: Send, job: asyncio.Task[Message]) -> None:
    """Until the pipe is empty and the job is done, though its processes may still be ending."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    job.add_done_callback(lambda _: readable.set())
    while True:
        if not job.done():
            # Only while waiting: the loop would spin on a full pipe while `send` waits.
            loop.add_reader(pipe, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(pipe)
            readable.clear()
        try:
            data = os.read(pipe, protocol.PIECE_BYTES)
        except BlockingIOError:
            if job.done():
                return
        else:
            if not data:
                return
            await send([stream, data])
            if len(data) < _FEW_BYTES:  # let lines gather, or the job would wake us for each
                await asyncio.wait([job], timeout=_GATHERING_SECONDS)
