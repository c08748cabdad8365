"""The instruction table. The modules of `instructions/` fill it, one family each.

An `Instruction` says what the chip does and how to generate its code. A *spelling* is how a
kernel asks for it, and leads to a function `build(builder, *arguments)` that checks the arguments
and emits operations. A spelling is one of:

    pl.load, operator.add, len      a function, or an operator by its function
    (ir.Tile, "shape")              an attribute of a class of values, or of one `pl.` object
    (ir.View, "[]"), (ir.View, "[]=")    indexing, and assignment to an index
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from aicore_sim.compiled import CoreType
from aicore_sim.compiler.element_types import EVERY_TYPE, DType
from aicore_sim.lang import Pipe

if TYPE_CHECKING:
    from aicore_sim.compiler.ir import Op
    from aicore_sim.compiler.llvm_text import Reg
    from aicore_sim.compiler.lowering import Lowering

Build = TypeVar("Build", bound=Callable[..., Any])

INSTRUCTIONS: dict[str, Instruction] = {}
SPELLINGS: dict[Hashable, Callable[..., Any]] = {}


class Form(NamedTuple):
    """How an instruction is written: for `docs/instructions.md`, and as a bundle.

    `usage` is kernel code. Its names are those of `aicore_sim.bundles.forms`, and its tiles and
    scalars come in the order of the operation's operands.
    """

    family: str
    usage: str
    meaning: str
    bundle: bool | str = True  # whether a bundle can say it, or its other mnemonic there


@dataclass(frozen=True, eq=False)
class Instruction:
    """An entry of the table. The chip's mnemonics are in capitals; scalar steps are not."""

    mnemonic: str
    pipe: Pipe
    lower: Callable[[Lowering, Op], Reg | None]  # emits the code, and returns a scalar result
    types: tuple[DType, ...] = EVERY_TYPE  # of the elements that it works on
    cores: tuple[CoreType, ...] = ("aiv", "aic")  # where it takes tiles
    in_place: bool = False  # its result may take the bytes of an operand of the same layout
    gm: Literal["read", "write", "update"] | None = None  # what it does to its view
    cached: bool = False  # it reaches GM through the data cache
    waits_for_blocks: bool = False
    orders_cores: bool = False  # it signals another core, or waits for one
    # For an elementwise instruction: its result for any number of lanes, and for Python numbers.
    compute: Callable[..., Reg] | None = None
    fold: Callable[..., Any] | None = None
    commutes: bool = False
    divides: bool = False  # so an integer's second operand must not be zero
    # The types in which it is a long chain of steps. Those overlap better several vectors at a
    # time, but then take longer to compile.
    long_in: tuple[DType, ...] = ()
    form: Form | None = None
    a2a3_lacks: tuple[DType, ...] = ()  # types of its first tile, beyond the 8-bit floats

    def __post_init__(self) -> None:
        assert self.mnemonic not in INSTRUCTIONS, self.mnemonic
        INSTRUCTIONS[self.mnemonic] = self


def spelled(*spellings: Hashable) -> Callable[[Build], Build]:
    """Register the function that builds the IR for these spellings."""

    def register(build: Build) -> Build:
        for spelling in spellings:
            assert spelling not in SPELLINGS, spelling
            SPELLINGS[spelling] = build
        return build

    return register
