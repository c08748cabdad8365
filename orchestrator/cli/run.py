"""`python -m orchestrator run PROGRAM`."""

import argparse
import os
import sys

from orchestrator.cli import remote
from orchestrator.cli.device_options import add_device_options, settings_from
from orchestrator.jobs.request import parse_ids
from orchestrator.options import checked
from orchestrator.statuses import Refusal

_JOB_TRACE = ".ringside-trace"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PROGRAM [options] [-- ARGS]"
    parser.add_argument("program", metavar="PROGRAM", help="a file, or an example's name")
    add_device_options(parser)
    parser.add_argument(
        "--device",
        type=checked(parse_ids),
        metavar="IDS",
        help="device ids; the program gets the first",
    )
    parser.add_argument(
        "--pool", metavar="ADDRESS", help="run it in a pool: local, ipc://PATH or tcp://HOST:PORT"
    )
    parser.add_argument("--trace", metavar="DIR", help="write a timeline and the task graph there")
    remote.add_job_options(parser)


def execute(options: argparse.Namespace) -> int:
    if options.trace is not None:
        options.assignments.append(("trace", options.trace))
    if options.pool is None:
        return _run_here(options)
    status = _run_in_pool(options)
    sys.stderr.flush()
    os._exit(status)  # taking the interpreter apart would add a tenth to a small job


def _run_here(options: argparse.Namespace) -> int:
    from orchestrator.device import Device
    from orchestrator.program import open_and_run

    for name in remote.JOB_OPTIONS:
        if getattr(options, name) is not None:
            raise Refusal(f"--{name.replace('_', '-')} goes with --pool")
    settings = settings_from(options)
    if options.device is not None:
        settings["id"] = options.device[0]
    opened: list[Device] = []

    def open_device() -> Device:
        opened.append(Device(options.platform, config=options.config, **settings))
        return opened[0]

    try:
        return open_and_run(options.program, options.program_arguments, open_device)
    finally:
        if opened and (tracer := opened[0]._tracer) and tracer.page:
            _show_trace(tracer.page)


def _show_trace(page: str) -> None:
    sys.stdout.flush()
    print(f"trace: {page}", file=sys.stderr)


def _run_in_pool(options: argparse.Namespace) -> int:
    from orchestrator.pool.exchange import Exchange
    from orchestrator.pool.protocol import prepare

    job_options = remote.job_options(options)
    with remote.reporting_errors():
        # The job may be on another host, so it writes inside its own folder.
        if trace := job_options["settings"].get("trace"):
            from orchestrator.tracing import folder

            trace, job_options["settings"]["trace"] = folder.prepare(str(trace)), _JOB_TRACE
        submission = prepare(
            options.program,
            options.program_arguments,
            device=options.device,
            **job_options,
        )
        with Exchange(options.pool, options.keys, submission, remote.show) as exchange:
            result = exchange.wait()
        remote.explain(result)
        names = [name for name in result.files if trace and os.path.dirname(name) == _JOB_TRACE]
        files = {os.path.basename(name): result.files.pop(name) for name in names}
        remote.save_files(result.files, sent=submission.files)
        if files and folder.PAGE in files:
            folder.clear(trace)
            paths = {name: folder.write(trace, name, [files[name]]) for name in files}
            _show_trace(paths[folder.PAGE])
    return result.status
