"""From a submission to a kernel's arguments, and the shadow's bookkeeping after the call."""

from aicore_sim.abi import TensorDescriptor
from aicore_sim.core.state import Core
from runtime.board import Board, Buffer, TensorArgument
from runtime.native.functions import native
from runtime.native.pointers import address_of, bytes_at, field_address
from runtime.native.submissions import scalars_of, shadow_of, tensors_of
from runtime.native.system import atomic_add, memchr
from runtime.shadow_states import UNWRITTEN

_NO_CREATOR = -1
_DEVICE_MEMORY = 1


@native
def gather_arguments(core: Core, block: int) -> None:
    submission = core.submission
    count = submission.tensor_count - submission.has_predicate
    for index in range(count):
        _describe(core.worker.board, core.tensors[index], tensors_of(submission)[index])
        core.args[index] = address_of(core.tensors[index])
    for index in range(submission.scalar_count):
        core.args[count + index] = scalars_of(submission)[index]
    core.local.block_index, core.local.block_count = block, submission.blocks


@native
def _describe(board: Board, descriptor: TensorDescriptor, tensor: TensorArgument) -> None:
    buffer = board.buffers[tensor.buffer]
    descriptor.address = address_of(board) + buffer.offset
    descriptor.buffer_bytes = buffer.elements << buffer.item_shift
    descriptor.creator, descriptor.address_space = _NO_CREATOR, _DEVICE_MEMORY
    descriptor.origin, descriptor.rank, descriptor.dtype = tensor.origin, tensor.rank, buffer.dtype
    extent, elements, contiguous = 1, 1, True
    for axis in range(tensor.rank - 1, -1, -1):
        size, stride = tensor.shape[axis], tensor.strides[axis]
        descriptor.shape[axis], descriptor.strides[axis] = size, stride
        extent += (size - 1) * stride
        contiguous &= size == 1 or stride == elements
        elements *= size
    descriptor.extent, descriptor.contiguous = extent, contiguous
    descriptor.peer_rank, descriptor.peer_count = buffer.peer_rank, buffer.peer_count
    descriptor.peer_stride = buffer.peer_stride
    descriptor.shadow = shadow_of(board, buffer) if buffer.tracked or buffer.marked else 0


@native
def count_new_writes(core: Core) -> None:
    """Stop tracking the buffers that are now wholly written."""
    board, submission = core.worker.board, core.submission
    for index in range(submission.tensor_count - submission.has_predicate):
        written = core.tensors[index].newly_written
        if written:
            core.tensors[index].newly_written = 0
            buffer = board.buffers[tensors_of(submission)[index].buffer]
            if atomic_add(field_address(buffer, "unwritten"), -written) <= written:
                _recount(board, buffer)


@native
def _recount(board: Board, buffer: Buffer) -> None:
    """The estimate runs low when two cores write the same element, so only a count is proof."""
    if not buffer.tracked:
        return
    shadow = bytes_at(shadow_of(board, buffer))
    if not memchr(address_of(shadow), UNWRITTEN, buffer.elements):
        buffer.tracked = False
        return
    unwritten = 0
    for element in range(buffer.elements):
        unwritten += shadow[element] == UNWRITTEN
    buffer.unwritten = unwritten
