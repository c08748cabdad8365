"""Storage and synchronisation in the author's hands, as on the chip."""

from typing import Any, Literal

from aicore_sim.lang.values import Extents, Integer, Pipe, Tensor, outside_kernel


def buffer(
    shape: Extents,
    dtype: Any,
    at: int | None = None,
    memory: Literal["UB", "L1", "L0A", "L0B", "L0C"] | None = None,
) -> Any:
    """Fixed on-chip storage. Axes before the last two number its slots.

    Indexing gives a tile that is a view of its bytes, or one element, and assigning to an index
    writes in place. `at` is its byte address, a multiple of 32: buffers placed over each other
    share those bytes. `memory` is UB on a vector core, and defaults to L1 on a cube core.
    """
    raise outside_kernel("pl.buffer")


def set_flag(src: Pipe, dst: Pipe, id: Integer) -> None:
    """Set the flag (src, dst, id) once the earlier work of `src` is done. Ids are 0 to 7."""
    raise outside_kernel("pl.set_flag")


def wait_flag(src: Pipe, dst: Pipe, id: Integer) -> None:
    """Hold the later work of `dst` until the flag (src, dst, id) is set, and clear it."""
    raise outside_kernel("pl.wait_flag")


def pipe_barrier(pipe: Pipe) -> None:
    """Finish the earlier work of one pipe, or with `pl.Pipe.ALL` of every pipe."""
    raise outside_kernel("pl.pipe_barrier")


def dcci(t: Tensor | None = None) -> None:
    """Write back and forget the data cache's lines that hold `t`, or else all of them."""
    raise outside_kernel("pl.dcci")
