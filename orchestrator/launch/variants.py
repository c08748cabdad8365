"""The kernels that a device has loaded, and the conditions under which each may be reused."""

import enum
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from aicore_sim.compiled import (
    TENSOR_KINDS,
    CompiledKernel,
    MemoryMap,
    Site,
    TensorSpec,
    Watching,
)
from aicore_sim.lang import Kernel
from orchestrator.connection import Connection
from orchestrator.launch import loader
from orchestrator.launch.arguments import specs_of
from orchestrator.launch.families import Family
from orchestrator.native.layouts import (
    ANY,
    BOOL,
    CONST,
    FLOAT,
    INT,
    NUMBER,
    TENSOR,
    Guard,
    Variant,
)
from runtime.board import (
    AIC,
    AIV,
    DISCARD,
    HOST_ACCESS,
    MIX,
    NO_KERNEL,
    READS,
    RENEW,
    REPLAY,
    SIGNALS,
    WHOLE_LINES,
    WRITES,
    Callable,
)
from runtime.dtypes import dtype_code
from runtime.errors import SourceLine, invalid_args
from runtime.limits import MAX_BLOCKS, MAX_CALLABLES, MAX_RANK

_ACCESS = {"in": READS, "out": WRITES, "inout": READS | WRITES}
_SCALAR_KINDS = {"int": INT, "float": FLOAT, "bool": BOOL, "number": NUMBER}


class Command(enum.Enum):
    """Stands in for a kernel, in a submission that the AICPU carries out itself."""

    HOST_READ, HOST_WRITE, HOST_WAITED, FIND_MARK, REPLAY, RENEW, DISCARD = range(7)

    __hash__ = object.__hash__  # Enum's is Python code, which `enqueue` must not run


# Each one's callable, its tensors' accesses, and its number of integers.
_COMMANDS: dict[Command, tuple[int, tuple[int, ...], int]] = {
    Command.HOST_READ: (HOST_ACCESS, (READS,), 0),
    Command.HOST_WRITE: (HOST_ACCESS, (WRITES,), 0),
    Command.HOST_WAITED: (HOST_ACCESS, (), 0),
    Command.FIND_MARK: (HOST_ACCESS, (READS,), 1),
    Command.REPLAY: (REPLAY, (), 1),
    Command.RENEW: (RENEW, (WRITES,), 2),
    Command.DISCARD: (DISCARD, (WRITES,), 0),
}


class Loaded(NamedTuple):
    """What messages need to know about a callable."""

    name: str
    source: SourceLine
    sites: tuple[Site, ...]
    cluster_parts: tuple[str | None, ...]
    is_simt: bool
    tensor_names: tuple[str, ...]
    memories: tuple[MemoryMap, ...]

    def tensor_name(self, position: int) -> str:
        return (*self.tensor_names, "when")[position]


class Variants:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loader = loader.Loader(connection)
        self.loaded: list[Loaded] = []
        self.first_groups: dict[object, int] = {}
        self._fingerprint = connection.builtin("fingerprint")
        self._callables: dict[tuple[Loaded, bytes], int] = {}
        self._commands = {command: self._new_family(command) for command in (None, *Command)}
        self._commands[None].add(Variant(callable=NO_KERNEL, core_count=MAX_BLOCKS), [])
        for command, (callable_, accesses, scalars) in _COMMANDS.items():
            guards = [_tensor_guard(access, ANY, ANY, ()) for access in accesses]
            self._commands[command].add(
                Variant(callable=callable_), guards + [Guard(INT)] * scalars
            )
        connection.state.predicate = _tensor_guard(READS, ANY, ANY, (1,) * MAX_RANK)

    def core_count(self, kernel: Kernel, compiled: CompiledKernel) -> int:
        """The most blocks that can run at once."""
        per_cluster = 2 if _core_type(kernel, compiled) == AIV else 1
        return per_cluster * self._connection.settings.chip.clusters

    def add(self, kernel: Kernel, args: tuple[Any, ...], compiled: CompiledKernel) -> None:
        """`args` are those that `compiled` was built for."""
        guards, uses, specs = [], iter(compiled.tensors), specs_of(kernel, args)
        for parameter, spec in zip(kernel.parameters_for(len(specs)), specs, strict=True):
            if parameter.kind in TENSOR_KINDS:
                assert isinstance(spec, TensorSpec)
                use = next(uses)
                access = _ACCESS[parameter.kind] | WHOLE_LINES * use.scalar_stores
                access |= SIGNALS * use.signals_only
                code = dtype_code(spec.dtype)
                guards.append(_tensor_guard(access, code, len(spec.shape), use.shape))
            elif parameter.kind == "const":
                guards.append(Guard(kind=CONST, constant=id(spec)))
            else:
                guards.append(Guard(kind=_SCALAR_KINDS[parameter.kind]))
        for guard, default in zip(guards[::-1], kernel.defaults[::-1], strict=False):
            guard.default = id(default)
        variant = Variant(
            callable=self._load(kernel, compiled),
            sync_start=compiled.sync_start,
            is_simt=kernel.is_simt,
            core_count=self.core_count(kernel, compiled),
        )
        # The kernel owns its family, so a kernel that the program drops takes its closure with it.
        if self not in kernel.families:
            kernel.families[self] = self._new_family(kernel)
        kernel.families[self].add(variant, guards, compiled.captures, args)

    def _new_family(self, kernel: object) -> Family:
        return Family(kernel, self.first_groups, self._fingerprint)

    def _load(self, kernel: Kernel, compiled: CompiledKernel) -> int:
        """The number of the callable. A closure that is made again and again needs only one."""
        sites = loader.sites_of(kernel, compiled)
        names = tuple(name for name, kind in kernel.parameters if kind in TENSOR_KINDS)
        loaded = Loaded(
            kernel.name,
            kernel.source,
            sites,
            compiled.cluster_parts,
            kernel.is_simt,
            names,
            compiled.memories,
        )
        key = loaded, sha256(compiled.code + compiled.metadata + compiled.strings).digest()
        if key not in self._callables:
            if len(self.loaded) == MAX_CALLABLES:
                raise invalid_args(f"a device can load at most {MAX_CALLABLES:,} distinct kernels")
            record = self._connection.board.callables[len(self.loaded)]
            self._loader.load(record, kernel, compiled)
            record.core_type = _core_type(kernel, compiled)
            places = [place for place, part in enumerate(compiled.cluster_parts) if part]
            record.places = sum(1 << place for place in places)
            record.cores_per_block = len(places) or 1
            _describe_accesses(record, compiled.watching)
            self.loaded.append(loaded)
            self._callables[key] = len(self.loaded) - 1
        return self._callables[key]


def _core_type(kernel: Kernel, compiled: CompiledKernel) -> int:
    return MIX if compiled.cluster_parts else AIC if kernel.core == "aic" else AIV


def _tensor_guard(access: int, dtype: int, rank: int, shape: Sequence[int | None]) -> Guard:
    extents = [ANY if extent is None else extent for extent in shape]
    padded = (*extents, *[ANY] * (MAX_RANK - len(extents)))
    return Guard(kind=TENSOR, access=access, dtype=dtype, rank=rank, shape=padded)


def _describe_accesses(record: Callable, watching: Watching) -> None:
    record.logged_slots, record.atomic_slots = watching.logged_slots, watching.atomic_slots
    record.tile_slots, record.order = watching.tile_slots, watching.order
    record.private_in_block = watching.private_in_block
    for axis, slots in enumerate(watching.private_slots):
        record.private_slots[axis] = slots
    record.has_fixed_accesses = watching.fixed_accesses is not None
    for slot, access in enumerate(watching.fixed_accesses or ()):
        fixed = record.fixed_accesses[slot]
        fixed.elements, fixed.load_site, fixed.store_site = access
