"""The runtime compiles for aarch64, with the orderings that the models rely on."""

import shutil
import subprocess
import sys

import pytest

from orchestrator.native_code import _MODULES

CROSS_BUILD = """
import importlib, platform, sys
import llvmlite.binding as llvm
from runtime.native import build

platform.machine = lambda: "aarch64"
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
    reloc="static", codemodel="large"
)
emit = machine.emit_object
machine.emit_object = lambda module: print(machine.emit_assembly(module.clone())) or emit(module)
# llvmlite assembles only for the machine that it runs on; the next test covers these functions.
importlib.import_module(sys.argv[1])
for function in build.DEFINED:
    if function.assembly:
        function.assembly["aarch64"] = ""
build.build(sys.argv[1], machine)
"""


@pytest.mark.parametrize("module", _MODULES)
def test_the_runtime_compiles_for_aarch64(module, monkeypatch):
    monkeypatch.setenv("NUMBA_OPT", "0")
    command = [sys.executable, "-c", CROSS_BUILD, module]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for instruction in ("ldar", "stlr", "dmb\tish"):
        assert instruction in result.stdout


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-as"), reason="needs binutils for aarch64")
def test_the_fiber_switch_assembles_for_aarch64(tmp_path):
    script = (
        "from aicore_sim.core import fibers; from runtime.native.functions import DEFINED\n"
        "print(*(function.assembly['aarch64'] for function in DEFINED if function.assembly))"
    )
    text = subprocess.check_output([sys.executable, "-c", script])
    assert text.count(b"ret") == 2
    subprocess.run(["aarch64-linux-gnu-as", "-o", tmp_path / "fibers.o"], input=text, check=True)
