"""The messages for races between cores, and between a core and the host."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from aicore_sim.hazard_reports import explain_late_access
from orchestrator.call_site import CallSite, source_of
from runtime.board import TensorArgument
from runtime.dtypes import DTYPE_CODES, as_dtype
from runtime.history import (
    ATOMIC,
    LATE,
    RACES,
    READ,
    WRITE,
    Race,
    Side,
)

if TYPE_CHECKING:
    from orchestrator.diagnosis import Diagnosis

_VERBS = {READ: "reads", WRITE: "writes", ATOMIC: "atomically updates"}


def _sides(race: Race) -> tuple[Side, Side]:
    return race.sides[0], race.sides[1]


def explain_race(rank: "Diagnosis", number: int) -> tuple[str, str]:
    """The kind of error, and its message."""
    race = rank.connection.history.races[number % RACES]
    first, second = _sides(race)
    accesses, places, submits, late = [], [], [], None
    for side, ordinal in ((first, "first"), (second, "second")):
        owner, party, access = rank.watch.ranks[side.party.rank], side.party, side.access
        loaded = owner.launcher.variants.loaded[party.callable]
        site = loaded.sites[access.site & ~LATE]
        if site.access:  # one that is late; see `aicore_sim.core.across_cores`
            late = explain_late_access(site.access, race.owner not in (-1, party.rank))
        element = _element(site.template, side) + f" of rank {race.owner}" * (race.owner >= 0)
        who = owner.who(loaded, access.core, access.block, party.blocks)
        accesses.append(f"{who}{',' * (party.blocks > 1)} {_what(race, side, element)}")
        places.append([site.source.quoted(f"the {ordinal} is at")])
        places[-1] += (call.quoted("called from") for call in site.calls)
        submits.append(owner.launcher.site_of(party.site_code, party.site_instruction))
        if side is second or not _same_task(race):
            places[-1].append(owner.launcher.quote_submit(party))
    kind = "false-sharing" if race.false_sharing else "data-race"
    problem = _SHARED_LINE if race.false_sharing else "Nothing orders the two."
    remedy = _remedy(race, str(submits[0]), rank.watch.ranks[first.party.rank])
    kind, problem, remedy = late or (kind, problem, remedy)
    allowable = "its line" if late else "either line"
    summary = (
        f"{accesses[0]}, and {accesses[1]}. {problem} {remedy} If it is harmless, end {allowable} "
        f"with `# ringside: allow({kind})`."
    )
    return kind, "\n".join([summary, *places[0], *places[1]])


_SHARED_LINE = (
    "These share a 64-byte line, and each core's data cache writes all of it back, so on the chip "
    "one store erases the other."
)


def _same_task(race: Race) -> bool:
    a, b = (side.party for side in _sides(race))
    return (a.rank, a.task, a.step) == (b.rank, b.task, b.step)


def _what(race: Race, side: Side, element: str) -> str:
    if race.false_sharing or (side.access.site & LATE and side.access.kind != READ):
        return f"stores to {element}"
    if any(other.access.kind != WRITE for other in _sides(race)):
        return f"{_VERBS[side.access.kind]} {element}"
    if not side.has_bits:
        return f"writes another value, which it has since replaced, to {element}"
    dtype = next(as_dtype(name) for name, code in DTYPE_CODES.items() if code == race.dtype)
    return f"writes {np.frombuffer(bytes(ctypes.c_int64(side.bits)), dtype)[0]!s} to {element}"


def _element(name: str, side: Side) -> str:
    index = _index_in(side.tensor, side.element)
    if index is None:
        return f"`{name}` (element {side.element} of its buffer)"
    return f"`{name}[{', '.join(map(str, index))}]`"


def _index_in(view: TensorArgument, element: int) -> Sequence[int] | None:
    index, rest = [0] * view.rank, element - view.origin
    for axis in sorted(range(view.rank), key=lambda axis: -view.strides[axis]):
        index[axis] = min(rest // view.strides[axis], view.shape[axis] - 1)
        rest -= index[axis] * view.strides[axis]
    return index if view.rank and not rest and min(index) >= 0 else None


def _remedy(race: Race, first_submit: str, rank: "Diagnosis") -> str:
    first, second = _sides(race)
    if race.false_sharing:
        return "Give each core a line of its own, by padding rows to 64 bytes, or use `pl.store`."
    if first.party.rank != second.party.rank:
        return (
            "Submission order does not reach across chips: add `pl.notify(pl.peer(signals, rank), "
            "i)` after the one that must come first, and `pl.wait(signals, i, n)` before the other."
        )
    if not _same_task(race):
        return (
            "A manual scope infers nothing: keep the handle from the submit at "
            f"{first_submit}, and add `after=[handle]` to the second."
        )
    if first.access.block == second.access.block:
        return (
            "Push to a `pl.Fifo` after the one that must come first and pop before the other, or "
            "put `pl.sync_all()` between them."
        )
    both_write = first.access.kind == second.access.kind
    if rank.launcher.variants.loaded[first.party.callable].is_simt:
        return (
            "Give each block elements of its own, use `pl.atomic_add` or its kin, or move the "
            "later access to a task of its own. An atomic flag or lock gives order only after a "
            "`pl.threadfence()`."
        )
    own = (
        'Give each block elements of its own, store with `atomic="add"`, or put'
        if both_write
        else "Put"
    )
    return f"{own} `pl.sync_all()` between them."


def explain_hosts_race(rank: "Diagnosis", rival: Side, kind: int, site: CallSite) -> str:
    owner, party, access = rank.watch.ranks[rival.party.rank], rival.party, rival.access
    loaded = owner.launcher.variants.loaded[party.callable]
    place, who = (
        loaded.sites[access.site],
        owner.who(loaded, access.core, access.block, party.blocks),
    )
    summary = (
        f"{who}{',' * (party.blocks > 1)} {_VERBS[access.kind]} {_element(place.template, rival)} "
        f"of rank {rank.connection.rank}, and the host {_VERBS[kind]} it. Nothing orders the two: "
        f"the host waits only for rank {rank.connection.rank}'s tasks that use the tensor. Call "
        "`group.wait()` first, or have one of those tasks `pl.wait` for a signal that follows the "
        "access. If it is harmless, end the kernel's line with `# ringside: allow(data-race)`."
    )
    lines = [place.source.quoted("the kernel is at")]
    lines += (call.quoted("called from") for call in place.calls)
    lines += owner.launcher.quote_submit(party), source_of(site).quoted("the host is at")
    return "\n".join([summary, *lines])
