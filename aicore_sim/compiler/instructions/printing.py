"""`pl.printf`. The kernel records the values; the format stays in GM for the host to apply."""

from collections.abc import Sequence
from typing import Any

from aicore_sim import abi, formats
from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe, is_scalar, type_of
from aicore_sim.compiler.element_types import F32, I64, UNSIGNED
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.table import Instruction, spelled
from aicore_sim.lang import Pipe
from runtime.limits import MAX_PRINT_VALUES


def record_print(lowering: Lowering, op: ir.Op, thread: Reg, values: Sequence[Reg]) -> None:
    code = lowering.code
    words = code.stack_space(8 * len(values))
    for number, value in enumerate(values):
        code.store(words + 8 * number, value.bits().to(I64))
    string, count = code.constant(op.options["offset"]), code.constant(len(values))
    lowering.service(abi.PRINT, string, thread, count, words)


def _lower_print(lowering: Lowering, op: ir.Op) -> None:
    record_print(lowering, op, lowering.reg(0), [lowering.reg(x) for x in op.operands])


PRINT = Instruction("print", Pipe.S, _lower_print)


@spelled(pl.printf)
def _printf(b: Builder, template: Any, values: tuple[Any, ...]) -> None:
    if not isinstance(template, str):
        raise b.error(f"a format must be a constant string, not {describe(template)}.")
    try:
        parts = formats.parse(template)
    except ValueError as error:
        raise b.error(
            f"`{error}` is not a conversion. Use %d, %i, %u, %x, %o, %c, %f, %e, %g, %s or %%, "
            "with a width and a precision of up to three digits."
        ) from None
    wanted = sum(not isinstance(part, str) for part in parts)
    if wanted != len(values):
        raise b.error(f"the format has {wanted} conversions, and is given {len(values)} values.")
    if wanted > MAX_PRINT_VALUES:
        raise b.error(f"one print takes at most {MAX_PRINT_VALUES} values, not {wanted}.")
    text, operands, given = "", [], iter(values)
    for part in parts:
        if isinstance(part, str):
            text += part.replace("%", "%%")
        elif part.letter == "s":
            constant = b.static(next(given), f"the value for `{part}`")
            text += (str(part) % (constant,)).replace("%", "%%")
        else:
            text += str(part)
            operands.append(_operand(b, part, next(given)))
    if "\0" in text:
        raise b.error("a format cannot hold a zero byte.")
    b.emit(PRINT, operands, string=b.fold(str.encode, text) + b"\0")


def _operand(b: Builder, conversion: formats.Conversion, x: Any) -> ir.Value:
    if not is_scalar(x):
        hint = " Print its elements one by one." * isinstance(x, ir.Tile | ir.View)
        raise b.error(f"`{conversion}` takes a number, not {describe(x)}.{hint}")
    if conversion.letter in formats.FLOATING:
        return b.convert(x, F32)
    if type_of(x).is_float:
        raise b.error(f"`{conversion}` takes an integer, not {describe(x)}. Use %f or %g.")
    if conversion.letter in formats.UNSIGNED:
        return b.convert(x, UNSIGNED[max(type_of(x).bits, 32)])
    return b.convert(x, I64)
