"""`python -m orchestrator bundle`, and the bundles that `inspect` prints."""

import re
from pathlib import Path

import numpy as np
import pytest

from orchestrator.cli import main

X = np.arange(64, dtype=np.float32).reshape(4, 16) - 20
MANUAL = (Path(__file__).parents[2] / "docs/bundles.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    text = re.search(r"```text\n(.*?)```", MANUAL, re.DOTALL)[1]
    Path("clip.pto").write_text(text, encoding="utf-8-sig", newline="\r\n")


def test_the_manuals_example(capsys):
    command = re.search(r"python -m orchestrator (bundle clip.pto .*)", MANUAL)[1]
    assert main(command.split()) == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.where(X > 0, X, np.float32(0.5)))
    assert "u#1: 4x16 predicate\n[[0 0" in capsys.readouterr().out


def test_a_fault_names_its_line_and_writes_no_file(capsys):
    assert main(["bundle", "clip.pto", "--load", "a0=x.npy", "--store", "a1=out.npy"]) == 1
    assert re.search(
        r"Fault_TileLegality: nothing has set.*\n  at clip.pto:\d+", capsys.readouterr().err
    )
    assert not Path("out.npy").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pto", "cannot read missing.pto"),
        ("x.npy", "as UTF-8 text"),
        ("clip.pto --load a0=clip.pto", "as a .npy file"),
        ("clip.pto --reg q1=3", "not one of the registers"),
        ("clip.pto --reg a2=1,5", "64-bit number"),
        ("clip.pto --tile z=x.npy", "the hands are"),
    ],
)
def test_bad_usage(capsys, arguments, message):
    assert main(["bundle", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_what_inspect_prints_runs(capsys):
    shapes = ["--arg", "x=float32[4,16]", "--arg", "out=float32[4,16]"]
    assert main(["inspect", "vector_example:add_scalar", *shapes]) == 0
    text = capsys.readouterr().out.partition("\nBundles\n")[2]
    assert "s0 holds `amount`" in text
    Path("printed.pto").write_text(text)
    options = ["--load", "x=x.npy", "--store", "out=out.npy", "--reg", "s0=2.5"]
    assert main(["bundle", "printed.pto", *options]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), X + 2.5)
