"""What a race costs: failing the tasks that raced, and those that followed them.

A race may be found after a task that it spoils is over. So every task's outputs are noted while
tracing lasts, and the host's next access marks those that have turned out to be lost.
"""

from runtime.aicpu.failures import mark_tensor, publish
from runtime.aicpu.graph import task_node
from runtime.aicpu.lineage import announce, bequeath, inherit, may_race
from runtime.aicpu.state import OUTPUTS, Aicpu, Node
from runtime.aicpu.watching import host_event_of, is_suspect, reaches_out
from runtime.board import (
    DEADLOCKED,
    HOST_ACCESS,
    NO_KERNEL,
    NO_SITE,
    RACED,
    REPLAY,
    WRITES,
    Failure,
)
from runtime.history import (
    EVENTS,
    HOST,
    RACES,
    History,
)
from runtime.native.functions import native
from runtime.native.pointers import NULL, address_of, copy_record, on_stack
from runtime.native.submissions import tensors_of
from runtime.native.system import free
from runtime.races.events import (
    join,
    lock,
    new_event,
    race_before,
    unlock,
    watch_at,
)


@native
def close_watch(cpu: Aicpu, node: Node) -> None:
    """A node is over. If it raced, or follows a task that did, give it that race's mark."""
    watching, submission = cpu.watching, node.submission
    history, command = watching.history, submission.callable if submission else NO_KERNEL
    if command == HOST_ACCESS or not (submission or node.graph):
        return
    event, race = node.event, 0
    lock(history, watching.pid)
    if node.watch:
        watch = watch_at(cpu.board, node.watch)
        event, race = watch.end or watch.start, watch.race
        if not race and node.failure and node.failure.fault.cause == DEADLOCKED:
            race = _race_since(history, watch.host)
        if race and history.races[race % RACES].confined_to == watch.start:
            event = _without_own_race(cpu, node, event, race)
        watch.next_free, watching.free_watch = watching.free_watch, node.watch
    elif submission and command != REPLAY:
        event = inherit(cpu, node)
    if watching.is_tracing and event:
        if submission:
            announce(cpu, node, event)
        bequeath(cpu, node, event)
        if not node.graph and (node.watch or command == REPLAY):
            watching.all_ended = join(history, watching.all_ended, event)
        if command >= 0:
            race = race or race_before(history, event, host_event_of(cpu, node))
            if not race:
                _note_outputs(cpu, node, event)
    # Whatever else went wrong may be a data race's doing. False sharing loses nothing here.
    if race and not (node.failure and history.races[race % RACES].false_sharing):
        node.mark = _mark_of(cpu, race)
        free(address_of(node.failure))
        node.failure = NULL
    unlock(history)
    node.watch = node.event = 0


@native
def _without_own_race(cpu: Aicpu, node: Node, end: int, race: int) -> int:
    """An event after the task's end that does not pass on a race among the task's own cores.

    Marks alone carry that damage, as for any failure. Otherwise it would depend on whether
    tracing is on, which in turn depends on how soon a proof was complete.
    """
    history = cpu.watching.history
    if reaches_out(cpu, node) or race_before(history, end, 0) != race:
        return end
    event = new_event(history, end, 0)
    history.events[event & EVENTS - 1].race = 0
    return event


@native
def _race_since(history: History, host: int) -> int:
    """The latest race between tasks, unless the host has waited since.

    It cancels the tasks that follow it if it is found in time, and a signal then never comes.
    """
    race = history.races[history.race_count % RACES]
    is_recent = history.race_count != 0 and race.found_at >= host
    return history.race_count if is_recent and race.sides[0].access.domain < 0 else 0


@native
def _note_outputs(cpu: Aicpu, node: Node, event: int) -> None:
    watching, submission = cpu.watching, node.submission
    for index in range(submission.tensor_count):
        tensor = tensors_of(submission)[index]
        if tensor.access & WRITES:
            output = watching.outputs[watching.output_count % OUTPUTS]
            watching.output_count += 1
            output.event, output.host = event, host_event_of(cpu, node)
            output.key = cpu.board.buffers[tensor.buffer].key
            copy_record(output.tensor, tensor)


@native
def _mark_of(cpu: Aicpu, number: int) -> int:
    """The first time, this tells the host."""
    race, rank = cpu.watching.history.races[number % RACES], cpu.board.rank
    if not race.marks[rank]:
        party, failure = race.sides[1].party, on_stack(Failure)
        if party.rank != rank:
            party = race.sides[0].party
        failure.task, failure.callable = party.task if party.rank == rank else 0, party.callable
        failure.site_code, failure.site_instruction = party.site_code, party.site_instruction
        failure.domain = 0
        failure.replay_code = 0  # the race's report names its parties' replays
        failure.blocks, failure.core = party.blocks, race.sides[1].access.core
        fault = failure.fault
        fault.cause, fault.block, fault.site, fault.values[0] = RACED, 0, NO_SITE, number
        race.published, race.marks[rank] = True, publish(cpu, failure)
    return race.marks[rank]


@native
def before_host_access(cpu: Aicpu, node: Node) -> None:
    """The host will have waited for the node's producers; if it has no tensor, for every task."""
    board, watching, tasks = cpu.board, cpu.watching, cpu.tasks
    history, has_tensor = watching.history, node.submission.tensor_count != 0
    if not board.watched_bytes or not (watching.is_tracing or history.spreads != board.spreads):
        return
    lock(history, watching.pid)
    if history.spreads != board.spreads:
        board.spreads = history.spreads
        _mark_late_losses(cpu)
    seen = inherit(cpu, node) if has_tensor else watching.all_ended
    if seen:
        history.host = new_event(history, history.host, seen)
        event = history.events[history.host & EVENTS - 1]
        event.task, event.race = HOST, 0
    if has_tensor and seen:
        for task in range(node.task - 1, tasks.retired - 1, -1):
            other = task_node(tasks, task)
            if other.done or not is_suspect(other):
                continue
            if may_race(cpu, other):
                board.doubted = max(board.doubted, task + 1)
                break
    elif not has_tensor and tasks.retired == node.task == cpu.accepted - 1:
        watching.era, watching.all_ended = history.host, 0
        watching.is_tracing = watching.signalled = board.tracing = False
    unlock(history)


@native
def _mark_late_losses(cpu: Aicpu) -> None:
    """Mark the outputs of the tasks that were over before their race was found."""
    board, watching = cpu.board, cpu.watching
    for index in range(min(watching.output_count, OUTPUTS)):
        output = watching.outputs[index]
        race = race_before(watching.history, output.event, output.host)
        if race:
            output.event, mark = 0, _mark_of(cpu, race)
            if 0 < output.key == board.buffers[output.tensor.buffer].key:
                mark_tensor(cpu, output.tensor, mark)
