"""Writing a table as JSON, a row to a line. Callers quote their texts with `json` beforehand."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.connection import host_code
from orchestrator.tracing.layouts import LONGEST_NUMBER, TEXT, THOUSANDTHS, WHOLE, Field

_ROWS_AT_ONCE = 4096


class Texts(NamedTuple):
    """Text n lies from `starts[n]` to `starts[n + 1]`."""

    content: np.ndarray
    starts: np.ndarray


class Column(NamedTuple):
    kind: int
    values: np.ndarray | None
    texts: Texts | None = None


def pick(texts: Iterable[str] | Texts, numbers: np.ndarray | None) -> Column:
    """Each row has the text of its number."""
    if not isinstance(texts, Texts):
        encoded = [text.encode() for text in texts]
        starts = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        texts = Texts(np.frombuffer(b"".join(encoded), np.uint8), starts)
    return Column(TEXT, numbers, texts)


def whole(values: np.ndarray) -> Column:
    return Column(WHOLE, values)


def thousandths(values: np.ndarray) -> Column:
    return Column(THOUSANDTHS, values)


def rows(*parts: str | Column) -> Iterator[np.ndarray]:
    """The bytes of every row, in pieces of a bounded size. A string is the same in each row."""
    columns = _columns(parts)
    for first in range(0, _length(columns), _ROWS_AT_ONCE):
        yield _format(columns, slice(first, first + _ROWS_AT_ONCE)).content


def rows_as_texts(*parts: str | Column) -> Texts:
    return _format(_columns(parts), slice(None))


def json_list(key: str, pieces: Iterable[bytes | np.ndarray]) -> Iterator[bytes | memoryview]:
    """A further member of an object. Every item must begin with a comma and a new line."""
    yield f',\n"{key}": ['.encode()
    for number, piece in enumerate(pieces):
        yield memoryview(piece)[number == 0 :]  # type: ignore[arg-type]
    yield b"\n]"


def _columns(parts: Iterable[str | Column]) -> list[Column]:
    return [pick([part], None) if isinstance(part, str) else part for part in parts]


def _length(columns: list[Column]) -> int:
    (length,) = {len(column.values) for column in columns if column.values is not None}
    return length


def _format(columns: list[Column], chosen: slice) -> Texts:
    count = len(range(_length(columns))[chosen])
    fields, kept, room = (Field * len(columns))(), [], 0
    for field, (kind, values, texts) in zip(fields, columns, strict=True):
        field.kind, numbers = kind, np.zeros(count, np.int64)
        if values is not None:
            kept.append(numbers := np.ascontiguousarray(values[chosen], np.int64))
            assert numbers.min(initial=0) >= 0
            field.values = numbers.ctypes.data
        if texts:
            field.text, field.starts = texts.content.ctypes.data, texts.starts.ctypes.data
            room += int((texts.starts[numbers + 1] - texts.starts[numbers]).sum())
        else:
            room += count * LONGEST_NUMBER
    content, starts = np.empty(room, np.uint8), np.zeros(count + 1, np.int64)
    host_code().function("format_rows", 5)(
        ctypes.addressof(fields), len(fields), count, content.ctypes.data, starts.ctypes.data
    )
    return Texts(content[: starts[-1]], starts)
