import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import copy, fill, increment, raises


@pl.kernel
def put(out: pl.Out, whole: int, real: float, flag: bool, extra: pl.Const = 100):
    out[0] = whole
    out[1] = real
    out[2] = extra if flag else 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((3, 2.5, True), [3, 2.5, 100]),
        ((np.uint8(3), np.float16(2.5), np.True_, 7), [3, 2.5, 7]),
        ((-3, 2, False, 7), [-3, 2, 0]),
        ((True, np.int64(2), True, 0.5), [1, 2, 0.5]),
    ],
)
def test_scalars_of_python_and_numpy(device, arguments, expected):
    out = device.empty(3)
    for _ in range(2):  # once while the kernel loads, and once on the fast path
        device.submit(put, out, *arguments)
        assert out.numpy().tolist() == expected


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda dev, x: dev.submit(put, x, 1), "takes 5 arguments"),
        (lambda dev, x: dev.submit(put, x, 1, 1.0, True, 1, 1), "not 6"),
        (lambda dev, x: dev.submit(put, x.numpy(), 1, 1.0, True), "dev.tensor"),
        (lambda dev, x: dev.submit(put, x, 1.5, 1.0, True), "`whole`"),
        (lambda dev, x: dev.submit(put, x, 1 << 63, 1.0, True), "64 bits"),
        (lambda dev, x: dev.submit(put, x, 1, "1", True), "`real`"),
        (lambda dev, x: dev.submit(put, x, 1, np.str_("1"), True), "`real`"),
        (lambda dev, x: dev.submit(put, x, 1, 10**400, True), "`real`"),
        (lambda dev, x: dev.submit(put, x, 1, x, True), "`real`"),
        (lambda dev, x: dev.submit(put, x, 1, 1.0, 1), "`flag`"),
        (lambda dev, x: dev.submit(put, x, 1, 1.0, True, [1]), "extra"),
        (lambda dev, x: dev.submit(print, x), "not a kernel"),
        (lambda dev, x: dev.submit([increment], x), "not a kernel"),
        (lambda dev, x: dev.submit(None, x), "no arguments"),
        (lambda dev, x: dev.submit(increment, x, blocks=0), "65,535"),
        (lambda dev, x: dev.submit(increment, x, blocks=65_536), "65,535"),
        (lambda dev, x: dev.submit(increment, x, blocks=1 << 70), "65,535"),
        (lambda dev, x: dev.submit(increment, x, blocks=1.0), "65,535"),
        (lambda dev, x: dev.submit(increment, x, after=[0]), "handles"),
        (lambda dev, x: dev.submit(increment, x, after=x), "handles"),
    ],
)
def test_a_bad_submit_names_the_cause_and_changes_nothing(device, call, cause):
    x = device.zeros(3)
    device.submit(put, x, 0, 0.0, False, 1)
    device.submit(increment, x)
    before = device.statistics().tasks
    with raises("invalid-args", cause, "submitted at", "test_submit.py") as caught:
        call(device, x)
    assert caught.value.code == 5
    assert device.statistics().tasks == before
    assert (x.numpy() == 1).all()


def test_tensors_and_handles_belong_to_their_own_open_device(device):
    x = device.zeros(8)
    device.submit(copy, x, x)
    with Device() as other:
        foreign, handle = other.zeros(8), other.submit(None)
        with raises("invalid-args", "`source`", "another device"):
            device.submit(copy, foreign, x)
        with raises("invalid-args", "another device"):
            device.submit(copy, x, x, after=[handle])
        other.submit(increment, foreign)
    with raises("invalid-args", "a closed device"):
        device.submit(copy, foreign, x)
    for call in (foreign.numpy, other.wait, lambda: other.submit(increment, foreign)):
        with raises("invalid-args", "closed"):
            call()


def test_a_kernel_follows_its_dtypes_shapes_and_captured_values(device):
    amount = 0

    @pl.kernel
    def add_amount(x: pl.InOut):
        pl.store(x, pl.load(x) + amount)

    tensors = [device.zeros(8), device.zeros(16), device.zeros((2, 8)), device.zeros(8, np.int32)]
    for amount in (1, 2, 1):  # noqa: B007
        for x in tensors:
            device.submit(add_amount, x)
    assert all((x.numpy() == 4).all() for x in tensors)


def test_single_elements_and_empty_views(device):
    @pl.kernel
    def count(x: pl.In, out: pl.Out):
        out[0] = x.shape[0]

    x = device.zeros(4)
    device.submit(fill, x[1], 5.0)
    device.submit(count, x[4:], x[1])
    device.submit(count, x[:2], x[3])
    assert x.numpy().tolist() == [0, 0, 0, 2]


def test_constants_that_python_calls_equal_are_told_apart(device):
    @pl.kernel
    def describe(out: pl.Out, value: pl.Const):
        out[0] = np.float32(1) / np.float32(value[0])
        out[1] = len(str(value[0]))

    out = device.empty(2)
    for _ in range(2):
        for value, expected in [
            (0.0, [np.inf, 3]),
            (-0.0, [-np.inf, 4]),
            (1, [1, 1]),
            (1.0, [1, 3]),
        ]:
            device.submit(describe, out, (value,))
            assert out.numpy().tolist() == expected


def test_captured_properties_are_followed_unless_they_never_settle(device):
    class Options:
        base = 1

        @property
        def amount(self):
            return np.float32(self.base)

        @property
        def counter(self):
            self.base += 1
            return self.base + 0.5

    options, x = Options(), device.zeros(8)

    @pl.kernel
    def add_amount(x: pl.InOut):
        pl.store(x, pl.load(x) + options.amount)

    @pl.kernel
    def add_counter(x: pl.InOut):
        pl.store(x, pl.load(x) + options.counter)

    for options.base in (1, 1, 5):
        device.submit(add_amount, x)
    with raises("compile", "different each time"):
        device.submit(add_counter, x)
    assert (x.numpy() == 7).all()


def test_a_kernels_argument_given_by_keyword_is_explained():
    with pytest.raises(TypeError, match="given by position"), Device() as dev:
        dev.submit(None, band=2)
