"""One request to a pool and its replies. Callers differ only in how they wait."""

import select
import time
from typing import Protocol, Self

from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Message, Path, Submission
from orchestrator.pool.result import Collector, OnOutput, Result

PAUSE_SECONDS = 0.5  # between calls of `advance`, at most
_BATCH = 64  # messages taken before the caller's other work gets a turn
_SLOWEST_BYTES_PER_SECOND = 100_000


class Link(Protocol):
    """A connection that sends one request, and is never opened again. Nothing here blocks."""

    connected: bool

    def receive(self) -> Message | None:
        """The next message, if it has come. Raises `PoolError` if none ever will."""

    def awaited(self) -> dict[int, int]:
        """After `receive` gave None: descriptors, each with `select.POLLIN` or `POLLOUT`."""

    def close(self) -> None: ...


class Exchange:
    """Call `advance` until there is a `result`. Closing ends the job."""

    def __init__(
        self,
        address: str,
        keys: Path | None,
        submission: Submission | None,
        on_output: OnOutput | None = None,
    ) -> None:
        request = protocol.pack_request(submission)
        self._address = access.endpoint(address)
        self._collector = Collector(on_output)
        self._link = _open_link(self._address, keys, request)
        self._heard_at = time.monotonic()
        # The pool is silent until all of the request has reached it.
        self._sending_seconds = len(request) / _SLOWEST_BYTES_PER_SECOND

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.close()

    @property
    def result(self) -> Result | None:
        return self._collector.result

    def advance(self) -> dict[int, int]:
        """Take what has come. Returns what to wait for, as `Link.awaited` does, if anything."""
        for _ in range(_BATCH):
            if (message := self._link.receive()) is None:
                self._check_silence()
                return self._link.awaited()
            self._collector.take(message)
            self._heard_at, self._sending_seconds = time.monotonic(), 0
            if self.result is not None:
                break
        return {}

    def wait(self) -> Result:
        while self.result is None:
            if awaited := self.advance():
                poller = select.poll()
                for descriptor, event in awaited.items():
                    poller.register(descriptor, event)
                poller.poll(PAUSE_SECONDS * 1000)
        return self.result

    def _check_silence(self) -> None:
        excess = time.monotonic() - self._heard_at - protocol.SILENCE_SECONDS
        if excess > 0 and not self._link.connected:
            raise protocol.unreachable(self._address)
        if excess > self._sending_seconds:
            raise protocol.lost(self._address)


def _open_link(address: str, keys: Path | None, request: bytes) -> Link:
    """Only what is needed is imported: ZeroMQ would add half to a small job's time."""
    if path := access.socket_path(address):
        from orchestrator.pool.local_link import LocalLink

        return LocalLink(path, request)
    from orchestrator.pool.network_link import NetworkLink

    return NetworkLink(address, keys, request)
