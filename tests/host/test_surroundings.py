"""Other array libraries, and machines that are short of something."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests.runtime.kernels import increment, raises


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return result.stdout + result.stderr


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_, ml_dtypes.bfloat16])
def test_tensors_pass_through_dlpack(device, dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    np.testing.assert_array_equal(
        device.tensor(device.tensor(array).T).numpy(), array.T, strict=True
    )


def test_torch_tensors_go_in_and_out(device):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int32):
        source = torch.arange(32).reshape(4, 8).to(dtype)
        x = device.tensor(source.T)
        device.submit(increment, x)
        assert torch.equal(torch.from_dlpack(x), source.T + 1)
        x.copy_from(source.T * 2)
        assert torch.equal(torch.from_dlpack(x.T), source * 2)
    with raises("invalid-args", "detach"):
        device.tensor(torch.ones(3, requires_grad=True))


LIMITED = """
import resource, sys
resource.setrlimit(getattr(resource, sys.argv[1]), (int(sys.argv[2]),) * 2)
from orchestrator.cli import main
print("status", main(["run", "vector_example"]))
"""


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("RLIMIT_AS", 8 << 30, "status 0"),
        ("RLIMIT_AS", 1 << 30, "[out-of-memory]"),
        ("RLIMIT_FSIZE", 1 << 20, "[out-of-memory]"),
    ],
)
def test_a_low_limit_works_or_is_named(limit, value, expected):
    output = python(LIMITED, limit, str(value), OPENBLAS_NUM_THREADS="1")
    assert expected in output
    assert "Traceback" not in output


FULL_DISK = """
import os, resource
from runtime import disk_cache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
disk_cache.store("name", bytes(1000))
print(disk_cache.fetch("name"), os.listdir(disk_cache.folder()))
"""


def test_a_write_that_fails_half_way_leaves_nothing_in_the_cache(tmp_path):
    assert python(FULL_DISK, RINGSIDE_CACHE_DIR=str(tmp_path)) == "None []\n"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    output = python(LIMITED, "RLIMIT_CORE", "0", RINGSIDE_CACHE_DIR=str(tmp_path / "file/cache"))
    assert "status 0" in output


SHORT_OF_MEMORY = """
import psutil, resource
from tests.runtime.kernels import increment

def main(dev):
    x = dev.zeros(8)
    for _ in range(100_000):
        dev.submit(increment, x)
    print("result", x.numpy()[0])
    most = psutil.Process().memory_info().vms + (12 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
"""


@pytest.mark.parametrize("traced", [False, True])
def test_a_run_survives_a_graph_that_memory_cannot_hold(tmp_path, traced):
    (tmp_path / "long.py").write_text(SHORT_OF_MEMORY)
    code = "import sys; from orchestrator.cli import main; print('status', main(sys.argv[1:]))"
    output = python(code, "run", tmp_path / "long.py", *["--trace", tmp_path / "trace"] * traced)
    assert "result 100000.0" in output and "status 0" in output
    assert "cannot count what simpler would miss: too little memory" in output
    assert ("cannot write the trace" in output) == traced


@pytest.mark.parametrize(
    ("file", "first_import"),
    [
        ("runtime.py", "orchestrator"),
        ("runtime/__init__.py", "aicore_sim"),
        ("orchestrator.py", "aicore_sim"),
    ],
)
def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path, file, first_import):
    (tmp_path / "runtime").mkdir()  # a mere folder hides nothing
    code = f"import sys; sys.path.insert(0, sys.argv[1]); import {first_import}"
    assert python(code, tmp_path) == ""
    (tmp_path / file).touch()
    assert f"{tmp_path / file.partition('/')[0]} hides Ringside's package" in python(code, tmp_path)
