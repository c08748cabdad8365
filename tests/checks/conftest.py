import re
import textwrap

import numpy as np
import pytest

from orchestrator import Device, RingsideError

HEADER = """
S, MTE2, MTE1, M, V, MTE3, FIX, ALL = pl.Pipe

@pl.func
def order(src, dst):
    pl.set_flag(src, dst, 0)
    pl.wait_flag(src, dst, 0)

"""


@pytest.fixture
def kernel_from(module_from):
    """A kernel of `x` and `y`, which may use the pipes' names and `order(src, dst)`."""

    def kernel_from(body, options='sync="manual"'):
        body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        head = f"@pl.kernel({options})\ndef kernel(x: pl.InOut, y: pl.InOut):\n"
        return module_from(HEADER + head + body).kernel

    return kernel_from


@pytest.fixture(scope="session")
def unchecked_device():
    with Device(checks="bounds") as device:
        yield device


@pytest.fixture
def verdict(device, kernel_from):
    """Run such a kernel on two 32x32 tensors. Returns its error, or None."""

    def verdict(body, options='sync="manual"', on=device, **launch):
        x, y = (on.tensor(np.arange(1024, dtype=np.float32).reshape(32, 32)) for _ in "xy")
        on.submit(kernel_from(body, options), x, y, **launch)
        try:
            on.wait()
        except RingsideError as error:
            return error
        return None

    return verdict


@pytest.fixture
def twins(verdict):
    """The body passes. Without its lines that end in `# fix`, it fails with these words."""

    def twins(body, kind, *words, **options):
        assert verdict(body, **options) is None
        error = verdict(re.sub(r"\S.*# fix", "pass", body), **options)
        assert error is not None
        assert error.kind == kind, error
        for word in words:
            assert word in error.message
        return error

    return twins
