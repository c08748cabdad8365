"""What a chip lacks, and what no chip can do."""

import numpy as np
import pytest

from orchestrator import RingsideError

SOURCE = """
@pl.kernel(core={core!r})
def kernel(n: int):
    a, i = pl.full((8, 64), 1, np.float32), pl.full((8, 64), 2, np.int32)
    partly = pl.with_valid(a, (n, n))
    {line}
"""
WIDE = "pl.full((8, 8), 1, np.float32), pl.full((8, {0}), 1, np.float32)"
ROW = "pl.full({0}, 1, np.float32)"


@pytest.mark.parametrize(
    ("core", "line", "message"),
    [
        ("aiv", "i / i", "a2a3 has no TDIV for int32"),
        ("aiv", "i // 3", "a2a3 has no TDIVS for int32"),
        ("aiv", "i < 3", "a2a3 has no comparison of int32"),
        ("aiv", "pl.cast(a, 'float8_e5m2')", "a2a3 has no float8_e5m2"),
        ("aic", f"pl.matmul({WIDE}, bias={ROW})".format(264), "a2a3 has room for 256"),
        ("aic", f"pl.requantize(pl.matmul({WIDE}), {ROW}, np.int8)".format(520), "room for 512"),
    ],
)
def test_what_only_the_a5_has(run, a2a3, module_from, core, line, message):
    kernel = module_from(SOURCE.format(core=core, line=line)).kernel
    run(kernel, 2)
    with pytest.raises(RingsideError, match=message) as error:
        a2a3.submit(kernel, 2)
    assert error.value.kind == "compile"


def test_a2a3_takes_no_float8_tensor(a2a3, module_from):
    kernel = module_from("@pl.kernel\ndef kernel(x: pl.In):\n    pl.load(x)").kernel
    with pytest.raises(RingsideError, match="a2a3 has no float8_e4m3fn"):
        a2a3.submit(kernel, a2a3.zeros(32, "float8_e4m3fn"))


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("pl.log(i)", "compile", "TLOG does not take int32"),
        ("pl.cast(a, 'float8_e5m2') + 1", "compile", "TADD does not take float8_e5m2"),
        ("pl.select(i, a, a)", "compile", "chooses by a comparison"),
        ("pl.fmod(i, i - 2)", "divide-by-zero", "row 0"),
        ("i / (n - 2)", "divide-by-zero", "row 0"),
        ("pl.add_relu_cast(a, a, np.int8)", "compile", "gives float16 or bfloat16"),
        ("pl.quantize(a, i)", "compile", "scales and offsets are float32"),
        ("pl.take(partly, i)", "out-of-bounds", r"flat index 2, at \[0, 0\].* valid in 2x2"),
        ("pl.take(a, 9 - pl.arange(40))", "out-of-bounds", r"index -1, at \[0, 10\]"),
        ("pl.take_bytes(a, i)", "out-of-bounds", "byte index 2"),
        ("pl.put(a, i * 4, axis=0)", "out-of-bounds", "row index 8"),
        ("pl.take(a, a)", "compile", "indices are"),
        ("pl.insert(a, a[:2, :2], (7, 0))", "out-of-bounds", "reach outside"),
        ("pl.extract(a, (n, 0), (7, 8))", "out-of-bounds", "rows 2:9"),
        ("pl.with_valid(partly, (3, 1))", "out-of-bounds", "not within"),
        ("pl.reshape(partly, (64, 8))", "uninitialized", "2x2 is valid"),
        ("pl.reshape(a, (8, 8))", "compile", "does not have 8x8"),
        ("pl.reinterpret(a[:, :3], np.int64)", "compile", "whole number"),
        ("pl.concat(a, i)", "compile", "one type"),
        ("pl.broadcast(a, (16, 64))", "compile", "single row or column"),
        ("pl.fill_pad(a, 0, (4, 64))", "compile", "cannot shrink"),
        ("pl.partial_add(partly, pl.with_valid(a, (1, 9)))", "out-of-bounds", "must contain"),
        ("pl.sort32(partly)", "out-of-bounds", "2 are valid"),
        ("pl.sort32(a[:, :40])", "compile", "32 columns"),
        ("pl.merge_sorted(a)", "compile", "2 to 4"),
        ("pl.merge_blocks(a, 16)", "compile", "multiple of 64"),
        ("pl.arange(n)", "compile", "known at compile time"),
        ("pl.random((2, 6), 1)", "compile", "in fours"),
        ("pl.take_pattern(a, 'P0011')", "compile", "`pattern` must be"),
    ],
)
def test_misuse_is_named(run, module_from, line, kind, message):
    with pytest.raises(RingsideError, match=message) as error:
        run(module_from(SOURCE.format(core="aiv", line=line)).kernel, 2)
    assert error.value.kind == kind
    assert line in str(error.value)


def test_a_narrowed_result_is_stored_only_where_valid(run, module_from):
    source = """
    @pl.kernel
    def kernel(x: pl.In, out: pl.Out):
        pl.store(out, pl.with_valid(pl.load(x) + 1, (1, 8)))
    """
    out = run(module_from(source).kernel, *np.zeros((2, 4, 16), np.float32))[1]
    assert out.sum() == out[0, :8].sum() == 8
