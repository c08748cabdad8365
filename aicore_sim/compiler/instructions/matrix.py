"""The cube core's matrix product."""

import operator
from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir, numerics
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import F32, FLOATS, I8, I32
from aicore_sim.compiler.instructions.movement import moved
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, lanes_for
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe

_MAX_EXTENT = 4095


def _lower_matmul(lowering: Lowering, op: ir.Op) -> None:
    """Keeps a block of sums in the host's registers while it runs down a panel of `right`."""
    code, result, wide = lowering.code, op.result, op.result.dtype
    left, right, *addend = op.operands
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
            code.store(factors + row * pitch + column * wide.size, values)

    def add_product(total: Reg, x: Reg, y: Reg) -> Reg:
        return y.intrinsic("fmuladd", x, total) if wide is F32 else total + x * y

    with code.loop(lowering.reg(result.valid[1]), lanes) as column:
        with code.loop(depth) as k:  # packed, the panel stays in the host's first-level cache
            values = code.load(lowering.address(right, k, column), right.dtype, lanes)
            code.store(panel + k * (lanes * wide.size), numerics.convert(values, wide))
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


TMATMUL = Instruction("TMATMUL", Pipe.M, _lower_matmul, (*FLOATS, I8), ("aic",))
TMATMUL_ACC = Instruction("TMATMUL_ACC", Pipe.M, _lower_matmul, TMATMUL.types, ("aic",), True)


@spelled(pl.matmul, operator.matmul)
def _matmul(b: Builder, x: Any, y: Any, acc: Any = None) -> Any:
    left, right = (b.tile(operand, "an operand of `pl.matmul`") for operand in (x, y))
    b.require_type(TMATMUL, left.dtype)
    if left.dtype is not right.dtype or left.shape[1] != right.shape[0]:
        raise b.error(
            f"cannot multiply {describe(left)} by {describe(right)}. They must have one type, and "
            "the first as many columns as the second has rows."
        )
    if max(*left.shape, *right.shape) > _MAX_EXTENT:
        raise b.error(f"the operands of `pl.matmul` have at most {_MAX_EXTENT} rows and columns.")
    b.check(
        b.apply(operator.le, left.valid[1], right.valid[0]),
        "out-of-bounds",
        "the left operand has {} valid columns, but the right has only {} valid rows. "
        "Load both with the same `valid`, or with `pad=0`.",
        left.valid[1],
        right.valid[0],
    )
    dtype = I32 if left.dtype is I8 else F32
    shape, valid = (left.shape[0], right.shape[1]), (left.valid[0], right.valid[1])
    operands = [moved(b, left, "L0A"), moved(b, right, "L0B")]
    if acc is None:
        return b.emit(TMATMUL, operands, b.new_tile(dtype, shape, valid, "L0C"))
    addend = b.tile(acc, "`acc`")
    if (addend.dtype, addend.shape) != (dtype, shape):
        raise b.error(f"`acc` must be a {shape[0]}x{shape[1]} {dtype} tile, not {describe(acc)}.")
    operands.append(moved(b, addend, "L0C"))
    valid = b.smaller(valid[0], addend.valid[0]), b.smaller(valid[1], addend.valid[1])
    return b.emit(TMATMUL_ACC, operands, b.new_tile(dtype, shape, valid, "L0C"))
