"""What a trace costs: while the tasks run, and over a whole run, which also writes the files."""

import tempfile
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row, compare
from benchmarks.startup import python
from orchestrator import Device
from orchestrator.examples import paged_attention
from orchestrator.testing import assert_close

HEADS, DIM, BLOCK, CONTEXT, BATCH = 16, 128, 128, 8192, 4
PLAIN = "no trace"


def while_running(inputs: paged_attention.Inputs, folder: str) -> Row:
    expected = paged_attention.with_numpy(inputs)
    with Device(trace=folder) as traced, Device() as plain:
        tensors = {dev: paged_attention.Inputs(*map(dev.tensor, inputs)) for dev in (traced, plain)}

        def attend(dev: Device) -> float:
            out = dev.zeros(expected.shape)
            started = time.perf_counter()
            paged_attention.submit_attention(dev, tensors[dev], out)
            dev.wait()
            elapsed = time.perf_counter() - started
            assert_close(out, expected, rtol=1e-3, atol=1e-3)
            return elapsed

        name = "traced paged_attention, submit to wait"
        return compare(
            name, lambda: attend(traced), lambda: attend(plain), PLAIN, must=1.5, repeats=31
        )


def open_to_close(inputs: paged_attention.Inputs, times: int, folder: str) -> Row:
    """The inputs' sequences, `times` over."""
    expected = np.tile(paged_attention.with_numpy(inputs), (times, 1, 1))
    inputs = inputs._replace(
        queries=np.tile(inputs.queries, (times, 1, 1)),
        page_table=np.tile(inputs.page_table, (times, 1)),
        contexts=np.tile(inputs.contexts, times),
    )

    def run(trace: str | None) -> None:
        with Device(trace=trace) as dev:
            out = dev.zeros(expected.shape)
            tensors = paged_attention.Inputs(*map(dev.tensor, inputs))
            paged_attention.submit_attention(dev, tensors, out)
            assert_close(out, expected, rtol=1e-3, atol=1e-3)

    name = f"the same, open to files written, {4 * len(expected) * CONTEXT // BLOCK:,} tasks"
    return compare(name, lambda: run(folder), lambda: run(None), PLAIN, must=1.5, repeats=7)


def whole_process(folder: str) -> Row:
    command = ("-m", "orchestrator", "run", "paged_attention")
    size = ("--", "--batch", str(BATCH), "--contexts", str(CONTEXT))
    return compare(
        "run paged_attention --trace, whole process",
        lambda: python(*command, "--trace", folder, *size),
        lambda: python(*command, *size),
        PLAIN,
        must=1.5,
        repeats=5,
    )


def rows() -> Iterator[Row]:
    inputs = paged_attention.make_inputs([CONTEXT] * BATCH, HEADS, DIM, BLOCK)
    with tempfile.TemporaryDirectory() as folder:
        yield while_running(inputs, folder)
        yield open_to_close(inputs, 1, folder)
        yield open_to_close(inputs, 64, folder)
        yield whole_process(folder)
