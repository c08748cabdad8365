import pickle

import ml_dtypes
import numpy as np
import pytest

from orchestrator import Device
from orchestrator.testing import assert_close
from runtime.dtypes import DTYPE_CODES
from tests.runtime.kernels import fill, raises

ARRAY = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, 2, 3],
        lambda x: x[1][2][np.int64(3)],
        lambda x: x[1:100:2, ..., None, ::3],
        lambda x: x[2:2],
        lambda x: x.T[1:3],
        lambda x: x.transpose(1, 0, 2)[2],
        lambda x: x.transpose((2, 0, 1)),
        lambda x: x[1:3].reshape(-1, 4),
        lambda x: x[:, :, 2].reshape((24,)),
    ],
)
def test_views_follow_numpy(device, view):
    tensor, expected = device.tensor(ARRAY), ARRAY.copy()
    np.testing.assert_array_equal(view(tensor).numpy(), np.asarray(view(ARRAY)), strict=True)
    view(tensor).copy_from(-view(ARRAY))
    expected[np.isin(ARRAY, view(ARRAY))] *= -1
    np.testing.assert_array_equal(np.asarray(tensor), expected)


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (lambda x: x[4], "out of bounds"),
        (lambda x: x[::-1], "positive"),
        (lambda x: x[:, ::0], "positive"),
        (lambda x: x[:: np.array(-1)], "positive"),
        (lambda x: x[[0, 1]], "list"),
        (lambda x: x[True], "bool"),
        (lambda x: x[1.5:], "slice indices"),
        (lambda x: x[0, 0, 0, 0], "too many"),
        (lambda x: x[None, None, None], "at most 5"),
        (lambda x: x.reshape(2, 2, 2, 3, 2, 4), "at most 5"),
        (lambda x: x.reshape(5), "reshape"),
        (lambda x: x.T.reshape(-1), "copy"),
        (lambda x: x.transpose(0, 0, 1), "transpose"),
        (lambda x: x.item(), "one element"),
        (lambda x: x.__setitem__(0, 1), "copy_from"),
        (lambda x: x[0, 0, 0] == 1, "`.item()`"),
        (lambda x: x[0, 0, 0] != 0.5, "`.item()`"),
        (lambda x: x.copy_from(np.zeros((6, 8), np.float32)), "(6, 8)"),
        (lambda x: x.copy_from("text"), "str"),
    ],
)
def test_what_cannot_be_a_view_is_refused(device, view, cause):
    tensor = device.tensor(ARRAY)
    with raises("invalid-args", cause):
        view(tensor)
    np.testing.assert_array_equal(tensor.numpy(), ARRAY)


@pytest.mark.parametrize("name", DTYPE_CODES)
def test_every_dtype_goes_in_and_out(device, name):
    array = (np.arange(12).reshape(3, 4) % 5).astype(name)
    for source in (array, array.T, array[::-1, ::2]):
        np.testing.assert_array_equal(device.tensor(source).numpy(), source, strict=True)


def test_sources_may_be_big_endian_or_dlpack(device):
    class Foreign:
        __dlpack__ = ARRAY.__dlpack__
        __dlpack_device__ = ARRAY.__dlpack_device__

    for source in (ARRAY.astype(">f4"), Foreign()):
        np.testing.assert_array_equal(device.tensor(source).numpy(), ARRAY, strict=True)


def test_a_tensor_can_be_converted_on_its_way_in(device):
    for source in ([1.0, 2.0], np.array([1, 2], np.int8), np.array([1.0, 2.0001])):
        expected = np.array([1, 2], np.float16)
        np.testing.assert_array_equal(
            device.tensor(source, np.float16).numpy(), expected, strict=True
        )
    with raises("invalid-args", "fit in int8"):
        device.tensor([128], np.int8)


def test_copies_never_change_a_value_silently(device):
    small = device.zeros(3, np.int8)
    small.copy_from([1, 2, 127])
    for values in ([1, 2, 128], [0.5, 1, 2], np.nan):
        with raises("invalid-args", "fit in int8"):
            small.copy_from(values)
    assert small.numpy().tolist() == [1, 2, 127]
    with raises("invalid-args", "float16"):
        device.alloc(4, np.float16, fill=1e6)
    with raises("invalid-args", "float8_e4m3fn"):
        device.alloc(4, "float8_e4m3fn", fill=-np.inf)
    assert device.alloc(4, ml_dtypes.bfloat16, fill=-np.inf)[0].item() == -np.inf


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda dev: dev.tensor(np.ones(3)), "no float64"),
        (lambda dev: dev.tensor([[1], [2, 3]]), "list"),
        (lambda dev: dev.zeros((1,) * 6), "at most 5"),
        (lambda dev: dev.zeros((2, -1)), "negative"),
        (lambda dev: dev.empty((2.5,)), "whole numbers"),
        (lambda dev: dev.empty(2, "floot"), "floot"),
        (lambda dev: dev.empty(2, "f4,("), "not a dtype"),
        (lambda dev: assert_close(dev.zeros(1), 1j), "complex"),
        (lambda dev: assert_close(dev.tensor(np.float32("nan")), None), "object"),
        (pickle.dumps, "each process"),
        (lambda dev: dev.alloc(2, fill=[1, 2]), "one number"),
    ],
)
def test_bad_tensors_are_refused(device, make, cause):
    with raises("invalid-args", cause):
        make(device)


def test_the_host_cannot_read_what_nothing_wrote(device):
    x = device.empty((3, 8))  # the allocation
    device.submit(fill, x[0], 1.0)
    x[2].copy_from(2)
    assert x[::2, 0].numpy().tolist() == [1, 2]
    with raises("uninitialized", "8 of the 24", "[0, 1]", "the allocation", "x.T.numpy()"):
        x.T.numpy()
    with Device(checks="bounds") as unchecked:
        assert unchecked.empty(4).numpy().shape == (4,)


def test_assert_close(device):
    x = device.tensor(np.array([1, np.nan, np.inf, 4], np.float32))
    assert_close(x, [1 + 1e-6, np.nan, np.inf, 4])
    assert_close(x[3], 4.1, atol=0.2)
    for wrong in ([1, np.nan, np.inf, 4.1], [1, 2, np.inf, 4], [1, np.nan, -np.inf, 4]):
        with raises("mismatch", "1 of 4"):
            assert_close(x, wrong)
    with raises("mismatch", "1 of 1"):
        assert_close(x[0], np.inf)
    with raises("mismatch", "(4,)", "(1, 4)"):
        assert_close(x, np.ones((1, 4)))
    with pytest.raises(AssertionError):
        assert_close(device.tensor(np.array([2**60])), np.array([2**60 + 1]))
