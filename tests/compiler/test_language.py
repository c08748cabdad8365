"""What the front end accepts, what it specialises on, and how it refuses the rest."""

import collections
import math
import types

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from aicore_sim import lang as pl
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import compile_kernel, pipeline
from runtime.errors import CompileError, RingsideError
from runtime.settings import load_settings

A5 = load_settings()
SCALE = 3


def floats(*shape):
    return TensorSpec(np.dtype(np.float32), shape)


@pl.func
def scaled(x, by=2):
    return x * by * SCALE


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r = n / 2", 3.5),
        ("r = -(2**63) // (6 - n) == -(2**63)", 1),
        ("r = np.uint32(-n) >> 28", 15),
        ("r = np.int8(n * 20.9)", -110),
        ("r = np.uint64(-n) > np.int64(-1)", 1),
        ("r = np.uint8(n) < n * 1000", 1),
        ("r = max(np.int8(n), n * 1000)", 7000),
        ("r = 1 << n * 10", 0),
        ("r = np.float16(n) + 0.001", 7),
        ("r = 0\nfor i in range(n): r += np.uint8(100)", 700 % 256),
        ("r = n * 100\nif n < 0: r = np.int8(n)", 700),
        ("r = 0\nfor i in range(n): r += 0.5", 3.5),
        ("r = 0\nfor i in range(2**63 - n, 2**63 - 1, 4): r += 1", 2),
        ("r = 0\nfor i in range(n - 2**63, -(2**63), -n + 3): r += 1", 2),
        ("for i in range(3): t = pl.load(x, valid=i + 1) + i\nr = t[0, 2] + t.valid[1]", 5),
        ("while True:\n  n += 1\n  r = n * 2\n  if r > 20: break", 22),
        ("r = 0\nfor k, w in ((1, 2), (3, n), (5, 6)):\n  if k == 5: break\n  r += k * w", 23),
        ("v = x[:2] if n < 0 else x[1:]\nr = len(v)", 3),
        ("r = 1 if x.dtype == np.float32 and x.ndim in (1, 2) else undefined", 1),
        ("r = np.finfo(x.dtype).eps * 2**23 + np.sqrt(x.shape[0])", 3),
        ("r = pl.load(x[n // 7 * 2 : n // 7 * 2 + x.shape[0] // 2]).shape[1]", 2),
        ("if n > 0: t = pl.load(x)\nelse: t = 1\nr = 4", 4),
    ],
)
def test_meaning(run, module_from, body, expected):
    lines = "".join(f"\n    {line}" for line in [*body.splitlines(), "x[0] = r"])
    kernel = module_from(f"@pl.kernel\ndef kernel(x: pl.InOut, n: int):{lines}").kernel
    assert run(kernel, np.zeros(4, np.float32), 7)[0][0] == expected


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("assert n < 3", "[assert]|`assert n < 3` failed with n = 3"),
        ("assert n < 3, f'{{n}} is {n + 1}'", "[assert]|{n} is 4"),
        ("x[0] = 6 // (n - 3)", "[divide-by-zero]"),
        ("x[0] = 6 % (n - 3)", "[divide-by-zero]"),
        ("x[0] = 6 / (n - 3)", "[divide-by-zero]"),
        ("for i in range(0, 4, n - 3): pass", "[assert]|step of `range` is zero"),
    ],
)
def test_run_time_checks_name_the_line_and_its_caller(run, module_from, statement, message):
    kernel = module_from(f"""
        @pl.func
        def helper(x, n):
            {statement}
        @pl.kernel
        def kernel(x: pl.Out, n: int):
            helper(x, n)
    """).kernel
    run(kernel, np.zeros(1, np.int32), 2)
    with pytest.raises(RingsideError) as caught:
        run(kernel, np.zeros(1, np.int32), 3)
    for part in [*message.split("|"), ".py:5", ".py:8"]:
        assert part in str(caught.value)


REFUSED = {
    "with x: pass": "not part of the kernel language",
    "import os": "not part of the kernel language",
    "f = lambda: 1": "not part of the kernel language",
    "y = [i for i in range(3)]": "not part of the kernel language",
    "raise ValueError": "not part of the kernel language",
    "print(n)": "calling `print`",
    "n()": "calling `n`",
    "x.shape = 3": "assigning to `x.shape`",
    "y = missing": "`missing` is not defined",
    "y = y + 1": "`y` is not assigned on every path",
    "y = t if n else n": "must have one type and shape",
    "y = TABLE[0]": "`TABLE` is a list",
    "plain(n)": "marked `@pl.func`",
    "forever(n)": "nest more than 32 deep",
    "return 1": "a kernel returns nothing",
    "a, b = n": "cannot unpack",
    "for i in x: pass": "`for` runs over",
    "for i in range(0.5): pass": "must be an integer",
    "if t: pass": "neither true nor false",
    "t[0, 0] = 1": "cannot be changed in place",
    "y = t.nothing": "no attribute `nothing`",
    "y = pl.nothing": "cannot read `.nothing`",
    "y = t.astype(np.int32)": "Use `pl.cast(tile, dtype)`",
    "y = pl.where(t > 0, t, 0)": "there is no `pl.where`. Use `pl.select(",
    "y = pl.rowsum(t)": "Did you mean `pl.row_sum`?",
    "y = np.exp(t)": "`np.exp` does not take tiles. Did you mean `pl.exp`?",
    "y = max(t, 0)": "`max` does not take tiles. Use `pl.row_max`, `pl.col_max` or `pl.maximum`",
    "for i, j in enumerate(range(3)): pass": "calling `enumerate`",
    "y = x[pl.block_idx]": "not `pl.block_idx`",
    "out[0, 0] = t[:1, :1]": "Its element is `tile[0, 0]`",
    "y = 0 if n else t": "Start a tile with `pl.full`",
    "y = t[:, :n]": "use `pl.with_valid`",
    "y = pl.sort32(t[:, :1])": "Widen it with `pl.fill_pad(",
    "y = x + 1": "Use `pl.load`",
    "y = n + 'a'": "must be a tile",
    "y = 1 // 0": "ZeroDivisionError",
    "y = 2 ** 10**12": "too large",
    "y = n + 2**64": "does not fit",
    "y = np.uint8(n) + 256": "256 does not fit uint8",
    "y = np.float64(n)": "not one of the types",
    "y = t + t.T": "cannot combine",
    "y = t + pl.cast(t, np.int32)": "does not mix types",
    "y = pl.cast(t, np.int32) * 0.5": "is a float",
    "y = pl.exp(pl.cast(t, np.int32))": "TEXP does not take int32",
    "y = pl.cast(t, np.int32, 'nearest')": "`mode` must be one of",
    "y = pl.select(t, t, t)": "chooses by a comparison",
    "y = t @ t.T": "needs a cube core",
    "y = x[0, 0, 0]": "too many indices",
    "y = x[::-1]": "step must be from 1",
    "y = x[0.5]": "must be an integer",
    "y = x[n / 2]": "Divide with `//`",
    "y = x[pl.arange(4)]": "`pl.gather` or `pl.take` for indices",
    "y = pl.load(x[n:])": "load the largest and pass `valid=",
    "y = pl.load(x, mask=t > 0)": "with `pl.load(..., valid=(rows, columns))`",
    "pl.store(out, t, valid=(1, 1))": "`pl.with_valid` narrows",
    "y = pl.float32": "such as `np.float16`",
    "y = pl.cdiv(n, 2)": "`(a + b - 1) // b`",
    "out = t + 1": "`pl.store(out, ...)`",
    "out = t[0, 0]": "`out[i] = ...`",
    "y = min(())": "ValueError",
    "y = pl.load(x[:n])": "must be known at compile time",
    "y = pl.load(x, shape=(1, 2, 3))": "tiles are 2-D",
    "y = pl.load(x, at=1)": "an index for each axis",
    "y = pl.load(x, size=1)": "unexpected keyword argument 'size'",
    "pl.store(out, pl.cast(t, np.float16))": "cannot store",
    "y = out[0, 0]": "[direction]",
    "y = pl.load(out.T[1:])": "[direction]",
    "x[0, 0] += 1": "[direction]",
    "clear(x[1:])": "[direction]",
    "pl.store(out, t, atomic='add')": "[direction]",
    "y = pl.full((2**40, 1), 0, np.int8)": "[ub-overflow]",
}


@pytest.mark.parametrize(("statement", "message"), REFUSED.items())
def test_refusals_point_at_the_line(module_from, statement, message):
    kernel = module_from(f"""
        @pl.kernel
        def kernel(x: pl.In, out: pl.Out, n: int):
            t = pl.load(x)
            {statement}
        TABLE = [1]
        def plain(n): pass
        @pl.func
        def forever(n): return forever(n)
        @pl.func
        def clear(view): view[0, 0] = 0
    """).kernel
    with pytest.raises(CompileError) as caught:
        compile_kernel(kernel, [floats(4, 8), floats(4, 8), None], A5)
    for part in (message, "`kernel`", ".py:6", statement):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("x", "annotate `x`"),
        ("*x: int", "plain and positional"),
        (", ".join(f"t{i}: pl.In" for i in range(33)), "33 tensors"),
        (", ".join(f"s{i}: int" for i in range(17)), "17 run-time scalars"),
    ],
)
def test_bad_parameters(module_from, parameters, message):
    with pytest.raises(CompileError, match=message):
        module_from(f"@pl.kernel\ndef kernel({parameters}): pass")


def test_plain_python_cannot_run_kernel_code():
    @pl.kernel
    def kernel():
        pass

    for use in (kernel, lambda: scaled(1), lambda: pl.load(None), lambda: pl.block_idx.x):
        with pytest.raises(RingsideError, match="Python"):
            use()
    with pytest.raises(RingsideError, match=r"dev.submit\(kernel, \.\.\., blocks=n\)"):
        kernel[4]()


def test_a_kernel_without_source_is_refused():
    names = {"pl": pl}
    exec("@pl.kernel\ndef kernel(): pass", names)
    with pytest.raises(CompileError, match="cannot find its source"):
        compile_kernel(names["kernel"], [], A5)


def test_closures_constants_and_postponed_annotations(run):
    from aicore_sim import lang as local

    config = types.SimpleNamespace(bias=np.float32(0.5))
    size = collections.namedtuple("Size", "rows columns")(1, 4)

    @local.kernel
    def kernel(out: "local.Out", dtype: "local.Const", negate: "bool" = True):
        tile = scaled(pl.full((size.rows, size.columns), math.pi, dtype)) + config.bias
        pl.store(out, pl.cast(-tile if negate else tile, out.dtype))

    compiled = compile_kernel(kernel, [floats(4), np.float16, None], A5)
    captured = {capture.name for capture in compiled.captures}
    assert captured == {"scaled", "SCALE", "bias", "cell_contents"}
    for config.bias in (0.5, 2.0):
        [out] = run(kernel, np.zeros(4, np.float32), np.float16)
        assert out.tolist() == [-(np.float16(math.pi) * 6 + config.bias)] * 4
    with pytest.raises(RingsideError, match="invalid-args"):
        compile_kernel(kernel, [floats(4), [1], None], A5)


def test_only_extents_that_shape_a_tile_are_fixed():
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out):
        for row in range(x.shape[0]):
            pl.store(out[row], pl.load(x[row]))

    uses = compile_kernel(kernel, [floats(5, 8), floats(5, 8)], A5).tensors
    assert [use.shape for use in uses] == [(None, 8), (None, None)]


def test_tiles_share_memory_by_lifetime(run):
    @pl.kernel
    def fits(x: pl.InOut, n: int):
        total = pl.load(x)
        for _ in range(n):
            other = pl.load(x)
            total = total * 2 + pl.abs(other)
        pl.store(x, total)

    @pl.kernel
    def one_too_many(x: pl.InOut, n: int):
        total = pl.load(x)
        for _ in range(n):
            other = pl.load(x)
            total = total * 2 + pl.abs(other) + other
        pl.store(x, total)

    half_of_ub = np.ones((124, 256), np.float32)
    assert (run(fits, half_of_ub, 2)[0] == 7).all()
    with pytest.raises(CompileError) as caught:
        run(one_too_many, half_of_ub, 2)
    line = one_too_many.source.line
    for part in (
        "[ub-overflow] `one_too_many` needs 372 KiB of UB and a5 has 248 KiB",
        f"`total` (test_language.py:{line + 1}), 124x256 float32, takes 124 KiB",
        f"`other` (test_language.py:{line + 3})",
        "smaller tiles",
    ):
        assert part in str(caught.value)


def test_a_cube_core_has_its_own_limits():
    @pl.kernel(core="aic")
    def product(a: pl.In, b: pl.In, out: pl.Out, then_add: pl.Const):
        result = pl.load(a) @ pl.load(b)
        pl.store(out, result + 1 if then_add else result)

    def build(m, k, n, then_add=False):
        compile_kernel(product, [floats(m, k), floats(k, n), floats(m, n), then_add], A5)

    build(256, 64, 256)
    for sizes, memory in [((129, 128, 8), "L0A"), ((8, 128, 136), "L0B"), ((512, 16, 256), "L0C")]:
        with pytest.raises(CompileError, match=f"ub-overflow.* of {memory} "):
            build(*sizes)
    with pytest.raises(CompileError, match="TADDS needs a vector core"):
        build(16, 16, 16, then_add=True)


def test_the_cache_serves_a_moved_kernel_and_not_an_edited_one(module_from, monkeypatch, tmp_path):
    monkeypatch.setenv("RINGSIDE_CACHE_DIR", str(tmp_path / "cache"))
    generated, generate = [], pipeline.generate_code
    monkeypatch.setattr(pipeline, "generate_code", lambda *x: generated.append(x) or generate(*x))
    source = "@pl.kernel\ndef kernel(x: pl.Out):\n    x[0] = 1"
    first, moved, edited = (
        compile_kernel(module_from(text).kernel, [floats(1)], A5)
        for text in (source, "pass\n" + source, source + "2")
    )
    assert len(generated) == 2
    assert first.code == moved.code != edited.code
    assert [kernel.sites[0].source.line for kernel in (first, moved)] == [5, 6]


@pl.kernel
def converts_and_divides(x: pl.InOut, half: pl.InOut):
    tile = pl.exp(pl.load(x)) % pl.cast(pl.load(half), np.float32)
    pl.store(half, pl.cast(pl.cast(tile, np.int64, "round") / 3, half.dtype, "floor"))
    pl.store(half, pl.row_max(pl.load(half).T), atomic="add")
    half[0, 0] = pl.sqrt(x[0, 0] // half[0, 1])


@pl.kernel(core="aic")
def multiplies(x: pl.InOut, half: pl.InOut):
    pl.store(half, pl.load(half) @ pl.load(half))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "cpu", "features"),
    [("x86_64", "x86-64", []), ("x86_64", "haswell", ["f16c"]), ("aarch64", "generic", [])],
)
def test_other_processors_need_no_library(monkeypatch, architecture, cpu, features, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu")
    machine = target.create_target_machine(cpu=cpu, opt=1, reloc="static", codemodel="large")
    monkeypatch.setattr(pipeline, "_host_features", lambda: frozenset([architecture, *features]))
    monkeypatch.setattr(
        pipeline, "_object_code", lambda text: pipeline.generate_code(text, machine)
    )
    for kernel in (converts_and_divides, multiplies):
        compiled = compile_kernel(
            kernel, [floats(16, 16), TensorSpec(np.dtype(dtype), (16, 16))], A5
        )
        assert compiled.code.startswith(b"\x7fELF")  # an unknown symbol would have been refused


def test_float16_without_the_processors_help(run, monkeypatch):
    monkeypatch.setattr(pipeline, "_host_features", frozenset)

    @pl.kernel
    def kernel(x: pl.In, wide: pl.Out, scaled: pl.Out):
        for i in range(x.shape[0]):
            pl.store(wide[i], pl.cast(pl.load(x[i]), np.float32))
            pl.store(scaled[i], pl.load(x[i]) * 1.5)

    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    _, wide, scaled = run(kernel, x, np.zeros(x.shape, np.float32), np.zeros_like(x))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, x.astype(np.float32))
        np.testing.assert_array_equal(scaled, x * 1.5)


def test_a_width_from_floats_is_the_same_when_compiling_and_when_running(run):
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out):
        width = int(x.shape[0] * 0.29)  # 28 in float64, and 29 in float32
        out[0], out[1] = width, pl.load(x[:width]).shape[1]
        out[2] = 0.9999**10_000 * 1000

    assert run(kernel, np.zeros(100, np.int8), np.zeros(3, np.int32))[1].tolist() == [29, 29, 367]
