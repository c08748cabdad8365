"""Launch metadata, as in an `.ascend.meta` section: a 16-bit type, a 16-bit length, the value."""

import enum
import struct
from collections.abc import Mapping

_HEADER = struct.Struct("<HH")
_VALUE_BYTES = 4


class Tag(enum.IntEnum):
    COMPILER_UB = 7
    WARP_STACK = 9
    DIVERGENCE_STACK = 10
    VF_TYPE = 12


class VfType(enum.IntEnum):
    """The kinds of vector function in a binary."""

    NONE = 1
    SIMD = 2
    SIMT = 3
    MIXED = 4


SIMT_RESERVE_BYTES = 8 << 10  # of UB, which the compiler takes in any binary with SIMT code


def encode(values: Mapping[Tag, int]) -> bytes:
    return b"".join(
        _HEADER.pack(tag, _VALUE_BYTES) + min(value, 0xFFFFFFFF).to_bytes(_VALUE_BYTES, "little")
        for tag, value in sorted(values.items())
    )


def decode(tlvs: bytes) -> dict[Tag, int]:
    values = {}
    while tlvs:
        tag, length = _HEADER.unpack_from(tlvs)
        end = _HEADER.size + length
        values[Tag(tag)] = int.from_bytes(tlvs[_HEADER.size : end], "little")
        tlvs = tlvs[end:]
    return values


def bears_simt(values: Mapping[Tag, int]) -> bool:
    return values.get(Tag.VF_TYPE) in (VfType.SIMT, VfType.MIXED)
