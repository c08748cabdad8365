"""What a job asks for: devices, and time."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

DEFAULT_POOL = tuple(range(8))
MAX_DEVICE_ID = 1023
DEFAULT_TIMEOUT = 600.0
DEFAULT_MAX_TIME = 300.0


class Request(NamedTuple):
    """Exactly `ids`, or else any `number` devices of the pool that the two lists allow."""

    number: int = 0
    ids: Sequence[int] = ()
    default_pool: Sequence[int] = DEFAULT_POOL
    whitelist: Sequence[int] | None = None
    blacklist: Sequence[int] = ()

    def candidates(self, chosen_pool: Sequence[int] | None) -> list[int]:
        """The devices that would do, best first, given the pool set by `--devices`."""
        if self.ids or not self.number:
            return list(self.ids)
        return [
            device
            for device in chosen_pool or self.default_pool
            if device not in self.blacklist and (self.whitelist is None or device in self.whitelist)
        ]

    def __str__(self) -> str:
        if self.ids:
            return f"device {format_ids(self.ids)}"
        return f"{self.number or 'no'} device{'s' if self.number > 1 else ''}"


def parse_ids(text: str) -> list[int]:
    """`0`, `4-7` or `0,2-4` as ids, in the order written, each once."""
    ids: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_DEVICE_ID:
            raise ValueError(
                f"{text!r} is not a list of device ids from 0 to {MAX_DEVICE_ID}, "
                "such as 0, 4-7 or 0,2-4"
            )
        ids.update(dict.fromkeys(range(int(match[1]), int(match[2] or match[1]) + 1)))
    return list(ids)


def format_ids(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids))


def seconds(value: str | float) -> float:
    """A time limit, where 0 means none."""
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{value} is not a number of seconds, or 0 for no limit")
    return float(value)


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
