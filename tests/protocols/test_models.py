"""spin checks the protocols with stores allowed to reorder, which x86 would never show."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs the spin model checker")


def check(folder, model, omitted):
    shutil.copytree(Path(__file__).parent, folder, dirs_exist_ok=True)
    for command in (
        ["spin", f"-DOMIT={omitted}", "-a", f"{model}.pml"],
        ["cc", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-w20"],
    ):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert "depth too small" not in result.stdout
    return result.stdout


@pytest.mark.parametrize("model", ["ring", "completion", "sleep", "signal"])
def test_the_protocol_holds(tmp_path, model):
    report = check(tmp_path, model, 0)
    assert "errors: 0" in report
    assert "Search not completed" not in report


@pytest.mark.parametrize(
    ("model", "omitted", "symptom"),
    [
        *(("ring", number, "assertion violated") for number in (1, 2)),
        *(("completion", number, "assertion violated") for number in (1, 2, 3)),
        *(("sleep", number, "invalid end state") for number in (1, 2)),
        *(("signal", number, "invalid end state") for number in (1, 2)),
    ],
)
def test_each_ordering_is_needed(tmp_path, model, omitted, symptom):
    assert re.search(f"pan:1: {symptom}", check(tmp_path, model, omitted))
