"""What instructions use to check their arguments and emit IR.

While a kernel is read, each expression is a Python constant, a tuple, or an `ir.Value`, `Tile`
or `View`. Constants stay Python's own for as long as they can.
"""

import contextlib
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

from aicore_sim.compiler import ir
from aicore_sim.compiler.element_types import BOOL, BY_NAME, F32, FLOAT8S, I64, U64, DType, promote
from aicore_sim.compiler.static_values import evaluate
from aicore_sim.compiler.table import INSTRUCTIONS, SPELLINGS, Instruction
from aicore_sim.lang import Kernel, Pipe
from runtime.dtypes import as_dtype
from runtime.errors import CompileError
from runtime.settings import Settings

_CORE_REMEDIES = {
    "aic": "needs a vector core. A cube kernel only loads, transposes, fills, multiplies and "
    "stores: add up products with `pl.matmul(a, b, acc=total)`, and move other steps to a "
    "`@pl.kernel` of their own.",
    "aiv": 'needs a cube core. Mark the kernel `@pl.kernel(core="aic")`.',
}
_MAX_FOLDED_BITS = 4096
_MAX_STEPS = 200_000


def is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | ir.Value)


def is_constant(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(is_constant, x))
    return not isinstance(x, ir.Value | ir.Tile | ir.View)


def is_weak(x: Any) -> bool:
    return not isinstance(x, ir.Value) or x.weak


def type_of(x: Any) -> DType:
    if not is_number(x):
        dtype: DType = x.dtype
        return dtype
    if isinstance(x, int):
        return BOOL if isinstance(x, bool) else I64 if x <= I64.highest else U64
    return F32


def common_type(scalars: Sequence[Any]) -> tuple[DType, bool]:
    """The type that an operation on these has, and whether that is weak."""
    every = promote(map(type_of, scalars))
    strong = [x.dtype for x in scalars if not is_weak(x) and x.dtype is not BOOL]
    if not strong:
        return every, every is not U64
    dtype = promote(strong)
    return (F32 if every.is_float and not dtype.is_float else dtype), False


def describe(x: Any) -> str:
    if isinstance(x, ir.Tile):
        return f"a {x.shape[0]}x{x.shape[1]} {x.dtype} tile"
    if isinstance(x, ir.View):
        return f"a {len(x.axes)}-D view of the tensor `{x.tensor.name}`"
    if isinstance(x, ir.Value):
        return f"a run-time {x.dtype}"
    if isinstance(x, tuple) and not is_constant(x):
        return f"a tuple of {len(x)}"
    return f"`{getattr(x, '__name__', None) or repr(x)}`"


def escaped(text: str) -> str:
    """Text that a site's template shows as it is."""
    return text.replace("{", "{{").replace("}", "}}")


def _is_huge(function: Any, arguments: Sequence[Any]) -> bool:
    """Whether it is an integer that Python could take hours to work out."""
    if function not in (operator.pow, pow, operator.lshift) or len(arguments) != 2:
        return False
    return all(isinstance(x, int) for x in arguments) and arguments[1] > _MAX_FOLDED_BITS


class Builder:
    def __init__(self, kernel: Kernel, settings: Settings, seat: ir.Seat | None = None) -> None:
        self.kernel = kernel
        self.seat = seat
        self.constant_names: dict[int, str] = {}  # by `id`, for messages
        self.settings = settings
        self.place = ir.Place(kernel.source)
        self.whole_kernel = ir.Region()
        self.block = self.whole_kernel.body
        self._steps = 0

    def count_step(self) -> None:
        """Inlining and unrolling multiply, so a short kernel could take hours to read."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise self.error(
                f"it grows past {_MAX_STEPS:,} expressions once its helpers are inlined and its "
                "loops over tuples are unrolled. Use loops over `range`."
            )

    def error(self, problem: str, kind: str = "compile") -> CompileError:
        return CompileError(kind, f"`{self.kernel.name}`: {problem}\n{self.place.quoted()}")

    @contextlib.contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def emit(
        self,
        instruction: Instruction,
        operands: Sequence[Any],
        result: Any = None,
        pipe: Pipe | None = None,
        **options: Any,
    ) -> Any:
        """Append an operation, and return its result."""
        op = ir.Op(instruction, (*operands,), result, pipe or instruction.pipe, self.place, options)
        if isinstance(result, ir.Value):
            op.pipe = Pipe.S
        elif op.pipe is Pipe.V and self.kernel.core == "aic":  # a move, with no vector pipe for it
            op.pipe = Pipe.FIX if any(tile.memory == "L0C" for tile in op.reads) else Pipe.MTE1
        if (op.reads or op.writes) and self.kernel.core not in instruction.cores:
            raise self.error(f"{instruction.mnemonic} {_CORE_REMEDIES[self.kernel.core]}")
        if instruction.a2a3_lacks and op.reads and op.reads[0].dtype in instruction.a2a3_lacks:
            self.require_a5(f"{instruction.mnemonic} for {op.reads[0].dtype} tiles")
        if instruction.gm:
            self._check_direction(op.view.tensor, instruction.gm)
        if isinstance(result, ir.Value) and instruction.mnemonic != "assign":
            result.producer = op
        self.block.append(op)
        return result

    def _check_direction(self, tensor: ir.Tensor, access: str) -> None:
        if tensor.direction not in ("inout", {"read": "in", "write": "out"}.get(access)):
            declared = "pl.In" if tensor.direction == "in" else "pl.Out"
            verb = "reads and writes" if access == "update" else f"{access}s"
            raise self.error(
                f"this {verb} `{tensor.name}`, which is declared `{declared}`. Tasks are ordered "
                f"by these declarations, so declare it `{tensor.name}: pl.InOut`.",
                "direction",
            )

    def require_a5(self, what: str, remedy: str = "Cast to float32 first.") -> None:
        if self.settings.chip.isa == "a2a3":
            raise self.error(f"{self.settings.chip.name} has no {what}; the a5 does. {remedy}")

    def require_type(self, instruction: Instruction, dtype: DType) -> None:
        if dtype not in instruction.types:
            names = ", ".join(map(str, instruction.types))
            raise self.error(
                f"{instruction.mnemonic} does not take {dtype}. Cast it to one of {names}."
            )

    def apply(self, spelling: Hashable, *operands: Any) -> Any:
        """An operator, `min` or `max`: worked out now if the operands are constants."""
        if all(map(is_constant, operands)):
            return self.fold(spelling, *operands)
        return SPELLINGS[spelling](self, *operands)

    def fold(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a pure Python function on constants."""
        try:
            if _is_huge(function, arguments):
                raise OverflowError("the result is too large")
            return function(*arguments, **keywords)
        except Exception as error:
            raise self.error(f"{type(error).__name__}: {error}") from None

    def add(self, a: ir.Index, b: ir.Index, times: int = 1) -> Any:
        """`a + b * times`, leaving out the steps that change nothing."""
        b = b if times == 1 else self.apply(operator.mul, b, times)
        return a if b == 0 else b if a == 0 else self.apply(operator.add, a, b)

    def smaller(self, a: ir.Index, b: ir.Index) -> Any:
        return a if a is b else self.apply(min, a, b)

    def below(self, index: ir.Index, stop: ir.Index) -> Any:
        """Whether `0 <= index < stop`, given that `stop` is not negative."""
        if isinstance(index, int) and isinstance(stop, int):
            return 0 <= index < stop
        return self.apply(operator.lt, self.convert(index, U64), self.convert(stop, U64))

    def all_of(self, *conditions: Any) -> Any:
        result: Any = True
        for condition in conditions:
            if condition is not True:
                result = (
                    condition if result is True else self.apply(operator.and_, result, condition)
                )
        return result

    def check(self, condition: Any, kind: str, template: str, *values: Any) -> None:
        """Fail at run time unless the condition holds. The template shows the integer values."""
        if condition is not True:
            operands = [self.convert(condition, BOOL), *(self.convert(x, I64) for x in values)]
            self.emit(INSTRUCTIONS["check"], operands, kind=kind, template=template)

    def check_valid(self, condition: Any, template: str, *values: Any) -> None:
        """`check` that an access, known to be within a tile's shape, is in its valid region."""
        if self.settings.checks == "all" and not self.place.allows("uninitialized"):
            self.check(condition, "uninitialized", template, *values)

    def truth(self, x: Any) -> Any:
        """A Python bool, or a run-time one."""
        if isinstance(x, ir.Tile | ir.View):
            raise self.error(
                f"{describe(x)} is neither true nor false. Test one element, or use `pl.select`."
            )
        if isinstance(x, ir.Value):
            return self.convert(x, BOOL) if x.constant is None else bool(x.constant)
        return self.fold(bool, x)

    def scalar(self, x: Any, what: str) -> Any:
        if not is_scalar(x):
            is_single = isinstance(x, ir.Tile) and x.shape == (1, 1)
            hint = " Its element is `tile[0, 0]`." if is_single else ""
            raise self.error(f"{what} must be a number, not {describe(x)}.{hint}")
        return x

    def convert(self, x: Any, dtype: DType, weak: bool = False) -> ir.Value:
        """A scalar in another type, as C converts."""
        if is_number(self.scalar(x, "this value")):
            if isinstance(x, int) and not type_of(x).holds(x):
                x = self.fold(float, x) if dtype.is_float else self._refuse_constant(x, I64)
            if dtype is BOOL or dtype.is_float:
                return ir.Value(dtype, weak, bool(x) if dtype is BOOL else x)
            return ir.Value(dtype, weak, dtype.wrap(self.fold(int, x)))
        value: ir.Value = x
        if value.dtype is not dtype or (value.weak != weak and dtype is not BOOL):
            value = self.emit(INSTRUCTIONS["TCVT"], [value], ir.Value(dtype, weak))
        return value

    def adapt(self, x: Any, dtype: DType) -> ir.Value:
        """A scalar as an operand of this type. As in numpy, an integer has to fit."""
        source = type_of(x)
        if dtype.is_float:
            return x if isinstance(x, ir.Value) and source is dtype else self.convert(x, dtype)
        if source.is_float:
            raise self.error(
                f"{describe(x)} is a float, and the other operand is {dtype}. Convert one of them."
            )
        if is_number(x):
            if not dtype.holds(x):
                self._refuse_constant(x, dtype)
        elif source is dtype:
            return x
        elif source.lowest < dtype.lowest or source.highest > dtype.highest:
            self.check(
                self.apply(operator.eq, self.convert(x, dtype), x),
                "out-of-bounds",
                f"the integer {{0}} does not fit {dtype}, the type of the other operand. "
                f"Convert that to a wider type, or wrap this one with `np.{dtype}(...)`.",
                x,
            )
        return self.convert(x, dtype)

    def _refuse_constant(self, number: float, dtype: DType) -> NoReturn:
        raise self.error(f"{number} does not fit {dtype} ({dtype.lowest} to {dtype.highest}).")

    def index(self, x: Any, what: str) -> ir.Index:
        if not is_scalar(x) or not type_of(x).is_integer:
            hint = " Divide with `//`, or use `int(...)`." * is_scalar(x)
            if isinstance(x, ir.Tile) and what == "an index":
                hint = " Use `pl.select` for a mask, and `pl.gather` or `pl.take` for indices."
            raise self.error(f"{what} must be an integer, not {describe(x)}.{hint}")
        number = x.constant if isinstance(x, ir.Value) else x
        if number is None:
            return self.convert(x, I64, weak=True)
        if not I64.holds(number):
            self._refuse_constant(number, I64)
        return int(number)

    def static(self, x: Any, what: str, hint: str = "") -> Any:
        """The constant that `x` is. The kernel is specialised on the extents that this takes."""
        if isinstance(x, tuple):
            return tuple(self.static(item, what, hint) for item in x)
        if is_constant(x):
            return x
        number = evaluate(x) if isinstance(x, ir.Value) else None
        if number is None:
            raise self.error(
                f"{what} must be known at compile time, and this is {describe(x)}. Work it out "
                f"from constants, `pl.Const` parameters and tensors' shapes.{hint}"
            )
        return number

    def pair(self, x: Any, what: str) -> tuple[ir.Index, ir.Index]:
        """Rows and columns. One number alone is the length of one row."""
        items = x if isinstance(x, tuple) else (x,)
        if len(items) not in (1, 2):
            raise self.error(f"tiles are 2-D, so {what} is (rows, columns), not {describe(x)}.")
        rows, columns = (1, *items)[-2:]
        return self.index(rows, what), self.index(columns, what)

    def tile_shape(self, x: Any) -> tuple[int, int]:
        rows, columns = self.static(self.pair(x, "a tile's shape"), "a tile's shape")
        if rows < 0 or columns < 0:
            raise self.error(f"a tile cannot have the shape ({rows}, {columns}).")
        if max(rows, columns) >> 32:
            raise self.error(f"no core can hold a {rows}x{columns} tile.", "ub-overflow")
        return rows, columns

    def dtype(self, x: Any) -> DType:
        name = None
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            if x is not None and is_constant(x):
                name = "float32" if x is float else as_dtype(x).name
        if name not in BY_NAME:
            raise self.error(f"{describe(x)} is not one of the types {', '.join(BY_NAME)}.")
        if BY_NAME[name] in FLOAT8S:
            self.require_a5(str(name), "Use float16 or int8.")
        return BY_NAME[name]

    def choice(self, x: Any, what: str, choices: Sequence[Any]) -> Any:
        if not isinstance(x, str | bool | None) or x not in choices:
            options = ", ".join(map(repr, choices))
            raise self.error(f"{what} must be one of the constants {options}, not {describe(x)}.")
        return x

    def tile(self, x: Any, what: str) -> ir.Tile:
        if not isinstance(x, ir.Tile):
            hint = " Use `pl.load` to get a tile." if isinstance(x, ir.View) else ""
            raise self.error(f"{what} must be a tile, not {describe(x)}.{hint}")
        return x

    def new_tile(
        self,
        dtype: DType,
        shape: tuple[int, int],
        valid: tuple[ir.Index, ir.Index] | None = None,
        memory: ir.Memory | None = None,
    ) -> ir.Tile:
        home: ir.Memory = "UB" if self.kernel.core == "aiv" else "L1"
        return ir.Tile(ir.Storage(dtype, shape, memory or home, self.place), valid or shape)
