"""The text that `inspect` prints: a heading, and a section for each thing that a kernel uses."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from aicore_sim import abi, metadata
from aicore_sim.bundles.printer import print_bundles
from aicore_sim.compiled import MemoryMap, TensorSpec
from aicore_sim.compiler import ir
from aicore_sim.compiler.memory_map import label_of, memory_maps
from aicore_sim.compiler.pipeline import read_kernel, read_parts
from aicore_sim.compiler.resources import Resources, plan_cluster_resources, plan_resources
from aicore_sim.compiler.simt.nodes import declared_arrays
from aicore_sim.compiler.simt.stacks import DIVERGENCE, GENERAL
from aicore_sim.lang import Kernel
from aicore_sim.lang.cooperation import Mix
from aicore_sim.metadata import Tag, VfType
from orchestrator.launch import loader
from runtime.errors import format_bytes
from runtime.settings import Settings


def heading(kernel: Kernel, specs: Sequence[Any], origin: str, settings: Settings) -> str:
    kind = "SIMT" if kernel.is_simt else "cube" if kernel.core == "aic" else "vector"
    kind = "MIX" if isinstance(kernel, Mix) else kind
    lines = [f"{kernel.name}: a {kind} kernel at {kernel.source}, on {settings.chip.name}"]
    lines += ["", f"Arguments ({origin})"]
    for (name, kind), spec in zip(kernel.parameters, specs, strict=True):
        if isinstance(spec, TensorSpec):
            lines.append(f"  {name}: {kind} {spec.dtype}{list(spec.shape)}")
        else:
            lines.append(f"  {name}: {kind}" + f" {spec!r}" * (kind == "const"))
    return "\n".join(lines)


def sections(kernel: Kernel, specs: Sequence[Any], settings: Settings) -> str:
    parts = (_of_cluster if isinstance(kernel, Mix) else _of_core)(kernel, specs, settings)
    return "\n".join("\n" + "\n  ".join(lines) for lines in parts)


def _of_cluster(task: Any, specs: Sequence[Any], settings: Settings) -> Iterator[Iterator[str]]:
    programs, _ = read_parts(task, specs, settings)
    for place, program in programs.items():
        resources = plan_resources(program, settings)
        for layout in memory_maps(program, resources, settings.chip):
            title, *rows = _memory(resources, layout)
            yield iter(
                [f"{('aic', 'aiv0', 'aiv1')[place]}, `{program.kernel.name}`, {title}", *rows]
            )
    yield _launch(plan_cluster_resources(list(programs.values()), settings), settings)


def _of_core(kernel: Kernel, specs: Sequence[Any], settings: Settings) -> list[Iterator[str]]:
    program, _ = read_kernel(kernel, specs, settings)
    resources = plan_resources(program, settings)
    parts = [
        _stacks(program, resources, settings),
        *(_memory(resources, each) for each in memory_maps(program, resources, settings.chip)),
        _launch(resources, settings),
    ]
    if not kernel.is_simt:
        parts.append(iter(["Bundles", *print_bundles(kernel, specs, settings).splitlines()]))
    return parts


def _stacks(program: ir.Program, resources: Resources, settings: Settings) -> Iterator[str]:
    yield "Stacks"
    if not program.kernel.is_simt:
        yield "0 bytes: only a `@pl.simt` kernel uses them"
        return
    for stack, used in ((GENERAL, resources.stack_bytes), (DIVERGENCE, resources.divergence_bytes)):
        size = stack.size(settings)
        yield (
            f"{stack.name}: {used:,} bytes a {stack.owner}, of {size:,} ({stack.setting}, "
            f"{format_bytes(stack.gm_bytes(size, settings))} of GM)"
            + f": OVERFLOWS, as `{stack.kind}`"
            * (used > size)
        )
        if stack is GENERAL:
            for op in declared_arrays(program.body, "local"):
                array = op.options["array"]
                yield f"  {array.nbytes:>9,} bytes  {label_of(array, array.shape, op.place)}"
    if len(program.body) > 1:
        yield "Recursive calls add to both, by a depth that is known only at run time."


def _memory(resources: Resources, layout: MemoryMap) -> Iterator[str]:
    _, memory, capacity, rows = layout
    data, strings = resources.used[cast(ir.Memory, memory)], resources.string_ub_bytes
    yield (
        f"{memory}: {format_bytes(data + strings)} used of {format_bytes(capacity)}, "
        f"{format_bytes(capacity - data - strings)} free"
    )
    for address, size, label in rows:
        yield f"{address:#07x} to {address + size:#07x}  {size:>9,} bytes  {label}"
    if resources.strings and not strings and memory in ("UB", "L1"):
        yield f"Format strings take {len(resources.strings):,} bytes of GM, and none of {memory}."


def _launch(resources: Resources, settings: Settings) -> Iterator[str]:
    own, dispatcher = resources.tlvs(), loader.dispatcher_tlvs(settings)
    if metadata.bears_simt(metadata.decode(own)):
        yield f"Launch path: SIMT (a context is set up; code is {abi.SIMT_ALIGNMENT}-byte aligned)"
    else:
        yield f"Launch path: plain (no context; code needs {abi.SIMD_ALIGNMENT}-byte alignment)"
    for owner, tlvs in (("kernel", own), ("dispatcher", dispatcher)):
        yield f"The {owner}'s TLVs:"
        for tag, value in metadata.decode(tlvs).items():
            meaning = (
                f"{value} ({VfType(value).name})" if tag is Tag.VF_TYPE else f"{value:,} bytes"
            )
            yield f"  {metadata.encode({tag: value}).hex(' ')}  TLV {tag:<2} {tag.name}: {meaning}"
    if reason := loader.refusal(dispatcher, own, settings.faults.dynamic_ub_bytes):
        yield f"The launch would be refused with 107000: {reason}"
