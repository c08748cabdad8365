"""Fixed record layouts, each declared once as an annotated class.

Python sees a record as a ctypes structure. Native code sees a pointer with the same field names
(`runtime.native.pointers`), and the kernel compiler reads `fields()` for offsets.

    @record
    class Edge(Record):
        count: I32                                # a number
        tail: Annotated[Shared, OWN_LINE]         # acquire and release, on a new cache line
        next: "Edge"                              # a pointer to a record
        marks: Array[U8]                          # a pointer to numbers or records
        shape: Annotated[Array[U32], Inline(5)]   # five numbers, in place
        bell: Annotated[Doorbell, Inline()]       # a record, in place

From Python, a pointer field is a plain address, and a `Shared` field has no ordering.
"""

import ctypes
import functools
import sys
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args, get_origin

CACHE_LINE = 64
OWN_LINE = "starts a cache line"
_ORDERED = "loads acquire and stores release"

U8 = Annotated[int, ctypes.c_uint8]
U16 = Annotated[int, ctypes.c_uint16]
I32 = Annotated[int, ctypes.c_int32]
U32 = Annotated[int, ctypes.c_uint32]
I64 = Annotated[int, ctypes.c_int64]
Shared = Annotated[I64, _ORDERED]

T = TypeVar("T")
R = TypeVar("R", bound="Record")


class Record(ctypes.Structure):
    """The base of every layout."""


class Array(Generic[T]):
    """Annotates consecutive numbers or records."""

    def __getitem__(self, index: int) -> T:
        raise NotImplementedError("Array is only an annotation")

    def __setitem__(self, index: int, value: T) -> None:
        raise NotImplementedError("Array is only an annotation")


class Inline(NamedTuple):
    """Stores a record, or `length` items of an array, in place of a pointer."""

    length: int = 1


class Field(NamedTuple):
    offset: int
    target: Any  # a ctypes integer type, a record class, a record's name, or ArrayOf
    inline: bool
    ordered: bool


class ArrayOf(NamedTuple):
    item: Any  # a ctypes integer type or a record class


_FIELDS: dict[type, dict[str, Field]] = {}


def record(cls: type[R]) -> type[R]:
    """Lay out the annotated fields in order, with C's alignment."""
    members: list[tuple[str, Any]] = []
    layout: dict[str, Field] = {}
    offset, record_alignment = 0, 1

    def pad_to(alignment: int) -> None:
        nonlocal offset
        if gap := -offset % alignment:
            members.append((f"_padding{offset}", ctypes.c_uint8 * gap))
            offset += gap

    for name, annotation in cls.__annotations__.items():
        target, notes = parse_annotation(annotation)
        inline = next((note for note in notes if isinstance(note, Inline)), None)
        storage = _storage(target, inline)
        alignment = CACHE_LINE if OWN_LINE in notes else ctypes.alignment(storage)
        record_alignment = max(record_alignment, alignment)
        pad_to(alignment)
        members.append((name, storage))
        layout[name] = Field(offset, target, inline is not None, _ORDERED in notes)
        offset += ctypes.sizeof(storage)
    pad_to(record_alignment)
    cls._fields_ = members
    _FIELDS[cls] = layout
    return cls


@functools.cache
def fields(cls: type[Record]) -> dict[str, Field]:
    """The record's fields, with pointers to later records resolved."""
    names = vars(sys.modules[cls.__module__])
    return {
        name: field._replace(target=names[field.target]) if isinstance(field.target, str) else field
        for name, field in _FIELDS[cls].items()
    }


def is_number(target: Any) -> bool:
    return isinstance(target, type) and not issubclass(target, Record)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def parse_annotation(annotation: Any) -> tuple[Any, list[Any]]:
    """What a field holds or points at (see `Field.target`), and the notes attached to it."""
    base, *notes = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    if base is int:
        return notes[0], notes
    if get_origin(base) is Array:
        return ArrayOf(parse_annotation(get_args(base)[0])[0]), notes
    return base, notes


def _storage(target: Any, inline: Inline | None) -> Any:
    if inline is None:
        return target if is_number(target) else ctypes.c_int64
    return target.item * inline.length if isinstance(target, ArrayOf) else target
