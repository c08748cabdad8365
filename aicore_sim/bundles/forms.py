"""What each operation binds, read from the names in its usage in the instruction table."""

import functools
import re
from typing import TypeVar

from aicore_sim.bundles.syntax import ALL_PES, Bundle, Destination, bindings_for
from aicore_sim.compiler.table import INSTRUCTIONS, Instruction

Extent = TypeVar("Extent")

# Each name that a tile can have, with its valid rows and columns: those of the header (M rows, N
# columns, a product's depth K, and its groups G), or 1. None stands for any shape.
TILES: dict[str, str | None] = {
    **dict.fromkeys(("a", "b", "c", "d", "mask", "index", "acc"), "MN"),
    **{"column": "M1", "row": "1N", "bias": "1N", "left": "MK", "right": "KN", "part": None},
    **{"left_scale": "MG", "right_scale": "GN"},
}
# Each name that a scalar can have, with its type. None stands for the header's.
SCALARS = {"s": None, "scale": "FP32", "offset": "FP32", "m": "S64", "n": "S64"}
_ATTRIBUTES = {"dtype": "type", "mode": "round", "saturate": "saturate"}
_NAME = re.compile(r"(?<![\w.])[a-z_]+(?![\w.=(])")

# The specification has these too.
NOT_SIMULATED = (
    "GMOV",
    "MGATHER_CAS",
    "MGATHER_MASK",
    "MSCATTER_MASK",
    "THISTOGRAM",
    "TSORT",
)
INDEXED = ("MGATHER", "MSCATTER")
MOVES_BITS = (*INDEXED, "TLOAD", "TSTORE", "TPREFETCH", "TSEL", "TSELS", "TEXPANDS", "TMOV")


class BundleForm:
    def __init__(self, instruction: Instruction) -> None:
        assert instruction.form
        family, self.usage, _, other_name = instruction.form
        self.instruction = instruction
        self.name = other_name if isinstance(other_name, str) else instruction.mnemonic
        names = dict.fromkeys(_NAME.findall(self.usage))
        self.is_matrix, self.is_memory = family == "Matrix", family == "Memory"
        self.is_partial = family == "Partial"
        self.has_shape = "shape" in names  # the header's dimensions are then the result's
        self.operands = [name for name in names if name in TILES or name in SCALARS]
        self.sources = [name for name in names if name in TILES]
        self.scalars = [name for name in names if name in SCALARS]
        self.has_result = not self.is_memory or instruction.gm == "read"
        self.attributes = {
            _ATTRIBUTES[name] for name in names if name in _ATTRIBUTES and self.sources
        }
        self.attributes |= {"pad"} if self.has_result else set()
        if self.is_memory:
            self.scalars = ["address"] if self.name in INDEXED else ["address", "stride"]
        elif self.is_matrix:
            self.attributes.add("type")  # of the right operand
        elif self.name.startswith("TCMP"):
            self.attributes.add("compare")

    def shape_of(self, name: str, extents: dict[str, Extent]) -> tuple[Extent | int, ...] | None:
        """The valid region that a source must have, given M, N, K and G."""
        is_free = name == "a" and (self.has_shape or self.name == "TGATHER")
        letters = None if is_free or self.is_partial else TILES[name]
        return None if letters is None else tuple(extents.get(letter, 1) for letter in letters)

    def bundle(
        self, type_name: str, sources: list[str], destination: Destination | None, mask: str
    ) -> Bundle:
        return Bundle(
            self.name,
            type_name,
            not (self.is_matrix or self.is_memory),
            bindings=bindings_for(sources, destination, mask),
            post_processing=() if self.is_matrix else None,
        )

    def template(self) -> str:
        """The legal form, with a word in capitals for each thing to fill in."""
        result = Destination("t", "SIZE") if self.has_result else None
        bundle = self.bundle("TYPE", [name.upper() for name in self.sources], result, ALL_PES)
        words = "MNK" if self.is_matrix else ("COLUMNS", "ROWS", "PHYSICAL_COLUMNS")
        bundle.dimensions = {k: ("zero", word) for k, word in enumerate(words)}
        bundle.attributes = {key: key.upper() for key in sorted(self.attributes - {"pad"})}
        bundle.scalars = tuple(name.upper() for name in self.scalars)
        return str(bundle)


@functools.cache
def forms() -> dict[str, BundleForm]:
    """By the name in a bundle. Of two instructions with one name, the later is the more general."""
    found = (BundleForm(each) for each in INSTRUCTIONS.values() if each.form and each.form.bundle)
    return {form.name: form for form in found}
