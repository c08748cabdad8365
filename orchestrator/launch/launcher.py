"""Everything about a submit that is too rare or too slow for native code."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

from aicore_sim.compiler import compile_kernel
from aicore_sim.lang import Kernel
from orchestrator.call_site import CallSite, source_of
from orchestrator.connection import Connection
from orchestrator.launch import arguments
from orchestrator.launch.variants import Command, Variants
from orchestrator.native.layouts import TASK_ID_BITS, LaunchState
from orchestrator.tensor import Tensor
from runtime.board import MAX_AFTER, Failure
from runtime.errors import CompileError, SourceLine, UsageError, invalid_args
from runtime.history import Party

_COMPILE_ATTEMPTS = 4  # another thread may change a captured value meanwhile
_TASK_ID_MASK = (1 << TASK_ID_BITS) - 1


class Task(int):
    """What `Device.submit` returns, for a later submit's `after`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Task {self & _TASK_ID_MASK}>"


class Sink(Protocol):
    """Takes submissions in place of the ring."""

    state: LaunchState

    def write(self, call: tuple[Any, ...]) -> Task | None: ...


class Launcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.variants = Variants(connection)
        self.recording: Sink | None = None
        self.uncounted = 0  # submissions that are not tasks, less the tasks of replays
        self._opening_accesses = 0  # of the host, before any other task
        self._site_codes: dict[int, CodeType] = {}
        self._constants: dict[tuple[type, str], Any] = {}
        objects = {
            "variants": self.variants.first_groups,
            "site_codes": self._site_codes,
            "int_types": arguments.INT_TYPES,
            "float_types": arguments.FLOAT_TYPES,
            "tensor_type": Tensor,
            "task_type": Task,
            "view_name": "_view",
            "key_name": "_key",
            "manual_id_name": "manual_id",
            "int_type": int,
            "float_type": float,
            "str_type": str,
            "tuple_type": tuple,
            "list_type": list,
            "dict_type": dict,
            "true": True,
            "false": False,
            "none": None,
        }
        for field, value in objects.items():
            setattr(connection.state, field, id(value))
        self.enqueue: Callable[..., Task | None] = connection.builtin("enqueue")

    def submit(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        frame: FrameType,
        blocks: Any,
        sync_start: Any,
        after: Any,
        when: Any,
        threads: Any,
    ) -> Task:
        """Submit a task that `enqueue` declined, or raise the reason why it cannot run."""
        self._connection.check_open()
        try:
            if kernel is None:
                if args:
                    raise invalid_args("a task with no kernel takes no arguments, only `after`")
            elif isinstance(kernel, Kernel):
                args = self._canonical(kernel, args)
            else:
                raise invalid_args(
                    f"{kernel!r} is not a kernel; decorate the function with `@pl.kernel`"
                )
            blocks, threads = arguments.checked_shape(kernel, blocks, threads)
            after, count = self.checked_after(after), math.prod(blocks) if threads else blocks
            call = (kernel, args, frame, blocks, bool(sync_start), after, when, threads)
            for _ in range(_COMPILE_ATTEMPTS):
                if task := self._when_room(*call):
                    return task
                if when is not None:
                    arguments.check_predicate(self._connection, when)
                # Checked again: another thread may have ended a scope, which no variant would mend.
                self._compile(kernel, self._canonical(kernel, args), count, bool(sync_start))
            raise kernel.error(
                "a value that it takes from its surroundings is different each time it is read. "
                "Pass that value as an argument."
            )
        except (CompileError, UsageError) as error:
            submitted = source_of((frame.f_code, frame.f_lasti)).quoted("submitted at")
            raise type(error)(error.kind, f"{error.message}\n{submitted}") from None

    def command(
        self,
        command: Command | None,
        *args: Any,
        after: Sequence[Task] = (),
        site: CallSite | None = None,
        frame: FrameType | None = None,
    ) -> Any:
        """Submit something that is no task of the user's. Returns None if a tensor is unusable.

        `site` is for a trace. The submission itself names `frame`, if an error may need it.
        """
        task = self._when_room(command, args, frame or sys._getframe(), 1, False, after, None, None)
        self.uncounted += bool(task) and not self.recording
        if task and site and self._connection.journal:
            self._connection.journal.note_site(task & _TASK_ID_MASK, site)
        return task

    def await_access(self, tensor: Tensor, access: Command, site: CallSite) -> None:
        """Wait for the tasks that conflict with the host reading or writing this view."""
        connection = self._connection
        connection.check_open()
        if self.recording:
            raise invalid_args(
                "the host cannot read or write a tensor while recording: no task has run, and a "
                "replay would not do it again. Do it before `dev.record()`, or in a kernel.\n"
                + source_of(site).quoted("at")
            )
        quiet = not connection.has_race_news()
        if quiet and not connection.journal and connection.retired() == connection.state.submitted:
            task = None
        else:  # a journal must hold the same tasks however quick the device was
            task = self.command(access, tensor, site=site)
        if task and quiet and task & _TASK_ID_MASK == self._opening_accesses:
            # No task came before, so there is no need to wait for the device to start.
            self._opening_accesses += 1
            task = None
        try:
            arguments.check_tensor(connection, tensor, "the tensor")
        except UsageError as error:
            used = source_of(site).quoted("used at")
            raise UsageError(error.kind, f"{error.message}\n{used}") from None
        if task:
            self.await_grant(task)

    def await_grant(self, access: Task) -> None:
        self._connection.wait_until((access & _TASK_ID_MASK) + 1, access=access & _TASK_ID_MASK)

    def find_mark(self, tensor: Tensor, site: CallSite) -> int:
        """A failure mark on the view, in full; 0 if another thread has since overwritten it."""
        with self._connection.question_lock:
            if not (task := self.command(Command.FIND_MARK, tensor, 0, site=site)):
                self.await_access(tensor, Command.HOST_READ, site)  # which says why it is unusable
            self.await_grant(task)
            return self._connection.board.found_mark

    def site_of(self, code: int, instruction: int) -> SourceLine:
        return source_of((self._site_codes[code], instruction))

    def quote_submit(self, task: Failure | Party) -> str:
        """The line that submitted a task, and the one that replayed it, if any did."""
        text = self.site_of(task.site_code, task.site_instruction).quoted("submitted at")
        if replay := task.replay_code and self.site_of(task.replay_code, task.replay_instruction):
            text += "\n" + replay.quoted("replayed at")
        return text

    def _when_room(self, *call: Any) -> Any:
        """The task's handle, or None if no variant accepts the call."""
        while not (recording := self.recording):
            if (task := self.enqueue(*call)) is not False:
                return task
            self._connection.make_room()
        return recording.write(call)

    def _canonical(self, kernel: Kernel, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The checked arguments, with equal constants made identical, which is quick to test."""
        values = arguments.checked_arguments(self._connection, kernel, args)
        return tuple(
            self._constants.setdefault((type(value), repr(value)), value)
            if parameter.kind == "const"
            else value
            for parameter, value in zip(kernel.parameters_for(len(values)), values, strict=True)
        )

    def checked_after(self, after: Any) -> list[Task]:
        tasks = (
            list(after) if isinstance(after, Iterable) and type(after) is not Tensor else [after]
        )
        for task in tasks:
            if type(task) is not Task:
                raise invalid_args(f"`after` takes handles that `submit` returned, not {task!r}")
            if task >> TASK_ID_BITS != (self.recording or self._connection).state.serial:
                raise invalid_args(
                    "`after` names a task of another device, or reaches into or out of a recording"
                )
        while len(tasks) > MAX_AFTER:
            starts = range(0, len(tasks), MAX_AFTER)
            tasks = [self.command(None, after=tasks[n : n + MAX_AFTER]) for n in starts]
        return tasks

    def _compile(self, kernel: Kernel, args: tuple[Any, ...], blocks: int, together: bool) -> None:
        specs = arguments.specs_of(kernel, args)
        if kernel.is_native:
            from orchestrator.libraries import packaged

            compiled = packaged(kernel, specs)
        else:
            compiled = compile_kernel(kernel, specs, self._connection.settings)
        cores = self.variants.core_count(kernel, compiled)
        if (together or compiled.sync_start) and blocks > cores:
            reason = "`sync_start`" if together else "its `pl.sync_all()`"
            units = "clusters" if compiled.cluster_parts else f"{kernel.core.upper()} cores"
            raise UsageError(
                "sync-start",
                f"kernel `{kernel.name}` needs all {blocks} blocks on cores at once for {reason}, "
                f"but the chip has {cores} {units}. Launch at most {cores}.\n"
                + kernel.source.quoted("kernel at"),
            )
        with self._connection.lock:
            self.variants.add(kernel, args, compiled)
