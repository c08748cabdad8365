"""What the commands that send a program elsewhere have in common."""

import argparse
import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.cli.device_options import settings_from
from orchestrator.jobs.request import positive_integer, seconds
from orchestrator.options import checked
from orchestrator.statuses import SUPERVISOR_FAILED, Refusal

if TYPE_CHECKING:
    from orchestrator.pool import Result

JOB_OPTIONS = ("send", "device_num", "timeout", "max_time", "keys")


def add_keys_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", metavar="DIR", help="the folder of keys for network addresses")


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add, limit = parser.add_argument, checked(seconds)
    add("--send", action="append", metavar="FILE", help="a file that the program needs there")
    add("--device-num", type=positive_integer, metavar="N", help="any N devices, for a group (1)")
    add("--timeout", type=limit, metavar="S", help="limit on the wait for a device (600; 0: none)")
    add("--max-time", type=limit, metavar="S", help="limit on the run (300; 0: none)")
    add_keys_option(parser)


def job_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Pool.run` that the command line gave."""
    given = {
        "platform": options.platform,
        "config": options.config,
        "settings": settings_from(options),
        "files": options.send,
        "device_num": options.device_num,
        "timeout": options.timeout,
        "max_time": options.max_time,
    }
    return {name: value for name, value in given.items() if value is not None}


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    from orchestrator.pool import PoolError
    from runtime.errors import UsageError

    try:
        yield
    except UsageError as error:
        raise Refusal(error) from None
    except BrokenPipeError:
        raise  # of our own output
    except (PoolError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(SUPERVISOR_FAILED) from None


def show(stream: str, text: str) -> None:
    """Print a job's output as the bytes that it wrote."""
    file = getattr(sys, stream)
    file.flush()
    file.buffer.write(text.encode(errors="surrogateescape"))
    file.flush()


def explain(result: "Result") -> None:
    """Say why the job was cut short, if it was."""
    if result.error and result.error.kind in ("job", "pool"):  # the program printed any other
        print(f"error: {result.error.message}", file=sys.stderr)


def save_files(
    files: Mapping[str, bytes], folder: str = os.curdir, sent: Mapping[str, bytes] = {}
) -> None:
    """Write the files that a job made. Ours is the only copy, so one with no place goes aside."""
    from orchestrator.pool.protocol import write_files

    unplaced, cause = {}, None
    for name, content in files.items():
        try:
            if os.path.isfile(path := os.path.join(folder, name)):
                _set_aside(path, unless_one_of=(content, sent.get(name, content)))
            write_files(folder, {name: content})
        except OSError as error:
            unplaced[name], cause = content, cause or error
    if unplaced:
        import tempfile

        write_files(refuge := tempfile.mkdtemp(prefix="ringside-files-"), unplaced)
        print(f"warning: {cause}. What could not be written is in {refuge}", file=sys.stderr)


def _set_aside(path: str, unless_one_of: tuple[bytes, ...]) -> None:
    """Keep contents that the job never saw. It may have meant to append to them."""
    with open(path, "rb") as file:
        if file.read(max(map(len, unless_one_of)) + 1) in unless_one_of:
            return
    backups = (f"{path}.~{number}~" for number in itertools.count(1))
    backup = next(name for name in backups if not os.path.lexists(name))
    os.rename(path, backup)
    print(f"kept the old {path} as {backup}", file=sys.stderr)
