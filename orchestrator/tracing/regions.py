"""Which part of its tensor each argument and edge is about, written as an index: `[0:64, 3]`."""

from typing import NamedTuple

import numpy as np

from orchestrator.tracing.columns import distinct
from orchestrator.tracing.rows import Column, joined, only_where, rows_as_texts, whole
from orchestrator.tracing.task_graph import TaskGraph


class Regions:
    """`of_arguments` and `of_edges` are places in `texts`. The first is empty, for no tensor."""

    def __init__(self, graph: TaskGraph) -> None:
        arguments, journal = graph.arguments, graph.journal
        described = journal.tensor_descriptions[arguments["buffer"]]
        numbers, firsts = distinct(described, *_layouts(arguments))
        views, tensors = arguments[firsts], [each.shape for each in journal.descriptions]
        boxes = _boxes(views, tensors, described[firsts])

        # An edge has its later task's view, unless what the two share is a box.
        of_ends = np.append(numbers, -1)
        earlier, later = (
            of_ends[graph.arguments_of(graph.edges, end)] for end in ("producer", "consumer")
        )
        differing = np.flatnonzero(earlier != later)
        pairs, firsts = distinct(earlier[differing], later[differing])
        common = _common(*(boxes.take(end[differing[firsts]]) for end in (earlier, later)))
        later[differing] = np.where(common.exists[pairs], len(views) + pairs, later[differing])

        self.of_arguments, self.of_edges = numbers + 1, later + 1
        self.texts = joined(
            "",
            rows_as_texts(_as_index(boxes), only_where(~boxes.exists, *_as_layout(views))),
            rows_as_texts(_as_index(common)),
        )


class _Boxes(NamedTuple):
    """A range along each axis of a tensor: a row for each box, and a column for each axis."""

    exists: np.ndarray
    ranks: np.ndarray
    starts: np.ndarray
    stops: np.ndarray  # one past the last
    steps: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Boxes":
        return _Boxes(*(column[chosen] for column in self))


def _layouts(views: np.ndarray) -> list[np.ndarray]:
    """Columns that tell views apart. Past its rank, a view's record holds whatever was there."""
    ranks = np.ascontiguousarray(views["rank"])
    columns = [views["origin"], ranks]
    for axis in range(ranks.max(initial=0)):
        both = views["shape"][:, axis].astype(np.int64) << 32 | views["strides"][:, axis]
        columns.append(both * (axis < ranks))
    return columns


def _boxes(views: np.ndarray, shapes: list[tuple[int, ...]], tensors: np.ndarray) -> _Boxes:
    """View n is of a tensor of `shapes[tensors[n]]`. It is no box if a reshape has mixed axes."""
    axes = max([1, *map(len, shapes)])
    padded = [(*shape, *[1] * (axes - len(shape))) for shape in shapes]
    extents = np.array(padded, np.int64).reshape(-1, axes).clip(1)
    pitches = (extents[:, ::-1].cumprod(1)[:, ::-1] // extents)[tensors]
    extents = extents[tensors]
    starts = views["origin"][:, None] // pitches % extents
    stops, steps, exists = starts + 1, np.ones_like(starts), np.ones(len(views), bool)
    for dimension in range(views["rank"].max(initial=0)):
        sizes = np.where(dimension < views["rank"], views["shape"][:, dimension], 1)
        exists &= sizes > 0
        long = np.flatnonzero(sizes > 1)
        strides = views["strides"][long, dimension].astype(np.int64)
        at = long, (strides[:, None] % pitches[long] == 0).argmax(1)
        exists[long] &= stops[at] == starts[at] + 1  # no other dimension lies along this axis
        steps[at] = strides // pitches[at]
        stops[at] = starts[at] + (sizes[long] - 1) * steps[at] + 1
        exists[long] &= stops[at] <= extents[at]
    ranks = np.array([len(shape) for shape in shapes], np.int64)[tensors]
    return _Boxes(exists, ranks, starts, stops, steps)


def _common(a: _Boxes, b: _Boxes) -> _Boxes:
    """What boxes without steps share."""
    starts, stops = np.maximum(a.starts, b.starts), np.minimum(a.stops, b.stops)
    exists = a.exists & b.exists & ((starts < stops) & (a.steps == 1) & (b.steps == 1)).all(1)
    return _Boxes(exists, a.ranks, starts, stops, a.steps)


def _as_index(boxes: _Boxes) -> Column:
    parts: list[str | Column] = []
    for axis, (starts, stops, steps) in enumerate(zip(*(x.T for x in boxes[2:]), strict=True)):
        parts += [
            only_where(axis < boxes.ranks, ", " * (axis > 0), whole(starts)),
            only_where(stops > starts + 1, ":", whole(stops)),
            only_where(steps > 1, ":", whole(steps)),
        ]
    return only_where(boxes.exists, "[", *parts, "]")


def _as_layout(views: np.ndarray) -> list[str | Column]:
    def listed(field: str) -> list[Column]:
        return [
            only_where(axis < views["rank"], ", " * (axis > 0), whole(values))
            for axis, values in enumerate(views[field].T)
        ]

    origin, shape, strides = whole(views["origin"]), listed("shape"), listed("strides")
    return ["offset ", origin, ", shape [", *shape, "], strides [", *strides, "]"]
