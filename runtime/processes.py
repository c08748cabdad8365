"""Starting our own modules in a clean interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGES_ROOT = Path(__file__).parent.parent


def start_module(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Run it from this copy of Ringside, whatever the current folder holds.

    It gets a process group of its own, so that Ctrl-C reaches the host alone, which then decides.
    """
    paths = [str(PACKAGES_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    extra = options.pop("env", {})
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | extra,
        stdin=subprocess.DEVNULL,
        process_group=0,
        **options,
    )
