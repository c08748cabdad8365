"""How a job ended, put together from a pool's messages."""

import codecs
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.pool.protocol import Message, is_inside_folder, senseless
from runtime.errors import RingsideError

OnOutput = Callable[[str, str], object]  # takes "stdout" or "stderr", and the text


class Result(NamedTuple):
    """How a job ended. `status` is as for `task-submit`; `files` are those that it wrote."""

    status: int
    stdout: str
    stderr: str
    error: RingsideError | None
    files: dict[str, bytes]
    devices: list[int]
    attempts: int = 1  # more only if a cluster lost a worker while it had this job

    def for_python(self) -> "Result":
        return self._replace(error=self.error and in_python_terms(self.error))


class Collector:
    """Builds a result from a pool's messages. Output goes to `on_output`, or else is kept."""

    def __init__(self, on_output: OnOutput | None = None) -> None:
        self.result: Result | None = None
        self._output: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._on_output = on_output or (lambda stream, text: self._output[stream].append(text))
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("surrogateescape") for stream in self._output}
        self._files: dict[str, io.BytesIO] = {}

    def take(self, message: Message) -> None:
        match message:
            case ["alive"]:
                pass
            case ["stdout" | "stderr" as stream, bytes(data)]:
                self._on_output(stream, self._decoders[stream].decode(data))
            case ["file", str(name), bytes(data)] if is_inside_folder(name):
                self._files.setdefault(name, io.BytesIO()).write(data)
            case ["done", int(status), devices, error]:
                for stream, decoder in self._decoders.items():
                    if rest := decoder.decode(b"", final=True):
                        self._on_output(stream, rest)
                self.result = Result(
                    status,
                    "".join(self._output["stdout"]),
                    "".join(self._output["stderr"]),
                    error and _rebuilt(*error),
                    {name: file.getvalue() for name, file in self._files.items()},
                    list(devices),
                )
            case _:
                raise senseless(message)


def in_python_terms(error: RingsideError) -> RingsideError:
    """Messages about a job name the commands' options. A caller in Python gave keywords."""

    def keyword(option: re.Match[str]) -> str:
        return f"`{option[1].replace('-', '_')}{f'={option[2]}' if option[2] else ''}`"

    if error.kind not in ("job", "pool", "config"):
        return error
    options = r"`?--(device-num|max-time|timeout)(?: (\d+))?`?"
    return type(error)(error.kind, re.sub(options, keyword, error.message))


def _rebuilt(class_name: str, kind: str, message: str) -> RingsideError:
    known = {each.__name__: each for each in RingsideError.__subclasses__()}
    return known.get(class_name, RingsideError)(kind, message)
