import importlib.util
import itertools
import textwrap

import numpy as np
import pytest

from orchestrator.native_code import native_code

pytest_plugins = ["orchestrator.pytest_plugin"]
_MODULE_NUMBERS = itertools.count()


@pytest.fixture
def run(device):
    """Run a kernel on copies of numpy arrays, and return what they hold afterwards."""

    def run(kernel, *arguments, **options):
        is_array = [isinstance(argument, np.ndarray) for argument in arguments]
        given = [device.tensor(x) if a else x for x, a in zip(arguments, is_array, strict=True)]
        device.submit(kernel, *given, **options)
        device.wait()
        return [tensor.numpy() for tensor in itertools.compress(given, is_array)]

    return run


@pytest.fixture
def module_from(tmp_path):
    """Import generated source, which may use `np` and `pl`. Its first line is line 3."""

    def module_from(source):
        path = tmp_path / f"generated{next(_MODULE_NUMBERS)}.py"
        header = "import numpy as np\nfrom aicore_sim import lang as pl\n"
        path.write_text(header + textwrap.dedent(source).lstrip("\n"))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return module_from


def pytest_sessionstart():
    native_code()  # so that no test's patience is spent on the first build
