import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Device

ROOT = Path(__file__).parents[2]


class Trace:
    """A trace's folder."""

    def __init__(self, folder):
        self.folder = folder

    @contextlib.contextmanager
    def device(self, **settings):
        with Device(trace=self.folder, **settings) as dev:
            yield dev

    def graph(self, name="graph.json"):
        return json.loads((self.folder / name).read_text())

    def edges(self):
        return [(edge["from"], edge["to"], edge["kind"]) for edge in self.graph()["edges"]]

    def missed(self):
        groups = self.graph()["missed_by_simpler"]
        return [(group["kind"], group["edges"], *group["example"]) for group in groups]

    def events(self, phase):
        events = json.loads((self.folder / "perfetto.json").read_text())["traceEvents"]
        return [event for event in events if event["ph"] == phase]

    def states(self):
        slices = [event["args"] for event in self.events("X") if "args" in event]
        return {args["task"]: args["state"] for args in slices}

    def page(self):
        return (self.folder / "report.html").read_text()


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path / "trace")


@pytest.fixture
def start(tmp_path):
    """Starts `run` on a `main` with this body, which may use the runtime tests' kernels."""
    started = []

    def start(body, *options, **streams):
        lines = "\n    ".join(body.strip().splitlines())
        header = "import os, time\nimport numpy as np\nfrom tests.runtime.kernels import *\n"
        (tmp_path / "program.py").write_text(f"{header}def main(dev):\n    {lines}\n")
        process = subprocess.Popen(
            [sys.executable, "-m", "orchestrator", "run", "program.py", *map(str, options)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()
