"""Where the user's program made a call, kept cheaply until an error needs the line."""

import sys
import traceback
from types import CodeType

from runtime.errors import SourceLine
from runtime.processes import PACKAGES_ROOT

CallSite = tuple[CodeType, int]  # the code, and the offset of its current instruction


def caller() -> CallSite:
    """The site that called the function that calls this."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of its traceback that are not Ringside's own."""
    ours = tuple(
        str(PACKAGES_ROOT / name) + "/" for name in ("runtime", "aicore_sim", "orchestrator")
    )
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(ours)]


def source_of(site: CallSite) -> SourceLine:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return SourceLine(code.co_filename, next(lines, code.co_firstlineno))
