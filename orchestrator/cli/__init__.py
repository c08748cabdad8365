"""`python -m orchestrator COMMAND`. Each command is a module with `configure` and `execute`.

The status is 0, 1 for a failed program, 2 for bad usage, or 130 after Ctrl-C.
"""

import argparse
import importlib
import os
import sys

from orchestrator.options import discard_closed_output, help_formatter
from orchestrator.statuses import BROKEN_PIPE, INTERRUPTED, Refusal

_COMMANDS = {
    "run": "run a program's main(dev), or a bundled example",
    "bundle": "validate and run bundle text, and print its tiles",
    "examples": "list the bundled examples, or copy one out to edit",
    "inspect": "show what a kernel takes of its core, and how it is launched",
    "pool": "serve this host's devices, warm",
    "sweep": "run a program for many cases on a cluster of pools",
}


def main(argv: list[str]) -> int:
    discard_closed_output()
    parser = argparse.ArgumentParser(
        prog="python -m orchestrator",
        description="Ringside: a task runtime and checking simulator for Ascend-style NPUs.",
        formatter_class=help_formatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = argv[0] if argv and argv[0] in _COMMANDS else None
    for name in [chosen] if chosen else _COMMANDS:  # the others would only slow this one down
        summary = _COMMANDS[name]
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            formatter_class=help_formatter,
        )
    if chosen:
        module = importlib.import_module(f"{__name__}.{chosen}")
        module.configure(command)
    # What follows `--` belongs to the user's program, and argparse must not read it.
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:split])
    options.program_arguments = argv[split + 1 :]
    try:
        status: int = module.execute(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`
        os._exit(BROKEN_PIPE)  # a normal exit would try to flush again
    except Refusal as error:
        print(f"{parser.prog} {options.command}: error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    return status
