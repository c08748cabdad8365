"""A real Jupyter kernel, driven as a notebook drives it."""

import re
import sys
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager

from tests.runtime.kernels import is_gone, wait_for

SECONDS = 60
START = """
from aicore_sim import lang as pl
from orchestrator import Device
dev = Device()
x = dev.zeros(2)
"""
STEP = "@pl.func\ndef step(v):\n    return v + {}"
POKE = """%env IGNORED=1
@pl.kernel
def poke(x: pl.InOut, i: int):
    x[{}] = step(x[i])
    pl.printf("poked %d", i)
"""
HANG = """import time
@pl.kernel
def hang(x: pl.InOut):
    pl.printf("about to hang")
    pl.notify(x, 1)
    while x[0] == 0:
        pass
stuck = dev.zeros(2, "int32")
dev.submit(hang, stuck)
while not stuck._view[1]:
    time.sleep(0.01)
"""
# The interrupt comes from the wait's own look for a deadlock, and so never before the wait.
INTERRUPT_THE_NEXT_WAIT = """
import os, signal
def interrupt(host_is_busy=False):
    del dev._connection.stalled
    os.killpg(os.getpgrp(), signal.SIGINT)  # as Jupyter sends it
dev._connection.stalled = interrupt
"""


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(SECONDS)

    def run(self, cell):
        """What appears under the cell. `count` becomes the cell's number."""
        shown = []

        def show(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", ())])

        reply = self.client.execute_interactive(
            cell, output_hook=show, stop_on_error=False, allow_stdin=False, timeout=SECONDS
        )
        self.count = reply["content"]["execution_count"]
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jupyter")
    manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        manager.start_kernel(cwd=folder)
        try:
            notebook = Notebook(manager)
            yield notebook
            notebook.client.stop_channels()
        finally:
            manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(jupyter):
    assert not jupyter.run(START)
    yield jupyter
    assert "Error" not in jupyter.run("dev.close()")


def test_kernels_and_helpers_are_redefined_and_print_into_the_cell(notebook):
    submit = "dev.submit(poke, x, 0)\nawait dev.wait_async()\nprint(x.numpy())"
    notebook.run(STEP.format(1))
    notebook.run(POKE.format("i"))
    assert notebook.run(submit) == "poked 0\n[1. 0.]\n"
    notebook.run(STEP.format(10))
    assert notebook.run(submit) == "poked 0\n[11.  0.]\n"
    notebook.run(POKE.format("i + 1"))
    assert notebook.run(submit) == "poked 0\n[11. 21.]\n"


def test_an_error_names_the_cell_and_its_trace_shows_it(notebook, tmp_path):
    notebook.run(f"dev.close(); dev = Device(trace={str(tmp_path)!r})")
    notebook.run(STEP.format(1))
    notebook.run(POKE.format("i + 2"))
    defined = notebook.count
    shown = notebook.run("with dev:\n    dev.submit(poke, dev.zeros(2), 0)")
    assert "[out-of-bounds] kernel `poke`" in shown
    assert f"at In[{defined}]:4\n      x[i + 2] = step(x[i])" in shown
    assert f"submitted at In[{notebook.count}]:2" in shown
    assert "def poke(x: pl.InOut, i: int):" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "wait",
    [
        "dev.wait()",
        "await dev.wait_async()",
        "stuck.numpy()",
        "stuck.copy_from(1)",
        "for _ in range(20_000): dev.submit(None)",
    ],
)
def test_interrupting_shows_what_a_hung_kernel_printed_and_where_it_is(notebook, wait):
    notebook.run(HANG + INTERRUPT_THE_NEXT_WAIT)
    defined, shown = notebook.count, notebook.run(wait)
    assert shown.startswith("about to hang\n")
    assert re.search(rf"kernel `hang` on core aiv\d+ is at In\[{defined}\]:6", shown), shown
    assert notebook.run("print(len(dev.running()))") == "1\n"


def test_a_restart_leaves_no_process_behind(notebook):
    notebook.run(HANG)
    processes = psutil.Process(notebook.manager.provisioner.pid).children(recursive=True)
    assert len(processes) >= 3
    notebook.manager.restart_kernel()
    wait_for(lambda: all(map(is_gone, processes)))
    notebook.client.wait_for_ready(SECONDS)
    assert notebook.run(START + "print(x.numpy())") == "[0. 0.]\n"
