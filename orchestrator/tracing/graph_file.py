"""The task graph as JSON, an item to a line. It has no times, so two runs can be compared."""

import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np

from orchestrator.call_site import source_of
from orchestrator.tracing.columns import distinct, pick
from orchestrator.tracing.folder import JSON_MARK
from orchestrator.tracing.regions import Regions
from orchestrator.tracing.task_graph import TaskGraph
from runtime.board import READS, WRITES
from runtime.errors import SourceLine
from runtime.journal import EDGE_KINDS

VERSION = 1
DIRECTIONS = {READS: "in", WRITES: "out", READS | WRITES: "inout"}


def graph_json(graph: TaskGraph, regions: Regions) -> Iterator[str]:
    """Items are put together from pieces that `json` has quoted: that is several times quicker."""
    yield f'{JSON_MARK}, "version": {VERSION}, "dropped": {json.dumps(graph.dropped)}'
    yield from json_list("tensors", _tensors(graph))
    yield from json_list("tasks", _tasks(graph, regions))
    yield from json_list("edges", _edges(graph, regions))
    missed = (
        each._asdict() | {"earlier": _place(each.earlier), "later": _place(each.later)}
        for each in graph.missed
    )
    yield from json_list("missed_by_simpler", map(json.dumps, missed))
    yield "}\n"


def json_list(key: str, items: Iterable[str]) -> Iterator[str]:
    """A further member of an object, in pieces of a bounded size."""
    yield f',\n"{key}": ['
    remaining, separator = iter(items), "\n"
    while piece := list(itertools.islice(remaining, 4096)):
        yield separator + ",\n".join(piece)
        separator = ",\n"
    yield "\n]"


def _members(**values: object) -> str:
    return json.dumps(values)[1:-1]


def _place(line: SourceLine) -> str:
    return f"{line.file}:{line.line}"


def _tensors(graph: TaskGraph) -> Iterator[str]:
    journal = graph.journal
    texts = [
        _members(
            dtype=each.dtype.name,
            shape=each.shape,
            temporary=each.temporary,
            allocated_at=_place(source_of(each.site)),
        )
        for each in journal.descriptions
    ]
    rests = pick(texts, journal.tensor_descriptions)
    return (f'{{"id": {number}, {rest}}}' for number, rest in enumerate(rests))


def _tasks(graph: TaskGraph, regions: Regions) -> Iterator[str]:
    numbers, names = graph.argument_names
    directions = graph.arguments["access"] & (READS | WRITES)
    kinds, firsts = distinct(numbers, directions)
    heads = [_members(name=names[numbers[n]], direction=DIRECTIONS[directions[n]]) for n in firsts]
    arguments = [
        f'{{{head}, "tensor": {tensor}, "region": "{region}"}}'
        for head, tensor, region in zip(
            pick(heads, kinds),
            graph.arguments["buffer"].tolist(),
            pick(regions.texts, regions.of_arguments),
            strict=True,
        )
    ]
    name_numbers, task_names = graph.names
    blocks = graph.submissions["blocks"]
    kinds, firsts = distinct(name_numbers, graph.site_numbers, blocks)
    heads = [
        _members(
            name=task_names[name_numbers[task]],
            is_kernel=bool(graph.callables[task] >= 0),
            submitted_at=_place(graph.sites[graph.site_numbers[task]]),
            blocks=int(blocks[task]),
        )
        for task in firsts
    ]
    starts = graph.first_argument.tolist()
    for task, (head, replay) in enumerate(
        zip(pick(heads, kinds), graph.replays.tolist(), strict=True)
    ):
        yield (
            f'{{"id": {task}, {head}, "replay": {replay if replay >= 0 else "null"}, '
            f'"arguments": [{", ".join(arguments[starts[task] : starts[task + 1]])}]}}'
        )


def _edges(graph: TaskGraph, regions: Regions) -> Iterator[str]:
    edges, (numbers, names) = graph.edges, graph.argument_names
    earlier, later = (graph.arguments_of(edges, end) for end in ("producer", "consumer"))
    quoted, numbers = [*map(json.dumps, names), "null"], np.append(numbers, -1)
    return (
        f'{{"from": {producer}, "to": {consumer}, "kind": "{kind}", '
        f'"tensor": {tensor if tensor >= 0 else "null"}, "region": {region}, '
        f'"from_argument": {source}, "to_argument": {target}}}'
        for producer, consumer, kind, tensor, region, source, target in zip(
            edges["producer"].tolist(),
            edges["consumer"].tolist(),
            pick(list(EDGE_KINDS), edges["kind"]),
            np.append(graph.arguments["buffer"], -1)[later].tolist(),
            pick([*(f'"{text}"' for text in regions.texts), "null"], regions.of_edges),
            pick(quoted, numbers[earlier]),
            pick(quoted, numbers[later]),
            strict=True,
        )
    )
