"""What a core, its runner and the supervisor share; see `aicore_sim.runners`."""

import signal
from typing import Annotated

from aicore_sim.abi import ARG_SLOTS, CoreContext, LocalContext, TensorDescriptor
from runtime.board import CORES_PER_CLUSTER, Doorbell
from runtime.limits import MAX_CLUSTERS, MAX_TENSORS
from runtime.records import I64, OWN_LINE, U8, Array, Inline, Record, Shared, record

LOOK_SIGNAL = int(signal.SIGUSR1)  # asks the supervisor to look at the runners
PROBLEM_BYTES = 1024

# Why a runner ended: `Fault.values[0]` of a RUNNER_ENDED fault. `values[1]` is the signal, the exit
# status or the errno.
SIGNALLED, EXITED, NOT_STARTED, NOT_LOADED, OVERDUE = range(1, 6)


@record
class Part(Record):
    """A library within an `Image`. Its path follows its content."""

    offset: I64
    content_bytes: I64
    path_bytes: I64


@record
class Image(Record):
    """The start of a native callable's code in GM."""

    parts: Annotated[Array[Part], Inline(CORES_PER_CLUSTER)]  # by seat
    problem: Annotated[Array[U8], Inline(PROBLEM_BYTES)]  # what the system's loader objected to


@record
class Seat(Record):
    """One thread of a runner. A MIX block uses the seats of its places; any other, seat 0."""

    bell: Annotated[Doorbell, Inline(), OWN_LINE]
    busy: Shared  # set by the core, and cleared when the kernel returns
    args: Annotated[Array[I64], Inline(ARG_SLOTS)]
    local: Annotated[LocalContext, Inline()]
    context: Annotated[CoreContext, Inline()]


@record
class Runner(Record):
    """It belongs to the worker that hosts the core with the same index."""

    # Set by the core.
    in_use: Annotated[I64, OWN_LINE]
    starts: Shared  # of processes, asked for so far
    wanted: Shared  # the supervisor kills the process once this is cleared
    watched_task: Shared  # while the core is suspended: the address of its submission
    worker_bell: Doorbell
    crowded_until: I64  # of its `Patience`
    callable: I64
    tensor_count: I64
    blocks: I64  # handed over so far
    # Set by the runner.
    unfinished: Shared  # seats
    begun_ns: Shared  # when a kernel of this block was last called, or 0
    culprits: I64  # a bit for the seat that crashed or called `exit`, if that is known
    not_loaded: I64
    # Set by the supervisor.
    charged_ns: Shared  # run time that the core has yet to add to its task's
    ending: Shared  # 0 until the process is gone
    ending_number: I64
    news: Shared  # raised after any change that a suspended core must see
    seats: Annotated[Array[Seat], Inline(CORES_PER_CLUSTER), OWN_LINE]
    tensors: Annotated[Array[TensorDescriptor], Inline(MAX_TENSORS), OWN_LINE]


@record
class Runners(Record):
    supervisor_pid: I64
    watching: Shared  # the supervisor will look again without being asked
    all: Annotated[Array[Runner], Inline(MAX_CLUSTERS * CORES_PER_CLUSTER), OWN_LINE]
