"""Words what the checks within a tile kernel have found (see `hazard_abi`)."""

from collections.abc import Sequence

import numpy as np

from aicore_sim import hazard_abi as abi
from aicore_sim.compiled import Access, BufferLayout, Site


def writer_of(values: Sequence[int]) -> tuple[int, int, int, int, int] | None:
    """The rank, callable, core, block and blocks of another core whose write made a line stale."""
    if values[abi.FINDING] not in (abi.STALE, abi.ERASES) or values[abi.WRITER_CALLABLE] < 0:
        return None
    core, block, blocks = (values[abi.WRITER_PLACE] >> shift & 0xFFFF for shift in (0, 16, 32))
    return values[abi.WRITER_RANK], values[abi.WRITER_CALLABLE], core, block, blocks


def explain_stale_line(
    site: Site, sites: Sequence[Site], values: Sequence[int], writer: str, write: Site
) -> tuple[str, str]:
    assert site.access
    element = _element(site.access, values)
    what = f"it reads {element} from a cached line that is older than a write to it by {writer}."
    if values[abi.FINDING] == abi.ERASES:
        what = (
            f"it stores {element} into a cached line that is older than a write by {writer}. The "
            "whole line is written back, which undoes that write."
        )
    return "stale-read", (
        f"{what} Add `pl.dcci({_tensor(site.access, values)})` before this line, after the wait "
        f"for that write.\n{quoted(sites[values[abi.FILL_SITE]], 'the line was cached at')}\n"
        f"{quoted(write, 'the write is at')}"
    )


def explain_late_access(access: Access, is_remote: bool) -> tuple[str, str, str]:
    """The kind of error, the problem and the remedy, for an access that outlasts a sync."""
    step = "the `pl.sync_all()`, `pl.notify` or FIFO operation"
    if access.pipe == "S":
        tensor = f"pl.peer({access.name}, rank)" if is_remote else access.name
        return (
            "unflushed-store",
            "That scalar store is still in its core's data cache when the other core is told to go "
            "on, and the whole 64-byte line is written back later.",
            f"Add `pl.dcci({tensor})` after the store, before {step}.",
        )
    return (
        "pipe-hazard",
        f"That transfer on {access.pipe} may not be over when the other core is told to go on.",
        f"Add {flag_pair(access.pipe, 'S', access)} after it, before {step}.",
    )


def explain_hazard(site: Site, sites: Sequence[Site], values: Sequence[int]) -> tuple[str, str]:
    """The kind of error, and what happened. The lines of `site` itself are left to the caller."""
    finding, other = values[abi.FINDING], sites[values[abi.OTHER_SITE]]
    assert site.access and other.access
    if finding in (abi.SET_TWICE, abi.LEFT_SET):
        return "pipe-hazard", _misused_flag(site.access, other, finding, values[abi.WHERE])
    if finding == abi.UNWRITTEN_USE:
        return "uninitialized", _unwritten(site, other, other.access, values)
    element = _element(site.access, values)
    if finding == abi.UNORDERED:
        return "pipe-hazard", _unordered(site, other, element)
    flush = f"`pl.dcci({_tensor(site.access, values)})`"
    if finding == abi.LEFT_DIRTY:
        return "unflushed-store", (
            f"its scalar store to {element} is still in its data cache when it returns, so later "
            f"tasks may read the old value. Barriers flush nothing: add {flush} after the last "
            "store."
        )
    if finding == abi.BYPASSED:
        effect = (
            "writes to that 64-byte line in GM, which the cached line will overwrite"
            if other.access.writes
            else "reads the old value from GM"
        )
        return "unflushed-store", (
            f"its scalar store to {element} is still in its data cache when {other.access.pipe} "
            f"{effect}. Add {flush} between the two.\n{quoted(other, 'the later access is at')}"
        )
    return explain_stale_line(site, sites, values, f"its own {other.access.pipe} pipe", other)


def quoted(site: Site, label: str) -> str:
    return "\n".join([site.source.quoted(label), *(x.quoted("called from") for x in site.calls)])


def flag_pair(src: str, dst: str, access: Access) -> str:
    flag = f"pl.Pipe.{src}, pl.Pipe.{dst}, {dict(access.spare_flags).get((src, dst), 0)}"
    return f"`pl.set_flag({flag})` and `pl.wait_flag({flag})`"


def _unordered(site: Site, other: Site, element: str) -> str:
    later, earlier = site.access, other.access
    assert later and earlier
    alias = f" as `{earlier.name}`" if earlier.name not in (None, later.name) else ""
    remedy = f"Add {flag_pair(earlier.pipe, later.pipe, later)} between the two."
    if site.source == other.source and site.calls == other.calls:
        remedy += " Give each step a line of its own, to make room."
    return (
        f"its {later.pipe} pipe {'writes' if later.writes else 'reads'} {element}, which "
        f"{earlier.pipe} may still be {'writing' if earlier.writes else 'reading'}{alias}. "
        f"{remedy}\n{quoted(other, 'the earlier access is at')}"
    )


def _misused_flag(access: Access, other: Site, finding: int, number: int) -> str:
    flag = f"flag {number} from {access.pipe} to {access.name}"
    wait = f"`pl.wait_flag(pl.Pipe.{access.pipe}, pl.Pipe.{access.name}, {number})`"
    if finding == abi.LEFT_SET:
        return (
            f"it returns with {flag} still set, which would end a wait of the core's next kernel "
            f"too early. Add {wait} before it returns, or remove this line."
        )
    return (
        f"it sets {flag}, which is set already, so one of the two is lost. Add {wait} between "
        f"them, or use another id.\n{quoted(other, 'it was first set at')}"
    )


def _unwritten(site: Site, origin: Site, read: Access, values: Sequence[int]) -> str:
    element = _element(read, values)
    remedy = (
        "Write it first, load with `pad=`, or leave it out with a slice or `pl.with_valid`. A "
        "buffer starts with whatever the core's last kernel left there."
    )
    if (site.source, site.calls) == (origin.source, origin.calls):
        return f"it uses {element}, which nothing has written. {remedy}"
    return (
        f"it uses element [{values[abi.INDEX]}, {values[abi.INDEX + 1]}] of a tile that is "
        f"computed from memory which nothing has written, starting at {element}. {remedy}\n"
        f"{quoted(origin, 'that was read at')}"
    )


def _tensor(access: Access, values: Sequence[int]) -> str:
    return f"pl.peer({access.name}, rank)" if values[abi.WHERE] else str(access.name)


def _element(access: Access, values: Sequence[int]) -> str:
    if access.rank is not None:
        index = values[abi.INDEX : abi.INDEX + access.rank]
        return f"`{_tensor(access, values)}[{', '.join(map(str, index))}]`"
    if access.layout is None:
        return f"the tile `{access.name}`" if access.name else "a temporary tile"
    inside = ", ".join(map(str, _index_in(access.layout, values[abi.WHERE])))
    return f"`{access.name}[{inside}]`" if access.name else f"element [{inside}] of a buffer"


def _index_in(layout: BufferLayout, address: int) -> list[int]:
    slot, rest = divmod(address - layout.start, layout.slot_step)
    row, rest = divmod(rest, layout.row_step)
    slots = np.unravel_index(slot, layout.shape[:-2]) if len(layout.shape) > 2 else ()
    return [*map(int, slots), row, rest // layout.column_step][-len(layout.shape) :]
