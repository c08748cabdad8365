"""Compiles a module's native functions, and links them into object code."""

import importlib
import operator
import platform
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin

from runtime import machine_code
from runtime.native.functions import DEFINED, EXTERNAL_SYMBOLS, Function, c_type


def _wrap_on_overflow(name: str) -> None:
    """numba leaves signed overflow undefined, and hashes and 64-bit masks need it to wrap."""

    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        return getattr(builder, name)(*args)

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        lower_builtin(function, types.int64, types.int64)(lower)


for _name in ("add", "sub", "mul"):
    _wrap_on_overflow(_name)


def build(module_name: str, machine: llvm.TargetMachine) -> bytes:
    importlib.import_module(module_name)
    for function in DEFINED:
        # numba links what it compiles, to call it, which we never do. Any address will serve.
        llvm.add_symbol(function.symbol, 1)
    linked = llvm.parse_assembly("")
    linked.triple, linked.data_layout = machine.triple, str(machine.target_data)
    for function in DEFINED:
        for text in _naked(function) if function.assembly else _compiled(function):
            part = llvm.parse_assembly(text)
            part.triple, part.data_layout = linked.triple, linked.data_layout
            linked.link_in(part)
    exported = {function.symbol for function in DEFINED if function.exported}
    for value in (*linked.functions, *linked.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(linked, passes)
    return machine_code.emit_object(linked, machine, EXTERNAL_SYMBOLS)


def _compiled(function: Function) -> list[str]:
    """numba's code for the function, and a wrapper that gives it C's calling convention."""
    signature = function.signature
    dispatcher = numba.njit(
        signature, _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function.python)
    compiled = dispatcher.overloads[signature.args]
    for name, found in compiled.type_annotation.typemap.items():
        # A constant from 2**63 up is one, and numba makes a float of what may be it or an int64.
        if types.unliteral(found) == types.uint64:
            raise TypeError(f"`{name}` in {function.symbol} is a uint64; write it as an int64")
    context = cpu_target.target_context
    wrapper, builder = _start(function)
    if not function.may_inline:
        wrapper.attributes.add("noinline")
    body = context.declare_function(wrapper.module, compiled.fndesc)
    status, result = context.call_conv.call_function(
        builder, body, signature.return_type, signature.args, wrapper.args
    )
    with builder.if_then(status.is_error, likely=False):  # native code has nobody to raise to
        builder.call(
            ir.Function(wrapper.module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), []
        )
    if signature.return_type == types.none:
        builder.ret_void()
    else:
        builder.ret(result)
    return [dispatcher.inspect_llvm(signature.args), str(wrapper.module)]


def _naked(function: Function) -> list[str]:
    assert function.assembly
    definition, builder = _start(function)
    definition.attributes.add("naked")
    definition.attributes.add("noinline")
    text = function.assembly[platform.machine()].replace("$", "$$")
    builder.asm(ir.FunctionType(ir.VoidType(), []), text, "", [], side_effect=True)
    builder.unreachable()
    return [str(definition.module)]


def _start(function: Function) -> tuple[Any, Any]:
    function_type = c_type(cpu_target.target_context, function.signature)
    definition = ir.Function(ir.Module(), function_type, function.symbol)
    return definition, ir.IRBuilder(definition.append_basic_block())
