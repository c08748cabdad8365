"""The Trace Event Format, which ui.perfetto.dev opens: a process for each device of a group."""

import itertools
import json
from collections.abc import Iterator

import numpy as np

from orchestrator.tracing.columns import distinct
from orchestrator.tracing.folder import JSON_MARK
from orchestrator.tracing.rows import json_list, pick, rows, rows_as_texts, thousandths, whole
from orchestrator.tracing.task_graph import TaskGraph
from orchestrator.tracing.timeline import STATES, Timeline
from runtime.board import HOST_ACCESS
from runtime.journal import EDGE_KINDS

_HOST, _NO_CORE, _FIRST_CORE = 1, 2, 3
_LANES = 1000  # Perfetto wants thread ids that differ between processes too
_LEAST_NS = 2  # so that a slice has a middle, for its flows to bind to


def perfetto_json(devices: list[tuple[str, TaskGraph, Timeline]]) -> Iterator[bytes | memoryview]:
    yield f'{JSON_MARK}, "displayTimeUnit": "ns"'.encode()
    first_ns = min(graph.journal.started_ns for _, graph, _ in devices)
    events = (
        _events(rank, title, graph, timeline, graph.journal.started_ns - first_ns)
        for rank, (title, graph, timeline) in enumerate(devices)
    )
    yield from json_list("traceEvents", itertools.chain.from_iterable(events))
    yield b"}\n"


def _events(
    rank: int, title: str, graph: TaskGraph, timeline: Timeline, shift_ns: int
) -> Iterator[bytes | np.ndarray]:
    pid = (rank + 1) * _LANES

    def metadata(kind: str, lane: int, **args: object) -> bytes:
        event = {"ph": "M", "name": kind, "pid": pid, "tid": pid + lane, "args": args}
        return f",\n{json.dumps(event)}".encode()

    yield metadata("process_name", 0, name=f"{title} (host times, not the chip's)")
    for lane, name in enumerate(["host", "no core", *timeline.lanes], _HOST):
        yield metadata("thread_name", lane, name=name)
        yield metadata("thread_sort_index", lane, sort_index=lane)
    starts, ends = timeline.waits.T + shift_ns
    yield from rows(
        f',\n{{"ph":"X","name":"wait","pid":{pid},"tid":{pid + _HOST}',
        *(',"ts":', thousandths(starts), ',"dur":', thousandths(ends - starts), "}"),
    )
    for series in timeline.series:
        yield from rows(
            f',\n{{"ph":"C","name":"{series.name}","pid":{pid},"args":{{"{series.unit}":',
            whole(np.array(series.values)),
            *('},"ts":', thousandths(np.array(series.times) + shift_ns), "}"),
        )

    coreless = np.flatnonzero(~timeline.ran & (timeline.states != STATES.index("not started")))
    on_host = graph.callables[coreless] == HOST_ACCESS
    tasks = np.concatenate([timeline.run_tasks, coreless])
    lanes = np.concatenate([timeline.run_lanes + _FIRST_CORE, np.where(on_host, _HOST, _NO_CORE)])
    starts = np.concatenate([timeline.run_starts, timeline.starts[coreless]])
    ends = np.concatenate([timeline.run_ends, timeline.ends[coreless]])
    starts, ends = starts + shift_ns, np.maximum(ends, starts + _LEAST_NS) + shift_ns
    numbers, names = graph.names
    kinds, firsts = distinct(numbers, graph.site_numbers, timeline.states)
    heads = [
        f',\n{{"ph":"X","name":{json.dumps(names[numbers[task]])},"pid":{pid},"args":{{"state":'
        f'"{STATES[timeline.states[task]]}","submitted at":'
        + json.dumps(str(graph.sites[graph.site_numbers[task]]))
        for task in firsts
    ]
    yield from rows(
        *(pick(heads, kinds[tasks]), ',"task":', whole(tasks)),
        *(',"block":', whole(np.append(timeline.run_blocks, np.zeros_like(coreless)))),
        *('},"tid":', whole(pid + lanes), ',"ts":', thousandths(starts)),
        *(',"dur":', thousandths(ends - starts), "}"),
    )

    # A flow leaves the producer's last slice, and enters the consumer's first.
    last, first = np.full(graph.count, -1), np.full(graph.count, -1)
    by_end, by_start = ends.argsort(), starts.argsort()[::-1]
    last[tasks[by_end]], first[tasks[by_start]] = by_end, by_start
    inside = np.where(lanes == _HOST, ends - 1, (starts + ends) // 2)
    places = rows_as_texts(
        f',"pid":{pid},"tid":', whole(pid + lanes), ',"ts":', thousandths(inside), "}"
    )
    edges = graph.edges[distinct(graph.edges["producer"], graph.edges["consumer"])[1]]
    edges = edges[(last[edges["producer"]] >= 0) & (first[edges["consumer"]] >= 0)]
    kinds_of_flows = [f'"cat":"dependency","name":"{kind}","id":' for kind in EDGE_KINDS]
    flow = pick(kinds_of_flows, edges["kind"]), whole((rank << 32) + np.arange(len(edges)))
    yield from rows(
        *(',\n{"ph":"s",', *flow, pick(places, last[edges["producer"]])),
        *(',\n{"ph":"f","bp":"e",', *flow, pick(places, first[edges["consumer"]])),
    )
