"""Random programs, judged by the device and by a plain happens-before closure.

A few kernels run them all: each block reads its steps from a table.
"""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError

NOTHING, READ, WRITE, ATOMIC, SCALAR_READ, SCALAR_WRITE, BARRIER, NOTIFY, WAIT = range(9)
ROWS, COLUMNS, LINE = 3, 48, 16
MOST_STEPS, COUNTERS = 24, 32
PROGRAMS = 150


class Step(NamedTuple):
    kind: int
    rank: int = 0  # whose data or counter
    row: int = 0  # or the counter
    column: int = 0
    rows: int = 1
    columns: int = 1
    value: int = 0  # written in odd columns, or awaited

    def bits(self):
        """What it writes to each element that it touches."""
        rows = range(self.row, self.row + self.rows)
        return {
            (self.rank, row, column): self.value * (column % 2 or self.kind == SCALAR_WRITE)
            for row, column in itertools.product(
                rows, range(self.column, self.column + self.columns)
            )
        }


@pl.func
def access(step, odd, data):
    kind, at, valid = step[0], (step[2], step[3]), (step[4], step[5])
    values = pl.load(odd, at=at, shape=(ROWS, COLUMNS), valid=valid) * step[6]
    if kind == READ:
        pl.load(data, at=at, shape=(ROWS, COLUMNS), valid=valid)
    elif kind == WRITE:
        pl.store(data, values, at=at)
    elif kind == ATOMIC:
        pl.store(data, values, at=at, atomic="add")
    elif kind == SCALAR_READ:
        data[at]
    elif kind == SCALAR_WRITE:
        data[at] = step[6]


@pl.kernel
def interpret(table: pl.In, odd: pl.In, data: pl.InOut, counters: pl.InOut, mode: pl.Const):
    for index in range(MOST_STEPS):
        step = table[pl.block_idx.x, index]
        if step[0] < BARRIER:
            access(step, odd, pl.peer(data, step[1]) if mode == "chips" else data)
        if mode == "barriers" and step[0] == BARRIER:
            pl.sync_all()
        if mode in ("signals", "chips"):
            if step[0] == NOTIFY:
                pl.notify(pl.peer(counters, step[1]) if mode == "chips" else counters, step[2])
            elif step[0] == WAIT:
                pl.wait(counters, step[2], step[6])


class Task(NamedTuple):
    blocks: list  # of lists of steps
    after: tuple = ()
    rank: int = 0


def random_access(rng, ranks=1):
    kind = rng.choice([READ, READ, WRITE, WRITE, WRITE, ATOMIC, SCALAR_READ, SCALAR_WRITE])
    rank, row, value = rng.randrange(ranks), rng.randrange(ROWS), rng.choice([1, 1, 1, 2])
    if kind in (SCALAR_READ, SCALAR_WRITE):
        return Step(kind, rank, row, rng.choice([0, 1, 17, 47]), value=value)
    column, stop = sorted(rng.sample([0, 1, 16, 20, 32, 48], 2))
    return Step(kind, rank, row, column, rng.randint(1, ROWS - row), stop - column, value)


def precedence(tasks):
    """Every step as (task, block, index), and for each one the set of those that precede it."""
    edges, notifies = {}, {}
    for t, task in enumerate(tasks):
        edges[t, "start"] = [(earlier, "end") for earlier in task.after]
        edges[t, "end"] = [(t, "start")]
        for b, steps in enumerate(task.blocks):
            last, barriers = (t, "start"), 0
            for i, step in enumerate(steps):
                edges[t, b, i] = [last]
                if step.kind == BARRIER:
                    barriers += 1
                    edges.setdefault((t, barriers), []).append(last)
                    edges[t, b, i].append((t, barriers))
                elif step.kind == NOTIFY:
                    notifies.setdefault((step.rank, step.row), []).append((t, b, i))
                elif step.kind == WAIT:  # a counter has one sender, whose steps are listed in order
                    edges[t, b, i].append((task.rank, step.row, step.value, "sent"))
                last = t, b, i
            edges[t, "end"].append(last)
    for (rank, counter), senders in notifies.items():
        edges.update({(rank, counter, n + 1, "sent"): [s] for n, s in enumerate(senders)})
    before = {}

    def ancestors(node):
        if node not in before:
            before[node] = set(edges[node]).union(*map(ancestors, edges[node]))
        return before[node]

    return {node: ancestors(node) for node in edges if len(node) == 3}


def hazards(tasks):
    before, found = precedence(tasks), set()
    steps = {(t, b, i): tasks[t].blocks[b][i] for t, b, i in before}
    accesses = {node: step for node, step in steps.items() if READ <= step.kind <= SCALAR_WRITE}

    def stored_in_line(node, line):
        """By that block's scalar stores, between the same two synchronisations."""
        t, b, i = node
        own = tasks[t].blocks[b]
        stretch = [sum(step.kind >= BARRIER for step in own[:k]) for k in range(len(own))]
        stores = (
            s for k, s in enumerate(own) if s.kind == SCALAR_WRITE and stretch[k] == stretch[i]
        )
        return {s.column for s in stores if (s.rank, s.row, s.column // LINE) == line}

    for (m, a), (n, b) in itertools.combinations(accesses.items(), 2):
        if m in before[n] or n in before[m]:
            continue
        kinds = {{SCALAR_READ: READ, SCALAR_WRITE: WRITE}.get(s.kind, s.kind) for s in (a, b)}
        ours, theirs = a.bits(), b.bits()
        shared = ours.keys() & theirs.keys()
        if shared and (
            len(kinds) > 1 or (kinds == {WRITE} and any(ours[e] != theirs[e] for e in shared))
        ):
            found.add("data-race")
        lines = {(s.rank, s.row, s.column // LINE) for s in (a, b)}
        if a.kind == b.kind == SCALAR_WRITE and len(lines) == 1:
            line = lines.pop()
            if stored_in_line(m, line) != stored_in_line(n, line):
                found.add("false-sharing")
    return found


def fill_in(rng, tasks, ranks=1):
    """Add accesses while the program stays correct, and perhaps one that breaks it."""
    breaks = rng.random() < 0.5
    for attempt in range(40):
        steps = rng.choice(rng.choice(tasks).blocks)
        if len(steps) < MOST_STEPS:
            place = rng.randint(0, len(steps))
            steps.insert(place, random_access(rng, ranks))
            if hazards(tasks):
                if breaks and attempt > 25:
                    break
                del steps[place]
    return tasks


def add_signals(rng, tasks):
    """In one global order, so that no wait is endless."""
    runs = [(task.rank, steps) for task in tasks for steps in task.blocks]
    sent = {}
    for _ in range(rng.randint(1, 8)):
        sender, receiver = rng.sample(range(len(runs)), 2)
        (_, sending), (rank, receiving) = runs[sender], runs[receiver]
        counter = sender * len(runs) + receiver
        sent[counter] = sent.get(counter, 0) + 1
        sending.append(Step(NOTIFY, rank, counter))
        receiving.append(Step(WAIT, row=counter, value=rng.randint(1, sent[counter])))
    return tasks


def with_barriers(rng):
    barriers = [Step(BARRIER)] * rng.randint(0, 3)
    return [Task([list(barriers) for _ in range(rng.randint(2, 5))])]


def with_after(rng):
    return [
        Task(
            [[] for _ in range(rng.choice([1, 1, 2]))],
            tuple(earlier for earlier in range(t) if rng.random() < 0.4),
        )
        for t in range(rng.randint(2, 7))
    ]


def with_signals(rng):
    return add_signals(rng, [Task([[] for _ in range(n)]) for n in (rng.randint(1, 2), 1, 1)])


def on_chips(rng):
    return add_signals(rng, [Task([[]], rank=rank) for rank in range(3)])


def submit(device, tasks, data, counters, mode):
    odd = np.broadcast_to(np.arange(COLUMNS, dtype=np.int32) % 2, (ROWS, COLUMNS))
    calls = []
    for task in tasks:
        table = np.zeros((len(task.blocks), MOST_STEPS, len(Step._fields)), np.int32)
        for rows, steps in zip(table, task.blocks, strict=True):
            rows[: len(steps)] = np.reshape(steps, (-1, len(Step._fields)))
        calls.append((device.tensor(table), device.tensor(odd), data, counters, mode))

    def run():
        handles = []
        for task, call in zip(tasks, calls, strict=True):
            after = [handles[earlier] for earlier in task.after]
            handles.append(device.submit(interpret, *call, blocks=len(task.blocks), after=after))

    return run


def verdicts(wait):
    kinds = set()
    while True:
        try:
            wait()
            return kinds
        except RingsideError as error:
            kinds.add(error.kind)


def check(tasks, found, seed):
    expected = hazards(tasks)
    assert found <= expected, (seed, tasks)
    assert bool(found) == bool(expected), (seed, tasks)
    return bool(expected)


@pytest.fixture(scope="module", params=[1, 3])
def chip(request):
    with Device(workers=request.param) as device:
        yield device


@pytest.mark.parametrize(
    ("shape", "mode", "replayed"),
    [
        (with_barriers, "barriers", False),
        (with_after, "plain", False),
        (with_after, "plain", True),
        (with_signals, "signals", False),
    ],
)
def test_one_chip(chip, shape, mode, replayed):
    racy = 0
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        tasks = fill_in(rng, shape(rng))
        data, counters = chip.zeros((ROWS, COLUMNS), np.int32), chip.zeros(COUNTERS, np.int32)
        run = submit(chip, tasks, data, counters, mode)
        if shape is with_barriers:
            run()
        elif replayed:
            with chip.record() as graph, chip.scope(manual=True):
                run()
            graph.replay()
            graph.replay()
        else:
            with chip.scope(manual=True):
                run()
        racy += check(tasks, verdicts(chip.wait), seed)
    assert PROGRAMS // 4 < racy < PROGRAMS * 3 // 4


def test_chips(chip):
    group, racy = chip.group(3), 0
    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        tasks = fill_in(rng, on_chips(rng), ranks=3)
        data, counters = group.window((ROWS, COLUMNS), np.int32), group.window(COUNTERS, np.int32)
        for task in rng.sample(tasks, 3):
            rank = task.rank
            submit(group[rank], [task], data[rank], counters[rank], "chips")()
        racy += check(tasks, verdicts(group.wait), seed)
    assert PROGRAMS // 4 < racy < PROGRAMS * 3 // 4
