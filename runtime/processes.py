"""Starting our own modules in a clean interpreter."""

import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

PACKAGES_ROOT = Path(__file__).parent.parent


def start_module(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Run it from this copy of Ringside, whatever the current folder holds.

    It gets a process group of its own, so that Ctrl-C reaches the host alone, which then decides.
    """
    # Named here, site-packages would come first, and an old backport would hide a standard module.
    is_installed = str(PACKAGES_ROOT) in (*site.getsitepackages(), site.getusersitepackages())
    paths = [] if is_installed else [str(PACKAGES_ROOT)]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        process_group=0,
        **options,
    )
