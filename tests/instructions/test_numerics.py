"""8-bit floats, packed masks, and the accuracy of logarithms and powers."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from runtime.dtypes import as_dtype
from tests.instructions.oracles import exactly
from tests.instructions.test_table import differences

MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")


@pl.kernel
def narrow(x: pl.In, out: pl.Out, saturate: pl.Const):
    for k in (0, 1, 2, 3, 4, 5):
        pl.store(out[k], pl.cast(pl.load(x), out.dtype, MODES[k], saturate))


def rounded(x, numbers, mode):
    """The position in `numbers`, which ascend from 0, that the size of `x` rounds to."""
    size = min(abs(x), numbers[-1])
    below = int(np.searchsorted(numbers, size, "right")) - 1
    if abs(x) >= numbers[-1] and mode not in ("rint", "round"):
        below -= 1
    elif numbers[below] == size:
        return below
    excess = 2 * size - numbers[below] - numbers[below + 1]
    return (
        below
        + {
            "rint": excess > 0 or (excess == 0 and below % 2),
            "round": excess >= 0,
            "floor": x < 0,
            "ceil": x > 0,
            "trunc": False,
            "odd": below % 2 == 0 and below + 2 < len(numbers),
        }[mode]
    )


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(("name", "largest"), [("float8_e4m3fn", 0x7E), ("float8_e5m2", 0x7B)])
@np.errstate(all="ignore")
def test_every_rounding_to_float8(run, name, largest, saturate):
    dtype = as_dtype(name)
    finite = np.arange(largest + 1, dtype=np.uint8).view(dtype).astype(np.float64)
    numbers = np.append(finite, 2 * finite[-1] - finite[-2])  # the last stands for overflow
    marks = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, [1e38]]).astype(np.float32)
    x = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, 0)])
    x = np.concatenate([x, -x, [np.inf, -np.inf, np.nan]], dtype=np.float32)
    out = run(narrow, x, np.zeros((6, len(x)), dtype), saturate)[1]
    for mode, result in zip(MODES, out, strict=True):
        codes = np.array([rounded(float(each), numbers, mode) for each in x[:-3]])
        codes = np.minimum(codes, largest + (not saturate)) | np.signbit(x[:-3]) << 7
        assert not differences(result[:-3], codes.astype(np.uint8).view(dtype), 0).any(), mode
        top = np.inf if name.endswith("m2") else 448 if saturate else np.nan
        np.testing.assert_array_equal(result[-3:].astype(np.float32), [top, -top, np.nan])
    if not saturate:
        assert not differences(out[0], x.astype(dtype), 0).any()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_every_float8_widens_exactly(run, name):
    @pl.kernel
    def widen(x: pl.In, out: pl.Out):
        pl.store(out, pl.cast(pl.load(x), out.dtype))

    x = np.arange(256, dtype=np.uint8).view(as_dtype(name))
    assert not differences(
        run(widen, x, np.zeros(256, np.float32))[1], x.astype(np.float32), 0
    ).any()


@np.errstate(all="ignore")
def test_logarithms_and_powers_over_every_binade(run):
    @pl.kernel
    def both(x: pl.In, y: pl.In, out: pl.Out):
        pl.store(out[0], pl.log(pl.load(x)))
        pl.store(out[1], pl.load(x) ** pl.load(y))

    rng = np.random.default_rng(0)
    x = rng.integers(1, 0x7F800000, 12_000, np.uint32).view(np.float32)
    x[:4000] = 1 + rng.standard_normal(4000) * 10.0 ** rng.uniform(-6, -1, 4000)
    y = (rng.uniform(-110, 95, len(x)) / np.log(x)).astype(np.float32)
    logs, powers = run(both, x, y, np.zeros((2, len(x)), np.float32))[2]
    assert not differences(logs, exactly(np.log)(x), 2).any()
    assert not differences(powers, exactly(np.power)(x, y), 1).any()


def test_a_mask_takes_one_bit_an_element(run):
    @pl.kernel
    def rectify(x: pl.In, out: pl.Out):
        tile = pl.load(x)  # 240 KiB, so the mask has 8 KiB
        pl.store(out, pl.select(tile > 0, tile, 0))

    x = np.random.default_rng(0).standard_normal((60, 1024), np.float32)
    np.testing.assert_array_equal(run(rectify, x, np.zeros_like(x))[1], np.maximum(x, 0))


@pytest.mark.parametrize(
    "step", ["tile.T", "pl.take(tile, 255 - pl.reshape(pl.arange(256), (16, 16)))"]
)
def test_a_rearranged_tile_may_be_stored_over_its_source(run, module_from, step):
    source = f"""
    @pl.kernel
    def kernel(x: pl.InOut):
        tile = pl.load(x)
        pl.store(x, {step})
    """
    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    [result] = run(module_from(source).kernel, x)
    np.testing.assert_array_equal(result, x.T if step == "tile.T" else 255 - x)


def test_the_logarithm_of_every_float16(run):
    @pl.kernel
    def logarithm(x: pl.In, out: pl.Out):
        pl.store(out, pl.log(pl.load(x)))

    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    with np.errstate(all="ignore"):
        expected = np.log(x.astype(np.float64)).astype(np.float16)
    assert not differences(run(logarithm, x, np.zeros_like(x))[1], expected, 1).any()
