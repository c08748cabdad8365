"""Finds whether a kernel's accesses follow from its arguments alone.

In a manual scope, such a task needs no log: see `runtime.aicpu.proofs`.
"""

import math
from collections.abc import Iterator

from aicore_sim.compiler import ir


def fixed_accesses(program: ir.Program) -> list[ir.Op] | None:
    """Its accesses, if every run makes them all, and of each tensor they are some loads and then
    at most one store, all of one size. They cover any argument that has as many elements."""
    accesses = [op for op in ir.operations(program.body) if _reaches_out(op)]
    certain = set(_certain(program.body, set()))
    sizes: dict[ir.Tensor, int] = {}
    stored = set()
    for op in accesses:
        if op.instruction.mnemonic not in ("TLOAD", "TSTORE") or op not in certain:
            return None
        tensor, size = op.view.tensor, elements_of(op)
        if not size or sizes.setdefault(tensor, size) != size:
            return None
        if tensor in stored or op.place.allows("data-race"):
            return None
        if op.instruction.gm == "write":
            stored.add(tensor)
    return accesses


def elements_of(op: ir.Op) -> int:
    """0 unless that is known at compile time."""
    return math.prod(n if isinstance(n, int) else 0 for n in op.view.shape)


def _reaches_out(op: ir.Op) -> bool:
    return bool(op.instruction.gm) or op.instruction.orders_cores


def _certain(block: ir.Block, left: set[ir.Region]) -> Iterator[ir.Op]:
    """The operations that always run once. `left` has the regions that may have been left."""
    for node in block:
        if isinstance(node, ir.Op):
            yield from () if left else (node,)
        elif isinstance(node, ir.Region):
            yield from _certain(node.body, left)
            left.discard(node)
        else:
            inside = [inner for each in ir.blocks([node]) for inner in each]
            left |= {inner.region for inner in inside if isinstance(inner, ir.Exit)}
            left -= {inner for inner in inside if isinstance(inner, ir.Region)}
