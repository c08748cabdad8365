"""Warm devices, served over a Unix socket or ZeroMQ. `Pool` is the client for Python.

client, exchange, result          a job from the caller's side
local_link, network_link          the client's end of each kind of connection; `access` has the keys
local_listener, network_listener  the pool's end
service, runner, spare            a job inside the pool, from its request to its program
protocol                          the messages between them all
"""

from typing import TYPE_CHECKING, Any

from orchestrator.pool.protocol import PoolError
from orchestrator.pool.result import Result

if TYPE_CHECKING:
    from orchestrator.pool.client import Pool

__all__ = ["Pool", "PoolError", "Result"]


def __getattr__(name: str) -> Any:
    # Lazily, since importing asyncio would double the time of `run --pool`.
    if name == "Pool":
        from orchestrator.pool.client import Pool

        return Pool
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
