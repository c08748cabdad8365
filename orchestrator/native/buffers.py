"""Built-ins for what the host does to the board for every tensor. Each is bound to a state."""

from orchestrator.native import cpython as py
from orchestrator.native.layouts import LaunchState
from runtime.board import BUFFER_INDEX_BITS
from runtime.native.functions import export, native
from runtime.native.pointers import at
from runtime.native.submissions import make_unwritten
from runtime.records import I64, Array


@export
def describe_buffer(state_address: int, call: Array[I64], count: int) -> int:
    """`describe_buffer(key, offset, layout.described)`: a new buffer, all written."""
    state, key = _state(state_address), py.PyLong_AsLong(call[0])
    buffer = state.board.buffers[key & (1 << BUFFER_INDEX_BITS) - 1]
    buffer.key, buffer.offset = key, py.PyLong_AsLong(call[1])
    buffer.elements, buffer.pitch = _number_in(call[2], 0), _number_in(call[2], 1)
    buffer.dtype, buffer.item_shift = _number_in(call[2], 2), _number_in(call[2], 3)
    buffer.tracked = buffer.marked = buffer.peer_count = 0
    return py.new_reference(state.none)


@export
def renew_buffer(state_address: int, call: Array[I64], count: int) -> int:
    """`renew_buffer(key)`: the buffer that the key names takes it, and has nothing written."""
    state, key = _state(state_address), py.PyLong_AsLong(call[0])
    buffer = state.board.buffers[key & (1 << BUFFER_INDEX_BITS) - 1]
    buffer.key = key
    make_unwritten(state.board, buffer, state.board.watched_bytes != 0)
    return py.new_reference(state.none)


@export
def revoke_buffers(state_address: int, call: Array[I64], count: int) -> int:
    """`revoke_buffers(blocks)`: their tensors may no longer be used.

    The checks still tell such a buffer from others by its key.
    """
    state = _state(state_address)
    for index in range(py.PySequence_Size(call[0])):
        block = py.borrowed(py.PySequence_GetItem(call[0], index))
        buffer = state.board.buffers[_number_in(block, 0)]
        buffer.key = -abs(buffer.key)
    return py.new_reference(state.none)


@export
def read_retired(state_address: int, call: Array[I64], count: int) -> int:
    return py.PyLong_FromLongLong(_state(state_address).board.retired)


@native
def _state(address: int) -> LaunchState:
    return at(LaunchState, py.PyLong_AsLong(address))


@native
def _number_in(numbers: int, index: int) -> int:
    return py.PyLong_AsLong(py.PyTuple_GetItem(numbers, index))
