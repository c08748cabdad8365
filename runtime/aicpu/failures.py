"""What a failed task leaves behind.

Its outputs get a mark in their shadow bytes. A task that would read a marked element is cancelled
and passes the mark on; a store replaces it. So the damage is exactly what running the tasks one
by one would have done, whatever the timing, and it outlasts the tensormap's entries.
"""

from runtime.aicpu.regions import describe, run_count, run_start
from runtime.aicpu.state import MARK_PAGE_TASKS, Aicpu, MarkPage, Node, Region
from runtime.board import (
    FAILURE_SLOTS,
    READS,
    WRITES,
    Failure,
    Fault,
    Submission,
    TensorArgument,
)
from runtime.native.functions import native
from runtime.native.pointers import (
    NULL,
    address_of,
    at,
    bytes_at,
    copy_record,
    on_stack,
    size_of,
    uint32s_at,
)
from runtime.native.submissions import shadow_of, tensors_of
from runtime.native.system import allocate, free, memset
from runtime.shadow_states import FIRST_FAILURE_MARK, WIDE_MARK, WRITTEN


@native
def note_fault(node: Node, core: int, fault: Fault) -> None:
    """Keep the fault of the task's lowest block, so that the message is the same on every run."""
    if not node.failure:
        node.failure = at(Failure, allocate(size_of(Failure)))
    elif node.failure.fault.block <= fault.block:
        return
    failure, submission = node.failure, node.submission
    failure.task, failure.callable = node.task, submission.callable
    failure.site_code, failure.site_instruction = submission.site_code, submission.site_instruction
    failure.blocks, failure.core = submission.blocks, core
    if node.graph:
        replay = node.graph.replay.submission
        failure.replay_code, failure.replay_instruction = replay.site_code, replay.site_instruction
    copy_record(failure.fault, fault)


@native
def publish_failure(cpu: Aicpu, node: Node) -> None:
    node.mark = publish(cpu, node.failure)
    free(address_of(node.failure))
    node.failure = NULL


@native
def publish(cpu: Aicpu, failure: Failure) -> int:
    """Tell the host. Returns the failure's mark."""
    board = cpu.board
    number = board.failure_count
    copy_record(board.failures[number % FAILURE_SLOTS], failure)
    board.failure_count = number + 1
    return FIRST_FAILURE_MARK + number


@native
def mark_tensor(cpu: Aicpu, tensor: TensorArgument, mark: int) -> None:
    board, region = cpu.board, on_stack(Region)
    if describe(region, tensor):
        buffer = board.buffers[tensor.buffer]
        shadow = shadow_of(board, buffer)
        if not (buffer.tracked or buffer.marked):
            memset(shadow, WRITTEN, buffer.elements)
        wide = cpu.wide_marks[tensor.buffer]
        if mark >= WIDE_MARK and wide.elements != buffer.elements:
            free(address_of(wide.marks))  # of an earlier buffer with this index
            wide.elements, wide.marks = buffer.elements, uint32s_at(allocate(4 * buffer.elements))
        for run in range(run_count(region)):
            start = run_start(region, run)
            memset(shadow + start, min(mark, WIDE_MARK), region.width)
            for element in range(start, start + region.width if mark >= WIDE_MARK else 0):
                wide.marks[element] = mark
        buffer.marked = True


@native
def mark_of_element(cpu: Aicpu, buffer: int, element: int) -> int:
    """Or the element's other state, if it is not lost."""
    state = bytes_at(shadow_of(cpu.board, cpu.board.buffers[buffer]))[element]
    return cpu.wide_marks[buffer].marks[element] if state == WIDE_MARK else state


@native
def leave_marks(cpu: Aicpu, node: Node) -> None:
    submission = node.submission
    for index in range(submission.tensor_count):
        tensor = tensors_of(submission)[index]
        if tensor.access & WRITES:
            mark_tensor(cpu, tensor, node.mark)
    page = _page_of(cpu, node.task)
    if not page:
        page = at(MarkPage, allocate(size_of(MarkPage)))
        page.number = node.task // MARK_PAGE_TASKS
        page.next, cpu.mark_pages = cpu.mark_pages, page
    page.marks[node.task % MARK_PAGE_TASKS] = node.mark
    if node.graph:
        node.graph.replay.mark = node.mark


@native
def mark_of_task(cpu: Aicpu, task: int) -> int:
    """The failure mark of a task that is over, or 0."""
    page = _page_of(cpu, task)
    return page.marks[task % MARK_PAGE_TASKS] if page else 0


@native
def reads_marked_buffer(cpu: Aicpu, submission: Submission) -> bool:
    if cpu.board.failure_count:
        for index in range(submission.tensor_count):
            tensor = tensors_of(submission)[index]
            if tensor.access & READS and cpu.board.buffers[tensor.buffer].marked:
                return True
    return False


@native
def mark_on_inputs(cpu: Aicpu, submission: Submission) -> int:
    """A failure mark on an element that the task may read, or 0."""
    region = on_stack(Region)
    for index in range(submission.tensor_count):
        tensor = tensors_of(submission)[index]
        buffer = cpu.board.buffers[tensor.buffer]
        if tensor.access & READS and buffer.marked and describe(region, tensor):
            for run in range(run_count(region)):
                start = run_start(region, run)
                shadow, highest = bytes_at(shadow_of(cpu.board, buffer) + start), 0
                for element in range(region.width):
                    highest = max(highest, shadow[element])
                for element in range(start, start + region.width if highest == WIDE_MARK else 0):
                    highest = max(highest, mark_of_element(cpu, tensor.buffer, element))
                if highest >= FIRST_FAILURE_MARK:
                    return highest
    return 0


@native
def _page_of(cpu: Aicpu, task: int) -> MarkPage:
    page = cpu.mark_pages
    while page and page.number != task // MARK_PAGE_TASKS:
        page = page.next
    return page
