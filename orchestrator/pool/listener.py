"""A pool's socket: lets known clients in, and passes their requests to the service."""

import asyncio
import contextlib
import fcntl
import os
import stat
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from orchestrator.jobs.request import BAD_USAGE
from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Message, Path, Submission, failure, pool_error
from orchestrator.pool.service import ClientGone, Service
from runtime import logs

log = logs.logger()


@contextlib.asynccontextmanager
async def listening(service: Service, address: str, keys: Path | None) -> AsyncIterator[str]:
    """Serve the address while the block runs. Gives it back with its real port."""
    address = access.endpoint(address)
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.asyncio.Context())
        socket = stack.enter_context(context.socket(zmq.ROUTER))
        socket.linger = 0
        socket.maxmsgsize = protocol.MAX_REQUEST_BYTES + 64  # CURVE adds 33 bytes
        socket.sndhwm = 64
        socket.backlog = 1024
        # Together these turn a client that is dead, frozen or cut off into an error on sending.
        socket.router_mandatory = True
        socket.heartbeat_ivl = 1000
        socket.heartbeat_timeout = int(2000 * protocol.SILENCE_SECONDS)
        try:
            if path := access.socket_path(address):
                _bind_privately(socket, path, stack)
            else:
                _require_keys(socket, keys, stack)
                socket.ipv6 = "[" in address
                socket.bind(address)
        except (OSError, zmq.ZMQError) as error:
            raise pool_error(f"cannot listen on {address}: {error}") from None
        accepting = asyncio.create_task(_accept(socket, service))
        try:
            yield socket.getsockopt_string(zmq.LAST_ENDPOINT)
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])


def _bind_privately(socket: zmq.asyncio.Socket, path: str, stack: contextlib.ExitStack) -> None:
    # ZeroMQ deletes whatever is at the path, be it a live pool's socket or somebody's file.
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise pool_error(f"a pool already listens on {path}") from None
    if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise pool_error(f"{path} exists, and is not a socket")
    previous = os.umask(0o177)
    try:
        socket.bind(f"ipc://{path}")
    finally:
        os.umask(previous)


def _require_keys(
    socket: zmq.asyncio.Socket, keys: Path | None, stack: contextlib.ExitStack
) -> None:
    socket.curve_publickey, socket.curve_secretkey = access.key_pair(keys, "server")
    socket.curve_server = True
    socket.zap_domain = b"pool"
    authenticator = AsyncioAuthenticator(socket.context)
    authenticator.configure_curve("pool", access.keys_folder(keys))
    authenticator.start()
    stack.callback(authenticator.stop)


async def _accept(socket: zmq.asyncio.Socket, service: Service) -> None:
    async with asyncio.TaskGroup() as answers:
        while True:
            client, *frames = await socket.recv_multipart()
            answers.create_task(_answer(socket, service, client, frames))
            await asyncio.sleep(0)  # a flood of requests must not starve the running jobs


async def _answer(
    socket: zmq.asyncio.Socket, service: Service, client: bytes, frames: list[bytes]
) -> None:
    async def send(message: Message) -> None:
        while True:
            try:
                # Never a waiting send: one slow client would hold up the rest.
                await socket.send_multipart([client, protocol.pack(message)], zmq.DONTWAIT)
                return
            except zmq.Again:
                await asyncio.sleep(0.005)
            except zmq.ZMQError:
                raise ClientGone from None

    try:
        try:
            submission = _parse(frames)
        except (ValueError, TypeError) as error:
            log.warning("refused a request", reason=str(error))
            await send(failure(BAD_USAGE, f"the pool refused a malformed request: {error}"))
            return
        await (service.check(send) if submission is None else service.run(submission, send))
    except ClientGone:
        log.info("a client has gone")
    except Exception:  # whatever goes wrong with one job, the others carry on
        log.exception("dropped a job")


def _parse(frames: list[bytes]) -> Submission | None:
    """The job that was asked for, or None for a health check."""
    match [protocol.unpack(frame) for frame in frames]:
        case [[_, int(version), _]] if version != protocol.VERSION:
            raise ValueError(f"it speaks protocol {protocol.VERSION}, and the client {version}")
        case [["check", protocol.VERSION, None]]:
            return None
        case [["run", protocol.VERSION, list(fields)]]:
            return Submission(*fields).checked()
    raise ValueError("expected one frame holding [kind, version, submission]")
