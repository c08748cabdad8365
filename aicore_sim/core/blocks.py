"""Strided blocks of bytes, and exactly where two of them meet."""

from aicore_sim.hazard_abi import Block
from runtime.native.functions import native

NOWHERE = 1 << 62


@native
def set_rows(block: Block, start: int, rows: int, width: int, down: int) -> None:
    if rows == 1 or down == width:
        rows, width, down = 1, rows * width, rows * width
    block.start, block.end, block.width = start, start + (rows - 1) * down + width, width
    block.rows, block.down, block.columns, block.across = rows, down, 1, down


@native
def set_block(
    block: Block, start: int, size: int, rows: int, down: int, columns: int, across: int
) -> None:
    if columns == 1 or (rows > 1 and down < across):
        rows, down, columns, across = columns, across, rows, down
    if across == size:
        set_rows(block, start, rows, columns * size, down)
    elif rows == 1:
        set_rows(block, start, columns, size, across)
    else:
        block.start, block.width = start, size
        block.end = start + (rows - 1) * down + (columns - 1) * across + size
        block.rows, block.down, block.columns, block.across = rows, down, columns, across


@native
def is_same(a: Block, b: Block) -> bool:
    if a.start != b.start or a.end != b.end or a.width != b.width:
        return False
    return a.rows == b.rows and a.down == b.down and a.across == b.across


@native
def next_byte(block: Block, address: int) -> int:
    """The block's first byte from this address on, or NOWHERE."""
    if address >= block.end:
        return NOWHERE
    if address <= block.start or block.rows == 1:
        return max(address, block.start)
    in_row = (address - block.start) % block.down
    column = in_row // block.across
    if column < block.columns and in_row - column * block.across < block.width:
        return address
    return (
        address
        - in_row
        + ((column + 1) * block.across if column + 1 < block.columns else block.down)
    )


@native
def first_shared_byte(a: Block, b: Block) -> int:
    """Or NOWHERE."""
    if a.start >= b.end or b.start >= a.end:
        return NOWHERE
    if a.rows > 1 and a.down == b.down and a.columns == b.columns == 1:  # perhaps side by side
        shift = (b.start - a.start) % a.down
        if a.width <= shift <= a.down - b.width:
            return NOWHERE
    address = a.start
    while address != NOWHERE:
        found = next_byte(b, address)
        if found == address:
            break
        address = next_byte(a, found)
    return address
