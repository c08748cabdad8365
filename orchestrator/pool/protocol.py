"""What a pool and its clients say to each other. Each message is one msgpack array.

A connection carries one request, and is never reopened, so no job can be sent twice:

    client: ["run", VERSION, submission]  or  ["check", VERSION, None]
    pool:   ["alive"], several times a second
            ["stdout", bytes], ["stderr", bytes], ["file", name, bytes], in pieces
            ["done", status, devices, error], where error is None or [class, kind, message]
"""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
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

VERSION = 1
MAX_REQUEST_BYTES = 32 << 20
MAX_RETURNED_BYTES = 1 << 30
PIECE_BYTES = 1 << 18
ALIVE_SECONDS = 0.25
SILENCE_SECONDS = 5.0

Message = Sequence[Any]
Path = str | os.PathLike[str]
OnOutput = Callable[[str, str], object]  # takes "stdout" or "stderr", and the text


class PoolError(RingsideError):
    """The pool could not be reached or started, or was lost. Nothing is retried."""


def pool_error(message: str) -> PoolError:
    return PoolError("pool", message)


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


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogateescape")


def unpacker() -> Any:
    return msgpack.Unpacker(unicode_errors="surrogateescape")


def failure(status: int, message: str, devices: Sequence[int] = ()) -> Message:
    """The last message of a job that was refused or cut short."""
    return ["done", status, devices, [RingsideError.__name__, "job", message]]


class Result(NamedTuple):
    """How a job ended. `status` is as for `task-submit`; `files` are those that it wrote."""

    status: int
    stdout: str
    stderr: str
    error: RingsideError | None
    files: dict[str, bytes]
    devices: list[int]
    attempts: int = 1  # more only if a cluster lost a worker while it had this job


class Collector:
    """Builds a result from a pool's messages. Output goes to `on_output`, or else is kept."""

    def __init__(self, on_output: OnOutput | None = None) -> None:
        self.result: Result | None = None
        self._output: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._on_output = on_output or (lambda stream, text: self._output[stream].append(text))
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("surrogateescape") for stream in self._output}
        self._files: dict[str, list[bytes]] = {}

    def take(self, message: Message) -> None:
        match message:
            case ["alive"]:
                pass
            case ["stdout" | "stderr" as stream, bytes(data)]:
                self._on_output(stream, self._decoders[stream].decode(data))
            case ["file", str(name), bytes(data)] if is_inside_folder(name):
                self._files.setdefault(name, []).append(data)
            case ["done", int(status), devices, error]:
                for stream, decoder in self._decoders.items():
                    if rest := decoder.decode(b"", final=True):
                        self._on_output(stream, rest)
                self.result = Result(
                    status,
                    "".join(self._output["stdout"]),
                    "".join(self._output["stderr"]),
                    error and _rebuilt(*error),
                    {name: b"".join(pieces) for name, pieces in self._files.items()},
                    list(devices),
                )
            case _:
                raise pool_error(f"the pool sent a message that makes no sense: {message!r:.80}")


def _rebuilt(class_name: str, kind: str, message: str) -> RingsideError:
    known = {each.__name__: each for each in RingsideError.__subclasses__()}
    return known.get(class_name, RingsideError)(kind, message)
