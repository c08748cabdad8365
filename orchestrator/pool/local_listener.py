"""A pool's Unix socket, which only its owner may use."""

import asyncio
import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import AsyncIterator

from orchestrator.pool import protocol
from orchestrator.pool.protocol import Message, pool_error
from orchestrator.pool.service import ClientGone, Service


@contextlib.asynccontextmanager
async def listening(service: Service, path: str) -> AsyncIterator[str]:
    """Serve the path while the block runs. Gives its address."""
    with contextlib.ExitStack() as stack:
        try:
            listener = _bind_privately(path, stack)
        except OSError as error:
            raise pool_error(f"cannot listen on ipc://{path}: {error}") from None
        accepting = asyncio.create_task(_accept(listener, service))
        try:
            yield f"ipc://{path}"
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])


def _bind_privately(path: str, stack: contextlib.ExitStack) -> socket.socket:
    # The lock tells a live pool's socket from one that a dead pool has left.
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise pool_error(f"a pool already listens on {path}") from None
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise pool_error(f"{path} exists, and is not a socket")
        os.unlink(path)
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    os.chmod(path, 0o600)  # nobody can connect before `listen`
    listener.listen(protocol.BACKLOG)
    listener.setblocking(False)
    return listener


async def _accept(listener: socket.socket, service: Service) -> None:
    async with asyncio.TaskGroup() as answers:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # no descriptor is left, until a job ends
                await asyncio.sleep(protocol.ALIVE_SECONDS)
            else:
                answers.create_task(_answer(client, service))


async def _answer(client: socket.socket, service: Service) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=client, limit=protocol.PIECE_BYTES)

    async def send(message: Message) -> None:
        try:
            writer.write(protocol.pack(message))
            await writer.drain()
        except OSError:
            raise ClientGone from None

    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        request = bytearray()
        while len(request) <= protocol.MAX_REQUEST_BYTES and (
            data := await reader.read(protocol.PIECE_BYTES)
        ):
            request += data
        await service.answer(request, send)
