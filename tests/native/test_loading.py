"""Files that are wrong, incomplete, or change."""

import subprocess
import sys

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.native.building import AXPY, build
from tests.runtime.kernels import raises


def result_of(device, kernel):
    out = device.empty(1, np.int32)
    device.submit(kernel, out)
    return out.item()


def test_a_missing_file_or_a_folder(tmp_path):
    with raises("compile", "absent.so", "No such file", "# the faulty call"):
        pl.native(tmp_path / "absent.so", [])  # the faulty call
    with raises("compile", "is not a file"):
        pl.native(tmp_path, [])


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        (lambda content: b"", "not a 64-bit ELF"),
        (lambda content: AXPY.encode(), "not a 64-bit ELF"),
        (lambda content: content[:40], "cut short"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content[:16] + b"\x01" + content[17:], "not a shared library"),
        (lambda content: content[:18] + b"\xf3" + content[19:], "another processor"),
    ],
)
def test_a_file_that_is_no_library(library, tmp_path, change, fragment):
    path = tmp_path / "changed.so"
    path.write_bytes(change(library("axpy", AXPY).read_bytes()))
    with raises("compile", "changed.so", fragment):
        pl.native(path, [])


def test_a_missing_entry(library):
    with raises("compile", "does not export", "Define it"):
        pl.native(library("misnamed", "void kernel_main(int64_t *args) {}"), [])
    with raises("compile", 'extern "C"'):
        pl.native(library("mangled", "void kernel_entry(int64_t *args) {}", cpp=True), [])


@pytest.mark.parametrize(
    ("parameters", "core", "fragment"),
    [
        ([pl.In], "gpu", "`core` must be"),
        (pl.In, "aiv", "a list"),
        (["in"], "aiv", "not 'in'"),
        ([pl.Const], "aiv", "a parameter is"),
        ([int, pl.In], "aiv", "tensors first"),
        ([pl.In] * 33, "aiv", "at most 32"),
        ([int] * 17, "aiv", "16 scalars"),
    ],
)
def test_a_wrong_declaration(library, parameters, core, fragment):
    with raises("compile", fragment):
        pl.native(library("axpy", AXPY), parameters, core=core)


def test_inspect_says_that_it_cannot_look_inside(library, module_from):
    program = module_from(f"axpy = pl.native({str(library('axpy', AXPY))!r}, [])").__file__
    command = [sys.executable, "-m", "orchestrator", "inspect", f"{program}:axpy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "is native code" in result.stderr


def test_an_unresolved_symbol_is_named(library):
    needy = pl.native(library("needy", "void absent(void); KERNEL { absent(); }"), [pl.Out])
    whole = pl.native(library("whole", "KERNEL { *DATA(int, 0) = 1; }"), [pl.Out])
    with Device() as dev:
        for _ in range(2):
            with raises("compile", "needy.so: undefined symbol: absent", "submitted at"):
                result_of(dev, needy)
            assert result_of(dev, whole) == 1


def test_a_constructor_that_crashes(library):
    source = "__attribute__((constructor)) void first(void) { *(volatile int *)8 = 1; } KERNEL {}"
    with Device() as dev, raises("core-crash", "signal 11"):
        result_of(dev, pl.native(library("early", source), [pl.Out]))


def test_a_dependency_beside_the_library(device, tmp_path):
    build(tmp_path / "libnine.so", "int nine(void) { return 9; }")
    source = "int nine(void); KERNEL { *DATA(int, 0) = nine(); }"
    path = build(tmp_path / "user.so", source, f"-L{tmp_path}", "-lnine", "-Wl,-rpath,$ORIGIN")
    assert result_of(device, pl.native(path, [pl.Out])) == 9


def test_each_build_at_one_path_keeps_its_own_code_and_variables(tmp_path, monkeypatch):
    source = "inline volatile int value = VALUE; KERNEL { *DATA(int, 0) = value; }"
    monkeypatch.chdir(tmp_path)
    with Device(workers=1) as dev:
        kernels = []
        for value in (1, 2):
            build("kernel.so", source, f"-DVALUE={value}", cpp=True)
            kernels.append(pl.native("kernel.so", [pl.Out]))
            assert result_of(dev, kernels[-1]) == value
    (tmp_path / "kernel.so").unlink()
    monkeypatch.chdir("/")
    with Device() as dev:
        assert [result_of(dev, kernel) for kernel in kernels] == [1, 2]


def test_a_library_loads_in_a_python_without_memfd_create(library, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; del os.memfd_create")  # as in conda's
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    kernel = pl.native(library("idle", "void kernel_entry(int64_t *args) {}"), [pl.InOut])
    with Device() as device:
        x = device.zeros(1, np.int32)
        device.submit(kernel, x)
        assert x.item() == 0
