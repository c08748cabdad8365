"""The comment `# ringside: allow(kind, ...)`, which accepts a hazard at its own line."""

import ast
import re
import tokenize

from aicore_sim.lang.definitions import Definition
from runtime.errors import CompileError, SourceLine

HAZARDS = (
    "uninitialized",
    "data-race",
    "pipe-hazard",
    "stale-read",
    "unflushed-store",
    "false-sharing",
)
_MARKER = re.compile(r"#\s*ringside\s*:", re.IGNORECASE)
_ALLOW = re.compile(r"\s*allow\s*\(([^)]*)\)", re.IGNORECASE)


def allowances(definition: Definition, tree: ast.FunctionDef) -> dict[int, frozenset[str]]:
    """The kinds allowed on each line. A comment covers all the lines of its own statement."""
    lines = definition.file_lines[tree.lineno - 1 : tree.end_lineno]
    if not any(map(_MARKER.search, lines)):
        return {}
    found: dict[int, frozenset[str]] = {}
    first, kinds = 0, frozenset[str]()
    for token in tokenize.generate_tokens(iter(lines).__next__):
        line = tree.lineno + token.start[0] - 1
        if token.type == tokenize.NEWLINE:
            found.update(dict.fromkeys(range(first, line + 1), kinds))
            first, kinds = 0, frozenset()
        elif token.type == tokenize.COMMENT:
            for marker in _MARKER.finditer(token.string):
                kinds |= _kinds(definition, line, token.string[marker.end() :], bool(first))
        elif token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
            first = first or line
    return found


def _kinds(definition: Definition, line: int, text: str, in_statement: bool) -> frozenset[str]:
    match = _ALLOW.match(text)
    kinds = frozenset(match[1].lower().replace(",", " ").split() if match else ())
    if not kinds:
        problem = "write this comment as `# ringside: allow(kind)`."
    elif unknown := sorted(kinds.difference(HAZARDS)):
        problem = f"`{unknown[0]}` is not a hazard. These can be allowed: {', '.join(HAZARDS)}."
    elif not in_statement:
        problem = "this comment allows nothing. Put it at the end of the line that is reported."
    else:
        return kinds
    where = SourceLine(definition.source.file, line).quoted("at")
    raise CompileError("compile", f"`{definition.name}`: {problem}\n{where}")
