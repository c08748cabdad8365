"""What a kernel takes of its core, and the launch metadata that says so."""

import dataclasses
from typing import NamedTuple

from aicore_sim import metadata
from aicore_sim.compiler import ir
from aicore_sim.compiler.memory_plan import place_tiles
from aicore_sim.compiler.simt.nodes import Subroutine, declared_arrays
from aicore_sim.compiler.simt.stacks import DIVERGENCE, GENERAL, StackPlan
from aicore_sim.metadata import SIMT_RESERVE_BYTES, Tag, VfType
from runtime.errors import CompileError, format_bytes
from runtime.records import round_up
from runtime.settings import Settings


class Resources(NamedTuple):
    vf_type: VfType
    strings: bytes  # the formats of its prints
    string_ub_bytes: int  # what they take of UB
    ub_capacity: int  # for its data and strings together
    used: dict[ir.Memory, int]  # by its data
    # Of a SIMT kernel, without recursive calls.
    stack_bytes: int = 0
    divergence_bytes: int = 0

    def tlvs(self) -> bytes:
        ub_bytes = self.used["UB"] + self.string_ub_bytes
        values = {Tag.COMPILER_UB: ub_bytes, Tag.VF_TYPE: self.vf_type}
        if metadata.bears_simt(values):
            values[Tag.COMPILER_UB] += SIMT_RESERVE_BYTES
            values[Tag.WARP_STACK] = self.stack_bytes
            values[Tag.DIVERGENCE_STACK] = self.divergence_bytes
        return metadata.encode(values)


def plan_resources(program: ir.Program, settings: Settings) -> Resources:
    """Give every tile, shared array and format its address, or refuse the kernel."""
    kernel, chip, ops = program.kernel, settings.chip, list(ir.operations(program.body))
    prints = [op for op in ops if "string" in op.options]
    strings = _place_strings(prints)
    in_ub = settings.printf_strings == "ub" and kernel.core == "aiv"
    string_bytes = round_up(len(strings), ir.ROW_ALIGNMENT) * in_ub
    indexed = next((op for op in ops if op.options.get("runs_as_simt")), None)
    capacity = chip.simt_ub_bytes if indexed or kernel.is_simt else chip.ub_bytes
    room = max(capacity - string_bytes, 0)
    try:
        if kernel.is_simt:
            used: dict[ir.Memory, int] = {"UB": _place_shared_arrays(program, room)}
        else:
            used = place_tiles(program, dataclasses.replace(chip, ub_bytes=room))
    except CompileError as error:
        if error.kind != "ub-overflow":
            raise
        notes = [error.message]
        if indexed:
            notes.append(
                f"SIMT code leaves {format_bytes(capacity)} of the usual "
                f"{format_bytes(chip.ub_bytes)}, as its data cache needs the rest.\n"
                + indexed.place.source.quoted("SIMT code at")
            )
        if string_bytes:
            notes.append(
                f"`pl.printf` format strings took {string_bytes:,} bytes of the "
                f'{format_bytes(capacity)} of UB, because `printf_strings` is "ub". With "gm" they '
                "take none.\n" + prints[0].place.source.quoted("printed at")
            )
        raise CompileError(error.kind, "\n".join(notes)) from None
    if kernel.is_simt:
        peaks = StackPlan(program, settings).peaks
        stacks = peaks[GENERAL], peaks[DIVERGENCE]
        return Resources(VfType.SIMT, strings, string_bytes, capacity, used, *stacks)
    plain = VfType.SIMD if kernel.core == "aiv" else VfType.NONE
    return Resources(VfType.MIXED if indexed else plain, strings, string_bytes, capacity, used)


def plan_cluster_resources(programs: list[ir.Program], settings: Settings) -> Resources:
    """For a MIX task, whose one callable must serve the most demanding of its cores."""
    plans = [plan_resources(program, settings) for program in programs]
    ops = (op for program in programs for op in ir.operations(program.body))
    strings = _place_strings([op for op in ops if "string" in op.options])
    return max(plans, key=lambda plan: (plan.vf_type, plan.used["UB"]))._replace(strings=strings)


def _place_shared_arrays(program: ir.Program, capacity: int) -> int:
    kernel, top, lines = program.kernel, 0, []
    recursive: ir.Block = [region for region in program.body if isinstance(region, Subroutine)]
    for op in declared_arrays(recursive, "shared"):
        raise CompileError(
            "compile",
            f"`{kernel.name}`: a recursive helper cannot declare a shared array. Declare it in the "
            f"kernel, and pass it.\n{op.place.quoted()}",
        )
    declarations = declared_arrays(program.body, "shared")
    for op in declarations:
        array = op.options["array"]
        array.offset, top = top, top + round_up(array.nbytes, ir.ROW_ALIGNMENT)
        lines.append(f"  `{array.name}` ({op.place.source}) takes {format_bytes(array.nbytes)}")
    if top > capacity:
        problem = (
            f"`{kernel.name}` needs {format_bytes(top)} of UB for its shared arrays, and a SIMT "
            f"kernel has {format_bytes(capacity)}:"
        )
        remedy = "Make them smaller, or give each block less of the work."
        where = declarations[-1].place.quoted()
        raise CompileError("ub-overflow", "\n".join([problem, *lines, remedy, where]))
    return top


def _place_strings(prints: list[ir.Op]) -> bytes:
    offsets: dict[bytes, int] = {}
    for op in prints:
        op.options["offset"] = offsets.setdefault(op.options["string"], sum(map(len, offsets)))
    return b"".join(offsets)
