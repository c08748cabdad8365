"""The disposable store of compiled code, in the user's cache folder."""

import contextlib
import fcntl
import hashlib
import os
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
MOST_BYTES = 512 << 20
_PRUNE_EVERY_BYTES = 16 << 20
_LEAST_FILE_BYTES = 4096  # what a small file takes of a disk
_OURS = r"[0-9a-f]{64}(\.lock|\.\d+\.draft)?"  # the folder may hold other files too


def folder() -> Path:
    if chosen := os.environ.get("RINGSIDE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ringside"


def key(*parts: object) -> str:
    """A file name for whatever depends on exactly these parts, by their `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def sources_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def fetch(name: str) -> bytes | None:
    """What was stored under this name, unless it is missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def store(name: str, content: bytes) -> None:
    """Keep the content if the disk allows it: without a cache, things are only slower."""
    # Renaming a finished file means that a concurrent reader never sees half of one.
    draft = folder() / f"{name}.{threading.get_native_id()}.draft"
    digest = hashlib.sha256(content).digest()
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # The digest serves as a die, so that processes need no shared count of what they stored.
        if int.from_bytes(digest) % _PRUNE_EVERY_BYTES < len(content) + _LEAST_FILE_BYTES:
            _prune()
        draft.write_bytes(digest + content)
        draft.replace(folder() / name)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _prune() -> None:
    """Keep the files that were used last, by the system's own access times, which cost nothing.

    This needs no lock: a reader that has opened a file still has it, and a later one only misses.
    """
    files = []
    for entry in os.scandir(folder()):
        if re.fullmatch(_OURS, entry.name):
            with contextlib.suppress(OSError):
                status = entry.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    room = MOST_BYTES
    for _, size, path in sorted(files, reverse=True):
        room -= size + -size % _LEAST_FILE_BYTES
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


@contextlib.contextmanager
def exclusively(name: str) -> Iterator[None]:
    """Keep other processes from making the same thing, if the folder allows a lock."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(folder() / f"{name}.lock", "w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing is not enough if another thread has forked meanwhile.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield
