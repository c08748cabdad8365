"""Logs go to stderr, and leave the user's own structlog configuration alone."""

import sys
from typing import Any


def logger() -> Any:
    import structlog  # few runs log anything, and the import takes a tenth of a small one

    renderer = structlog.dev.ConsoleRenderer(colors=False)
    return structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr), [structlog.processors.add_log_level, renderer]
    )
