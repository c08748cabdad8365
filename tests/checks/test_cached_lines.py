"""`stale-read` and `unflushed-store` within one core."""

import re

import numpy as np
import pytest

from orchestrator import RingsideError

ONES = "ones = pl.full((1, 8), 1, np.float32)\norder(V, MTE3)\n"
CASES = {
    "a barrier flushes nothing": (
        "x[2, 3] = 42\npl.pipe_barrier(ALL)\npl.dcci(x)  # fix",
        "unflushed-store",
        ["store to `x[2, 3]` is still in its data cache", "add `pl.dcci(x)`", "x[2, 3] = 42"],
    ),
    "a flush of other lines": (
        "for i in range(32):\n x[i, 17] = 1\npl.dcci(x[:, :16])\npl.dcci(x[:31, 31:])\n"
        "pl.dcci(y)\npl.dcci(x[31, 16:17])  # fix",
        "unflushed-store",
        ["`x[31, 17]`"],
    ),
    "a store after the flush": (
        "x[0, 0] = 1\npl.dcci()\nx[0, 1] = 2\npl.dcci()  # fix",
        "unflushed-store",
        ["`x[0, 1]`", "x[0, 1] = 2"],
    ),
    "a load goes round the cache": (
        "x[0, 0] = 1\nx[0, 9] = 2\na = pl.load(x[0, 1:9])\npl.dcci(x)  # fix\n"
        "b = pl.load(x[0, 8:])\npl.dcci(x)",
        "unflushed-store",
        ["`x[0, 9]`", "MTE2 reads the old value", "x[0, 9] = 2", "b = pl.load"],
    ),
    "a tile store beside a scalar one": (
        f"x[0, 0] = 1\n{ONES}pl.dcci(x)  # fix\npl.store(x[0, 8:], ones)\npl.dcci(x)",
        "unflushed-store",
        ["the cached line will overwrite"],
    ),
    "a read after the core's own tile store": (
        f"a = x[1, 0]\n{ONES}pl.store(x[1, 8:], ones)\norder(MTE3, S)\nb = x[1, 7]\n"
        "pl.dcci(x[1])  # fix\nc = x[1, 8]",
        "stale-read",
        ["reads `x[1, 8]`", "a = x[1, 0]", "pl.store(x[1, 8:]", "c = x[1, 8]", "`pl.dcci(x)`"],
    ),
    "a line that came in while the store was under way": (
        f"{ONES}pl.store(x[1, 8:], ones)\na = x[1, 0]\norder(MTE3, S)\npl.dcci()  # fix\n"
        "b = x[1, 9]",
        "stale-read",
        ["reads `x[1, 9]`"],
    ),
    "an old line is written back": (
        f"a = x[1, 0]\n{ONES}pl.store(x[1, 8:], ones)\norder(MTE3, S)\npl.dcci()  # fix\n"
        "x[1, 1] = 5\npl.dcci()",
        "stale-read",
        ["stores `x[1, 1]`", "undoes that write"],
    ),
    "a flush of another tensor": (
        f"a = x[1, 8]\n{ONES}pl.store(x[1, 8:], ones)\norder(MTE3, S)\npl.dcci(y)\n"
        "pl.dcci(x)  # fix\nb = x[1, 8]",
        "stale-read",
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_twins(twins, verdict, unchecked_device, case):
    body, kind, words = CASES[case]
    twins(body, kind, *words)
    assert verdict(re.sub(r"\S.*# fix", "pass", body), on=unchecked_device) is None


@pytest.mark.parametrize("case", CASES)
def test_an_allowed_line_passes(verdict, case):
    body, kind, _ = CASES[case]
    faulty = re.sub(r"\S.*# fix", "pass", body)
    reported = re.findall(r"\n  at .*\n +(.*)", verdict(faulty).message)[0]
    assert verdict(faulty.replace(reported, f"{reported}  # ringside: allow({kind})")) is None


def test_scalar_stores_may_replace_all_that_is_stale(verdict):
    body = f"a = x[1, 0]\n{ONES}pl.store(x[1], ones)\norder(MTE3, S)\n"
    assert verdict(body + "for i in range(8):\n x[1, i] = 2\nb = x[1, 3]\npl.dcci()") is None


def test_the_compiler_flushes_for_other_kernels(verdict):
    body = "a = x[1, 8]\nx[0, 0] = 1\npl.store(x[1], pl.load(x[0]))\nassert x[1, 0] == 1"
    assert verdict(body, options="") is None


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_store_is_not_forgotten_among_more_lines_than_a_cache_holds(device, kernel_from, dtype):
    body = "for i in range(x.shape[1]):\n x[1, i, 1] = 1\npl.dcci(x[:, {}:])"
    x = device.zeros((200_000, 2, 4), dtype).transpose(1, 0, 2)
    device.submit(kernel_from(body.format(0)), x, x)
    device.wait()
    device.submit(kernel_from(body.format(8)), x, x)
    with pytest.raises(RingsideError, match=r"\[unflushed-store\].*`x\[1, 0, 1\]`"):
        device.wait()
