"""The task graph as JSON, an item to a line. It has no times, so two runs can be compared."""

import json
from collections.abc import Iterator

import numpy as np

from orchestrator.call_site import source_of
from orchestrator.tracing.columns import distinct
from orchestrator.tracing.folder import JSON_MARK
from orchestrator.tracing.regions import Regions
from orchestrator.tracing.rows import (
    Column,
    Texts,
    joined,
    json_list,
    pick,
    rows,
    rows_as_texts,
    whole,
)
from orchestrator.tracing.task_graph import TaskGraph
from runtime.board import READS, WRITES
from runtime.errors import SourceLine
from runtime.journal import EDGE_KINDS

VERSION = 1
DIRECTIONS = {READS: "in", WRITES: "out", READS | WRITES: "inout"}


def graph_json(graph: TaskGraph, regions: Regions) -> Iterator[bytes | memoryview]:
    yield f'{JSON_MARK}, "version": {VERSION}, "dropped": {json.dumps(graph.dropped)}'.encode()
    yield from json_list("tensors", _tensors(graph))
    yield from json_list("tasks", _tasks(graph, regions))
    yield from json_list("edges", _edges(graph, regions))
    missed = (
        each._asdict() | {"earlier": _place(each.earlier), "later": _place(each.later)}
        for each in graph.missed
    )
    yield from json_list("missed_by_simpler", (f",\n{json.dumps(x)}".encode() for x in missed))
    yield b"}\n"


def _members(**values: object) -> str:
    return json.dumps(values)[1:-1]


def _place(line: SourceLine) -> str:
    return f"{line.file}:{line.line}"


def _tensors(graph: TaskGraph) -> Iterator[np.ndarray]:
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
    numbers = journal.tensor_descriptions
    return rows(',\n{"id": ', whole(np.arange(len(numbers))), ", ", pick(texts, numbers), "}")


def _tasks(graph: TaskGraph, regions: Regions) -> Iterator[np.ndarray]:
    numbers, names = graph.argument_names
    directions = graph.arguments["access"] & (READS | WRITES)
    kinds, firsts = distinct(numbers, directions)
    heads = [_members(name=names[numbers[n]], direction=DIRECTIONS[directions[n]]) for n in firsts]
    arguments = rows_as_texts(
        *(pick(["{", ", {"], graph.positions > 0), pick(heads, kinds)),
        *(', "tensor": ', whole(graph.arguments["buffer"])),
        *(', "region": "', pick(regions.texts, regions.of_arguments), '"}'),
    )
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
    ids, of_tasks = np.arange(graph.count), arguments.starts[graph.first_argument]
    return rows(
        *(',\n{"id": ', whole(ids), ", ", pick(heads, kinds)),
        *(', "replay": ', _number_or_null(graph.replays)),
        *(', "arguments": [', pick(Texts(arguments.content, of_tasks), ids), "]}"),
    )


def _edges(graph: TaskGraph, regions: Regions) -> Iterator[np.ndarray]:
    edges, (numbers, names) = graph.edges, graph.argument_names
    earlier, later = (graph.arguments_of(edges, end) for end in ("producer", "consumer"))
    quoted, numbers = ["null", *map(json.dumps, names)], np.append(numbers + 1, 0)
    has_region = regions.of_edges > 0
    return rows(
        *(',\n{"from": ', whole(edges["producer"]), ', "to": ', whole(edges["consumer"])),
        *(', "kind": "', pick(EDGE_KINDS, edges["kind"])),
        *('", "tensor": ', _number_or_null(np.append(graph.arguments["buffer"], -1)[later])),
        *(', "region": ', pick(["null", '"'], has_region)),
        *(pick(regions.texts, regions.of_edges), pick(["", '"'], has_region)),
        *(', "from_argument": ', pick(quoted, numbers[earlier])),
        *(', "to_argument": ', pick(quoted, numbers[later]), "}"),
    )


def _number_or_null(values: np.ndarray) -> Column:
    """-1 is null."""
    numbers = rows_as_texts(whole(np.arange(values.max(initial=0) + 1)))
    return pick(joined("null", numbers), values + 1)
