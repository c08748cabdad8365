"""What goes into the kernel compiler, and what comes out."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from runtime.board import NO_SITE
from runtime.errors import SourceLine

CoreType = Literal["aic", "aiv"]
ParameterKind = Literal["in", "out", "inout", "int", "float", "bool", "const", "number"]
TENSOR_KINDS = ("in", "out", "inout")


class Parameter(NamedTuple):
    name: str
    kind: ParameterKind


class TensorSpec(NamedTuple):
    """A tensor argument as the compiler sees it. Strides are known only at run time."""

    dtype: np.dtype
    shape: tuple[int, ...]


class TensorUse(NamedTuple):
    """What compiled code assumes of a tensor argument, and how it touches it."""

    shape: tuple[int | None, ...]  # None where any extent will do
    scalar_stores: bool  # written through the data cache
    signals_only: bool = False  # only notified or waited on, so such tasks need no order


class FixedAccess(NamedTuple):
    """See `runtime.board.FixedAccess`."""

    elements: int = 0
    load_site: int = NO_SITE
    store_site: int = NO_SITE


class Watching(NamedTuple):
    """What the checks between cores need to know of a kernel."""

    logged_slots: int = 0  # a bit for each tensor whose accesses it can log
    atomic_slots: int = 0  # and for each of those that it only updates atomically
    private_slots: tuple[int, ...] = ()  # or on which blocks cannot race, by the grid's axis
    private_in_block: int = 0  # or the cores of one block
    tile_slots: int = 0  # or that only logged stores of large tiles change
    order: int = 0  # see `runtime.history`
    fixed_accesses: tuple[FixedAccess, ...] | None = None  # by slot, if that is all that it does


class Capture(NamedTuple):
    """A constant that the code was built with: `holder[name]` of a dict, else an attribute."""

    holder: Any
    name: str
    value: Any


class BufferLayout(NamedTuple):
    """Turns an address into an index of a `pl.buffer`."""

    shape: tuple[int, ...]
    start: int
    slot_step: int
    row_step: int
    column_step: int


class Access(NamedTuple):
    """What a site does, for the reports that name two sites (`hazard_reports`)."""

    pipe: str
    writes: bool
    name: str | None  # of the tensor, buffer or tile; of a flag's other pipe
    rank: int | None  # of a tensor
    layout: BufferLayout | None
    spare_flags: tuple[tuple[tuple[str, str], int], ...]  # for two pipes, an id to suggest


class Site(NamedTuple):
    """A place where a kernel may stop: a check, a loop back-edge or a wait."""

    kind: str  # the kind of error, if a check fails here
    source: SourceLine
    template: str  # for `str.format`, with the core's fault values: what happened and the remedy
    calls: tuple[SourceLine, ...] = ()  # the helper calls that lead here, innermost first
    access: Access | None = None  # in place of the kind and the template
    thread_access: TensorSpec | None = None  # what a thread accesses; the template is its name


class Occupant(NamedTuple):
    address: int
    size: int
    label: str


class MemoryMap(NamedTuple):
    """One on-chip memory of one kernel. Tiles share bytes, by their lifetimes."""

    kernel: str
    memory: str
    capacity: int
    occupants: tuple[Occupant, ...]


@dataclass(frozen=True, kw_only=True)
class CompiledKernel:
    """One specialisation of a kernel."""

    code: bytes  # an object file that defines `abi.KERNEL_ENTRY`
    metadata: bytes  # TLVs; see `aicore_sim.metadata`
    strings: bytes  # the formats of its prints, each ended by a zero byte
    tensors: tuple[TensorUse, ...]  # one for each tensor parameter, in order
    sites: tuple[Site, ...]
    sync_start: bool  # its blocks wait for each other, so all must hold cores at once
    # Of a MIX task: the name of the kernel for each `CoreContext.place`, or None. The entry is
    # called on each of those cores of a cluster.
    cluster_parts: tuple[str | None, ...] = ()
    watching: Watching
    memories: tuple[MemoryMap, ...] = ()
    captures: tuple[Capture, ...]  # if one of them changes, the code is out of date
