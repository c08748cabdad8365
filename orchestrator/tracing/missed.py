"""The dependencies that Ringside inferred and simpler would not.

simpler makes a task wait only for earlier writers of what it reads. What is listed here is the
least that must be added: an edge that follows from other edges is left out.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from orchestrator.tracing.columns import call_native, distinct
from runtime.board import HOST_ACCESS, READS, REPLAY, WRITES
from runtime.errors import SourceLine
from runtime.journal import (
    AFTER,
    CACHE_LINE_SHARED,
    EDGE_KINDS,
    READ_AFTER_WRITE,
    REPLAY_END,
    SIGNAL,
    WHOLE_REPLAY,
    WRITE_AFTER_READ,
    WRITE_AFTER_WRITE,
    Reduction,
)

if TYPE_CHECKING:
    from orchestrator.tracing.task_graph import TaskGraph

_SUMMARY_GROUPS = 3


class Missed(NamedTuple):
    """Those between the tasks of two submit lines."""

    kind: str
    edges: int
    earlier: SourceLine
    later: SourceLine
    example: tuple[int, int]  # the first pair of tasks
    cause: str
    remedy: str


def find_missed(graph: "TaskGraph") -> list[Missed]:
    """In the order of their first examples. Adds to `graph.dropped` if it has to stop short."""
    edges = graph.edges
    producers, consumers = graph.as_whole_replays(edges)
    manual = graph.submissions["manual_scope"] != 0
    in_manual_scope = manual[producers] | manual[consumers]
    tracked = _tracked(graph, consumers, in_manual_scope)
    if tracked.all():
        return []
    pairs, first_edge, pair_of_edge = np.unique(
        consumers.astype(np.int64) * graph.count + producers, return_index=True, return_inverse=True
    )
    needed = np.ones(len(pairs), np.uint8)
    inside = (graph.replays[producers] >= 0) | (graph.replays[consumers] >= 0)
    is_frame = (edges["kind"] == WHOLE_REPLAY) & (inside | (graph.callables[producers] == REPLAY))
    needed[pair_of_edge[tracked & ((edges["kind"] != WHOLE_REPLAY) | is_frame)]] = False
    # Each pair's example is an edge that simpler misses, never the one that only sums them up.
    untracked = np.flatnonzero(~tracked)[::-1]
    first_edge[pair_of_edge[untracked]] = untracked
    _keep_unimplied(graph, pairs, needed)
    missed = first_edge[needed != 0]
    sites = graph.site_numbers[producers[missed]], graph.site_numbers[consumers[missed]]
    groups, firsts = distinct(*sites)
    return [
        _describe(graph, edges[[edge]], producers[edge], consumers[edge], count)
        for edge, count in zip(missed[firsts], np.bincount(groups).tolist(), strict=True)
    ]


def _tracked(graph: "TaskGraph", consumers: np.ndarray, in_manual_scope: np.ndarray) -> np.ndarray:
    """Whether simpler has each edge too."""
    edges, kinds = graph.edges, graph.edges["kind"]
    tracked: np.ndarray = (kinds == AFTER) | (kinds == WHOLE_REPLAY)
    if tracked.all():
        return tracked
    tensors = graph.arguments["buffer"][graph.arguments_of(edges, "consumer")]
    reads = (kinds == READ_AFTER_WRITE) | (kinds == SIGNAL)
    entering = (consumers != edges["consumer"]) & (kinds == WRITE_AFTER_WRITE)
    if entering.any():  # to a replay that also reads it, the tensor is an InOut
        read = graph.arguments["access"] & READS != 0
        inputs = graph.replays[graph.owners[read]] << 32 | graph.arguments["buffer"][read]
        reads |= entering & np.isin(consumers.astype(np.int64) << 32 | tensors, inputs)
    tracked |= reads & ~in_manual_scope & ~_by_predicate(graph, edges)
    tracked |= graph.callables[edges["producer"]] == HOST_ACCESS
    # simpler's host write waits for the readers of a tensor only if the runtime allocated it.
    temporary = np.array([each.temporary for each in graph.journal.descriptions])
    is_safe = (kinds != WRITE_AFTER_READ) | temporary[graph.journal.tensor_descriptions[tensors]]
    tracked |= (graph.callables[consumers] == HOST_ACCESS) & is_safe
    return tracked


def _by_predicate(graph: "TaskGraph", edges: np.ndarray) -> np.ndarray:
    submissions, consumers = graph.submissions, edges["consumer"]
    is_last = edges["consumer_argument"] + 1 == submissions["tensor_count"][consumers]
    result: np.ndarray = is_last & (submissions["has_predicate"][consumers] != 0)
    return result


def _keep_unimplied(graph: "TaskGraph", pairs: np.ndarray, needed: np.ndarray) -> None:
    consumers, producers = np.divmod(pairs, graph.count)
    waited = graph.device_ids.searchsorted(np.array(graph.journal.waits, np.int64)[::3])
    drained = np.zeros(graph.count + 1, np.int64)
    drained[waited] = waited
    columns = {
        "starts": consumers.searchsorted(np.arange(graph.count + 1)),
        "producers": producers,
        "needed": needed,
        "on_host": graph.callables == HOST_ACCESS,
        "drained": np.maximum.accumulate(drained),
    }
    addresses = {name: column.ctypes.data for name, column in columns.items()}
    reduction = Reduction(task_count=graph.count, work_limit=graph.work_limit, **addresses)
    call_native("reduce_edges", reduction)
    if reduction.checked < graph.count:
        needed[consumers >= reduction.checked] = False
        graph.dropped.append(
            f"The search for what simpler would miss stopped at task {reduction.checked:,}, as the "
            "graph is too tangled for `trace_tasks`."
        )


def _describe(
    graph: "TaskGraph", edge: np.ndarray, producer: int, consumer: int, count: int
) -> Missed:
    def access(end: str) -> str:
        task, argument = edge[end][0], graph.arguments_of(edge, end)[0]
        verb = "writes" if graph.arguments["access"][argument] & WRITES else "reads"
        if graph.callables[task] == HOST_ACCESS:
            return f"the host {verb} it"
        return f"`{graph.name_of(task)}` {verb} `{graph.name_of_argument(argument)}`"

    kind, why = EDGE_KINDS[edge["kind"][0]], "simpler does not order that"
    if edge["kind"][0] == CACHE_LINE_SHARED:
        why = "they share a cache line, and simpler compares only elements"
    elif edge["kind"][0] == WRITE_AFTER_WRITE:
        why = "simpler orders two writes only if the later is an InOut"
    elif edge["kind"][0] == WRITE_AFTER_READ:
        why = "simpler never makes a write wait for a read"
    elif _by_predicate(graph, edge)[0]:
        kind, why = "predicate", "in simpler a predicate adds no dependency"
    else:
        kind, why = "manual-scope", "simpler infers nothing into or out of a manual scope"
    earlier, later = (graph.sites[graph.site_numbers[task]] for task in (producer, consumer))
    call = "graph.replay" if graph.callables[producer] == REPLAY_END else "dev.submit"
    remedy = f"Write `task = {call}(...)` at {earlier}, and add `after=[task]` at {later}."
    if graph.callables[consumer] == HOST_ACCESS:
        remedy = f"Call `dev.wait()` before {later}."
    cause = f"{access('producer')}, then {access('consumer')}; {why}."
    return Missed(kind, count, earlier, later, (int(producer), int(consumer)), cause, remedy)


def summary(graphs: list["TaskGraph"]) -> list[str]:
    """A few lines for the end of a run, over the devices of a group."""
    counts: dict[tuple[SourceLine, SourceLine], int] = {}
    examples: dict[tuple[SourceLine, SourceLine], Missed] = {}
    for group in (group for graph in graphs for group in graph.missed):
        lines = group.earlier, group.later
        counts[lines] = counts.get(lines, 0) + group.edges
        examples.setdefault(lines, group)
    total = sum(counts.values())
    text = [f"simpler would miss {total:,} dependenc{'y' if total == 1 else 'ies'}"]
    if dropped := [note for graph in graphs for note in graph.dropped]:
        seen = sum(int((graph.callables >= 0).sum()) for graph in graphs)
        text[0] += f" among the first {seen:,} tasks. {dropped[0]}"
    for lines, group in list(examples.items())[:_SUMMARY_GROUPS]:
        text.append(f"  {counts[lines]:,} {group.kind}: {group.cause}\n    {group.remedy}")
    if len(examples) > _SUMMARY_GROUPS:
        text.append(f"  and more, at {len(examples)} pairs of lines in all; --trace DIR lists them")
    return text
