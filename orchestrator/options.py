"""What the command lines of `python -m orchestrator` and `task-submit` have in common."""

import argparse
import sys
from collections.abc import Callable

from runtime.streams import fill_closed_streams


def discard_closed_output() -> None:
    """Python makes a stream None if it was closed from the start, as by `>&-`."""
    fill_closed_streams()
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        if getattr(sys, name) is None:
            setattr(sys, name, open(descriptor, "w", errors="replace", closefd=False))  # noqa: SIM115


def help_formatter(prog: str) -> argparse.HelpFormatter:
    """A fixed width spares argparse the import of shutil, a tenth of a quick command's time."""
    return argparse.HelpFormatter(prog, width=98)


def checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """An argparse type that keeps the message of a ValueError."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
