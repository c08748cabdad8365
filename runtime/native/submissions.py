"""Finding the parts of a submission, and the memory that they name."""

from runtime.board import (
    BUFFER_INDEX_BITS,
    Binding,
    Board,
    Buffer,
    LaunchShape,
    Move,
    Submission,
    TensorArgument,
)
from runtime.native.functions import native
from runtime.native.pointers import address_of, array_at, at, size_of, words_at
from runtime.native.system import memset
from runtime.records import I64, Array
from runtime.shadow_states import UNWRITTEN


@native
def tensors_of(submission: Submission) -> Array[TensorArgument]:
    return array_at(TensorArgument, address_of(submission) + size_of(Submission))


@native
def scalars_of(submission: Submission) -> Array[I64]:
    return words_at(address_of(tensors_of(submission)[submission.tensor_count]))


@native
def shape_of(submission: Submission) -> LaunchShape:
    return at(LaunchShape, address_of(scalars_of(submission)) + 8 * submission.scalar_count)


@native
def after_of(submission: Submission) -> Array[I64]:
    return words_at(address_of(shape_of(submission)) + size_of(LaunchShape) * submission.has_shape)


@native
def binding_of(board: Board, replay: Submission) -> Binding:
    return at(Binding, address_of(board) + scalars_of(replay)[0])


@native
def slots_of(binding: Binding) -> Array[TensorArgument]:
    return array_at(TensorArgument, address_of(binding) + size_of(Binding))


@native
def bind_arguments(board: Board, recording: int, binding: Binding) -> None:
    """Move the arguments of the recording at this address to where the binding says."""
    moves = array_at(Move, address_of(board) + binding.moves)
    for index in range(binding.move_count):
        move = moves[index]
        slot = slots_of(binding)[move.slot]
        argument = at(TensorArgument, recording + move.argument)
        argument.buffer, argument.origin = slot.buffer, slot.origin + move.distance


@native
def shadow_of(board: Board, buffer: Buffer) -> int:
    return address_of(board) + buffer.offset + board.shadow_distance


@native
def make_unwritten(board: Board, buffer: Buffer, is_checked: bool) -> None:
    if is_checked:
        memset(shadow_of(board, buffer), UNWRITTEN, buffer.elements)
    buffer.marked, buffer.tracked, buffer.unwritten = False, is_checked, buffer.elements


@native
def serial_of(buffer: Buffer) -> int:
    """Tells a buffer from those that had its memory or its index before."""
    if buffer.peer_count:
        return buffer.window_serial
    return abs(buffer.key) >> BUFFER_INDEX_BITS & 0xFFFFFFFF


@native
def span_of(buffer: Buffer) -> int:
    """The bytes of a buffer, or of every rank's part of a window."""
    return buffer.peer_count * buffer.peer_stride or buffer.elements << buffer.item_shift


@native
def is_covered(board: Board, buffer: Buffer) -> bool:
    """Whether the planes of `runtime.races` reach as far as this buffer."""
    offset = buffer.offset
    if buffer.peer_count:
        offset -= board.leader_offset + buffer.peer_rank * buffer.peer_stride
    return offset + span_of(buffer) - size_of(Board) <= board.watched_bytes
