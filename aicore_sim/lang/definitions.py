"""`@pl.kernel` and `@pl.func`. They note the function; it is compiled when first submitted."""

import functools
import inspect
import linecache
import types
from collections.abc import Callable
from typing import Any, Literal, NoReturn, overload
from weakref import WeakKeyDictionary

from aicore_sim.compiled import TENSOR_KINDS, CoreType, Parameter, ParameterKind
from aicore_sim.lang.values import Const, In, InOut, Out, outside_kernel
from runtime.errors import CompileError, SourceLine, UsageError
from runtime.limits import MAX_SCALARS, MAX_TENSORS

Sync = Literal["auto", "manual"]

ANNOTATIONS: dict[str, tuple[Any, ParameterKind]] = {
    "In": (In, "in"),
    "Out": (Out, "out"),
    "InOut": (InOut, "inout"),
    "Const": (Const, "const"),
    "int": (int, "int"),
    "float": (float, "float"),
    "bool": (bool, "bool"),
}


class Definition:
    """A Python function whose text the compiler reads."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
            raise CompileError(
                "compile", f"a kernel or helper must be written with `def`, not be {function!r}"
            )
        self.__doc__ = function.__doc__
        code = function.__code__
        self.function = function
        self.name: str = function.__name__
        # Read now, since the file may be edited before the first submit.
        linecache.checkcache(code.co_filename)
        self.file_lines = linecache.getlines(code.co_filename, function.__globals__)
        def_lines = (
            number
            for number in range(code.co_firstlineno, len(self.file_lines) + 1)
            if self.file_lines[number - 1].lstrip().startswith(("def ", "async def "))
        )
        self.source = SourceLine(code.co_filename, next(def_lines, code.co_firstlineno))

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name} at {self.source}>"

    def error(self, problem: str, kind: str = "compile") -> CompileError:
        return CompileError(kind, f"`{self.name}`: {problem}\n{self.source.quoted('at')}")


class Func(Definition):
    """A helper that kernels and other helpers may call."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise outside_kernel(self.name)


class Kernel(Definition):
    """A function that `Device.submit` runs on a core."""

    is_simt = False
    is_native = False
    optional: tuple[Parameter, ...] = ()  # scalars that may follow the parameters

    def __init__(self, function: Callable[..., Any], core: CoreType, sync: Sync = "auto") -> None:
        super().__init__(function)
        if core not in ("aiv", "aic"):
            raise self.error(f'`core` must be "aiv" (vector) or "aic" (cube), not {core!r}.')
        if sync not in ("auto", "manual"):
            raise self.error(f'`sync` must be "auto" or "manual", not {sync!r}.')
        self.core = core
        self.sync = sync
        declared = inspect.signature(function, follow_wrapped=False).parameters.values()
        self.parameters = tuple(map(self._parameter, declared))
        self.defaults: tuple[Any, ...] = self.function.__defaults__ or ()
        for what, kinds, limit in (
            ("tensors", TENSOR_KINDS, MAX_TENSORS),
            ("run-time scalars", ("int", "float", "bool"), MAX_SCALARS),
        ):
            count = sum(parameter.kind in kinds for parameter in self.parameters)
            if count > limit:
                raise self.error(f"it takes {count} {what}, and a task has at most {limit}.")

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UsageError(
            "compile",
            f"the kernel `{self.name}` cannot be called from Python. "
            f"Run it with `dev.submit({self.name}, ...)`.",
        )

    def __getitem__(self, grid: Any) -> NoReturn:
        raise UsageError(
            "compile",
            f"a kernel is not launched as `{self.name}[...](...)`. Run it with "
            f"`dev.submit({self.name}, ..., blocks=n{', threads=m' * self.is_simt})`.",
        )

    @property
    def families(self) -> "WeakKeyDictionary[Any, Any]":
        """What each device has compiled of it. That lasts only while both do."""
        return vars(self).setdefault("_families", WeakKeyDictionary())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_families"}

    def parameters_for(self, count: int) -> tuple[Parameter, ...]:
        """The parameters of a submit that gives this many arguments."""
        return self.parameters + self.optional[: max(count - len(self.parameters), 0)]

    def _parameter(self, declared: inspect.Parameter) -> Parameter:
        name, annotation = declared.name, declared.annotation
        if declared.kind not in (declared.POSITIONAL_ONLY, declared.POSITIONAL_OR_KEYWORD):
            raise self.error(f"a kernel's parameters are plain and positional; `{name}` is not.")
        if isinstance(annotation, str):
            # Postponed annotations cannot be evaluated if `pl` was imported inside a function.
            last = annotation.strip("'\"").rpartition(".")[2]
            known = ANNOTATIONS.get(last)
            annotation = known[0] if known else self.function.__globals__.get(last)
        kind = next((kind for marker, kind in ANNOTATIONS.values() if marker is annotation), None)
        if kind is None:
            raise self.error(
                f"annotate `{name}` as pl.In, pl.Out, pl.InOut, pl.Const, int, float or bool."
            )
        if kind in TENSOR_KINDS and declared.default is not declared.empty:
            raise self.error(f"the tensor `{name}` cannot have a default.")
        return Parameter(name, kind)


@overload
def kernel(
    function: Callable[..., None], /, *, core: CoreType = "aiv", sync: Sync = "auto"
) -> Kernel: ...
@overload
def kernel(
    *, core: CoreType = "aiv", sync: Sync = "auto"
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Any = None, /, *, core: CoreType = "aiv", sync: Sync = "auto") -> Any:
    """Mark a tile kernel, for a vector core ("aiv") or a cube core ("aic").

    With `sync="manual"` its author orders the pipes and maintains the data cache, as on the chip.
    """
    if function is None:
        return functools.partial(Kernel, core=core, sync=sync)
    return Kernel(function, core, sync)


def simt(function: Callable[..., None], /) -> Kernel:
    """Mark a kernel that is written for one thread, and launched with `threads=`."""
    marked = Kernel(function, "aiv")
    marked.is_simt = True
    return marked


def func(function: Callable[..., Any], /) -> Func:
    """Mark a helper. It takes and returns any values of the language, and needs no annotations."""
    return Func(function)
