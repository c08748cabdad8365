"""Reads the Markdown pages, and runs their code. CONTRIBUTING.md has the conventions."""

import ast
import asyncio
import contextlib
import inspect
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from orchestrator import Device, RingsideError

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
_ERROR = re.compile(r"(?:error: )?(\[[a-z][a-z-]+(?: \d+)?\] .*)", re.S)


class Block(NamedTuple):
    language: str
    text: str
    line: int  # of its opening fence
    output: str  # a `text` block right after it, or the error that its section shows next


def blocks_of(page):
    text = page.read_text("utf-8")
    fences = list(FENCE.finditer(text))
    for fence, following in itertools.zip_longest(fences, fences[1:]):
        output = ""
        if following and following[1] == "text":
            between = text[fence.end() : following.start()]
            if between.isspace() or ("\n#" not in between and _ERROR.match(following[2])):
                output = following[2]
        yield Block(fence[1], fence[2], text.count("\n", 0, fence.start()) + 1, output)


def without(sign, diff):
    """One side of a diff. The other's lines stay as blanks, to keep the page's line numbers."""
    return "\n".join("" if line.startswith(sign) else line[1:] for line in diff.splitlines())


def shows(shown, actual):
    """Whether `shown` is the start of `actual`, where `...` stands for anything.

    Line breaks, source locations and the numbers of cores may differ.
    """

    def plain(text):
        text = re.sub(r"[\w./-]*\.py:\d+", "FILE:LINE", " ".join(text.split()))
        return re.sub(r"\b(ai[cv])\d+", r"\1", text)

    pieces = (re.escape(piece.strip()) for piece in plain(shown).split("..."))
    return bool(re.match(".*?".join(pieces), plain(actual)))


class Notebook:
    """Runs a page's blocks in order, in one namespace, in the current folder."""

    def __init__(self, page):
        self.page = page
        self.names = {"__name__": "__main__"}
        self._runs = itertools.count()

    def run(self, block):
        if block.language == "diff":
            self._fails(block, without("+", block.text))
            self._execute(block, without("-", block.text))
        elif _ERROR.match(block.output) and "except RingsideError" not in block.text:
            self._fails(block, block.text)
        else:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                self._execute(block, block.text)
            assert shows(block.output, printed.getvalue()), self._differs(block, printed.getvalue())

    def close(self):
        for device in self._devices():
            device.close()

    def _fails(self, block, code):
        with pytest.raises(RingsideError) as caught:
            self._execute(block, code)
        shown = _ERROR.match(block.output)
        assert shown and shows(shown[1], str(caught.value)), self._differs(block, caught.value)

    def _differs(self, block, actual):
        return f"{self.page.name}:{block.line} gives something else:\n{actual}"

    def _execute(self, block, code):
        # Kernels are compiled from their text, so the code needs a file.
        path = Path(f"{self.page.stem}_{next(self._runs)}.py").absolute()
        path.write_text("\n" * block.line + code, "utf-8")
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        result = eval(compile(path.read_text("utf-8"), path, "exec", flags), self.names)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        for device in self._devices():
            device.wait()
        for name in re.findall(r"^def (main|test_\w+)\(", code, re.M):
            with Device() as device:
                self.names[name](device)

    def _devices(self):
        return [x for x in self.names.values() if isinstance(x, Device) and not x.closed]
