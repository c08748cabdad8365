"""Decorators for functions that native code can call. Their annotations are their signatures.

Each call is a plain call of a symbol, and each function is compiled alone, so functions may come
in any order. The builder links them and inlines afterwards, which is several times quicker than
numba's way of optimising every callee again inside every caller.

An `int` has 64 bits and wraps round. Dividing by zero gives zero, and a shift by 64 or more is
undefined. Whatever would raise an exception ends the process with SIGILL or SIGTRAP.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin

from runtime.native.pointers import type_of
from runtime.records import parse_annotation

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN_TYPES = {None: types.none, int: types.int64, bool: types.boolean, float: types.float64}


class Function(NamedTuple):
    python: Any
    symbol: str
    signature: Any
    exported: bool = False
    may_inline: bool = True
    assembly: dict[str, str] | None = None


DEFINED: list[Function] = []
EXTERNAL_SYMBOLS: set[str] = set()


def native(function: F) -> F:
    """Compile this function with numba."""
    DEFINED.append(_declare(function, f"{function.__module__}.{function.__name__}"))
    return function


def apart(function: F) -> F:
    """`native`, but never inlined: the rare path of a caller that has to stay short."""
    native(function)
    DEFINED[-1] = DEFINED[-1]._replace(may_inline=False)
    return function


def export(function: F) -> F:
    """Compile this function, and let Python and kernels call it by its name."""
    DEFINED.append(_declare(function, function.__name__)._replace(exported=True))
    return function


def external(function: F) -> F:
    """Declare a function of the C library or of CPython."""
    EXTERNAL_SYMBOLS.add(_declare(function, function.__name__).symbol)
    return function


def assembly(**by_architecture: str) -> Callable[[F], F]:
    """Give a function's whole body in assembly, with no prologue added."""

    def define(function: F) -> F:
        DEFINED.append(_declare(function, function.__name__)._replace(assembly=by_architecture))
        return function

    return define


def c_type(context: Any, signature: Any) -> ir.FunctionType:
    returns = signature.return_type
    return ir.FunctionType(
        ir.VoidType() if returns == types.none else context.get_value_type(returns),
        [context.get_value_type(argument) for argument in signature.args],
    )


def _declare(function: Any, symbol: str) -> Function:
    described = inspect.signature(function)
    arguments = [_numba_type(parameter.annotation) for parameter in described.parameters.values()]
    signature = _numba_type(described.return_annotation)(*arguments)
    infer_global(function, types.Function(make_concrete_template(symbol, function, [signature])))

    @lower_builtin(function, *arguments)
    def call(context: Any, builder: Any, _: Any, args: Any) -> Any:
        callee = cgutils.get_or_insert_function(builder.module, c_type(context, signature), symbol)
        result = builder.call(callee, args)
        return None if signature.return_type == types.none else result

    return Function(function, symbol, signature)


def _numba_type(annotation: Any) -> Any:
    if annotation in _PLAIN_TYPES:
        return _PLAIN_TYPES[annotation]
    target, _ = parse_annotation(annotation)
    # An `I32` in a signature is C's `int`, whose upper bits are undefined.
    return types.int32 if getattr(target, "_type_", None) == "i" else type_of(target)
