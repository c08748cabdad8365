"""Joins the kernels of a MIX task: lays out their FIFOs, and gives them one entry."""

import itertools

from aicore_sim import abi
from aicore_sim.compiler import ir
from aicore_sim.compiler.instructions.buffers import TASSIGN
from aicore_sim.compiler.instructions.fifos import COUNTER_BYTES, DRAIN, TPOP, TPUSH, Channel
from aicore_sim.compiler.lowering import Lowering
from aicore_sim.lang import Fifo, Pipe
from aicore_sim.lang.cooperation import PLACES
from runtime.errors import CompileError
from runtime.settings import Settings

Ends = dict[int, ir.Op]  # by place: that core's first push, or its first pop


class ClusterLowering(Lowering):
    """Each core of the cluster runs the part for its place."""

    def __init__(
        self, parts: dict[int, ir.Program], settings: Settings, features: frozenset[str]
    ) -> None:
        super().__init__(parts[min(parts)], settings, features)
        self._parts = parts

    def body(self) -> None:
        for place, program in self._parts.items():
            with self.code.when(self.core_field("place").equals(place)):
                self.turn_to(program)
                super().body()


def ragged_fifos(parts: dict[int, ir.Program]) -> frozenset[Fifo]:
    """Those that may be given a tile which is not valid throughout."""
    ops = (op for program in parts.values() for op in ir.operations(program.body))
    pushes = (op for op in ops if op.instruction is TPUSH)
    return frozenset(
        op.options["fifo"] for op in pushes if op.operands[0].valid != op.operands[0].shape
    )


def connect(parts: dict[int, ir.Program]) -> None:
    """Give each FIFO operation its channels, and each consumer its slots."""
    uses: dict[Fifo, list[tuple[int, ir.Op]]] = {}
    for place, program in parts.items():
        for op in ir.operations(program.body):
            if "fifo" in op.options:
                uses.setdefault(op.options["fifo"], []).append((place, op))
    counters, slots = 0, abi.CLUSTER_COUNTER_BYTES
    for fifo, ops in uses.items():
        producers, consumers = (
            {place: op for place, op in reversed(ops) if op.instruction is instruction}
            for instruction in (TPUSH, TPOP)
        )
        _check_ends(parts, fifo, producers, consumers)
        slot, channels = ops[0][1].options["slot"], []
        rows = fifo.shape[0] // (2 if fifo.split else 1)
        for producer, consumer in itertools.product(sorted(producers), sorted(consumers)):
            first_row = rows * (max(producer, consumer) - 1) if fifo.split else 0
            layout = (fifo.slots, rows, slot.pitch, first_row, counters, slots)
            channels.append(Channel(f"the FIFO `{slot.name}`", producer, consumer, *layout))
            counters += COUNTER_BYTES
            slots += fifo.slots * channels[-1].slot_bytes
        if counters > abi.CLUSTER_COUNTER_BYTES:
            most = abi.CLUSTER_COUNTER_BYTES // COUNTER_BYTES
            problem = f"a MIX task has at most {most} FIFOs, counting twice those of three cores."
            raise _error(parts, *ops[0], problem)
        for place, op in ops:
            op.options["channels"] = [c for c in channels if place in (c.producer, c.consumer)]
        for place, pop in consumers.items():
            buffer = ir.Buffer((fifo.slots, *pop.result.shape), pop.options["slot"], None)
            reserve = ir.Op(TASSIGN, (), None, Pipe.S, pop.place, {"buffer": buffer})
            parts[place].body.insert(0, reserve)
        # As on the chip, a producer ends only once its slots are free. So no tile is lost unseen.
        for place, push in producers.items():
            parts[place].body.append(ir.Op(DRAIN, (), None, Pipe.S, push.place, push.options))


def _check_ends(parts: dict[int, ir.Program], fifo: Fifo, producers: Ends, consumers: Ends) -> None:
    place, op = min((producers or consumers).items(), key=lambda end: end[0])
    label = f"the FIFO `{op.options['slot'].name}`"
    ends = sorted([sorted(producers), sorted(consumers)])
    if not producers:
        problem = f"it waits for a tile from {label}, to which no kernel of this MIX task pushes."
        raise _error(parts, place, op, problem, "deadlock")
    if not consumers:
        problem = f"it pushes to {label}, from which no kernel of this MIX task pops."
    elif producers.keys() & consumers.keys():
        problem = f"one core both pushes to {label} and pops from it. Use one for each direction."
    elif fifo.split and ends != [[0], [1, 2]]:
        sides = (" and ".join(PLACES[place] for place in side) for side in ends)
        problem = (
            f'{label} has `split="rows"`, so it joins aic with both aiv0 and aiv1, but here it '
            f"joins {' with '.join(sides)}."
        )
    elif not fifo.split and len(producers) > 1:
        problem = (
            f"two cores push to {label}, in no set order. Give each its own FIFO, or join their "
            'halves with `split="rows"`.'
        )
    else:
        return
    raise _error(parts, place, op, problem)


def _error(
    parts: dict[int, ir.Program], place: int, op: ir.Op, problem: str, kind: str = "compile"
) -> CompileError:
    return CompileError(kind, f"`{parts[place].kernel.name}`: {problem}\n{op.place.quoted()}")
