"""The elements that a view covers, in a canonical form, and whether two views share any."""

from typing import Annotated

from runtime.aicpu.state import Region
from runtime.board import WHOLE_LINES, Buffer, TensorArgument
from runtime.limits import MAX_RANK
from runtime.native.functions import native
from runtime.native.pointers import on_stack
from runtime.records import CACHE_LINE, I64, Array, Inline, Record, record

_SEARCH_STEPS = 1 << 14


@native
def describe(region: Region, tensor: TensorArgument) -> bool:
    """Sort the view's axes by stride and merge those that continue each other. False if empty."""
    sizes, strides = region.sizes, region.strides
    count = 0
    last = tensor.origin
    for axis in range(tensor.rank - 1, -1, -1):
        size, stride = tensor.shape[axis], tensor.strides[axis]
        if size == 0:
            return False
        if size > 1:
            last += (size - 1) * stride
            place = count
            while place and strides[place - 1] > stride:
                sizes[place], strides[place] = sizes[place - 1], strides[place - 1]
                place -= 1
            sizes[place], strides[place] = size, stride
            count += 1
    width, rank = 1, 0
    for axis in range(count):
        size, stride = sizes[axis], strides[axis]
        if rank == 0 and stride == width:
            width *= size
        elif rank and stride == sizes[rank - 1] * strides[rank - 1]:
            sizes[rank - 1] *= size
        else:
            sizes[rank], strides[rank] = size, stride
            rank += 1
    region.start, region.end, region.width, region.rank = tensor.origin, last + 1, width, rank
    return True


@native
def describe_claim(region: Region, tensor: TensorArgument, buffer: Buffer) -> bool:
    """The region that orders a task: its view, in whole cache lines if it has scalar stores."""
    if not describe(region, tensor):
        return False
    if tensor.access & WHOLE_LINES:
        _widen(region, CACHE_LINE >> buffer.item_shift)
    return True


@native
def _widen(region: Region, line: int) -> None:
    # Only axes that step by whole lines, and leave gaps, survive. The rest melt into the run.
    melted = 0
    for axis in range(region.rank):
        if region.strides[axis] % line:
            melted = axis + 1
    width = region.width + region.start % line
    region.start -= region.start % line
    rank, reach = 0, 0
    for axis in range(region.rank):
        size, stride = region.sizes[axis], region.strides[axis]
        if axis < melted or (rank == 0 and stride < width + line):
            width += (size - 1) * stride
        else:
            region.sizes[rank], region.strides[rank] = size, stride
            rank += 1
            reach += (size - 1) * stride
    region.width, region.rank = width + -width % line, rank
    region.end = region.start + reach + region.width


@native
def run_count(region: Region) -> int:
    count = 1
    for axis in range(region.rank):
        count *= region.sizes[axis]
    return count


@native
def run_start(region: Region, run: int) -> int:
    start = region.start
    for axis in range(region.rank):
        start += run % region.sizes[axis] * region.strides[axis]
        run //= region.sizes[axis]
    return start


@native
def identical(a: Region, b: Region) -> bool:
    if a.start != b.start or a.width != b.width or a.rank != b.rank:
        return False
    for axis in range(a.rank):
        if a.sizes[axis] != b.sizes[axis] or a.strides[axis] != b.strides[axis]:
            return False
    return True


@native
def covers(outer: Region, inner: Region) -> bool:
    """Whether every element of `inner` is surely in `outer`."""
    if inner.start < outer.start or inner.end > outer.end:
        return False
    if outer.rank == 1:
        pitch = outer.strides[0]
        return (inner.start - outer.start) % pitch + span_within(inner, pitch) <= outer.width
    return outer.rank == 0 or identical(outer, inner)


@native
def span_within(region: Region, pitch: int) -> int:
    """The columns that the region spans when the buffer is seen as rows of this pitch."""
    span = region.width
    for axis in range(region.rank):
        stride = region.strides[axis]
        if stride != pitch and stride % pitch:
            span += (region.sizes[axis] - 1) * stride
    return span


@record
class Sum(Record):
    """The values of Σ strides[k] * x[k] for 0 <= x[k] <= limits[k], with strides ascending."""

    count: I64
    steps_left: I64
    strides: Annotated[Array[I64], Inline(2 * MAX_RANK)]
    limits: Annotated[Array[I64], Inline(2 * MAX_RANK)]


@native
def overlap(a: Region, b: Region) -> bool:
    """Whether the regions share an element. A search that runs too long answers yes."""
    if a.end <= b.start or b.end <= a.start:
        return False
    if a.rank == 0 and b.rank == 0:
        return True
    # Count a's runs forwards from its first and b's backwards from its last. Two runs meet if the
    # steps taken, added up, come close enough to the distance between those two.
    terms = on_stack(Sum)
    terms.count, terms.steps_left = 0, _SEARCH_STEPS
    _add_terms(terms, a)
    _add_terms(terms, b)
    distance = b.end - b.width - a.start
    return _reaches(terms, terms.count, distance - a.width + 1, distance + b.width - 1)


@native
def _add_terms(terms: Sum, region: Region) -> None:
    for axis in range(region.rank):
        stride = region.strides[axis]
        place = 0
        while place < terms.count and terms.strides[place] < stride:
            place += 1
        if place == terms.count or terms.strides[place] != stride:
            for later in range(terms.count, place, -1):
                terms.strides[later] = terms.strides[later - 1]
                terms.limits[later] = terms.limits[later - 1]
            terms.strides[place], terms.limits[place] = stride, 0
            terms.count += 1
        terms.limits[place] += region.sizes[axis] - 1


@native
def _reaches(terms: Sum, count: int, low: int, high: int) -> bool:
    """Whether the first `count` terms can add up to something from `low` to `high`."""
    stride, limit = terms.strides[count - 1], terms.limits[count - 1]
    reach, divisor = 0, stride
    for term in range(count - 1):
        reach += terms.strides[term] * terms.limits[term]
        other = terms.strides[term]
        while other:
            divisor, other = other, divisor % other
    first, last = max(0, -((reach - low) // stride)), min(limit, high // stride)
    if count == 1:
        return first <= last
    if high // divisor * divisor < low:  # every sum is a multiple of the strides' common divisor
        return False
    for steps in range(first, last + 1):
        terms.steps_left -= 1
        if terms.steps_left < 0:
            return True
        if _reaches(terms, count - 1, low - steps * stride, high - steps * stride):
            return True
    return False
