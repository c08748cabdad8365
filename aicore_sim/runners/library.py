"""A shared library as the host holds it: read once, checked without running it, packed for GM."""

import ctypes
import functools
import platform
import struct
from collections.abc import Iterator
from typing import NamedTuple

from aicore_sim import abi
from aicore_sim.core.runner_records import Image, Part
from runtime.machine_code import ELF_SYMBOL

ELF_IDENT = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian
ELF_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
ET_DYN = 3
MACHINE = {"x86_64": 62, "aarch64": 183}[platform.machine()]

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SHT_DYNSYM = 11
_STB_WEAK, _STB_GNU_UNIQUE = 2, 10
_INFO_OFFSET = 4  # of a symbol's binding and type


class Library(NamedTuple):
    path: bytes
    content: bytes


@functools.lru_cache(maxsize=64)
def prepared(content: bytes) -> bytes:
    """The bytes to load. Raises ValueError, saying what is wrong with the file."""
    if not content.startswith(ELF_IDENT):
        raise ValueError("is not a 64-bit ELF shared library. Build one with `-shared -fPIC`")
    patched, defined = bytearray(content), []
    try:
        _, kind, machine, *_ = ELF_HEADER.unpack_from(content)
        if machine != MACHINE:
            raise ValueError(f"was built for another processor than this {platform.machine()}")
        if kind != ET_DYN:
            raise ValueError("is not a shared library. Link it with `-shared -fPIC`")
        for offset, name, info in _defined_symbols(content):
            defined.append(name)
            # C++'s inline variables are one per process, whichever library came first. A kernel
            # would then see another's constants, or those of its own last build.
            if info >> 4 == _STB_GNU_UNIQUE:
                patched[offset + _INFO_OFFSET] = _STB_WEAK << 4 | info & 0xF
    except (struct.error, IndexError, OverflowError):
        raise ValueError("is cut short or damaged. Build it again") from None
    entry = abi.KERNEL_ENTRY.encode()
    if entry not in defined:
        mangled = any(name.startswith(b"_Z") and entry in name for name in defined)
        remedy = 'Declare it `extern "C"`' if mangled else "Define it, with default visibility"
        raise ValueError(f"does not export `void {abi.KERNEL_ENTRY}(int64_t *args)`. {remedy}")
    return bytes(patched)


def _defined_symbols(content: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Each one's place in the file, its name, and its binding and type."""
    header = ELF_HEADER.unpack_from(content)
    first, count = header[6], header[12]
    sections = [_SECTION.unpack_from(content, first + n * _SECTION.size) for n in range(count)]
    for _, kind, _, _, start, size, names_section, *_ in sections:
        if kind == _SHT_DYNSYM:
            names = sections[names_section][4]
            for offset in range(start, start + size, ELF_SYMBOL.size):
                name, info, _, section, _, _ = ELF_SYMBOL.unpack_from(content, offset)
                if section:
                    yield offset, content[names + name : content.find(0, names + name)], info


@functools.lru_cache(maxsize=64)
def image_of(libraries: tuple[Library | None, ...]) -> bytes:
    """A callable's code, from the library for each seat."""
    image, body = Image(), b""
    for seat, library in enumerate(libraries):
        if library:
            offset = ctypes.sizeof(Image) + len(body)
            image.parts[seat] = Part(offset, len(library.content), len(library.path))
            body += library.content + library.path
    return bytes(image) + body
