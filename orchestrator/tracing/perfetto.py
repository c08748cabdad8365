"""The Trace Event Format, which ui.perfetto.dev opens: a process for each device of a group."""

import itertools
import json
from collections.abc import Iterator

import numpy as np

from orchestrator.tracing.columns import distinct, pick
from orchestrator.tracing.folder import JSON_MARK
from orchestrator.tracing.graph_file import json_list
from orchestrator.tracing.task_graph import TaskGraph
from orchestrator.tracing.timeline import STATES, Timeline
from runtime.board import HOST_ACCESS
from runtime.journal import EDGE_KINDS

_HOST, _NO_CORE, _FIRST_CORE = 1, 2, 3
_LANES = 1000  # Perfetto wants thread ids that differ between processes too
_LEAST_NS = 2  # so that a slice has a middle, for its flows to bind to


def perfetto_json(devices: list[tuple[str, TaskGraph, Timeline]]) -> Iterator[str]:
    yield f'{JSON_MARK}, "displayTimeUnit": "ns"'
    first_ns = min(graph.journal.started_ns for _, graph, _ in devices)
    events = (
        _events(rank, title, graph, timeline, graph.journal.started_ns - first_ns)
        for rank, (title, graph, timeline) in enumerate(devices)
    )
    yield from json_list("traceEvents", itertools.chain.from_iterable(events))
    yield "}\n"


def _events(
    rank: int, title: str, graph: TaskGraph, timeline: Timeline, shift_ns: int
) -> Iterator[str]:
    pid = (rank + 1) * _LANES

    def metadata(kind: str, lane: int, **args: object) -> str:
        return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": pid + lane, "args": args})

    def microseconds(times: np.ndarray) -> list[float]:
        converted: list[float] = ((times + shift_ns) / 1000).tolist()
        return converted

    yield metadata("process_name", 0, name=f"{title} (host times, not the chip's)")
    for lane, name in enumerate(["host", "no core", *timeline.lanes], _HOST):
        yield metadata("thread_name", lane, name=name)
        yield metadata("thread_sort_index", lane, sort_index=lane)
    for start, end in timeline.waits.tolist():
        times = {"ts": (start + shift_ns) / 1000, "dur": (end - start) / 1000}
        yield json.dumps({"ph": "X", "name": "wait", "pid": pid, "tid": pid + _HOST, **times})
    for series in timeline.series:
        head = f'{{"ph":"C","name":"{series.name}","pid":{pid},"args":{{"{series.unit}":'
        for time, value in zip(microseconds(np.array(series.times)), series.values, strict=True):
            yield f'{head}{value}}},"ts":{time}}}'

    coreless = np.flatnonzero(~timeline.ran & (timeline.states != STATES.index("not started")))
    on_host = graph.callables[coreless] == HOST_ACCESS
    tasks = np.concatenate([timeline.run_tasks, coreless])
    lanes = np.concatenate([timeline.run_lanes + _FIRST_CORE, np.where(on_host, _HOST, _NO_CORE)])
    starts = np.concatenate([timeline.run_starts, timeline.starts[coreless]])
    ends = np.concatenate([timeline.run_ends, timeline.ends[coreless]])
    ends = np.maximum(ends, starts + _LEAST_NS)
    numbers, names = graph.names
    kinds, firsts = distinct(numbers, graph.site_numbers, timeline.states)
    heads = [
        f'{{"ph":"X","name":{json.dumps(names[numbers[task]])},"pid":{pid},"args":{{"state":'
        f'"{STATES[timeline.states[task]]}","submitted at":'
        + json.dumps(str(graph.sites[graph.site_numbers[task]]))
        for task in firsts
    ]
    for head, task, block, tid, start, duration in zip(
        pick(heads, kinds[tasks]),
        tasks.tolist(),
        np.append(timeline.run_blocks, np.zeros_like(coreless)).tolist(),
        (pid + lanes).tolist(),
        microseconds(starts),
        ((ends - starts) / 1000).tolist(),
        strict=True,
    ):
        yield f'{head},"task":{task},"block":{block}}},"tid":{tid},"ts":{start},"dur":{duration}}}'

    # A flow leaves the producer's last slice, and enters the consumer's first.
    last, first = np.full(graph.count, -1), np.full(graph.count, -1)
    by_end, by_start = ends.argsort(), starts.argsort()[::-1]
    last[tasks[by_end]], first[tasks[by_start]] = by_end, by_start
    places = [
        f'"pid":{pid},"tid":{tid},"ts":{time}}}'
        for tid, time in zip(
            (pid + lanes).tolist(),
            microseconds(np.where(lanes == _HOST, ends - 1, (starts + ends) // 2)),
            strict=True,
        )
    ]
    edges = graph.edges[distinct(graph.edges["producer"], graph.edges["consumer"])[1]]
    edges = edges[(last[edges["producer"]] >= 0) & (first[edges["consumer"]] >= 0)]
    for number, (kind, source, target) in enumerate(
        zip(
            pick(list(EDGE_KINDS), edges["kind"]),
            pick(places, last[edges["producer"]]),
            pick(places, first[edges["consumer"]]),
            strict=True,
        ),
        rank << 32,
    ):
        flow = f'"cat":"dependency","name":"{kind}","id":{number},'
        yield f'{{"ph":"s",{flow}{source},\n{{"ph":"f","bp":"e",{flow}{target}'
