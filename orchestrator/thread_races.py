"""Words a race between two threads of one block."""

import math

import numpy as np

from aicore_sim.abi import TAG_IN_UB, TAG_KIND, ThreadRace
from aicore_sim.compiled import Site, TensorSpec
from runtime.board import Fault
from runtime.history import ATOMIC, READ, WRITE

_VERBS = {READ: "reads", WRITE: "writes", ATOMIC: "atomically updates"}


def explain_thread_race(sites: tuple[Site, ...], fault: Fault, warp_size: int) -> str:
    """The lines of the second access, at which the core stopped, are left to the caller."""
    race = ThreadRace.from_buffer_copy(fault, Fault.values.offset)  # type: ignore[attr-defined]
    first, second = sites[race.other_site], sites[fault.site]
    assert second.thread_access
    element = f"`{second.template}[{', '.join(map(str, _index(race, second.thread_access)))}]`"
    kind = race.tag & TAG_KIND
    one, two = _VERBS[race.other_kind], _VERBS[kind]
    if kind == race.other_kind:
        one, two = (
            f"writes {_shown(x, second.thread_access)} to" for x in (race.other_bits, race.bits)
        )
    alias = f" (as `{first.template}`)" * (first.template != second.template)
    lines = [
        f"thread {race.other_thread} {one} {element}{alias}, and thread {race.thread} {two} "
        f"{element}. Nothing orders the two. {_remedy(race, first, second, warp_size)} If it is "
        "harmless, end either line with `# ringside: allow(data-race)`.",
        first.source.quoted(f"thread {race.other_thread} is at"),
        *(call.quoted("called from") for call in first.calls),
    ]
    return "\n".join(lines)


def _index(race: ThreadRace, spec: TensorSpec) -> list[int]:
    axes = range(len(spec.shape))
    if race.tag & TAG_IN_UB:
        strides = [math.prod(spec.shape[axis + 1 :]) for axis in axes]
    else:
        strides = [race.strides[axis] for axis in axes]
    index, rest = [0] * len(axes), race.offset
    for axis in sorted(axes, key=lambda axis: -strides[axis]):
        if strides[axis]:
            index[axis], rest = divmod(rest, strides[axis])
    return index


def _shown(bits: int, spec: TensorSpec) -> str:
    """Floats come with their bits, which may be all that tells two apart."""
    size = spec.dtype.itemsize
    word = np.int64(bits).astype(f"uint{8 * size}")
    value = word.view(spec.dtype)
    return str(value) if spec.dtype.kind in "iub" else f"{value!s} ({word:#0{2 + 2 * size}x})"


def _remedy(race: ThreadRace, first: Site, second: Site, warp_size: int) -> str:
    if race.other_kind == race.tag & TAG_KIND and first == second:
        return (
            "Give each thread an element of its own, let one thread store, or use `pl.atomic_add` "
            "or its kin."
        )
    where = "the two" if first.source == second.source else f"{first.source} and {second.source}"
    barrier = f"Put `pl.syncthreads()` between {where}."
    if race.other_thread // warp_size == race.thread // warp_size:
        return f"{barrier} Within a warp, a `pl.threadfence_block()` that both reach will do."
    return f"{barrier} An atomic flag gives order only after a `pl.threadfence_block()`."
