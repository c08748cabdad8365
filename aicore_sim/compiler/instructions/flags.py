"""Flags, barriers and cache maintenance, for kernels whose author orders the pipes.

The host runs a kernel's operations in program order, so flags and barriers need no code to
take effect. Each is an operation on the pipe that it concerns.
"""

from typing import Any

from aicore_sim import abi
from aicore_sim import lang as pl
from aicore_sim.compiler import ir
from aicore_sim.compiler.builder import Builder, describe
from aicore_sim.compiler.instructions.views import check_in_tensor
from aicore_sim.compiler.table import Form, Instruction, spelled
from aicore_sim.lang import Pipe

FLAG_IDS = 8
CORE_PIPES = {
    "aiv": (Pipe.S, Pipe.MTE2, Pipe.V, Pipe.MTE3),
    "aic": (Pipe.S, Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX, Pipe.MTE3),
}


def _entry(mnemonic: str, usage: str, meaning: str, lower: Any = lambda *_: None) -> Instruction:
    form = Form("Storage and order", usage, meaning, bundle=False)
    return Instruction(mnemonic, Pipe.S, lower, types=(), form=form)


# A flag's operand is its id, and its options are `src` and `dst`.
SET_FLAG = _entry("SET_FLAG", "pl.set_flag(src, dst, n)", "signals another pipe")
WAIT_FLAG = _entry("WAIT_FLAG", "pl.wait_flag(src, dst, n)", "waits for that signal")
PIPE_BARRIER = _entry("PIPE_BARRIER", "pl.pipe_barrier(pipe)", "drains a pipe")
# Its operand, if any, is the view whose lines it concerns. The host drops every line regardless.
DCCI = _entry(
    "DCCI",
    "pl.dcci(tensor)",
    "writes back and forgets cached lines",
    lambda lowering, _: lowering.service(abi.CACHE_INVALIDATE),
)


def _pipe(b: Builder, x: Any, what: str, *extra: Pipe) -> Pipe:
    if b.kernel.is_simt:
        raise b.error("pipes are for tile kernels. Order threads with `pl.syncthreads()`.")
    if b.kernel.sync != "manual":
        raise b.error(
            "the compiler orders this kernel's pipes, so it takes no flags or barriers. To write "
            'them yourself, mark it `@pl.kernel(sync="manual")`.'
        )
    pipes = (*CORE_PIPES[b.kernel.core], *extra)
    if not isinstance(x, Pipe) or x not in pipes:
        core = "vector" if b.kernel.core == "aiv" else "cube"
        names = ", ".join(f"pl.Pipe.{pipe.name}" for pipe in pipes)
        given = f"pl.Pipe.{x.name}" if isinstance(x, Pipe) else describe(x)
        raise b.error(f"on a {core} core, {what} must be one of {names}, not {given}.")
    return x


def _flag(b: Builder, instruction: Instruction, src: Any, dst: Any, id_: Any) -> None:
    src, dst = _pipe(b, src, "`src`"), _pipe(b, dst, "`dst`")
    if src is dst:
        raise b.error(
            f"a flag joins two different pipes. Use `pl.pipe_barrier(pl.Pipe.{src.name})`."
        )
    number = b.index(id_, "a flag's id")
    exists = b.below(number, FLAG_IDS)
    problem = f"flags have the ids 0 to {FLAG_IDS - 1}, and this one has {{}}."
    if exists is False:
        raise b.error(problem.format(number))
    b.check(exists, "out-of-bounds", problem, number)
    b.emit(instruction, [number], pipe=src if instruction is SET_FLAG else dst, src=src, dst=dst)


spelled(pl.set_flag)(lambda b, *arguments: _flag(b, SET_FLAG, *arguments))
spelled(pl.wait_flag)(lambda b, *arguments: _flag(b, WAIT_FLAG, *arguments))


@spelled(pl.pipe_barrier)
def _pipe_barrier(b: Builder, pipe: Any) -> None:
    b.emit(PIPE_BARRIER, [], pipe=_pipe(b, pipe, "a barrier's pipe", Pipe.ALL))


@spelled(pl.dcci)
def _dcci(b: Builder, t: Any) -> None:
    if t is not None:
        if not isinstance(t, ir.View):
            raise b.error(
                f"`pl.dcci` takes a tensor, or a slice such as `t[i : i + 1]`, not {describe(t)}."
            )
        check_in_tensor(b, t)
    b.emit(DCCI, [] if t is None else [t])
