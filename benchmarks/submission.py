"""Tiny tasks from a Python loop, beside the same loop calling numpy itself."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from aicore_sim import lang as pl
from benchmarks.harness import Row, compare
from orchestrator import Device

TASKS = 100_000
REPEATS = 15


@pl.kernel
def add_one(x: pl.InOut) -> None:
    pl.store(x, pl.load(x) + 1.0)


def over_views(dev: Device, name: str, rows: int, must: float, aim: float) -> Row:
    array = np.zeros((rows, 16), np.float32)
    tensor = dev.tensor(array)
    our_views = [tensor[i : i + 1] for i in range(rows)] * (TASKS // rows)
    their_views = [array[i : i + 1] for i in range(rows)] * (TASKS // rows)

    def ours() -> None:
        for view in our_views:
            dev.submit(add_one, view)
        dev.wait()

    def inline() -> None:
        for view in their_views:
            np.add(view, 1.0, out=view)

    row = compare(name, ours, inline, "inline", per=TASKS, must=must, aim=aim, repeats=REPEATS)
    np.testing.assert_array_equal(tensor.numpy(), array)
    return row


def slicing(dev: Device) -> Row:
    array = np.zeros((TASKS, 16), np.float32)
    tensor = dev.tensor(array)

    def ours() -> None:
        for i in range(TASKS):
            dev.submit(add_one, tensor[i : i + 1])
        dev.wait()

    def inline() -> None:
        for i in range(TASKS):
            view = array[i : i + 1]
            np.add(view, 1.0, out=view)

    name = "independent tasks, slicing each view"
    row = compare(name, ours, inline, "inline", per=TASKS, must=3, aim=1.5, repeats=REPEATS)
    np.testing.assert_array_equal(tensor.numpy(), array)
    return row


def round_trip(dev: Device) -> Row:
    trips, x = 2000, dev.zeros((1, 16))

    def ours() -> None:
        for _ in range(trips):
            dev.submit(add_one, x)
            dev.wait()

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def theirs() -> None:
            for _ in range(trips):
                pool.submit(abs, 1).result()

        row = compare("submit and wait", ours, theirs, "ProcessPool", per=trips, must=0.2, aim=0.1)
    assert (x.numpy() == 8 * trips).all()
    return row


def rows() -> Iterator[Row]:
    with Device() as dev:
        yield over_views(dev, "independent tasks, views made beforehand", TASKS, must=1.5, aim=0.8)
        yield slicing(dev)
        yield over_views(dev, "chain on one tensor", 1, must=2, aim=0.8)
        yield round_trip(dev)
