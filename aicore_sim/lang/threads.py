"""What SIMT kernels have: threads' positions, their arrays, barriers and atomics."""

from typing import Any

from aicore_sim.lang.spmd import Position
from aicore_sim.lang.values import Extents, Integer, Scalar, Tensor, outside_kernel

thread_idx = Position("thread_idx")
"""This thread's place in its block, along `.x`, `.y` and `.z`."""

block_dim = Position("block_dim")
"""The launch's `threads`, along `.x`, `.y` and `.z`."""


def shared_array(shape: Extents, dtype: Any) -> Tensor:
    """An array in UB, of which the whole block has one."""
    raise outside_kernel("pl.shared_array")


def local_array(shape: Extents, dtype: Any) -> Tensor:
    """An array on the stack, of which each thread has its own."""
    raise outside_kernel("pl.local_array")


def syncthreads() -> None:
    """Wait until every thread of the block is here. What they stored before is then visible."""
    raise outside_kernel("pl.syncthreads")


def threadfence() -> None:
    """Every thread of the task sees this one's earlier accesses before its later ones."""
    raise outside_kernel("pl.threadfence")


def threadfence_block() -> None:
    """Every thread of the block sees this one's earlier accesses before its later ones."""
    raise outside_kernel("pl.threadfence_block")


def atomic_add(t: Tensor, index: Extents, value: Scalar) -> Any:
    """Add to `t[index]`, in a tensor or a shared array. Every atomic returns the old value."""
    raise outside_kernel("pl.atomic_add")


def atomic_sub(t: Tensor, index: Extents, value: Scalar) -> Any:
    """Subtract from `t[index]`."""
    raise outside_kernel("pl.atomic_sub")


def atomic_exch(t: Tensor, index: Extents, value: Scalar) -> Any:
    """Replace `t[index]`."""
    raise outside_kernel("pl.atomic_exch")


def atomic_max(t: Tensor, index: Extents, value: Scalar) -> Any:
    """Keep the larger of `t[index]` and the value."""
    raise outside_kernel("pl.atomic_max")


def atomic_min(t: Tensor, index: Extents, value: Scalar) -> Any:
    """Keep the smaller of `t[index]` and the value."""
    raise outside_kernel("pl.atomic_min")


def atomic_and(t: Tensor, index: Extents, value: Integer) -> Any:
    """Clear the bits of `t[index]` that the value lacks."""
    raise outside_kernel("pl.atomic_and")


def atomic_or(t: Tensor, index: Extents, value: Integer) -> Any:
    """Set the value's bits in `t[index]`."""
    raise outside_kernel("pl.atomic_or")


def atomic_xor(t: Tensor, index: Extents, value: Integer) -> Any:
    """Flip the value's bits in `t[index]`."""
    raise outside_kernel("pl.atomic_xor")


def atomic_inc(t: Tensor, index: Extents, limit: Integer) -> Any:
    """Count `t[index]` up, going to 0 from the limit or above."""
    raise outside_kernel("pl.atomic_inc")


def atomic_dec(t: Tensor, index: Extents, limit: Integer) -> Any:
    """Count `t[index]` down, going to the limit from 0 or from above the limit."""
    raise outside_kernel("pl.atomic_dec")


def atomic_cas(t: Tensor, index: Extents, expected: Scalar, value: Scalar) -> Any:
    """Replace `t[index]` if it has the expected bits."""
    raise outside_kernel("pl.atomic_cas")
