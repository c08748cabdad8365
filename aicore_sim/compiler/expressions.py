"""Reads the expressions of a kernel or helper."""

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from aicore_sim.compiler import ir, joins
from aicore_sim.compiler.builder import Builder, describe, is_constant, is_scalar
from aicore_sim.compiler.hints import instead_of, instead_of_keywords
from aicore_sim.compiler.surroundings import Surroundings, is_pure
from aicore_sim.compiler.table import SPELLINGS
from aicore_sim.lang import Func, Kernel
from aicore_sim.lang.definitions import Definition
from runtime.errors import CompileError, SourceLine

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
RESULT = "the result"  # a name that no variable can have
_signature = functools.lru_cache(maxsize=256)(inspect.signature)


class Unreachable(Exception):
    """Control never gets past what was just read."""


class ExpressionReader:
    """Reads one call of one function. The method `_Name` reads an `ast.Name`, and so on."""

    def __init__(self, b: Builder, surroundings: Surroundings, definition: Definition) -> None:
        self.b = b
        self.surroundings = surroundings
        self.definition = definition
        self.names: dict[str, Any] = {}
        self.allowed: dict[int, frozenset[str]] = {}  # the hazards, by line
        self._allowed_by_caller = b.place.allowed

    def call_helper(self, helper: Func, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def read(self, node: ast.stmt | ast.expr) -> Any:
        outer = self.b.place
        source = SourceLine(self.definition.source.file, node.lineno)
        allowed = self._allowed_by_caller.union(self.allowed.get(node.lineno, ()))
        self.b.place = ir.Place(source, outer.calls, allowed)
        try:
            self.b.count_step()
            return getattr(self, f"_{type(node).__name__}", self._refuse)(node)
        finally:
            self.b.place = outer

    def _refuse(self, node: ast.AST) -> None:
        raise self.unsupported(f"`{ast.unparse(node).splitlines()[0]}`")

    def unsupported(self, what: str, hint: str = "") -> CompileError:
        return self.b.error(
            f"{what} is not part of the kernel language (see docs/kernels.md).{hint}"
        )

    def follow(self, block: ir.Block, read: Callable[[], Any]) -> list[joins.Path]:
        """Read into a block. Returns the path out of its end, if control can get there."""
        before, self.names = self.names, dict(self.names)
        try:
            with self.b.inside(block):
                self.names[RESULT] = read()
            return [joins.Path(block, self.names)]
        except Unreachable:
            return []
        finally:
            self.names = before

    def meet(self, paths: Sequence[joins.Path]) -> Any:
        """Go on from where these paths meet, and return their result."""
        if not paths:
            raise Unreachable
        self.names = joins.merge(self.b, paths)
        return self.usable(self.names.pop(RESULT, None), RESULT)

    def usable(self, value: Any, what: str) -> Any:
        if isinstance(value, joins.Unusable):
            raise self.b.error(f"{what} {value.reason}")
        return value

    def branch(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Read one alternative if the condition is a constant, else both."""
        condition = self.b.truth(condition)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        node = ir.If(condition, self.b.place)
        self.b.block.append(node)
        return self.meet(self.follow(node.then, then) + self.follow(node.otherwise, otherwise))

    def condition(self, node: ast.expr) -> Any:
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self.condition)
        return self.b.truth(self.read(node))

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            if any(map(is_scalar, operands)) and not any(x is None for x in operands):
                raise self.b.error("compare numbers with `==`, not `is`.")
            return (operands[0] is operands[1]) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            item, items = self.b.static(operands, "an operand of `in`")
            return self.b.fold(operator.contains, items, item) == isinstance(op, ast.In)
        function = _OPERATORS[type(op)]
        if all(isinstance(operand, tuple) for operand in operands):
            if function is not operator.add:
                operands = self.b.static(operands, "a tuple that is compared")
            return self.b.fold(function, *operands)
        return self.b.apply(function, *operands)

    def meaning(self, holder: Any, name: str) -> Callable[..., Any] | None:
        """What the table says of an attribute or index of this object, or of its class."""
        kind: Any = type(holder)
        own = SPELLINGS.get((holder, name)) if kind.__hash__ is object.__hash__ else None
        return own or SPELLINGS.get((kind, name))

    def item(self, holder: Any, key: Any) -> Any:
        if build := self.meaning(holder, "[]"):
            return build(self.b, holder, key)
        if not isinstance(holder, tuple | str):
            raise self.b.error(f"{describe(holder)} cannot be indexed.")
        if isinstance(key, slice):
            key = slice(*self.b.static((key.start, key.stop, key.step), "a slice of a tuple"))
        return self.b.fold(operator.getitem, holder, self.b.static(key, "an index into a tuple"))

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        function = self.definition.function
        if node.id in self.names or node.id in function.__code__.co_varnames:
            return self.usable(self.names.get(node.id, joins.UNASSIGNED), f"`{node.id}`")
        return self.surroundings.name(function, node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        holder = self.read(node.value)
        if build := self.meaning(holder, node.attr):
            return build(self.b, holder)
        if not is_constant(holder) and not isinstance(holder, tuple):
            hint = instead_of(node.attr) if isinstance(holder, ir.Tile) else ""
            raise self.b.error(
                f"{describe(holder)} has no attribute `{node.attr}` in a kernel.{hint}"
            )
        return self.surroundings.attribute(holder, node.attr)

    def _Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return self._items(node.elts)

    _List = _Tuple

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            starred = isinstance(node, ast.Starred)
            value = self.read(node.value if isinstance(node, ast.Starred) else node)
            if starred and not isinstance(value, tuple):
                raise self.b.error(f"`*` unpacks a tuple, not {describe(value)}.")
            items += value if starred else [value]
        return tuple(items)

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.read(part) for part in (node.lower, node.upper, node.step)))

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.read(node.value), self.read(node.slice))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, self.read(node.left), self.read(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.b.apply(operator.xor, self.condition(node.operand), True)
        return self.operate(node.op, self.read(node.operand))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.read)

    def _short_circuit(
        self, op: ast.boolop, nodes: list[ast.expr], read: Callable[[ast.expr], Any]
    ) -> Any:
        first = read(nodes[0])
        if len(nodes) == 1:
            return first
        go_on, stop = (lambda: self._short_circuit(op, nodes[1:], read)), (lambda: first)
        return self.branch(first, *((go_on, stop) if isinstance(op, ast.And) else (stop, go_on)))

    def _Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, position: int) -> Any:
            right = self.read(node.comparators[position])
            holds = self.operate(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return holds
            return self.branch(holds, lambda: chain(right, position + 1), lambda: False)

        return chain(self.read(node.left), 0)

    def _IfExp(self, node: ast.IfExp) -> Any:
        condition = self.condition(node.test)
        return self.branch(condition, lambda: self.read(node.body), lambda: self.read(node.orelse))

    def _Call(self, node: ast.Call) -> Any:
        function, name = self.read(node.func), ast.unparse(node.func)
        if any(function is iterator for iterator in (enumerate, zip, reversed)):
            raise self.unsupported(f"calling `{name}`", " Loop over `range(...)`, and index.")
        arguments = self._items(node.args)
        hint = functools.partial(instead_of, name.rpartition(".")[2])
        if any(keyword.arg is None for keyword in node.keywords):
            raise self.unsupported("`**` in a call")
        keywords = {str(keyword.arg): self.read(keyword.value) for keyword in node.keywords}
        if inspect.ismethod(function) and function.__func__ in SPELLINGS:
            arguments, function = (function.__self__, *arguments), function.__func__
        if isinstance(function, Func):
            bound = self._bind(function.function, name, arguments, keywords)
            return self.call_helper(function, bound)
        if isinstance(function, type) and issubclass(function, np.generic):
            if len(arguments) != 1 or keywords:
                raise self.b.error(f"`{name}` takes one number.")
            return self._convert(arguments[0], function)
        hashable = isinstance(function, Hashable) and not isinstance(function, tuple)
        build = SPELLINGS.get(function) if hashable else None
        has_tile = any(isinstance(argument, ir.Tile) for argument in arguments)
        if is_pure(function) and has_tile and (not build or function in (min, max)):
            raise self.b.error(f"`{name}` does not take tiles.{hint()}")
        if is_pure(function) and (not build or is_constant(arguments)):
            arguments = self.b.static(arguments, f"an argument of `{name}`", hint())
            keywords = {key: self.b.static(x, f"`{key}`") for key, x in keywords.items()}
            return self.surroundings.constant(self.b.fold(function, *arguments, **keywords), name)
        if build and inspect.isfunction(function):
            return build(self.b, *self._bind(function, name, arguments, keywords).values())
        if build:
            self._bind(build, name, (self.b, *arguments), keywords)
            return build(self.b, *arguments, **keywords)
        if isinstance(function, Kernel) or inspect.isfunction(function):
            raise self.b.error(
                f"a kernel cannot call `{name}`. It may call the `pl.` functions, and helpers "
                "marked `@pl.func`."
            )
        raise self.unsupported(f"calling `{name}`", hint())

    def _convert(self, x: Any, numpy_type: type) -> ir.Value:
        if isinstance(x, ir.Tile):
            raise self.b.error("convert a tile with `pl.cast(tile, dtype)`.")
        return self.b.convert(x, self.b.dtype(numpy_type))

    def _bind(
        self, function: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        signature = _signature(function)
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            hint = instead_of_keywords(key for key in keywords if key not in signature.parameters)
            raise self.b.error(f"in the call of `{name}`: {error}.{hint}") from None
        return {
            key: given[key]
            if key in given
            else self.surroundings.constant(() if p.kind is p.VAR_POSITIONAL else p.default, key)
            for key, p in signature.parameters.items()
        }
