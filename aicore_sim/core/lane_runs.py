"""Sets of a warp's lanes, a bit for each. A *run* is neighbouring lanes on consecutive elements."""

from aicore_sim.abi import WarpAccess
from runtime.native.functions import native
from runtime.native.system import ceil_log2

_LANES_A_RUN = 16  # below that, lanes are quicker one at a time


@native
def lowest_lane(lanes: int) -> int:
    return ceil_log2(lanes & -lanes)


@native
def repeating_lanes(access: WarpAccess) -> int:
    """Those that do the very same as the lane before."""
    return access.repeats & access.lanes & access.lanes << 1


@native
def has_few_runs(access: WarpAccess, lanes: int, warp_size: int) -> bool:
    starts = _starts(access, lanes)
    for _ in range(warp_size // _LANES_A_RUN):
        starts &= starts - 1
    return starts == 0


@native
def first_run(access: WarpAccess, lanes: int) -> int:
    starts = _starts(access, lanes)
    later = starts & starts - 1
    return lanes & (later & -later) - 1


@native
def length_of(run: int) -> int:
    return ceil_log2(run + (run & -run)) - lowest_lane(run)


@native
def _starts(access: WarpAccess, lanes: int) -> int:
    return lanes & ~(access.follows & lanes << 1)
