"""One request to a pool and its replies. Callers differ only in how they wait."""

import contextlib
import os
import struct
import time
from typing import Self

import zmq

from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Collector, OnOutput, Path, Result, Submission, pool_error
from runtime.errors import format_bytes, invalid_args

_REJECTED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_EVENTS = _REJECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_BATCH = 64  # messages taken before the caller's other work gets a turn


class Exchange:
    """Poll `sockets` and call `advance` until it returns a result. Closing ends the job."""

    def __init__(
        self,
        address: str,
        keys: Path | None,
        submission: Submission | None,
        on_output: OnOutput | None = None,
    ) -> None:
        request = _request(submission)
        self._address = access.endpoint(address)
        self._collector = Collector(on_output)
        self._connected = False
        self.sockets = self._socket, self._monitor = _new_sockets()
        try:
            self._connect(keys)
        except BaseException:
            self.close()
            raise
        with contextlib.suppress(zmq.Again):  # the connection has failed; the monitor says so
            self._socket.send(request, zmq.DONTWAIT)
        # The pool is silent until all of the request has reached it.
        self._deadline = time.monotonic() + protocol.SILENCE_SECONDS + len(request) / 1e6

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()

    def advance(self) -> Result | None:
        for _ in range(_BATCH):
            try:
                data = self._socket.recv(zmq.DONTWAIT)
            except zmq.Again:
                self._check_connection()
                break
            self._deadline = time.monotonic() + protocol.SILENCE_SECONDS
            self._collector.take(protocol.unpack(data))
            if self._collector.result is not None:
                break
        return self._collector.result

    def wait(self) -> Result:
        poller = zmq.Poller()
        for socket in self.sockets:
            poller.register(socket, zmq.POLLIN)
        while (result := self.advance()) is None:
            poller.poll(500)
        return result

    def _connect(self, keys: Path | None) -> None:
        path = access.socket_path(self._address)
        try:
            if path is None:
                self._socket.ipv6 = "[" in self._address
                self._socket.curve_serverkey = access.public_key(keys, "server")
                pair = access.key_pair(keys, "client")
                self._socket.curve_publickey, self._socket.curve_secretkey = pair
            elif os.stat(path).st_uid != os.geteuid():
                raise pool_error(f"{path} is another user's, so it cannot be your pool")
            self._socket.connect(self._address)
        except FileNotFoundError:
            raise self._unreachable() from None
        except (OSError, zmq.ZMQError) as error:
            raise pool_error(f"cannot connect to {self._address}: {error}") from None

    def _check_connection(self) -> None:
        while self._monitor.poll(0):
            # pyzmq's own parser would import asyncio.
            event, _ = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
            elif self._connected:
                raise self._lost()
            elif event == zmq.EVENT_CLOSED:
                raise self._unreachable()
            else:
                raise pool_error(
                    f"{self._address} refused the connection. Its keys folder must hold your "
                    "client.key, and yours must hold its server.key."
                )
        if time.monotonic() > self._deadline:
            raise self._lost() if self._connected else self._unreachable()

    def _unreachable(self) -> Exception:
        return pool_error(
            f"no pool answers at {self._address}. Start one with `python -m orchestrator pool`."
        )

    def _lost(self) -> Exception:
        return pool_error(
            f"lost the pool at {self._address}. The job may have run in part, "
            "and was not sent again."
        )


def _new_sockets() -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket and its monitor."""
    socket: zmq.Socket[bytes]
    with contextlib.ExitStack() as unless_made:
        try:
            socket = unless_made.enter_context(zmq.Context.instance().socket(zmq.DEALER))
            socket.linger = 0
            socket.reconnect_ivl = -1
            socket.rcvhwm = 0  # a full queue would stop the answers to the pool's heartbeats
            # Not named after the descriptor, as by default: that is reused before its name is free.
            monitor = socket.get_monitor_socket(_EVENTS, f"inproc://monitor-{os.urandom(8).hex()}")
        except zmq.ZMQError as error:
            raise pool_error(f"cannot have another job under way: {error}") from None
        unless_made.pop_all()
    return socket, monitor


def _request(submission: Submission | None) -> bytes:
    try:
        kind = "check" if submission is None else "run"
        request = protocol.pack([kind, protocol.VERSION, submission])
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid_args(f"cannot send the job: {error}") from None
    if len(request) > protocol.MAX_REQUEST_BYTES:
        limit = format_bytes(protocol.MAX_REQUEST_BYTES)
        raise invalid_args(f"cannot send the job: a pool takes at most {limit}")
    return request
