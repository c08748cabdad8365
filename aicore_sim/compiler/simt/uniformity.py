"""Finds what is the same in all of a warp's active lanes, and so needs neither vector nor mask.

An `If` *diverges* if its condition varies. A region does if some lanes may wait at its end while
others go on inside. Whatever is assigned within either, and read outside, varies.
"""

import collections
from typing import Any

from aicore_sim.compiler import ir
from aicore_sim.compiler.simt.nodes import Array, WarpInstruction, inputs, is_invariant

Path = tuple[tuple[Any, int], ...]  # the enclosing nodes, outermost first, each with its arm


class Uniformity:
    def __init__(self, body: ir.Block) -> None:
        self._definitions: list[tuple[ir.Op, Path]] = []
        self._uses: dict[ir.Value, list[Path]] = collections.defaultdict(list)
        self._branches: list[ir.If] = []
        self._exits: list[tuple[ir.Region, list[Any]]] = []  # with the nodes that each leaves
        self._survey(body, ())
        self.used = set(self._uses)
        self.varying: set[ir.Value] = set()
        self.divergent: set[ir.If | ir.Region] = set()
        self.masked: set[ir.Op] = set()  # those that must leave inactive lanes' results alone
        self.escaping: set[ir.Value] = set()  # read outside the block that computes them
        self._spread(self._surroundings())
        # The nodes after which fewer lanes may be active than before.
        self.lossy = {
            node for region, left in self._exits if region in self.divergent for node in left
        }

    def _survey(self, block: ir.Block, path: Path) -> None:
        for node in block:
            if isinstance(node, ir.Op):
                for value in inputs(node):
                    self._uses[value].append(path)
                if node.result and not is_invariant(node.result):
                    self._definitions.append((node, path))
            elif isinstance(node, ir.If):
                self._branches.append(node)
                self._uses[node.condition].append(path)
                self._survey(node.then, (*path, (node, 0)))
                self._survey(node.otherwise, (*path, (node, 1)))
            elif isinstance(node, ir.Exit):
                nodes = [outer for outer, _ in path]
                self._exits.append((node.region, nodes[nodes.index(node.region) + 1 :]))
            else:
                self._survey(node.body, (*path, (node, 0)))

    def _surroundings(self) -> dict[ir.Op, set[Any]]:
        """For each definition, the nodes around it whose waiting lanes may yet read its result."""
        mentions = {value: list(paths) for value, paths in self._uses.items()}
        for op, path in self._definitions:
            mentions.setdefault(op.result, []).append(path)
        surroundings = {}
        for op, path in self._definitions:
            below = path[len(_common(mentions[op.result])) :]
            if below:
                self.escaping.add(op.result)
            around_uses = _common(self._uses[op.result] or [path])
            surroundings[op] = {
                step[0] for step in below if not (_is_whole_loop(step[0]) and step in around_uses)
            }
        return surroundings

    def _spread(self, surroundings: dict[ir.Op, set[Any]]) -> None:
        pending = {op: set(inputs(op)) for op, _ in self._definitions}
        found = -1
        while found != (found := len(self.varying) + len(self.divergent)):
            for op, operands in pending.items():
                if not self.divergent.isdisjoint(surroundings[op]):
                    self.masked.add(op)
                if op in self.masked or self._varies(op, operands):
                    self.varying.add(op.result)
            self.divergent.update(x for x in self._branches if x.condition in self.varying)
            for region, left in self._exits:
                if not self.divergent.isdisjoint(left):
                    self.divergent.add(region)

    def _varies(self, op: ir.Op, operands: set[ir.Value]) -> bool:
        if isinstance(op.instruction, WarpInstruction) and op.instruction.lanes != "as operands":
            return op.instruction.lanes == "varying"
        tensor = op.view.tensor if op.instruction.gm else None
        is_private = isinstance(tensor, Array) and tensor.space == "local"
        return is_private or not self.varying.isdisjoint(operands)


def _common(paths: list[Path]) -> Path:
    shared = paths[0]
    for path in paths:
        while path[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


def _is_whole_loop(node: Any) -> bool:
    """A lane that has left such a region sets the loop's own variables anew before it returns."""
    return type(node) is ir.Region and len(node.body) == 1 and isinstance(node.body[0], ir.Loop)
