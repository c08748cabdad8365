"""A kernel is compiled for particular arguments, so inspecting one has to find some."""

import ast
import contextlib
import inspect
import io
import re
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from aicore_sim.compiled import TENSOR_KINDS, TensorSpec
from aicore_sim.compiler.surroundings import syntax_tree
from aicore_sim.lang import Kernel
from aicore_sim.lang.cooperation import Mix
from orchestrator.device import Device
from orchestrator.launch.arguments import checked_arguments, specs_of
from orchestrator.statuses import Refusal
from runtime.dtypes import as_dtype
from runtime.limits import MAX_RANK
from runtime.settings import Settings

_TENSOR = re.compile(r"(\w+)\s*\[([\d\s,x]+)\]")
_ASSUMED_EXTENT = 64


class _Submitted(BaseException):
    """Ends the program, past its own `except Exception`."""


def find(
    kernel: Kernel, module: ModuleType, given: list[str], settings: Settings
) -> tuple[Kernel, list[Any], str]:
    """The kernel or its MIX task, the arguments as the compiler takes them, and their origin."""
    needs_any = any(kind in (*TENSOR_KINDS, "const") for _, kind in kernel.parameters)
    if needs_any and not given and callable(main := getattr(module, "main", None)):
        try:
            _run_until_submitted(main, kernel, settings)
        except _Submitted as submitted:
            return submitted.args[0], submitted.args[1], "as `main` first submits it"
    kinds = dict(kernel.parameters)
    values = dict(zip(reversed(kinds), reversed(kernel.defaults), strict=False))
    for assignment in given:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if name not in kinds:
            raise Refusal(f"`{kernel.name}` has no parameter `{name}`, only {', '.join(kinds)}")
        values[name] = _tensor(text) if kinds[name] in TENSOR_KINDS else _constant(text)
    assumed = [name for name, kind in kinds.items() if kind in TENSOR_KINDS and name not in values]
    for name in assumed:
        values[name] = TensorSpec(np.dtype("float32"), (_ASSUMED_EXTENT,) * _rank(kernel, name))
    for name, kind in kinds.items():
        if kind == "const" and name not in values:
            raise Refusal(f"`{name}` is a `pl.Const`: give it a value with --arg {name}=VALUE")
    specs = [values[n] if kind in (*TENSOR_KINDS, "const") else None for n, kind in kinds.items()]
    origin = f"{', '.join(assumed)} assumed; set with --arg" if assumed else "as given"
    return kernel, specs, origin


def _run_until_submitted(main: Any, kernel: Kernel, settings: Settings) -> None:
    submit = Device.submit

    def watch(device: Device, submitted: Any, *args: Any, **options: Any) -> Any:
        if submitted is kernel or (isinstance(submitted, Mix) and kernel in submitted.parts):
            checked = checked_arguments(device._connection, submitted, args)
            raise _Submitted(submitted, specs_of(submitted, checked))
        return submit(device, submitted, *args, **options)

    device = Device.__new__(Device)
    device._open(settings)
    with (
        contextlib.closing(device),
        mock.patch.object(Device, "submit", watch),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        if inspect.iscoroutine(result := main(device)):
            import asyncio

            asyncio.run(result)


def _tensor(text: str) -> TensorSpec:
    with contextlib.suppress(TypeError, ValueError):
        if match := _TENSOR.fullmatch(text):
            shape = tuple(map(int, re.findall(r"\d+", match[2])))
            if 1 <= len(shape) <= MAX_RANK:
                return TensorSpec(as_dtype(match[1].lower()), shape)
    raise Refusal(f"{text!r} is not a tensor such as float32[64,128]")


def _constant(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text  # a word, such as a dtype's name, needs no quotes


def _rank(kernel: Kernel, name: str) -> int:
    """The most indices that the kernel gives the tensor; failing that, what is usual."""
    keys = [
        node.slice
        for node in ast.walk(syntax_tree(kernel))
        if isinstance(node, ast.Subscript) and getattr(node.value, "id", None) == name
    ]
    counts = (len(key.elts) if isinstance(key, ast.Tuple) else 1 for key in keys)
    return max(counts, default=1 if kernel.is_simt else 2)
