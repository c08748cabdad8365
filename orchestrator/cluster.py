"""Pools on many hosts, joined by Dask distributed, which does all of the scheduling.

Each host's pool is a Dask worker that offers its devices as the resource "device". A case is a
Dask task that hands one job to the pool of the worker where it lands.
"""

import asyncio
import concurrent.futures
import contextlib
import time
import uuid
import warnings
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import Any

from orchestrator.pool import access, protocol
from orchestrator.pool.protocol import Message, Path, PoolError, Submission, pool_error
from orchestrator.pool.result import Collector, Result, in_python_terms
from orchestrator.pool.service import ClientGone, Service
from orchestrator.statuses import KILLED, SUPERVISOR_FAILED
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
    try:
        results = dict(run_cases(submission, cases, scheduler, keys, tls=tls, rerun=rerun))
    except PoolError as error:
        raise in_python_terms(error) from None
    return [results[index].for_python() for index in range(len(results))]


def run_cases(
    submission: Submission,
    cases: Iterable[Iterable[object]],
    scheduler: str,
    keys: Path | None,
    *,
    tls: bool,
    rerun: bool,
) -> Generator[tuple[int, Result], None, None]:
    """Each case's number and result, as it ends."""
    arguments = [protocol.pack(protocol.words(case)) for case in cases]
    address, security = _connection(scheduler, keys, tls)
    try:
        with distributed.Client(
            address, security=security, timeout=_CONNECT_SECONDS, set_as_default=False
        ) as client:
            futures = _submit(client, submission, arguments, rerun)
            for index, result in _gather(client, futures, submission):
                if result.attempts > 1:
                    log.warning("lost its worker and ran again", case=index, runs=result.attempts)
                yield index, result
    except (OSError, concurrent.futures.CancelledError) as error:
        raise pool_error(f"no answer from the scheduler at {address}: {error}") from None


@contextlib.asynccontextmanager
async def joined(
    service: Service, scheduler: str, keys: Path | None, tls: bool
) -> AsyncIterator[Any]:
    """Offer the pool's devices to a scheduler while the block runs. Gives the Dask worker."""
    address, security = _connection(scheduler, keys, tls)
    try:
        # Only the interface that reaches the scheduler.
        host = distributed.utils.get_ip(distributed.comm.get_address_host(address))
        worker = distributed.Worker(
            address,
            security=security,
            host=f"[{host}]" if ":" in host else host,
            dashboard_address="127.0.0.1:0",
            nthreads=len(service.devices),
            resources={RESOURCE: len(service.devices)},
            # All of the host's. By default it is a thread's share of the cores, which on a large
            # host is less than an idle worker uses, and then the worker pauses for ever.
            memory_limit=1.0,
            death_timeout=_JOIN_SECONDS,
        )
        worker.extensions[_SERVICE] = service  # where a task finds it
        await worker
    except (OSError, RuntimeError) as error:
        raise pool_error(f"cannot join {address}: {error.__cause__ or error}") from None
    try:
        yield worker
    finally:
        await worker.close()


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


def _submit(client: Any, submission: Submission, arguments: list[bytes], rerun: bool) -> list[Any]:
    sweep = f"ringside-{uuid.uuid4().hex}"
    # Large files travel once, as a task. Small ones go with each case, since Dask starts all
    # cases beside such a task, and spreads them only a second later.
    packed = protocol.pack(submission)
    if len(packed) > _SMALL_BYTES:
        with warnings.catch_warnings():  # Dask suggests `scatter`, whose data dies with a worker
            warnings.filterwarnings("ignore", "Sending large graph")
            packed = client.submit(bytes, packed, key=f"{sweep}-files")
    keys = [f"{sweep}-{index}" for index in range(len(arguments))]
    resources = {RESOURCE: submission.devices_needed}
    return client.map(
        _run_case, keys, arguments, key=keys, resources=resources, packed=packed, rerun=rerun
    )


def _gather(
    client: Any, futures: list[Any], submission: Submission
) -> Iterator[tuple[int, Result]]:
    needed, timeout = submission.devices_needed, submission.timeout
    waiting = {future.key: index for index, future in enumerate(futures)}
    # With results, since `future.result()` would wait for ever if the last worker died with one.
    finished = distributed.as_completed(
        futures, loop=client.loop, with_results=True, raise_errors=False
    )
    last_served = last_check = time.monotonic()
    while waiting:
        for future, value in finished.next_batch(block=False):
            result = _outcome(value)
            future.release()  # or Dask would run it again if its worker were lost later
            yield waiting.pop(future.key), result
        if time.monotonic() - last_check > 0.5:
            last_check = time.monotonic()
            if _has_pool(client, needed):
                last_served = last_check
            elif timeout and last_check - last_served > timeout:
                raise pool_error(
                    f"for {timeout:g} s no pool with {needed} or more devices has been in the "
                    f"cluster; {len(futures) - len(waiting)} of {len(futures)} cases have run. "
                    "Start one with `pool --join`, or raise --timeout."
                )
        if waiting and not finished.has_ready():
            time.sleep(0.01)


def _has_pool(client: Any, devices: int) -> bool:
    if client.status != "running":
        raise OSError("the connection was lost")
    # Not `scheduler_info`, which gives an old answer if the scheduler gives none.
    cluster = client.sync(
        client.scheduler.identity, n_workers=-1, callback_timeout=_CONNECT_SECONDS
    )
    return any(
        each["resources"].get(RESOURCE, 0) >= devices for each in cluster["workers"].values()
    )


def _outcome(value: Any) -> Result:
    """`as_completed` gives what the task returned, or its exception as `sys.exc_info` would."""
    match value:
        case Result():
            return value
        case (_, distributed.KilledWorker() as error, _):
            return _lost(error.allowed_failures + 1)
        case (_, error, _):
            failure = pool_error(f"the worker could not run this case: {error!r}")
            return Result(SUPERVISOR_FAILED, "", "", failure, {}, [])
    raise value  # it was cancelled, as when the scheduler is lost


def _lost(attempts: int) -> Result:
    error = pool_error("the worker that had this case was lost, so it may have run in part")
    return Result(KILLED, "", "", error, {}, [], attempts)


async def _run_case(key: str, args: bytes, packed: bytes, rerun: bool) -> Result:
    worker = distributed.get_worker()
    # Dask reruns a lost task without a word, so each attempt signs in with the scheduler first.
    # Under the task's key, so that the scheduler forgets both together.
    await worker.scheduler.set_metadata(keys=[key, uuid.uuid4().hex], value=True)
    attempts = len(await worker.scheduler.get_metadata(keys=[key]))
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
    await worker.extensions[_SERVICE].run(submission, send)
    assert collector.result is not None
    return collector.result._replace(attempts=attempts)
