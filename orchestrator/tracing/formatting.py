"""Native code that turns columns into text, which takes Python longer than the run itself."""

from orchestrator.tracing.layouts import TEXT, THOUSANDTHS, Field
from runtime.native.functions import export, native
from runtime.native.pointers import bytes_at
from runtime.native.system import memcpy
from runtime.records import I64, Array

_ZERO, _POINT = b"0."


@export
def format_rows(
    fields: Array[Field], field_count: int, row_count: int, output: int, starts: Array[I64]
) -> None:
    """Row n will lie from `starts[n]` to `starts[n + 1]` of the output."""
    end = output
    for row in range(row_count):
        for index in range(field_count):
            field = fields[index]
            value = field.values[row] if field.values else 0
            if field.kind == TEXT:
                size = field.starts[value + 1] - field.starts[value]
                end = memcpy(end, field.text + field.starts[value], size) + size
            elif field.kind == THOUSANDTHS:
                end = _write_digits(end, value // 1000, 1)
                bytes_at(end)[0] = _POINT
                end = _write_digits(end + 1, value % 1000, 3)
            else:
                end = _write_digits(end, value, 1)
        starts[row + 1] = end - output


@native
def _write_digits(address: int, value: int, least: int) -> int:
    count, rest = 0, value
    while rest > 0 or count < least:
        count, rest = count + 1, rest // 10
    for place in range(count - 1, -1, -1):
        bytes_at(address)[place] = _ZERO + value % 10
        value //= 10
    return address + count
