"""The reference names the whole interface, and editors and type checkers can follow it."""

import ast
import dataclasses
import inspect
import itertools
import re
import subprocess
import sys

import jedi
import pytest

import orchestrator
from aicore_sim import lang as pl
from orchestrator import collectives
from runtime.settings import Faults, Settings
from tests.docs.pages import PAGES, ROOT

REFERENCE = "orchestration kernels instructions simt cooperation native settings"
TEXT = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in REFERENCE.split())
COLLECTIVES = [
    name
    for name, function in inspect.getmembers(collectives, inspect.isfunction)
    if not name.startswith("_") and "group" in function.__annotations__
]


def public(names):
    return [name for name in names if not name.startswith("_")]


def unmentioned(pattern, names):
    assert names
    return [name for name in names if not re.search(pattern.format(name), TEXT)]


def test_the_reference_names_every_name_of_the_language():
    assert not unmentioned(r"\bpl\.{}\b", pl.__all__)
    assert not unmentioned(r"[`.]{}`", [pipe.name for pipe in pl.Pipe])
    assert not unmentioned(r"fifo\.{}\(", ["push", "pop"])
    assert not unmentioned(r"`\.{}`", [*pl.Tensor.__annotations__, *pl.Tile.__annotations__])


def test_the_pages_use_no_name_that_the_language_lacks():
    for page in set(PAGES) - {ROOT / "CONTRIBUTING.md"}:  # which shows how to add one
        assert not set(re.findall(r"\bpl\.(\w+)", page.read_text("utf-8"))) - set(pl.__all__)


def test_the_reference_names_every_name_of_the_host():
    assert not unmentioned(r"`{}\b", orchestrator.__all__)
    for variable, name in {
        "dev": "Device",
        "t": "Tensor",
        "graph": "Graph",
        "group": "Group",
    }.items():
        assert not unmentioned(rf"\b{variable}\.{{}}\b", public(vars(getattr(orchestrator, name))))
    assert not unmentioned(r"`{}\(group", COLLECTIVES)
    options = list(inspect.signature(orchestrator.Device.submit).parameters)[3:]
    assert not unmentioned(r"\| `{}` \|", options)


def test_the_reference_names_every_setting():
    fields = [field.name for kind in (Settings, Faults) for field in dataclasses.fields(kind)]
    assert not unmentioned(r"\| `{}` \|", set(fields) - {"chip"})


def documented_variables():
    """Editors show the string that follows an assignment, though Python drops it."""
    for path in (ROOT / "aicore_sim/lang").glob("*.py"):
        for node, after in itertools.pairwise(ast.parse(path.read_text("utf-8")).body):
            if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr):
                yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)


def test_the_language_exports_all_that_it_imports():
    imported = {name for name in public(vars(pl)) if not inspect.ismodule(getattr(pl, name))}
    assert imported == set(pl.__all__)


def test_editors_can_document_every_name():
    variables = set(documented_variables())
    for name in set(pl.__all__) - variables:
        value = getattr(pl, name)
        assert inspect.isfunction(value) or inspect.isclass(value), name
        assert value.__doc__, name
        if inspect.isfunction(value):
            assert set(value.__annotations__) == {*inspect.signature(value).parameters, "return"}


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("from aicore_sim import lang as pl; pl.", pl.__all__),
        ("from orchestrator import ", orchestrator.__all__),
        ("import orchestrator; orchestrator.Device().", ["submit", "tensor", "wait"]),
        ("import orchestrator; orchestrator.Device().zeros(1).", ["numpy", "copy_from"]),
    ],
)
def test_jedi_completes_and_documents(typed, names, monkeypatch, tmp_path_factory):
    """Many editors use it. It reads the source, and runs none of it."""
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path_factory.getbasetemp()))
    script = jedi.Script(
        typed, project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment()
    )
    offered = {completion.name: completion for completion in script.complete()}
    assert not [name for name in names if name not in offered or not offered[name].docstring(True)]


def test_a_notebook_offers_the_names_that_are_imported_on_first_use():
    assert set(orchestrator.__all__) <= set(dir(orchestrator))


TYPED_NUMBERS = """
import numpy as np
from aicore_sim import lang as pl
from orchestrator import Device

@pl.kernel
def tiles(x: pl.In, out: pl.Out, n: int) -> None:
    t = pl.load(x, at=(np.int32(n), 0), shape=(8, 32))
    mask = (t == 0) & (t < 1) | ~(t != 2)
    for row in range(pl.abs(n)):
        pl.store(out[row:], np.float32(2) * pl.cast(mask, np.float32) + 2**t)
    pl.store(out, x)  # type: ignore[arg-type]
    pl.rowsum(t)  # type: ignore[attr-defined]

@pl.simt
def threads(words: pl.InOut) -> None:
    word = np.uint32(words[0])
    word = pl.shfl(word, 0)
    pl.atomic_or(words, pl.popc(word), word)

def main(dev: Device) -> None:
    dev.submit(threads, dev.zeros(33, np.uint32), threads=np.int64(32))
    dev.submit(threads, block=1)  # type: ignore[call-arg]
"""


def test_mypy_accepts_users_programs(tmp_path):
    """The lines that are marked as errors must be errors, too."""
    (tmp_path / "typed.py").write_text(TYPED_NUMBERS, "utf-8")
    programs = [tmp_path / "typed.py", "tests/workloads/test_user_kernels.py"]
    command = [sys.executable, "-m", "mypy", "--allow-untyped-defs", *programs]
    command.append("--cache-dir=.mypy_cache/users")  # other options would void the usual cache
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
