"""`python -m orchestrator run PROGRAM`."""

import argparse

from orchestrator.cli import BadUsage
from orchestrator.cli.device_options import add_device_options, settings_from
from orchestrator.examples import find_program


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROGRAM [options] [-- ARGS]"
    parser.add_argument("program", metavar="PROGRAM", help="a file, or an example's name")
    add_device_options(parser)
    parser.add_argument("--device", metavar="IDS", help="device ids; the program gets the first")


def execute(options: argparse.Namespace) -> int:
    from orchestrator.device import Device
    from orchestrator.program import run_program
    from runtime.errors import UsageError

    try:
        path = find_program(options.program)
    except LookupError as error:
        raise BadUsage(error) from None
    settings = settings_from(options)
    if options.device is not None:
        settings["id"] = _first_id(options.device)
    try:
        device = Device(options.platform, config=options.config, **settings)
    except UsageError as error:
        raise BadUsage(error) from None
    try:
        return run_program(path, options.program_arguments, device)
    finally:
        device.close()


def _first_id(ids: str) -> int:
    try:
        return min(int(part) for part in ids.replace("-", ",").split(","))
    except ValueError:
        raise BadUsage(f"--device takes ids such as 0, 4-7 or 0,2-4, not {ids!r}") from None
