"""Joins elementwise operations into one loop, where nothing else reads the tile between them.

This only saves the host time. Each step still rounds to its own type, and the tiles between them
have already been counted against the chip's memory.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

from aicore_sim.compiler import ir
from aicore_sim.compiler.broadcasting import divides_integers, entry
from aicore_sim.compiler.element_types import EVERY_TYPE
from aicore_sim.compiler.forwarding import leaves_gm_alone
from aicore_sim.compiler.llvm_text import Function, Module, Reg

# In LLVM's instructions. The processor overlaps the turns of a short loop, and not a long one's.
_LONGEST = 24
_FURTHEST = 64  # operations, from a tile's producer to its reader


def _compute(op: ir.Op, *operands: Reg) -> Reg:
    known = dict(zip(map(_key, op.operands), operands, strict=True))
    for step in _steps(op):
        given = (known[_key(x)] for x in step.operands)
        assert step.instruction.compute
        known[step.writes] = step.instruction.compute(step, *given)
    return known[op.writes]


JOINED = entry("joined", EVERY_TYPE, _compute)


def _key(operand: Any) -> Any:
    return operand.storage if isinstance(operand, ir.Tile) else operand


def _steps(op: ir.Op) -> list[ir.Op]:
    return op.options["steps"] if op.instruction is JOINED else [op]


def _length(op: ir.Op, features: frozenset[str]) -> int:
    code = Function(Module(features), "trial", 0)
    assert op.instruction.compute
    op.instruction.compute(op, *(Reg(code, x.dtype, 1, "%operand") for x in op.operands))
    return code.text().count(" = ")


def join_loops(program: ir.Program, features: frozenset[str]) -> None:
    """Once its tiles have addresses. Checks need every operation's own result."""
    if program.checks:
        return
    readers = collections.Counter(x for op in ir.operations(program.body) for x in set(op.reads))
    length_of_step = functools.cache(functools.partial(_length, features=features))

    def length(op: ir.Op) -> int:
        return sum(map(length_of_step, _steps(op)))

    for block in ir.blocks(program.body):
        kept: ir.Block = []
        for node in block:
            while isinstance(node, ir.Op) and (producer := _to_join(node, kept, readers, length)):
                kept.remove(producer)
                node = _joined(producer, node)
            kept.append(node)
        block[:] = kept


def _joined(producer: ir.Op, reader: ir.Op) -> ir.Op:
    operands = (*producer.operands, *(x for x in reader.operands if _key(x) is not producer.writes))
    options = {"steps": _steps(producer) + _steps(reader)}
    return ir.Op(JOINED, operands, reader.result, reader.pipe, reader.place, options)


def _to_join(
    reader: ir.Op,
    earlier: ir.Block,
    readers: collections.Counter[ir.Storage],
    length: Callable[[ir.Op], int],
) -> ir.Op | None:
    """A producer that can wait until the reader runs, and whose operands are then still there."""
    if not _is_plain(reader):
        return None
    written: list[ir.Storage] = []
    for op in reversed(earlier[-_FURTHEST:]):
        if not isinstance(op, ir.Op) or not leaves_gm_alone(op):
            return None
        if (
            op.writes in reader.reads
            and _is_plain(op)
            and readers[op.result.storage] == 1
            and op.result.shape == reader.result.shape
            and not any(_overlap(x, y) for x in op.reads for y in written)
            and all(_may_replace(reader.result.storage, x) for x in op.reads)
            and length(op) + length(reader) <= _LONGEST
        ):
            return op
        written += filter(None, [op.writes])
    return None


def _is_plain(op: ir.Op) -> bool:
    if not op.instruction.compute or not op.writes or divides_integers(op):
        return False
    return not any(isinstance(tile, ir.Window) for tile in (*op.reads, op.writes))


def _overlap(a: ir.Storage, b: ir.Storage) -> bool:
    return a.address < b.address + b.nbytes and b.address < a.address + a.nbytes


def _may_replace(result: ir.Storage, operand: ir.Storage) -> bool:
    exactly = (result.address, result.layout) == (operand.address, operand.layout)
    return exactly or not _overlap(result, operand)
