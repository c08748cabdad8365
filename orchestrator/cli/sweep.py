"""`python -m orchestrator sweep PROGRAM --scheduler ADDRESS`."""

import argparse
import contextlib
import shlex

from orchestrator.cli import remote
from orchestrator.cli.device_options import add_device_options
from orchestrator.options import checked
from orchestrator.pool.protocol import prepare
from orchestrator.pool.result import Result
from orchestrator.statuses import FAILED, Refusal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROGRAM --scheduler ADDRESS [--case=ARGS]... [options] [-- ARGS]"
    add = parser.add_argument
    add("program", metavar="PROGRAM", help="a file, or an example's name")
    add("--scheduler", required=True, metavar="ADDRESS", help="such as tls://head:8786")
    add(
        "--case",
        action="append",
        type=checked(shlex.split),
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
        raise Refusal("--repeat must be at least 1")
    cases = [options.program_arguments + case for case in options.case or [[]]] * options.repeat
    passed, shown, ended = 0, 0, {}
    with remote.reporting_errors():
        from orchestrator.cluster import run_cases

        submission = prepare(options.program, **remote.job_options(options))
        how = {"tls": not options.no_tls, "rerun": not options.no_rerun}
        results = run_cases(submission, cases, options.scheduler, options.keys, **how)
        try:
            with contextlib.closing(results):
                for number, result in results:
                    # Files at once, and output in the cases' order.
                    ended[number] = result._replace(files={})
                    remote.save_files(result.files, f"case-{number}")
                    passed += result.status == 0
                    while shown in ended:
                        _show(shown, cases[shown], ended.pop(shown))
                        shown += 1
        finally:  # a sweep that is cut short still shows the cases that ended
            for number in sorted(ended):
                _show(number, cases[number], ended[number])
    print(f"{passed} of {len(cases)} cases passed")
    return 0 if passed == len(cases) else FAILED


def _show(number: int, case: list[str], result: Result) -> None:
    print(f"case {number}: status {result.status}  {shlex.join(case)}".rstrip())
    remote.show("stdout", result.stdout)
    remote.show("stderr", result.stderr)
    remote.explain(result)
