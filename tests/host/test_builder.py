"""Building and loading machine code, whatever else the user's Python holds."""

import subprocess
import sys
import venv

import pytest

from orchestrator import native_code
from runtime import machine_code
from runtime.processes import PACKAGES_ROOT
from tests.runtime.kernels import raises

SAMPLE = """
from runtime.native.functions import export

@export
def grows(value: int) -> int:
    return value + 1 > value

@export
def doubles(value: int) -> int:
    return value * 2 >> 1
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(source):
        (tmp_path / "sample.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(native_code, "_MODULES", ["sample"])
        [code] = native_code._build()
        return code

    return build


def test_the_users_numba_settings_change_nothing(build, tmp_path, monkeypatch):
    expected = build(SAMPLE)
    for name in ("DUMP_IR", "DISABLE_JIT", "DEBUG_JIT", "BOUNDSCHECK", "ENABLE_CUDASIM", "OPT"):
        monkeypatch.setenv(f"NUMBA_{name}", "1")
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".numba_config.yaml").write_text("debug_jit: 1\ndebuginfo: 1\n")
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster')")
    assert build(SAMPLE) == expected


def test_integers_wrap_round(build):
    code, largest = machine_code.LoadedObject(build(SAMPLE)), (1 << 63) - 1
    assert [code.function("grows", 1)(value) for value in (5, largest)] == [1, 0]
    assert [code.function("doubles", 1)(value) for value in (5, largest)] == [5, -1]


def test_a_constant_that_is_no_int64_is_refused(build, capfd):
    with raises("device-lost", "did not compile"):
        build(SAMPLE.replace("value * 2 >> 1", "max(value, 0x9E3779B97F4A7C15)"))
    assert "in doubles is a uint64" in capfd.readouterr().err


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    with raises("config", "free-threaded"):
        native_code.native_code.__wrapped__()


FORKS = """
import os, signal, threading
import llvmlite.binding as llvm
from runtime import machine_code

inside, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def linger():
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        forking.wait()

llvm.ffi.register_lock_callback(linger, lambda: None)
threading.Thread(target=llvm.get_host_cpu_name).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(10)
    machine_code.target_machine()
    os._exit(7)
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    assert subprocess.run([sys.executable, "-c", FORKS]).returncode == 7


def test_an_old_backport_beside_an_installed_copy_hides_no_standard_module(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/python*/site-packages")
    (site / "runtime").symlink_to(PACKAGES_ROOT / "runtime")
    (site / "dataclasses.py").write_text("raise SystemExit('the backport')")
    program = (
        "from runtime.processes import start_module\n"
        "raise SystemExit(start_module('runtime.settings').wait())"
    )
    command = [tmp_path / "bin/python", "-c", program]
    assert subprocess.run(command, cwd=tmp_path, env={}).returncode == 0
