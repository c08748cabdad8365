"""What every elementwise instruction shares: operand types, broadcasting and the loop."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder, common_type, describe, is_scalar
from aicore_sim.compiler.element_types import BOOL, F16, F32, FLOATS, I64, DType
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

ZERO_DIVISOR = "an integer is divided by zero."
_UNROLL_FROM, _UNROLLED_LANES = 4096, 64

# The chip has another mnemonic for an instruction whose operand `b` is a scalar `s`, one `column`
# or one `row`. For each instruction: where `b` is among its operands, and those variants.
_VARIANTS: dict[Instruction, tuple[int, dict[str, Instruction]]] = {}
_VARIANT_FAMILIES = {"s": "With a scalar", "column": "Broadcast", "row": "Broadcast"}


def lanes_over(result: ir.Tile, operands: Sequence[Any], limit: int | None = None) -> int:
    """`lanes_for`, where scalars and single columns are broadcast."""
    wide = [x for x in operands if isinstance(x, ir.Tile) and x.shape[1] != 1]
    return lanes_for([result, *wide], result.shape[1], limit)


def lanes_of(op: ir.Op) -> int:
    result = op.result
    unrolls = result.dtype in op.instruction.long_in and math.prod(result.shape) >= _UNROLL_FROM
    return lanes_over(result, op.operands, _UNROLLED_LANES if unrolls else None)


def lower_elementwise(lowering: Lowering, op: ir.Op) -> Reg | None:
    assert op.instruction.compute
    compute, result = functools.partial(op.instruction.compute, op), op.result
    if isinstance(result, ir.Value):
        return compute(*map(lowering.reg, op.operands))
    lanes = lanes_of(op)
    with lowering.over(result.valid, lanes) as (row, column):
        operands = [lowering.read(x, row, column, lanes) for x in op.operands]
        if divides_integers(op):
            zeros = operands[1].equals(0) & lowering.valid_lanes(result, column, lanes)
            with lowering.code.when(zeros.any(), rarely=True):
                template = f"in row {{0}} of the tile, {ZERO_DIVISOR}"
                lowering.fail(op.place, "divide-by-zero", template, [row])
        lowering.write(result, row, column, compute(*operands))
    return None


def divides_integers(op: ir.Op) -> bool:
    return bool(op.result.dtype.is_integer) and op.instruction.divides


def entry(
    mnemonic: str,
    types: tuple[DType, ...],
    compute: Callable[..., Reg],
    fold: Callable[..., Any] | None = None,
    lower: Callable[[Lowering, ir.Op], Reg | None] = lower_elementwise,
    **fields: Any,
) -> Instruction:
    """An instruction whose elements are `compute(op, *operands)`, on the bits as they are."""
    return Instruction(
        mnemonic,
        Pipe.V,
        lower,
        types,
        ("aiv",),
        True,
        compute=compute,
        fold=fold,
        **fields,
    )


def arithmetic(
    mnemonic: str,
    types: tuple[DType, ...],
    formula: Callable[..., Reg],
    *spellings: Hashable,
    for_float16: Callable[..., Reg] | None = None,
    **fields: Any,
) -> Instruction:
    """An instruction on operands of one type. Its formula sees 16-bit floats as float32.

    `for_float16` is a cheaper formula, where that type's few digits allow one.
    """

    def compute(op: ir.Op, *operands: Reg) -> Reg:
        cheaper = operands[0].dtype is F16 and for_float16
        return numerics.in_float32(cheaper or formula, *operands)

    instruction = entry(mnemonic, types, compute, **fields)
    spelled(*spellings)(lambda b, *operands: build(b, instruction, operands))
    return instruction


def variants(base: Instruction, **mnemonics: str) -> None:
    """Add entries that differ from `base` in what `b` is: the keyword `s`, `column` or `row`."""
    assert base.form
    _, usage, meaning, bundle = base.form
    entries = {}
    for name, mnemonic in mnemonics.items():
        texts = (re.sub(r"\bb\b", name, text) for text in (usage, meaning))
        form = Form(_VARIANT_FAMILIES[name], next(texts), next(texts), bundle)
        entries[name] = dataclasses.replace(base, mnemonic=mnemonic, form=form)
    _VARIANTS[base] = re.findall(r"\b(?:mask|[a-d])\b", usage).index("b"), entries


def operand_kind(x: Any, shape: tuple[int, int]) -> str:
    """What an operand is to a result of this shape: "s", "column", "row", "one" or "tile"."""
    if not isinstance(x, ir.Tile):
        return "s"
    rows, columns = shape
    kinds = {(1, 1): "one", (1, columns): "row", (rows, 1): "column", shape: "tile"}
    return kinds[x.shape]


def _variant(
    base: Instruction, operands: Sequence[Any], shape: tuple[int, int]
) -> tuple[Instruction, Sequence[Any]]:
    """Where the chip has no mnemonic for this mix of operands, `base` broadcasts them itself."""
    if base not in _VARIANTS:
        return base, operands
    if base.commutes and operand_kind(operands[0], shape) != "tile":
        operands = operands[::-1]
    position, entries = _VARIANTS[base]
    return entries.get(operand_kind(operands[position], shape), base), operands


def build(b: Builder, instruction: Instruction, operands: Sequence[Any]) -> Any:
    dtype, weak = operand_type(b, instruction, operands)
    return emit(b, instruction, [adapted(b, x, dtype) for x in operands], dtype, weak)


def operand_type(
    b: Builder, instruction: Instruction, operands: Sequence[Any]
) -> tuple[DType, bool]:
    """The type that the operands are brought to, and whether it is weak."""
    tiles = [b.tile(x, "an operand that is not a number") for x in operands if not is_scalar(x)]
    if tiles:
        dtype, weak = tiles[0].dtype, False
        if other := next((tile for tile in tiles if tile.dtype is not dtype), None):
            raise b.error(
                f"the operands are {describe(tiles[0])} and {describe(other)}. The chip does not "
                "mix types: convert one with `pl.cast`."
            )
    else:
        dtype, weak = common_type(operands)
        if instruction.types == FLOATS and not dtype.is_float:
            dtype = F32
        elif dtype is BOOL and BOOL not in instruction.types:
            dtype = I64
    b.require_type(instruction, dtype)
    return dtype, weak


def adapted(b: Builder, x: Any, dtype: DType) -> Any:
    return x if isinstance(x, ir.Tile) else b.adapt(x, dtype)


def emit(
    b: Builder,
    instruction: Instruction,
    operands: Sequence[Any],
    dtype: DType,
    weak: bool = False,
    **options: Any,
) -> Any:
    """Emit with a result of this type: a scalar, or a tile if any operand is one."""
    tiles = [x for x in operands if isinstance(x, ir.Tile)]
    if not tiles:
        return b.emit(instruction, operands, ir.Value(dtype, weak), **options)
    (rows, valid_rows), (columns, valid_columns) = (_broadcast(b, tiles, axis) for axis in (0, 1))
    result = b.new_tile(dtype, (rows, columns), (valid_rows, valid_columns))
    return b.emit(*_variant(instruction, operands, result.shape), result, **options)


def _broadcast(b: Builder, tiles: list[ir.Tile], axis: int) -> tuple[int, ir.Index]:
    """The result's extent and valid extent."""
    extents = {tile.shape[axis] for tile in tiles} - {1}
    if len(extents) > 1:
        raise b.error(
            f"cannot combine {' and '.join(map(describe, tiles))}. Their shapes must be equal, "
            "except where one has a single row or column."
        )
    extent = extents.pop() if extents else 1
    valid = (b.add(0, t.valid[axis], 1 if t.shape[axis] == extent else extent) for t in tiles)
    return extent, functools.reduce(b.smaller, valid)
