"""`pl.native`: a kernel that is already built, as a shared library. See `docs/native.md`."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aicore_sim.compiled import TENSOR_KINDS, CoreType, Parameter
from aicore_sim.lang.definitions import ANNOTATIONS, Kernel
from runtime.errors import CompileError, SourceLine
from runtime.limits import MAX_SCALARS, MAX_TENSORS

_LARGEST_BYTES = 256 << 20


class Native(Kernel):
    """A shared library's `kernel_entry`, as it was when `pl.native` read the file."""

    def __init__(
        self, path: Path, content: bytes, kinds: tuple[Any, ...], core: CoreType, source: SourceLine
    ) -> None:
        self.name, self.source, self.core = path.stem, source, core
        self.path, self.content = path, content
        self.is_native, self.defaults = True, ()
        self.parameters = tuple(Parameter(f"args[{n}]", kind) for n, kind in enumerate(kinds))
        if set(kinds) <= set(TENSOR_KINDS):
            slots = range(len(kinds), len(kinds) + MAX_SCALARS)
            self.optional = tuple(Parameter(f"args[{n}]", "number") for n in slots)


# `pl.native(...)` written inside a loop of submits must not make a new kernel each time.
_native = functools.lru_cache(maxsize=256)(Native)


def native(
    path: str | os.PathLike[str], parameters: Sequence[Any], core: CoreType = "aiv"
) -> Native:
    """The `void kernel_entry(int64_t *args)` of a shared library built for simpler's simulator.

    `parameters` has `pl.In`, `pl.Out` or `pl.InOut` for each tensor, and then `int`, `float` or
    `bool` for each scalar. If it lists no scalars, any may follow, each passed by its own type.
    """
    frame = sys._getframe(1)
    source = SourceLine(frame.f_code.co_filename, frame.f_lineno)
    try:
        if core not in ("aiv", "aic"):
            raise ValueError(f'`core` must be "aiv" (vector) or "aic" (cube), not {core!r}')
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"it takes the path of a shared library, not {path!r}")
        file = Path(path).absolute()
        return _native(file, _read(file), _kinds(parameters), core, source)
    except ValueError as error:
        raise CompileError("compile", f"`pl.native`: {error}.\n{source.quoted('at')}") from None


def _read(file: Path) -> bytes:
    from aicore_sim.runners.library import prepared

    try:
        if file.stat().st_size > _LARGEST_BYTES:
            raise ValueError(f"is larger than {_LARGEST_BYTES >> 20} MiB. Try `strip`")
        if not file.is_file():
            raise ValueError("is not a file")
        return prepared(file.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{file} {error}") from None


def _kinds(parameters: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(parameters, list | tuple):
        raise ValueError(f"the parameters are a list such as [pl.In, pl.Out], not {parameters!r}")
    kinds = []
    for given in parameters:
        kind = next((kind for marker, kind in ANNOTATIONS.values() if marker is given), None)
        if kind in (None, "const"):
            raise ValueError(
                f"a parameter is pl.In, pl.Out, pl.InOut, int, float or bool, not {given!r}"
            )
        kinds.append(kind)
    tensors = sum(kind in TENSOR_KINDS for kind in kinds)
    if not set(kinds[:tensors]) <= set(TENSOR_KINDS):
        raise ValueError("list the tensors first and the scalars after them, as `args` has them")
    if tensors > MAX_TENSORS or len(kinds) - tensors > MAX_SCALARS:
        raise ValueError(f"a task has at most {MAX_TENSORS} tensors and {MAX_SCALARS} scalars")
    return tuple(kinds)
