"""What a pool and its clients say to each other. Each message is one msgpack array.

A connection carries one request, and is never reopened, so no job can be sent twice:

    client: ["run", VERSION, submission]  or  ["check", VERSION, None]
    pool:   ["alive"], several times a second
            ["stdout", bytes], ["stderr", bytes], ["file", name, bytes], in pieces
            ["done", status, devices, error], where error is None or [class, kind, message]

Over TCP, the client answers each piece with a RECEIPT, and the pool stays only so far ahead.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack

from orchestrator.jobs.request import (
    DEFAULT_MAX_TIME,
    DEFAULT_TIMEOUT,
    format_ids,
    parse_ids,
    seconds,
)
from runtime import errors
from runtime.errors import RingsideError, invalid_args

VERSION = 2
RECEIPT = b""
BACKLOG = 1024
MAX_REQUEST_BYTES = 32 << 20
MAX_RETURNED_BYTES = 1 << 30
PIECE_BYTES = 1 << 18
ALIVE_SECONDS = 0.25
SILENCE_SECONDS = 5.0

Message = Sequence[Any]
Path = str | os.PathLike[str]


class PoolError(RingsideError):
    """The pool could not be reached or started, or was lost. Nothing is retried."""


def pool_error(message: str) -> PoolError:
    return PoolError("pool", message)


def unreachable(address: str) -> PoolError:
    return pool_error(
        f"no pool answers at {address}. Start one with `python -m orchestrator pool`."
    )


def lost(address: str) -> PoolError:
    return pool_error(
        f"lost the pool at {address}. The job may have run in part, and was not sent again."
    )


def senseless(what: object) -> PoolError:
    return pool_error(
        f"the pool sent a message that makes no sense: {what!r:.80}. "
        "Restart it if Ringside has been upgraded."
    )


class Submission(NamedTuple):
    """A program to run. `program` and `config` are names in `files`, or `program` an example's."""

    program: str
    args: list[str]
    platform: str
    config: str | None
    settings: dict[str, Any]
    files: dict[str, bytes]
    device: str | None  # ids, or None for any `device_num` devices
    device_num: int
    timeout: float
    max_time: float

    @property
    def devices_needed(self) -> int:
        return len(parse_ids(self.device)) if self.device else self.device_num

    def checked(self) -> "Submission":
        """Itself, or ValueError. A pool trusts its clients' code, but not their messages."""
        for name, kinds in _FIELD_TYPES.items():
            if not isinstance(getattr(self, name), kinds):
                raise ValueError(f"`{name}` cannot be {type(getattr(self, name)).__name__}")
        if not all(isinstance(word, str) for word in (*self.args, *self.settings, *self.files)):
            raise ValueError("arguments, and the names of settings and files, must be text")
        for name, content in self.files.items():
            if not is_inside_folder(name) or not isinstance(content, bytes):
                raise ValueError(f"{name!r} is not a file inside the job's folder")
        if self.device is not None and self.device_num not in (1, len(parse_ids(self.device))):
            raise ValueError("give the devices' ids or their number, not both")
        if self.device_num < 1:
            raise ValueError("`device_num` must be at least 1")
        return self._replace(timeout=seconds(self.timeout), max_time=seconds(self.max_time))


_FIELD_TYPES: dict[str, Any] = {
    "program": str,
    "args": list,
    "platform": str,
    "config": str | None,
    "settings": dict,
    "files": dict,
    "device": str | None,
    "device_num": int,
    "timeout": int | float,
    "max_time": int | float,
}


def prepare(
    program: Path,
    args: Iterable[object] = (),
    *,
    platform: str = "a5",
    config: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    files: Iterable[Path] = (),
    device: int | str | Sequence[int] | None = None,
    device_num: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    max_time: float = DEFAULT_MAX_TIME,
) -> Submission:
    """Read the local files that a job needs. A `program` that is not a file names an example."""
    contents: dict[str, bytes] = {}

    def send(path: Path) -> str:
        name = os.path.relpath(path)
        name = name if is_inside_folder(name) else os.path.basename(name)
        with open(path, "rb") as file:
            content = file.read(MAX_REQUEST_BYTES + 1)
        if contents.setdefault(name, content) != content:
            raise ValueError(f"two different files would both be called {name}")
        if sum(map(len, contents.values())) > MAX_REQUEST_BYTES:
            raise ValueError(f"{path} takes it past {errors.format_bytes(MAX_REQUEST_BYTES)}")
        return name

    try:
        if isinstance(files, str):
            raise ValueError("`files` must be a list, not one string")
        for path in files:
            send(path)
        is_file = os.path.isfile(program) or not os.fspath(program).isidentifier()
        return Submission(
            program=send(program) if is_file else os.fspath(program),
            args=words(args),
            platform=platform,
            config=None if config is None else send(config),
            settings=dict(settings or {}),
            files=contents,
            device=format_ids(device)
            if isinstance(device, list | tuple | range)
            else _text(device),
            device_num=device_num,
            timeout=timeout,
            max_time=max_time,
        ).checked()
    except (OSError, ValueError) as error:
        raise invalid_args(f"cannot send the job: {error}") from None


def words(args: Iterable[object]) -> list[str]:
    if isinstance(args, str) or not isinstance(args, Iterable):
        raise invalid_args(f"a program's arguments must be a list, not {args!r}")
    return [str(word) for word in args]


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def is_inside_folder(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)


# File names and arguments need not be UTF-8.
def pack(message: object) -> bytes:
    return msgpack.packb(message, unicode_errors="surrogateescape")


def unpack(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogateescape")


def unpacker() -> Any:
    return msgpack.Unpacker(unicode_errors="surrogateescape")


def pack_request(submission: Submission | None) -> bytes:
    """A request for a job, or with None for a health check."""
    try:
        request = pack(["check" if submission is None else "run", VERSION, submission])
        _check_size(request)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid_args(f"cannot send the job: {error}") from None
    return request


def unpack_request(request: bytes | bytearray) -> Submission | None:
    """Raises ValueError or TypeError."""
    _check_size(request)
    match unpack(request):
        case [_, int(version), _] if version != VERSION:
            raise ValueError(f"it speaks protocol {VERSION}, and the client {version}")
        case ["check", int(), None]:
            return None
        case ["run", int(), list(fields)]:
            return Submission(*fields).checked()
    raise ValueError("expected [kind, version, submission]")


def _check_size(request: bytes | bytearray) -> None:
    if len(request) > MAX_REQUEST_BYTES:
        raise ValueError(f"a pool takes at most {errors.format_bytes(MAX_REQUEST_BYTES)}")


def is_piece(message: Message) -> bool:
    match message:
        case ["stdout" | "stderr" | "file", *_]:
            return True
    return False


def failure(status: int, message: str, devices: Sequence[int] = ()) -> Message:
    """The last message of a job that was refused or cut short."""
    return ["done", status, devices, [RingsideError.__name__, "job", message]]
