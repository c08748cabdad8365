"""Comparing a device's results with expected values."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from orchestrator.call_site import caller, source_of
from orchestrator.tensor import Tensor
from orchestrator.transfer import as_array
from runtime.errors import RingsideError, SourceLine, invalid_args

_CHUNK = 1 << 16  # elements compared at a time, so that float64 copies stay in the CPU's cache


class MismatchError(RingsideError, AssertionError):
    """A result differs from what was expected."""


class Comparison(NamedTuple):
    source: SourceLine
    elements: int
    max_diff: float
    errors: int


_listeners: list[list[Comparison]] = []


@contextlib.contextmanager
def recorded_comparisons() -> Iterator[list[Comparison]]:
    """Collects every `assert_close` of the block, passed or failed."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@contextlib.contextmanager
def expect_error(kind: str, mistake: str) -> Iterator[None]:
    """Require the block to fail with this kind of error, and print it under the mistake's name."""
    try:
        yield
    except RingsideError as error:
        if error.kind != kind:
            raise
        print(f"{mistake}:\n{error}\n")
    else:
        raise MismatchError("mismatch", f"{mistake}: `{kind}` was expected, but nothing failed.")


def assert_close(
    tensor: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Require `|actual - expected| <= atol + rtol * |expected|` of every element.

    Each tolerance defaults to 1e-5, or to 0 if the tensor holds integers. NaN matches only NaN, and
    an infinity only itself. `expected` has the tensor's shape, or is one number.
    """
    __tracebackhide__ = True
    site = caller()
    actual, wanted = (
        value._allocation.transfers.read(value, site) if type(value) is Tensor else _real(value)
        for value in (tensor, expected)
    )
    where = source_of(site)
    if wanted.ndim and wanted.shape != actual.shape:
        raise MismatchError(
            "mismatch",
            f"the result has shape {actual.shape}, but {wanted.shape} was expected.\n"
            + where.quoted("compared at"),
        )
    default = 0.0 if actual.dtype.kind in "iub" else 1e-5
    rtol, atol = default if rtol is None else rtol, default if atol is None else atol
    wanted = np.broadcast_to(wanted, actual.shape)
    flat_actual, flat_wanted = actual.reshape(-1), wanted.reshape(-1)
    max_diff, errors, first = 0.0, 0, None
    for start in range(0, actual.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        diff, wrong = _compare(flat_actual[chunk], flat_wanted[chunk], rtol, atol)
        max_diff = float(np.maximum(max_diff, diff))
        errors += int(np.count_nonzero(wrong))
        if first is None and errors:
            first = start + int(wrong.argmax())
    for listener in _listeners:
        listener.append(Comparison(where, actual.size, max_diff, errors))
    if first is not None:
        index = [int(part) for part in np.unravel_index(first, actual.shape)]
        raise MismatchError(
            "mismatch",
            f"{errors:,} of {actual.size:,} elements differ (max diff {max_diff:.6g}, "
            f"rtol {rtol:g}, atol {atol:g}). The first is {index}: {flat_actual[first]}, where "
            f"{flat_wanted[first]} was expected.\n" + where.quoted("compared at"),
        )


def _real(value: Any) -> np.ndarray:
    """None would compare as NaN, and a complex number as its real part."""
    array = as_array(value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise invalid_args(f"only real numbers can be compared, not {array.dtype} values")
    return array


def _compare(
    actual: np.ndarray, wanted: np.ndarray, rtol: float, atol: float
) -> tuple[float, np.ndarray]:
    """The largest difference, and which elements are wrong."""
    got, want = actual.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        diff = np.where(same, 0.0, np.abs(got - want))
        close = same | (np.isfinite(diff) & (diff <= atol + rtol * np.abs(want)))
    # float64 cannot tell all 64-bit integers apart.
    exact = rtol == atol == 0 and actual.dtype.kind in "iub" and wanted.dtype.kind in "iub"
    return diff.max(), actual != wanted if exact else ~close
