"""Keeps a *mark* for each element of a buffer that is unwritten, or computed from such a one.

Marks are kept by *cell*: a buffer's slot, or a set of buffers that overlap. A cell that is wholly
written or wholly unwritten needs just its count, so most kernels never touch a mark.
"""

from aicore_sim.core.services import core_fail
from aicore_sim.core.state import Core
from aicore_sim.hazard_abi import FINDING, INDEX, NEVER_WRITTEN, OTHER_SITE, UNWRITTEN_USE, WHERE
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, bytes_at, words_at
from runtime.native.system import allocate, free, memchr, memcpy, memset

_ALL = -1


@export
def core_start_marks(core: Core, cells: int, size: int, zeros: int) -> None:
    hazards, needed = core.context.hazards, 8 * cells + size
    if needed > hazards.marks_capacity:
        free(address_of(hazards.cells))
        hazards.cells, hazards.marks_capacity = words_at(allocate(needed)), needed
    hazards.marks = address_of(hazards.cells) + 8 * cells
    hazards.zeros_owed = zeros
    for cell in range(cells):
        hazards.cells[cell] = _ALL


@native
def _count(address: int, pitch: int, rows: int, width: int) -> int:
    if pitch == width:
        rows, width = 1, rows * width
    total = 0
    for row in range(rows):
        marks = bytes_at(address + row * pitch)
        for column in range(width):
            total += marks[column] != 0
    return total


@native
def _is_marked(address: int, pitch: int, rows: int, width: int) -> bool:
    for row in range(rows):
        marks, highest = bytes_at(address + row * pitch), 0
        for column in range(width):
            highest |= marks[column]
        if highest:
            return True
    return False


@native
def _spell_out(core: Core, cell: int, first: int, size: int, in_use: int) -> None:
    hazards = core.context.hazards
    if hazards.cells[cell] <= 0:
        is_unwritten = hazards.cells[cell] == _ALL
        memset(hazards.marks + first, NEVER_WRITTEN if is_unwritten else 0, size)
        hazards.cells[cell] = in_use if is_unwritten else 0


@export
def core_read_marks(
    core: Core,
    cell: int,
    first: int,
    size: int,
    in_use: int,
    offset: int,
    pitch: int,
    units: int,
    rows: int,
    columns: int,
    target: int,
    target_pitch: int,
    origin: int,
    site: int,
) -> None:
    hazards = core.context.hazards
    _spell_out(core, cell, first, size, in_use)
    part = hazards.marks + first + offset
    hazards.found_marks = _is_marked(part, pitch, rows, columns * units)
    if not hazards.found_marks:
        return
    memset(hazards.marks, 0, hazards.zeros_owed)
    hazards.zeros_owed = 0
    for row in range(rows - 1, -1, -1):
        marks, copy = bytes_at(part + row * pitch), bytes_at(target + row * target_pitch)
        unwritten = memchr(address_of(marks), NEVER_WRITTEN, columns * units)
        if unwritten:
            noted = hazards.origins[origin]
            noted.site, noted.address = site, unwritten - hazards.marks
        if units == 1:
            memcpy(address_of(copy), address_of(marks), columns)
        else:
            for column in range(columns):
                copy[column] = 0
                for unit in range(units):
                    copy[column] = max(copy[column], marks[column * units + unit])
        for column in range(columns if unwritten else 0):
            copy[column] = origin if copy[column] == NEVER_WRITTEN else copy[column]


@export
def core_write_marks(
    core: Core,
    cell: int,
    first: int,
    size: int,
    in_use: int,
    offset: int,
    pitch: int,
    units: int,
    rows: int,
    columns: int,
    source: int,
    source_pitch: int,
) -> None:
    hazards, width = core.context.hazards, columns * units
    if not source and rows * width == in_use:
        hazards.cells[cell] = 0
        return
    _spell_out(core, cell, first, size, in_use)
    part = hazards.marks + first + offset
    hazards.cells[cell] -= _count(part, pitch, rows, width)
    for row in range(rows):
        marks, given = part + row * pitch, source + row * source_pitch
        if not source:
            memset(marks, 0, width)
        elif units == 1:
            memcpy(marks, given, width)
        else:
            for unit in range(width):
                bytes_at(marks)[unit] = bytes_at(given)[unit // units]
    if source:
        hazards.cells[cell] += _count(part, pitch, rows, width)


@export
def core_require_unmarked(
    core: Core, site: int, address: int, pitch: int, top: int, left: int, rows: int, columns: int
) -> None:
    if not _is_marked(address + top * pitch + left, pitch, rows, columns):
        return
    values = core.context.fault_values
    for row in range(top, top + rows):
        for column in range(left, left + columns):
            mark = bytes_at(address)[row * pitch + column]
            if mark:
                origin = core.context.hazards.origins[mark]
                values[FINDING], values[OTHER_SITE] = UNWRITTEN_USE, origin.site
                values[WHERE], values[INDEX], values[INDEX + 1] = origin.address, row, column
                core_fail(core, site)
