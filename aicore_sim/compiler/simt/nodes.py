"""What SIMT kernels add to the IR and to the instruction table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir, joins
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import I64, DType
from aicore_sim.compiler.table import Instruction
from aicore_sim.lang import Pipe
from runtime.dtypes import as_dtype

_INVARIANTS = ("argument", "extent", "array")

Space = Literal["shared", "local"]
Lanes = Literal["varying", "uniform", "as operands"]


class Array(ir.Tensor):
    """A shared or local array. It is viewed, indexed and bounds-checked as a tensor is."""

    def __init__(self, space: Space, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__(f"pl.{space}_array", -1, "inout", TensorSpec(as_dtype(dtype.name), shape))
        self.space = space
        self.shape: tuple[Any, ...] = shape
        self.nbytes = math.prod(shape) * dtype.size
        self.is_named = False
        self.offset = 0  # in UB, or in its function's part of a thread's stack
        self.address = ir.Value(I64)


class Call(ir.Region):
    """The body of a helper, where it is called."""

    def __init__(self, name: str, place: ir.Place) -> None:
        super().__init__()
        self.name = name
        self.place = place


class Subroutine(ir.Region):
    """A helper that calls itself, and so is not inlined. These follow the kernel's own region."""

    def __init__(self, symbol: str) -> None:
        super().__init__()
        self.symbol = symbol
        self.returns = False
        self.result: Any = None  # with a variable for each run-time part


@dataclass(frozen=True, eq=False)
class WarpInstruction(Instruction):
    lanes: Lanes = "as operands"  # whether its result can differ between lanes
    meets: bool = False  # it orders the accesses of the lanes that take part


# What a SIMT kernel emits in place of an instruction of tile kernels.
REPLACEMENTS: dict[str, Instruction] = {}


def warp_instruction(
    mnemonic: str,
    lower: Callable[..., Any],
    lanes: Lanes = "as operands",
    replaces: str | None = None,
    **properties: Any,
) -> WarpInstruction:
    instruction = WarpInstruction(mnemonic, Pipe.S, lower, lanes=lanes, **properties)
    if replaces:
        REPLACEMENTS[replaces] = instruction
    return instruction


def require_simt(b: Builder, name: str) -> None:
    if not b.kernel.is_simt:
        raise b.error(f"`pl.{name}` needs a kernel that is marked `@pl.simt`.")


def is_invariant(value: ir.Value) -> bool:
    """Whether it is fixed for a whole call, and so is worked out afresh wherever it is read."""
    return bool(value.producer and value.producer.instruction.mnemonic in _INVARIANTS)


def inputs(op: ir.Op) -> Iterator[ir.Value]:
    yield from joins.leaves(op.operands)
    if op.instruction.gm and isinstance(op.view.tensor, Array):
        yield op.view.tensor.address


def declared_arrays(block: ir.Block, space: Space) -> list[ir.Op]:
    ops = ir.operations(block)
    return [op for op in ops if "array" in op.options and op.options["array"].space == space]
