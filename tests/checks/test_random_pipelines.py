"""Random manual kernels, judged beside a plain happens-before graph over single elements."""

import collections
import random
import re

import numpy as np
import pytest

from orchestrator import RingsideError
from tests.runtime.kernels import raises

PIPES = ["S", "MTE2", "V", "MTE3"]
PAIRS = [(src, dst) for src in PIPES for dst in PIPES if src != dst]
BUFFER, GM = (6, 24), (12, 32)  # a row of GM is two cache lines
# The kernel interprets a table of steps, so thousands of programs need one compilation.
STEPS = {
    "load": "buf[r : r + 2, c : c + 8] = pl.load(x[i : i + 2, j : j + 8])",
    "load_strided": "buf[r : r + 2, c : c + 8] = pl.load(x.T[j : j + 4 : 2, i % 4 : i % 4 + 8])",
    "store": "pl.store(x[i : i + 2, j : j + 8], buf[r : r + 2, c : c + 8])",
    "add": "buf[r : r + 2, c : c + 8] = buf[i % 5 : i % 5 + 2, :8] + 1",
    "fill": "buf[r : r + 2, c : c + 8] = 1",
    "put": "buf[r, j] = 2",
    "get": "value = buf[r, j]",
    "read": "value = x[i, j]",
    "write": "x[i, j] = 3",
    "flush": "pl.dcci(x[i : i + 2, j : j + 2])",
    "flush_all": "pl.dcci()",
    "barrier": "pl.pipe_barrier(ALL)",
    **{f"set {src} {dst}": f"pl.set_flag({src}, {dst}, r % 2)" for src, dst in PAIRS},
    **{f"wait {src} {dst}": f"pl.wait_flag({src}, {dst}, r % 2)" for src, dst in PAIRS},
}
BODY = f"""
buf = pl.buffer({BUFFER}, np.float32)
for n in range(y.shape[0]):
    r, c, i, j = int(y[n, 1]), int(y[n, 2]), int(y[n, 3]), int(y[n, 4])
""" + "".join(f"    if y[n, 0] == {n}:\n        {line}\n" for n, line in enumerate(STEPS.values()))


class Hazard(Exception):
    pass


def cells(name, rows, columns):
    return [(name, row, column) for row in rows for column in columns]


def line_of(cell):
    return cell[1], cell[2] // 16


class Oracle:
    def __init__(self):
        self.before = {pipe: set() for pipe in PIPES}  # the accesses that precede its next one
        self.accesses, self.flags, self.written = [], {}, set()
        self.cached, self.dirty, self.stale = set(), set(), set()

    def unfinished(self, pipe, writes):
        others = (x for n, x in enumerate(self.accesses) if n not in self.before[pipe])
        return {cell for touched, wrote in others if wrote or writes for cell in touched}

    def access(self, pipe, touched, writes, lasts=True):
        if self.unfinished(pipe, writes).intersection(touched):
            raise Hazard("pipe-hazard")
        if lasts:
            self.before[pipe].add(len(self.accesses))
            self.accesses.append((touched, writes))

    def use(self, touched):
        if not self.written.issuperset(touched):
            raise Hazard("uninitialized")

    def bypass(self, pipe, touched, writes):
        self.access(pipe, touched, writes)
        shares_line = set(map(line_of, touched)) & set(map(line_of, self.dirty))
        if self.dirty.intersection(touched) or (writes and shares_line):
            raise Hazard("unflushed-store")
        self.stale |= {cell for cell in touched if writes and line_of(cell) in self.cached}

    def scalar(self, cell, writes):
        self.access("S", [cell], writes, lasts=False)
        if line_of(cell) not in self.cached:
            self.cached.add(line_of(cell))
            landing = self.unfinished("S", False)
            self.stale |= {x for x in landing if x[0] == "x" and line_of(x) == line_of(cell)}
        if writes:
            self.dirty.add(cell)
            self.stale.discard(cell)
        elif cell in self.stale:
            raise Hazard("stale-read")

    def flush(self, lines):
        if lines & set(map(line_of, self.dirty)) & set(map(line_of, self.stale)):
            raise Hazard("stale-read")
        self.cached = self.cached - lines
        self.dirty = {cell for cell in self.dirty if line_of(cell) not in lines}
        self.stale = {cell for cell in self.stale if line_of(cell) not in lines}

    def flag(self, verb, src, dst, number):
        if (verb == "set") == ((src, dst, number) in self.flags):
            raise Hazard("pipe-hazard" if verb == "set" else "deadlock")
        if verb == "set":
            self.flags[src, dst, number] = set(self.before[src])
        else:
            self.before[dst] |= self.flags.pop((src, dst, number))

    def step(self, name, r, c, i, j):
        part = cells("buf", (r, r + 1), range(c, c + 8))
        block = cells("x", (i, i + 1), range(j, j + 8))
        if name.startswith("load"):
            self.access("MTE2", part, True)
            strided = cells("x", range(i % 4, i % 4 + 8), (j, j + 2))
            self.bypass("MTE2", block if name == "load" else strided, False)
            self.written.update(part)
        elif name == "store":
            self.access("MTE3", part, False)
            self.bypass("MTE3", block, True)
            self.use(part)
        elif name == "add":
            source = cells("buf", (i % 5, i % 5 + 1), range(8))
            self.access("V", source, False)
            self.access("V", part, True)
            clean = {to for to, cell in zip(part, source, strict=True) if cell in self.written}
            self.written = self.written.difference(part) | clean
        elif name in ("fill", "put"):
            pipe, touched = ("V", part) if name == "fill" else ("S", [("buf", r, j)])
            self.access(pipe, touched, True)
            self.written.update(touched)
        elif name == "get":
            self.access("S", [("buf", r, j)], False)
            self.use([("buf", r, j)])
        elif name in ("read", "write"):
            self.scalar(("x", i, j), name == "write")
        elif name.startswith("flush"):
            lines = set(map(line_of, cells("x", (i, i + 1), (j, j + 1))))
            self.flush(lines if name == "flush" else self.cached)
        elif name == "barrier":
            self.before = {pipe: set(range(len(self.accesses))) for pipe in PIPES}
        else:
            self.flag(*name.split(), r % 2)


def judge(program):
    """The kind of the first hazard and its step, which is None at the end; or None."""
    oracle = Oracle()
    for step in program:
        try:
            oracle.step(*step)
        except Hazard as hazard:
            return hazard.args[0], step[0]
    if oracle.dirty:
        return "unflushed-store", None
    return ("pipe-hazard", None) if oracle.flags else None


def random_program(rng):
    """Mostly right: a step that goes wrong is usually drawn again, so that programs get long."""
    program, work = [], list(STEPS)[:12]
    for _ in range(rng.randrange(5, 70)):
        place = rng.randrange(5), 8 * rng.randrange(3), rng.randrange(5), rng.randrange(24)
        pair = " ".join(rng.choice(PAIRS))
        names = rng.choices(
            [
                [rng.choice(work)],
                [f"set {pair}", f"wait {pair}"],
                [f"set {pair}"],
                [f"wait {pair}"],
            ],
            [12, 6, 1, 2],
        )[0]
        longer = [*program, *((name, *place) for name in names)]
        if (judge(longer) or (None, None))[1] is None:
            program = longer
        elif rng.random() < (0.01 if "wait" in names[0] else 0.08):
            return longer
    oracle = Oracle()
    for step in program:
        oracle.step(*step)
    ending = [(f"wait {src} {dst}", number, 0, 0, 0) for src, dst, number in oracle.flags]
    ending.append(("flush_all", 0, 0, 0, 0))
    return program + [step for step in ending if rng.random() < 0.9] or ending


def test_the_verdict_is_the_oracles(device, kernel_from):
    kernel, rng, seen = kernel_from(BODY), random.Random(7), collections.Counter()
    for _ in range(1200):
        program = random_program(rng)
        table = np.array([(list(STEPS).index(name), *place) for name, *place in program], np.int32)
        device.submit(kernel, device.zeros(GM, np.float32), device.tensor(table))
        kind, step = judge(program) or (None, None)
        seen[kind] += 1
        if kind is None:
            device.wait()
            continue
        with pytest.raises(RingsideError, match=re.escape(f"[{kind}]")) as caught:
            device.wait()
        if step and not step.startswith("flush"):
            assert STEPS[step] in caught.value.message, program
    assert len(seen) == 6
    assert min(seen.values()) >= 5, seen


# With no scalar access to GM, a kernel keeps its latest transfers to itself. So this one's steps
# are the digits of a number: loads and stores of three overlapping places, and two ways of order.
TRANSFERS = """
@pl.kernel(sync="manual")
def kernel(x: pl.InOut, steps: int, count: int):
    ones = pl.full((2, 8), 1, np.float32)
    pl.pipe_barrier(pl.Pipe.ALL)
    for n in range(count):
        step = steps >> 3 * n & 7
        if step < 3:
            pl.load(x, at=(step, 0), shape=(2, 8))
        elif step < 6:
            pl.store(x, ones, at=(step - 3, 0))
        elif step == 6:
            pl.set_flag(pl.Pipe.MTE2, pl.Pipe.MTE3, 0)
            pl.wait_flag(pl.Pipe.MTE2, pl.Pipe.MTE3, 0)
        else:
            pl.set_flag(pl.Pipe.MTE3, pl.Pipe.MTE2, 0)
            pl.wait_flag(pl.Pipe.MTE3, pl.Pipe.MTE2, 0)
"""


def test_random_transfers_alone(device, module_from):
    kernel, rng, verdicts = module_from(TRANSFERS).kernel, random.Random(0), set()
    for _ in range(600):
        oracle, steps, expected = Oracle(), [], None
        while len(steps) < 20 and not expected:
            steps.append(step := rng.choice([*range(6), 6, 6, 6, 7, 7, 7]))
            if step >= 6:
                pipes = ("MTE2", "MTE3") if step == 6 else ("MTE3", "MTE2")
                oracle.flag("set", *pipes, 0)
                oracle.flag("wait", *pipes, 0)
                continue
            touched = cells("x", (step % 3, step % 3 + 1), range(8))
            try:
                oracle.access("MTE3" if step >= 3 else "MTE2", touched, writes=step >= 3)
            except Hazard as hazard:
                expected = str(hazard)
        number = sum(step << 3 * n for n, step in enumerate(steps))
        device.submit(kernel, device.zeros(GM), number, len(steps) - bool(expected))
        device.wait()
        if expected:
            device.submit(kernel, device.zeros(GM), number, len(steps))
            with raises(expected):
                device.wait()
        verdicts.add(expected)
    assert verdicts == {None, "pipe-hazard"}
