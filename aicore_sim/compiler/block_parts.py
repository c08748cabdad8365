"""Finds the tensors on which a kernel's blocks cannot race, so that they need no log.

Between two barriers, the blocks must either all read the tensor, or each keep to its own part:
an index of the form `owner * size + k`, where `k` stays within a range of `size`. An *owner* is a
number that no two blocks have: the block's index, or the counter of a loop that starts there and
steps by the number of blocks. Its quotient on one axis and remainder on another do as well.

A SIMT grid has three axes. Each is proven alone, with the other positions anywhere in their range.
The cores of a MIX block must also keep to different ranges of `k`, or of a fixed index.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import I64
from aicore_sim.compiler.phases import Phases, phases_of_accesses
from runtime.limits import MAX_TENSORS

# Barriers pair up by their count, not by their line. Counting round this many tells apart the
# phases of any loop with up to four of them, or six.
_PHASES = 12
_ALL_SLOTS = (1 << MAX_TENSORS) - 1
_MOST_TERMS, _LARGEST_FACTOR = 16, 1 << 31  # so that products neither grow nor wrap round
_TRANSFERS = ("TLOAD", "TSTORE", "TSTORE_ATOMIC")  # whose view is no larger than their tile
_COUNTS = {"block_idx": "grid_dim", "thread_idx": "block_dim"}
_DIVISIONS = {"floor_divide": "quotient", "TREM": "remainder"}


class _Sum(NamedTuple):
    """A polynomial. Each term is a sorted tuple of unknowns, and a factor."""

    terms: frozenset[tuple[tuple[int, ...], int]]

    @staticmethod
    def of(terms: Iterable[tuple[tuple[int, ...], int]]) -> "_Sum":
        factors = collections.Counter[tuple[int, ...]]()
        for unknowns, factor in terms:
            factors[unknowns] += factor
        return _Sum(frozenset(term for term in factors.items() if term[1]))

    def plus(self, other: "_Sum", times: int = 1) -> "_Sum":
        return _Sum.of([*self.terms, *((x, factor * times) for x, factor in other.terms)])

    def times(self, other: "_Sum") -> "_Sum":
        return _Sum.of((tuple(sorted(x + y)), m * n) for x, m in self.terms for y, n in other.terms)

    @property
    def constant(self) -> int | None:
        return None if any(x for x, _ in self.terms) else sum(n for _, n in self.terms)


def _number(n: int) -> _Sum:
    return _Sum.of([((), n)])


class _Bounds(NamedTuple):
    low: _Sum
    high: _Sum


class _Share(NamedTuple):
    """An unknown that differs between blocks. All others are the same for the whole task."""

    role: str  # "owner", "quotient" or "remainder"
    owner: int
    divisor: _Sum | None = None


_BLOCK = _Share("owner", 0)  # the first unknown


class _Part(NamedTuple):
    """Along one axis, an access stays within `share * size + low` to `share * size + high`."""

    share: _Share
    size: _Sum
    low: _Sum
    high: _Sum


class _Indices:
    def __init__(self, grid_axis: int) -> None:
        self._grid_axis = grid_axis
        self._unknowns: dict[Hashable, int] = {}
        self._shares: dict[int, _Share] = {}
        self._known: dict[ir.Value, _Bounds | None] = {}
        self._block, self._grid = self._owner("block_idx"), self._unknown(("grid_dim", grid_axis))

    def parts(self, op: ir.Op) -> dict[int, _Part]:
        """By axis of the tensor."""
        found = {along: self._part(*span) for along, span in self.spans(op).items()}
        return {along: part for along, part in found.items() if part}

    def spans(self, op: ir.Op) -> dict[int, _Bounds]:
        reaches: dict[int | None, _Sum | None] = {}
        for position, (along, step, extent) in enumerate(op.view.axes):
            count = self._bounds(extent)
            is_steady = count and self.is_uniform(count.high)
            if not is_steady and op.instruction.mnemonic in _TRANSFERS:
                count = self._bounds((op.result or op.operands[1]).shape[position])
            reaches[along] = count and _number(-step).plus(count.high, step)
        found = {}
        for along, start in enumerate(map(self._bounds, op.view.first)):
            reach = reaches.get(along, _number(0))
            if start and reach:
                found[along] = _Bounds(start.low, start.high.plus(reach))
        return found

    def _part(self, low: _Sum, high: _Sum) -> _Part | None:
        varying = [(x, n) for x, n in low.terms if not self._shares.keys().isdisjoint(x)]
        shares = [unknown for x, _ in varying for unknown in x if unknown in self._shares]
        if len(set(shares)) != 1 or len(shares) != len(varying):
            return None
        size = _Sum.of((tuple(k for k in x if k != shares[0]), n) for x, n in varying)
        low, high = low.plus(_Sum.of(varying), -1), high.plus(_Sum.of(varying), -1)
        return _Part(self._shares[shares[0]], size, low, high) if self.is_uniform(high) else None

    def is_uniform(self, x: _Sum) -> bool:
        return all(self._shares.keys().isdisjoint(unknowns) for unknowns, _ in x.terms)

    def _unknown(self, name: Hashable, share: _Share | None = None) -> _Bounds:
        number = self._unknowns.setdefault(name, len(self._unknowns))
        if share:
            self._shares[number] = share
        x = _Sum.of([((number,), 1)])
        return _Bounds(x, x)

    def _owner(self, name: Hashable) -> _Bounds:
        return self._unknown(name, _Share("owner", len(self._unknowns)))

    def _bounds(self, x: ir.Index) -> _Bounds | None:
        if isinstance(x, int):
            return _Bounds(_number(x), _number(x))
        if x not in self._known:
            found = self._find(x) if x.dtype is I64 else None
            terms = [*found.low.terms, *found.high.terms] if found else []
            is_small = len(terms) <= _MOST_TERMS and all(abs(n) < _LARGEST_FACTOR for _, n in terms)
            self._known[x] = found if is_small else None
        return self._known[x]

    def _find(self, x: ir.Value) -> _Bounds | None:
        if x.constant is not None:
            return self._bounds(int(x.constant))
        if not x.producer:
            return self._counter(x, *x.counts_range) if x.counts_range else None
        name, options = x.producer.instruction.mnemonic, x.producer.options
        if name in ("position", "block_position", "thread_position"):
            return self._position(options["name"], options.get("axis", 0))
        if name == "extent" and options["axis"] in options["tensor"].fixed_axes:
            return self._bounds(options["tensor"].sample_shape[options["axis"]])
        if name == "extent":
            return self._unknown((name, options["tensor"].slot, options["axis"]))
        if name == "argument":
            return self._unknown((name, options["slot"]))
        if name not in ("TADD", "TSUB", "TMUL", "TMIN", "TMAX", *_DIVISIONS):
            return None
        a, b = map(self._bounds, x.producer.operands)
        return self._combine(name, a, b) if a and b else None

    def _position(self, name: str, axis: int) -> _Bounds:
        if (name, axis) == ("block_idx", self._grid_axis):
            return self._block
        if name not in _COUNTS:
            return self._unknown((name, axis))
        return _Bounds(_number(0), self._unknown((_COUNTS[name], axis)).high.plus(_number(-1)))

    def _combine(self, name: str, a: _Bounds, b: _Bounds) -> _Bounds | None:
        if name == "TADD":
            return _Bounds(a.low.plus(b.low), a.high.plus(b.high))
        if name == "TSUB":
            return _Bounds(a.low.plus(b.high, -1), a.high.plus(b.low, -1))
        if name == "TMUL":
            for x, factor in ((a, b), (b, a)):
                keeps_order = x.low == x.high or (factor.low.constant or 0) > 0
                if factor.low == factor.high and keeps_order:
                    return _Bounds(x.low.times(factor.low), x.high.times(factor.low))
            return None
        if a.low != a.high or b.low != b.high or not self.is_uniform(b.low):
            return None
        if self.is_uniform(a.low):
            return self._unknown((name, a, b))
        part = self._part(a.low, a.high)
        is_owner = part and part.share.role == "owner" and part[1:3] == (_number(1), _number(0))
        if not (part and is_owner and name in _DIVISIONS):
            return None
        return self._unknown((name, a, b), _Share(_DIVISIONS[name], part.share.owner, b.low))

    def _counter(self, counter: ir.Value, *arguments: ir.Index) -> _Bounds | None:
        start, stop, step = map(self._bounds, arguments)
        part = self._part(*start) if start else None
        is_own = part and part.share == _BLOCK
        if part and is_own and step and step.low == step.high == self._grid.low.times(part.size):
            first = self._owner(counter).low.times(part.size)
            return _Bounds(first.plus(part.low), first.plus(part.high))
        stride = step.low.constant if step and step.low == step.high else None
        if not start or not stop or not stride or stride < 0:
            return None
        length = stop.high.plus(start.low, -1).constant if start.low == start.high else None
        unreached = 1 if length is None else 1 + (length - 1) % stride
        return _Bounds(start.low, stop.high.plus(_number(unreached), -1))


def stored_constant(op: ir.Op) -> Hashable | None:
    """For a thread's store of the same bits in the whole task: equal for equal ones."""
    if op.instruction.mnemonic != "thread_store":
        return None
    value, conversions = op.operands[1], []
    while value.producer and value.producer.instruction.mnemonic == "TCVT":
        conversions.append((value.dtype, *value.producer.options.items()))
        value = value.producer.operands[0]
    if value.producer and value.producer.instruction.mnemonic == "argument":
        return value, *conversions
    return None if value.constant is None else (value.dtype, repr(value.constant), *conversions)


def private_slots(programs: Sequence[ir.Program], grid_axis: int = 0) -> int:
    """A bit for each tensor on which two blocks cannot race, if they differ on that axis.

    A MIX task has a program for each core. It takes the parameters not to overlap.
    """
    if any(len(program.body) > 1 for program in programs):
        return 0  # a recursive helper may run between any two barriers
    indices, slots = _Indices(grid_axis), _ALL_SLOTS
    for slot, by_core in _rivals(programs):
        ops = [op for ops in by_core for op in ops]
        parts = [indices.parts(op) for op in ops]
        # Scalar stores need rows of their own. The AICPU sees whether those share a line.
        for each in parts if _shares_lines(ops) else ():
            each.pop(len(ops[0].view.tensor.shape) - 1, None)
        if not _are_apart(parts):
            slots &= ~(1 << slot)
    return slots


def private_slots_in_block(programs: Sequence[ir.Program]) -> int:
    """Likewise for the cores of one block."""
    indices, slots = _Indices(0), _ALL_SLOTS
    for slot, by_core in _rivals(programs):
        for ours, theirs in itertools.combinations(by_core, 2):
            if _commute([*ours, *theirs]):
                continue
            if _shares_lines([*ours, *theirs]) or not _are_split(indices, ours, theirs):
                slots &= ~(1 << slot)
    return slots


def _rivals(programs: Sequence[ir.Program]) -> set[tuple[int, tuple[tuple[ir.Op, ...], ...]]]:
    """Accesses to a tensor that conflict and can come between the same barriers: by core."""
    # A manual kernel's barrier does not cover a transfer that is still under way.
    counts = all(program.kernel.sync != "manual" for program in programs)

    def after(op: ir.Op, phases: Phases) -> Phases:
        if counts and op.instruction.waits_for_blocks:
            return frozenset((phase + 1) % _PHASES for phase in phases)
        return phases

    together: dict[tuple[int, int], dict[int, list[ir.Op]]] = collections.defaultdict(dict)
    for core, program in enumerate(programs):
        for op, phases in phases_of_accesses(program.body, 0, after).items():
            for phase in phases if op.view.tensor in program.tensors else ():
                together[op.view.tensor.slot, phase].setdefault(core, []).append(op)
    found = {(slot, tuple(map(tuple, ops.values()))) for (slot, _), ops in together.items()}
    return {each for each in found if not _commute([op for ops in each[1] for op in ops])}


def _commute(ops: list[ir.Op]) -> bool:
    stored = set(map(stored_constant, ops))
    alike = {op.instruction.gm for op in ops} in ({"read"}, {"update"})
    return alike or (len(stored) == 1 and None not in stored)


def _shares_lines(ops: list[ir.Op]) -> bool:
    """Scalar stores to different parts may still do that."""
    return any(op.instruction.cached and op.instruction.gm == "write" for op in ops)


def _are_split(indices: _Indices, ours: Sequence[ir.Op], theirs: Sequence[ir.Op]) -> bool:
    """Whether on some axis one core's indices all lie below the other's, within any one part."""
    spans = [indices.spans(op) for op in (*ours, *theirs)]
    parts = [indices.parts(op) for op in (*ours, *theirs)]
    for axis in set.intersection(*map(set, spans)):
        ranges = [each[axis] for each in spans]
        if _fit([each.get(axis) for each in parts]):
            ranges = [_Bounds(each[axis].low, each[axis].high) for each in parts]
        if not all(indices.is_uniform(end) for each in ranges for end in each):
            continue
        ends = [[end.plus(ranges[0].low, -1).constant for end in each] for each in ranges]
        a, b = (
            [end for each in side for end in each if end is not None]
            for side in (ends[: len(ours)], ends[len(ours) :])
        )
        if len(a) + len(b) == 2 * len(ends) and (max(a) < min(b) or max(b) < min(a)):
            return True
    return False


def _are_apart(accesses: list[dict[int, _Part]]) -> bool:
    axes = [axis for axis in accesses[0] if _fit([parts.get(axis) for parts in accesses])]
    shares = {axis: accesses[0][axis].share for axis in axes}
    return any(share.role == "owner" for share in shares.values()) or any(
        (a.role, b.role) == ("quotient", "remainder")
        and a.divisor == b.divisor
        and all(parts[i].share.owner == parts[j].share.owner for parts in accesses)
        for i, a in shares.items()
        for j, b in shares.items()
    )


def _fit(parts: list[_Part | None]) -> bool:
    """Whether all stay within one range of their size, so that different shares never meet."""
    first, lows, highs = parts[0], [], []
    for part in parts:
        if not first or not part or part.size != first.size:
            return False
        if (part.share.role, part.share.divisor) != (first.share.role, first.share.divisor):
            return False
        low = part.low.plus(first.low, -1).constant
        high = part.high.plus(first.low, -1).plus(first.size, -1).constant
        if low is None or high is None:
            return False
        lows.append(low)
        highs.append(high)
    return max(highs) < min(lows)
