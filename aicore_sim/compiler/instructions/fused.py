"""Elementwise instructions of several steps, and those that change type on the way.

The steps on 16-bit floats are taken in float32, and only the result is rounded.
"""

import operator
from collections.abc import Callable
from typing import Any

from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.broadcasting import (
    adapted,
    arithmetic,
    build,
    emit,
    entry,
    operand_kind,
    operand_type,
    variants,
)
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import (
    BF16,
    F16,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    NUMBERS,
    U8,
    DType,
)
from aicore_sim.compiler.instructions.elementwise import TEXP, TSUB, relu
from aicore_sim.compiler.instructions.operands import result_type
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.table import Form, Instruction, spelled

_NARROWER = {F32: (F16, BF16), F16: (I8,), I16: (I8,)}


def _fused(
    mnemonic: str, usage: str, meaning: str, formula: Callable[..., Reg], types: Any = NUMBERS
) -> Instruction:
    spelling = getattr(pl, usage[len("pl.") : usage.index("(")])
    return arithmetic(mnemonic, types, formula, spelling, form=Form("Fused", usage, meaning))


variants(_fused("TADDC", "pl.add_add(a, b, c)", "a + b + c", lambda a, b, c: a + b + c), s="TADDSC")
variants(_fused("TSUBC", "pl.sub_add(a, b, c)", "a - b + c", lambda a, b, c: a - b + c), s="TSUBSC")
_fused("TAXPY", "pl.axpy(s, a, d)", "s · a + d", lambda s, a, d: s * a + d)
_fused("TMULADDDST", "pl.mul_add(a, b, d)", "a · b + d", lambda a, b, d: a * b + d)
_fused("TFUSEDMULADD", "pl.scale_add(d, a, b)", "d · a + b", lambda d, a, b: d * a + b)
_fused(
    "TFUSEDMULADDRELU",
    "pl.scale_add_relu(d, a, b)",
    "ReLU of d · a + b",
    lambda d, a, b: relu(d * a + b),
)
_fused("TSUBRELU", "pl.sub_relu(a, b)", "ReLU of a - b", lambda a, b: relu(a - b))
_fused(
    "TFMA",
    "pl.fma(a, b, c)",
    "a · b + c, with the product not rounded",
    lambda a, b, c: a.intrinsic("fmuladd", b, c),
    FLOATS,
)


def _relu_cast(mnemonic: str, spelling: Callable[..., Any], step: Any, meaning: str) -> None:
    def compute(op: ir.Op, x: Reg, y: Reg) -> Reg:
        x, y = (numerics.convert(each, F32) for each in (x, y))
        return numerics.convert(relu(step(x, y)), op.result.dtype, "rint", saturate=True)

    form = Form("Fused", f"pl.{spelling.__name__}(a, b, dtype)", meaning)
    instruction = entry(mnemonic, tuple(_NARROWER), compute, form=form)

    @spelled(spelling)
    def build_narrowed(b: Builder, x: Any, y: Any, dtype: Any) -> Any:
        source, _ = operand_type(b, instruction, [x, y])
        target = result_type(b, instruction, dtype, _NARROWER[source])
        return emit(b, instruction, [adapted(b, each, source) for each in (x, y)], target)


_relu_cast("TADDRELUCONV", pl.add_relu_cast, operator.add, "ReLU of a + b, narrowed")
_relu_cast("TSUBRELUCONV", pl.sub_relu_cast, operator.sub, "ReLU of a - b, narrowed")


def _exp_difference(mnemonic: str, kind: str) -> Instruction:
    form = Form("Broadcast", f"pl.exp_diff(a, {kind})", f"e to the power a - {kind}")
    return arithmetic(mnemonic, FLOATS, lambda x, y: numerics.exp(x - y), form=form)


_EXP_DIFFERENCES = {
    "column": _exp_difference("TROWEXPANDEXPDIF", "column"),
    "row": _exp_difference("TCOLEXPANDEXPDIF", "row"),
}


@spelled(pl.exp_diff)
def _exp_diff(b: Builder, x: Any, y: Any) -> Any:
    rows, columns = shape = b.tile(x, "the first argument of `pl.exp_diff`").shape
    fits = isinstance(y, ir.Tile) and y.shape in ((rows, 1), (1, columns))
    if fits and (instruction := _EXP_DIFFERENCES.get(operand_kind(y, shape))):
        return build(b, instruction, [x, y])
    return build(b, TEXP, [build(b, TSUB, [x, y])])


def _add_dequantize_relu(op: ir.Op, x: Reg, y: Reg, scale: Reg) -> Reg:
    return numerics.convert(relu((x + y).to(F32) * scale), F16, saturate=True)


def _quantize(op: ir.Op, x: Reg, scale: Reg, offset: Reg) -> Reg:
    whole = numerics.round_to_whole(numerics.widen(x) / scale, "rint")
    return numerics.convert(whole + offset, op.result.dtype, saturate=True)


TADDDEQRELU = entry(
    "TADDDEQRELU",
    (I32,),
    _add_dequantize_relu,
    form=Form(
        "Fused", "pl.add_dequantize_relu(a, b, scale)", "ReLU of (a + b) · scale, as float16"
    ),
)
TQUANT = entry(
    "TQUANT",
    FLOATS,
    _quantize,
    form=Form(
        "Quantisation",
        "pl.quantize(a, scale, offset, dtype)",
        "a / scale, rounded, plus offset, clamped to int8 or uint8",
    ),
)
TDEQUANT = entry(
    "TDEQUANT",
    (I8, U8, I16),
    lambda _, x, scale, offset: (x.to(F32) - offset) * scale,
    form=Form(
        "Quantisation", "pl.dequantize(a, scale, offset)", "(a - offset) · scale, as float32"
    ),
)


def _scaled(
    b: Builder, instruction: Instruction, data: list[Any], factors: list[Any], dtype: DType
) -> Any:
    """Emit with scales and offsets, which are float32 whatever the data is."""
    source, _ = operand_type(b, instruction, data)
    for factor in factors:
        if not isinstance(factor, ir.Tile):
            b.scalar(factor, "a scale or offset that is not a tile")
        elif factor.dtype is not F32:
            raise b.error(f"scales and offsets are float32, and this is {describe(factor)}.")
    operands = [*(adapted(b, x, source) for x in data), *(adapted(b, x, F32) for x in factors)]
    return emit(b, instruction, operands, dtype)


@spelled(pl.add_dequantize_relu)
def _build_add_dequantize_relu(b: Builder, x: Any, y: Any, scale: Any) -> Any:
    return _scaled(b, TADDDEQRELU, [x, y], [scale], F16)


@spelled(pl.quantize)
def _build_quantize(b: Builder, x: Any, scale: Any, offset: Any, dtype: Any) -> Any:
    return _scaled(b, TQUANT, [x], [scale, offset], result_type(b, TQUANT, dtype, (I8, U8)))


@spelled(pl.dequantize)
def _build_dequantize(b: Builder, x: Any, scale: Any, offset: Any) -> Any:
    return _scaled(b, TDEQUANT, [x], [scale, offset], F32)
