"""Random programs over overlapping views give what numpy gives, one task after another."""

import contextlib
import math
import random

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, TaskError

TILE = (4, 8)


@pl.func
def element(t, flat):
    """The indices of a five-dimensional view's element."""
    e = flat % t.shape[4]
    d = flat // t.shape[4] % t.shape[3]
    c = flat // (t.shape[4] * t.shape[3]) % t.shape[2]
    b = flat // (t.shape[4] * t.shape[3] * t.shape[2]) % t.shape[1]
    return flat // (t.shape[4] * t.shape[3] * t.shape[2] * t.shape[1]), b, c, d, e


def scalar_mix(source: pl.In, target: pl.InOut, reads: int, writes: int, delay: int, ok: bool):
    total = np.uint32(1)
    for _ in range(delay):
        total = total * total | 1
    total = total & 1
    for i in range(reads):
        a, b, c, d, e = element(source, i)
        total += source[a, b, c, d, e]
    assert ok
    for i in range(writes):
        a, b, c, d, e = element(target, i)
        target[a, b, c, d, e] = target[a, b, c, d, e] * 3 + total


on_vector_core = pl.kernel(scalar_mix)
on_cube_core = pl.kernel(core="aic")(scalar_mix)


@pl.kernel
def tile_mix(a: pl.In, b: pl.In, out: pl.Out):
    pl.store(out, pl.load(a) + pl.load(b) + 7)


@pl.kernel
def bump_rows(x: pl.InOut):
    row = x[pl.block_idx.x]
    pl.store(row, pl.load(row) + pl.load(row) + 1)


class Pair:
    """The same view of a tensor, of numpy's copy, and of which elements a failure has lost."""

    def __init__(self, tensor, array, lost=None):
        self.tensor, self.array = tensor, array
        self.lost = np.zeros(array.shape, bool) if lost is None else lost

    def apply(self, function):
        return Pair(function(self.tensor), function(self.array), function(self.lost))


def reshaped(rng, pair, rank):
    shape, left = [], pair.array.size
    for _ in range(rank - 1):
        shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return pair.apply(lambda x: x.reshape(*shape, left))


def random_slice(rng, size, length=None):
    length = length or rng.choice([1, size, rng.randint(1, size)])
    step = rng.choice([s for s in (1, 1, 2, 3, 5) if (length - 1) * s < size])
    start = rng.randint(0, size - 1 - (length - 1) * step)
    return slice(start, start + (length - 1) * step + 1, step)


def any_view(rng, pair):
    if rng.random() < 0.3:
        flat = random_slice(rng, pair.array.size)
        pair = pair.apply(lambda x: x.reshape(-1)[flat.start : flat.stop])
    if rng.random() < 0.6:
        pair = reshaped(rng, pair, rng.randint(1, 5))
    index = tuple(random_slice(rng, size) for size in pair.array.shape)
    index += (None,) * (5 - len(index))
    axes = rng.sample(range(5), 5)
    return pair.apply(lambda x: x[index].transpose(axes))


def tile_view(rng, pair):
    size = pair.array.size
    width = rng.choice([n for n in range(8, size // 8 + 1) if size % n == 0])
    pair = pair.apply(lambda x: x.reshape(-1, width))
    if rng.random() < 0.4:
        pair = pair.apply(lambda x: x.T)
    index = tuple(map(random_slice, [rng] * 2, pair.array.shape, TILE))
    return pair.apply(lambda x: x[index])


class Program:
    def __init__(self, device, seed, failure_rate):
        self.device, self.rng, self.failure_rate = device, random.Random(seed), failure_rate
        self.handles = []
        self.failures = 0
        self.buffers = []
        for shape in [(16, 24), (4, 6, 16), (256,)]:
            array = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
            self.buffers.append(Pair(device.tensor(array), array))

    def run(self, steps, depth=0):
        rng = self.rng
        for _ in range(steps):
            if rng.random() < 0.06 and depth < 5:
                with self.device.scope():
                    count = rng.randint(1, 2)
                    for _ in range(count):
                        tensor = self.device.alloc((8, 16), np.uint32, fill=depth)
                        self.buffers.append(Pair(tensor, np.full((8, 16), depth, np.uint32)))
                    self.run(rng.randint(0, 8), depth + 1)
                    del self.buffers[-count:]
            else:
                steps = [self.scalar_task, self.tile_task, self.block_task, self.read, self.write]
                rng.choices(steps, [10, 10, 2, 0.3, 0.3 + 30 * self.failure_rate])[0]()

    def view(self, kind):
        return kind(self.rng, self.rng.choice(self.buffers))

    def submit(self, kernel, reads, out, *args, ok=True, blocks=1):
        after = self.rng.sample(self.handles, min(len(self.handles), self.rng.choice([0, 0, 0, 2])))
        handle = self.device.submit(kernel, *args, blocks=blocks, after=[h for h, _ in after])
        cancelled = any(pair.lost.any() for pair in reads) or any(bad for _, bad in after)
        self.failures += not ok and not cancelled
        out.lost[...] = cancelled or not ok
        self.handles = [*self.handles[-40:], (handle, cancelled or not ok)]

    def scalar_task(self):
        source, target = self.view(any_view), self.view(any_view)
        kernel = self.rng.choice([on_vector_core, on_cube_core])
        delay = self.rng.choice([0, 0, 0, 0, 1000, 100_000])
        ok = self.rng.random() >= self.failure_rate
        args = (source.tensor, target.tensor, source.array.size, target.array.size, delay, ok)
        self.submit(kernel, [source, target], target, *args, ok=ok)
        total = np.uint32((int(source.array.sum(dtype=np.uint64)) + 1) % 2**32)
        target.array[...] = target.array * np.uint32(3) + total

    def tile_task(self):
        a, b, out = (self.view(tile_view) for _ in range(3))
        self.submit(tile_mix, [a, b], out, a.tensor, b.tensor, out.tensor)
        out.array[...] = a.array + b.array + np.uint32(7)

    def block_task(self):
        x = self.view(tile_view)
        self.submit(bump_rows, [x], x, x.tensor, blocks=TILE[0])
        x.array[...] = x.array * np.uint32(2) + np.uint32(1)

    def read(self, pair=None):
        pair = pair or self.view(any_view)
        if pair.lost.any():
            with pytest.raises(TaskError):
                pair.tensor.numpy()
        else:
            np.testing.assert_array_equal(pair.tensor.numpy(), pair.array)

    def write(self):
        pair = self.rng.choice(self.buffers) if self.failure_rate else self.view(any_view)
        pair.array[...], pair.lost[...] = self.rng.randrange(1000), False
        pair.tensor.copy_from(pair.array)


@pytest.mark.parametrize("failure_rate", [0, 0.02])
@pytest.mark.parametrize(
    ("workers", "window"), [(1, 1), (1, 64), (2, 3), (2, 4096), (3, 8), (4, 32), (4, 1000)]
)
def test_random_programs_equal_sequential_numpy(workers, window, failure_rate):
    with Device(workers=workers, task_window=window, heap_bytes=2048) as device:
        failures = 0
        for seed in range(4):
            program = Program(device, f"{seed} {workers} {window}", failure_rate)
            program.run(300)
            for pair in program.buffers:
                for row in range(len(pair.array)):
                    program.read(pair.apply(lambda x, row=row: x[row : row + 1]))
            failures += program.failures
        for _ in range(failures):
            with contextlib.suppress(TaskError):
                device.wait()
        device.wait()
        assert device.statistics().failures == failures
