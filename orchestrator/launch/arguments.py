"""Checks a submit that native code declined, and puts its arguments in the form that it accepts."""

import contextlib
import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from aicore_sim.compiled import TENSOR_KINDS, Parameter, TensorSpec
from aicore_sim.lang import Kernel
from orchestrator.call_site import source_of
from orchestrator.connection import Connection
from orchestrator.tensor import Tensor
from runtime.errors import UsageError, invalid_args
from runtime.limits import MAX_BLOCKS, MAX_THREADS

# Converting these runs no Python code, so native code may do it.
INT_TYPES = {int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
FLOAT_TYPES = {float, np.float16, np.float32, np.float64, *INT_TYPES}


def check_tensor(connection: Connection, tensor: Tensor, role: str) -> None:
    allocation = tensor._allocation
    home = allocation.transfers.connection
    if home is not connection:
        if home.state.open and (home.leader or home) is (connection.leader or connection):
            raise invalid_args(
                f"{role} belongs to another device, rank {home.rank}. Pass rank {connection.rank} "
                f"its own tensor, such as `window[{connection.rank}]`; a kernel reaches other "
                "ranks with `pl.peer`.\n" + source_of(allocation.site).quoted("made at")
            )
        state = "another" if home.state.open else "a closed"
        raise invalid_args(
            f"{role} belongs to {state} device. Copy it across with `dev.tensor(t.numpy())` while "
            "its own device is open.\n" + source_of(allocation.site).quoted("made at")
        )
    if allocation.scope and allocation.scope.ended:
        assert allocation.scope.site
        raise UsageError(
            "use-after-scope",
            f"{role} is a temporary whose scope has ended, so its memory may have a new owner. "
            "Allocate it in an outer scope, or with `dev.empty`.\n"
            f"{source_of(allocation.site).quoted('allocated at')}\n"
            f"{source_of(allocation.scope.site).quoted('in the scope opened at')}",
        )


def checked_arguments(connection: Connection, kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    parameters, defaults = kernel.parameters_for(len(args)), kernel.defaults
    missing = len(parameters) - len(args)
    if not 0 <= missing <= len(defaults):
        names = ", ".join(parameter.name for parameter in parameters)
        raise invalid_args(
            f"kernel `{kernel.name}` takes {len(parameters)} arguments ({names}), not {len(args)}"
        )
    values = [*args, *defaults[len(defaults) - missing :]]
    return [
        _checked(connection, kernel, parameter, value)
        for parameter, value in zip(parameters, values, strict=True)
    ]


def _checked(connection: Connection, kernel: Kernel, parameter: Parameter, value: Any) -> Any:
    role = f"argument `{parameter.name}` of kernel `{kernel.name}`"
    if parameter.kind in TENSOR_KINDS:
        if type(value) is not Tensor:
            hint = "; copy it to GM with `dev.tensor`" * isinstance(value, np.ndarray)
            raise invalid_args(f"{role} must be a Tensor, not {_described(value)}{hint}")
        check_tensor(connection, value, role)
        return value
    if parameter.kind == "const":
        return value
    if parameter.kind == "bool":
        if not isinstance(value, bool | np.bool_):
            raise invalid_args(f"{role} must be True or False, not {_described(value)}")
        return bool(value)
    if parameter.kind == "number" and isinstance(value, np.bool_):
        return int(value)
    if parameter.kind == "int" or (
        parameter.kind == "number" and isinstance(value, numbers.Integral)
    ):
        if not isinstance(value, numbers.Integral) or not -(1 << 63) <= int(value) < 1 << 63:
            raise invalid_args(f"{role} must be an int that fits 64 bits, not {_described(value)}")
        return int(value)
    # ml_dtypes' floats are not registered as real numbers, and their dtype's kind is "V" or "f".
    if isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and value.dtype.kind in "Vf"
    ):
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            return float(value)
    raise invalid_args(f"{role} must be a {parameter.kind}, not {_described(value)}")


def specs_of(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """The arguments as the compiler takes them."""
    return [
        TensorSpec(value.dtype, value.shape or (1,))
        if parameter.kind in TENSOR_KINDS
        else (value if parameter.kind == "const" else None)
        for parameter, value in zip(kernel.parameters_for(len(args)), args, strict=True)
    ]


def check_predicate(connection: Connection, when: Any) -> None:
    if type(when) is not Tensor or when.size != 1:
        found = f"shape {when.shape}" if type(when) is Tensor else _described(when)
        raise invalid_args(f"`when` must be a tensor of one element, not {found}")
    check_tensor(connection, when, "`when`")


def checked_shape(kernel: Any, blocks: Any, threads: Any) -> tuple[Any, Any]:
    """Two tuples of extents for a SIMT kernel; for any other, a number of blocks and None."""
    if isinstance(kernel, Kernel) and kernel.is_simt:
        if threads is None:
            raise invalid_args(f"`{kernel.name}` is a SIMT kernel, so it needs `threads=`")
        return _extents(blocks, "blocks", MAX_BLOCKS), _extents(threads, "threads", MAX_THREADS)
    if threads is not None:
        raise invalid_args("`threads` is only for a kernel that is marked `@pl.simt`")
    return _count(blocks, "`blocks`", MAX_BLOCKS), None


def _extents(value: Any, name: str, most: int) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return (_count(value, f"`{name}`", most),)
    if not 1 <= len(value) <= 3:
        raise invalid_args(f"`{name}` takes one to three extents, not {len(value)}")
    extents = tuple(_count(item, f"each extent of `{name}`", most) for item in value)
    if (total := math.prod(extents)) > most:
        raise invalid_args(f"`{name}={extents}` makes {total:,} {name}; the limit is {most:,}")
    return extents


def _count(value: Any, role: str, most: int) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not 1 <= value <= most:
        kind = "" if whole else "an int "
        raise invalid_args(f"{role} must be {kind}from 1 to {most:,}, not {_described(value)}")
    return int(value)


def _described(value: Any) -> str:
    small = isinstance(value, float | str | None) or (isinstance(value, int) and abs(value) < 1e40)
    return reprlib.repr(value) if small else f"this {type(value).__name__}"
