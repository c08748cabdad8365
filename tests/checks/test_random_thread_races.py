"""Random programs of one block, against happens-before worked out with a set for each thread.

One kernel interprets them all. No program spins, so each warp runs from barrier to barrier in turn.
"""

import collections
import re

import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiler.simt.rivals import Rivals
from orchestrator import Device, RingsideError

READ, WRITE, ATOMIC, BARRIER, VOTE, FENCE, SIGNAL, TAKE = range(8)
WORDS, FLAGS, IDLE = 400, 2, -1


@pl.simt
def interpret(steps: pl.In, where: pl.In, what: pl.In, gm: pl.InOut, in_gm: pl.Const):
    t, flags = pl.thread_idx.x, pl.shared_array(FLAGS, np.int32)
    data, total = gm if in_gm else pl.shared_array(WORDS, np.int32), 0
    for i in range(t, WORDS, pl.block_dim.x):
        data[i], flags[i % FLAGS] = 0, 0
    pl.syncthreads()
    for step in range(len(steps)):
        kind, i = steps[step], where[step, t]
        if kind == BARRIER:
            pl.syncthreads()
        elif i == IDLE:
            continue
        elif kind == READ:
            total += data[i]
        elif kind == WRITE:
            data[i] = what[step, t]
        elif kind == ATOMIC:
            pl.atomic_add(data, i, 0)
        elif kind == VOTE:
            pl.activemask()
        elif kind == FENCE:
            pl.threadfence_block()
        elif kind == SIGNAL:
            pl.atomic_add(flags, i % FLAGS, 1)
        else:
            total += pl.atomic_add(flags, i % FLAGS, 1)


def in_running_order(steps, threads, lanes):
    """Each step with a warp's threads, and None for each barrier."""
    for part in np.split(np.arange(len(steps)), np.flatnonzero(steps == BARRIER)):
        yield None, ()
        for first in range(0, threads, lanes):
            for step in part[steps[part] != BARRIER]:
                yield step, range(first, min(first + lanes, threads))


def oracle(steps, where, what, lanes):
    """The first access that races, as its (element, thread) and its rivals' threads; or None.

    Also the most threads that made one kind of access to one element between two barriers.
    """
    crowd, number = 0, 0
    for step, warp in in_running_order(steps, where.shape[1], lanes):
        if step is None:
            # Sets of accesses, as the bits of integers.
            before, fenced, handed, own = (collections.defaultdict(int) for _ in range(4))
            history = collections.defaultdict(list)
            continue
        kind, active = steps[step], [t for t in warp if where[step, t] != IDLE]
        if kind in (VOTE, FENCE) and active:
            together = union(own[t] for t in active)
            before.update({t: before[t] | together for t in active})
            if kind == FENCE:
                fenced[warp[0]] = union([before["warp", warp[0]], *(own[t] for t in warp)])
        for t in active if kind not in (VOTE, FENCE) else ():
            i, bits = where[step, t], what[step, t]
            if kind in (SIGNAL, TAKE):
                before["warp", warp[0]] |= handed[i % FLAGS] * int(kind == TAKE)
                handed[i % FLAGS] |= fenced[warp[0]]
                continue
            known = own[t] | before[t] | before["warp", warp[0]]
            written = [other[3] for other in history[i] if other[1] == WRITE]
            is_repeat = kind == WRITE and written[-1:] == [bits]
            rivals = {
                thread
                for access, other, thread, _ in history[i]
                if not known >> access & 1 and (other != kind or (kind == WRITE and not is_repeat))
            }
            if rivals:
                return ((i, t), rivals), crowd
            number += 1
            own[t] |= 1 << number
            history[i].append((number, kind, t, bits))
            crowd = max(crowd, len({other[2] for other in history[i] if other[1] == kind}))
    return None, crowd


def union(sets):
    bits = 0
    for each in sets:
        bits |= each
    return bits


def random_program(rng, lanes, partial_order):
    threads = int(rng.choice([5, lanes, lanes + 9, 3 * lanes]))
    t, steps, where, what = np.arange(threads), [], [], []
    orders = [[BARRIER], [VOTE], [FENCE, SIGNAL, TAKE], [FENCE, TAKE, TAKE], [SIGNAL, TAKE], []]
    for _ in range(rng.integers(2, 6)):
        access = rng.choice([READ, WRITE, ATOMIC])
        for kind in (access, *orders[rng.integers(6) if partial_order else rng.choice([0, 1, 5])]):
            shift = rng.choice([0, 0, 1, 13, lanes])
            patterns = (t, t, t ^ 1, t // 16, t % 16, 2 * t, t[::-1], 0 * t, rng.permutation(t))
            index = patterns[rng.integers(len(patterns))] + shift
            masks = (t >= 0, t == rng.choice(t), t < rng.choice(t), rng.random(threads) < 0.7)
            mask = masks[rng.integers(4) if kind == access or partial_order else 0]
            steps.append(kind)
            where.append(np.where(mask, index % WORDS, IDLE))
            what.append((0 * t, t // lanes, t)[rng.choice([0, 0, 1, 2])] + rng.integers(2))
    return [np.array(x, np.int32) for x in (steps, where, what)]


@pytest.mark.parametrize("platform", ["a5", "wave64"])
@pytest.mark.parametrize("in_gm", [False, True])
def test_the_verdict_is_the_oracles(platform, in_gm):
    rng, verdicts = np.random.default_rng([in_gm, len(platform)]), collections.Counter()
    with Device(platform) as dev:
        for number in range(600):
            partial_order = number % 2
            program = random_program(rng, dev.chip.warp_size, partial_order)
            race, crowd = oracle(*program, dev.chip.warp_size)
            tensors = (*map(dev.tensor, program), dev.empty(WORDS, np.int32))
            dev.submit(interpret, *tensors, in_gm, threads=program[1].shape[1])
            try:
                found = dev.wait()
            except RingsideError as error:
                pattern = r"\[data-race\].*?thread (\d+) .*?\[(\d+)\]`, and thread (\d+) "
                found = list(map(int, re.match(pattern, str(error)).groups()))
            verdicts[bool(found)] += 1
            assert race or not found, number
            # Two accesses of each kind are remembered, and partial order may cover just those.
            if race and not (partial_order and crowd > 2):
                assert found and tuple(found[1:]) == race[0] and found[0] in race[1], number
    assert min(verdicts.values()) > 150, verdicts


def random_lines(rng, indices, depth=0):
    """Statements in which barriers, exits and indices decide what the compiler can prove."""
    for _ in range(rng.integers(2, 4)):
        element = f"{rng.choice(['s', 's', 'x', 'y'])}[{rng.choice(indices)}]"
        choice = rng.integers(9 if depth < 2 else 6)
        if choice < 3:
            yield (f"total += {element}", f"{element} = who", f"{element} += 1")[choice]
        elif choice < 5:
            yield "pl.syncthreads()"
        elif choice == 5:
            yield f"if n == {rng.choice([8, 64])}:"
            yield "    " + rng.choice(["break", "continue"] if depth else ["pl.syncthreads()"])
        else:
            i, step = f"i{depth}", rng.choice(["n", "n - 1", "64", "40"])
            if choice == 6:
                yield f"for {i} in range(2):"
            elif choice == 7:
                yield f"for {i} in range(t, t + 2 * ({step}), {step}):"
            else:
                yield from (f"{i} = t", f"while {i} - t < 70:", f"    {i} += {step}")
            inner = indices if choice == 6 else [i, i, i, f"{i} + 1", "t"]
            yield from ("    " + line for line in random_lines(rng, inner, depth + 1))


def test_what_the_compiler_proves_changes_no_verdict(device, module_from, monkeypatch):
    def verdicts(source):
        kernel = module_from(source).kernel
        for threads, is_aliased in ((64, False), (8, False), ((8, 2), False), (64, True)):
            x = device.zeros(300, np.int32)
            y = x[1:] if is_aliased else device.zeros(300, np.int32)
            device.submit(kernel, x, y, threads=threads)
            try:
                yield device.wait()
            except RingsideError as error:
                assert error.kind == "data-race"
                yield str(error).partition("Nothing orders")[0].partition(":")[2]

    rng, clean = np.random.default_rng(0), []
    for _ in range(30):
        lines = [
            "t, n, total = pl.thread_idx.x, pl.block_dim.x, 0",
            "s, who = pl.shared_array(300, np.int32), t + 100 * pl.thread_idx.y",
            "for k in range(300 * (who == 0)):",
            "    s[k] = 0",
            "pl.syncthreads()",
            *random_lines(
                rng, ["t", "t", "t", "t + 1", "n - t", "t * pl.block_idx.x", "pl.thread_idx.y"]
            ),
        ]
        source = "\n    ".join(["@pl.simt\ndef kernel(x: pl.InOut, y: pl.InOut):", *lines])
        found = list(verdicts(source))
        with monkeypatch.context() as patch:
            patch.setattr(Rivals, "of", lambda *_: ([], []))
            assert found == list(verdicts(source)), source
        clean += (verdict is None for verdict in found)
    assert 0.2 < np.mean(clean) < 0.8
