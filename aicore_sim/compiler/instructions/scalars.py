"""Steps of scalar code that are not arithmetic, and Python's conversions."""

from typing import Any

from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import F32, I64
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe


def _lower_assign(lowering: Lowering, op: ir.Op) -> None:
    lowering.assign(op.result, lowering.reg(op.operands[0]))


def _lower_check(lowering: Lowering, op: ir.Op) -> None:
    holds, *values = map(lowering.reg, op.operands)
    with lowering.code.when(~holds, rarely=True):
        lowering.fail(op.place, op.options["kind"], op.options["template"], values)


Instruction("assign", Pipe.S, _lower_assign)
Instruction("check", Pipe.S, _lower_check)


@spelled(int)
def _int(b: Builder, x: Any) -> ir.Value:
    return b.convert(x, I64, weak=True)


@spelled(float)
def _float(b: Builder, x: Any) -> ir.Value:
    return b.convert(x, F32, weak=True)


@spelled(bool)
def _bool(b: Builder, x: Any) -> Any:
    return b.truth(x)


@spelled(len)
def _len(b: Builder, x: Any) -> ir.Index:
    if isinstance(x, tuple):
        return len(x)
    if not isinstance(x, ir.Tile | ir.View):
        raise b.error(f"{describe(x)} has no length.")
    return x.shape[0]
