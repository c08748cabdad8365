"""What bundles work on: tile registers, scalar registers, and the arrays that stand for GM."""

import copy
from dataclasses import dataclass, field

import numpy as np

from aicore_sim.bundles.syntax import (
    CORE_BYTES,
    HAND_SIZE,
    HANDS,
    PREDICATE,
    SMALLEST_TILE,
    STORED_AS,
    Scalar,
    power_of_two_from,
)
from runtime.dtypes import as_dtype


def bytes_for(type_name: str, rows: int, physical_columns: int) -> int:
    """The smallest size of tile that holds these. A predicate has a bit for each element."""
    bits = 1 if type_name == PREDICATE else as_dtype(STORED_AS[type_name]).itemsize * 8
    return max(power_of_two_from(-(-rows * physical_columns * bits // 8)), SMALLEST_TILE)


@dataclass(eq=False)
class TileRegister:
    """One result. Once it has its values it never changes, since a destination is always new."""

    type: str
    valid: tuple[int, int]
    physical_columns: int
    nbytes: int  # on each PE
    mask: str
    pad: str = "NULL"
    values: np.ndarray | None = None  # of the valid region

    @property
    def dtype(self) -> np.dtype:
        return as_dtype(STORED_AS[self.type])

    @property
    def core_bytes(self) -> int:
        return self.nbytes * self.mask.count("1")

    def __str__(self) -> str:
        return f"{self.valid[0]}x{self.valid[1]} {self.type}"


@dataclass
class Registers:
    hands: dict[str, list[TileRegister]] = field(
        default_factory=lambda: {hand: [] for hand in HANDS}
    )  # the newest first
    scalars: dict[str, Scalar] = field(default_factory=lambda: {"zero": 0})
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    outputs: set[str] = field(default_factory=set)  # arrays that the stores to them may create

    def fork(self) -> "Registers":
        """A copy whose registers can be set, and whose arrays replaced, without touching these."""
        forked = copy.copy(self)
        forked.hands = {hand: list(tiles) for hand, tiles in self.hands.items()}
        forked.scalars, forked.arrays = dict(self.scalars), dict(self.arrays)
        return forked

    def tiles(self) -> dict[str, TileRegister]:
        """By the name that a source would use now."""
        return {
            f"{hand}#{age}": tile
            for hand, tiles in self.hands.items()
            for age, tile in enumerate(tiles, 1)
        }

    def why_no_room(self, hand: str, tile: TileRegister) -> str | None:
        if len(self.hands[hand]) == HAND_SIZE:
            return f"the hand {hand} already holds {HAND_SIZE} tiles"
        used = sum(each.core_bytes for tiles in self.hands.values() for each in tiles)
        if used + tile.core_bytes > CORE_BYTES:
            return (
                f"over the PEs of its mask this tile takes {tile.core_bytes:,} bytes, and "
                f"{CORE_BYTES - used:,} of the core's {CORE_BYTES:,} are free"
            )
        return None

    def add(self, hand: str, tile: TileRegister) -> None:
        self.hands[hand].insert(0, tile)

    def free(self, name: str) -> None:
        self.hands[name[0]].pop(int(name[2:]) - 1)
