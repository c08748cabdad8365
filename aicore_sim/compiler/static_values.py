"""Finds the compile-time value of a scalar that was emitted as run-time code.

A tensor's extent is an ordinary run-time value until a tile's shape depends on it. Sums and
products are expanded first, so the length of `x[i * n : (i + 1) * n]` is `n`, whatever `i` is.
"""

import collections
import math
from collections.abc import Hashable
from typing import Any

from aicore_sim.compiler import ir

# The coefficient of each product of unknowns. An unknown is its number in `_Evaluation.unknowns`.
Polynomial = dict[tuple[int, ...], int]
_MAX_TERMS = 64


class _NotStatic(Exception):
    pass


def evaluate(value: ir.Value) -> float | None:
    """The value, if it follows from constants and extents. Those extents become fixed."""
    # An integer, such as a tile's width, must be what the running kernel takes it to be. A float
    # only goes to functions such as `math.ceil`, whose results are constants, and keeps its digits.
    evaluation = _Evaluation(rounds=not value.dtype.is_float)
    try:
        number = evaluation.number(value)
    except (_NotStatic, ArithmeticError, ValueError):
        return None
    for tensor, axis in evaluation.extents:
        tensor.fixed_axes.add(axis)
    return number


class _Evaluation:
    def __init__(self, rounds: bool) -> None:
        self._rounds = rounds
        self.extents: list[tuple[ir.Tensor, int]] = []
        self.unknowns: list[ir.Value] = []
        self._by_structure: dict[Hashable, int] = {}
        self._polynomials: dict[ir.Value, Polynomial] = {}
        self._numbers: dict[ir.Value, Any] = {}

    def number(self, value: ir.Value) -> Any:
        if value.dtype.is_float and self._rounds:
            return float(value.dtype.nearest(self._computed(value)))
        if not value.dtype.is_integer:
            return self._computed(value)
        total = sum(
            coefficient * math.prod(self._computed(self.unknowns[factor]) for factor in factors)
            for factors, coefficient in self._expand(value).items()
        )
        return value.dtype.wrap(total)

    def _computed(self, value: ir.Value) -> Any:
        op = value.producer
        if value.constant is not None:
            return value.constant
        if op and op.instruction.mnemonic == "extent":
            tensor, axis = op.options["tensor"], op.options["axis"]
            self.extents.append((tensor, axis))
            return tensor.sample_shape[axis]
        if not op or not op.instruction.fold or "saturate" in op.options:
            raise _NotStatic
        if value not in self._numbers:
            result = op.instruction.fold(*map(self.number, op.operands), **op.options)
            if not value.dtype.is_float:
                result = value.dtype.wrap(int(result)) if value.dtype.is_integer else bool(result)
            self._numbers[value] = result
        return self._numbers[value]

    def _expand(self, value: ir.Value) -> Polynomial:
        if value not in self._polynomials:
            terms = self._terms(value)
            self._polynomials[value] = {factors: k for factors, k in terms.items() if k}
        return self._polynomials[value]

    def _terms(self, value: ir.Value) -> Polynomial:
        op = value.producer
        if not value.dtype.is_integer:
            return self._unknown(value, value)
        if value.constant is not None:
            return {(): int(value.constant)}
        if op is None:
            return self._unknown(value, value)
        name = op.instruction.mnemonic
        if name == "TCVT" and op.operands[0].dtype.is_integer and not op.options:
            source = op.operands[0].dtype
            if value.dtype.holds(source.lowest) and value.dtype.holds(source.highest):
                return self._expand(op.operands[0])
        if name not in ("TADD", "TSUB", "TMUL"):
            return self._unknown(value, self._structure(op))
        a, b = map(self._expand, op.operands)
        if len(a) * len(b) > _MAX_TERMS or any(len(factors) > _MAX_TERMS for factors in a | b):
            return self._unknown(value, value)
        terms: Polynomial = collections.defaultdict(int, {} if name == "TMUL" else a)
        for factors, coefficient in b.items():
            if name == "TMUL":
                for others, scale in a.items():
                    terms[tuple(sorted(factors + others))] += coefficient * scale
            else:
                terms[factors] += coefficient if name == "TADD" else -coefficient
        return terms

    def _structure(self, op: ir.Op) -> Hashable:
        """Equal for two spellings of the same expression."""
        if op.instruction.gm and op.view.tensor.direction == "in":
            return op.view.tensor, *map(self._key, op.view.first)
        if op.instruction.fold or op.instruction.mnemonic == "position":
            operands = map(self._key, op.operands)
            return op.instruction, op.result.dtype, *op.options.items(), *operands
        return op

    def _key(self, x: ir.Index) -> Hashable:
        return x if isinstance(x, int) else frozenset(self._expand(x).items())

    def _unknown(self, value: ir.Value, structure: Hashable) -> Polynomial:
        if structure not in self._by_structure:
            self._by_structure[structure] = len(self.unknowns)
            self.unknowns.append(value)
        return {(self._by_structure[structure],): 1}
