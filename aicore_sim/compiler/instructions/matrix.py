"""The cube core's matrix products, and the moves that prepare and finish them."""

import math
import operator
from typing import Any, NamedTuple

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import (
    BF16,
    F16,
    F32,
    FLOAT8S,
    FLOATS,
    I8,
    I32,
    U8,
    U32,
    U64,
    DType,
)
from aicore_sim.compiler.instructions.movement import fill, moved
from aicore_sim.compiler.instructions.operands import (
    require_all_valid,
    result_type,
    tiles_for,
    within,
)
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

_MAX_EXTENT = 4095
MX_GROUP = 32


def _power_of_two(exponent: Reg) -> Reg:
    """An e8m0 scale as float32: 2 to the power of the byte less 127, or NaN for 255."""
    bits = exponent.equals(0).select(1 << 22, exponent.to(U32) << 23)
    return exponent.equals(255).select(math.nan, bits.view(F32))


def _lower_matmul(lowering: Lowering, op: ir.Op) -> None:
    """Keeps a block of sums in the host's registers while it runs down a panel of `right`."""
    code, result, wide = lowering.code, op.result, op.result.dtype
    left, right, *others = op.operands
    scales = [tile for tile in others if tile.dtype is U8]
    addend = others[len(scales) :]
    if addend and addend[0].storage.memory != "L0C":  # a bias, whose row is padded less
        bias, addend = addend[0], [lowering.scratch_tile(addend[0], abi.SCRATCH_BYTES // 4)]
        lowering.copy_block(addend[0], bias, bias.valid)
    height, width = (8, 32) if "avx512f" in code.module.features else (4, 16)
    # Rows past the last are padding of the fractal, so a whole block may always be written.
    height = min(height, max(result.shape[0], 1))
    height = 1 << (height - 1).bit_length()
    lanes = lanes_for([result], result.shape[1], width)
    depth, panel = lowering.reg(left.valid[1]), lowering.core_field("scratch")

    factors, pitch = lowering.home(left.storage)[0], left.storage.pitch
    if left.dtype is not wide:
        factors, pitch = panel + abi.SCRATCH_BYTES // 2, pitch * wide.size // left.dtype.size
        run = lanes_for([left], left.shape[1], 16)
        with lowering.over(left.valid, run) as (row, column):
            values = numerics.convert(lowering.read(left, row, column, run), wide)
            if scales:
                values *= _power_of_two(lowering.read(scales[0], row, column / MX_GROUP, 1))
            code.store(factors + row * pitch + column * wide.size, values)

    def add_product(total: Reg, x: Reg, y: Reg) -> Reg:
        return y.intrinsic("fmuladd", x, total) if wide is F32 else total + x * y

    with code.loop(lowering.reg(result.valid[1]), lanes) as column:
        with code.loop(depth) as k:  # packed, the panel stays in the host's first-level cache
            values = code.load(lowering.address(right, k, column), right.dtype, lanes)
            values = numerics.convert(values, wide)
            if scales:
                values *= _power_of_two(lowering.read(scales[1], k / MX_GROUP, column, lanes))
            code.store(panel + k * (lanes * wide.size), values)
        with code.loop(lowering.reg(result.valid[0]), height) as top:
            zero = code.constant(0, wide, lanes)
            sums = [
                code.variable(lowering.read(addend[0], top + i, column, lanes) if addend else zero)
                for i in range(height)
            ]
            with code.loop(depth) as k:
                values = code.load(panel + k * (lanes * wide.size), wide, lanes)
                first = factors + top * pitch + k * wide.size
                for i, total in enumerate(sums):
                    total.set(add_product(total.get(), code.load(first + i * pitch, wide), values))
            for i, total in enumerate(sums):
                lowering.write(result, top + i, column, total.get())


def _lower_requantize(lowering: Lowering, op: ir.Op) -> None:
    result = op.result
    lanes = lanes_for([result, *op.operands], result.shape[1])
    with lowering.over(result.valid, lanes) as (row, column):
        product, scale = (lowering.read(x, row, column, lanes) for x in op.operands)
        scaled = numerics.convert(product.to(F32) * scale, result.dtype, "rint", saturate=True)
        lowering.write(result, row, column, scaled)


def _lower_img2col(lowering: Lowering, op: ir.Op) -> None:
    code, (image,), result = lowering.code, op.operands, op.result
    down, across = axes = op.options["axes"]
    fill(lowering, result, ir.Value(result.dtype, constant=0))
    run = lowering.reg(image.shape[1] * image.dtype.size)
    with (
        lowering.over((down.places, across.places), 1) as place,
        lowering.over((down.kernel, across.kernel), 1) as tap,
    ):
        y, x = (
            p * axis.stride + t * axis.dilation - axis.padding
            for p, t, axis in zip(place, tap, axes, strict=True)
        )
        with code.when((y.to(U64) < down.size) & (x.to(U64) < across.size)):
            column = (tap[0] * across.kernel + tap[1]) * image.shape[1]
            target = lowering.address(result, place[0] * across.places + place[1], column)
            code.copy_bytes(target, lowering.address(image, y * across.size + x), run)


def _products(suffix: str, usage: str, meaning: str, types: tuple[DType, ...]) -> list[Instruction]:
    """The entry for any number of rows, and the entry for one."""
    forms = {
        "TMATMUL": Form("Matrix", usage, meaning),
        "TGEMV": Form("Matrix", usage, f"TMATMUL{suffix}, where left is one row"),
    }
    return [
        Instruction(
            stem + suffix, Pipe.M, _lower_matmul, types, ("aic",), suffix == "_ACC", form=form
        )
        for stem, form in forms.items()
    ]


_TYPES = (*FLOATS, *FLOAT8S, I8)
_PLAIN = _products("", "pl.matmul(left, right)", "the product: float32, or int32 from int8", _TYPES)
_ACC = _products("_ACC", "pl.matmul(left, right, acc=acc)", "the product plus acc", _TYPES)
_BIAS = _products("_BIAS", "pl.matmul(left, right, bias=bias)", "the product plus one row", _TYPES)
_MX = _products(
    "_MX",
    "pl.matmul_mx(left, right, left_scale, right_scale)",
    "the product, with a scale for every 32 elements",
    FLOAT8S,
)
TMOV_FP = Instruction(
    "TMOV_FP",
    Pipe.FIX,
    _lower_requantize,
    (F32, I32),
    ("aic",),
    form=Form(
        "Movement",
        "pl.requantize(acc, scales, dtype)",
        "a product, scaled by column and narrowed",
        False,
    ),
)
TIMG2COL = Instruction(
    "TIMG2COL",
    Pipe.MTE1,
    _lower_img2col,
    _TYPES,
    ("aic",),
    form=Form(
        "Movement", "pl.img2col(a, image, kernel)", "a convolution's patches, one a row", False
    ),
)


def _require_valid(b: Builder, tile: ir.Tile, needed: tuple[ir.Index, ir.Index], what: str) -> None:
    template = f"{what} must be valid in {{}}x{{}}, and is valid in {{}}x{{}}."
    b.check_valid(within(b, needed, tile.valid), template, *needed, *tile.valid)


def _shaped(b: Builder, x: Any, what: str, dtype: DType, shape: tuple[int, int]) -> ir.Tile:
    tile = b.tile(x, what)
    if (tile.dtype, tile.shape) != (dtype, shape):
        raise b.error(f"{what} must be a {shape[0]}x{shape[1]} {dtype} tile, not {describe(x)}.")
    return tile


def _per_column(
    b: Builder, x: Any, what: str, dtype: DType, product: ir.Tile, room: int
) -> ir.Tile:
    """A row of biases or scales, which has to fit the chip's small table for them."""
    tile = _shaped(b, x, what, dtype, (1, product.shape[1]))
    if tile.storage.row_bytes > room:
        raise b.error(
            f"{what} has {tile.shape[1]} columns, and {b.settings.chip.name} has room for "
            f"{room // dtype.size}. Work in narrower tiles."
        )
    _require_valid(b, tile, (1, product.valid[1]), what)
    return tile


def _factors(b: Builder, x: Any, y: Any, instruction: Instruction) -> tuple[list[ir.Tile], ir.Tile]:
    """The operands of a product, in L0, and its result."""
    left, right = (b.tile(operand, "an operand of `pl.matmul`") for operand in (x, y))
    b.require_type(instruction, left.dtype)
    alike = left.dtype is right.dtype or (left.dtype in FLOAT8S and right.dtype in FLOAT8S)
    if not alike or left.shape[1] != right.shape[0]:
        raise b.error(
            f"cannot multiply {describe(left)} by {describe(right)}. They must have one type, and "
            "the first as many columns as the second has rows."
        )
    if max(*left.shape, *right.shape) > _MAX_EXTENT:
        raise b.error(f"the operands of `pl.matmul` have at most {_MAX_EXTENT} rows and columns.")
    b.check_valid(
        b.apply(operator.le, left.valid[1], right.valid[0]),
        "the left operand has {} valid columns, but the right has only {} valid rows. "
        "Load both with the same `valid`, or with `pad=0`.",
        left.valid[1],
        right.valid[0],
    )
    dtype = I32 if left.dtype is I8 else F32
    shape, valid = (left.shape[0], right.shape[1]), (left.valid[0], right.valid[1])
    return [moved(b, left, "L0A"), moved(b, right, "L0B")], b.new_tile(dtype, shape, valid, "L0C")


def _emit_product(
    b: Builder, entries: list[Instruction], operands: list[ir.Tile], result: ir.Tile, acc: Any
) -> Any:
    if acc is not None:
        addend = _shaped(b, acc, "`acc`", result.dtype, result.shape)
        rows, columns = map(b.smaller, result.valid, addend.valid)
        operands, result = (
            [*operands, moved(b, addend, "L0C")],
            ir.Tile(result.storage, (rows, columns)),
        )
    return b.emit(entries[result.shape[0] == 1], operands, result)


@spelled(pl.matmul, operator.matmul)
def _matmul(b: Builder, x: Any, y: Any, acc: Any = None, bias: Any = None) -> Any:
    operands, result = _factors(b, x, y, _PLAIN[0])
    if bias is None:
        return _emit_product(b, _PLAIN if acc is None else _ACC, operands, result, acc)
    if acc is not None:
        raise b.error("a product takes `acc` or `bias`. Give the bias to the first of a sum.")
    row = _per_column(b, bias, "`bias`", result.dtype, result, b.settings.chip.bias_bytes)
    return _emit_product(b, _BIAS, [*operands, row], result, None)


@spelled(pl.matmul_mx)
def _matmul_mx(b: Builder, x: Any, y: Any, x_scale: Any, y_scale: Any, acc: Any) -> Any:
    (left, right), result = _factors(b, x, y, _MX[0])
    groups, rest = divmod(left.shape[1], MX_GROUP)
    if rest:
        raise b.error(f"{describe(left)} does not have whole groups of {MX_GROUP} columns.")
    used = b.apply(operator.floordiv, b.add(left.valid[1], MX_GROUP - 1), MX_GROUP)
    down = _shaped(b, x_scale, "`a_scale`", U8, (left.shape[0], groups))
    across = _shaped(b, y_scale, "`b_scale`", U8, (groups, right.shape[1]))
    _require_valid(b, down, (left.valid[0], used), "`a_scale`")
    _require_valid(b, across, (used, right.valid[1]), "`b_scale`")
    return _emit_product(b, _MX, [left, right, down, across], result, acc)


@spelled(pl.requantize)
def _requantize(b: Builder, x: Any, scale: Any, dtype: Any) -> Any:
    product = b.tile(x, "what `pl.requantize` narrows")
    if product.storage.memory != "L0C":
        raise b.error("`pl.requantize` takes the result of `pl.matmul`, on a cube core.")
    row = _per_column(b, scale, "`scale`", F32, product, b.settings.chip.scaling_bytes)
    target = result_type(b, TMOV_FP, dtype, (I8, U8, F16, BF16, *FLOAT8S))
    return b.emit(TMOV_FP, [product, row], b.new_tile(target, product.shape, product.valid))


class _ImageAxis(NamedTuple):
    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def places(self) -> int:
        span = (self.kernel - 1) * self.dilation + 1
        return (self.size + 2 * self.padding - span) // self.stride + 1


@spelled(pl.img2col)
def _img2col(b: Builder, x: Any, *geometry: Any) -> Any:
    [image] = tiles_for(b, TIMG2COL, x)
    pairs = (b.tile_shape(each if isinstance(each, tuple) else (each, each)) for each in geometry)
    down, across = axes = tuple(map(_ImageAxis, *pairs))
    if any(min(axis.kernel, axis.stride, axis.dilation) < 1 or axis.places < 1 for axis in axes):
        raise b.error("`kernel`, `stride` and `dilation` must be positive, and fit the image.")
    if down.size * across.size != image.shape[0]:
        raise b.error(
            f"{describe(image)} lacks a row for each of {down.size}x{across.size} pixels."
        )
    require_all_valid(b, image, "pl.img2col")
    shape = down.places * across.places, down.kernel * across.kernel * image.shape[1]
    result = b.new_tile(image.dtype, b.tile_shape(shape), memory="L0A")
    return b.emit(TIMG2COL, [image], result, axes=axes)
