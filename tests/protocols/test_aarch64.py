"""The runtime compiles for aarch64, with the orderings that the models rely on."""

import subprocess
import sys

import pytest

from orchestrator.native_code import _MODULES

CROSS_BUILD = """
import platform, sys
import llvmlite.binding as llvm
from runtime.native import build

platform.machine = lambda: "aarch64"
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
    reloc="static", codemodel="large"
)
emit_object = machine.emit_object
machine.emit_object = lambda module: print(machine.emit_assembly(module.clone())) or emit_object(module)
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
