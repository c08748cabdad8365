"""A shared library that holds only names for addresses, so that `dlsym` finds our functions."""

import struct

from aicore_sim.runners.library import ELF_HEADER, ELF_IDENT, ET_DYN, MACHINE
from runtime.machine_code import ELF_SYMBOL

_SEGMENT = struct.Struct("<IIQQQQQQ")
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_DYNAMIC = struct.Struct("<12Q")
_READ_WRITE = 6
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1  # glibc takes such a symbol's value as it is, from 2.28 on
_LARGEST_PAGE = 1 << 16


def library_of_addresses(addresses: dict[str, int]) -> bytes:
    names, symbols = b"\0", bytes(ELF_SYMBOL.size)
    for name, address in addresses.items():
        symbols += ELF_SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        names += name.encode() + b"\0"
    # One bucket, whose chain leads from the last symbol to the first.
    count = len(addresses)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    dynamic_at = ELF_HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + _DYNAMIC.size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    dynamic = _DYNAMIC.pack(
        *(_DT_HASH, hashes_at, _DT_SYMTAB, symbols_at, _DT_SYMENT, ELF_SYMBOL.size),
        *(_DT_STRTAB, names_at, _DT_STRSZ, len(names), _DT_NULL, 0),
    )
    segments = (
        _segment(_PT_LOAD, 0, names_at + len(names), _LARGEST_PAGE)
        + _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8)
        + _segment(_PT_GNU_STACK, 0, 0, 16)  # without this, stacks would be made executable
    )
    sizes = (ELF_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    header = ELF_HEADER.pack(ELF_IDENT, ET_DYN, MACHINE, 1, 0, ELF_HEADER.size, 0, 0, *sizes)
    return header + segments + dynamic + symbols + hashes + names


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
