"""A pool's TCP socket: lets clients with known keys in, and passes their requests on."""

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Message, Path, pool_error
from orchestrator.pool.service import ClientGone, Service

_UNREAD_PIECES = 64  # for each client


@contextlib.asynccontextmanager
async def listening(service: Service, address: str, keys: Path | None) -> AsyncIterator[str]:
    """Serve the address while the block runs. Gives it back with its real port."""
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.asyncio.Context())
        socket = stack.enter_context(context.socket(zmq.ROUTER))
        socket.linger = 0
        socket.maxmsgsize = protocol.MAX_REQUEST_BYTES + 64  # for each frame; CURVE adds 33 bytes
        socket.sndhwm = 0  # a full queue would hold up every client, so receipts limit each
        socket.backlog = protocol.BACKLOG
        # Together these turn a client that is dead, frozen or cut off into an error on sending.
        socket.router_mandatory = True
        socket.heartbeat_ivl = 1000
        socket.heartbeat_timeout = int(2000 * protocol.SILENCE_SECONDS)
        socket.ipv6 = "[" in address
        try:
            _require_keys(socket, keys, stack)
            socket.bind(address)
        except zmq.ZMQError as error:
            hint = ". Give an IP address of this host, an interface or *, not a host's name."
            hint *= error.errno == errno.ENODEV
            raise pool_error(f"cannot listen on {address}: {error}{hint}") from None
        accepting = asyncio.create_task(_Clients(socket, service).accept())
        try:
            yield socket.getsockopt_string(zmq.LAST_ENDPOINT)
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])


def _require_keys(
    socket: zmq.asyncio.Socket, keys: Path | None, stack: contextlib.ExitStack
) -> None:
    socket.curve_server = True
    _, socket.curve_secretkey = access.key_pair(keys, "server")
    socket.zap_domain = b"pool"
    authenticator = AsyncioAuthenticator(socket.context)
    # Not `configure_curve`, which turns everyone away if one file is damaged, and carries on.
    authenticator.configure_curve_callback("pool", _KnownKeys(access.admitted_keys(keys)))
    authenticator.start()
    stack.callback(authenticator.stop)


class _KnownKeys(frozenset[bytes]):
    def callback(self, _domain: str, key: bytes) -> bool:
        return key in self


class _Clients:
    def __init__(self, socket: zmq.asyncio.Socket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._room: dict[bytes, asyncio.Semaphore] = {}  # for pieces, by the client's routing id

    async def accept(self) -> None:
        async with asyncio.TaskGroup() as answers:
            while True:
                client, *frames = await self._socket.recv_multipart()
                if frames != [protocol.RECEIPT]:
                    answers.create_task(self._answer(client, b"".join(frames)))
                elif client in self._room:
                    self._room[client].release()
                await asyncio.sleep(0)  # a flood of requests must not starve the running jobs

    async def _answer(self, client: bytes, request: bytes) -> None:
        room = self._room[client] = asyncio.Semaphore(_UNREAD_PIECES)

        async def send(message: Message) -> None:
            if protocol.is_piece(message):
                await room.acquire()
            try:
                await self._socket.send_multipart([client, protocol.pack(message)], zmq.DONTWAIT)
            except zmq.ZMQError:
                raise ClientGone from None

        try:
            await self._service.answer(request, send)
        finally:
            self._room.pop(client, None)
