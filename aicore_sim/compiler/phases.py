"""Between which barriers each access to memory can come."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from aicore_sim.compiler import ir

Phases: TypeAlias = frozenset[Any]


def phases_of_accesses(
    body: ir.Block, first: Hashable, after: Callable[[ir.Op, Phases], Phases]
) -> dict[ir.Op, Phases]:
    """Each function starts in the phase `first`, and `after` says where an operation leads."""
    found: dict[ir.Op, Phases] = {}
    reached: dict[ir.Region | ir.Loop, Phases] = collections.defaultdict(frozenset)

    def follow(block: ir.Block, phases: Phases) -> Phases:
        for node in block:
            if isinstance(node, ir.Op):
                if node.instruction.gm:
                    found[node] = found.get(node, phases) | phases
                phases = after(node, phases)
            elif isinstance(node, ir.If):
                phases = follow(node.then, phases) | follow(node.otherwise, phases)
            elif isinstance(node, ir.Exit):
                reached[node.region] |= phases
                phases = frozenset()
            elif isinstance(node, ir.Region):
                phases = follow(node.body, phases) | reached[node]
            else:
                # What comes round a loop is kept, or nested loops would each double the work.
                while not phases <= reached[node]:
                    reached[node] |= phases
                    phases = follow(node.body, reached[node])
                phases = frozenset()
        return phases

    for function in body:
        follow([function], frozenset([first]))
    return found
