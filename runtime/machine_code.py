"""From LLVM IR to object bytes, and from object bytes to function addresses in this process."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Collection

import llvmlite
import llvmlite.binding as llvm

# LLVM turns loops and intrinsics into calls of these by itself.
_ALWAYS_ALLOWED = {"memcpy", "memmove", "memset"}
# The loader maps code and constants apart, and a 32-bit offset does not always reach.
_CODE_MODEL = "large"
ELF_SYMBOL = struct.Struct("<IBBHQQ")

# llvmlite holds this lock during each call. Forked while another thread compiles, a child would
# wait for it for ever.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def host_cpu() -> tuple[str, str]:
    """The name and features of the processor that code is built for."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def toolchain() -> tuple[str, ...]:
    """What machine code depends on besides its source: part of every cache key."""
    return (llvmlite.__version__, llvm.get_process_triple(), _CODE_MODEL, *host_cpu())


def target_machine(level: int = 2) -> llvm.TargetMachine:
    name, features = host_cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=name, features=features, opt=level, reloc="static", codemodel=_CODE_MODEL
    )


def emit_object(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, allowed: Collection[str]
) -> bytes:
    """Generate code, refusing symbols outside `allowed`: an unknown one loads, then crashes."""
    code: bytes = machine.emit_object(module)
    if unexpected := _undefined_symbols(code) - set(allowed) - _ALWAYS_ALLOWED:
        raise RuntimeError(f"Ringside bug: generated code needs {sorted(unexpected)}")
    return code


def _undefined_symbols(code: bytes) -> set[str]:
    file = llvm.ObjectFileRef.from_data(code)
    sections = {
        section.name(): section.data()
        for section in file.sections()
        if section.name() in (b".strtab", b".symtab")
    }
    names = sections[b".strtab"]
    return {
        names[start : names.index(0, start)].decode()
        for start, _, _, section, _, _ in ELF_SYMBOL.iter_unpack(sections[b".symtab"])
        if start and not section
    }


class LoadedObject:
    """Object code, linked into this process for as long as this value lives."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        address: int = self._engine.get_function_address(function)
        if not address:
            raise LookupError(f"the object code has no function {function}")
        return address

    def function(self, name: str, arguments: int) -> Callable[..., int]:
        """A function of integers and addresses. Other Python threads run while it does."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)
        return prototype(self.address(name))
