"""Tables kept as a numpy array for each column, since a run may have a great many rows."""

import ctypes
import functools
from typing import Any

import numpy as np

from orchestrator.native_code import native_code
from runtime.machine_code import LoadedObject


def distinct(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows by first appearance. Returns the numbers, and the first rows."""
    order = np.lexsort(columns)
    is_new = np.zeros(len(order), bool)
    is_new[:1] = True
    for column in columns:
        ordered = column[order]
        is_new[1:] |= ordered[1:] != ordered[:-1]
    firsts = order[is_new]
    numbers = np.empty(len(order), np.int64)
    numbers[order] = firsts.argsort().argsort()[np.cumsum(is_new) - 1]
    return numbers, np.sort(firsts)


def gather(records: np.ndarray, offsets: np.ndarray, layout: Any) -> np.ndarray:
    size = ctypes.sizeof(layout)
    at_every_byte = np.ndarray((len(records) - size + 1, size), np.uint8, records, 0, (1, 1))
    gathered: np.ndarray = at_every_byte[offsets].view(np.dtype(layout)).ravel()
    return gathered


@functools.cache
def _aicpu_code() -> LoadedObject:
    return LoadedObject(native_code().aicpu)


def call_native(function: str, *records: ctypes.Structure) -> None:
    """Run a function of the AICPU's code in this process."""
    _aicpu_code().function(function, len(records))(*map(ctypes.addressof, records))
