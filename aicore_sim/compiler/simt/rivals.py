"""Finds which accesses could race within a block, so that the others need no check.

Two accesses are *rivals* if they conflict and can follow the same barrier. Even rivals cannot race
if they share an index that differs between threads, as in `x[i] += 1`, or one that stays in a
row of the thread's own, as in `x[i * n + k] += 1` for `k` in `range(n)`.
"""

import collections
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from aicore_sim.compiler import ir
from aicore_sim.compiler.block_parts import stored_constant
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.phases import Phases, phases_of_accesses
from aicore_sim.compiler.simt.nodes import Array

_BARRIERS = ("syncthreads", "thread_sync_all")
_FIXED = ("argument", "extent", "block_position")
ARITHMETIC = {"TADD": operator.add, "TSUB": operator.sub, "TMUL": operator.mul}
_LARGEST_FORMULA = 32


class Formula(NamedTuple):
    """An int64 that is the same for a whole block, or that plus or minus a thread's position."""

    form: Hashable  # equal for equal formulas
    size: int = 1
    thread_axis: int | None = None
    step: ir.Value | None = None  # of a loop, which adds any multiple of it
    width: ir.Value | None = None  # of a row: it is multiplied by this, and less than this is added


def _last_barriers(op: ir.Op, last: Phases) -> Phases:
    return frozenset([op]) if op.instruction.mnemonic in _BARRIERS else last


def _effect(op: ir.Op) -> Hashable:
    """Two accesses with one effect do not conflict, unless it is "write"."""
    return stored_constant(op) or op.instruction.gm


class Rivals:
    def __init__(self, body: ir.Block) -> None:
        self._formulas: dict[ir.Value, Formula] = {}
        self._barriers = phases_of_accesses(body, None, _last_barriers)  # that each can follow
        self._is_recursive = len(body) > 1  # then nothing is known of barriers or of arrays
        ops = list(ir.operations(body))
        self._find_formulas(ops)
        self._find_loop_variables(ops)
        self._find_formulas(ops)
        # Unrolled code repeats itself, so like accesses are gathered.
        self._groups = {
            (op.view.tensor, _effect(op), barriers, frozenset(self._indices(op)))
            for op, barriers in self._barriers.items()
        }

    def of(self, op: ir.Op) -> tuple[list[ir.Tensor], list[Formula] | None]:
        """The other parameters with a rival; and the indices that it shares with all its rivals
        in its own tensor, or None if there is no rival there."""
        own, effect = op.view.tensor, _effect(op)
        if self._is_recursive and isinstance(own, Array):
            return [], []
        others, indices, is_rivalled = set(), self._indices(op), False
        for tensor, other_effect, barriers, forms in self._groups:
            together = self._is_recursive or not barriers.isdisjoint(self._barriers.get(op, ()))
            if not together or effect == other_effect != "write":
                continue
            if tensor is own:
                indices, is_rivalled = {key: x for key, x in indices.items() if key in forms}, True
            elif not isinstance(own, Array) and not isinstance(tensor, Array):
                others.add(tensor)
        return sorted(others, key=lambda x: x.slot), [*indices.values()] if is_rivalled else None

    def _indices(self, op: ir.Op) -> dict[Hashable, Formula]:
        formulas = enumerate(map(self._formula, op.view.first))
        return {(axis, x.form): x for axis, x in formulas if x and x.thread_axis is not None}

    def _formula(self, x: Any) -> Formula | None:
        number = x if isinstance(x, int) else x.constant
        return self._formulas.get(x) if number is None else Formula(number)

    def _find_formulas(self, ops: list[ir.Op]) -> None:
        for op in ops:
            name, result = op.instruction.mnemonic, op.result
            if not result or result.is_variable or result.dtype is not I64:
                continue
            if name in _FIXED or name == "thread_position":
                axis = None if name in _FIXED else op.options["axis"]
                self._formulas[result] = Formula((name, *op.options.items()), thread_axis=axis)
            elif name in ARITHMETIC:
                a, b = map(self._formula, op.operands)
                if name == "TADD" and (
                    row := self._row(*op.operands) or self._row(*op.operands[::-1])
                ):
                    self._formulas[result] = row
                if not a or not b or a.size + b.size > _LARGEST_FORMULA:
                    continue
                varying = [x for x in (a, b) if x.thread_axis is not None]
                if len(varying) <= (name != "TMUL"):
                    form, size = (name, a.form, b.form), a.size + b.size
                    self._formulas[result] = [*varying, a][0]._replace(form=form, size=size)

    def _row(self, start: ir.Value, counter: ir.Value) -> Formula | None:
        """For their sum, if that is `i * n + k`. Its form leaves out which `k`."""
        product = start.producer
        stop = None if counter.below is None else self._formula(counter.below)
        if not stop or not product or product.instruction.mnemonic != "TMUL":
            return None
        for number, width in (product.operands, product.operands[::-1]):
            i, n = self._formula(number), self._formula(width)
            if not i or not n or i.thread_axis is None or i.step or i.width:
                continue
            fits = isinstance(stop.form, int) and isinstance(n.form, int) and stop.form <= n.form
            if n.thread_axis is None and (fits or stop.form == n.form):
                return i._replace(form=("row", i.form, n.form), size=i.size + n.size, width=width)
        return None

    def _find_loop_variables(self, ops: list[ir.Op]) -> None:
        assigned = collections.defaultdict(list)
        for op in ops:
            if op.result and op.result.is_variable:
                assigned[op.result].append(op)
        for variable, assignments in assigned.items():
            if [op.instruction.mnemonic for op in assignments] != ["assign", "assign"]:
                continue
            first, following = (op.operands[0] for op in assignments)
            start, advance = self._formula(first), following.producer
            if advance and variable.counts_range and advance.instruction.mnemonic == "TSEL":
                advance = advance.operands[1].producer  # the other choice ends the loop
            if not start or start.thread_axis is None or start.step or start.width or not advance:
                continue
            if advance.instruction.mnemonic == "TADD" and advance.operands[0] is variable:
                step = self._formula(advance.operands[1])
                if step and step.thread_axis is None:
                    form = "loop", start.form, step.form
                    self._formulas[variable] = start._replace(form=form, step=advance.operands[1])
