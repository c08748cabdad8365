"""Which tiles still have a reader after each operation."""

from collections.abc import Iterable

from aicore_sim.compiler import ir
from aicore_sim.compiler.joins import mixed_view_problem
from aicore_sim.lang import Kernel
from runtime.errors import CompileError

Live = frozenset[ir.Storage]


def outside_buffers(tiles: Iterable[ir.Storage | None]) -> list[ir.Storage]:
    """Those that need an address of their own."""
    return [tile for tile in tiles if tile and not isinstance(tile, ir.Window)]


class Lifetimes:
    def __init__(self) -> None:
        self.after: dict[ir.Op, Live] = {}
        self._at: dict[ir.Region | ir.Loop, Live] = {}  # a region's end, or a loop's start

    def live_before(self, block: ir.Block, live: Live) -> Live:
        for node in reversed(block):
            if isinstance(node, ir.Op):
                self.after[node] = live
                if (node.reads or node.writes) and not self._is_unused_join(node):
                    live = live.difference([node.writes]).union(outside_buffers(node.reads))
            elif isinstance(node, ir.If):
                live = self.live_before(node.then, live) | self.live_before(node.otherwise, live)
            elif isinstance(node, ir.Region):
                self._at[node] = live
                live = self.live_before(node.body, live)
            elif isinstance(node, ir.Exit):
                live = self._at[node.region]
            else:
                start = self._at.setdefault(node, frozenset())
                while (live := self.live_before(node.body, start)) != start:
                    self._at[node] = start = live
        return live

    def _is_unused_join(self, op: ir.Op) -> bool:
        return "joins_paths" in op.options and op.writes not in self.after[op]

    def drop_unused_joins(self, body: ir.Block) -> None:
        for block in ir.blocks(body):
            block[:] = [n for n in block if not (isinstance(n, ir.Op) and self._is_unused_join(n))]

    def refuse_stale_views(self, kernel: Kernel) -> None:
        """A variable holds a copy of a view, which only differs once the buffer is written."""
        for op, live in reversed(self.after.items()):
            if isinstance(window := op.writes, ir.Window):
                stale = [
                    mixed_view_problem(tile.name, buffer, "it would miss this write")
                    for tile in live
                    for buffer in filter(window.buffer.overlaps, tile.viewed)
                ]
                if stale:
                    raise CompileError(
                        "compile", f"`{kernel.name}`: {min(stale)}\n{op.place.quoted()}"
                    )
