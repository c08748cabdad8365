"""Writing a table as JSON, a row to a line. Callers quote their texts with `json` beforehand."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.host_code import host_code
from orchestrator.native.fields import LONGEST_NUMBER, TEXT, THOUSANDTHS, WHOLE, Field

_ROWS_AT_ONCE = 4096


class Texts(NamedTuple):
    """Text n lies from `starts[n]` to `starts[n + 1]`."""

    content: np.ndarray
    starts: np.ndarray


class Column(NamedTuple):
    kind: int
    values: np.ndarray
    texts: Texts | None = None


def pick(texts: Iterable[str] | Texts, numbers: np.ndarray) -> Column:
    """Each row has the text of its number."""
    texts = texts if isinstance(texts, Texts) else _encoded(texts)
    return Column(TEXT, np.ascontiguousarray(numbers, np.int64), texts)


def only_where(chosen: np.ndarray, *parts: str | Column) -> Column:
    """The parts in the chosen rows, and nothing in the others."""
    kept = (
        part if isinstance(part, str) else part._replace(values=part.values[chosen])
        for part in parts
    )
    content, starts = rows_as_texts(*kept)
    return pick(Texts(content, np.append(0, starts)), chosen.cumsum() * chosen)


def joined(first: str, *others: Texts) -> Texts:
    """One list of all their texts."""
    lists = [_encoded([first]), *others]
    sizes = np.concatenate([[0], *(np.diff(each.starts) for each in lists)])
    return Texts(np.concatenate([each.content for each in lists]), sizes.cumsum())


def whole(values: np.ndarray) -> Column:
    return Column(WHOLE, np.ascontiguousarray(values, np.int64))


def thousandths(values: np.ndarray) -> Column:
    return Column(THOUSANDTHS, np.ascontiguousarray(values, np.int64))


def rows(*parts: str | Column) -> Iterator[np.ndarray]:
    """The bytes of every row, in pieces. Each piece takes the place of the one before.

    A string is the same in each row.
    """
    table = _Table(parts)
    room = np.empty(min(table.length, _ROWS_AT_ONCE) * table.longest_row, np.uint8)
    for first in range(0, table.length, _ROWS_AT_ONCE):
        yield table.format(first, min(_ROWS_AT_ONCE, table.length - first), room).content


def rows_as_texts(*parts: str | Column) -> Texts:
    table = _Table(parts)
    return table.format(0, table.length, np.empty(table.length * table.longest_row, np.uint8))


def json_list(key: str, pieces: Iterable[bytes | np.ndarray]) -> Iterator[bytes | memoryview]:
    """A further member of an object. Every item must begin with a comma and a new line."""
    yield f',\n"{key}": ['.encode()
    for number, piece in enumerate(pieces):
        yield memoryview(piece)[number == 0 :]  # type: ignore[arg-type]
    yield b"\n]"


def _encoded(texts: Iterable[str]) -> Texts:
    encoded = [text.encode() for text in texts]
    starts = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return Texts(np.frombuffer(b"".join(encoded), np.uint8), starts)


class _Table:
    """Columns as native code takes them."""

    def __init__(self, parts: Iterable[str | Column]) -> None:
        self._parts = list(parts)  # native code gets only their addresses
        (self.length,) = {len(part.values) for part in self._parts if isinstance(part, Column)}
        self.longest_row = 0
        self._fields = (Field * len(self._parts))()
        for index, (field, part) in enumerate(zip(self._fields, self._parts, strict=True)):
            if isinstance(part, str):
                part = self._parts[index] = pick([part], np.empty(0))
            else:
                assert part.values.min(initial=0) >= 0
                field.values = part.values.ctypes.data
            field.kind = part.kind
            if texts := part.texts:
                field.text, field.starts = texts.content.ctypes.data, texts.starts.ctypes.data
            longest = np.diff(texts.starts).max(initial=0) if texts else LONGEST_NUMBER
            self.longest_row += int(longest)

    def format(self, first: int, count: int, room: np.ndarray) -> Texts:
        starts = np.zeros(count + 1, np.int64)
        host_code().function("format_rows", 6)(
            *(ctypes.addressof(self._fields), len(self._fields), first, count),
            *(room.ctypes.data, starts.ctypes.data),
        )
        return Texts(room[: starts[-1]], starts)
