"""The asyncio client."""

import asyncio
import select
from collections.abc import Iterable
from typing import Any

from orchestrator.pool import access
from orchestrator.pool.exchange import PAUSE_SECONDS, Exchange
from orchestrator.pool.protocol import Path, prepare
from orchestrator.pool.result import OnOutput, Result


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
            while exchange.result is None:
                await _wait_for(exchange.advance())
            return exchange.result.for_python()


async def _wait_for(awaited: dict[int, int]) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(PAUSE_SECONDS if awaited else 0, ready.set)
    for descriptor, event in awaited.items():
        (loop.add_reader if event == select.POLLIN else loop.add_writer)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        for descriptor, event in awaited.items():
            (loop.remove_reader if event == select.POLLIN else loop.remove_writer)(descriptor)
