"""Every error that a user can cause. The class says what to do next; `kind` says what happened."""

import linecache
import os
import sys
from typing import NamedTuple


class RingsideError(Exception):
    """`kind` names the mistake; `code` is the chip's or simpler's number for it, if it has one."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.code = KINDS[kind]

    def __str__(self) -> str:
        code = "" if self.code is None else f" {self.code}"
        return f"[{self.kind}{code}] {self.message}"


class CompileError(RingsideError):
    """The kernel cannot be built for this chip. Change the kernel."""


class UsageError(RingsideError):
    """A call or a setting was refused, and nothing changed. Change the call."""


class TaskError(RingsideError):
    """A task failed while it ran. Its outputs are lost; the device takes new work."""


class DeviceLostError(RingsideError):
    """The device's processes are gone. Open a new device."""


# Every kind, with its code. `docs/errors.md` has a program for each, in this order.
KINDS: dict[str, int | None] = {
    "compile": None,
    "direction": None,
    "ub-overflow": None,
    "bundle": None,
    "config": None,
    "invalid-args": 5,
    "use-after-scope": None,
    "heap-deadlock": 2,
    "out-of-memory": None,
    "sync-start": 7,
    "mismatch": None,
    "out-of-bounds": None,
    "uninitialized": None,
    "divide-by-zero": None,
    "assert": None,
    "deadlock": None,
    "timeout": 100,
    "core-crash": None,
    "device-lost": None,
    "data-race": None,
    "false-sharing": None,
    "pipe-hazard": None,
    "stale-read": None,
    "unflushed-store": None,
    "barrier-divergence": None,
    "warp-mask": None,
    "simt-stack": 354,
    "simt-divergence-stack": 356,
    "simt-launch": 107000,
    "simt-misaligned": None,
    "simt-context": None,
    "pool": None,
    "job": None,
    "exception": None,
}


def invalid_args(message: str) -> UsageError:
    return UsageError("invalid-args", message)


class SourceLine(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(_shown_name(self.file))}:{self.line}"

    def quoted(self, label: str) -> str:
        """An indented row of a message: the label, the full location and the line's text."""
        text = linecache.getline(self.file, self.line).strip()
        place = f"{_shown_name(self.file)}:{self.line}"
        return f"  {label} {place}" + (f"\n      {text}" if text else "")


def _shown_name(file: str) -> str:
    """A notebook's cell is `In[3]` to its author, and a file with a random name to Python."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    cell_of = shell and getattr(shell.compile, "format_code_name", None)  # IPython 7 has none
    if not cell_of or not (cell := cell_of(file)):
        return file
    name: str = cell[1]
    linecache.cache[name] = (0, None, linecache.getlines(file), name)  # for a trace's excerpts
    return name


def format_bytes(count: int) -> str:
    """The count in the largest unit that states it exactly, to a quarter."""
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit and count * 4 % unit == 0:
            return f"{count / unit:.12g} {name}"
    return f"{count:,} bytes"
