"""Nodes that need no core: joins, cancelled or skipped tasks, and commands to the AICPU itself.

HOST_ACCESS lets the host read or write a view, and with a scalar asks for a failure mark on it.
REPLAY runs a recording, RENEW prepares one of its temporaries, and DISCARD drops what was inferred
for it.
"""

from runtime.aicpu.completion import finish, retire
from runtime.aicpu.failures import mark_on_inputs
from runtime.aicpu.graph import leave_queue
from runtime.aicpu.race_losses import before_host_access
from runtime.aicpu.replay import discard_graph, start_replay
from runtime.aicpu.state import Aicpu
from runtime.board import (
    DISCARD,
    HOST_ACCESS,
    NO_KERNEL,
    RENEW,
    RENEW_FILLED,
    RENEW_UNWRITTEN,
    REPLAY,
    Board,
    Recording,
    Submission,
)
from runtime.native.functions import native
from runtime.native.pointers import address_of, at, words_at
from runtime.native.submissions import make_unwritten, scalars_of, tensors_of
from runtime.native.waiting import ring


@native
def run_settled(cpu: Aicpu) -> None:
    """Finishing one node may settle others, so they pass through a queue instead of recursing."""
    board = cpu.board
    while cpu.settled.first:
        node = cpu.settled.first
        leave_queue(node)
        submission = node.submission
        command = submission.callable if submission else NO_KERNEL
        if command == REPLAY and not node.issued:
            node.issued = True
            start_replay(cpu, node)  # its last node settles this one again
            continue
        if command == HOST_ACCESS:
            before_host_access(cpu, node)
            if submission.scalar_count:
                board.found_mark = mark_on_inputs(cpu, submission)
            retire(cpu)  # first, as the host then shows what retired tasks have printed
            board.grants[submission.id % board.task_window].through = submission.id + 1
            ring(board.host_bell)
        elif command == RENEW:
            _renew(board, submission)
        elif command == DISCARD:
            offset = board.buffers[tensors_of(submission)[0].buffer].offset
            discard_graph(cpu, at(Recording, address_of(board) + offset))
        finish(cpu, node)


@native
def _renew(board: Board, submission: Submission) -> None:
    buffer = board.buffers[tensors_of(submission)[0].buffer]
    contents, pattern = scalars_of(submission)[0], scalars_of(submission)[1]
    if contents == RENEW_FILLED:
        words = words_at(address_of(board) + buffer.offset)
        for index in range(((buffer.elements << buffer.item_shift) + 7) // 8):
            words[index] = pattern
    make_unwritten(board, buffer, contents == RENEW_UNWRITTEN)
