"""The `task-submit` command line."""

import argparse
import os
import sys

from orchestrator.jobs.folder import StateFolder
from orchestrator.jobs.request import DEFAULT_MAX_TIME, positive_integer, seconds
from orchestrator.jobs.submit import submit
from orchestrator.options import discard_closed_output, help_formatter
from orchestrator.statuses import BROKEN_PIPE, SUPERVISOR_FAILED, Refusal

# Each is an option's destination, and the function of that name in `manage`.
_SUBCOMMANDS = (
    *("wait", "status", "log", "cancel", "kill", "show_list", "find", "clean"),
    *("devices", "maintenance", "stats", "monitor"),
)
_REFUSED = {
    "--ptoas": "Ringside compiles kernels itself, so there is no toolchain to select",
    "--ignore-group-affinity": "simulated devices have no groups, so there is no rule to lift",
}


def main() -> int:
    discard_closed_output()
    try:
        options, subcommand = _parse(sys.argv[1:])
        if subcommand is None:
            return submit(StateFolder(), options)
        from orchestrator.jobs import manage

        status = getattr(manage, subcommand)(StateFolder(), options)
        sys.stdout.flush()
        return status
    except Refusal as refusal:
        print(f"task-submit: {refusal}", file=sys.stderr)
        return refusal.status
    except BrokenPipeError:
        os._exit(BROKEN_PIPE)  # a normal exit would try to flush again
    except OSError as error:
        print(f"task-submit: {error}", file=sys.stderr)
        return SUPERVISOR_FAILED


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, str | None]:
    parser = _parser()
    for argument in arguments:
        if (name := argument.partition("=")[0]) in _REFUSED:
            parser.error(f"{name} is not supported: {_REFUSED[name]}")
    options, extra = parser.parse_known_args(arguments)
    if unknown := [word for word in extra if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]}; the command must be one quoted string")
    if extra:
        parser.error(f"the command must be one quoted string, but {extra[0]!r} follows it")
    subcommand = next((name for name in _SUBCOMMANDS if getattr(options, name) is not None), None)
    if subcommand and (options.command is not None or options.run):
        parser.error("give either a command to run or a subcommand, not both")
    if not subcommand and not (options.command or "").strip():
        parser.error("give a command to run, as one quoted string")
    if options.days is not None and subcommand != "clean":
        parser.error("--days goes with --clean")
    if options.json and subcommand not in ("monitor", "stats"):
        parser.error("--json goes with --monitor or --stats")
    return options, subcommand


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="task-submit",
        usage='task-submit [options] "command"\n       task-submit SUBCOMMAND',
        description="Run a command once it has its devices to itself.",
        epilog="Status: the job's own; 2 for bad usage; 75 if it never left the queue; "
        "143 if it overran or was stopped, or 137 if that took SIGKILL.",
        allow_abbrev=False,
        formatter_class=help_formatter,
    )
    add = parser.add_argument
    add("command", nargs="?", help="run by bash, in this folder")
    add("--run", action="store_true", help="stream the log and return the job's status")
    add(
        "--timeout", type=seconds, metavar="S", help="limit on the wait in the queue (600; 0: none)"
    )
    add(
        "--max-time",
        type=seconds,
        default=DEFAULT_MAX_TIME,
        metavar="S",
        help="limit on the run (300; 0: none)",
    )
    add("--device", type=str.lower, metavar="IDS", help="auto, none (the default), or ids: 3,5")
    add("--no-device", dest="device", action="store_const", const="none", help="--device none")
    add("--device-num", type=positive_integer, metavar="N", help="any N devices")
    add("--no-append", action="store_true", help="never add `--device IDS` to the command")
    add("--ignore-whitelist", action="store_true", help="ignore the project's DEVICE_WHITELIST")
    add("--env", action="append", default=[], metavar="K[=V]", help="pass or set a variable")
    add("--env-file", action="append", default=[], metavar="F", help="a file of K=V lines")
    add("-i", "--interactive", action="store_true", help="give the job this terminal's input")
    add("--days", type=days, metavar="N", help="the age for --clean (1)")
    add("--json", action="store_true", help="print --monitor or --stats as JSON")

    add = parser.add_argument_group("subcommands").add_mutually_exclusive_group().add_argument
    add("--wait", metavar="ID", help="replay and follow the log; return the job's status")
    add("--status", metavar="ID", help="pending, running, completed (exit=N) or not_found")
    add("--log", metavar="ID", help="print the log so far")
    add("--cancel", metavar="ID", help="take a job out of the queue")
    add("--kill", metavar="ID", help="cancel a job, or end it")
    add("--find", metavar="TEXT", help="your unfinished jobs whose command contains TEXT")
    add("--devices", nargs="?", const="status", metavar="IDS|reset", help="set or show the pool")
    add("--maintenance", choices=("on", "off", "status"), help="keep new jobs from starting")
    for flag, name, text in (
        ("--list", "show_list", "show devices and jobs"),
        ("--clean", "clean", "remove your old finished jobs"),
        ("--stats", "stats", "show usage by user"),
        ("--monitor", "monitor", "show a snapshot"),
    ):
        add(flag, dest=name, action="store_const", const=True, help=text)
    return parser


def days(text: str) -> float:
    """argparse quotes this name when it refuses a value."""
    return seconds(text)
