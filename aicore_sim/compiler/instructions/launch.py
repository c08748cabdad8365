"""What a kernel is launched with: its arguments, its block's position, and the other blocks."""

from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import BOOL, F32, I32, I64, U32
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe


def _lower_argument(lowering: Lowering, op: ir.Op) -> Reg:
    word = lowering.argument(op.options["slot"])
    if op.result.dtype is F32:
        return word.to(U32).view(F32)
    return word.differs(0) if op.result.dtype is BOOL else word


def _lower_extent(lowering: Lowering, op: ir.Op) -> Reg:
    tensor, axis = op.options["tensor"], op.options["axis"]
    if axis in tensor.fixed_axes:
        return lowering.reg(tensor.sample_shape[axis])
    return lowering.descriptor(tensor, "shape", axis)


def _lower_position(lowering: Lowering, op: ir.Op) -> Reg:
    field = {"block_idx": "block_index", "grid_dim": "block_count"}[op.options["name"]]
    context = lowering.argument(abi.LOCAL_CONTEXT_SLOT)
    return lowering.invariant(context, offset_of(abi.LocalContext, field), I32)


def _lower_sync_all(lowering: Lowering, op: ir.Op) -> None:
    if lowering.cached_tensors:  # others must see our scalar stores, and we theirs
        lowering.service(abi.CACHE_INVALIDATE)
    template = "it waits at `pl.sync_all()`, which every block of the task must reach."
    lowering.service(abi.SYNC_ALL, lowering.site(op.place, "deadlock", template))


ARGUMENT = Instruction("argument", Pipe.S, _lower_argument)
EXTENT = Instruction("extent", Pipe.S, _lower_extent)
POSITION = Instruction("position", Pipe.S, _lower_position)
SYNCALL = Instruction(
    "SYNCALL",
    Pipe.S,
    _lower_sync_all,
    waits_for_blocks=True,
    orders_cores=True,
    types=(),
    form=Form("Between cores", "pl.sync_all()", "waits for every block of the task", False),
)


def scalar_argument(b: Builder, kind: str, slot: int) -> Any:
    dtype = {"int": I64, "float": F32, "bool": BOOL}[kind]
    return b.emit(ARGUMENT, [], ir.Value(dtype, weak=True), slot=slot)


def tensor_argument(b: Builder, tensor: ir.Tensor) -> ir.View:
    rank = len(tensor.sample_shape)
    tensor.shape = tuple(
        b.emit(EXTENT, [], ir.Value(I64, weak=True), tensor=tensor, axis=axis)
        for axis in range(rank)
    )
    axes = tuple(ir.Axis(axis, 1, extent) for axis, extent in enumerate(tensor.shape))
    return ir.View(tensor, (0,) * rank, axes)


@spelled((pl.block_idx, "x"), (pl.grid_dim, "x"))
def _position(b: Builder, position: Any) -> Any:
    return b.emit(POSITION, [], ir.Value(I64, weak=True), name=position.name)


@spelled(pl.sync_all)
def _sync_all(b: Builder) -> None:
    b.emit(SYNCALL, [])
