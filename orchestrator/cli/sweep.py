"""`python -m orchestrator sweep PROGRAM --scheduler ADDRESS`."""

import argparse
import shlex

from orchestrator.cli import FAILED, BadUsage, remote
from orchestrator.cli.device_options import add_device_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROGRAM --scheduler ADDRESS [--case=ARGS]... [options] [-- ARGS]"
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a file, or an example's name")
    add("--scheduler", required=True, metavar="ADDRESS", help="such as tls://head:8786")
    add(
        "--case",
        action="append",
        type=remote.checked(shlex.split),
        metavar="ARGS",
        help="one run's arguments, after any that follow --",
    )
    add("--repeat", type=int, default=1, metavar="N", help="run each case N times")
    add("--no-rerun", action="store_true", help="fail a case whose worker is lost")
    add("--no-tls", action="store_true", help="use a scheduler that has no TLS")
    add_device_options(parser)
    remote.add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    if options.repeat < 1:
        raise BadUsage("--repeat must be at least 1")
    cases = [options.program_arguments + case for case in options.case or [[]]] * options.repeat
    with remote.reporting_errors():
        from orchestrator.cluster import map_cases

        results = map_cases(
            options.program,
            cases,
            scheduler=options.scheduler,
            keys=options.keys,
            tls=not options.no_tls,
            rerun=not options.no_rerun,
            **remote.job_options(options),
        )
        for number, (case, result) in enumerate(zip(cases, results, strict=True)):
            print(f"case {number}: status {result.status}  {shlex.join(case)}".rstrip())
            remote.show("stdout", result.stdout)
            remote.show("stderr", result.stderr)
            remote.deliver(result, f"case-{number}")
    passed = sum(result.status == 0 for result in results)
    print(f"{passed} of {len(results)} cases passed")
    return 0 if passed == len(results) else FAILED
