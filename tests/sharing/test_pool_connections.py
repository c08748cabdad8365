"""Reaching a pool: sockets, keys, bad messages, and pools that are lost."""

import asyncio
import contextlib
import signal
import socket
import sys

import psutil
import pytest
import zmq

from orchestrator.pool import Pool, PoolError, access, protocol
from orchestrator.pool.exchange import Exchange
from orchestrator.pool.result import Collector
from runtime.errors import UsageError
from tests.sharing.pool_jobs import SLEEPER, is_free, start_sleeper


async def test_a_client_with_no_socket_left_says_so(network):
    address, keys = network
    with contextlib.ExitStack() as sockets:
        with contextlib.suppress(zmq.ZMQError):
            while True:
                sockets.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        with pytest.raises(PoolError, match="another job"):
            await Pool(address, keys=keys).run("vector_example")


async def test_cancelling_over_the_network_frees_the_device(module_host, network, program):
    address, keys = network
    printed = asyncio.Queue()
    options = {"on_output": lambda _, text: printed.put_nowait(text)}
    job = asyncio.create_task(Pool(address, keys=keys).run(program(SLEEPER), **options))
    pid = int(await printed.get())
    job.cancel()
    await asyncio.wait([job])
    assert is_free(module_host, "4") and not module_host.is_running(pid)


def test_a_large_request_goes_in_frames_that_each_count_as_a_sign_of_life(network):
    _, keys = network
    with zmq.Context() as context, context.socket(zmq.ROUTER) as pool:
        pool.linger, pool.rcvtimeo, pool.curve_server = 0, 30_000, True
        _, pool.curve_secretkey = access.key_pair(keys, "server")
        port = pool.bind_to_random_port("tcp://127.0.0.1")
        submission = protocol.prepare("vector_example")._replace(files={"x": bytes(2 << 20)})
        with Exchange(f"tcp://127.0.0.1:{port}", keys, submission):
            _, *frames = pool.recv_multipart()
    assert max(map(len, frames)) == protocol.PIECE_BYTES
    assert protocol.unpack_request(b"".join(frames)) == submission


def test_bad_messages_are_refused_without_harm(module_host, address, program):
    bystander, pid = start_sleeper(module_host, program, "--pool", address)
    good = protocol.prepare("vector_example")
    requests = [
        b"",
        b"\xc1",
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        protocol.pack_request(good) * 2,
        protocol.pack(["run", 99, good]),
        protocol.pack_request([1, 2]),
        protocol.pack_request(good._replace(max_time="soon")),
        protocol.pack_request(good._replace(files={"../outside": b""})),
        bytes(protocol.MAX_REQUEST_BYTES + 1),
    ]
    for request in requests:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(30)
            client.connect(access.socket_path(address))
            client.sendall(request)
            client.shutdown(socket.SHUT_WR)
            kind, status, _, error = protocol.unpack(client.recv(4096))
        assert (kind, status) == ("done", 2) and "malformed" in error[2]
    assert module_host.run(*module_host.orchestrator, "pool", "--check").returncode == 0
    assert bystander.poll() is None and module_host.is_running(pid)
    bystander.kill()


async def test_too_much_is_refused_before_it_is_sent(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(UsageError, match="32 MiB"):
        await Pool("ipc://nowhere").run("vector_example", files=[tmp_path / "huge"])


def test_a_pool_cannot_write_outside_the_clients_folder():
    for name in ("../x", "/x", "a/../../x"):
        with pytest.raises(PoolError):
            Collector().take(["file", name, b""])


def test_a_pool_takes_neither_a_live_socket_nor_a_file(module_host, address):
    precious = module_host.folder / "precious"
    precious.write_text("kept")
    for taken, reason in ((address, "already listens"), (f"ipc://{precious}", "not a socket")):
        result = module_host.run(*module_host.orchestrator, "pool", "--listen", taken)
        assert result.returncode == 1 and reason in result.stderr
    assert precious.read_text() == "kept"


async def test_tcp_needs_the_right_keys(host):
    keys, strangers = host.folder / "keys", host.folder / "strangers"
    listen = ["--listen", "tcp://127.0.0.1:*", "--keys", keys]
    assert "--make-keys" in host.run(*host.orchestrator, "pool", *listen).stderr
    assert host.run(*host.orchestrator, "pool", "--make-keys", "--keys", keys).returncode == 0
    assert not any(path.stat().st_mode & 0o077 for path in (keys, *keys.iterdir()))
    assert access.make_keys(keys) == []
    (keys / "bob.key").touch()
    assert "bob.key" in host.run(*host.orchestrator, "pool", *listen).stderr
    (keys / "bob.key").rename(keys / "._bob.key")
    address = host.start_pool(*listen).address

    access.make_keys(strangers)
    for _ in ("another pool's server key", "the right one, but an unknown client"):
        with pytest.raises(PoolError, match="refused the connection"):
            await Pool(address, keys=strangers).run("vector_example")
        (strangers / "server.key").write_bytes((keys / "server.key").read_bytes())
    with zmq.Context() as context, context.socket(zmq.DEALER) as keyless:
        keyless.linger = 0
        with keyless.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            keyless.connect(address)
            keyless.send(protocol.pack_request(None))
            assert monitor.poll(30_000) and not keyless.poll(0)
            keyless.disable_monitor()
    assert (await Pool(address, keys=keys).run("vector_example")).status == 0


def test_a_pool_that_is_lost_on_the_network_is_an_error(host, network, program):
    keys = ("--keys", network[1])
    pool = host.start_pool("--listen", "tcp://127.0.0.1:*", "--spares", "0", *keys)
    client, _ = start_sleeper(host, program, "--pool", pool.address, *keys)
    pool.kill()
    assert client.wait(30) == 125 and "lost the pool" in client.stderr.read()
    check = host.run(*host.orchestrator, "pool", "--check", "--listen", pool.address, *keys)
    assert "no pool answers" in check.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_lost_pool_is_an_error_at_the_client_and_leaves_nothing(host, program, number):
    pool = host.start_pool()
    client, _ = start_sleeper(host, program, "--pool", "local", "--device", "0")
    family = psutil.Process(pool.pid).children(recursive=True)
    pool.send_signal(number)
    assert client.wait(30) == 125
    assert "lost the pool" in client.stderr.read()
    pool.kill()
    assert is_free(host, "0")
    host.until(lambda: not any(host.is_running(process.pid) for process in family))
    assert "no pool answers" in host.run(*host.orchestrator, "pool", "--check").stderr


def test_the_client_imports_nothing_heavy(module_host, address):
    result = module_host.run(
        *(sys.executable, "-X", "importtime", "-m", "orchestrator"),
        *("run", "vector_example", "--pool", address),
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "msgpack" in imported
    assert not imported & {"numpy", "llvmlite", "asyncio", "structlog", "zmq", "shutil"}
