"""Writes LLVM's text form. `llvmlite.ir` does too, but takes longer than LLVM then needs.

A `Reg` is one element or a vector of lanes, and has Python's operators, so one formula serves
scalars and tiles. Addresses are int64. The narrow floats are held as their bits, and `numerics`
converts them.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from aicore_sim.compiler.element_types import BOOL, F32, F64, I32, I64, U8, UNSIGNED, DType

Operand: TypeAlias = "Reg | float"
Lines: TypeAlias = list["str | Lines"]
_RARELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


def type_text(dtype: DType, lanes: int = 1) -> str:
    element = "float" if dtype is F32 else "double" if dtype is F64 else f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _literal(number: float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(dtype.wrap(int(number)))
    rounded = dtype.nearest(number)
    if dtype.is_narrow:
        return str(rounded.view(f"uint{dtype.bits}"))
    return "0x" + struct.pack(">d", float(rounded)).hex()


def _joined(lines: Lines) -> str:
    return "\n".join(line if isinstance(line, str) else _joined(line) for line in lines)


def _fold(name: str, a: Reg, b: Reg) -> Reg | None:
    """Most address arithmetic is with 0 or 1, and leaving that out is quicker than LLVM."""
    if name in ("add", "mul"):
        for x, y in ((a, b), (b, a)):
            if y.name == ("0" if name == "add" else "1"):
                return Reg(a.code, a.dtype, a.lanes, x.name)
            if name == "mul" and y.name == "0":
                return a.like(0)
    return None


def _operator(signed: str, unsigned: str = "", floating: str = "") -> Callable[[Reg, Operand], Reg]:
    def method(self: Reg, other: Operand) -> Reg:
        a, b = self.code.alike(self, other)
        if not a.dtype.is_float and (folded := _fold(signed, a, b)):
            return folded
        name = floating if a.dtype.is_float else signed if a.dtype.is_signed else unsigned or signed
        assert name and not a.dtype.is_narrow, (signed, a.dtype)
        return a.code.value(BOOL if "cmp" in name else a.dtype, a.lanes, f"{name} {a}, {b.name}")

    return method


class Reg:
    def __init__(self, code: Function, dtype: DType, lanes: int, name: str) -> None:
        self.code = code
        self.dtype = dtype
        self.lanes = lanes
        self.name = name
        self.type = type_text(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("sdiv", "udiv", "fdiv")  # integers truncate
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _operator("icmp eq", floating="fcmp oeq")
    differs = _operator("icmp ne", floating="fcmp une")

    def __neg__(self) -> Reg:
        if self.dtype.is_float:
            return self.code.value(self.dtype, self.lanes, f"fneg {self}")
        return self.like(0) - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def like(self, number: float) -> Reg:
        return self.code.constant(number, self.dtype, self.lanes)

    def select(self, if_true: Operand, if_false: Operand) -> Reg:
        a, b = self.code.alike(if_true, if_false, self.lanes)
        return self.code.value(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def to(self, dtype: DType) -> Reg:
        """Convert as LLVM does. A float that the integer type cannot hold gives poison."""
        source = self.dtype
        if source.is_float == dtype.is_float and source.bits == dtype.bits:
            return Reg(self.code, dtype, self.lanes, self.name)
        if source.is_float and dtype.is_float:
            name = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext"
        text = f"{name} {self} to {type_text(dtype, self.lanes)}"
        return self.code.value(dtype, self.lanes, text)

    def view(self, dtype: DType) -> Reg:
        """The same bits as another type."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return self.code.value(dtype, lanes, f"bitcast {self} to {type_text(dtype, lanes)}")

    def bits(self) -> Reg:
        return self.view(UNSIGNED[self.dtype.bits])

    def spread(self, lanes: int) -> Reg:
        """One element in every lane."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if not self.name.startswith("%"):
            return Reg(self.code, self.dtype, lanes, f"splat ({self})")
        vector = type_text(self.dtype, lanes)
        first = self.code.value(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], second: Reg | None = None) -> Reg:
        """The chosen lanes, where those of `second` are numbered after these."""
        if len(picks) == 1:
            return self.code.value(self.dtype, 1, f"extractelement {self}, i32 {picks[0]}")
        text = f"shufflevector {self}, {second or self}, {self.code.vector(picks, I32)}"
        return self.code.value(self.dtype, len(picks), text)

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """Call `llvm.<name>`, whose operands and result all have this type."""
        operands = [self, *(self.code.alike(self, other)[1] for other in others)]
        return self.code.call(f"llvm.{name}.{self._suffix()}", operands, self.dtype, self.lanes)

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self._suffix()}", [self], BOOL)

    def count(self) -> Reg:
        """The number of true lanes, of at most 64."""
        packed = self.view(DType("mask", "uint", self.lanes)) if self.lanes > 1 else self
        return packed.to(I64).intrinsic("ctpop")

    def first(self) -> Reg:
        """The number of the first true lane, given that there is one."""
        packed = self.view(DType("mask", "uint", self.lanes)).to(I64)
        return (~packed & packed - 1).intrinsic("ctpop")

    def _suffix(self) -> str:
        element = f"{'f' if self.dtype.is_float else 'i'}{self.dtype.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


class Variable:
    """A stack slot, which LLVM turns back into registers."""

    def __init__(self, code: Function, dtype: DType, lanes: int = 1) -> None:
        self._code, self._dtype, self._lanes = code, dtype, lanes
        with code.at_entry():
            self._slot = code.instruction(f"alloca {type_text(dtype, lanes)}")

    def get(self) -> Reg:
        text = f"load {type_text(self._dtype, self._lanes)}, ptr {self._slot}"
        return self._code.value(self._dtype, self._lanes, text)

    def set(self, value: Reg) -> None:
        self._code.line(f"store {value.spread(self._lanes)}, ptr {self._slot}")


class Module:
    def __init__(self, features: frozenset[str]) -> None:
        self.features = features  # of the processor: LLVM's names, and the architecture's
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def text(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*external, *(function.text() for function in self.functions.values())])


class Function:
    """A function of int64 parameters. An internal one returns an int64."""

    def __init__(self, module: Module, name: str, parameters: int, exported: bool = False) -> None:
        module.functions[name] = self
        self.module = module
        self.parameters = [Reg(self, I64, 1, f"%p{number}") for number in range(parameters)]
        kind, attribute = ("void", "") if exported else ("internal i64", "noinline")
        signature = f"{kind} @{name}({', '.join(map(str, self.parameters))})"
        self._entry: Lines = [f"define {signature} nounwind {attribute} {{"]
        self._lines: Lines = []
        self._loop_starts: dict[str, Lines] = {}  # by index
        self._numbers = itertools.count()

    def text(self) -> str:
        return _joined([self._entry, self._lines, "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {text}")
        return name

    def value(self, dtype: DType, lanes: int, text: str) -> Reg:
        return Reg(self, dtype, lanes, self.instruction(text))

    def at_entry(self) -> AbstractContextManager[None]:
        """Emit straight-line code at the function's start, so that all of it can use the result."""
        return self._writing_to(self._entry)

    def as_soon_as(self, index: Reg | int) -> AbstractContextManager[None]:
        """If this is a loop's index, emit at that loop's start, and so outside its inner loops."""
        return self._writing_to(self._loop_starts.get(str(index), self._lines))

    @contextlib.contextmanager
    def _writing_to(self, lines: Lines) -> Iterator[None]:
        usual, self._lines = self._lines, lines
        yield
        self._lines = usual

    def constant(self, number: float, dtype: DType = I64, lanes: int = 1) -> Reg:
        return Reg(self, dtype, 1, _literal(number, dtype)).spread(lanes)

    def vector(self, numbers: Sequence[int], dtype: DType) -> Reg:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        element = type_text(dtype)
        return Reg(self, dtype, len(numbers), f"<{', '.join(f'{element} {n}' for n in numbers)}>")

    def integer(self, value: Reg | int) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value)

    def alike(self, a: Operand, b: Operand, lanes: int = 1) -> tuple[Reg, Reg]:
        """Both as registers with as many lanes. A number takes the other's type."""
        dtype = a.dtype if isinstance(a, Reg) else b.dtype if isinstance(b, Reg) else I64
        a = a if isinstance(a, Reg) else self.constant(a, dtype)
        b = b if isinstance(b, Reg) else self.constant(b, dtype)
        lanes = max(a.lanes, b.lanes, lanes)
        return a.spread(lanes), b.spread(lanes)

    def variable(self, initial: Reg) -> Variable:
        variable = Variable(self, initial.dtype, initial.lanes)
        variable.set(initial)
        return variable

    def stack_space(self, size: int) -> Reg:
        """The address of bytes that last until the function returns."""
        with self.at_entry():
            slot = self.instruction(f"alloca [{size} x i8], align 64")
            return self.value(I64, 1, f"ptrtoint ptr {slot} to i64")

    def pointer(self, address: Reg) -> str:
        return "ptr " + self.instruction(f"inttoptr {address} to ptr")

    def load(self, address: Reg, dtype: DType, lanes: int = 1) -> Reg:
        if dtype is BOOL:
            return self.load(address, U8, lanes).differs(0)
        text = f"load {type_text(dtype, lanes)}, {self.pointer(address)}, align 1"
        return self.value(dtype, lanes, text)

    def store(self, address: Reg, value: Reg) -> None:
        stored = value.to(U8) if value.dtype is BOOL else value
        self.line(f"store {stored}, {self.pointer(address)}, align 1")

    def load_atomic(self, address: Reg, dtype: DType) -> Reg:
        pointer = self.pointer(address)
        text = f"load atomic {type_text(dtype)}, {pointer} monotonic, align {dtype.size}"
        return self.value(dtype, 1, text)

    def prefetch(self, address: Reg) -> None:
        name = "llvm.prefetch.p0"
        self.module.declarations[name] = f"declare void @{name}(ptr, i32, i32, i32)"
        self.line(f"call void @{name}({self.pointer(address)}, i32 0, i32 3, i32 1)")

    def copy_bytes(self, target: Reg, source: Reg, count: Reg) -> None:
        name = "llvm.memcpy.p0.p0.i64"
        self.module.declarations[name] = f"declare void @{name}(ptr, ptr, i64, i1)"
        self.line(
            f"call void @{name}({self.pointer(target)}, {self.pointer(source)}, {count}, i1 0)"
        )

    def call(self, name: str, operands: Sequence[Reg], dtype: DType, lanes: int = 1) -> Reg:
        return self.value(dtype, lanes, self._call_text(type_text(dtype, lanes), name, operands))

    def call_void(self, name: str, operands: Sequence[Reg]) -> None:
        self.line(self._call_text("void", name, operands))

    def _call_text(self, result: str, name: str, operands: Sequence[Reg]) -> str:
        types = ", ".join(operand.type for operand in operands)
        self.module.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def call_shared(self, name: str, body: Callable[..., Reg | None], *operands: Reg) -> Reg:
        """Call `body(code, *int64s)`, whose code is generated once for each name."""
        if name not in self.module.functions:
            code = Function(self.module, name, len(operands))
            code.line(f"ret {body(code, *code.parameters) or code.constant(0)}")
        return self.call(name, operands, I64)

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """Start a block, which the code before it falls into."""
        self.line(f"br label %{label}\n{label}:")

    def leave(self, terminator: str) -> None:
        """End the block. Whatever follows is unreachable until the next `begin`."""
        self.line(f"{terminator}\n{self.label()}:")

    def jump(self, label: str) -> None:
        self.leave(f"br label %{label}")

    def jump_if(self, condition: Reg, label: str, rarely: bool = False) -> None:
        onward, hint = self.label(), f", {_RARELY}" if rarely else ""
        self.line(f"br {condition}, label %{label}, label %{onward}{hint}\n{onward}:")

    @contextlib.contextmanager
    def when(self, condition: Reg, rarely: bool = False) -> Iterator[None]:
        then, end = self.label(), self.label()
        hint = f", {_RARELY}" if rarely else ""
        self.line(f"br {condition}, label %{then}, label %{end}{hint}\n{then}:")
        yield
        self.begin(end)

    def either(
        self, condition: Reg, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        end = self.label()
        with self.when(condition):
            then()
            self.jump(end)
        otherwise()
        self.begin(end)

    @contextlib.contextmanager
    def loop(self, stop: Reg | int, step: int = 1, start: Reg | int = 0) -> Iterator[Reg]:
        """`for index in range(start, stop, step)`, with a positive step."""
        first, stop = self.integer(start), self.integer(stop)
        is_entered = first.name == "0" and stop.name.isdigit() and stop.name != "0"
        if is_entered and int(stop.name) <= step:
            yield first
            return
        counter, body = self.variable(first), self.label()
        with contextlib.nullcontext() if is_entered else self.when(first < stop):
            self.begin(body)
            index = counter.get()
            self._lines.append(self._loop_starts.setdefault(str(index), []))
            yield index
            # `freeze` hides the counting from LLVM. Its reasoning about loops gains these nothing,
            # takes a third of the time to compile, and is cubic over a long run of them.
            following = self.value(I64, 1, f"freeze {index + step}")
            counter.set(following)
            self.jump_if(following < stop, body)
