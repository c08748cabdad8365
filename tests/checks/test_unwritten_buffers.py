"""`uninitialized` on the chip: buffers, and tiles outside their valid region."""

import numpy as np
import pytest

from orchestrator import RingsideError

# Rows 0 to 4 and columns 0 to 9 are written.
PARTLY = "a = pl.buffer((16, 32), np.float32)\na[...] = pl.load(x[:16], valid=(5, 10))\n"
COLUMN = "pl.broadcast(pl.arange(32, dtype=np.int32), (16, 32))"
# An expression, the size of its top left part that is clean, and the axes along which it ends.
EXPRESSIONS = [
    ("a", (5, 10), (0, 1)),
    ("pl.exp(a * 0.001) + a", (5, 10), (0, 1)),
    ("pl.cast(pl.cast(a, np.int8), np.float32)", (5, 10), (0, 1)),
    ("pl.select(a > 3, 1.0, 2.0)", (5, 10), (0, 1)),
    ("a.T", (10, 5), (0, 1)),
    ("pl.copy(a)[2:, 3::2]", (3, 4), (0, 1)),
    ("pl.row_sum(pl.with_valid(a, (16, 10))) + pl.load(x[:16])", (5, 32), (0,)),
    ("pl.col_max(a[:5])", (1, 10), (1,)),
    (f"pl.select(pl.cast({COLUMN}, np.float32) < 10, a, 0)", (5, 32), (0,)),
    ("pl.fill_pad(pl.with_valid(a, (6, 10)), 0)", (5, 32), (0,)),
    ("pl.concat(pl.load(x[:16, :8]), a[:, :16])", (5, 18), (0, 1)),
    ("pl.insert(pl.copy(a), pl.load(x[:5, :4]), (0, 10))", (5, 14), (0, 1)),
    ("pl.reshape(a[:, :8], (8, 16))", (2, 16), (0,)),
    (f"pl.take(a, {COLUMN} + 33)", (16, 9), (1,)),
    ("pl.partial_add(pl.load(x[:16]), pl.with_valid(a, (16, 10)))", (5, 32), (0,)),
    ("pl.reinterpret(pl.reinterpret(a, np.int32), np.float32)", (5, 10), (0, 1)),
    ("pl.cast(pl.reinterpret(a[:, :16], np.int16), np.float32)", (5, 20), (0, 1)),
    ("pl.cast(pl.reinterpret(a, np.int64), np.float32)", (5, 5), (0, 1)),
    ("pl.cast(pl.reinterpret(a > 0, np.uint8), np.float32)", (5, 1), (0, 1)),
    ("pl.cast(pl.reinterpret(pl.with_valid(a, (6, 10)) > 0, 'u1'), 'f')", (5, 2), (0,)),
    (f"pl.take_bytes(a, {COLUMN} * 4 + 132)", (16, 9), (1,)),
    ("pl.sort32(pl.concat(pl.load(x[:16]), a))[:, 48:80]", (16, 16), (1,)),
    (
        "pl.merge_blocks(pl.concat(pl.full((16, 256), 1, 'f'), pl.fill_pad(a, 0, (16, 256))), 64)"
        "[:, 240:272]",
        (16, 16),
        (1,),
    ),
    (f"pl.select(({COLUMN} < 10) & (a > 0), a, 0)", (5, 32), (0,)),
    (f"pl.select((a > 0) | ({COLUMN} > 9), 0, a)", (5, 32), (0,)),
]


@pytest.mark.parametrize(("expression", "clean", "axes"), EXPRESSIONS)
def test_padding_is_an_error_only_where_it_is_stored(device, kernel_from, expression, clean, axes):
    body = f"{PARTLY}b = {expression}\npl.store(y, pl.with_valid(b, (int(y[0, 0]), int(y[0, 1]))))"
    kernel = kernel_from(body, "")

    def store(extents):
        y = np.zeros((32, 32), np.float32)
        y[0, :2] = extents
        device.submit(kernel, device.zeros(y.shape, y.dtype), device.tensor(y))
        device.wait()

    store(clean)
    for axis in axes:
        with pytest.raises(RingsideError, match=r"\[uninitialized\].*`a\[\d+, \d+\]`"):
            store(np.add(clean, np.eye(2)[axis]))


CASES = {
    "a slot that nothing wrote": (
        "a = pl.buffer((3, 4, 8), np.float32)\na[0] = 1\na[2] = 1  # fix\npl.store(y, a[2])",
        ["it uses `a[2, 0, 0]`, which nothing has written"],
    ),
    "one element": (
        "a = pl.buffer(7, np.int32)\nfor i in range(6):\n a[i] = i\ny[0, 0] = a[5]\n"
        "a[6] = 0  # fix\ny[0, 0] = a[6]",
        ["`a[6]`"],
    ),
    "through another buffer and a loop": (
        f"{PARTLY}b = pl.buffer((16, 32), np.float32)\na[5:] = 0  # fix\nb[...] = a * 2\n"
        "total = pl.full((1, 8), 0, np.float32)\nfor i in range(6):\n total += b[i : i + 1, :8]\n"
        "pl.store(y, total)",
        ["element [0, 0] of a tile that is computed", "b[...] = a * 2", "pl.store(y, total)"],
    ),
    "an overwritten result is clean again": (
        f"{PARTLY}b = pl.buffer((16, 32), np.float32)\nb[...] = a * 2\nb[5:] = 0  # fix\n"
        "pl.store(y, b[:, :8])",
        ["element [5, 0]"],
    ),
    "buffers placed over each other": (
        "a = pl.buffer((2, 8), np.float32, at=32)\nb = pl.buffer((3, 32), np.int8, at=0)\n"
        "b[:2] = 0\nb[2, :31] = 0\nb[2, 31] = 0  # fix\npl.store(y, a)",
        ["`a[1, 7]`"],
    ),
    "an index": (
        "i = pl.buffer((1, 8), np.int32)\ni[...] = 0  # fix\na = pl.gather(x, i)",
        ["`i[0, 0]`"],
    ),
    "an element outside the valid region": (
        "a = pl.load(x, valid=(3, 3))\na = pl.fill_pad(a, 0)  # fix\ny[0, 0] = a[3, 0]",
        ["element [3, 0] is outside the tile's valid region"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_twins(twins, case):
    twins(CASES[case][0], "uninitialized", *CASES[case][1], options="")


@pytest.mark.parametrize(
    "use",
    [
        "pl.store(y, pl.cast(pl.with_valid(counting, (1, {n})) // b, np.float32))",
        "pl.scatter(y, pl.load(x[0], valid=(1, {n})), b, mode='elem')",
        "pl.scatter(y, pl.load(x, valid=({n}, 32)), b)",
        "pl.scatter(y, pl.cast(b, np.float32), first({n}), mode='elem', oob='skip')",
        "pl.scatter(y, pl.broadcast(pl.cast(b, 'f').T, (32, 32)), first({n}), oob='skip')",
    ],
)
def test_what_an_operation_leaves_out_may_be_unwritten(verdict, use):
    body = "counting = pl.arange(32)\nb = pl.buffer((1, 32), np.int32)\nb[:, :8] = 1\n"
    body += use.replace("first({n})", "pl.select(counting < {n}, counting, -1)")
    assert verdict(body.format(n=8), options="") is None
    error = verdict(body.format(n=9), options="")
    assert error.kind == "uninitialized"
    assert "`b[0, 8]`" in error.message


def test_a_product_takes_in_whole_rows_and_columns(twins):
    body = """
        a = pl.buffer((32, 32), np.float32)
        a[:16] = pl.load(x[:16])
        b = pl.load(x)
        pl.store(y, pl.with_valid(a @ b, (16, 32)))
        a[16:] = 0  # fix
        pl.store(y, pl.with_valid(b @ a, (1, 1)))
    """
    twins(body, "uninitialized", "`a[16, 0]`", options='core="aic"')


def test_what_the_last_block_left_counts_as_unwritten(verdict):
    body = "a = pl.buffer((1, 32), np.float32)\nif pl.block_idx.x < 99:\n a[...] = 1\n"
    body += "pl.store(y[0], a)"
    assert verdict(body, options="", blocks=99) is None
    assert "block 99 of 100" in verdict(body, options="", blocks=100).message


@pytest.mark.parametrize("line", [1, 2])
def test_either_line_can_allow_it(verdict, unchecked_device, line):
    lines = ["a = pl.buffer((4, 8), np.float32)", "b = a + 1", "pl.store(y, b)"]
    assert verdict("\n".join(lines), options="").kind == "uninitialized"
    assert verdict("\n".join(lines), options="", on=unchecked_device) is None
    lines[line] += "  # ringside: allow(uninitialized)"
    assert verdict("\n".join(lines), options="") is None
