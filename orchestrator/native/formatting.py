"""Native code that groups columns and turns them into text, for a trace's `columns` and `rows`.

In Python, or by sorting, either takes longer than the run itself.
"""

from orchestrator.native.fields import TEXT, THOUSANDTHS, Field
from runtime.native.functions import export, native
from runtime.native.pointers import bytes_at
from runtime.native.system import memcpy
from runtime.records import I32, I64, Array

_ZERO, _POINT = b"0."


@export
def number_rows(
    fields: Array[Field],
    field_count: int,
    row_count: int,
    table: Array[I32],
    table_shift: int,
    numbers: Array[I64],
    firsts: Array[I64],
) -> int:
    """See `columns.distinct`. A slot of the hash table holds 0, or one more than a row's number."""
    count, mask = 0, (1 << table_shift) - 1
    for row in range(row_count):
        mixed = 0
        for index in range(field_count):
            mixed = (mixed ^ (mixed >> 29) ^ fields[index].values[row]) * 0x4F1BBCDCBFA53E0B
        slot = (mixed >> (64 - table_shift)) & mask
        while table[slot] and not _are_equal(fields, field_count, row, firsts[table[slot] - 1]):
            slot = (slot + 1) & mask
        if not table[slot]:
            firsts[count] = row
            count += 1
            table[slot] = count
        numbers[row] = table[slot] - 1
    return count


@native
def _are_equal(fields: Array[Field], field_count: int, row: int, other: int) -> bool:
    differences = 0
    for index in range(field_count):
        differences |= fields[index].values[row] ^ fields[index].values[other]
    return differences == 0


@export
def format_rows(
    fields: Array[Field], field_count: int, first: int, count: int, output: int, starts: Array[I64]
) -> None:
    """Row `first + n` will lie from `starts[n]` to `starts[n + 1]` of the output."""
    end = output
    for row in range(count):
        for index in range(field_count):
            field = fields[index]
            value = field.values[first + row] if field.values else 0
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
