"""The typed, structured form of a kernel.

Control flow is `If`, an endless `Loop`, and `Exit` from an enclosing `Region`, which stands for
`break`, `continue` and `return` alike. Helpers are inlined. A `Value` or `Storage` has one
producer, except where paths meet: there it is a *variable*, and each path assigns to it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from aicore_sim.compiled import ParameterKind, TensorSpec
from aicore_sim.compiler.element_types import BY_NAME, DType
from aicore_sim.lang import Fifo, Kernel, Mix, Pipe
from runtime.errors import SourceLine
from runtime.records import round_up

if TYPE_CHECKING:
    from aicore_sim.compiler.lowering import Lowering
    from aicore_sim.compiler.table import Instruction

Memory = Literal["UB", "L1", "L0A", "L0B", "L0C", "SCRATCH"]  # the last is not the chip's
ROW_ALIGNMENT = 32
FRACTAL_ROWS = 16


class Place(NamedTuple):
    source: SourceLine
    calls: tuple[SourceLine, ...] = ()  # innermost first
    allowed: frozenset[str] = frozenset()  # by a comment here, or on one of those calls

    def allows(self, hazard: str) -> bool:
        return hazard in self.allowed

    def quoted(self) -> str:
        callers = (call.quoted("called from") for call in self.calls)
        return "\n".join([self.source.quoted("at"), *callers])


class Value:
    """A scalar. A weak one stands for a Python number, and takes the other operand's type."""

    def __init__(self, dtype: DType, weak: bool = False, constant: float | None = None) -> None:
        self.dtype = dtype
        self.weak = weak
        self.constant = constant
        self.producer: Op | None = None
        # For a variable that is only ever given Python constants: those constants.
        self.literals: frozenset[float] | None = None
        # Of the counter of a `for` loop: its start, stop and step.
        self.counts_range: tuple[Index, Index, Index] | None = None
        self.below: Index | None = None  # of such a counter that goes up from 0 or more: its stop

    @property
    def is_variable(self) -> bool:
        return self.producer is None and self.constant is None


Index: TypeAlias = int | Value  # an int64, known at compile time or not


class Storage:
    """The on-chip bytes of a tile, row by row. A bool is one bit, the lowest first."""

    def __init__(self, dtype: DType, shape: tuple[int, int], memory: Memory, place: Place) -> None:
        self.dtype = dtype
        self.shape = shape
        self.memory = memory
        self.place = place
        self.name: str | None = None  # the first variable that held it
        self.address = 0  # within its memory; chosen by `memory_plan`
        # A cube core's memories hold whole fractals, and an accumulator's are twice as wide.
        row = -(-shape[1] * dtype.bits // 8)
        self.pitch = round_up(row, ROW_ALIGNMENT * (2 if memory == "L0C" else 1))
        self.nbytes = self.pitch * round_up(shape[0], 1 if memory == "UB" else FRACTAL_ROWS)
        self.row_bytes = self.pitch  # of a row with its padding
        # Of a variable: the buffers that it stands for a view of, on some of its paths.
        self.viewed: frozenset[Buffer] = frozenset()

    @property
    def layout(self) -> object:
        """Equal for two tiles that have each element in the same bytes."""
        return self.memory, self.shape, self.dtype.bits


class Buffer:
    """What `pl.buffer` reserves for the whole kernel: `count` slots, one after another."""

    def __init__(self, shape: tuple[int, ...], slot: Storage, at: int | None) -> None:
        self.shape = shape
        self.slot = slot  # the first, which has the buffer's name and address
        self.at = at
        self.dtype = slot.dtype
        self.count = math.prod(shape[:-2])
        self.nbytes = self.count * slot.nbytes

    @property
    def label(self) -> str:
        return f"the buffer `{self.slot.name}`" if self.slot.name else "the buffer"

    def overlaps(self, other: Buffer) -> bool:
        """Once they have addresses."""
        first, second = sorted((self, other), key=lambda each: each.slot.address)
        is_beside = first.slot.memory == second.slot.memory
        return is_beside and second.slot.address < first.slot.address + first.nbytes

    def __repr__(self) -> str:
        return f"pl.buffer({self.shape}, {self.dtype})"


class Window(Storage):
    """Rows of a buffer, the first `offset` bytes into it. Other windows may have the same bytes."""

    def __init__(self, buffer: Buffer, shape: tuple[int, int], offset: Index) -> None:
        super().__init__(buffer.dtype, shape, buffer.slot.memory, buffer.slot.place)
        self.buffer = buffer
        self.offset = offset
        self.name = buffer.slot.name
        self.pitch = buffer.slot.pitch
        self.viewed = frozenset([buffer])

    def may_overlap(self, other: Storage) -> bool:
        return isinstance(other, Window) and self.buffer.overlaps(other.buffer)


class Tile:
    def __init__(self, storage: Storage, valid: tuple[Index, Index]) -> None:
        self.storage = storage
        self.valid = valid
        self.dtype = storage.dtype
        self.shape = storage.shape


class Tensor:
    """A tensor parameter."""

    def __init__(self, name: str, slot: int, direction: ParameterKind, spec: TensorSpec) -> None:
        self.name = name
        self.slot = slot
        self.direction = direction
        self.dtype = BY_NAME[spec.dtype.name]
        self.sample_shape = spec.shape  # of the argument that this compilation is for
        self.fixed_axes: set[int] = set()  # the extents that the code depends on
        self.shape: tuple[Value, ...] = ()


class Axis(NamedTuple):
    """An axis of a view: `extent` elements, `step` apart along the tensor's axis `along`."""

    along: int | None  # None for an added axis of one element
    step: int
    extent: Index


class View:
    """Part of a tensor. It may overhang the tensor, so every access is checked."""

    def __init__(self, tensor: Tensor, first: tuple[Index, ...], axes: tuple[Axis, ...]) -> None:
        self.tensor = tensor
        # An index for each of the tensor's axes. After `pl.peer` there is one more, as if the
        # ranks' copies were a further axis with this rank's at 0.
        self.first = first
        self.ranks_away = first[-1] if len(first) > len(tensor.shape) else None
        self.axes = axes
        self.dtype = tensor.dtype
        self.shape = tuple(axis.extent for axis in axes)


class Op:
    """One instruction, applied.

    The bytes that it touches are those of its `Tile` operands (read), of its result (written),
    and of its `View` operand, which is exactly the elements of GM that `instruction.gm` concerns.
    Of a tile whose storage is a `Window`, exactly the valid region is written.
    """

    def __init__(
        self,
        instruction: Instruction,
        operands: tuple[Any, ...],
        result: Value | Tile | None,
        pipe: Pipe,
        place: Place,
        options: dict[str, Any],
    ) -> None:
        self.instruction = instruction
        self.operands = operands
        self.result: Any = result
        self.pipe = pipe
        self.place = place
        self.options = options

    @property
    def reads(self) -> list[Storage]:
        return [operand.storage for operand in self.operands if isinstance(operand, Tile)]

    @property
    def writes(self) -> Storage | None:
        return self.result.storage if isinstance(self.result, Tile) else None

    @property
    def view(self) -> View:
        return next(operand for operand in self.operands if isinstance(operand, View))


class If:
    def __init__(self, condition: Value, place: Place) -> None:
        self.condition = condition
        self.place = place
        self.then: Block = []
        self.otherwise: Block = []


class Loop:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.body: Block = []


class Region:
    def __init__(self) -> None:
        self.body: Block = []


class Exit:
    """Goes to the end of an enclosing region. Always last in its block."""

    def __init__(self, region: Region) -> None:
        self.region = region


Block: TypeAlias = list[Op | If | Loop | Region | Exit]


class Seat(NamedTuple):
    """What a kernel knows of the MIX task that it is part of."""

    task: Mix
    place: int  # `CoreContext.place`
    ragged: frozenset[Fifo]  # those whose tiles may be valid only in part


class Check:
    """Adds code at a kernel's start, around its operations and at its end. See `hazards`."""

    def start(self, lowering: Lowering) -> None:
        pass

    def before(self, lowering: Lowering, op: Op) -> None:
        pass

    def after(self, lowering: Lowering, op: Op) -> None:
        pass

    def finish(self, lowering: Lowering) -> None:
        pass


class Program(NamedTuple):
    kernel: Kernel
    tensors: list[Tensor]
    body: Block
    checks: Sequence[Check] = ()


def blocks(block: Block) -> Iterator[Block]:
    """The block, and every block within it."""
    yield block
    for node in block:
        if isinstance(node, If):
            yield from blocks(node.then)
            yield from blocks(node.otherwise)
        elif isinstance(node, Loop | Region):
            yield from blocks(node.body)


def operations(block: Block) -> Iterator[Op]:
    """Every operation, in the order of the source."""
    for node in block:
        if isinstance(node, Op):
            yield node
        elif isinstance(node, If):
            yield from operations(node.then)
            yield from operations(node.otherwise)
        elif not isinstance(node, Exit):
            yield from operations(node.body)


def is_buffer_view(x: Any) -> bool:
    return isinstance(x, Tile) and isinstance(x.storage, Window)
