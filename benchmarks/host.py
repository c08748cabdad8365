"""The host's interface on inputs that nothing was tuned to, each beside numpy doing the same."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare, duration, medians
from benchmarks.submission import add_one
from orchestrator import Device

TASKS = 20_000


def kernels_from(source: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.py")
        path.write_text("from aicore_sim import lang as pl\n" + source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


@pl.kernel
def add_to(x: pl.In, out: pl.Out, amount: float = 1.0, shape: pl.Const = (1, 16)) -> None:
    pl.store(out, pl.load(x, shape=shape) + amount)


@pl.kernel
def running_sum(x: pl.In, out: pl.Out) -> None:
    total = np.int32(0)
    for i in range(x.shape[0]):
        total += x[i]
        out[i] = total


def loop_row(
    dev: Device, name: str, array: np.ndarray, ours: Callable, theirs: Callable, tasks: int = TASKS
) -> Row:
    """Each side runs its step on its own copy of the array, and they must end up equal."""
    tensor = dev.tensor(array)

    def our_loop() -> None:
        for i in range(tasks):
            ours(tensor, i)
        dev.wait()

    def their_loop() -> None:
        for i in range(tasks):
            theirs(array, i)

    row = compare(name, our_loop, their_loop, "numpy", per=tasks, repeats=5)
    np.testing.assert_array_equal(tensor.numpy(), array)
    return row


def view_rows(dev: Device) -> Iterator[Row]:
    def bump(view: np.ndarray) -> None:
        np.add(view, view.dtype.type(1), out=view)

    views = {
        "odd 7x13 blocks": lambda x, i: x[i % 140 * 7 : i % 140 * 7 + 7, i // 140 : i // 140 + 13],
        "columns": lambda x, i: x[:64, i % 1000],
        "stepped views": lambda x, i: x[i % 31 :: 250, i % 97 : 900 : 100][:3, :8],
        "transposed blocks": lambda x, i: x.T[i % 900 : i % 900 + 8, :24],
    }
    for name, view in views.items():
        yield loop_row(
            dev,
            f"tasks on {name}",
            np.zeros((1000, 1000), np.float32),
            lambda x, i, view=view: dev.submit(add_one, view(x, i)),
            lambda x, i, view=view: bump(view(x, i)),
        )
    for dtype in ("float16", "bfloat16"):
        yield loop_row(
            dev,
            f"tasks on 33x100 {dtype} blocks",
            dev.zeros((3300, 100), dtype).numpy(),
            lambda x, i: dev.submit(add_one, x[i % 100 * 33 : i % 100 * 33 + 33]),
            lambda x, i: bump(x[i % 100 * 33 : i % 100 * 33 + 33]),
            tasks=2000,
        )


def graph_rows(dev: Device) -> Iterator[Row]:
    def rows_of(count: int) -> np.ndarray:
        return np.zeros((count, 16), np.float32)

    def with_temporary(x: Any, i: int) -> None:
        with dev.scope():
            temporary = dev.alloc(16)
            dev.submit(add_to, x[i], temporary)
            dev.submit(add_to, temporary, x[i])

    yield loop_row(
        dev,
        "a scope, a temporary and two tasks",
        rows_of(TASKS),
        with_temporary,
        lambda x, i: np.add(x[i] + 1, 1, out=x[i]),
    )
    yield loop_row(
        dev,
        "fan-out to 20,000 readers, default arguments",
        rows_of(TASKS + 1),
        lambda x, i: dev.submit(add_to, x[0], x[i + 1]),
        lambda x, i: np.add(x[0], 1, out=x[i + 1]),
    )
    yield loop_row(
        dev,
        "fan-in of 1,000 writers to each reader",
        rows_of(1000),
        lambda x, i: dev.submit(add_to, x if i % 1000 == 0 else x[i % 1000], x[i % 1000]),
        lambda x, i: np.add(x[i % 1000], 1, out=x[i % 1000]),
    )
    names = [f"x{n}" for n in range(31)]
    generated = kernels_from(
        f"@pl.kernel\ndef wide({', '.join(name + ': pl.In' for name in names)}, out: pl.Out):\n"
        f"    pl.store(out, {' + '.join(f'pl.load({name})' for name in names)})\n"
        + "".join(
            f"@pl.kernel\ndef add{n}(x: pl.InOut):\n    pl.store(x, pl.load(x) + {n})\n"
            for n in range(200)
        )
    )
    inputs = np.ones((31, 16), np.float32)
    our_inputs, their_inputs = list(dev.tensor(inputs)), list(inputs)
    yield loop_row(
        dev,
        "tasks with 32 tensors",
        rows_of(TASKS),
        lambda x, i: dev.submit(generated.wide, *our_inputs, x[i]),
        lambda x, i: np.sum(their_inputs, axis=0, out=x[i]),
    )
    many = [getattr(generated, f"add{n}") for n in range(200)]
    yield loop_row(
        dev,
        "200 distinct kernels in turn",
        rows_of(TASKS),
        lambda x, i: dev.submit(many[i % 200], x[i]),
        lambda x, i: np.add(x[i], i % 200, out=x[i]),
    )


def data_rows(dev: Device) -> Iterator[Row]:
    array = np.arange(1 << 22, dtype=np.int32) % 7
    x, out = dev.tensor(array), dev.empty(array.shape, np.int32)

    def scan() -> None:
        dev.submit(running_sum, x, out)
        dev.wait()

    name = "a scalar loop over 4M elements"
    yield compare(name, scan, lambda: array.cumsum(dtype=np.int32), "numpy", per=array.size)
    np.testing.assert_array_equal(out.numpy(), array.cumsum())

    large = np.ones(1 << 28, np.float32)
    yield compare(
        "1 GiB to a new tensor", lambda: dev.tensor(large), large.copy, "numpy", repeats=3
    )
    tensor, target = dev.tensor(large), np.empty_like(large)
    yield compare(
        "1 GiB into a tensor",
        lambda: tensor.copy_from(large),
        lambda: np.copyto(target, large),
        "numpy",
        repeats=3,
    )
    yield compare("1 GiB back to the host", tensor.numpy, large.copy, "numpy", repeats=3)


def open_use_close() -> None:
    with Device() as dev:
        dev.submit(add_one, dev.zeros((1, 16)))


def rows() -> Iterator[Row]:
    with Device() as dev:
        yield from view_rows(dev)
        yield from graph_rows(dev)
        yield from data_rows(dev)
    (seconds,) = medians(open_use_close)
    yield Row("open a device, run a task, close it (s)", seconds, duration(seconds))
