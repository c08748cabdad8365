"""Collectives over a group of chips. Each submits one ordinary kernel to every rank.

A kernel copies its input into its rank's window, meets the others at a barrier, and loads what it
needs from their windows. A last barrier keeps each window as it is until everyone has read it.
The host functions take a list with a tensor for each rank, and return without waiting.
"""

import numbers
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from aicore_sim import lang as pl
from orchestrator.device import Device
from orchestrator.group import Group
from orchestrator.launch.arguments import check_tensor
from orchestrator.tensor import Tensor
from runtime.errors import UsageError, invalid_args

TILE = 4096  # elements that move at a time
Reduction = Literal["sum", "max", "min"]


@pl.func
def barrier(signals: pl.InOut, rank: int) -> None:
    """Wait until every rank is here. `signals` is a window with an int32 for each rank."""
    for other in range(len(signals)):
        pl.notify(pl.peer(signals, other), rank)
    for other in range(len(signals)):
        pl.wait(signals, other, 1)
        pl.notify(signals, other, -1)  # so that the same counters serve the next barrier


@pl.func
def load_from(t: pl.Tensor, start: int) -> pl.Tile:
    return pl.load(t, at=start, shape=TILE, valid=min(TILE, len(t) - start))


@pl.func
def copy(source: pl.Tensor, target: pl.Tensor) -> None:
    for start in range(0, len(source), TILE):
        pl.store(target, load_from(source, start), at=start)


@pl.func
def share(t: pl.Tensor, rank: int, ranks: int) -> Any:
    """One of `ranks` consecutive parts, as equal as they can be."""
    return t[len(t) * rank // ranks : len(t) * (rank + 1) // ranks]


@pl.func
def reduce(part: pl.Tensor, target: pl.Tensor, ranks: int, op: str) -> None:
    """Fold every rank's copy of this part of a window, in the order of the ranks."""
    wide = np.float32 if part.dtype.name in ("float16", "bfloat16") else part.dtype
    for start in range(0, len(part), TILE):
        total = pl.cast(load_from(pl.peer(part, 0), start), wide)
        for other in range(1, ranks):
            tile = pl.cast(load_from(pl.peer(part, other), start), wide)
            if op == "sum":
                total = total + tile
            else:
                total = pl.maximum(total, tile) if op == "max" else pl.minimum(total, tile)
        pl.store(target, pl.cast(total, part.dtype, saturate=False), at=start)


@pl.kernel
def allreduce_kernel(
    x: pl.In, out: pl.Out, window: pl.InOut, signals: pl.InOut, rank: int, op: pl.Const
) -> None:
    """Each rank reduces one share and fetches the others, so all end with the same bits."""
    ranks = len(signals)
    copy(x, window)
    barrier(signals, rank)
    reduce(share(window, rank, ranks), share(window, rank, ranks), ranks, op)
    barrier(signals, rank)
    for other in range(ranks):
        copy(share(pl.peer(window, other), other, ranks), share(out, other, ranks))
    barrier(signals, rank)


@pl.kernel
def reduce_scatter_kernel(
    x: pl.In, out: pl.Out, window: pl.InOut, signals: pl.InOut, rank: int, op: pl.Const
) -> None:
    copy(x, window)
    barrier(signals, rank)
    reduce(share(window, rank, len(signals)), out, len(signals), op)
    barrier(signals, rank)


@pl.kernel
def allgather_kernel(x: pl.In, out: pl.Out, window: pl.InOut, signals: pl.InOut, rank: int) -> None:
    copy(x, window)
    barrier(signals, rank)
    for other in range(len(signals)):
        copy(pl.peer(window, other), share(out, other, len(signals)))
    barrier(signals, rank)


@pl.kernel
def all_to_all_kernel(
    x: pl.In, out: pl.Out, window: pl.InOut, signals: pl.InOut, rank: int
) -> None:
    ranks = len(signals)
    copy(x, window)
    barrier(signals, rank)
    for other in range(ranks):
        copy(share(pl.peer(window, other), rank, ranks), share(out, other, ranks))
    barrier(signals, rank)


@pl.kernel
def send_kernel(x: pl.In, window: pl.InOut, signals: pl.InOut, rank: int) -> None:
    copy(x, window)
    barrier(signals, rank)
    barrier(signals, rank)


@pl.kernel
def receive_kernel(out: pl.Out, window: pl.InOut, signals: pl.InOut, rank: int, root: int) -> None:
    barrier(signals, rank)
    copy(pl.peer(window, root), out)
    barrier(signals, rank)


def allreduce(
    group: Group,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None = None,
    op: Reduction = "sum",
) -> list[Tensor]:
    """Every rank gets the elementwise reduction of the inputs. `outputs` may be `inputs`."""
    first = _checked(group, inputs, "inputs")
    return _submit(group, allreduce_kernel, inputs, outputs, first.shape, _reduction(op, first))


def reduce_scatter(
    group: Group,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None = None,
    op: Reduction = "sum",
) -> list[Tensor]:
    """Rank r gets part r of the reduction, which is split evenly along its first axis."""
    first = _checked(group, inputs, "inputs")
    shape = _part_shape(group, first)
    return _submit(group, reduce_scatter_kernel, inputs, outputs, shape, _reduction(op, first))


def allgather(
    group: Group, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Every rank gets all the inputs, joined along their first axis."""
    rows, *rest = _checked(group, inputs, "inputs").shape or (1,)
    return _submit(group, allgather_kernel, inputs, outputs, (rows * len(group), *rest))


def all_to_all(
    group: Group, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Part r of rank s's input becomes part s of rank r's output, along the first axis."""
    first = _checked(group, inputs, "inputs")
    _part_shape(group, first)
    return _submit(group, all_to_all_kernel, inputs, outputs, first.shape)


def broadcast(group: Group, tensors: Sequence[Tensor], root: int = 0) -> list[Tensor]:
    """Overwrite every other rank's tensor with the root's."""
    first = _checked(group, tensors, "tensors")
    if not isinstance(root, numbers.Integral) or not 0 <= root < len(group):
        raise invalid_args(f"`root` must be a rank from 0 to {len(group) - 1}, not {root!r}")
    for rank, shared in enumerate(_workspace(group, first)):
        if rank == root:
            group[rank].submit(send_kernel, tensors[rank].reshape(-1), *shared, rank)
        else:
            group[rank].submit(receive_kernel, tensors[rank].reshape(-1), *shared, rank, root)
    return list(tensors)


def _submit(
    group: Group,
    kernel: pl.Kernel,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None,
    shape: tuple[int, ...],
    *options: str,
) -> list[Tensor]:
    dtype = inputs[0].dtype
    if outputs is None:
        outputs = [device.empty(shape, dtype) for device in group]
    elif (first := _checked(group, outputs, "outputs")).shape != shape or first.dtype != dtype:
        raise invalid_args(f"`outputs` must have shape {shape} and be {dtype}, unlike {first}")
    for rank, shared in enumerate(_workspace(group, inputs[0])):
        x, out = inputs[rank].reshape(-1), outputs[rank].reshape(-1)
        group[rank].submit(kernel, x, out, *shared, rank, *options)
    return list(outputs)


def _checked(group: Group, tensors: Sequence[Tensor], name: str) -> Tensor:
    """Returns the first. A submit that failed halfway would leave the earlier ranks waiting."""
    is_list = isinstance(tensors, Sequence) and all(isinstance(t, Tensor) for t in tensors)
    if not is_list or len(tensors) != len(group):
        raise invalid_args(f"`{name}` must be a list of {len(group)} tensors, one for each rank")
    for rank, (device, tensor) in enumerate(zip(group, tensors, strict=True)):
        check_tensor(device._connection, tensor, f"`{name}[{rank}]`")
        if (tensor.shape, tensor.dtype) != (tensors[0].shape, tensors[0].dtype):
            raise invalid_args(f"`{name}[{rank}]` is {tensor}, but `{name}[0]` is {tensors[0]}")
        try:
            tensor.reshape(-1)
        except UsageError:
            raise invalid_args(
                f"`{name}[{rank}]` is a transposed or sliced view whose elements are not evenly "
                "spaced. Copy it to a tensor of its own first."
            ) from None
    return tensors[0]


def _part_shape(group: Group, tensor: Tensor) -> tuple[int, ...]:
    if not tensor.shape or tensor.shape[0] % len(group):
        raise invalid_args(f"the first axis of {tensor} cannot be split among {len(group)} ranks")
    return (tensor.shape[0] // len(group), *tensor.shape[1:])


def _reduction(op: str, tensor: Tensor) -> str:
    if op not in ("sum", "max", "min"):
        raise invalid_args(f'`op` must be "sum", "max" or "min", not {op!r}')
    if tensor.dtype == bool:
        raise invalid_args("a reduction needs numbers, and these tensors are bool")
    return op


class _Workspace(NamedTuple):
    windows: list[Tensor]
    signals: list[Tensor]
    failures: int  # in the group, when it was made


_workspaces: weakref.WeakKeyDictionary[Device, dict[tuple[int, np.dtype], _Workspace]]
_workspaces = weakref.WeakKeyDictionary()


def _workspace(group: Group, like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each rank's window and signals. Sharing them runs the collectives in one order everywhere.

    A failure may have left the counters raised, so they are not used again after one.
    """
    if not like.size:
        return []  # nothing moves, and tasks with an empty window would not be ordered
    known, key = _workspaces.setdefault(group[0], {}), (len(group), like.dtype)
    space, failures = known.get(key), sum(dev.statistics().failures for dev in group)
    if space is None or space.failures != failures or space.windows[0].size < like.size:
        windows = group.window(1 << (like.size - 1).bit_length(), like.dtype)
        space = _Workspace(windows, group.window(len(group), np.int32), failures)
        known[key] = space
    parts = [window[: like.size] for window in space.windows]
    return list(zip(parts, space.signals, strict=True))
