"""The host's native functions, as CPython built-ins. One costs 20 ns to call; ctypes takes 300."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from orchestrator.native_code import native_code
from runtime.machine_code import LoadedObject

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_definitions: dict[str, _MethodDefinition] = {}  # a built-in points at its own for ever


@functools.cache
def host_code() -> LoadedObject:
    return LoadedObject(native_code().host)


def builtin(name: str, address: int) -> Callable[..., Any]:
    """The export gets the address as a Python int, an array of its arguments, and their count."""
    made = _MethodDefinition(name.encode(), host_code().address(name), _METH_FASTCALL, None)
    definition = _definitions.setdefault(name, made)
    function: Callable[..., Any] = _new_builtin(ctypes.addressof(definition), address, None)
    return function
