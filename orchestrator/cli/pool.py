"""`python -m orchestrator pool`."""

import argparse
import asyncio
import contextlib
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING

from orchestrator.cli.remote import add_keys_option
from orchestrator.jobs.request import format_ids, parse_ids
from orchestrator.options import checked
from orchestrator.pool import access
from orchestrator.pool.exchange import Exchange
from orchestrator.pool.protocol import PoolError, pool_error
from orchestrator.statuses import FAILED, Refusal

if TYPE_CHECKING:  # a health check runs every few seconds, and needs none of the serving code
    from orchestrator.pool.service import Service


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--listen",
        default=access.LOCAL,
        metavar="ADDRESS",
        help="local (the default), ipc://PATH, or tcp://HOST:PORT, which needs keys",
    )
    add("--device", type=checked(parse_ids), metavar="IDS", help="serve only these, such as 0-3")
    add("--spares", type=int, choices=range(65), default=2, metavar="N", help="kept ready (2)")
    add_keys_option(parser)
    add("--no-tls", action="store_true", help="join a scheduler that anyone can use")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--join", metavar="SCHEDULER", help="also offer the devices to this Dask scheduler")
    add("--make-keys", action="store_true", help="make the keys that are missing, and exit")
    add("--check", action="store_true", help="exit 0 if a pool answers at the --listen address")


def execute(options: argparse.Namespace) -> int:
    try:
        if options.make_keys:
            made = access.make_keys(options.keys)
            print("\n".join(f"made {path}" for path in made) or "the keys are already there")
        elif options.check:
            with Exchange(options.listen, options.keys, None) as exchange:
                print(f"a pool serves device {format_ids(exchange.wait().devices)}")
        else:
            asyncio.run(_serve(options))
    except (PoolError, Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    except asyncio.CancelledError:
        pass  # told to stop
    return 0


def _listening(
    service: "Service", options: argparse.Namespace
) -> contextlib.AbstractAsyncContextManager[str]:
    from orchestrator.pool import local_listener, network_listener

    address = access.endpoint(options.listen)
    if path := access.socket_path(address):
        return local_listener.listening(service, path)
    return network_listener.listening(service, address, options.keys)


async def _serve(options: argparse.Namespace) -> None:
    from orchestrator.pool.service import Service

    if os.environ.get("TASKQUEUE_INSIDE"):
        raise pool_error("a pool takes the devices' locks itself, so start it outside task-submit")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a job takes four
    serving, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert serving is not None
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, serving.cancel)

    async with contextlib.AsyncExitStack() as stack:
        service = await stack.enter_async_context(Service(options.device, options.spares))
        address = await stack.enter_async_context(_listening(service, options))
        finished = asyncio.Event().wait
        if options.join:
            from orchestrator.cluster import joined

            membership = joined(service, options.join, options.keys, tls=not options.no_tls)
            finished = (await stack.enter_async_context(membership)).finished
        print(f"serving device {format_ids(service.devices)} at {address}", flush=True)
        await finished()
        raise pool_error(f"the scheduler at {options.join} has gone, or has dropped this pool")
