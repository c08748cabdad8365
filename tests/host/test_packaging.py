"""An installed copy works from an empty folder, with nothing taken from this checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from orchestrator.native_code import _MODULES, _SOURCES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("through_sdist", [False, True])
def test_a_wheel_runs_vector_example(tmp_path, through_sdist):
    def run(*command, cwd=ROOT, **environment):
        environment = {**os.environ, "PYTHONPATH": "", **environment}
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    build, source = (sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "-t"), ROOT
    if through_sdist:
        run(*build, "sdist")
        run("tar", "-xf", *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
        (source,) = tmp_path.glob("ringside-*/")
    run(*build, "wheel", cwd=source)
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


def test_the_runtime_is_rebuilt_when_any_of_its_sources_changes():
    script = (
        f"import sys, {', '.join(_MODULES)}\n"
        "for module in list(sys.modules.values()): print(getattr(module, '__file__', ''))"
    )
    loaded = map(
        Path, subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    )
    packages = [ROOT / name for name in ("runtime", "aicore_sim", "orchestrator")]
    ours = {path for path in loaded if any(map(path.is_relative_to, packages))}
    hashed = {path for pattern in _SOURCES for path in ROOT.glob(pattern)}
    assert ours and {path for path in ours - hashed if path.name != "__init__.py"} == set()
