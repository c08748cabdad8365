"""`python -m orchestrator examples [NAME [DESTINATION]]`."""

import argparse
import ast
import shlex
from pathlib import Path

from orchestrator.examples import bundled
from orchestrator.statuses import Refusal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the example to copy")
    parser.add_argument(
        "destination",
        nargs="?",
        default=Path(),
        type=Path,
        metavar="DESTINATION",
        help="a new file, or a folder (default: the current one)",
    )


def execute(options: argparse.Namespace) -> int:
    examples = bundled()
    if options.name is None:
        width = max(map(len, examples))
        for name, path in examples.items():
            description = ast.get_docstring(ast.parse(path.read_bytes())) or ""
            print(f"{name:{width}}  {description.splitlines()[0]}")
        return 0
    if options.name not in examples:
        raise Refusal(f"no example is called {options.name!r}; choose from {', '.join(examples)}")
    source = examples[options.name]
    copy = (
        options.destination / source.name if options.destination.is_dir() else options.destination
    )
    try:
        with copy.open("xb") as file:  # never over the user's edits
            file.write(source.read_bytes())
    except OSError as error:
        raise Refusal(f"cannot write {copy}: {error.strerror}") from None
    print(f"Wrote {copy}. Run it with: python -m orchestrator run {shlex.quote(str(copy))}")
    return 0
