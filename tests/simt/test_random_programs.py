"""Random SIMT programs, against plain Python running the same source one thread at a time."""

import random

import llvmlite.binding as llvm
import numpy as np
import pytest

from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel, pipeline

NAMES = ("a", "b", "c")  # start out different in each thread
COMMON = ("u", "v")  # start out the same in all, and often stay so


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0
        self.calls = ()

    def atom(self, names):
        return self.random.choice([*names, *names, str(self.random.randrange(9))])

    def expression(self, names):
        pick = self.random.choice
        x, y = self.atom(names), self.atom(names)
        forms = [
            f"({x} {pick('+-*^')} {y}) % {pick([16, 61, 97])}",
            f"({x} - 40) // ({y} % 5 + 1) % 64",
            f"data[({x} + {y}) % 64]",
            f"own[{x} % 4]",
            f"({x} if {self.condition(names)} else {y})",
            *(call.format(x, y) for call in self.calls),
        ]
        return pick(forms)

    def condition(self, names):
        pick = self.random.choice
        tests = [
            f"{pick(names)} % {pick('2357')} {pick(['<', '==', '>='])} {pick('012')}" for _ in "xy"
        ]
        return pick([tests[0], tests[0], " and ".join(tests), " or ".join(tests)])

    def block(self, depth, in_loop, leave, counters=()):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(depth, in_loop, leave, counters)
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop, leave, counters):
        pick = self.random.choice
        common = self.random.random() < 0.4
        names = (COMMON if common else NAMES + COMMON) + counters
        kind = pick(["set", "set", "store", "leave"] + ["if", "if", "for", "while"] * (depth > 0))
        if kind == "set":
            return [f"{pick(COMMON if common else NAMES)} = {self.expression(names)}"]
        if kind == "store":
            return [f"own[{self.atom(names)} % 4] = {self.expression(names)}"]
        if kind == "leave":
            way = pick(["break", "continue", "break", leave] if in_loop else [leave])
            return [f"if {self.condition(names)}:", f"    {way}"]
        if kind == "if":
            lines = [f"if {self.condition(names)}:"]
            lines += self.block(depth - 1, in_loop, leave, counters)
            if pick([True, False]):
                lines += ["else:", *self.block(depth - 1, in_loop, leave, counters)]
            return lines
        self.loops += 1
        counter, bound = f"k{self.loops}", f"{self.atom(names)} % 5"
        body = self.block(depth - 1, True, leave, (*counters, counter))
        if kind == "for":
            return [f"for {counter} in range({bound}):", *body]
        return [f"{counter} = 0", f"while {counter} < {bound}:", f"    {counter} += 1", *body]

    def source(self):
        summary = "(a + 3 * b + 5 * c + 7 * u + 11 * v) % 101"
        lines = ["@pl.func", "def helper(data, own, a, u):", "    b, c, v = a + 1, 2, 3"]
        lines += [*self.block(2, False, "return b"), f"    return {summary}"]
        lines += ["@pl.func", "def descend(data, own, a, n):", "    b, c, u, v = a, n, 1, 2"]
        lines += ["    if n <= 0:", "        return a", "    b = descend(data, own, a + 1, n - 1)"]
        lines += [*self.block(1, False, "return b"), f"    return {summary}"]
        self.calls = ("helper(data, own, {}, {})", "descend(data, own, {}, {} % 3)")
        lines += [
            "@pl.func",
            "def thread(data, own, out, i, u):",
            "    a, b, c, v = i, i // 3, data[i % 64], 5",
            "    for k in range(4):",
            "        own[k] = i + k",
            *self.block(3, False, "return"),
            "    out[i, 0] = a",
            *self.block(3, False, "return"),
            f"    out[i, 1] = {summary} + own[0] + own[3]",
            "@pl.simt",
            "def kernel(data: pl.In, out: pl.Out, u: int):",
            "    i = pl.block_idx.x * pl.block_dim.x + pl.thread_idx.x",
            "    thread(data, pl.local_array(4, np.int64), out, i, u)",
        ]
        return "\n".join(lines) + "\n"


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_matches_python(chip, module_from, seed):
    seed += chip.chip.warp_size * 1000
    source, rng = Writer(seed).source(), np.random.default_rng(seed)
    threads, data = int(rng.integers(1, 150)), rng.integers(0, 100, 64)
    plain = {}
    exec(source.partition("@pl.simt")[0].replace("@pl.func\n", ""), plain)
    expected = np.full((2 * threads, 2), -1)
    out = chip.tensor(expected)
    for i in range(2 * threads):
        plain["thread"](data.tolist(), [0] * 4, expected, i, seed % 7)
    kernel = module_from(source).kernel
    chip.submit(kernel, chip.tensor(data), out, seed % 7, blocks=2, threads=threads)
    np.testing.assert_array_equal(out.numpy(), expected, source)


@pytest.mark.parametrize(("architecture", "cpu"), [("x86_64", "x86-64"), ("aarch64", "generic")])
def test_other_processors_need_no_library(chip, module_from, monkeypatch, architecture, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    machine = target.create_target_machine(cpu=cpu, opt=1, reloc="static", codemodel="large")
    monkeypatch.setattr(pipeline, "_host_features", lambda: frozenset([architecture]))
    monkeypatch.setattr(pipeline, "_object_code", lambda ir: pipeline.generate_code(ir, machine))
    specs = [TensorSpec(np.dtype(np.int64), shape) for shape in ((64,), (9, 2))]
    compiled = compile_kernel(module_from(Writer(3).source()).kernel, [*specs, None], chip.settings)
    assert compiled.code.startswith(b"\x7fELF")  # an unknown symbol would have been refused
