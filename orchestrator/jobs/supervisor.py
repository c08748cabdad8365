"""One job's life: wait in the queue, hold the locks, watch the clock, leave nothing behind."""

import json
import math
import os
import signal
import time
from collections.abc import Callable, Sequence

from orchestrator.jobs import beacon, processes
from orchestrator.jobs.folder import StateFolder, publish
from orchestrator.jobs.job import CANCEL, GIVE_UP, KILL, Record
from orchestrator.jobs.queue import Claim
from orchestrator.jobs.request import Request, format_ids
from orchestrator.statuses import (
    INTERRUPTED,
    KILLED,
    NOT_STARTED,
    SUPERVISOR_FAILED,
    TERMINATED,
    Refusal,
)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

# Given the job's variables, starts the work as a child of this process and returns its id.
Launch = Callable[[dict[str, str]], int]


class Supervisor:
    """Creating one puts the job in the queue. `run` then needs a process to itself.

    That process must call `processes.adopt_orphans` before it has children, and each child must
    call `processes.wear_mark(mark)`.
    """

    def __init__(self, folder: StateFolder, command: str, request: Request, mark: int) -> None:
        folder.admit(request)
        self.id = time.strftime("task_%Y%m%d_%H%M%S_") + f"{int.from_bytes(os.urandom(5)):013}"
        self.reason = ""  # why the job was cut short, if it was
        self._path = folder.join("jobs", self.id)
        os.mkdir(self._path)
        os.chmod(self._path, 0o755)
        self._alive = beacon.light(f"{self._path}/alive")
        os.mkfifo(f"{self._path}/orders", 0o600)
        self._orders = os.open(f"{self._path}/orders", os.O_RDWR)
        self._log = os.open(f"{self._path}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._record = Record(command, request, mark, submitted=time.time())
        self._update()
        self._claim = Claim(folder, self.id, request)
        self._client: int | None = None
        self._output: int | None = None
        self._child: int | None = None
        self._child_status: int | None = None
        self._callbacks: dict[int, Callable[[], None]] = {}

    @property
    def devices(self) -> Sequence[int]:
        return self._record.devices

    def call_when_ready(self, descriptor: int, callback: Callable[[], None]) -> None:
        """Once, during `run`, if the descriptor becomes readable or hangs up."""
        self._callbacks[descriptor] = callback

    def hand_over(self) -> None:
        """In the parent, after forking the process that will call `run`."""
        for descriptor in (self._alive, self._orders, self._log, self._claim.beacon):
            if descriptor is not None:
                os.close(descriptor)

    def note(self, text: str, tag: str = "task-submit") -> None:
        os.write(self._log, os.fsencode(f"[{tag}] {text}\n"))

    def log_pipe(self) -> int:
        """A descriptor for the job's output. Not the file: `> /dev/stderr` would truncate that."""
        self._output, writer = os.pipe()
        return writer

    def run(self, launch: Launch, *, timeout: float, max_time: float, client: int | None) -> int:
        """The exit status. The job is ended early if `client` becomes readable or hangs up."""
        self._client = client
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        status = SUPERVISOR_FAILED
        try:
            self._acquire(timeout)
            self._child = launch(self._variables())
            status = self._watch(max_time)
        except Refusal as refusal:
            status = refusal.status
            self._explain(str(refusal))
        except OSError as error:
            self._explain(f"cannot supervise the job: {error}")
        finally:
            self._claim.leave_queue()
            self._end_descendants()
            self._finish(status)
        return status

    def _acquire(self, timeout: float) -> None:
        request, deadline = self._record.request, _deadline(timeout)

        def sleep(descriptors: list[int], pause: float) -> None:
            orders = self._sleep(descriptors, min(pause, deadline - time.monotonic()))
            if KILL in orders or CANCEL in orders:
                raise Refusal("cancelled while in the queue", INTERRUPTED)
            if GIVE_UP in orders or time.monotonic() >= deadline:
                waited = time.time() - self._record.submitted
                raise Refusal(
                    f"gave up after {waited:.1f} s in the queue, and will not run later. "
                    "Raise --timeout to wait longer (0: no limit).",
                    NOT_STARTED,
                )

        if request.number:
            self.note(f"waiting for {request}", "npu-lock")
        devices = self._claim.acquire(sleep)
        deadline = math.inf
        sleep([], 0)  # an order that came at the last moment still counts
        self._update(started=time.time(), devices=devices, pid=os.getpid())
        if devices:
            self.note(f"acquired device {format_ids(devices)} (pid={os.getpid()})", "npu-lock")

    def _variables(self) -> dict[str, str]:
        variables = {"TASKQUEUE_TASK_ID": self.id, "TASKQUEUE_INSIDE": "1"}
        if devices := self._record.devices:
            variables["TASK_DEVICE"] = format_ids(devices)
            variables["NPU_LOCKED_DEVICE"] = format_ids(sorted(devices))
        return variables

    def _watch(self, max_time: float) -> int:
        deadline = _deadline(max_time)
        self._reap()
        while self._child_status is None:
            if time.monotonic() >= deadline:
                from orchestrator.jobs.overrun import collect_reports

                self._explain(
                    f"the job overran its {max_time:g} s. Raise --max-time to give it longer "
                    f"(0: no limit).\n{collect_reports(self.id, processes.descendants())}".rstrip()
                )
                break
            if KILL in self._sleep([], deadline - time.monotonic()):
                self._explain("the job was told to stop, or lost its client")
                break
            self._reap()
        else:
            return self._child_status
        return KILLED if self._end_descendants() else TERMINATED

    def _sleep(self, descriptors: list[int], seconds: float) -> bytes:
        """Wait for any event, copying output to the log. Returns the orders that came."""
        own = (self._signals, self._orders, self._client, self._output, *self._callbacks)
        ready = beacon.ready([*descriptors, *(each for each in own if each is not None)], seconds)
        orders = os.read(self._orders, 256) if self._orders in ready else b""
        if self._signals in ready and set(os.read(self._signals, 4096)) & set(STOP_SIGNALS):
            orders += KILL
        if self._client in ready:
            self._client = None
            orders += KILL
        if self._output in ready:
            self._copy_output()
        for descriptor in ready & self._callbacks.keys():
            self._callbacks.pop(descriptor)()
        return orders

    def _copy_output(self) -> None:
        assert self._output is not None
        output, self._output = self._output, None  # stays None if the disk is full
        if data := os.read(output, 1 << 20):
            while data:
                data = data[os.write(self._log, data) :]
            self._output = output

    def _reap(self) -> bool:
        """Collect the children that have exited. False if none is left, and so no descendant."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self._child:
                    code = os.waitstatus_to_exitcode(exited[1])
                    self._child, self._child_status = None, code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _end_descendants(self) -> bool:
        def find() -> list[int]:
            while self._reap():
                if pids := processes.descendants():
                    return pids
            return []

        return processes.end(find, lambda seconds: self._sleep([], seconds))

    def _finish(self, status: int) -> None:
        if self._output is not None and beacon.ready([self._output], 0):
            self._copy_output()  # one read empties a pipe
        if self._record.devices:
            self.note(f"released device {format_ids(self._record.devices)}", "npu-lock")
        self._update(ended=time.time(), status=status)
        self._claim.release()
        os.close(self._alive)

    def _explain(self, reason: str) -> None:
        self.reason = reason
        self.note(reason)

    def _update(self, **fields: object) -> None:
        self._record = self._record._replace(**fields)  # type: ignore[arg-type]
        publish(f"{self._path}/record.json", json.dumps(self._record._asdict()))


def _deadline(limit: float) -> float:
    return time.monotonic() + (limit or math.inf)
