"""A bundle as data and as text, and the faults that refuse one."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from runtime.errors import RingsideError

HANDS, HAND_SIZE = "tumn", 16
SMALLEST_TILE, LARGEST_TILE, CORE_BYTES = 128, 64 << 10, 256 << 10
ALL_PES, NO_PES = "1111", "0000"
PE_MASKS = (ALL_PES, "1110", "1100", "1000", "0100", "0010", "0001", NO_PES)
REGISTERS = (
    "zero",
    "sp",
    "ra",
    *(f"{bank}{k}" for bank, count in (("a", 8), ("s", 9), ("x", 4)) for k in range(count)),
)

NUMERIC_TYPES = {
    **{f"S{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float32",
    "E4M3": "float8_e4m3fn",
    "E5M2": "float8_e5m2",
}
# Ringside has no arithmetic for these, and moves and selects them as their bits.
OPAQUE_TYPES = {"FP64": "uint64", "TF32": "uint32", "HF32": "uint32"} | dict.fromkeys(
    ("HIF8", "E3M2", "E2M3", "E8M0"), "uint8"
)
PACKED_TYPES = ("S4X2", "U4X2", "E2M1X2", "E1M2X2")
PREDICATE = "predicate"  # what a comparison gives. No header can name it.
STORED_AS = NUMERIC_TYPES | OPAQUE_TYPES | {PREDICATE: "bool"}
TYPE_NAMES = {dtype: name for name, dtype in NUMERIC_TYPES.items()} | {"bool": PREDICATE}

# The fields of B.DATR. A pad's or a comparison's code is its place here.
COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "GT": ">", "LE": "<=", "GE": ">="}
ATTRIBUTES = {
    "layout": ("ND", "DN", "NZ"),
    "type": (*NUMERIC_TYPES, *OPAQUE_TYPES, *PACKED_TYPES),
    "pad": ("ZERO", "MAX", "MIN", "NULL"),
    "compare": tuple(COMPARISONS),
    "round": ("NONE", "RINT", "ROUND", "FLOOR", "CEIL", "TRUNC", "ODD"),
    "saturate": ("NOSAT", "SAT"),
    "canonicalize": ("NOCANON", "CANON"),
}
DEFAULT_ATTRIBUTES = {
    "layout": "ND",
    "pad": "NULL",
    "compare": "EQ",
    "round": "NONE",
    "saturate": "NOSAT",
    "canonicalize": "NOCANON",
}

Fault: TypeAlias = Literal["IllegalInstruction", "BundleControl", "TileLegality", "TileAllocation"]


class Line(NamedTuple):
    file: str = ""
    number: int = 0
    text: str = ""


class BundleError(RingsideError):
    """Bundle text was refused, and no tile changed. `fault` is the specification's name for why."""

    def __init__(self, fault: Fault, line: Line, rule: str, legal_form: str) -> None:
        self.fault, self.line, self.legal_form = f"Fault_{fault}", line.number, legal_form
        shown = "".join(c if c.isprintable() else " " for c in line.text.strip()[:200])
        super().__init__(
            "bundle",
            f"{self.fault}: {rule}\n  at {line.file}:{line.number}\n      {shown}\n"
            f"The legal form is:\n{textwrap.indent(legal_form, '      ')}",
        )


class Destination(NamedTuple):
    hand: str
    nbytes: int | str

    def __str__(self) -> str:
        in_kib = isinstance(self.nbytes, int) and self.nbytes >= 1024
        size = f"{int(self.nbytes) // 1024}KB" if in_kib else f"{self.nbytes}B"
        return f"->{self.hand}<{size if isinstance(self.nbytes, int) else self.nbytes}>"


class Binding(NamedTuple):
    """One B.IOT."""

    sources: tuple[str, ...]
    mask: str
    last: bool
    destination: Destination | None
    line: Line = Line()

    def __str__(self) -> str:
        closing = ["last"] * self.last + [str(self.destination)] * bool(self.destination)
        return "B.IOT " + ", ".join([*self.sources, f"mask={self.mask}", *closing])


@dataclass
class Bundle:
    operation: str
    type: str
    on_vector_unit: bool  # opened as `BSTART.VEC operation`, and not as `BSTART.operation`
    attributes: dict[str, str] = field(default_factory=dict)
    dimensions: dict[int, tuple[str, int | str]] = field(default_factory=dict)  # by LB
    bindings: list[Binding] = field(default_factory=list)
    scalars: tuple[str, ...] = ()  # B.IOR's three sources and its destination, or fewer
    post_processing: tuple[str, ...] | None = None  # B.FPATR's fields
    # Where each command is, by its name, or for B.DIM by "LB0" and so on.
    lines: dict[str, Line] = field(default_factory=dict)

    def line_of(self, command: str) -> Line:
        return self.lines.get(command, self.lines["BSTART"])

    def __str__(self) -> str:
        opening = f"VEC {self.operation}," if self.on_vector_unit else self.operation
        lines = [f"BSTART.{opening} {self.type}"]
        lines += [f"B.DATR {', '.join(self.attributes.values())}"] * bool(self.attributes)
        lines += ["B.FPATR"] * (self.post_processing is not None)
        lines += [f"B.DIM {reg}, {n}, ->LB{k}" for k, (reg, n) in sorted(self.dimensions.items())]
        lines += [f"B.IOR {', '.join(self.scalars)}"] * bool(self.scalars)
        return "\n".join([*lines, *map(str, self.bindings), "BSTOP"])


def bindings_for(sources: list[str], destination: Destination | None, mask: str) -> list[Binding]:
    """The one legal arrangement: sources in pairs, and the destination in the last binding."""
    groups = [tuple(sources[k : k + 2]) for k in range(0, max(len(sources), 1), 2)]
    closing = [Binding(groups[-1], mask, True, destination)] if sources or destination else []
    return [*(Binding(group, mask, False, None) for group in groups[:-1]), *closing]


class Address(NamedTuple):
    """A byte of a named array."""

    array: str
    offset: int


Scalar: TypeAlias = int | float | Address


class SetRegister(NamedTuple):
    """`.reg`, which stands for the scalar code between bundles."""

    register: str
    value: Scalar
    line: Line


class Free(NamedTuple):
    """`.free`, which gives a tile register back."""

    tile: str
    line: Line


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
