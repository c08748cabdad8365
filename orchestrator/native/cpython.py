"""The parts of CPython's and numpy's C interfaces that `enqueue` uses."""

from orchestrator.native.layouts import Object
from runtime.native.functions import external, native
from runtime.native.pointers import at
from runtime.records import I32, I64, Array, Record, record


@record
class ObjectHead(Record):
    references: I64
    type: Object


@record
class FloatObject(Record):
    references: I64
    type: Object
    bits: I64


@record
class NumpyArray(Record):
    """The start of `PyArrayObject`."""

    references: I64
    type: Object
    data: I64
    rank: I32
    shape: Array[I64]
    strides: Array[I64]


@native
def type_of(value: int) -> int:
    return at(ObjectHead, value).type


@native
def new_reference(value: int) -> int:
    Py_IncRef(value)
    return value


@native
def borrowed(value: int) -> int:
    """Drop a new reference to an object that something else is known to keep alive."""
    Py_DecRef(value)
    return value


@external
def Py_IncRef(value: int) -> None: ...
@external
def Py_DecRef(value: int) -> None: ...
@external
def PyErr_Occurred() -> int: ...
@external
def PyErr_Clear() -> None: ...
@external
def PyLong_AsLong(value: int) -> int: ...  # 64 bits here, and quicker than `PyLong_AsLongLong`
@external
def PyLong_FromLongLong(value: int) -> int: ...
@external
def PyFloat_AsDouble(value: int) -> float: ...
@external
def PyTuple_Size(value: int) -> int: ...
@external
def PyTuple_GetItem(value: int, index: int) -> int: ...
@external
def PySequence_Size(value: int) -> int: ...
@external
def PySequence_GetItem(value: int, index: int) -> int: ...
@external
def PyDict_GetItemWithError(dictionary: int, key: int) -> int: ...
@external
def PyDict_SetItem(dictionary: int, key: int, value: int) -> I32: ...
@external
def PySet_Contains(members: int, value: int) -> I32: ...
@external
def PyObject_GetAttr(value: int, name: int) -> int: ...
@external
def PyObject_RichCompareBool(left: int, right: int, comparison: int) -> I32: ...
@external
def PyObject_CallOneArg(function: int, argument: int) -> int: ...
@external
def PyContextVar_Get(variable: int, default: int, result: int) -> I32: ...
@external
def PyFrame_GetCode(frame: int) -> int: ...
@external
def PyFrame_GetLasti(frame: int) -> I32: ...
@external
def PyObject_Hash(value: int) -> int: ...
@external
def PyWeakref_NewRef(value: int, callback: int) -> int: ...
