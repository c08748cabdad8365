"""A sign of life that other processes can sleep on.

A beacon is a named pipe that only its owner may write. The kernel wakes every reader when the
owner closes it or dies, so nobody polls, and no process id has to be trusted.
"""

import math
import os
import select
from collections.abc import Iterable


def light(path: str) -> int:
    """Make a beacon, which stays lit until the returned descriptor is closed."""
    os.mkfifo(path)
    os.chmod(path, 0o644)
    return os.open(path, os.O_RDWR)


def watch(path: str) -> int | None:
    """A descriptor that becomes ready when the beacon goes out, or None if it already has."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    try:
        os.read(descriptor, 1)
    except BlockingIOError:  # an empty pipe blocks only while it has a writer
        return descriptor
    os.close(descriptor)
    return None


def ready(descriptors: Iterable[int], timeout: float) -> set[int]:
    """Those that can be read or have hung up, after waiting at most `timeout` for the first."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = math.ceil(min(max(timeout, 0), 3600) * 1000)
    return {descriptor for descriptor, _ in poller.poll(milliseconds)}
