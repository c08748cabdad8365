"""Every snippet of the docs runs, and every message is real."""

import ast
import contextlib
import re
import subprocess
from pathlib import Path

import pytest

from runtime.errors import KINDS, RingsideError
from tests.docs.pages import FENCE, PAGES, ROOT, Notebook, blocks_of, shows
from tests.native.building import build
from tests.sharing.conftest import JOB_VARIABLES, new_host
from tests.sharing.test_cluster import Cluster

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
host = pytest.fixture(new_host, name="host")

# What the pages leave to the reader.
MY_PROGRAM = "import sys\ndef main(dev):\n    assert dev.zeros(int(sys.argv[2])).size\n"
SCHEDULER = "tls://head:8786"


def serve(host, monkeypatch, with_cluster):
    """Start a pool at `local`. Returns the address of the scheduler that it joins, if any."""
    Path("my_program.py").write_text(MY_PROGRAM)
    monkeypatch.setenv("TASK_SUBMIT_DIR", str(host.state))
    for name in JOB_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if not with_cluster:
        host.start_pool()
        return ""
    cluster = Cluster(host)
    monkeypatch.setenv("RINGSIDE_KEYS", str(cluster.keys))
    host.start_pool("--join", cluster.address, "--keys", cluster.keys)
    return cluster.address


@each_page
def test_snippets_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    blocks = list(blocks_of(page))
    snippets = [block for block in blocks if block.language in ("python", "diff")]
    code, scheduler = "".join(block.text for block in snippets), ""
    if "Pool(" in code or SCHEDULER in code:
        scheduler = serve(request.getfixturevalue("host"), monkeypatch, SCHEDULER in code)
    for block in blocks:
        if block.language == "c":
            command = re.search(r"// (cc .*)", block.text)[1].split()
            Path(next(word for word in command if word.endswith(".c"))).write_text(block.text)
            subprocess.run(command, check=True)
    for library in re.findall(r'"(\w+_kernel\.so)"', code):
        build(library, "KERNEL {}")
    with contextlib.closing(Notebook(page)) as notebook:
        for block in snippets:
            notebook.run(block._replace(text=block.text.replace(SCHEDULER, scheduler)))
        for result in notebook.names.get("results", ()):  # a failed job raises nothing
            assert result.status == 0, result.stderr


def test_the_tutorials_command_works(host):
    blocks = list(blocks_of(ROOT / "docs/tutorial.md"))
    program = ast.parse("".join(block.text for block in blocks if block.language == "python"))
    kept = [s for s in program.body if isinstance(s, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    (host.folder / "attention.py").write_text("\n".join(map(ast.unparse, kept)))
    [command] = [block.text for block in blocks if block.language == "sh"]
    result = host.run("bash", "-c", command)
    assert "attention passed: 24 tasks" in result.stdout, result.stderr
    assert (host.folder / "out/report.html").exists()


@each_page
def test_no_snippet_escapes_the_test_above(page):
    """As an indented block would, or one marked `py`."""
    assert not re.search(r"```(py|diff)", FENCE.sub("", page.read_text("utf-8")))
    assert not {block.language for block in blocks_of(page)} & {"", "py", "pycon", "python3"}


def test_the_errors_page_has_a_program_for_every_kind():
    page = ROOT / "docs/errors.md"
    headings = re.findall(r"^### `(.*)`$", page.read_text("utf-8"), re.M)
    outputs = [block.output for block in blocks_of(page) if block.language == "diff"]
    assert [re.match(r"\[([a-z-]+)", output)[1] for output in outputs] == headings
    assert headings == list(KINDS)
    with pytest.raises(KeyError):  # so the code can raise no other
        RingsideError("unlisted", "")


def test_a_message_may_be_shortened_but_not_changed():
    actual = "[assert] `k` on core aiv3: 3 is odd\n  at /a/b.py:7"
    assert shows("[assert] `k` on core aiv0: ... odd at c.py:1", actual)
    assert not shows("[assert] ... 4 is odd", actual)
    assert not shows("[compile] ...", actual)
