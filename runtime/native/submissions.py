"""Finding the parts of a submission, and the memory that they name."""

from runtime.board import Board, Buffer, LaunchShape, Submission, TensorArgument
from runtime.native.functions import native
from runtime.native.pointers import address_of, array_at, at, size_of, words_at
from runtime.records import I64, Array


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
def shadow_of(board: Board, buffer: Buffer) -> int:
    return address_of(board) + buffer.offset + board.shadow_distance
