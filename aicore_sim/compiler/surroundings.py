"""What a kernel takes from the Python program around it: its text, and constants."""

import ast
import builtins
import functools
import math
import types
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.compiled import Capture
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.element_types import BY_NAME
from aicore_sim.compiler.hints import instead_of
from aicore_sim.lang.definitions import Definition

_LIBRARIES = ("aicore_sim", "numpy", "ml_dtypes", "math", "builtins")
_MUTABLE = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_PURE_BUILTINS = (abs, bool, divmod, float, int, len, max, min, pow, round, str, sum, tuple)


@functools.lru_cache(maxsize=16)
def _functions_by_line(text: str) -> dict[int, ast.FunctionDef]:
    found = {}
    statements: list[Any] = list(ast.parse(text).body)
    for node in statements:  # `ast.walk` would visit every expression too
        if isinstance(node, ast.FunctionDef):
            found[node.lineno] = node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            statements += getattr(node, field, ())
    return found


def syntax_tree(definition: Definition) -> ast.FunctionDef:
    try:
        tree = _functions_by_line("".join(definition.file_lines)).get(definition.source.line)
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or tree.name != definition.function.__code__.co_name:
        raise definition.error(
            "cannot find its source. A kernel is compiled from its text, so write it with a "
            "plain `def`, in a file or a notebook cell. `%%time` and `%%timeit` hide a cell's text."
        )
    return tree


def is_pure(function: Any) -> bool:
    """Whether a call with constant arguments may be made while compiling."""
    if isinstance(function, np.ufunc) or getattr(function, "__self__", None) is math:
        return True
    from_library = _library_of(function) in _LIBRARIES
    named = getattr(function, "__name__", None) in ("dtype", "finfo", "iinfo")
    return (from_library and named) or any(function is known for known in _PURE_BUILTINS)


def _library_of(x: Any) -> str:
    name = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0]


class Surroundings:
    """Reads constants, and remembers where from, so that a change to one can be noticed."""

    def __init__(self, builder: Builder) -> None:
        self._b = builder
        self.captures: dict[tuple[int, str], Capture] = {}

    def name(self, function: types.FunctionType, name: str) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            if name in cells:
                return self._captured(cells[name], "cell_contents", cells[name].cell_contents, name)
            if name in function.__globals__:
                return self._captured(function.__globals__, name, function.__globals__[name], name)
            return getattr(builtins, name)
        except (AttributeError, ValueError):
            raise self._b.error(f"`{name}` is not defined.") from None

    def attribute(self, holder: Any, name: str) -> Any:
        try:
            value = getattr(holder, name)
        except Exception as error:
            cause = f"there is no `pl.{name}`.{instead_of(name)}" if holder is pl else error
            raise self._b.error(f"cannot read `.{name}` of {describe(holder)}: {cause}") from None
        owner = holder if isinstance(holder, types.ModuleType | type) else type(holder)
        if isinstance(holder, tuple) or _library_of(owner) in _LIBRARIES:
            return self.constant(value, name)
        return self._captured(holder, name, value, name)

    def _captured(self, holder: Any, key: str, value: Any, name: str) -> Any:
        fixed = isinstance(value, types.ModuleType) and _library_of(value) in _LIBRARIES
        if not fixed:
            self.captures[id(holder), key] = Capture(holder, key, value)
            self._b.constant_names[id(value)] = name
        return self.constant(value, name)

    def constant(self, value: Any, name: str) -> Any:
        """A Python object as the compiler holds it. numpy's scalars keep their types."""
        if isinstance(value, _MUTABLE):
            raise self._b.error(
                f"`{name}` is a {type(value).__name__}, which could change after the kernel is "
                "compiled. Use a tuple or a number, or pass a tensor."
            )
        if isinstance(value, tuple):
            items = [self.constant(item, name) for item in value]
            return getattr(value, "_make", tuple)(items)
        if isinstance(value, np.generic):
            dtype = BY_NAME.get(value.dtype.name)
            if dtype is None or value.dtype.kind == "b":
                return value.item()
            return ir.Value(dtype, constant=float(value.item()) if dtype.is_float else value.item())
        return value
