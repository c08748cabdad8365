"""Which elements of a result are computed from marked elements of its operands.

An instruction that only moves elements is simply run on the marks. One that combines elements
gives the highest of their marks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.broadcasting import divides_integers, lanes_over
from aicore_sim.compiler.element_types import BOOL, U8
from aicore_sim.compiler.instructions.sorting import MOST_LISTS, RUN
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import INSTRUCTIONS
from aicore_sim.lang import Pipe

MOST_TILES_PER_OPERAND = 4
_ZERO = ir.Value(U8, constant=0)
_BY_INDEX = ("TGATHER", "TGATHERB", "TGATHER_ROW", "TSCATTER", "TSCATTER_ROW")
_PADS = ("TFILLPAD", "TFILLPAD_EXPAND")
_MOVES = (
    *("TTRANS", "TEXTRACT", "TINSERT", "TCONCAT", "TRESHAPE", "TROWEXPAND", "TCOLEXPAND"),
    *("TINTERLEAVE", "TDEINTERLEAVE", "TGATHER_PATTERN", "TSCATTER_PATTERN", "TIMG2COL"),
    *_BY_INDEX,
    *_PADS,
)


def used_as_they_are(op: ir.Op) -> Sequence[int]:
    """The positions of the operands that leave the tiles, or decide whether it fails."""
    if not op.writes or op.instruction.gm:
        return range(len(op.operands))
    return [1] if op.instruction.mnemonic in _BY_INDEX or divides_integers(op) else []


def spread(
    lowering: Lowering,
    op: ir.Op,
    marks: dict[int, ir.Tile],
    result: ir.Tile,
    new_tile: Callable[[ir.Tile], ir.Tile],
) -> None:
    """`marks` has those of each tile among the operands, by position."""
    name, tiles = op.instruction.mnemonic, list(marks.values())

    def run(mnemonic: str, operands: Sequence[Any], target: ir.Tile) -> ir.Tile:
        step = ir.Op(INSTRUCTIONS[mnemonic], (*operands,), target, op.pipe, op.place, op.options)
        step.instruction.lower(lowering, step)
        return target

    def folded(axis: int, tile: ir.Tile) -> ir.Tile:
        shape = (tile.shape[0], 1) if axis else (1, tile.shape[1])
        valid = (tile.valid[0], 1) if axis else (1, tile.valid[1])
        like = ir.Tile(ir.Storage(U8, shape, "UB", op.place), valid)
        return run("TROWMAX" if axis else "TCOLMAX", [tile], new_tile(like))

    if name in _MOVES:
        operands = [marks.get(position, x) for position, x in enumerate(op.operands)]
        if name in (*_BY_INDEX, *_PADS):
            operands[1] = _ZERO if name in _PADS else op.operands[1]
        run(name, operands, result)
        return
    if name in ("TSEL", "TSELS"):
        _select(lowering, op, marks, result)
        return
    if name in ("TAND", "TANDS", "TOR", "TORS") and op.result.dtype is BOOL:
        _combine_masks(lowering, op, marks, result, decisive=name.startswith("TOR"))
        return
    if name in ("TRESHAPE_TYPE", "TSORT32", "TMRGSORT_BLOCKS"):
        _by_groups(lowering, tiles, result, *_groups(op))
        return
    if op.pipe is Pipe.M:
        left, right, *rest = tiles
        right = ir.Tile(right.storage, (left.valid[1], right.valid[1]))
        if name.endswith("_MX"):
            rest[:2] = folded(1, rest[0]), folded(0, rest[1])
        tiles = [folded(1, left), folded(0, right), *rest]
    elif name.startswith("TPART"):
        tiles = [run("TFILLPAD", [tile, _ZERO], new_tile(tile)) for tile in tiles]
    elif op.instruction.compute or name in ("TMOV", "TMOV_FP"):
        pass
    elif name.startswith(("TROW", "TMRGSORT")):
        tiles = [folded(1, tile) for tile in tiles]
    elif name.startswith("TCOL"):
        tiles = [folded(0, tile) for tile in tiles]
    else:
        tiles = [folded(0, folded(1, tile)) for tile in tiles]
    lanes = lanes_over(result, tiles)
    with lowering.over(result.valid, lanes) as (row, column):
        values = (lowering.read(tile, row, column, lanes) for tile in tiles)
        lowering.write(result, row, column, functools.reduce(numerics.maximum, values))


def _groups(op: ir.Op) -> tuple[int, int]:
    """How many neighbouring columns are mixed with each other, and how many columns they give."""
    source, result = op.operands[0], op.result
    if op.instruction.mnemonic == "TRESHAPE_TYPE":
        bits = max(source.dtype.bits, result.dtype.bits)
        return bits // source.dtype.bits, bits // result.dtype.bits
    taken = RUN if op.instruction.mnemonic == "TSORT32" else op.operands[1] * MOST_LISTS
    return taken, taken * result.shape[1] // max(source.shape[1], 1)


def _by_groups(
    lowering: Lowering, tiles: list[ir.Tile], result: ir.Tile, taken: int, given: int
) -> None:
    code, width = lowering.code, lowering.reg(tiles[0].valid[1])
    lanes = lanes_over(result, tiles) if taken == given == 1 else 1
    with lowering.over(result.valid, max(given, lanes)) as (row, first):
        start, highest = first / given * taken, code.variable(code.constant(0, U8, lanes))
        with code.loop(numerics.minimum(start + taken, width), start=start) as column:
            for tile in tiles:
                highest.set(
                    numerics.maximum(highest.get(), lowering.read(tile, row, column, lanes))
                )
        with code.loop(given) as step:
            lowering.write(result, row, first + step, highest.get())


def _select(lowering: Lowering, op: ir.Op, marks: dict[int, ir.Tile], result: ir.Tile) -> None:
    """What is not chosen has no say."""
    lanes = lanes_over(result, [op.operands[0], *marks.values()])
    with lowering.over(result.valid, lanes) as (row, column):
        of_mask, *choices = (
            lowering.read(marks.get(k, _ZERO), row, column, lanes) for k in range(3)
        )
        chosen = lowering.read(op.operands[0], row, column, lanes).select(*choices)
        lowering.write(result, row, column, numerics.maximum(of_mask, chosen))


def _combine_masks(
    lowering: Lowering, op: ir.Op, marks: dict[int, ir.Tile], result: ir.Tile, decisive: bool
) -> None:
    """A written False decides `&` whatever the other side is, and a written True decides `|`."""
    lanes = lanes_over(result, [*op.operands, *marks.values()])
    with lowering.over(result.valid, lanes) as (row, column):
        sides = [lowering.read(marks.get(k, _ZERO), row, column, lanes) for k in range(2)]
        first, second = (
            lowering.read(mask, row, column, lanes).equals(decisive) & side.equals(0)
            for mask, side in zip(op.operands, sides, strict=True)
        )
        lowering.write(result, row, column, (first | second).select(0, numerics.maximum(*sides)))
