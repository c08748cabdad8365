"""The host's native code that copies submissions into a journal; see `runtime.journal`."""

from runtime.board import HOST_ACCESS, RENEW, REPLAY, Board, Recording, Submission, TensorArgument
from runtime.journal import HANDLES_PER_TASK, NO_REPLAY, REPLAY_END, Journal
from runtime.limits import MAX_BUFFERS, MAX_TENSORS
from runtime.native.functions import native
from runtime.native.pointers import address_of, at, copy_record, size_of
from runtime.native.submissions import after_of, bind_arguments, binding_of, tensors_of
from runtime.native.system import memcpy, wall_ns


@native
def note_submission(journal: Journal, board: Board, submission: Submission) -> None:
    if submission.callable == HOST_ACCESS and not submission.tensor_count:
        return  # it only tells the race check of a wait, and is sent or not by timing
    journal.full |= submission.id >= HANDLES_PER_TASK * journal.task_limit
    now = wall_ns() if journal.timed else 0
    if submission.callable == REPLAY:
        _note_replay(journal, board, submission, now)
    elif _has_room(journal, 1, submission.size, MAX_TENSORS + 1):
        _note(journal, board, submission, now)


@native
def _has_room(journal: Journal, tasks: int, size: int, buffers: int) -> bool:
    journal.full |= journal.task_count + tasks > journal.task_limit
    journal.full |= journal.record_bytes + size > journal.byte_limit
    journal.full |= journal.buffer_count + buffers > MAX_BUFFERS
    return not journal.full


@native
def _note(journal: Journal, board: Board, submission: Submission, now: int) -> None:
    copy = at(Submission, journal.records + journal.record_bytes)
    memcpy(address_of(copy), address_of(submission), submission.size)
    for index in range(copy.after_count):
        after_of(copy)[index] = journal.handles[after_of(copy)[index]]
    journal.handles[submission.id] = journal.task_count
    _adopt(journal, board, submission.id, NO_REPLAY, now)


@native
def _note_replay(journal: Journal, board: Board, replay: Submission, now: int) -> None:
    binding = binding_of(board, replay)
    recording = at(Recording, address_of(board) + binding.recording)
    source, size = address_of(recording) + size_of(Recording), 0
    if not _has_room(journal, recording.task_count + 2, 0, 0):
        return
    for _ in range(recording.task_count):
        size += at(Submission, source + size).size
    if not _has_room(journal, 0, size + 2 * replay.size, size // size_of(TensorArgument)):
        return
    begin = journal.task_count
    _note(journal, board, replay, now)
    start = journal.records + journal.record_bytes
    memcpy(start, source, size)
    bind_arguments(board, start - size_of(Recording), binding)
    manual_scope = 0
    for _ in range(recording.task_count):
        copy = at(Submission, journal.records + journal.record_bytes)
        for index in range(copy.after_count):
            after_of(copy)[index] += begin + 1
        if copy.callable == RENEW:  # a new temporary, as far as the program knows
            journal.tenants[tensors_of(copy)[0].buffer].number = 0
            copy.manual_scope = manual_scope
        manual_scope = copy.manual_scope
        _adopt(journal, board, replay.id, begin, now)
    _note(journal, board, replay, now)
    journal.tasks[journal.task_count - 1].callable = REPLAY_END
    at(Submission, start + size).after_count = 0


@native
def _adopt(journal: Journal, board: Board, device_id: int, replay: int, now: int) -> None:
    """Make the copy at the end of the records a task of the journal, with the journal's buffers."""
    copy = at(Submission, journal.records + journal.record_bytes)
    task = journal.tasks[journal.task_count]
    task.offset, task.task, task.submitted_ns = journal.record_bytes, device_id, now
    task.callable, task.replay = copy.callable, replay
    copy.id = journal.task_count
    if copy.callable == RENEW:
        copy.tensor_count = 0
    elif copy.callable == REPLAY:  # which would claim what its binding says
        copy.callable = REPLAY_END
    for index in range(copy.tensor_count):
        tensor = tensors_of(copy)[index]
        tenant, buffer = journal.tenants[tensor.buffer], board.buffers[tensor.buffer]
        if not tenant.number or tenant.key != buffer.key:
            copy_record(journal.board.buffers[journal.buffer_count], buffer)
            journal.descriptions[journal.buffer_count] = journal.live_descriptions[tensor.buffer]
            journal.buffer_count += 1
            tenant.key, tenant.number = buffer.key, journal.buffer_count
        tensor.buffer = tenant.number - 1
    journal.task_count += 1
    journal.record_bytes += copy.size
