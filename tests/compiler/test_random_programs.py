"""Seeded random kernels against the same source run as plain Python."""

import random
import types

import numpy as np
import pytest

NAMES = "abcd"


class Writer:
    """Writes control flow around the assignments and tests of a subclass."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def block(self, depth, in_loop, leave):
        count = self.random.randint(1, 3 if depth < 3 else 6)
        return [line for _ in range(count) for line in self.statement(depth, in_loop, leave)]

    def statement(self, depth, in_loop, leave):
        def body(in_loop=in_loop):
            return ["    " + line for line in self.block(depth - 1, in_loop, leave)]

        choose = self.random.choice
        kind = choose(["assign"] * 3 + (["if", "else", "for", "while", "jump"] if depth else []))
        if kind == "assign":
            return [self.assignment()]
        if kind == "jump":
            jump = choose(["break", "continue"] * 3 * in_loop + [leave])
            return [f"if {self.test()}:", f"    {self.assignment()}", f"    {jump}"]
        if kind in ("if", "else"):
            return [f"if {self.test()}:", *body(), *(["else:", *body()] if kind == "else" else [])]
        self.loops += 1
        i = f"i{self.loops}"
        if kind == "while":
            return [f"{i} = 0", f"while {i} < 3:", f"    {i} += 1", *body(True)]
        bounds = choose(["3", "a % 4", "5, a % 3, -2", "1, 7, a % 3 + 2", "0, 3, a % 2 * 4 - 2"])
        return [f"for {i} in range({bounds}):", f"    a = (a + {i}) % 1009", *body(True)]


class ScalarWriter(Writer):
    in_helper = True

    def number(self, depth=2):
        choose = self.random.choice
        if not depth:
            return choose([*NAMES, *NAMES, str(self.random.randint(-9, 9))])
        x, y = self.number(depth - 1), self.number(depth - 1)
        forms = [f"({x} {op} {y})" for op in ("+", "-", "*", "&", "|", "^", "and", "or")]
        forms += [f"({x} {op} ({y} or 3))" for op in ("//", "%")]
        forms += [f"({x} {op} {y} % 5)" for op in ("<<", ">>")]
        forms += [f"min({x}, {y})", f"max({x}, {y}, 2)", f"abs({x})", f"(-{x})", f"(~{x})"]
        forms += [f"({x} if {y} % 2 else {y})", f"int({x} < {y})"]
        if not self.in_helper:
            forms += [f"int(memory[{x} % 8])"] * 2 + [f"helper({x}, {y}, c, d=d)"]
        return choose(forms)

    def test(self):
        x, y, z = (self.number(1) for _ in range(3))
        forms = [f"{x} < {y}", f"{x} <= {y} < {z}", f"not {x} % 3", f"{x} > 0 and {y} != {z}"]
        return self.random.choice([*forms, f"{x} == {y} or {z} >= 0"])

    def assignment(self):
        first, second = self.random.sample(NAMES, 2)
        forms = [
            f"{first} = {self.number()} % 1009 - 500",
            f"{first}, {second} = {second}, {first}",
        ]
        forms += [f"{first} = {second}", f"{first} = 7"]
        if not self.in_helper:
            forms += [f"memory[{second} % 8] = {self.number()} % 1009"] * 2
        return self.random.choice(forms)

    def source(self):
        helper = [*self.block(1, False, "return a - b"), "return c + d"]
        self.in_helper = False
        finish = "memory[8], memory[9], memory[10], memory[11] = a, b, c, d"
        body = [*self.block(3, False, f"{finish}; return"), finish]
        return "\n".join(
            [
                "@pl.func\ndef helper(a, b, c, d):",
                *("    " + line for line in helper),
                "@pl.kernel\ndef program(memory: pl.InOut, a: int, b: int):\n    c, d = 1, -2",
                *("    " + line for line in body),
            ]
        )


class TileWriter(Writer):
    """Tiles that are swapped, carried round loops, and moved through overlapping rows of GM."""

    def test(self):
        return f"a % {self.random.randint(2, 5)} < {self.random.randint(1, 2)}"

    def assignment(self):
        x, y, z = self.random.sample("pqrs", 3)
        row, other = (self.random.choice(["0", "3", "8", "a % 9"]) for _ in range(2))
        here, there = f"memory[{row} : {row} + 8]", f"memory[{other} : {other} + 8]"
        forms = [f"{x} = {y} + {z}", f"{x} = {x} * 3 - {y}", f"{x}, {y} = {y}, {x}", f"{x} = {y}"]
        forms += [f"{x} = {y}.T", f"{x} = {y} - pl.row_max({x})", f"{x} = pl.load({here})"]
        forms += [f"pl.store({here}, {x})", f"pl.store({here}, pl.load({there}) + {x})"]
        forms += [f"pl.store({here}.T, pl.load({there}) ^ pl.load(memory[4:5]))"]
        forms += [f"memory[a % 16, 2] = memory[{row}, 2] ^ 5", "a = (a * 5 + 1) % 1009"]
        return self.random.choice(forms)

    def source(self):
        finish = "pl.store(memory[16:], p + q * 3 + r * 5 + s * 7)"
        body = ["p = pl.load(memory[:8])", "q, r, s = p + 1, p.T, p * p"]
        body += [*self.block(3, False, f"{finish}; return"), finish]
        header = "@pl.kernel\ndef program(memory: pl.InOut, a: int, b: int):"
        return "\n".join([header, *("    " + line for line in body)])


PLAIN_PYTHON = types.SimpleNamespace(
    kernel=lambda function: function,
    func=lambda function: function,
    InOut=None,
    load=np.copy,
    store=np.copyto,
    row_max=lambda tile: tile.max(axis=1, keepdims=True),
)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(
    ("writer", "shape", "dtype"), [(ScalarWriter, 12, np.int64), (TileWriter, (24, 8), np.int32)]
)
def test_a_random_kernel_matches_plain_python(run, module_from, writer, shape, dtype, seed):
    source = writer(seed).source()
    kernel, plain = module_from(source).program, {"pl": PLAIN_PYTHON}
    exec(source, plain)
    rng = np.random.default_rng(seed)
    for a, b in rng.integers(-50, 50, (4, 2)).tolist():
        expected = rng.integers(-99, 99, shape).astype(dtype)
        [actual] = run(kernel, expected, a, b)
        plain["program"](expected, a, b)
        np.testing.assert_array_equal(actual, expected, err_msg=source)
