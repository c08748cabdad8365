"""DLPack for the types that numpy's own does not carry: they travel as unsigned integers."""

import ctypes
from typing import Any

import numpy as np

from runtime.dtypes import as_dtype

CPU_DEVICE = (1, 0)
_UNSIGNED = 1
_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}


class _TensorHead(ctypes.Structure):
    """The start of an unversioned `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """Offers numpy a capsule that has already been made."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> object:
        return self._capsule


def _head(capsule: object) -> _TensorHead:
    return _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))


def from_dlpack(source: Any) -> np.ndarray:
    capsule = source.__dlpack__()
    name = _TYPE_NAMES.get(_head(capsule).type_code)
    if name:
        _head(capsule).type_code = _UNSIGNED
    array = np.from_dlpack(_Exported(capsule))  # type: ignore[arg-type]
    return array.view(as_dtype(name)) if name else array


def to_dlpack(array: np.ndarray) -> object:
    code = _TYPE_CODES.get(array.dtype.name)
    if code is None:
        return array.__dlpack__()
    capsule = array.view(f"u{array.itemsize}").__dlpack__()
    _head(capsule).type_code = code
    return capsule
