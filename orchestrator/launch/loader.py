"""Packs a kernel into GM, once the dispatcher's launch metadata is found to allow it.

A callable is its TLVs, its format strings and then its code. On the chip every kernel is reached
through the dispatcher's function pointer, so it is the dispatcher's TLVs that set the core up.
"""

from aicore_sim import abi, metadata
from aicore_sim.compiled import CompiledKernel, Site
from aicore_sim.lang import Kernel
from aicore_sim.metadata import SIMT_RESERVE_BYTES, Tag, VfType
from orchestrator.connection import Connection
from runtime.board import Callable
from runtime.errors import UsageError, format_bytes
from runtime.records import round_up
from runtime.settings import Settings

_UB_UNIT = 128
_UB_LIMIT, _SIMT_UB_LIMIT = 256 << 10, 224 << 10
_UB_WITHOUT_REQUEST = 128 << 10  # the SIMT data cache takes the rest
_MISALIGNED = (
    "its code is at {0:#x} in GM, which is {1} modulo 16. SIMT code must be 16-byte aligned (other "
    "code needs 4), or the chip hangs with no error code. Pad the callable's header; here, remove "
    "`faults.code_offset`."
)


def dispatcher_tlvs(settings: Settings) -> bytes:
    if not settings.faults.dispatcher_tlvs:  # all that a compiler sees in a function pointer
        return metadata.encode({Tag.VF_TYPE: VfType.NONE})
    return metadata.encode(
        {Tag.COMPILER_UB: SIMT_RESERVE_BYTES, Tag.VF_TYPE: settings.faults.dispatcher_vf_type}
    )


def sites_of(kernel: Kernel, compiled: CompiledKernel) -> tuple[Site, ...]:
    """The kernel's own, and then its launch's."""
    return (*compiled.sites, Site("simt-misaligned", kernel.source, _MISALIGNED))


def refusal(dispatcher: bytes, kernel: bytes, dynamic_ub_bytes: int) -> str | None:
    """Why a dispatcher with these TLVs cannot launch a kernel with those, if it cannot."""
    offered, wanted = metadata.decode(dispatcher), metadata.decode(kernel)
    vf_type = offered[Tag.VF_TYPE]
    if metadata.bears_simt(wanted) and not metadata.bears_simt(offered):
        return (
            f"it has SIMT code, but the dispatcher's TLVs give VF type {vf_type}, which has none. "
            "A dispatcher needs TLV 12 to be 4 (mixed), and 8 KiB in TLV 7."
        )
    if vf_type == VfType.SIMT and wanted[Tag.VF_TYPE] in (VfType.SIMD, VfType.MIXED):
        return (
            "it has SIMD code, but the dispatcher's TLVs give VF type 3 (SIMT only). "
            "A dispatcher needs TLV 12 to be 4 (mixed)."
        )
    static = offered.get(Tag.COMPILER_UB, 0)
    total = round_up(static + dynamic_ub_bytes, _UB_UNIT)
    limit = _SIMT_UB_LIMIT if metadata.bears_simt(offered) else _UB_LIMIT
    if total > limit:
        return (
            f"the dispatcher's {format_bytes(static)} of UB (TLV 7) and "
            f"{format_bytes(dynamic_ub_bytes)} of dynamic UB round up to {total:,} bytes, and VF "
            f"type {vf_type} allows {format_bytes(limit)}. Ask for at most "
            f"{format_bytes(limit - static)} of dynamic UB."
        )
    used = wanted[Tag.COMPILER_UB] - SIMT_RESERVE_BYTES
    if metadata.bears_simt(wanted) and used > max(dynamic_ub_bytes, _UB_WITHOUT_REQUEST):
        return (
            f"it uses {format_bytes(used)} of UB, but the dispatcher asks for "
            f"{format_bytes(dynamic_ub_bytes)} of dynamic UB, so the SIMT data cache would "
            "overwrite the rest. Ask for as much as the kernel uses."
        )
    return None


class Loader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._dispatcher = dispatcher_tlvs(connection.settings)

    def load(self, record: Callable, kernel: Kernel, compiled: CompiledKernel) -> None:
        connection, faults = self._connection, self._connection.settings.faults
        if reason := refusal(self._dispatcher, compiled.metadata, faults.dynamic_ub_bytes):
            raise UsageError(
                "simt-launch",
                f"kernel `{kernel.name}` cannot be launched: {reason}\n"
                + kernel.source.quoted("kernel at"),
            )
        if compiled.strings and not connection.printer:
            from orchestrator.printing import Printer

            connection.printer = Printer(connection)
        header = compiled.metadata + compiled.strings
        code_start = round_up(len(header), abi.SIMT_ALIGNMENT) + faults.code_offset
        start = connection.place(header.ljust(code_start, b"\0") + compiled.code)
        record.metadata_offset, record.metadata_bytes = start, len(compiled.metadata)
        record.strings_offset = start + len(compiled.metadata)
        record.code_offset, record.code_bytes = start + code_start, len(compiled.code)
        record.misaligned_site = len(compiled.sites)
        record.is_native = kernel.is_native
