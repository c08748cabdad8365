"""Counters in GM that order tasks and chips, and the windows through which chips meet."""

import operator
from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import I32, I64
from aicore_sim.compiler.global_memory import Elements
from aicore_sim.compiler.instructions import views
from aicore_sim.compiler.instructions.operands import tensor_for
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe


def _keeps_cache_right(lowering: Lowering) -> bool:
    """A manual kernel's mistakes are reported if checks are on, and else show in its results."""
    return lowering.program.kernel.sync == "auto" or lowering.settings.checks == "all"


def release(lowering: Lowering) -> None:
    """Before another core is told to go on: it must find this core's scalar stores in GM."""
    if _keeps_cache_right(lowering) and any(lowering.cached_tensors.values()):
        lowering.service(abi.CACHE_WRITE_BACK)


def acquire(lowering: Lowering) -> None:
    """After waiting for another core: cached lines may be older than what it stored."""
    if _keeps_cache_right(lowering) and lowering.cached_tensors:
        lowering.service(abi.CACHE_INVALIDATE)


def _window_field(lowering: Lowering, tensor: ir.Tensor, name: str) -> Reg:
    offset = offset_of(abi.TensorDescriptor, name)
    return lowering.invariant(lowering.argument(tensor.slot), offset, I32)


def _lower_notify(lowering: Lowering, op: ir.Op) -> None:
    (view, amount), code, counter = op.operands, lowering.code, Elements(lowering, op)
    counter.bypass_cache()
    counter.log()
    counter.check_written()
    release(lowering)
    pointer = code.pointer(counter.address)
    with watching.releasing(lowering, op, counter.address, lowering.reg(amount).to(I64)):
        code.instruction(f"atomicrmw add {pointer}, {lowering.reg(amount)} seq_cst")
    rank = code.constant(-1)
    if view.ranks_away is not None:
        rank = _window_field(lowering, view.tensor, "peer_rank") + lowering.reg(view.ranks_away)
    lowering.service(abi.WAKE_RANK, rank)


def _lower_wait(lowering: Lowering, op: ir.Op) -> None:
    (view, at_least), counter = op.operands, Elements(lowering, op)
    counter.bypass_cache()
    counter.check_written()
    index = ", ".join(["{}"] * len(view.first))
    template = f"it waits for `{view.tensor.name}[{index}]` to reach {{}}."
    values = [lowering.reg(x) for x in (*view.first, at_least)]
    wait_for(lowering, abi.WAIT_FOR_SIGNAL, counter.address, values[-1], op.place, template, values)
    watching.acquire(lowering, op, counter.address, values[-1])
    acquire(lowering)


def wait_for(
    lowering: Lowering,
    service: str,
    counter: Reg,
    at_least: Reg,
    place: ir.Place,
    template: str,
    values: list[Reg],
) -> None:
    """Block until the int32 at `counter` is high enough. The template says why, in a deadlock."""
    code = lowering.code
    count = code.value(I32, 1, f"load atomic i32, {code.pointer(counter)} acquire, align 4")
    with code.when(count.to(I64) < at_least):
        lowering.set_fault_values(values)
        lowering.service(service, lowering.site(place, "deadlock", template), counter, at_least)


WINDOW_FIELD = Instruction(
    "peer", Pipe.S, lambda lowering, op: _window_field(lowering, **op.options)
)
TNOTIFY = Instruction(
    "TNOTIFY",
    Pipe.S,
    _lower_notify,
    (I32,),
    gm="update",
    orders_cores=True,
    form=Form(
        "Between cores", "pl.notify(tensor, n)", "adds to a counter, on this chip or a peer", False
    ),
)
TWAIT = Instruction(
    "TWAIT",
    Pipe.S,
    _lower_wait,
    (I32,),
    gm="read",
    orders_cores=True,
    form=Form("Between cores", "pl.wait(tensor, n, m)", "waits until a counter reaches m", False),
)


@spelled(pl.peer)
def _peer(b: Builder, t: Any, rank: Any) -> ir.View:
    view, rank = tensor_for(b, "pl.peer", t), b.index(rank, "a rank")
    tensor = view.tensor
    count, own = (
        b.emit(WINDOW_FIELD, [], ir.Value(I64, weak=True), tensor=tensor, name=name)
        for name in ("peer_count", "peer_rank")
    )
    b.check(
        b.apply(operator.gt, count, 0),
        "invalid-args",
        f"`{tensor.name}` is not part of a window, so other ranks have no copy of it. Make it with "
        "`dev.group(n).window(shape, dtype)`.",
    )
    template = f"there is no rank {{}} in the group of `{tensor.name}`, which has {{}}."
    b.check(b.below(rank, count), "out-of-bounds", template, rank, count)
    first = (*view.first[: len(tensor.shape)], b.apply(operator.sub, rank, own))
    return ir.View(tensor, first, view.axes)


def _counter(b: Builder, t: Any, index: Any, name: str) -> ir.View:
    view = tensor_for(b, name, t)
    counter = views.subview(b, view, index)
    if counter.axes:
        raise b.error(f"`{name}` needs an integer index for each axis of {describe(view)}.")
    if view.dtype is not I32:
        raise b.error(f"a counter is an int32, and `{view.tensor.name}` is {view.dtype}.")
    views.check_in_tensor(b, counter)
    return counter


@spelled(pl.notify)
def _notify(b: Builder, t: Any, index: Any, value: Any) -> None:
    counter = _counter(b, t, index, "pl.notify")
    b.emit(TNOTIFY, [counter, b.adapt(b.index(value, "`value`"), I32)])


@spelled(pl.wait)
def _wait(b: Builder, t: Any, index: Any, at_least: Any) -> None:
    counter = _counter(b, t, index, "pl.wait")
    if counter.ranks_away is not None:
        raise b.error(
            f"a core waits on its own chip's counters. Wait on `{counter.tensor.name}` itself, "
            "and have the other rank notify it through `pl.peer`."
        )
    b.emit(TWAIT, [counter, b.convert(b.adapt(b.index(at_least, "`at_least`"), I32), I64)])
