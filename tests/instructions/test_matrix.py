"""The cube core's instructions. Small whole numbers keep every order of summation exact."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from runtime.dtypes import as_dtype
from tests.instructions.oracles import placed, saturated

FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
TYPES = ["int8", "float16", "bfloat16", "float32", *FLOAT8S]
RNG = np.random.default_rng(0)


def whole_numbers(shape, dtype):
    return RNG.integers(-6, 7, shape).astype(as_dtype(dtype))


@pl.kernel(core="aic")
def products(x: pl.In, y: pl.In, z: pl.In, out: pl.Out, m: int, k: int, n: int):
    a, b = pl.load(x, valid=(m, k)), pl.load(y, valid=(k, n))
    pl.prefetch(z)
    pl.prefetch(z, asynchronous=True)
    pl.store(out[0], a @ b)
    pl.store(out[1], pl.matmul(a, b, acc=pl.load(z)))
    pl.store(out[2], pl.matmul(a, b, bias=pl.load(z[0])))


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize(("left", "right"), [*zip(TYPES, TYPES, strict=True), FLOAT8S])
def test_products(run, left, right, rows):
    wide = np.int32 if left == "int8" else np.float32
    x, y = whole_numbers((rows, 50), left), whole_numbers((50, 24), right)
    z = whole_numbers((rows, 24), wide)
    for m, k, n in ((rows, 50, 24), (-(-rows // 2), 33, 17)):
        blank = np.full((3, rows, 24), 999, wide)
        out = run(products, x, y, z, blank, m, k, n)[3]
        product = x[:m, :k].astype(wide) @ y[:k, :n].astype(wide)
        for result, addend in zip(out, (0, z[:m, :n], z[0, :n]), strict=True):
            np.testing.assert_array_equal(result, placed(blank[0], product + addend))


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("dtype", FLOAT8S)
def test_block_scaled_products(run, dtype, rows):
    @pl.kernel(core="aic")
    def scaled(x: pl.In, y: pl.In, down: pl.In, across: pl.In, out: pl.Out, k: int):
        a, b = pl.load(x, valid=(x.shape[0], k)), pl.load(y)
        once = pl.matmul_mx(a, b, pl.load(down), pl.load(across))
        pl.store(out, pl.matmul_mx(a, b, pl.load(down), pl.load(across), acc=once))

    x, y = whole_numbers((rows, 96), dtype), whole_numbers((96, 40), dtype)
    down, across = (RNG.integers(125, 130, shape, np.uint8) for shape in ((rows, 3), (3, 40)))
    across[0, 7] = 255
    a = x.astype(np.float32) * np.repeat(2.0 ** (down - 127.0), 32, 1)
    b = y.astype(np.float32) * np.repeat(2.0 ** (across - 127.0), 32, 0)
    b[0, 7] = np.nan
    for k in (96, 70):
        out = run(scaled, x, y, down, across, np.zeros((rows, 40), np.float32), k)[4]
        np.testing.assert_array_equal(out, 2 * a[:, :k] @ b[:k])


@pytest.mark.parametrize(
    ("source", "target"),
    [("int8", "int8"), ("float32", "uint8"), ("int8", "float16"), ("float16", "float8_e4m3fn")],
)
def test_requantize(run, source, target):
    @pl.kernel(core="aic")
    def layer(x: pl.In, y: pl.In, scale: pl.In, out: pl.Out):
        pl.store(out, pl.requantize(pl.load(x) @ pl.load(y), pl.load(scale), out.dtype))

    x, y = whole_numbers((9, 32), source), whole_numbers((32, 40), source)
    scale = np.arange(40, dtype=np.float32) / 4
    out = run(layer, x, y, scale, np.zeros((9, 40), as_dtype(target)))[3]
    expected = saturated(x.astype(np.float32) @ y.astype(np.float32) * scale, out.dtype)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", TYPES)
def test_img2col(run, dtype):
    @pl.kernel(core="aic")
    def patches(x: pl.In, out: pl.Out):
        pl.store(
            out, pl.img2col(pl.load(x), (6, 7), (3, 2), stride=(2, 1), padding=1, dilation=(1, 2))
        )

    image = whole_numbers((6, 7, 3), dtype)
    framed = np.pad(image.astype(np.float32), ((1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(framed, (3, 3), (0, 1))[::2, :, :, :, ::2]
    expected = windows.transpose(0, 1, 3, 4, 2).reshape(21, 18)
    out = run(patches, image.reshape(42, 3), np.ones((21, 18), image.dtype))[1]
    np.testing.assert_array_equal(out.astype(np.float32), expected)
