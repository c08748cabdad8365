"""Reads the statements of a kernel, and of the helpers that it calls, into IR."""

import ast
import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from aicore_sim import abi
from aicore_sim.compiler import ir, joins
from aicore_sim.compiler.allowances import allowances
from aicore_sim.compiler.builder import Builder, describe, escaped, is_constant
from aicore_sim.compiler.element_types import BOOL, I64
from aicore_sim.compiler.expressions import RESULT, ExpressionReader, Unreachable
from aicore_sim.compiler.surroundings import Surroundings, syntax_tree
from aicore_sim.compiler.table import INSTRUCTIONS
from aicore_sim.lang import Func, select
from aicore_sim.lang.definitions import Definition

_MAX_CALL_DEPTH = 32


class _Target:
    """The end of a region, and the paths that jump there."""

    def __init__(self, region: ir.Region | None = None) -> None:
        self.region = region or ir.Region()
        self.paths: list[joins.Path] = []


class FunctionReader(ExpressionReader):
    def __init__(self, b: Builder, surroundings: Surroundings, definition: Definition) -> None:
        super().__init__(b, surroundings, definition)
        self._is_kernel = definition is b.kernel
        self._returns = _Target(b.whole_kernel if self._is_kernel else None)
        self._loops: list[tuple[_Target, _Target]] = []  # for `break` and for `continue`

    def read_body(self, arguments: dict[str, Any]) -> Any:
        """Fill the function's region, and return its result."""
        self.names = arguments
        tree = syntax_tree(self.definition)
        body, self.allowed = tree.body, allowances(self.definition, tree)
        if not self._is_kernel:
            self.b.block.append(self._returns.region)
        paths = self.follow(self._returns.region.body, lambda: self._statements(body))
        if self._is_kernel:
            return None
        paths += self._returns.paths
        region = self._returns.region
        only_returns_at_end = len(paths) == 1 and paths[0].block is region.body
        if only_returns_at_end and type(region) is ir.Region:  # a SIMT call has a stack frame
            self.b.block[-1:] = [node for node in region.body if not isinstance(node, ir.Exit)]
        return self.meet([path._replace(names={RESULT: path.names[RESULT]}) for path in paths])

    def call_helper(self, helper: Func, arguments: dict[str, Any]) -> Any:
        caller = self.b.place
        if len(caller.calls) >= _MAX_CALL_DEPTH:
            self.b.place = ir.Place(caller.source, caller.calls[-1:])
            raise self.b.error(
                f"calls of `{helper.name}` nest more than {_MAX_CALL_DEPTH} deep. Helpers are "
                "inlined, so only a constant can end a recursion: use a loop."
            )
        # Not restored here: `read` does that for the call as a whole.
        self.b.place = caller._replace(calls=(caller.source, *caller.calls))
        return type(self)(self.b, self.surroundings, helper).read_body(arguments)

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self.read(node)

    def _jump(self, target: _Target, result: Any = None) -> None:
        self.b.block.append(ir.Exit(target.region))
        target.paths.append(joins.Path(self.b.block, self.names | {RESULT: result}))
        raise Unreachable

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.read(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.read(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(node.target, self.read(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            holder, key = self.read(target.value), self.read(target.slice)
            value = self.operate(node.op, self.item(holder, key), self.read(node.value))
            self._set_item(holder, key, value)
            return
        old = self.read(target)
        value = self.operate(node.op, old, self.read(node.value))
        if ir.is_buffer_view(old):  # in place, as with a view in numpy
            self._set_item(old, ..., value)
        elif isinstance(old, ir.Tile) and old.storage.viewed:
            name, buffer = ast.unparse(target), min(old.storage.viewed, key=lambda x: x.label)
            raise self.b.error(joins.mixed_view_problem(name, buffer, "it cannot change in place"))
        else:
            self._assign(target, value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._refuse_lost_output(target.id, value)
            self.names[target.id] = value
            held = value.storage if isinstance(value, ir.Tile) else value
            held = held.buffer if isinstance(held, ir.Window) else held
            held = held.slot if isinstance(held, ir.Buffer) else held
            if isinstance(held, ir.Storage) and held.name is None:
                held.name = target.id
        elif isinstance(target, ast.Subscript):
            self._set_item(self.read(target.value), self.read(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                raise self.b.error(
                    f"cannot unpack {describe(value)} into {len(target.elts)} names."
                )
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)
        else:
            raise self.unsupported(f"assigning to `{ast.unparse(target)}`")

    def _refuse_lost_output(self, name: str, value: Any) -> None:
        """`out = a + b` looks like a store, and would silently leave the tensor as it was."""
        old = self.names.get(name)
        if not isinstance(old, ir.View) or (old.tensor.name, old.tensor.direction) != (name, "out"):
            return
        nodes = ast.walk(syntax_tree(self.definition))
        uses = (node.ctx for node in nodes if isinstance(node, ast.Name) and node.id == name)
        if not any(isinstance(use, ast.Load) for use in uses):
            store = f"pl.store({name}, ...)" if isinstance(value, ir.Tile) else f"{name}[i] = ..."
            raise self.b.error(
                f"this only gives the name `{name}` a new meaning, and writes nothing to the "
                f"tensor. Store the result with `{store}`."
            )

    def _set_item(self, holder: Any, key: Any, value: Any) -> None:
        build = self.meaning(holder, "[]=")
        if build is None:
            raise self.b.error(f"{describe(holder)} is a value, and cannot be changed in place.")
        build(self.b, holder, key, value)

    def _If(self, node: ast.If) -> None:
        self.branch(
            self.condition(node.test),
            lambda: self._statements(node.body),
            lambda: self._statements(node.orelse),
        )

    def _Return(self, node: ast.Return) -> None:
        result = node.value and self.read(node.value)
        if self._is_kernel and result is not None:
            raise self.b.error("a kernel returns nothing. Store its result in a `pl.Out` tensor.")
        self._jump(self._returns, result)

    def _Break(self, node: ast.Break) -> None:
        self._jump(self._loops[-1][0])

    def _Continue(self, node: ast.Continue) -> None:
        self._jump(self._loops[-1][1])

    def _Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            template, values = self._assert_message(node)
            self.b.check(False, "assert", template, *values)
            self._jump(_Target(self.b.whole_kernel))

        self.branch(self.condition(node.test), lambda: None, fail)

    def _assert_message(self, node: ast.Assert) -> tuple[str, list[ir.Value]]:
        values: list[ir.Value] = []

        def has_field(x: Any) -> bool:
            integral = isinstance(x, ir.Value) and not x.dtype.is_float
            return integral and len(values) < abi.FAULT_VALUES

        def shown(x: Any) -> str:
            if not has_field(x):
                return escaped(str(x) if is_constant(x) else f"<{describe(x)}>")
            values.append(x)
            return f"{{{len(values) - 1}}}"

        message = ""
        if node.msg:
            parts = node.msg.values if isinstance(node.msg, ast.JoinedStr) else [node.msg]
            nodes = [part.value if isinstance(part, ast.FormattedValue) else part for part in parts]
            message = ": " + "".join(shown(self.read(part)) for part in nodes)
        used = dict.fromkeys(n.id for n in ast.walk(node.test) if isinstance(n, ast.Name))
        facts = [f"{n} = {shown(self.names[n])}" for n in used if has_field(self.names.get(n))]
        where = f" with {', '.join(facts)}" if facts else ""
        return f"`assert {escaped(ast.unparse(node.test))}` failed{where}{message}", values

    def _While(self, node: ast.While) -> None:
        self._loop(node, lambda: self.condition(node.test))

    def _For(self, node: ast.For) -> None:
        call = node.iter
        if not isinstance(call, ast.Call) or self.read(call.func) is not range:
            self._unrolled(node, self.read(call))
            return
        b = self.b
        bounds = [b.index(x, "an argument of `range`") for x in self._items(call.args)]
        if call.keywords or not 1 <= len(bounds) <= 3:
            raise b.error("`range` takes one to three positional arguments.")
        start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        b.check(b.apply(operator.ne, step, 0), "assert", "the step of `range` is zero.")
        upward = b.apply(operator.gt, step, 0)
        counter = ir.Value(I64, weak=True)
        counter.counts_range = start, stop, step
        if upward is True and isinstance(start, int) and start >= 0:
            counter.below = stop

        def precedes(i: ir.Index, j: ir.Index) -> Any:
            if is_constant(upward):
                return b.apply(operator.lt if upward else operator.gt, i, j)
            return b.apply(select, upward, b.apply(operator.lt, i, j), b.apply(operator.gt, i, j))

        def set_counter(value: ir.Index) -> None:
            b.emit(INSTRUCTIONS["assign"], [b.convert(value, I64, weak=True)], counter)

        def advance() -> None:
            following = b.add(counter, step)
            if step not in (1, -1):  # a longer step could overflow, and so miss `stop`
                following = b.apply(select, precedes(counter, following), following, stop)
            set_counter(following)

        set_counter(start)
        runs_once = precedes(start, stop) is True
        self._loop(node, lambda: precedes(counter, stop), counter, advance, runs_once)

    def _iteration(self, node: ast.For | ast.While, item: Any, done: _Target) -> list[joins.Path]:
        """Read the body once. Returns the paths that go on to the next iteration."""

        def body() -> None:
            if isinstance(node, ast.For):
                self._assign(node.target, item)
            self._statements(node.body)

        if node.orelse:
            raise self.unsupported("`else` after a loop")
        again = _Target()
        self.b.block.append(again.region)
        self._loops.append((done, again))
        paths = self.follow(again.region.body, body)
        self._loops.pop()
        return paths + again.paths

    def _unrolled(self, node: ast.For, items: Any) -> None:
        if not isinstance(items, tuple):
            raise self.b.error(f"`for` runs over `range(...)` or a tuple, not {describe(items)}.")
        done = _Target()

        def iterations() -> None:
            for item in items:
                self.meet(self._iteration(node, item, done))

        self.b.block.append(done.region)
        self.meet(self.follow(done.region.body, iterations) + done.paths)

    def _loop(
        self,
        node: ast.For | ast.While,
        test: Callable[[], Any],
        item: ir.Value | None = None,
        advance: Callable[[], None] = lambda: None,
        runs_once: bool = False,
    ) -> None:
        b, before = self.b, self.names
        assigned = dict.fromkeys(
            n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        )
        outer = {leaf for value in before.values() for leaf in joins.leaves(value)}
        carried = {name: joins.loosened(before.get(name, joins.UNASSIGNED)) for name in assigned}
        returns_before = len(self._returns.paths)
        # The body decides the types of the variables that it carries round, and depends on them.
        # So it is read again until they settle.
        while True:
            self.names = before | carried
            del self._returns.paths[returns_before:]
            done, loop = _Target(), ir.Loop(b.place)
            goes_on, repeats = True, []
            with b.inside(loop.body), contextlib.suppress(Unreachable):
                goes_on = test()
                if goes_on is not True:
                    leave = ir.If(b.convert(goes_on, BOOL), b.place)
                    leave.otherwise.append(ir.Exit(done.region))
                    b.block.append(leave)
                if goes_on is not False:
                    repeats = self._iteration(node, item, done)
                    advance()
            paths = repeats + done.paths
            own = {leaf for value in carried.values() for leaf in joins.leaves(value)} - outer
            settled = {
                name: joins.join(b, [value, *(path.names[name] for path in paths)], own)
                for name, value in carried.items()
            }
            if all(settled[name] is carried[name] for name in carried):
                break
            carried = settled

        joins.assign(b, joins.Path(b.block, before), carried)
        done.region.body.append(loop)
        b.block.append(done.region)
        # A name that is new in the loop has a value after it only if the body is sure to run.
        last_paths = done.paths if goes_on is True else paths if runs_once else []
        fresh = {
            name: joins.detached(joins.join(b, [path.names[name] for path in last_paths]))
            for name in carried
            if last_paths and isinstance(carried[name], joins.Unusable)
        }
        for path in paths:
            is_last = any(path is last for last in last_paths)
            joins.assign(b, path, carried | fresh if is_last else carried)
        if not last_paths and (goes_on is True or runs_once):
            raise Unreachable
        self.names = before | carried | fresh
