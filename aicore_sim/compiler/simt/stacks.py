"""Lays out a thread's stack and a warp's divergence stack, and adds the checks of both.

The sizes are our model. A kernel's frame is its local arrays, and a call adds 16 bytes and the
callee's arrays. Each open run-time branch or loop takes 16 bytes of the divergence stack, and one
that contains a `return` stays open until its function ends.
"""

from collections.abc import Iterator
from typing import NamedTuple

from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import escaped
from aicore_sim.compiler.simt.calls import CALL
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.nodes import Call, Subroutine, declared_arrays, warp_instruction
from runtime.errors import format_bytes
from runtime.limits import MAX_THREADS
from runtime.records import round_up
from runtime.settings import MAX_STACK_BYTES, STACK_UNIT, Settings

CALL_BYTES = BRANCH_BYTES = 16


class Stack(NamedTuple):
    kind: str  # of the error
    setting: str
    field: str  # of a `Frame`
    owner: str
    name: str

    def size(self, settings: Settings) -> int:
        size: int = getattr(settings, self.setting)
        return size

    def gm_bytes(self, size: int, settings: Settings) -> int:
        """What the chip reserves: a stack for every thread, or warp, of each vector core."""
        owners = MAX_THREADS // (1 if self.owner == "thread" else settings.chip.warp_size)
        return size * owners * 2 * settings.chip.clusters


GENERAL = Stack("simt-stack", "simt_stack_size", "stack_bytes", "thread", "stack")
DIVERGENCE = Stack(
    "simt-divergence-stack",
    "simt_divergence_stack_size",
    "divergence_bytes",
    "warp",
    "divergence stack",
)


class StackPlan:
    def __init__(self, program: ir.Program, settings: Settings) -> None:
        self._settings = settings
        self.peaks = {GENERAL: 0, DIVERGENCE: 0}  # up to the first recursive call
        self._in_subroutine = False
        for region in program.body:
            assert isinstance(region, ir.Region)
            self._in_subroutine = isinstance(region, Subroutine)
            self._function(region, ir.Place(program.kernel.source), 0, 0)

    def _function(self, region: ir.Region, place: ir.Place, top: int, branches: int) -> None:
        parts = [f"{top:,} for its callers"] * (top > 0)
        if isinstance(region, Call):
            top += CALL_BYTES
            parts.append(f"{CALL_BYTES} for the call of `{region.name}`")
        arrays = list(_own_arrays(region.body))
        for op in arrays:
            array = op.options["array"]
            array.offset, top = top, top + array.nbytes
            parts.append(f"{array.nbytes:,} for `{array.name}` ({op.place.source})")
        self._block(region.body, region, top, branches)
        if arrays:
            place = max(arrays, key=lambda op: op.options["array"].nbytes).place
        remedy = (
            "Keep one copy for the block in a `pl.shared_array`" if arrays else "Call less deeply"
        )
        if parts:
            region.body[:0] = self._check(GENERAL, top, place, ", ".join(parts), remedy)

    def _block(self, block: ir.Block, function: ir.Region, top: int, branches: int) -> int:
        """Returns the bytes of the branches that are open at its end."""
        nodes, block[:] = list(block), []
        for node in nodes:
            if isinstance(node, Call):
                self._function(node, node.place, top, branches)
            elif isinstance(node, ir.Region):
                branches = self._block(node.body, function, top, branches)
            elif isinstance(node, ir.If | ir.Loop) and not _is_loop_test(node, function):
                inside = branches + BRANCH_BYTES
                where = (
                    f" of `{function.name}` and its callers" if isinstance(function, Call) else ""
                )
                what = f"{BRANCH_BYTES} for each open branch or loop{where}"
                block += self._check(DIVERGENCE, inside, node.place, what, "Nest less deeply")
                arms = (node.then, node.otherwise) if isinstance(node, ir.If) else (node.body,)
                after = max([self._block(arm, function, top, inside) for arm in arms])
                branches = after if _returns([node], function) else branches
            elif isinstance(node, ir.Op) and node.instruction is CALL:
                node.options.update(stack_bytes=top, divergence_bytes=branches)
            block.append(node)
        return branches

    def _check(self, stack: Stack, top: int, place: ir.Place, what: str, remedy: str) -> ir.Block:
        if not self._in_subroutine:
            self.peaks[stack] = max(self.peaks[stack], top)
            if top <= stack.size(self._settings):
                return []
        options = {"stack": stack, "top": top, "what": what, "remedy": remedy}
        options["peaks"] = None if self._in_subroutine else self.peaks
        return [ir.Op(STACK_CHECK, (), None, STACK_CHECK.pipe, place, options)]


def _own_arrays(block: ir.Block) -> Iterator[ir.Op]:
    calls = (node for inner in ir.blocks(block) for node in inner if isinstance(node, Call))
    of_callees = {op for call in calls for op in declared_arrays(call.body, "local")}
    return (op for op in declared_arrays(block, "local") if op not in of_callees)


def _returns(block: ir.Block, function: ir.Region) -> bool:
    nodes = (node for inner in ir.blocks(block) for node in inner)
    return any(isinstance(node, ir.Exit) and node.region is function for node in nodes)


def _is_loop_test(node: ir.If | ir.Loop, function: ir.Region) -> bool:
    """A loop's own test opens no second branch."""
    if not isinstance(node, ir.If) or node.then or len(node.otherwise) != 1:
        return False
    return isinstance(node.otherwise[0], ir.Exit) and node.otherwise[0].region is not function


def _lower_check(lowering: SimtLowering, op: ir.Op) -> None:
    settings, frame = lowering.settings, lowering.frame
    stack, what, peaks = op.options["stack"], escaped(op.options["what"]), op.options["peaks"]
    size, needed = stack.size(settings), getattr(frame, stack.field) + op.options["top"]
    template = f"each {stack.owner} needs {{0:,}} bytes of {stack.name} here, and has {size:,}: "
    if peaks:
        fitting = round_up(peaks[stack], STACK_UNIT)
        cost = format_bytes(stack.gm_bytes(fitting - size, settings))
        template += f"{what}. {op.options['remedy']}."
        if fitting <= MAX_STACK_BYTES:
            template += f" Or set `{stack.setting}` to {fitting}, which costs {cost} more GM."
    else:
        cost = format_bytes(stack.gm_bytes(STACK_UNIT, settings))
        template += (
            f"it is in recursive call {{1:,}}, with {what}. Replace the recursion by iteration. "
            f"Or set `{stack.setting}` to {{2}} or more. That is only a lower bound, as deeper "
            f"calls may follow; each {STACK_UNIT} bytes cost {cost} of GM."
        )
    with lowering.code.when(needed > size, rarely=True):
        values = [needed, frame.depth, needed + (STACK_UNIT - 1) & -STACK_UNIT]
        lowering.fail(op.place, stack.kind, template, values)


STACK_CHECK = warp_instruction("stack_check", _lower_check)
