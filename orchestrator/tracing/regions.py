"""Which part of its tensor each argument and edge is about, written as an index: `[0:64, 3]`."""

import functools
import math

import numpy as np

from orchestrator.tracing.columns import distinct
from orchestrator.tracing.task_graph import TaskGraph
from runtime.limits import MAX_RANK

Box = list[range]


class Regions:
    """`of_arguments` and `of_edges` are places in `texts`, or -1 for an edge with no tensor."""

    def __init__(self, graph: TaskGraph) -> None:
        arguments, journal = graph.arguments, graph.journal
        described = journal.tensor_descriptions[arguments["buffer"]]
        in_use = np.arange(MAX_RANK) < arguments["rank"][:, None]  # the rest is whatever was there
        shapes, strides = np.where(in_use, arguments["shape"], 1), arguments["strides"] * in_use
        axes = slice(int(arguments["rank"].max(initial=0)))
        columns = described, arguments["origin"], *shapes.T[axes], *strides.T[axes]
        self.of_arguments, firsts = distinct(*columns)
        self.texts: list[str] = []
        boxes: list[Box | None] = []
        for number, origin, rank, shape, steps in zip(
            *(
                column[firsts].tolist()
                for column in (described, arguments["origin"], arguments["rank"], shapes, strides)
            ),
            strict=True,
        ):
            box = _box(journal.descriptions[number].shape, origin, shape, steps)
            boxes.append(box)
            self.texts.append(
                f"offset {origin}, shape {shape[:rank]}, strides {steps[:rank]}"
                if box is None
                else _text(box)
            )
        views = np.append(self.of_arguments, -1)
        earlier, later = (
            views[graph.arguments_of(graph.edges, end)] for end in ("producer", "consumer")
        )
        self.of_edges = later.copy()
        differing = np.flatnonzero(earlier != later)
        pairs, firsts = distinct(earlier[differing], later[differing])
        shared = later[differing[firsts]]
        for pair, (a, b) in enumerate(zip(earlier[differing[firsts]], shared, strict=True)):
            if box := _common(boxes[a], boxes[b]):
                shared[pair] = len(self.texts)
                self.texts.append(_text(box))
        self.of_edges[differing] = shared[pairs]


@functools.lru_cache(maxsize=256)
def _pitches(whole: tuple[int, ...]) -> list[int]:
    return [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]


def _box(whole: tuple[int, ...], origin: int, shape: list[int], strides: list[int]) -> Box | None:
    """The view as a range along each axis of its tensor, unless a reshape has mixed them."""
    if 0 in shape:
        return None
    box, pitches = [], _pitches(whole)
    for pitch in pitches:
        start, origin = divmod(origin, pitch)
        box.append(range(start, start + 1))
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            axis = next(axis for axis, pitch in enumerate(pitches) if stride % pitch == 0)
            start, step = box[axis].start, stride // pitches[axis]
            last = start + (size - 1) * step
            if len(box[axis]) > 1 or last >= whole[axis]:
                return None
            box[axis] = range(start, last + 1, step)
    return box


def _common(a: Box | None, b: Box | None) -> Box | None:
    """What two boxes without steps share."""
    if a is None or b is None or any(side.step > 1 for side in a + b):
        return None
    box = [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]
    return box if all(box) else None


def _text(box: Box) -> str:
    return f"[{', '.join(map(_side, box))}]"


def _side(side: range) -> str:
    if len(side) == 1:
        return str(side.start)
    return f"{side.start}:{side.stop}" + (f":{side.step}" if side.step > 1 else "")
