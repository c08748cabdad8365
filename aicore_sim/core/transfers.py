"""The parts of loads and stores that are the same in every kernel, and so are compiled once."""

from aicore_sim.abi import TensorDescriptor
from aicore_sim.core.services import core_fail
from aicore_sim.core.state import Core
from runtime.native.functions import export, native
from runtime.native.pointers import bytes_at, words_at
from runtime.native.system import ceil_log2, copy_element, memchr, memcpy
from runtime.records import I64, Array
from runtime.shadow_states import UNWRITTEN, WRITTEN

_STRIP = 4
_EACH_BYTE = 0x0101010101010101
_LONG_RUN = 256  # from here on, a call of `memchr` pays


@export
def core_copy_block(
    core: Core,
    shift: int,
    rows: int,
    columns: int,
    target: int,
    target_down: int,
    target_across: int,
    source: int,
    source_down: int,
    source_across: int,
) -> None:
    if target_across == source_across == 1 << shift:
        size = columns << shift
        if target_down == source_down == size:
            rows, size = 1, rows * size
        for row in range(rows):
            memcpy(target + row * target_down, source + row * source_down, size)
        return
    # Down narrow strips, so that a transposed side uses its cache lines up in turn.
    steps = target_down, target_across, source_down, source_across
    for column in range(0, columns & -_STRIP, _STRIP):
        to, origin = target + column * target_across, source + column * source_across
        if shift == 2:  # the usual sizes get a loop of their own
            _copy_strip(to, origin, rows, _STRIP, 2, *steps)
        elif shift == 1:
            _copy_strip(to, origin, rows, _STRIP, 1, *steps)
        else:
            _copy_strip(to, origin, rows, _STRIP, shift, *steps)
    for column in range(columns & -_STRIP, columns):
        to, origin = target + column * target_across, source + column * source_across
        _copy_strip(to, origin, rows, 1, shift, *steps)


@native
def _copy_strip(
    target: int,
    source: int,
    rows: int,
    columns: int,
    shift: int,
    target_down: int,
    target_across: int,
    source_down: int,
    source_across: int,
) -> None:
    for _ in range(rows):
        for column in range(columns):
            copy_element(target + column * target_across, source + column * source_across, shift)
        target, source = target + target_down, source + source_down


@export
def core_require_written(
    core: Core,
    site: int,
    tensor: TensorDescriptor,
    offset: int,
    rows: int,
    columns: int,
    down: int,
    across: int,
) -> None:
    first = tensor.shadow + offset
    if not _visit(first, rows, columns, down, across, False):
        return
    for row in range(rows):
        for column in range(columns):
            if bytes_at(first)[row * down + column * across] == UNWRITTEN:
                find_index(tensor, offset + row * down + column * across, core.context.fault_values)
                core_fail(core, site)


@export
def core_mark_written(
    core: Core,
    tensor: TensorDescriptor,
    offset: int,
    rows: int,
    columns: int,
    down: int,
    across: int,
) -> None:
    tensor.newly_written += _visit(tensor.shadow + offset, rows, columns, down, across, True)


@native
def _visit(first: int, rows: int, columns: int, down: int, across: int, marks: bool) -> int:
    """Roughly how many shadow bytes it marks, or else finds unwritten; 0 only if none."""
    if columns == 1 or (rows > 1 and down < across):
        rows, down, columns, across = columns, across, rows, down
    if across == 1 and down == columns:
        rows, columns = 1, rows * columns
    total, words = 0, columns // 8 if across == 1 else 0
    for row in range(rows):
        start = first + row * down
        total += _mark_words(start, words) if marks else _has_unwritten(start, words)
        for column in range(8 * words, columns):
            state = bytes_at(start + column * across)
            total += state[0] != WRITTEN if marks else state[0] == UNWRITTEN
            if marks:
                state[0] = WRITTEN
    return total


@native
def _mark_words(address: int, count: int) -> int:
    words, changed = words_at(address), 0
    for index in range(count):
        changed += words[index] != WRITTEN * _EACH_BYTE
        words[index] = WRITTEN * _EACH_BYTE
    return 8 * changed


@native
def _has_unwritten(address: int, count: int) -> bool:
    if 8 * count >= _LONG_RUN:
        return memchr(address, UNWRITTEN, 8 * count) != 0
    borrows = 0  # taking 1 from a zero byte sets its top bit
    for index in range(count):
        word = words_at(address)[index] ^ UNWRITTEN * _EACH_BYTE
        borrows |= word - _EACH_BYTE & ~word
    return borrows >> 7 & _EACH_BYTE != 0


@native
def find_index(tensor: TensorDescriptor, offset: int, index: Array[I64]) -> None:
    """Of the tensor's element that is this many from the start of its buffer."""
    rest, left = offset - tensor.origin, 0
    for axis in range(tensor.rank):
        index[axis] = 0
        left |= (tensor.shape[axis] > 1) << axis
    while left:
        widest = ceil_log2(left & -left)
        for axis in range(tensor.rank):
            if left >> axis & 1 and tensor.strides[axis] > tensor.strides[widest]:
                widest = axis
        index[widest], rest = divmod(rest, tensor.strides[widest])
        left &= ~(1 << widest)
