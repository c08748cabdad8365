"""Reads bundle text, and enforces the rules that hold within one header."""

import contextlib
import re
from collections.abc import Iterator

from aicore_sim.bundles.syntax import (
    ALL_PES,
    ATTRIBUTES,
    HAND_SIZE,
    HANDS,
    LARGEST_TILE,
    PE_MASKS,
    REGISTERS,
    SMALLEST_TILE,
    Address,
    Binding,
    Bundle,
    BundleError,
    Destination,
    Fault,
    Free,
    Line,
    Scalar,
    SetRegister,
    power_of_two_from,
)
from runtime.errors import UsageError

MAX_CHARACTERS = 1 << 20
_MAX_BINDINGS, _MAX_LINE = 4, 1000
_ENCODINGS = {(0, 26): "TSEL", (1, 26): "TSELS"}  # by (mode, function): the two that we know

_FORMS = {
    "BSTART": "BSTART.VEC TSEL, U16    (or BSTART.TEPL 0, 26, U16; or BSTART.TLOAD U16)",
    "B.DATR": "B.DATR FP16, ZERO, LT, RINT, SAT    (any of these fields, and once in a header)",
    "B.DIM": "B.DIM zero, 128, ->LB0    (once each for LB0, LB1 and LB2)",
    "B.IOT": "B.IOT t#1, u#1, mask=1111, last, ->t<512B>    (up to four, `last` on the final one)",
    "B.IOR": "B.IOR a0, a1    (up to three registers, and once in a header)",
    "B.IOS": "B.IOS S0, mask=1111",
    "B.FPATR": "B.FPATR    (once, in a matrix operation)",
    "BSTOP": "BSTOP    (after a BSTART and its header)",
    ".REG": ".reg a0, 0x1234    (or 1.5, or an address such as x + 256; between bundles)",
    ".FREE": ".free t#3    (between bundles)",
}
_COMMENT = re.compile(r"//|;|(?<!\S)#")
_INTEGER = re.compile(r"[-+]?(?:(0X[0-9A-F]{1,16})|[0-9]{1,20})")
_ADDRESS = re.compile(r"([^\W\d]\w*)(?:\s*\+\s*(\w+))?")
_TILE = re.compile(rf"[{HANDS.upper()}]#([0-9]{{1,4}})")
_DESTINATION = re.compile(rf"->\s*([{HANDS.upper()}])\s*<\s*([0-9]{{1,9}})\s*(B|KB|KIB)\s*>")


def _integer(word: str) -> int | None:
    match = _INTEGER.fullmatch(word)
    return None if match is None else int(word, 16 if match[1] else 10)


def parse_scalar(text: str) -> Scalar | None:
    """What a register can be set to: 64 bits, a float, or a byte of a named array."""
    word = text.strip().upper()
    if (number := _integer(word)) is not None:
        return number if -(1 << 63) <= number < 1 << 64 else None
    with contextlib.suppress(ValueError):
        if "." in word or word.lstrip("+-") in ("INF", "NAN") or "E" in word:
            return float(word)
    address = _ADDRESS.fullmatch(word)
    offset = address and _integer(address[2] or "0")
    return None if address is None or offset is None else Address(address[1].lower(), offset)


def parse(text: str, file: str) -> Iterator[Bundle | SetRegister | Free]:
    """Each statement as soon as it is complete, so that faults are found in the text's order."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError("bundle", f"{file} is too long: bundle text may hold at most 1 MiB.")
    bundle: Bundle | None = None
    for number, written in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        code = _COMMENT.split(written, maxsplit=1)[0].strip()
        if not code:
            continue
        command = _Command(code, Line(file, number, written))
        if command.name == "BSTART":
            if bundle:
                yield bundle
            bundle = command.start()
        elif command.name.startswith("."):
            command.require(not bundle, "a directive is inside a header.", "BundleControl")
            yield command.directive()
        else:
            finished = command.add_to(bundle)
            if command.name == "BSTOP":
                yield finished
                bundle = None
    if bundle:
        rule = "the text ends, and no BSTOP or BSTART has committed this bundle."
        raise BundleError("BundleControl", bundle.line_of("BSTART"), rule, str(bundle))


class _Command:
    """One line. Its encoding is checked before its place in the header."""

    def __init__(self, code: str, line: Line) -> None:
        first, *rest = code.upper().split(maxsplit=1)
        self.line = line
        self.name, _, self.unit = (
            first.partition(".") if first.startswith("BSTART.") else (first, "", "")
        )
        self.fields = [field.strip() for field in rest[0].split(",")] if rest else []
        if self.name not in _FORMS:
            rule = "this is not a command of a bundle."
            raise BundleError("IllegalInstruction", line, rule, "\n".join(_FORMS.values()))
        self.require(len(code) <= _MAX_LINE, f"a command has at most {_MAX_LINE} characters.")

    def error(self, rule: str, fault: Fault = "IllegalInstruction") -> BundleError:
        return BundleError(fault, self.line, rule, _FORMS[self.name])

    def require(self, holds: object, rule: str, fault: Fault = "IllegalInstruction") -> None:
        if not holds:
            raise self.error(rule, fault)

    def start(self) -> Bundle:
        on_vector_unit = self.unit in ("VEC", "SFU", "TEPL")
        counts = (2, 3) if on_vector_unit else (1,)
        self.require(
            self.unit and len(self.fields) in counts, "this needs an operation and a type."
        )
        *selector, type_name = self.fields
        types = ATTRIBUTES["type"]
        self.require(type_name in types, f"the type is none of {', '.join(types)}.")
        operation = selector[0] if selector else self.unit.replace(".", "_")
        if len(selector) == 2:
            mode, function = map(_integer, selector)
            if mode is None or function is None:
                raise self.error("the mode and the function must be numbers.")
            operation = _ENCODINGS.get((mode, function), f"{mode}, {function}")
        return Bundle(operation, type_name, on_vector_unit, lines={"BSTART": self.line})

    def directive(self) -> SetRegister | Free:
        if self.name == ".FREE":
            self.require(len(self.fields) == 1, "`.free` takes one tile.")
            return Free(self._tile(self.fields[0]), self.line)
        value = parse_scalar(self.fields[1]) if len(self.fields) == 2 else None
        if value is None:
            raise self.error("`.reg` takes a register, and a 64-bit number or an address.")
        self.require(self.fields[0] != "ZERO", "the register `zero` cannot be set.")
        return SetRegister(self._register(self.fields[0]), value, self.line)

    def add_to(self, bundle: Bundle | None) -> Bundle:
        target = bundle or Bundle("", "", True)
        key = self.name
        if self.name == "B.IOT":
            self._bind(target)
        elif self.name == "B.DIM":
            key = self._dimension(target)
        elif self.name == "B.DATR":
            target.attributes = self._attributes()
        elif self.name == "B.IOR":
            target.scalars = self._scalars()
        elif self.name == "B.FPATR":
            target.post_processing = tuple(self.fields)
        elif self.name == "BSTOP":
            self.require(not self.fields, "BSTOP takes no operands.")
        self.require(bundle, f"{self.name} is outside a bundle.", "BundleControl")
        is_new = key in ("B.IOT", "B.IOS") or key not in target.lines
        self.require(is_new, f"this header already has its {key}.", "BundleControl")
        target.lines.setdefault(key, self.line)
        return target

    def _register(self, word: str) -> str:
        self.require(word.lower() in REGISTERS, f"a register is one of {', '.join(REGISTERS)}.")
        return word.lower()

    def _tile(self, word: str) -> str:
        match = _TILE.fullmatch(word)
        if not match or not 1 <= int(match[1]) <= HAND_SIZE:
            raise self.error(f"a source is t, u, m or n, with #1 to #{HAND_SIZE}, not {word!r}.")
        return f"{word[0].lower()}#{int(match[1])}"

    def _dimension(self, bundle: Bundle) -> str:
        self.require(len(self.fields) == 3, "B.DIM takes a register, a number and an LB.")
        register, number = self._register(self.fields[0]), _integer(self.fields[1])
        target = re.fullmatch(r"->\s*LB([012])", self.fields[2])
        if number is None or number < 0 or not target:
            raise self.error(
                "B.DIM adds a number that is not negative, and writes LB0, LB1 or LB2."
            )
        bundle.dimensions[int(target[1])] = register, number
        return f"LB{target[1]}"

    def _attributes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for field in self.fields:
            key, _, word = (part.strip() for part in field.rpartition("="))
            key, code = key.lower(), _integer(word)
            if key in ("pad", "compare") and code in range(len(ATTRIBUTES[key])):
                word = ATTRIBUTES[key][int(code or 0)]
            keys = [
                name for name, words in ATTRIBUTES.items() if word in words and key in ("", name)
            ]
            self.require(keys, f"B.DATR has no field {field!r}.")
            self.require(keys[0] not in found, f"B.DATR has one `{keys[0]}` field.")
            found[keys[0]] = word
        return found

    def _scalars(self) -> tuple[str, ...]:
        words = [word for field in self.fields if (word := field.strip("[] "))]
        result = words.pop()[2:].strip() if words and words[-1].startswith("->") else "zero"
        self.require(len(words) <= 3, "B.IOR has three source registers.")
        return tuple(map(self._register, [*words, *["zero"] * (3 - len(words)), result]))

    def _bind(self, bundle: Bundle) -> None:
        fields, destination, mask = list(self.fields), None, ALL_PES
        if fields and fields[-1].startswith("->"):
            destination = self._destination(fields.pop())
        if last := fields[-1:] == ["LAST"]:
            fields.pop()
        if fields and (written := re.fullmatch(r"MASK\s*=\s*(.*)", fields[-1])):
            mask, _ = written[1], fields.pop()
            self.require(mask in PE_MASKS, f"a mask is one of {', '.join(PE_MASKS)}.")
        sources = tuple(map(self._tile, fields))
        self.require(len(sources) <= 2, "one B.IOT binds at most two sources.")
        earlier = bundle.bindings
        closed = earlier and earlier[-1].last
        self.require(not closed, "an earlier B.IOT said `last`.", "BundleControl")
        agrees = not earlier or earlier[0].mask == mask
        self.require(agrees, "a bundle's bindings must have one mask.", "TileLegality")
        self.require(len(earlier) < _MAX_BINDINGS, "this is a fifth binding.", "TileLegality")
        earlier.append(Binding(sources, mask, last, destination, self.line))

    def _destination(self, word: str) -> Destination:
        match = _DESTINATION.fullmatch(word)
        if not match:
            raise self.error("a destination names only a hand (t, u, m or n) and a size.")
        nbytes = int(match[2]) * (1 if match[3] == "B" else 1024)
        legal = SMALLEST_TILE <= nbytes <= LARGEST_TILE and nbytes == power_of_two_from(nbytes)
        self.require(legal, "a tile's size is a power of two from 128B to 64KB.")
        return Destination(match[1].lower(), nbytes)
