"""The compiler's steps, in order."""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from aicore_sim import abi
from aicore_sim.compiled import TENSOR_KINDS, Capture, CompiledKernel, TensorUse
from aicore_sim.compiler import cluster, ir, watching
from aicore_sim.compiler.builder import Builder
from aicore_sim.compiler.element_types import BY_NAME
from aicore_sim.compiler.fusion import join_loops
from aicore_sim.compiler.hazards import with_checks
from aicore_sim.compiler.instructions import buffers, launch
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.compiler.memory_map import memory_maps
from aicore_sim.compiler.resources import plan_cluster_resources, plan_resources
from aicore_sim.compiler.simt.lowering import SimtLowering
from aicore_sim.compiler.simt.reader import SimtBuilder, SimtReader
from aicore_sim.compiler.statements import FunctionReader
from aicore_sim.compiler.surroundings import Surroundings
from aicore_sim.lang import Fifo, Kernel, Mix
from runtime import disk_cache, machine_code
from runtime.errors import invalid_args
from runtime.settings import Settings


def compile_kernel(kernel: Kernel, arguments: Sequence[Any], settings: Settings) -> CompiledKernel:
    """Specialise a kernel.

    `arguments` has a `TensorSpec` for each tensor, the value of each `pl.Const`, and None for
    each run-time scalar.
    """
    try:
        if isinstance(kernel, Mix):
            parts, captures = read_parts(kernel, arguments, settings)
            resources = plan_cluster_resources(list(parts.values()), settings)
        else:
            program, captures = read_kernel(kernel, arguments, settings)
            parts, resources = {0: program}, plan_resources(program, settings)
        programs = list(parts.values())
        memories = [m for each in programs for m in memory_maps(each, resources, settings.chip)]
        lowering = _lowering(kernel, parts, settings)
        text = lowering.text()
    except RecursionError:
        raise kernel.error(
            "it nests too deeply to compile. Split its longest expression."
        ) from None
    ops = [op for program in programs for op in ir.operations(program.body)]
    cores = kernel.parts if isinstance(kernel, Mix) else ()
    return CompiledKernel(
        code=_object_code(text),
        metadata=resources.tlvs(),
        strings=resources.strings,
        tensors=_tensor_uses(programs, ops),
        watching=watching.summary(lowering, programs),  # which adds sites
        sites=tuple(lowering.sites),
        sync_start=any(op.instruction.waits_for_blocks for op in ops),
        cluster_parts=tuple(part.name if part else None for part in cores),
        memories=tuple(memories),
        captures=captures,
    )


def _lowering(kernel: Kernel, parts: dict[int, ir.Program], settings: Settings) -> Lowering:
    if kernel.is_simt:
        return SimtLowering(parts[0], settings, _host_features())
    parts = {place: with_checks(part, settings) for place, part in parts.items()}
    for part in parts.values():
        join_loops(part, _host_features())
    if isinstance(kernel, Mix):
        return cluster.ClusterLowering(parts, settings, _host_features())
    return Lowering(parts[0], settings, _host_features())


def _tensor_uses(programs: list[ir.Program], ops: list[ir.Op]) -> tuple[TensorUse, ...]:
    tensors = [tensor for program in programs for tensor in program.tensors]
    uses = []
    for slot, shape in sorted({(tensor.slot, tensor.sample_shape) for tensor in tensors}):
        own = [tensor for tensor in tensors if tensor.slot == slot]
        fixed = {axis for tensor in own for axis in tensor.fixed_axes}
        accesses = [op for op in ops if op.instruction.gm and op.view.tensor in own]
        uses.append(
            TensorUse(
                tuple(n if axis in fixed else None for axis, n in enumerate(shape)),
                scalar_stores=any(op.instruction.cached and not op.result for op in accesses),
                signals_only={op.instruction.orders_cores for op in accesses} == {True},
            )
        )
    return tuple(uses)


def read_parts(
    task: Mix, arguments: Sequence[Any], settings: Settings
) -> tuple[dict[int, ir.Program], tuple[Capture, ...]]:
    """`read_kernel` for each core of a MIX task, by its place."""
    # What is pushed decides the valid region of what is popped, which may be pushed on in turn.
    ragged = frozenset[Fifo]()
    while True:
        read = {
            place: read_kernel(part, arguments, settings, ir.Seat(task, place, ragged))
            for place, part in enumerate(task.parts)
            if part
        }
        parts = {place: program for place, (program, _) in read.items()}
        if (found := cluster.ragged_fifos(parts)) <= ragged:
            cluster.connect(parts)
            return parts, tuple(capture for _, captures in read.values() for capture in captures)
        ragged |= found


def read_kernel(
    kernel: Kernel, arguments: Sequence[Any], settings: Settings, seat: ir.Seat | None = None
) -> tuple[ir.Program, tuple[Capture, ...]]:
    """The kernel's IR, before its tiles have addresses, and the constants that it took."""
    b = SimtBuilder(kernel, settings) if kernel.is_simt else Builder(kernel, settings, seat)
    surroundings = Surroundings(b)
    tensors: list[ir.Tensor] = []
    names: dict[str, Any] = {}
    slots = _argument_slots(seat.task if seat else kernel)
    positions = seat.task.positions[kernel] if seat else range(len(arguments))
    for (name, kind), position in zip(kernel.parameters, positions, strict=True):
        argument = arguments[position]
        if kind in TENSOR_KINDS:
            if argument.dtype.name not in BY_NAME:
                raise b.error(f"`{name}` is {argument.dtype}, which kernels cannot work on.")
            b.dtype(argument.dtype)  # which this chip may lack
            tensors.append(ir.Tensor(name, slots[position], kind, argument))
            names[name] = launch.tensor_argument(b, tensors[-1])
        elif kind == "const":
            if not _is_const(argument):
                raise invalid_args(
                    f"`{name}` of `{kernel.name}` is a `pl.Const`, which takes a number, string, "
                    f"dtype or tuple of those, not a {type(argument).__name__}.\n{b.place.quoted()}"
                )
            names[name] = surroundings.constant(argument, name)
        else:
            names[name] = launch.scalar_argument(b, kind, slots[position])
    (SimtReader if kernel.is_simt else FunctionReader)(b, surroundings, kernel).read_body(names)
    buffers.write_in_place(b.whole_kernel.body)
    subroutines = b.subroutines.values() if isinstance(b, SimtBuilder) else ()
    return ir.Program(kernel, tensors, [b.whole_kernel, *subroutines]), tuple(
        surroundings.captures.values()
    )


def _argument_slots(kernel: Kernel) -> dict[int, int]:
    """By a parameter's position. A core is given the tensors first, and no constants."""
    kinds = [parameter.kind for parameter in kernel.parameters]
    passed = [position for position, kind in enumerate(kinds) if kind != "const"]
    passed.sort(key=lambda position: kinds[position] not in TENSOR_KINDS)
    return {position: slot for slot, position in enumerate(passed)}


def _is_const(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_const, x))
    if isinstance(x, type):
        return issubclass(x, np.generic) or x in (int, float, bool)
    return isinstance(x, int | float | str | np.generic | np.dtype | None)


@functools.cache
def _host_features() -> frozenset[str]:
    flags = machine_code.host_cpu()[1].split(",")
    return frozenset([platform.machine(), *(flag[1:] for flag in flags if flag.startswith("+"))])


@functools.cache
def _back_end() -> object:
    files = [Path(__file__), Path(machine_code.__file__)]
    return disk_cache.sources_digest(files), machine_code.toolchain()


@functools.cache
def _machine() -> llvm.TargetMachine:
    return machine_code.target_machine(level=1)


@functools.cache
def _passes() -> llvm.ModulePassManager:
    """Made once, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    return passes


def _object_code(text: str) -> bytes:
    # The steps before this one take a millisecond or two, and always run. So the key is their
    # output, which no edit to a kernel, a helper, a constant or the compiler can slip past.
    name = disk_cache.key("kernel", text, _back_end())
    code = disk_cache.fetch(name)
    if code is None:
        code = generate_code(text, _machine())
        disk_cache.store(name, code)
    return code


def generate_code(text: str, machine: llvm.TargetMachine) -> bytes:
    """The text is already vector code, so a few cheap passes are all that it needs."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine_code.emit_object(module, machine, (*abi.SERVICES, *abi.MATHS_SYMBOLS))
