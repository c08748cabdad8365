"""Timing beside a baseline. Machines are noisy, so a figure is a ratio from interleaved runs."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    """A workload's result. Lower is better; without `must`, it is there for information."""

    name: str
    value: float  # ours over the baseline's, or a plain figure
    detail: str
    must: float | None = None
    aim: float | None = None

    @property
    def verdict(self) -> str:
        if self.must is None:
            return ""
        if self.value > self.must:
            return "MISSED"
        return "aim" if self.aim is not None and self.value <= self.aim else "must"


def medians(*workloads: Callable[[], object], repeats: int = 7, warm: bool = True) -> list[float]:
    """Each workload's median seconds. One that returns a float has timed itself."""
    samples: list[list[float]] = [[] for _ in workloads]
    for _ in range(repeats + warm):
        for workload, times in zip(workloads, samples, strict=True):
            started = time.perf_counter()
            result = workload()
            elapsed = time.perf_counter() - started
            times.append(result if type(result) is float else elapsed)
    return [statistics.median(times[warm:]) for times in samples]


def compare(
    name: str,
    ours: Callable[[], object],
    baseline: Callable[[], object],
    baseline_name: str,
    *,
    per: int = 1,
    must: float | None = None,
    aim: float | None = None,
    repeats: int = 7,
) -> Row:
    """Our time over the baseline's. Each call of either does `per` units of work."""
    our_time, their_time = medians(ours, baseline, repeats=repeats)
    detail = f"{duration(our_time / per)} against {baseline_name} {duration(their_time / per)}"
    return Row(name, our_time / their_time, detail, must, aim)


def duration(seconds: float) -> str:
    for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if seconds >= unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds * 1e9:.3g} ns"
