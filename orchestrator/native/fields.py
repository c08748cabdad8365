"""What a trace's `rows` and `columns` tell the native code of `formatting`."""

from runtime.records import I64, Array, Record, record

TEXT, WHOLE, THOUSANDTHS = range(3)
LONGEST_NUMBER = 21  # bytes


@record
class Field(Record):
    kind: I64
    values: Array[I64]  # one for each row; null for a TEXT that is always the first
    text: I64  # an address: text n lies from `starts[n]` to `starts[n + 1]`
    starts: Array[I64]
