"""What every busy core is doing, and what every waiting task awaits."""

import time
from typing import TYPE_CHECKING

from orchestrator.host_code import host_code
from runtime.board import (
    CORES_PER_CLUSTER,
    HOST_ACCESS,
    NO_KERNEL,
    REPLAY,
    Awaited,
    Snapshot,
    Submission,
    TaskState,
)
from runtime.errors import DeviceLostError, UsageError
from runtime.journal import AFTER, EDGE_KINDS

if TYPE_CHECKING:
    from orchestrator.diagnosis import Diagnosis

INTERRUPTED = "When it was interrupted:"
_ANSWER_SECONDS = 1.0
_LISTED_GROUPS = 100
_COMMANDS = {HOST_ACCESS: "the host's read or write", REPLAY: "a replay", NO_KERNEL: "a join"}


def describe_activity(diagnosis: "Diagnosis") -> list[str]:
    """A line for each busy core and each group of waiting tasks, as of now."""
    connection = diagnosis.connection
    if not connection.state.open:
        return []
    with connection.question_lock:
        if _ask_for_snapshot(diagnosis):
            return describe_snapshot(diagnosis, connection.board.on_request)
    left = connection.state.submitted - connection.retired()
    return [*diagnosis.running(), f"the AICPU does not answer; {left:,} tasks have not retired"]


def note_activity(error: BaseException, diagnosis: "Diagnosis") -> None:
    """After Ctrl-C: have the traceback say what the group's devices were doing, once."""
    if not any(note.startswith(INTERRUPTED) for note in getattr(error, "__notes__", ())):
        ranks = [rank for _, rank in sorted(diagnosis.watch.ranks.items())]
        for rank in ranks:
            rank.connection.show_prints(unfinished_too=True)  # a hung kernel's are the best clue
        lines = [line for rank in ranks for line in describe_activity(rank)]
        error.add_note("\n  ".join([INTERRUPTED, *(lines or ["no task was running or waiting"])]))


def _ask_for_snapshot(diagnosis: "Diagnosis") -> bool:
    connection = diagnosis.connection
    host_code().function("request_snapshot", 1)(connection.memory.address)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while connection.board_field("snapshot_wanted"):
        try:
            connection.check_alive()
        except (DeviceLostError, UsageError):
            return False
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def describe_snapshot(diagnosis: "Diagnosis", snapshot: Snapshot) -> list[str]:
    states = [snapshot.tasks[slot] for slot in range(snapshot.task_count)]
    by_offset = {state.offset: state for state in states if state.offset}
    lines, on_cores = [], set()
    for core in range(diagnosis.connection.board.clusters * CORES_PER_CLUSTER):
        status = snapshot.cores[core]
        if state := by_offset.get(status.submission):
            on_cores.add(state.offset)
            lines.append(
                diagnosis.describe_run(core, state.submission, status.fault, status.waiting)
            )
    # Tasks that differ only in their ids make one line.
    groups: dict[object, list[TaskState]] = {}
    for state in by_offset.values():
        is_running = state.submission.callable == REPLAY and not state.producer_count
        if state.offset not in on_cores and not is_running:
            awaited = [_origin(states[each.slot].submission) for each in _producers(state)]
            groups.setdefault((_origin(state.submission), *sorted(set(awaited))), []).append(state)
    rank = f" on rank {diagnosis.connection.rank}" * (len(diagnosis.watch.ranks) > 1)
    for first, *others in list(groups.values())[:_LISTED_GROUPS]:
        line = f"{_name(diagnosis, first.submission)}{rank} awaits "
        line += _awaited(diagnosis, first, states)
        lines.append(line + f"; {len(others):,} more of that line wait likewise" * bool(others))
    if unlisted := snapshot.unlisted + sum(map(len, list(groups.values())[_LISTED_GROUPS:])):
        lines.append(f"and {unlisted:,} more tasks wait")
    return lines


def _producers(state: TaskState) -> list[Awaited]:
    listed: list[Awaited] = list(state.producers)  # type: ignore[call-overload]
    return listed[: state.producer_count]


def _origin(task: Submission) -> tuple[int, int, int]:
    return task.callable, task.site_code, task.site_instruction


def _name(diagnosis: "Diagnosis", task: Submission) -> str:
    if task.callable < 0:
        return _COMMANDS.get(task.callable, "a replay's temporary")
    launcher = diagnosis.launcher
    site = launcher.site_of(task.site_code, task.site_instruction)
    return f"task {task.id} (`{launcher.variants.loaded[task.callable].name}`, submitted at {site})"


def _awaited(diagnosis: "Diagnosis", state: TaskState, states: list[TaskState]) -> str:
    parts, task = [], state.submission
    for producer in _producers(state):
        text = _name(diagnosis, states[producer.slot].submission)
        if producer.kind == AFTER:
            text += ", named in `after`"
        elif producer.kind > AFTER and task.callable >= 0:
            name = diagnosis.launcher.variants.loaded[task.callable].tensor_name(producer.argument)
            text += f", for `{name}`: {EDGE_KINDS[producer.kind]}"
        parts.append(text)
    if state.awaits_group:
        parts.append("others")
    elif state.producer_count > len(parts):
        parts.append(f"{state.producer_count - len(parts):,} others")
    return ", and ".join(parts) or "a free core"
