"""The HTML page: its template, script and style, and the run as JSON, in one file."""

import base64
import json
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orchestrator.call_site import source_of
from orchestrator.tracing.folder import HTML_MARK
from orchestrator.tracing.regions import Regions
from orchestrator.tracing.task_graph import TaskGraph
from orchestrator.tracing.timeline import STATES, Timeline
from runtime.board import HOST_ACCESS
from runtime.errors import SourceLine
from runtime.journal import EDGE_KINDS

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("run.js", "timeline.js", "graph.js", "panels.js")
# What `SourceLine.quoted` writes, for a file or a notebook's cell.
_QUOTED_LINE = re.compile(r"^  ([a-z][a-z ]*?) (/.+|In\[\d+\]):(\d+)$", re.MULTILINE)
_CONTEXT_LINES = 3


class Problem(NamedTuple):
    message: str
    task: int = -1  # in the graph
    sources: tuple[tuple[str, SourceLine], ...] = ()  # besides those that the message quotes


def page_html(
    title: str,
    graph: TaskGraph,
    regions: Regions,
    timeline: Timeline,
    problems: list[Problem],
    pages: list[str],
) -> Iterator[bytes]:
    """`pages` names the file of each rank of the group."""
    before, after = (_ASSETS / "page.html").read_text("utf-8").split("<!-- run -->")
    style = (_ASSETS / "page.css").read_text("utf-8")
    yield (HTML_MARK + before.replace("/* style */", style)).encode()
    texts = _texts(graph, regions, timeline) | {
        "title": title,
        "pages": pages,
        "problems": [_problem(problem) for problem in problems],
    }
    # Without a `<`, no name can end the script or begin a comment.
    yield b'<script type="application/json" id="texts">'
    yield json.dumps(texts).replace("<", "\\u003c").encode()
    for name, column in _columns(graph, regions, timeline).items():
        kind = _narrowest(column)
        tag = f'<script type="text/plain" data-column="{name}" data-kind="{kind}">'
        yield f"</script>\n{tag}".encode()
        yield base64.b64encode(np.ascontiguousarray(column, "<" + kind).data)
    code = "".join((_ASSETS / name).read_text("utf-8") for name in _SCRIPTS)
    yield f"</script>\n<script>\n{code}</script>{after}".encode()


def _narrowest(column: np.ndarray) -> str:
    """The type to store it as. None of its integers is far below zero."""
    largest = int(column.max(initial=0))
    return next((kind for kind in ("i1", "i2", "i4") if largest <= np.iinfo(kind).max), "f8")


def _columns(graph: TaskGraph, regions: Regions, timeline: Timeline) -> dict[str, np.ndarray]:
    edges = graph.edges
    return {
        "taskName": graph.names[0],
        "taskSite": graph.site_numbers,
        "taskState": timeline.states,
        "taskBlocks": graph.submissions["blocks"],
        "taskReplay": graph.replays,
        "taskRan": timeline.ran,
        "submitTime": timeline.submitted,
        "startTime": timeline.starts,
        "endTime": timeline.ends,
        "hostTasks": np.flatnonzero(graph.callables == HOST_ACCESS),
        "waitTime": timeline.waits,
        "firstArgument": graph.first_argument,
        "argumentName": graph.argument_names[0],
        "argumentAccess": graph.arguments["access"],
        "argumentTensor": graph.arguments["buffer"],
        "argumentRegion": regions.of_arguments,
        "tensorDescription": graph.journal.tensor_descriptions,
        "edgeFrom": edges["producer"],
        "edgeTo": edges["consumer"],
        "edgeKind": edges["kind"],
        "edgeFromArgument": graph.arguments_of(edges, "producer"),
        "edgeToArgument": graph.arguments_of(edges, "consumer"),
        "regionStart": regions.texts.starts,
        "edgeRegion": regions.of_edges,
        "runTask": timeline.run_tasks,
        "runLane": timeline.run_lanes,
        "runStartTime": timeline.run_starts,
        "runEndTime": timeline.run_ends,
    }


def _texts(graph: TaskGraph, regions: Regions, timeline: Timeline) -> dict[str, Any]:
    uses = np.bincount(graph.callables[graph.callables >= 0], minlength=len(graph.loaded))
    return {
        "span": timeline.span,
        "dropped": graph.dropped + timeline.dropped,
        "names": graph.names[1],
        "argumentNames": graph.argument_names[1],
        "sites": [_line(site) for site in graph.sites],
        "states": STATES,
        "kinds": EDGE_KINDS,
        "regions": regions.texts.content.tobytes().decode(),
        "tensors": [
            {"type": f"{each.dtype.name}{list(each.shape)}", "site": _line(source_of(each.site))}
            for each in graph.journal.descriptions
        ],
        "lanes": timeline.lanes,
        "series": [series._asdict() for series in timeline.series],
        "missed": [
            each._asdict() | {"earlier": _line(each.earlier), "later": _line(each.later)}
            for each in graph.missed
        ],
        "kernels": [
            {
                "name": kernel.name,
                "place": str(kernel.source),
                "tasks": count,
                "memories": [memory._asdict() for memory in kernel.memories],
            }
            for kernel, count in zip(graph.loaded, uses.tolist(), strict=True)
            if count
        ],
    }


def _line(source: SourceLine) -> dict[str, str]:
    return {"place": str(source), "text": linecache.getline(*source).strip()}


def _problem(problem: Problem) -> dict[str, Any]:
    quoted = _QUOTED_LINE.findall(problem.message)
    sources = [(label, SourceLine(file, int(line))) for label, file, line in quoted]
    excerpts = []
    for label, source in dict.fromkeys(sources or problem.sources):
        first = max(source.line - _CONTEXT_LINES, 1)
        lines = linecache.getlines(source.file)[first - 1 : source.line + _CONTEXT_LINES]
        if lines:
            text = [line.rstrip() for line in lines]
            excerpts.append(
                {"label": f"{label} {source}", "first": first, "line": source.line, "lines": text}
            )
    return {"message": problem.message, "task": problem.task, "excerpts": excerpts}
