"""`python -m orchestrator run PROGRAM`."""

import argparse

from orchestrator.cli import BadUsage, remote
from orchestrator.cli.device_options import add_device_options, settings_from
from orchestrator.jobs.request import parse_ids


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROGRAM [options] [-- ARGS]"
    parser.add_argument("program", metavar="PROGRAM", help="a file, or an example's name")
    add_device_options(parser)
    parser.add_argument(
        "--device",
        type=remote.checked(parse_ids),
        metavar="IDS",
        help="device ids; the program gets the first",
    )
    parser.add_argument(
        "--pool", metavar="ADDRESS", help="run it in a pool: local, ipc://PATH or tcp://HOST:PORT"
    )
    remote.add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    return _run_here(options) if options.pool is None else _run_in_pool(options)


def _run_here(options: argparse.Namespace) -> int:
    from orchestrator.device import Device
    from orchestrator.program import open_and_run

    for name in remote.JOB_OPTIONS:
        if getattr(options, name) is not None:
            raise BadUsage(f"--{name.replace('_', '-')} goes with --pool")
    settings = settings_from(options)
    if options.device is not None:
        settings["id"] = options.device[0]
    return open_and_run(
        options.program,
        options.program_arguments,
        lambda: Device(options.platform, config=options.config, **settings),
    )


def _run_in_pool(options: argparse.Namespace) -> int:
    from orchestrator.pool.exchange import Exchange
    from orchestrator.pool.protocol import prepare

    with remote.reporting_errors():
        submission = prepare(
            options.program,
            options.program_arguments,
            device=options.device,
            **remote.job_options(options),
        )
        with Exchange(options.pool, options.keys, submission, remote.show) as exchange:
            result = exchange.wait()
        remote.deliver(result, sent=submission.files)
    return result.status
