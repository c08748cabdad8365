"""The asyncio client."""

from collections.abc import Iterable
from typing import Any

import zmq.asyncio

from orchestrator.pool import access
from orchestrator.pool.exchange import Exchange
from orchestrator.pool.protocol import OnOutput, Path, Result, prepare


class Pool:
    """A pool's address and keys. Each job has a connection of its own, so none needs closing."""

    def __init__(self, address: str = access.LOCAL, *, keys: Path | None = None) -> None:
        self.address = address
        self.keys = keys

    async def run(
        self,
        program: Path,
        args: Iterable[object] = (),
        *,
        on_output: OnOutput | None = None,
        **options: Any,
    ) -> Result:
        """Run a program file, or a bundled example, and return how it ended.

        `options` are `platform`, `config`, `settings`, `files` (more files to send), `device` or
        `device_num`, `timeout` and `max_time`. With `on_output(stream, text)`, output is passed on
        as it comes and not kept. Cancelling ends the job. Raises `PoolError` if the pool is lost.
        """
        submission = prepare(program, args, **options)
        with Exchange(self.address, self.keys, submission, on_output) as exchange:
            poller = zmq.asyncio.Poller()
            for socket in exchange.sockets:
                poller.register(socket, zmq.POLLIN)
            while (result := exchange.advance()) is None:
                await poller.poll(500)
            return result
