"""A program that makes kernels, or variants of one, without end."""

import copy
import ctypes
import gc
import hashlib
import itertools
import os
import types
import weakref
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiler import pipeline
from aicore_sim.supervisor import MOST_LINKED
from orchestrator import Device
from orchestrator.launch import launcher, variants
from runtime import disk_cache
from tests.runtime.kernels import increment, raises


def namesakes(kernel, monkeypatch):
    """Kernels that a device takes for distinct ones, without the time that compiling would take."""
    compiled = []

    def compile_once(*args):
        compiled[:] = compiled or [pipeline.compile_kernel(*args)]
        return compiled[0]

    monkeypatch.setattr(launcher, "compile_kernel", compile_once)
    for number in itertools.count():
        namesake = copy.copy(kernel)
        namesake.name = f"kernel{number}"
        yield namesake


@pl.kernel
def await_signal(signals: pl.InOut, out: pl.Out):
    pl.wait(signals, 0, 1)
    out[0] = 7


@pl.kernel
def send_signal(signals: pl.InOut, last: pl.In):
    pl.notify(signals, 0)


def test_a_worker_unlinks_old_kernels_but_not_one_that_waits(monkeypatch):
    with Device(workers=1) as dev:
        x, signals, out = dev.zeros(8), dev.zeros(1, np.int32), dev.zeros(1)
        dev.submit(await_signal, signals, out)
        kernels = list(itertools.islice(namesakes(increment, monkeypatch), MOST_LINKED + 300))
        mappings = []
        for some in (kernels[:MOST_LINKED], kernels[MOST_LINKED:] + kernels[:10]):
            for kernel in some:
                dev.submit(kernel, x)
            x.numpy()
            maps = Path(f"/proc/{dev.statistics().worker_pids[0]}/maps")
            mappings.append(maps.read_text().count("\n"))
        monkeypatch.undo()
        dev.submit(send_signal, signals, x)
        assert out.item() == 7
        assert (x.numpy() == len(kernels) + 10).all()
    assert mappings[1] - mappings[0] < 100


def test_one_kernel_too_many_is_refused_and_the_rest_still_run(monkeypatch):
    monkeypatch.setattr(variants, "MAX_CALLABLES", 2)
    with Device() as dev:
        x = dev.zeros(8)
        first, second, third = itertools.islice(namesakes(increment, monkeypatch), 3)
        dev.submit(first, x)
        dev.submit(second, x)
        with raises("invalid-args", "at most 2 distinct kernels"):
            dev.submit(third, x)
        dev.submit(first, x)
        assert (x.numpy() == 3).all()


def test_each_call_finds_its_own_among_many_variants(device, monkeypatch):
    options = types.SimpleNamespace(offset=0)

    @pl.kernel
    def total(x: pl.In, out: pl.Out, scale: pl.Const = (1000, "a")):
        pl.store(out, pl.row_sum(pl.cast(pl.load(x), np.float32)) * scale[0] + options.offset)

    def run_all():
        for offset, dtype, size, scale in cases:
            options.offset = int(str(offset))  # equal to the last time's, but another object
            constants = [(type(scale)(str(scale)), "a")] * (scale != 1000)
            device.submit(total, device.tensor(np.ones((1, size), dtype)), out, *constants)
            assert out.item() == size * scale + offset

    cases = list(itertools.product((300, 301), ("float32", "int32"), (8, 16), (1000, 2000, 0.5)))
    out = device.zeros((1, 1))
    run_all()
    monkeypatch.setattr(device._launcher, "submit", None)  # native code must find each by itself
    run_all()


def test_a_submit_tries_few_of_many_variants(device):
    class Options:
        reads = 0

        @property
        def step(self):
            Options.reads += 1
            return 1

    options = Options()

    @pl.kernel
    def add(x: pl.InOut, unused: pl.Const):
        x[0] += options.step

    x = device.zeros(1)
    for constant in range(50):
        device.submit(add, x, constant)
    for constant in range(50):
        Options.reads = 0
        device.submit(add, x, constant)
        assert Options.reads <= 6
    assert x.item() == 100


class Layer:
    """Its kernel refers back to it."""

    def __init__(self, step):
        self.step = step

        @pl.kernel
        def add(x: pl.InOut):
            x[0] += self.step

        self.kernel = add


def test_a_dropped_kernel_is_freed_with_its_closure(device):
    x, layers = device.zeros(1), weakref.WeakSet()
    gc.collect()
    before = len(device._launcher.variants.first_groups)
    for step in (1, 2, 1, 2):
        layers.add(layer := Layer(step))
        device.submit(layer.kernel, x)
    del layer
    gc.collect()
    assert not layers
    assert len(device._launcher.variants.first_groups) == before
    assert x.item() == 6


def test_a_kernel_that_has_run_keeps_no_device_and_can_be_pickled():
    layer = Layer(1)
    with Device() as dev:
        dev.submit(layer.kernel, dev.zeros(1))
    assert not cloudpickle.loads(cloudpickle.dumps(layer.kernel)).families
    del dev
    gc.collect()
    assert not layer.kernel.families


def test_generating_code_leaks_little():
    class Usage(ctypes.Structure):
        _fields_ = (
            ("before", ctypes.c_size_t * 7),
            ("used", ctypes.c_size_t),
            ("after", ctypes.c_size_t * 2),
        )

    usage = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    usage.restype, used = Usage, []
    for _ in range(2):
        for _ in range(50):
            pipeline.generate_code("define void @f() { ret void }", pipeline._machine())
        gc.collect()
        used.append(usage().used)
    assert (used[1] - used[0]) / 50 < 3000  # llvmlite loses 1.5 KB with each pass builder


def test_the_disk_cache_is_bounded_and_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGSIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 100 * 4096)
    monkeypatch.setattr(disk_cache, "_PRUNE_EVERY_BYTES", 5 * 4096)
    kept, draft = disk_cache.key("kept"), f"{disk_cache.key('killed')}.12.draft"
    disk_cache.store(kept, b"runtime")
    for name in ("notes.txt", draft):
        (tmp_path / name).write_text("old")
        os.utime(tmp_path / name, (0, 0))
    for number in range(1, 400):
        os.utime(tmp_path / kept, (number, 0))  # as a read does
        disk_cache.store(disk_cache.key(number), hashlib.sha256(bytes(number)).digest())
        os.utime(tmp_path / disk_cache.key(number), (number, number))
        assert len(os.listdir(tmp_path)) < 140
    assert disk_cache.fetch(kept) == b"runtime"
    assert all(disk_cache.fetch(disk_cache.key(number)) for number in range(310, 400))
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / draft).exists()
