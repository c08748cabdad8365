"""The kernel that computes one bundle: the table's usage, between loads and a store."""

import functools
import hashlib
import linecache
from typing import Any, NamedTuple

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import CoreType, TensorSpec
from aicore_sim.compiler import ir
from aicore_sim.compiler.memory_plan import place_tiles
from aicore_sim.compiler.pipeline import read_kernel
from runtime.dtypes import as_dtype
from runtime.errors import CompileError
from runtime.settings import Settings


class Operation(NamedTuple):
    """Kernel code with all its names given. It takes a tensor for each input, and then `out`."""

    expression: str
    core: CoreType
    inputs: tuple[tuple[str, str, TensorSpec], ...]  # a name, how it is read from `{}`, its tensor
    constants: tuple[tuple[str, Any], ...]

    def kernel(self, last_line: str = "pl.store(out, result)") -> pl.Kernel:
        parameters = "".join(f"{name}_: pl.In, " for name, _, _ in self.inputs)
        body = [
            *(f"{name} = {value!r}" for name, value in self.constants),
            *(f"{name} = {reading.format(name + '_')}" for name, reading, _ in self.inputs),
            f"result = {self.expression}",
            last_line,
        ]
        source = "\n    ".join([f"def bundle({parameters}out: pl.Out):", *body]) + "\n"
        return kernel_from_source(source, self.core)


@functools.lru_cache(maxsize=4096)
def kernel_from_source(source: str, core: CoreType) -> pl.Kernel:
    """The kernel that one `def` gives. It is executed, so it must hold none of a user's words."""
    file = f"<bundle {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), {"pl": pl, "np": np}, defined)
    return pl.Kernel(defined.popitem()[1], core)


@functools.lru_cache(maxsize=4096)
def result_of(operation: Operation, settings: Settings) -> TensorSpec:
    """The type and valid region of the result. Raises CompileError where the compiler refuses."""
    unused_out = TensorSpec(np.dtype(np.uint8), (1,))
    specs = [*(spec for _, _, spec in operation.inputs), unused_out]
    program, _ = read_kernel(operation.kernel("pass"), specs, settings)
    ops = list(ir.operations(program.body))
    for op in ops:
        if op.instruction.mnemonic == "check" and op.operands[0].constant is False:
            values = [value.constant for value in op.operands[1:]]
            raise CompileError(op.options["kind"], op.options["template"].format(*values))
    place_tiles(program, settings.chip)
    result = ops[-1].result  # even a conversion to the same type is an operation, given a mode
    return TensorSpec(as_dtype(result.dtype.name), result.valid)
