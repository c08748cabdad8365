"""The host's native code that finds which of a kernel's variants may suit a call."""

from orchestrator.native import cpython as py
from orchestrator.native.cpython import FloatObject, NumpyArray, borrowed, type_of
from orchestrator.native.layouts import ANY, CONST, TENSOR, Guard, LaunchState, Variant
from runtime.board import BUFFER_INDEX_BITS
from runtime.native.functions import export, native
from runtime.native.pointers import at
from runtime.records import I64, Array

_EQUAL = 2  # Py_EQ
_MIX = 0x4F1BBCDCBFA53E0B


@native
def first_group(state: LaunchState, kernel: int) -> Variant:
    """Null if it has none, or is no kernel. Python's error may then be set."""
    # While the dict holds this weak reference, asking for one gives that same object.
    key = py.new_reference(kernel) if kernel == state.none else py.PyWeakref_NewRef(kernel, 0)
    found = py.PyDict_GetItemWithError(state.variants, key) if key else 0
    py.Py_DecRef(key)
    return at(Variant, py.PyLong_AsLong(found) if found else 0)


@native
def first_candidate(state: LaunchState, group: Variant, args: int) -> Variant:
    if not group.by_fingerprint:
        return group
    key = py.PyLong_FromLongLong(_fingerprint(state, group, args))
    found = py.PyDict_GetItemWithError(group.by_fingerprint, key)
    py.Py_DecRef(key)
    return at(Variant, py.PyLong_AsLong(found) if found else 0)


@export
def fingerprint(state_address: int, call: Array[I64], count: int) -> int:
    """`fingerprint(variant_address, args)`"""
    state = at(LaunchState, py.PyLong_AsLong(state_address))
    variant = at(Variant, py.PyLong_AsLong(call[0]))
    return py.PyLong_FromLongLong(_fingerprint(state, variant, call[1]))


@native
def _fingerprint(state: LaunchState, variant: Variant, args: int) -> int:
    """A hash of what the variant looks at, so the same for all the calls that it accepts."""
    mixed, given = 0, py.PyTuple_Size(args)
    for index in range(variant.plain_capture_count):
        value = _current(state, variant, index)
        mixed = mixed * _MIX + _hash(state, value)
        py.Py_DecRef(value)
    for index in range(variant.guard_count):
        guard = variant.guards[index]
        value = py.PyTuple_GetItem(args, index) if index < given else guard.default
        if guard.kind == CONST:
            mixed = mixed * _MIX + _hash(state, value)
        elif guard.kind == TENSOR and index < given and type_of(value) == state.tensor_type:
            mixed = mixed * _MIX + _hash_of_tensor(state, guard, value)
    return mixed


@native
def _hash_of_tensor(state: LaunchState, guard: Guard, value: int) -> int:
    view = view_of(state, value)
    mixed = state.board.buffers[key_of(state, value) & (1 << BUFFER_INDEX_BITS) - 1].dtype
    for axis in range(max(view.rank, 1)):
        if guard.shape[axis] != ANY:
            mixed = mixed * _MIX + (view.shape[axis] if view.rank else 1)
    return mixed


@native
def key_of(state: LaunchState, tensor: int) -> int:
    return py.PyLong_AsLong(borrowed(py.PyObject_GetAttr(tensor, state.key_name)))


@native
def view_of(state: LaunchState, tensor: int) -> NumpyArray:
    return at(NumpyArray, borrowed(py.PyObject_GetAttr(tensor, state.view_name)))


@native
def captures_hold(state: LaunchState, variant: Variant) -> bool:
    for index in range(variant.capture_count):
        value = _current(state, variant, index)
        holds = same(state, value, variant.captures[index].value)
        py.Py_DecRef(value)
        if not holds:
            return False
    return True


@native
def _current(state: LaunchState, variant: Variant, index: int) -> int:
    """A new reference to what a captured name holds now, or null."""
    capture = variant.captures[index]
    if type_of(capture.holder) == state.dict_type:
        return py.new_reference(py.PyDict_GetItemWithError(capture.holder, capture.name))
    value = py.PyObject_GetAttr(capture.holder, capture.name)
    if not value:
        py.PyErr_Clear()
    return value


@native
def same(state: LaunchState, value: int, wanted: int) -> bool:
    if value == wanted:
        return True
    # Python's equality is too loose to mean the same code: 0.0 == -0.0, and (1,) == (1.0,).
    kind = type_of(wanted)
    if not value or type_of(value) != kind:
        return False
    if kind == state.float_type:
        return at(FloatObject, value).bits == at(FloatObject, wanted).bits
    if kind == state.tuple_type and py.PyTuple_Size(value) == py.PyTuple_Size(wanted):
        for index in range(py.PyTuple_Size(wanted)):
            if not same(state, py.PyTuple_GetItem(value, index), py.PyTuple_GetItem(wanted, index)):
                return False
        return True
    comparable = kind in (state.int_type, state.str_type)
    return comparable and py.PyObject_RichCompareBool(value, wanted, _EQUAL) == 1


@native
def _hash(state: LaunchState, value: int) -> int:
    """Equal for values that are the `same`."""
    kind = type_of(value) if value else 0
    if kind == state.float_type:
        return at(FloatObject, value).bits
    if kind == state.tuple_type:
        mixed = 0
        for index in range(py.PyTuple_Size(value)):
            mixed = mixed * _MIX + _hash(state, py.PyTuple_GetItem(value, index))
        return mixed
    return py.PyObject_Hash(value) if kind in (state.int_type, state.str_type) else value
