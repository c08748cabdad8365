"""An installed copy works from an empty folder, with nothing taken from this checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_runs_vector_example(tmp_path):
    def run(*command, cwd=ROOT, **environment):
        environment = {**os.environ, "PYTHONPATH": "", **environment}
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    # -S skips the .pth file of an editable install; the dependencies are named directly.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = (sys.executable, "-S", "-m", "orchestrator", "run", "vector_example")
    assert "passed" in run(*command, cwd=empty, PYTHONPATH=paths)
    assert not list(empty.iterdir())
