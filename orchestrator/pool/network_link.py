"""A client's end of a ZeroMQ connection over TCP, which CURVE encrypts."""

import contextlib
import os
import select
import struct

import zmq

from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Message, Path, pool_error

_REJECTED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_EVENTS = _REJECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


class NetworkLink:
    def __init__(self, address: str, keys: Path | None, request: bytes) -> None:
        self._address = address
        self.connected = False
        server_key, client_keys = access.public_key(keys, "server"), access.key_pair(keys, "client")
        self._socket, self._monitor = _new_sockets()
        try:
            self._socket.ipv6 = "[" in address
            self._socket.curve_serverkey = server_key
            self._socket.curve_publickey, self._socket.curve_secretkey = client_keys
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise pool_error(f"cannot connect to {address}: {error}") from None
        # Only a whole frame shows the pool that we are alive, so one large frame could time out.
        size = protocol.PIECE_BYTES
        self._send([request[start : start + size] for start in range(0, len(request), size)])

    def receive(self) -> Message | None:
        try:
            message = protocol.unpack(self._socket.recv(zmq.DONTWAIT))
        except zmq.Again:
            self._check_connection()
            return None
        except ValueError as error:
            raise protocol.senseless(error) from None
        if protocol.is_piece(message):
            self._send([protocol.RECEIPT])
        return message

    def awaited(self) -> dict[int, int]:
        # A socket's descriptor signals only news, so first ask what is there already.
        sockets = self._socket, self._monitor
        if any(socket.poll(0) for socket in sockets):
            return {}
        return {socket.fileno(): select.POLLIN for socket in sockets}

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()

    def _send(self, frames: list[bytes]) -> None:
        with contextlib.suppress(zmq.Again):  # the connection has failed; the monitor says so
            self._socket.send_multipart(frames, zmq.DONTWAIT)

    def _check_connection(self) -> None:
        while self._monitor.poll(0):
            # pyzmq's own parser would import asyncio.
            event, _ = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = True
            elif self.connected:
                raise protocol.lost(self._address)
            elif event == zmq.EVENT_CLOSED:
                raise protocol.unreachable(self._address)
            else:
                raise pool_error(
                    f"{self._address} refused the connection. Its keys folder must hold your "
                    "client.key, and yours must hold its server.key."
                )


def _new_sockets() -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket and its monitor."""
    socket: zmq.Socket[bytes]
    with contextlib.ExitStack() as unless_made:
        try:
            socket = unless_made.enter_context(zmq.Context.instance().socket(zmq.DEALER))
            socket.linger = 0
            socket.reconnect_ivl = -1
            # A full queue would stop the answers to the pool's heartbeats. Receipts limit both.
            socket.rcvhwm = socket.sndhwm = 0
            # Not named after the descriptor, as by default: that is reused before its name is free.
            monitor = socket.get_monitor_socket(_EVENTS, f"inproc://monitor-{os.urandom(8).hex()}")
        except zmq.ZMQError as error:
            raise pool_error(f"cannot have another job under way: {error}") from None
        unless_made.pop_all()
    return socket, monitor
