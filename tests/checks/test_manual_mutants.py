"""Every flag, barrier and flush of the manual-sync examples is needed, and missed if removed."""

import re

import pytest

from orchestrator import RingsideError
from orchestrator.examples import bundled

SOURCES = {name: path.read_text() for name, path in bundled().items()}
SOURCES = {name: text for name, text in SOURCES.items() if 'sync="manual"' in text}
STEP = re.compile(r"^ +pl\.(set_flag|wait_flag|pipe_barrier|dcci)\((\w+, \w+)?")
# With its wait gone, a flag is set twice or left set.
KINDS = {
    "set_flag": {"deadlock"},
    "wait_flag": {"pipe-hazard"},
    "pipe_barrier": {"pipe-hazard"},
    "dcci": {"unflushed-store", "stale-read"},
}


def mutants():
    for name, text in SOURCES.items():
        steps = {n: m for n, line in enumerate(text.split("\n")) if (m := STEP.match(line))}
        for number, step in steps.items():
            yield pytest.param(name, [number], KINDS[step[1]], None, id=f"{name}:{number + 1}")
        # Without both its halves, only the accesses themselves can show that a flag is missing.
        for pipes in dict.fromkeys(step[2] for step in steps.values() if step[2]):
            numbers = [number for number, step in steps.items() if step[2] == pipes]
            yield pytest.param(name, numbers, {"pipe-hazard"}, pipes, id=f"{name}:{pipes}")


@pytest.mark.parametrize("name", SOURCES)
def test_the_example_passes(device, module_from, name):
    module_from(SOURCES[name]).main(device)


@pytest.mark.parametrize(("name", "removed", "kinds", "pipes"), list(mutants()))
def test_the_mutant_is_caught(device, module_from, name, removed, kinds, pipes):
    lines = SOURCES[name].split("\n")
    for number in removed:
        lines[number] = re.sub(r"\S.*", "pass", lines[number])
    with pytest.raises(RingsideError) as caught:
        module_from("\n".join(lines)).main(device)
    assert caught.value.kind in kinds
    if pipes:
        src, dst = pipes.split(", ")
        assert f"`pl.wait_flag(pl.Pipe.{src}, pl.Pipe.{dst}, " in caught.value.message
