"""Pools on many hosts, joined by Dask distributed, which does all of the scheduling.

Each host's pool is a Dask worker that offers its devices as the resource "device". A case is a
Dask task that hands one job to the pool of the worker where it lands.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

from orchestrator.jobs.request import KILLED, parse_ids
from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Collector, Message, Path, Result, Submission, pool_error
from orchestrator.pool.service import ClientGone, Service
from runtime import logs

try:
    import distributed
except ImportError:
    raise pool_error(
        'a cluster needs Dask. In a checkout of Ringside, run `pip install ".[cluster]"`.'
    ) from None

RESOURCE = "device"
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 60  # longer, since a scheduler and its pools are often started together
_SMALL_BYTES = 1 << 16
_SERVICE = "ringside"

log = logs.logger()


def map_cases(
    program: Path,
    cases: Iterable[Iterable[object]],
    *,
    scheduler: str,
    keys: Path | None = None,
    tls: bool = True,
    rerun: bool = True,
    **options: Any,
) -> list[Result]:
    """Run a program once for each case, a list of its arguments. Results are in the cases' order.

    `options` are those of `Pool.run`. A case whose worker is lost runs again on another, with a
    warning, and its result counts the `attempts`; with `rerun=False` it fails instead. Raises
    `PoolError` if the scheduler is lost, or has no worker with enough devices for `timeout`.
    """
    submission = protocol.prepare(program, **options)
    arguments = [protocol.pack(protocol.words(case)) for case in cases]
    needed = len(parse_ids(submission.device)) if submission.device else submission.device_num
    address, security = _connection(scheduler, keys, tls)
    sweep = f"ringside-{uuid.uuid4().hex}"
    try:
        with distributed.Client(
            address, security=security, timeout=_CONNECT_SECONDS, set_as_default=False
        ) as client:
            # Large files travel once, as a task. Small ones go with each case, since Dask starts
            # all cases beside such a task, and spreads them only a second later.
            packed = protocol.pack(submission)
            if len(packed) > _SMALL_BYTES:
                packed = client.submit(bytes, packed, key=f"{sweep}-files")
            keys_of_cases = [f"{sweep}-{index}" for index in range(len(arguments))]
            futures = client.map(
                _run_case,
                keys_of_cases,
                arguments,
                key=keys_of_cases,
                resources={RESOURCE: needed},
                packed=packed,
                sweep=sweep,
                rerun=rerun,
            )
            results = _gather(client, futures, needed, submission.timeout)
            client.set_metadata([sweep], {})
    except (OSError, distributed.client.CancelledError) as error:
        raise pool_error(f"no answer from the scheduler at {address}: {error}") from None
    for index, result in enumerate(results):
        if result.attempts > 1:
            log.warning("a case lost its worker and ran again", case=index, runs=result.attempts)
    return results


@contextlib.asynccontextmanager
async def joined(
    service: Service, scheduler: str, keys: Path | None, tls: bool
) -> AsyncIterator[Any]:
    """Offer the pool's devices to a scheduler while the block runs. Gives the Dask worker."""
    address, security = _connection(scheduler, keys, tls)
    host = distributed.comm.get_address_host(address)
    try:
        worker = distributed.Worker(
            address,
            security=security,
            host=distributed.utils.get_ip(host),  # only the interface that reaches the scheduler
            dashboard_address="127.0.0.1:0",
            nthreads=len(service.devices),
            resources={RESOURCE: len(service.devices)},
            death_timeout=_JOIN_SECONDS,
        )
        worker.extensions[_SERVICE] = _Extension(service)
        await worker
    except (OSError, RuntimeError) as error:
        raise pool_error(f"cannot join {address}: {error.__cause__ or error}") from None
    try:
        yield worker
    finally:
        await worker.close()


class _Extension:
    """Where a task finds the pool of its worker."""

    def __init__(self, service: Service) -> None:
        self.service = service


def _connection(scheduler: str, keys: Path | None, tls: bool) -> tuple[str, Any]:
    scheme, _, place = scheduler.rpartition("://")
    wanted = "tls" if tls else "tcp"
    if scheme not in ("", wanted):
        remedy = "TLS is the default: use tls://HOST:PORT, or turn it off with --no-tls (tls=False)"
        raise pool_error(f"cannot use {scheduler}. {remedy if tls else 'Without TLS, use tcp://'}.")
    host, _, port = place.rpartition(":")
    if not host or not port.isdecimal():
        raise pool_error(f"{scheduler!r} is not a scheduler's address: use {wanted}://HOST:PORT")
    if not tls:
        return f"tcp://{place}", distributed.Security(require_encryption=False)
    pem = access.key_file(keys, access.TLS_FILE)
    return f"tls://{place}", distributed.Security(
        require_encryption=True, tls_ca_file=pem, tls_client_cert=pem, tls_worker_cert=pem
    )


def _gather(client: Any, futures: list[Any], needed: int, timeout: float) -> list[Result]:
    results: dict[str, Result] = {}
    order = [future.key for future in futures]
    finished = distributed.as_completed(futures, loop=client.loop)
    last_served = last_check = time.monotonic()
    while len(results) < len(order):
        for future in finished.next_batch(block=False):
            results[future.key] = _outcome(future)
            future.release()  # or Dask would run it again if its worker were lost later
        if time.monotonic() - last_check > 0.5:
            last_check = time.monotonic()
            workers = client.sync(
                client.scheduler.identity, n_workers=-1, callback_timeout=_CONNECT_SECONDS
            )["workers"]
            if any(each["resources"].get(RESOURCE, 0) >= needed for each in workers.values()):
                last_served = last_check
            elif timeout and last_check - last_served > timeout:
                raise pool_error(
                    f"for {timeout:g} s no pool with {needed} or more devices has been in the "
                    f"cluster; {len(results)} of {len(order)} cases have run. Start one with "
                    "`pool --join`, or raise --timeout."
                )
        if not finished.has_ready():
            time.sleep(0.01)
    return [results[key] for key in order]


def _outcome(future: Any) -> Result:
    try:
        return future.result()
    except distributed.KilledWorker as error:
        return _lost(error.allowed_failures + 1)


def _lost(attempts: int) -> Result:
    error = pool_error("the worker that had this case was lost, so it may have run in part")
    return Result(KILLED, "", "", error, {}, [], attempts)


async def _run_case(key: str, args: bytes, packed: bytes, sweep: str, rerun: bool) -> Result:
    worker = distributed.get_worker()
    # Dask reruns a lost task without a word, so each attempt signs in with the scheduler first.
    await worker.scheduler.set_metadata(keys=[sweep, key, uuid.uuid4().hex], value=True)
    attempts = len(await worker.scheduler.get_metadata(keys=[sweep, key]))
    if attempts > 1 and not rerun:
        return _lost(attempts=1)
    collector = Collector()

    async def send(message: Message) -> None:
        # Dask cannot interrupt a task. It only marks one whose client has gone.
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled":
            raise ClientGone
        collector.take(message)
        await asyncio.sleep(0)

    submission = Submission(*protocol.unpack(packed))._replace(args=protocol.unpack(args))
    await worker.extensions[_SERVICE].service.run(submission, send)
    assert collector.result is not None
    return collector.result._replace(attempts=attempts)
