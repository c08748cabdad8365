"""C's `printf` formats: the compiler checks them, and the host applies them."""

import functools
import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

_CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*)(?P<width>\d{0,3})(?P<precision>\.\d{0,3})?(?:hh?|ll?|[zjtL])?"
    r"(?P<letter>.?)",
    re.DOTALL,
)
SIGNED, UNSIGNED, FLOATING = "dic", "uoxX", "fFeEgG"


class Conversion(NamedTuple):
    flags: str
    width: str
    precision: str  # with its point, or empty
    letter: str

    def __str__(self) -> str:
        return "%" + "".join(self)

    def padded(self, text: str) -> str:
        return f"%{'-' * ('-' in self.flags)}{self.width}s" % text


@functools.lru_cache(maxsize=1024)
def parse(template: str) -> tuple[str | Conversion, ...]:
    """Plain text and conversions, in order. Raises ValueError."""
    parts: list[str | Conversion] = []
    end = 0
    for match in _CONVERSION.finditer(template):
        parts.append(template[end : match.start()])
        end = match.end()
        if match[0] == "%%":
            parts.append("%")
        elif match["letter"] and match["letter"] in SIGNED + UNSIGNED + FLOATING + "s":
            parts.append(Conversion(*match.groups("")))
        else:
            raise ValueError(match[0])
    return (*parts, template[end:])


def apply(template: str, words: Sequence[int]) -> str:
    """Each word is an int64, or the bits of a float32."""
    values = iter(words)
    return "".join(
        part if isinstance(part, str) else _convert(part, next(values)) for part in parse(template)
    )


def _convert(conversion: Conversion, word: int) -> str:
    """Python's `%` is C's, but for the cases here."""
    flags, width, precision, letter = conversion
    if letter == "c":
        return conversion.padded(chr(word & 0xFF))
    if letter in FLOATING:
        [number] = struct.unpack("<f", struct.pack("<I", word))
        flags = flags if math.isfinite(number) else flags.replace("0", "")
        return f"%{flags}{width}{precision}{letter}" % number
    if letter in UNSIGNED:
        word %= 1 << 64
        prefix = "0" + letter if "#" in flags and word and letter in "xX" else ""
    else:
        prefix = "-" if word < 0 else "+" if "+" in flags else " " * (" " in flags)
    least = int(precision[1:] or 0) if precision else 1
    digits = format(abs(word), letter if letter in "oxX" else "d").lstrip("0").zfill(least)
    if letter == "o" and "#" in flags and digits[:1] != "0":
        digits = "0" + digits
    if "0" in flags and "-" not in flags and not precision:
        digits = digits.zfill(int(width or 0) - len(prefix))
    return conversion.padded(prefix + digits)
