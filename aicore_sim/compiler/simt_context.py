"""The context that a core sets up for SIMT code: a kernel's own, or a gather's or scatter's."""

from aicore_sim import abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.llvm_text import Reg
from aicore_sim.compiler.lowering import Lowering, offset_of


def simt_field(lowering: Lowering, name: str, axis: int = 0) -> Reg:
    offset = offset_of(abi.CoreContext, "simt") + offset_of(abi.SimtContext, name)
    return lowering.invariant(lowering.core, offset + 8 * axis)


def require_simt_context(lowering: Lowering, place: ir.Place) -> None:
    template = (
        "it reached SIMT code with no SIMT context, on which the chip hangs with no error code. "
        "The core must set up the thread dimensions and stacks before it calls the function "
        "pointer; here, remove `faults.skip_simt_context`."
    )
    with lowering.code.when(simt_field(lowering, "threads").equals(0), rarely=True):
        lowering.fail(place, "simt-context", template, [], abi.HANG)
