"""Starting up and compiling."""

import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import Row, compare, medians
from orchestrator import Device
from orchestrator.testing import assert_close

OUR_SOFTMAX = """
from aicore_sim import lang as pl

@pl.kernel
def softmax(x: pl.In, out: pl.Out):
    scores = pl.load(x) * {scale}
    weights = pl.exp(scores - pl.row_max(scores))
    pl.store(out, weights / pl.row_sum(weights))
"""

NUMBA_SOFTMAX = """
import numba
import numpy as np

@numba.njit
def softmax(x, out):
    scores = x * np.float32({scale})
    largest = np.empty((len(x), 1), np.float32)
    for row in range(len(x)):
        largest[row, 0] = scores[row].max()
    weights = np.exp(scores - largest)
    out[:] = weights / weights.sum(axis=1).reshape(-1, 1)
"""


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def vector_example() -> None:
    python("-m", "orchestrator", "run", "vector_example")


def compile_time(dev: Device, folder: Path) -> Row:
    """From an edited file to a first result, on either side."""
    edits = itertools.count(1)
    array = np.random.default_rng(0).standard_normal((64, 128), np.float32)
    x, out, their_out = dev.tensor(array), dev.empty(array.shape), np.empty_like(array)

    def edited(source: str) -> tuple[Any, np.ndarray]:
        edit = next(edits)
        path = folder / f"softmax{edit}.py"
        path.write_text(source.format(scale=1 / edit))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        weights = np.exp(array / edit)
        return module.softmax, weights / weights.sum(axis=1, keepdims=True)

    def ours() -> float:
        kernel, expected = edited(OUR_SOFTMAX)
        started = time.perf_counter()
        dev.submit(kernel, x, out)
        dev.wait()
        elapsed = time.perf_counter() - started
        assert_close(out, expected)
        return elapsed

    def theirs() -> float:
        function, expected = edited(NUMBA_SOFTMAX)
        started = time.perf_counter()
        function(array, their_out)
        elapsed = time.perf_counter() - started
        assert_close(their_out, expected)
        return elapsed

    name = "compile an edited softmax kernel"
    return compare(name, ours, theirs, "numba", must=1 / 20, aim=1 / 100, repeats=5)


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, RINGSIDE_CACHE_DIR=folder),
    ):
        (first,) = medians(vector_example, repeats=1, warm=False)
        yield Row("first run after installation (s)", first, "with an empty cache", must=30)
        yield compare(
            "run vector_example, whole process, warm",
            vector_example,
            lambda: python("-c", "import numba"),
            "`import numba`",
            must=3.5,
            aim=2,
        )
        with Device() as dev:
            yield compile_time(dev, Path(folder))
