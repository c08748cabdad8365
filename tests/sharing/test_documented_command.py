"""The command that opens docs/sharing.md, exactly as people type it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_it_runs_the_system_test_on_two_devices(host):
    command = re.search(r"```sh\n(.*?)```", (ROOT / "docs/sharing.md").read_text(), re.S)[1]
    assert "tests/st/test_simt_basic.py" in command
    result = host.run("bash", "-c", command, cwd=ROOT)
    assert result.returncode == 0, result.stdout
    assert "acquired device 0,1" in result.stdout and "1 passed" in result.stdout
