"""Which unfinished tasks read and write which regions, and so what a new task must wait for.

A buffer's entries are sorted into grids: by kind of claim, by pitch and by the
logarithms of height and width. A grid's cells are as large as its entries, and an entry is hashed
by the cell of its top left corner, so a search visits a few cells however many views are live.

Two rules keep the edges linear in the tasks. Many readers of one region collapse into a join. And
each entry pays for a fixed amount of searching in its grid: when that is spent, as when every
column is read after every row was written, a search depends on a join of the whole grid.
"""

from runtime.aicpu.claim_order import judge
from runtime.aicpu.graph import add_edge, new_join
from runtime.aicpu.regions import covers, describe_claim, identical, overlap, span_within
from runtime.aicpu.state import Aicpu, Bucket, Entry, Grid, Grids, Node, Sequence, give_back, take
from runtime.board import SIGNALS, WRITES, TensorArgument
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, at, copy_record, size_of
from runtime.native.system import ceil_log2
from runtime.records import Array

_FLAT = 1 << 40  # the pitch of a run that crosses the rows of its buffer
_GROUP_SIZE = 8  # readers of one region that make a join
# Work is counted in cells and entries visited.
_FREE_WORK = 256
_WORK_PER_ENTRY = 64
_WORK_PER_EDGE = 8
# Claims of two kinds conflict, and so do two writes. Notifications commute, as reads do.
_READ, _WRITE, _SIGNAL = range(3)


@native
def describe_claims(cpu: Aicpu, node: Node, tensors: Array[TensorArgument], count: int) -> None:
    """Give the node an entry, not yet in the map, for each tensor that is not empty."""
    for index in range(count):
        tensor = tensors[index]
        entry = at(Entry, take(cpu.entries, size_of(Entry)))
        if not describe_claim(entry.region, tensor, cpu.board.buffers[tensor.buffer]):
            give_back(cpu.entries, address_of(entry))
            continue
        entry.node, entry.grid, entry.buffer = node, NULL, tensor.buffer
        entry.kind, entry.overwritten = claim_kind(tensor), False
        entry.slot, entry.is_loaded, entry.has_unread_values = index, False, False
        entry.next_of_node, node.entries = node.entries, entry


@native
def wait_for_conflicts(cpu: Aicpu, tasks: Sequence, node: Node, replaces: bool) -> None:
    """Add an edge from each conflicting entry. If it `replaces`, drop those that it covers."""
    claim = node.entries
    while claim:
        search(cpu, tasks, claim, replaces)
        claim = claim.next_of_node


@native
def enter_claims(cpu: Aicpu, tasks: Sequence, node: Node) -> None:
    claim = node.entries
    while claim:
        _insert(cpu, tasks.grids[claim.buffer], claim)
        claim = claim.next_of_node


@native
def conflicts_with(node: Node, claim: Entry) -> bool:
    entry = node.entries
    while entry:
        rivals = entry.buffer == claim.buffer and kinds_conflict(entry.kind, claim.kind)
        if rivals and overlap(entry.region, claim.region):
            return True
        entry = entry.next_of_node
    return False


@native
def claim_kind(tensor: TensorArgument) -> int:
    if tensor.access & SIGNALS:
        return _SIGNAL
    return _WRITE if tensor.access & WRITES else _READ


@native
def kinds_conflict(kind: int, other: int) -> bool:
    return kind != other or kind == _WRITE


@native
def forget(cpu: Aicpu, node: Node) -> None:
    """Drop a finished node's claims."""
    entry = node.entries
    while entry:
        following = entry.next_of_node
        if entry.grid:
            _unlink(entry)
        give_back(cpu.entries, address_of(entry))
        entry = following
    node.entries = NULL
    if node.grid and node.grid.join == node:
        node.grid.join = NULL


@native
def forget_buffer(tasks: Sequence, buffer: int) -> None:
    grid = tasks.grids[buffer].first
    while grid:
        while grid.count:
            _unlink(grid.newest)
        grid = grid.next


@native
def search(cpu: Aicpu, tasks: Sequence, claim: Entry, replaces: bool) -> None:
    """`wait_for_conflicts` for one claim."""
    grids, replaces = tasks.grids[claim.buffer], replaces and claim.kind == _WRITE
    previous = NULL
    grid = grids.first
    while grid:
        following = grid.next
        if grid.count:
            rivals = kinds_conflict(grid.kind, claim.kind)
            if rivals and not _search_grid(cpu, grid, claim, replaces) and not cpu.is_exact:
                add_edge(cpu, _join_of(cpu, grid), claim.node, False)
            previous = grid
        else:
            if previous:
                previous.next = following
            else:
                grids.first = following
            give_back(cpu.spare_grids, address_of(grid))
        grid = following


@native
def _search_grid(cpu: Aicpu, grid: Grid, claim: Entry, replaces: bool) -> bool:
    """Add an edge from each overlapping entry. False if the work ran out first."""
    region, pitch = claim.region, grid.pitch
    credit = min(grid.credit, grid.count * _WORK_PER_ENTRY)
    work = cpu.exact_work if cpu.is_exact else credit + _FREE_WORK
    top, bottom = region.start // pitch, (region.end - 1) // pitch
    left, width = region.start - top * pitch, span_within(region, pitch)
    if width >= pitch:
        left, width = 0, pitch
    # A box that runs off the end of its rows goes on in the next, so look one row either way too.
    for shift in range(-1, 2):
        first_column = max(left - shift * pitch - grid.max_width + 1, grid.first_column)
        last_column = min(left - shift * pitch + width - 1, grid.last_column)
        first_row = max(top + shift - grid.max_height + 1, grid.first_row)
        last_row = min(bottom + shift, grid.last_row)
        if first_column > last_column or first_row > last_row:
            continue
        rows = range(first_row >> grid.height_shift, (last_row >> grid.height_shift) + 1)
        columns = range(first_column >> grid.width_shift, (last_column >> grid.width_shift) + 1)
        if (rows.stop - rows.start) * (columns.stop - columns.start) > grid.count:
            entry = grid.newest
            while entry and work > 0:
                following = entry.next_in_grid
                work -= _visit(cpu, entry, claim, replaces)
                entry = following
            break
        for row in rows:
            for column in columns:
                work -= 1
                entry = _bucket(cpu, grid, row, column).first
                while entry and work > 0:
                    following = entry.next_in_bucket
                    if entry.grid == grid:
                        work -= _visit(cpu, entry, claim, replaces)
                    else:  # without joins, there may be any number of these
                        work -= cpu.is_exact
                    entry = following
                if work <= 0:
                    break
            if work <= 0:
                break
    grid.credit, cpu.exact_work = max(0, min(credit, work)), work
    return work > 0 or grid.count == 0


@native
def _visit(cpu: Aicpu, entry: Entry, claim: Entry, replaces: bool) -> int:
    """Order the claim after the entry if they overlap. Returns the work done."""
    if not overlap(entry.region, claim.region):
        return 1
    if cpu.judging:
        judge(cpu.judging, entry, claim)
    else:
        add_edge(cpu, entry.node, claim.node, False)
    entry.overwritten |= replaces
    # Whoever would meet a covered entry meets this writer, which waits for it.
    if replaces and covers(claim.region, entry.region):
        _unlink(entry)
        return 0
    return _WORK_PER_EDGE


@native
def _join_of(cpu: Aicpu, grid: Grid) -> Node:
    """A node that waits for every entry of the grid."""
    entry = grid.newest
    if not entry.joined:
        join = new_join(cpu)
        if grid.join:
            add_edge(cpu, grid.join, join, False)
        while entry and not entry.joined:
            add_edge(cpu, entry.node, join, False)
            entry.joined = True
            entry = entry.next_in_grid
        grid.join, join.grid = join, grid
    return grid.join


@native
def _insert(cpu: Aicpu, grids: Grids, entry: Entry) -> None:
    region = entry.region
    if region.rank:
        pitch, height = region.strides[region.rank - 1], region.sizes[region.rank - 1]
    else:
        # A piece of one row takes the buffer's pitch, so that a column does not meet every piece.
        pitch, height = cpu.board.buffers[entry.buffer].pitch, 1
    width = region.end - region.start - (height - 1) * pitch
    row = region.start // pitch
    column = region.start - row * pitch
    if width > pitch or (region.rank == 0 and column + width > pitch):
        pitch, row, column, height, width = _FLAT, 0, region.start, 1, region.end - region.start
    grid = _grid_for(cpu, grids, pitch, ceil_log2(height), ceil_log2(width), entry.kind)
    if grid.count == 0:
        grid.join, grid.credit, grid.max_height, grid.max_width = NULL, 0, 0, 0
        grid.first_row = grid.last_row = row
        grid.first_column = grid.last_column = column
    grid.first_row, grid.last_row = min(grid.first_row, row), max(grid.last_row, row)
    grid.first_column = min(grid.first_column, column)
    grid.last_column = max(grid.last_column, column)
    grid.max_height, grid.max_width = max(grid.max_height, height), max(grid.max_width, width)
    bucket = _bucket(cpu, grid, row >> grid.height_shift, column >> grid.width_shift)
    _link(entry, grid, bucket)
    if entry.kind != _WRITE:
        if cpu.is_exact:
            _replace_readers(cpu, entry)
        else:
            _collapse_readers(cpu, entry)


@native
def _replace_readers(cpu: Aicpu, newest: Entry) -> None:
    """Drop the readers of the same region that a write has followed, since this one follows it.

    Otherwise a stencil, whose reads no one write covers, would meet all its earlier steps.
    """
    entry = newest.next_in_bucket
    while entry:
        following = entry.next_in_bucket
        cpu.exact_work -= 1
        if entry.grid == newest.grid and identical(entry.region, newest.region):
            if not entry.overwritten:
                return  # it has dropped those before it
            _unlink(entry)
        entry = following


@native
def _collapse_readers(cpu: Aicpu, newest: Entry) -> None:
    """If enough readers of the same region have gathered, give one join their place."""
    grid, bucket = newest.grid, newest.bucket
    twins = 0
    entry = newest
    for _ in range(2 * _GROUP_SIZE):
        if entry.grid == grid and identical(entry.region, newest.region):
            twins += 1
        entry = entry.next_in_bucket
        if not entry:
            break
    if twins < _GROUP_SIZE:
        return
    join = new_join(cpu)
    group = at(Entry, take(cpu.entries, size_of(Entry)))
    group.next_of_node, group.node, join.entries = NULL, join, group
    copy_record(group.region, newest.region)
    entry = newest
    while twins:
        following = entry.next_in_bucket
        if entry.grid == grid and identical(entry.region, group.region):
            add_edge(cpu, entry.node, join, False)
            _unlink(entry)
            twins -= 1
        entry = following
    _link(group, grid, bucket)


@native
def _grid_for(
    cpu: Aicpu, grids: Grids, pitch: int, height_shift: int, width_shift: int, kind: int
) -> Grid:
    grid = grids.first
    while grid:
        same_size = grid.height_shift == height_shift and grid.width_shift == width_shift
        if same_size and grid.pitch == pitch and grid.kind == kind:
            return grid
        grid = grid.next
    grid = at(Grid, take(cpu.spare_grids, size_of(Grid)))
    grid.pitch, grid.height_shift, grid.width_shift = pitch, height_shift, width_shift
    grid.kind, grid.count, grid.newest = kind, 0, NULL
    if not grid.serial:  # a grid that is used again keeps its buckets, which are in the cache
        cpu.grid_count = grid.serial = cpu.grid_count + 1
    grid.next, grids.first = grids.first, grid
    return grid


@native
def _bucket(cpu: Aicpu, grid: Grid, row: int, column: int) -> Bucket:
    mixed = ((grid.serial * 0x2545F491 + row) * 0x3C6EF372F + column) * 0x4F1BBCDCBFA53E0B
    return cpu.buckets[(mixed >> (64 - cpu.bucket_shift)) & ((1 << cpu.bucket_shift) - 1)]


@native
def _link(entry: Entry, grid: Grid, bucket: Bucket) -> None:
    entry.grid, entry.bucket, entry.joined = grid, bucket, False
    entry.previous_in_grid, entry.next_in_grid = NULL, grid.newest
    if grid.newest:
        grid.newest.previous_in_grid = entry
    grid.newest = entry
    entry.previous_in_bucket, entry.next_in_bucket = NULL, bucket.first
    if bucket.first:
        bucket.first.previous_in_bucket = entry
    bucket.first = entry
    grid.count += 1
    grid.credit += _WORK_PER_ENTRY


@native
def _unlink(entry: Entry) -> None:
    grid = entry.grid
    if entry.previous_in_grid:
        entry.previous_in_grid.next_in_grid = entry.next_in_grid
    else:
        grid.newest = entry.next_in_grid
    if entry.next_in_grid:
        entry.next_in_grid.previous_in_grid = entry.previous_in_grid
    if entry.previous_in_bucket:
        entry.previous_in_bucket.next_in_bucket = entry.next_in_bucket
    else:
        entry.bucket.first = entry.next_in_bucket
    if entry.next_in_bucket:
        entry.next_in_bucket.previous_in_bucket = entry.previous_in_bucket
    grid.count -= 1
    entry.grid = NULL
