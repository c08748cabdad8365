"""Which cores are free.

A worker runs its tokens in order, each to its end, so ordinary tokens all name the worker's first
free core of their type. A core is *held* only while its task is suspended or has been promised it.
"""

from runtime.aicpu.state import Aicpu, Node, Worker
from runtime.board import AIC, AIV, CORES_PER_CLUSTER, MIX
from runtime.native.functions import native
from runtime.native.pointers import NULL


@native
def hold_core(cpu: Aicpu, worker: Worker, core: int, node: Node, token: int) -> None:
    cpu.holds[core].node, cpu.holds[core].token = node, token
    worker.held_cores += 1
    if core == worker.open_core[_type_of(core)]:
        find_open_cores(cpu, worker)


@native
def release_core(cpu: Aicpu, worker: Worker, core: int) -> None:
    cpu.holds[core].node = NULL
    worker.held_cores -= 1
    if not 0 <= worker.open_core[_type_of(core)] < core:
        worker.open_core[_type_of(core)] = core


@native
def find_open_cores(cpu: Aicpu, worker: Worker) -> None:
    cube = vector = -1
    for cluster in range(worker.index, cpu.board.clusters, cpu.board.workers):
        for core in range(cluster * CORES_PER_CLUSTER, (cluster + 1) * CORES_PER_CLUSTER):
            if not cpu.holds[core].node:
                cube = core if cube < 0 and _type_of(core) == AIC else cube
                vector = core if vector < 0 and _type_of(core) == AIV else vector
        if cube >= 0 and vector >= 0:
            break
    worker.open_core[AIC], worker.open_core[AIV] = cube, vector


@native
def first_idle(cpu: Aicpu, worker: Worker, core_type: int) -> int:
    """A core of the worker's that can be promised to a block, or -1. For MIX, a cluster's first."""
    for cluster in range(worker.index, cpu.board.clusters, cpu.board.workers):
        for core in range(cluster * CORES_PER_CLUSTER, (cluster + 1) * CORES_PER_CLUSTER):
            if _fits(cpu, core, core_type):
                return core
    return -1


@native
def count_idle(cpu: Aicpu, core_type: int) -> int:
    count = 0
    for core in range(cpu.board.clusters * CORES_PER_CLUSTER):
        count += _fits(cpu, core, core_type)
    return count


@native
def _fits(cpu: Aicpu, core: int, core_type: int) -> bool:
    if core_type != MIX:
        return _type_of(core) == core_type and _idle(cpu, core)
    return (
        _type_of(core) == AIC and _idle(cpu, core) and _idle(cpu, core + 1) and _idle(cpu, core + 2)
    )


@native
def _idle(cpu: Aicpu, core: int) -> bool:
    # A queued token may yet suspend on the core.
    return not cpu.holds[core].node and not cpu.holds[core].queued


@native
def _type_of(core: int) -> int:
    return AIV if core % CORES_PER_CLUSTER else AIC
