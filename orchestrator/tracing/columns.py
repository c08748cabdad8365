"""Tables kept as a numpy array for each column, since a run may have a great many rows."""

import ctypes
import functools
from typing import Any

import numpy as np

from orchestrator.host_code import host_code
from orchestrator.native.fields import Field
from orchestrator.native_code import native_code
from runtime.machine_code import LoadedObject

_LINKING_BYTES = 8 << 20


def distinct(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows by first appearance. Returns the numbers, and the first rows."""
    (count,) = set(map(len, columns))
    values = [np.ascontiguousarray(column, np.int64) for column in columns]
    fields = (Field * len(values))(*(Field(values=each.ctypes.data) for each in values))
    shift = count.bit_length() + 1
    table = np.zeros(1 << shift, np.int32)
    numbers, firsts = np.empty(count, np.int64), np.empty(count, np.int64)
    found = host_code().function("number_rows", 7)(
        *(ctypes.addressof(fields), len(fields), count, table.ctypes.data, shift),
        *(numbers.ctypes.data, firsts.ctypes.data),
    )
    return numbers, firsts[:found]


def gather(records: np.ndarray, offsets: np.ndarray, layout: Any) -> np.ndarray:
    size = ctypes.sizeof(layout)
    at_every_byte = np.ndarray((len(records) - size + 1, size), np.uint8, records, 0, (1, 1))
    gathered: np.ndarray = at_every_byte[offsets].view(np.dtype(layout)).ravel()
    return gathered


@functools.cache
def _aicpu_code() -> LoadedObject:
    np.empty(_LINKING_BYTES, np.uint8)  # which raises MemoryError where LLVM would abort
    return LoadedObject(native_code().aicpu)


def call_native(function: str, *records: ctypes.Structure) -> None:
    """Run a function of the AICPU's code in this process. Each returns 0 for lack of memory."""
    if not _aicpu_code().function(function, len(records))(*map(ctypes.addressof, records)):
        raise MemoryError
