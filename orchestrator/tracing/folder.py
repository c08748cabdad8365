"""A trace's folder. A trace replaces only files that begin with a trace's own mark."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from runtime.errors import UsageError

JSON_MARK = '{"generator": "ringside trace"'
HTML_MARK = "<!doctype html><!-- ringside trace -->"
PAGE = "report.html"
_OUR_NAMES = re.compile(r"(report|graph|perfetto)(\.rank\d+)?(\.\d+)?\.(html|json)")


def prepare(folder: str) -> str:
    """Make the folder now, so that a mistake costs no run. Returns its absolute path."""
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError("permission denied")
    except OSError as error:
        raise UsageError("config", f"cannot write a trace to {folder}: {error}") from None
    return os.path.abspath(folder)


def clear(folder: str) -> None:
    """Remove an earlier trace, which may have had more ranks."""
    os.makedirs(folder, exist_ok=True)
    for name in filter(_OUR_NAMES.fullmatch, os.listdir(folder)):
        if _is_ours(path := os.path.join(folder, name)):
            with contextlib.suppress(FileNotFoundError):  # another run may be clearing it too
                os.remove(path)


def free_name(folder: str, name: str) -> str:
    """The name, or the first of `report.1.html` and so on that is not someone else's."""
    stem, suffix = os.path.splitext(name)
    names = itertools.chain([name], (f"{stem}.{number}{suffix}" for number in itertools.count(1)))
    paths = ((name, os.path.join(folder, name)) for name in names)
    return next(name for name, path in paths if not os.path.lexists(path) or _is_ours(path))


def write(folder: str, name: str, pieces: Iterable[bytes | memoryview]) -> str:
    """Returns the file's path. It appears whole, or not at all."""
    unfinished = os.path.join(folder, f".{name}.{os.urandom(6).hex()}")
    try:
        with open(unfinished, "xb") as file:
            file.writelines(pieces)
        path = os.path.join(folder, free_name(folder, name))
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(unfinished)
    return path


@contextlib.contextmanager
def writing_beside(folder: str) -> Iterator[Callable[[str, Iterable[bytes | memoryview]], None]]:
    """A `write` in another thread. Most of its time is native, and the device's CPUs are free."""
    writes: list[Future[str]] = []
    with ThreadPoolExecutor(1) as thread:

        def start(name: str, pieces: Iterable[bytes | memoryview]) -> None:
            try:
                writes.append(thread.submit(write, folder, name, pieces))
            except RuntimeError:  # no thread can start once Python has begun to exit
                write(folder, name, pieces)

        yield start
    for each in writes:
        each.result()


def _is_ours(path: str) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(64).startswith((JSON_MARK.encode(), HTML_MARK.encode()))
    except OSError:
        return False
