"""The checks within one tile kernel. Each adds code around the operations that concern it.

clocks         what each pipe knows to be over, which the next three rely on
flags          flags that are awaited and never set, set twice or left set
on_chip        two pipes' accesses to a tile or a buffer; `stamps` is its quick way
through_cache  accesses to GM, by pipes and through the data cache
unwritten      parts of buffers that nothing wrote, and what is computed from them
"""

from aicore_sim.compiler import ir
from aicore_sim.compiler.hazards.clocks import Clocks
from aicore_sim.compiler.hazards.flags import Flags
from aicore_sim.compiler.hazards.on_chip import OnChipOrder
from aicore_sim.compiler.hazards.sites import Sites
from aicore_sim.compiler.hazards.through_cache import GmOrder
from aicore_sim.compiler.hazards.unwritten import Unwritten
from aicore_sim.compiler.instructions.flags import CORE_PIPES
from runtime.settings import Settings


def with_checks(program: ir.Program, settings: Settings) -> ir.Program:
    """Once its tiles have addresses. A kernel with automatic sync and no buffer gets none."""
    ops, is_manual = list(ir.operations(program.body)), program.kernel.sync == "manual"
    has_buffers = any(isinstance(x, ir.Window) for op in ops for x in (*op.reads, op.writes))
    if not (is_manual or has_buffers):
        return program
    sites, hazards = Sites(ops), settings.checks == "all"
    checks: list[ir.Check] = []
    clocks = Clocks(CORE_PIPES[program.kernel.core]) if is_manual and hazards else None
    if clocks:  # the first of these has the core reset the clocks
        checks += OnChipOrder(program, ops, sites, clocks), GmOrder(ops, sites, clocks), clocks
    if is_manual:
        checks.append(Flags(program, sites, clocks))
    if has_buffers and hazards:
        checks.append(Unwritten(ops, sites))
    return program._replace(checks=checks)
