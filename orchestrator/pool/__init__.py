"""Warm devices served over ZeroMQ. `Pool` is the client for Python."""

from typing import TYPE_CHECKING, Any

from orchestrator.pool.protocol import PoolError, Result

if TYPE_CHECKING:
    from orchestrator.pool.client import Pool

__all__ = ["Pool", "PoolError", "Result"]


def __getattr__(name: str) -> Any:
    # Lazily, since importing asyncio would double the time of `run --pool`.
    if name == "Pool":
        from orchestrator.pool.client import Pool

        return Pool
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
