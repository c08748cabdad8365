"""Checks of arguments that several families of instructions share."""

import operator
from collections.abc import Sequence
from typing import Any

from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import DType
from aicore_sim.compiler.table import Instruction


def tensor_for(b: Builder, user: str, x: Any) -> ir.View:
    if not isinstance(x, ir.View):
        raise b.error(f"the first argument of `{user}` must be a tensor, not {describe(x)}.")
    return x


def tiles_for(b: Builder, instruction: Instruction, *operands: Any) -> list[ir.Tile]:
    """The operands, which must be tiles of one type that the instruction takes."""
    tiles = [b.tile(x, f"an operand of {instruction.mnemonic}") for x in operands]
    if any(tile.dtype is not tiles[0].dtype for tile in tiles):
        raise b.error(f"{' and '.join(map(describe, tiles))} must have one type.")
    b.require_type(instruction, tiles[0].dtype)
    return tiles


def require_all_valid(b: Builder, tile: ir.Tile, user: str) -> None:
    same = (b.apply(operator.eq, *pair) for pair in zip(tile.valid, tile.shape, strict=True))
    template = f"`{user}` needs all of {describe(tile)}, and {{}}x{{}} is valid. Pad it first."
    b.check_valid(b.all_of(*same), template, *tile.valid)


def result_type(
    b: Builder, instruction: Instruction, dtype: Any, types: tuple[DType, ...]
) -> DType:
    target = b.dtype(dtype)
    if target not in types:
        names = " or ".join(map(str, types))
        raise b.error(f"here {instruction.mnemonic} gives {names}, not {target}.")
    return target


def within(b: Builder, inner: Sequence[ir.Index], outer: Sequence[ir.Index]) -> Any:
    """Whether one top-left region is part of another."""
    return b.all_of(*(b.apply(operator.le, *pair) for pair in zip(inner, outer, strict=True)))
