"""Imports flow one way: between packages, between the folders of one, and between modules."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["runtime", "aicore_sim", "orchestrator", "benchmarks", "tests"]


def imported_by(node):
    """Those inside functions too, but not those that only a type checker sees."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "a relative import"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from imported_by(child)


def cycle_among(sources):
    """`sources` has each module's text. Returns the modules or folders of a cycle, if any."""
    graph = graphlib.TopologicalSorter({LAYERS[n + 1]: [LAYERS[n]] for n in range(len(LAYERS) - 1)})
    for module, source in sources.items():
        for name in imported_by(ast.parse(source)):
            if (other := name if name in sources else name.rpartition(".")[0]) not in sources:
                continue
            graph.add(f"{module}.py", f"{other}.py")
            # Where the two paths part, the one branch as a whole depends on the other.
            ours, theirs = module.split("."), other.split(".")
            for depth in range(1, min(len(ours), len(theirs)) + 1):
                if ours[:depth] != theirs[:depth]:
                    graph.add(".".join(ours[:depth]), ".".join(theirs[:depth]))
                    break
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_imports_flow_one_way():
    paths = (path.relative_to(ROOT) for layer in LAYERS for path in ROOT.glob(f"{layer}/**/*.py"))
    sources = {
        ".".join(path.with_suffix("").parts).removesuffix(".__init__"): (ROOT / path).read_text()
        for path in paths
    }
    assert "orchestrator.device" in sources
    assert cycle_among(sources) is None


@pytest.mark.parametrize(
    "sources",
    [
        {"benchmarks.a": "from tests.b import c", "tests.b": ""},
        {"runtime.a": "def f():\n import runtime.b", "runtime.b": "from runtime import a"},
        {"runtime": "from runtime.a import b", "runtime.a": "from runtime import c"},
        {"runtime.x.a": "import runtime.b", "runtime.b": "import runtime.x.c", "runtime.x.c": ""},
    ],
)
def test_each_kind_of_cycle_is_found(sources):
    assert cycle_among(sources)
