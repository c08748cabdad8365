"""Prints a kernel's tile operations as bundles."""

import math
from collections.abc import Sequence
from typing import Any

from aicore_sim.bundles.forms import SCALARS, TILES, BundleForm, forms
from aicore_sim.bundles.registers import Registers, TileRegister, bytes_for
from aicore_sim.bundles.syntax import (
    ALL_PES,
    HAND_SIZE,
    LARGEST_TILE,
    PREDICATE,
    TYPE_NAMES,
    Destination,
    power_of_two_from,
)
from aicore_sim.compiler import ir
from aicore_sim.compiler.pipeline import read_kernel
from aicore_sim.compiler.static_values import evaluate
from aicore_sim.lang import Kernel
from runtime.errors import format_bytes
from runtime.settings import Settings

NO_FORM = "has no bundle form"
_ONE_PE = "1000"
_PLAIN_OPTIONS = {"steps": (1, 1), "descending": False, "upper": False}
_ATTRIBUTE_OPTIONS = ("test", "mode", "saturate")
_RUN_TIME_REGISTERS = [f"s{k}" for k in range(9)]

Extents = tuple[ir.Index, ir.Index]


class _NoForm(Exception):
    """Why an operation cannot be a bundle."""


def print_bundles(kernel: Kernel, arguments: Sequence[Any], settings: Settings) -> str:
    """The text for a kernel, given the arguments of `compile_kernel`. Tensors count as packed."""
    program, _ = read_kernel(kernel, arguments, settings)
    printer = _Printer(program, ALL_PES)
    if printer.ran_out:  # each PE of a mask holds its own copy of a tile
        printer = _Printer(program, _ONE_PE)
    return "\n".join(printer.lines or ["# The kernel has no operations on tiles."]) + "\n"


def _known(x: Any) -> Any:
    """The number, if that is known when compiling, or else the same value."""
    number = evaluate(x) if isinstance(x, ir.Value) else x
    return x if number is None else number


def _same(x: Sequence[Any], y: Sequence[Any]) -> bool:
    return [*map(_known, x)] == [*map(_known, y)]


def _one_line(text: object) -> str:
    return " ".join(str(text).splitlines())


class _Printer:
    def __init__(self, program: ir.Program, mask: str) -> None:
        self.lines: list[str] = []
        self.ran_out = False
        self._program, self._mask, self._registers = program, mask, Registers()
        self._held: dict[ir.Storage, tuple[TileRegister, Extents]] = {}
        self._run_time: dict[ir.Value, str] = {}
        ops = [op for op in ir.operations(program.body) if op.reads or op.writes]
        self._last_reader = {tile: number for number, op in enumerate(ops) for tile in op.reads}
        blocks = ir.blocks(program.body)
        if any(isinstance(node, ir.If | ir.Loop) for block in blocks for node in block):
            self.lines.append("# The kernel has loops or branches: each operation is listed once.")
        for self._now, op in enumerate(ops):
            self._in_use: list[TileRegister] = []
            name, where = op.instruction.mnemonic, _one_line(op.place.source)
            if "joins_paths" in op.options or (name == "TMOV" and program.kernel.core == "aic"):
                self._held.pop(op.result.storage, None)
                if op.reads[0] in self._held:  # tile registers need only a new name
                    self._held[op.result.storage] = self._held[op.reads[0]]
                continue
            self.lines += [""] * bool(self.lines) + [f"# {where}"]
            try:
                self._operation(op)
            except _NoForm as reason:
                self.lines.append(f"# {name} {NO_FORM}: {reason}.")

    def _operation(self, op: ir.Op) -> None:
        instruction, tiles = (
            op.instruction,
            [x for x in (*op.operands, op.result) if type(x) is ir.Tile],
        )
        for tile in tiles:
            self._size(tile.dtype.name, tile.valid, tile.shape)
            if isinstance(tile.storage, ir.Window):
                raise _NoForm("it uses a buffer, and tile registers have no addresses")
        other_name = instruction.form and instruction.form.bundle
        unusual = [
            key
            for key, value in op.options.items()
            if key not in _ATTRIBUTE_OPTIONS and value != _PLAIN_OPTIONS.get(key)
        ]
        if not other_name or unusual:
            raise _NoForm(
                "Ringside knows none for it" + f" with `{''.join(unusual[:1])}`" * bool(other_name)
            )
        form = forms()[other_name if isinstance(other_name, str) else instruction.mnemonic]
        if form.name == "TSTORE":
            self._store(op)
            return
        result = self._load(op) if form.name == "TLOAD" else self._compute(form, op)
        self._held[op.result.storage] = result, op.result.valid

    def _load(self, op: ir.Op) -> TileRegister:
        (rows, columns), result = op.view.shape, op.result
        loaded = ir.Tile(result.storage, (rows, columns))
        register = self._emit("TLOAD", result.dtype.name, loaded, [], self._place(op.view), loaded)
        if len(op.operands) == 1:
            return register
        return self._emit(
            "TFILLPAD", result.dtype.name, result, [register], op.operands[1:], result
        )

    def _store(self, op: ir.Op) -> None:
        view, tile = op.operands
        register, place = self._source(tile, tile.valid), self._place(view)
        if tile.dtype is not view.dtype:
            narrowed = self._like(tile, view.dtype)
            attributes = {"type": TYPE_NAMES[view.dtype.name], "saturate": "SAT"}
            register = self._emit(
                "TCVT", tile.dtype.name, tile, [register], [], narrowed, attributes
            )
        self._emit("TSTORE", view.dtype.name, tile, [register], place, None)

    def _place(self, view: ir.View) -> list[Any]:
        """The address of a view, and the bytes from one of its rows to the next."""
        if view.ranks_away is not None:
            raise _NoForm("it reaches another chip")
        tensor, shape = view.tensor, view.tensor.sample_shape
        strides = [math.prod(shape[axis + 1 :]) * view.dtype.size for axis in range(len(shape))]
        down, across = (
            None if axis.along is None or axis.extent == 1 else strides[axis.along] * axis.step
            for axis in view.axes
        )
        if across not in (None, view.dtype.size):
            raise _NoForm("its columns are not next to each other in GM")
        names = [each.name.lower() for each in self._program.tensors]
        name = tensor.name.lower() + f"_{tensor.slot}" * (names.count(tensor.name.lower()) > 1)
        first = [_known(index) for index in view.first]
        if not all(isinstance(index, int) for index in first):
            return [f"an address in {name}", down or 0]
        return [(name, sum(map(math.prod, zip(first, strides, strict=True)))), down or 0]

    def _compute(self, form: BundleForm, op: ir.Op) -> TileRegister:
        if len(op.operands) != len(form.operands):
            raise _NoForm(f"Ringside knows none for it with {len(op.operands)} operands")
        result, given = op.result, dict(zip(form.operands, op.operands, strict=True))
        is_elementwise = op.instruction.compute is not None
        # The tile whose valid region the header gives.
        measured = given.get("index", given.get("a", result))
        if is_elementwise or form.has_shape or form.is_partial or form.is_matrix:
            measured = result
        elif form.name == "TSCATTER":
            measured = given["a"]
            if not _same(measured.valid, result.valid):
                raise _NoForm("its result is larger than its source")
        extents = {"M": measured.valid[0], "N": measured.valid[1]}
        if form.is_matrix:
            extents["K"] = given["left"].valid[1]
        if "left_scale" in given:
            if not _same([extents["K"]], [given["left"].shape[1]]):
                raise _NoForm("its left operand is valid only in part")
            extents["G"] = given["left_scale"].shape[1]
        sources = [self._operand(form, name, given[name], extents, result) for name in form.sources]
        scalars = [given[name] for name in form.scalars]
        if any(isinstance(x, ir.Tile) for x in scalars):
            raise _NoForm("it has a tile where a bundle has a scalar")
        typed = [x for name, x in given.items() if name != "mask" and not SCALARS.get(name)]
        dtype = (typed[0] if typed else result).dtype
        second = given["right"].dtype if form.is_matrix else result.dtype
        attributes = {
            "type": second is not dtype and "type" in form.attributes and TYPE_NAMES[second.name],
            "compare": op.options.get("test"),
            "round": (op.options.get("mode") or "").upper(),
            "saturate": op.options.get("saturate") and "SAT",
        }
        given_attributes = {key: str(word) for key, word in attributes.items() if word}
        depth = [extents["K"]] if form.is_matrix else []
        return self._emit(
            form.name, dtype.name, measured, sources, scalars, result, given_attributes, *depth
        )

    def _operand(
        self, form: BundleForm, name: str, x: Any, extents: dict[str, ir.Index], result: ir.Tile
    ) -> TileRegister:
        """A source of the shape that the bundle needs, where the kernel's operand has another."""
        needed: Any = form.shape_of(name, extents)
        if form.instruction.compute is None or TILES[name] != "MN":
            return self._source(x, needed or x.valid)
        whole = self._like(result, x.dtype)
        if not isinstance(x, ir.Tile):
            return self._emit("TEXPANDS", x.dtype.name, whole, [], [x], whole)
        spreads = [have != want for have, want in zip(x.shape, result.shape, strict=True)]
        rows, columns = (1 if spread else n for spread, n in zip(spreads, needed, strict=True))
        register = self._source(x, (rows, columns))
        if spreads[1]:
            wide = ir.Tile(whole.storage, (rows, needed[1]))
            register = self._emit("TROWEXPAND", x.dtype.name, wide, [register], [], wide)
        if spreads[0]:
            register = self._emit("TCOLEXPAND", x.dtype.name, whole, [register], [], whole)
        return register

    def _like(self, tile: ir.Tile, dtype: Any) -> ir.Tile:
        return ir.Tile(ir.Storage(dtype, tile.shape, "UB", tile.storage.place), tile.valid)

    def _source(self, tile: ir.Tile, valid: Extents) -> TileRegister:
        if tile.storage not in self._held:
            raise _NoForm("its source has none")
        register, held = self._held[tile.storage]
        self._in_use.append(register)
        if _same(held, valid):
            return register
        part = ir.Tile(tile.storage, valid)
        return self._emit("TEXTRACT", tile.dtype.name, part, [register], [0, 0], part)

    def _size(self, dtype: str, valid: Extents, shape: tuple[int, int]) -> tuple[int, int, int]:
        """The most valid rows that a tile can have, its physical columns and its bytes."""
        rows, columns = (
            n if isinstance(n, int) else most
            for n, most in zip(map(_known, valid), shape, strict=True)
        )
        if not rows * columns:
            raise _NoForm("a tile is empty")
        nbytes = bytes_for(TYPE_NAMES[dtype], rows, power_of_two_from(columns))
        if nbytes > LARGEST_TILE or max(rows, power_of_two_from(columns)) > 0xFFFF:
            raise _NoForm(
                f"a {rows}x{columns} {dtype} tile takes {format_bytes(nbytes)}, and a tile "
                f"register holds at most {format_bytes(LARGEST_TILE)} and 65,535 rows or columns"
            )
        return rows, power_of_two_from(columns), nbytes

    def _emit(
        self,
        name: str,
        dtype: str,
        measured: ir.Tile,
        sources: list[TileRegister],
        scalars: Sequence[Any],
        result: ir.Tile | None,
        attributes: dict[str, str] | None = None,
        depth: ir.Index | None = None,
    ) -> Any:
        """Append one bundle, whose dimensions are those of `measured`, and return its result."""
        if PREDICATE in (TYPE_NAMES[dtype], (attributes or {}).get("type")):
            raise _NoForm("only a comparison gives a predicate, and only a selection reads one")
        if name.startswith("TSEL") and dtype.endswith("64"):
            raise _NoForm("a selection takes no 64-bit type")
        hand, register = self._make_room(result) if result else ("", None)
        names = {tile: key for key, tile in self._registers.tiles().items()}
        destination = Destination(hand, register.nbytes) if register else None
        bundle = forms()[name].bundle(
            TYPE_NAMES[dtype], [names[x] for x in sources], destination, self._mask
        )
        rows, columns = map(_known, measured.valid)
        physical = self._size(measured.dtype.name, measured.valid, measured.shape)[1]
        for k, n in enumerate(
            (columns, rows, physical) if depth is None else (rows, columns, _known(depth))
        ):
            if depth is not None or k == 0 or n != (None, 1, columns)[k]:
                bundle.dimensions[k] = (
                    ("zero", n) if isinstance(n, int) else (self._register_for(n), 0)
                )
        bundle.scalars = tuple(self._scalar(f"a{k}", x) for k, x in enumerate(scalars))
        bundle.attributes = attributes or {}
        self.lines.append(str(bundle))
        if register:
            self._registers.add(hand, register)
            self._in_use.append(register)
        return register

    def _make_room(self, result: ir.Tile) -> tuple[str, TileRegister]:
        """Predicates go to the hand u, and data to t. Tiles are freed only when they must be."""
        rows, columns, nbytes = self._size(result.dtype.name, result.valid, result.shape)
        new = TileRegister(
            TYPE_NAMES[result.dtype.name], (rows, columns), columns, nbytes, self._mask
        )
        hands = "umnt" if new.type == PREDICATE else "tmnu"
        needed = {
            held[0]
            for tile, held in self._held.items()
            if self._last_reader.get(tile, -1) >= self._now
        }
        while True:
            hand = next((h for h in hands if len(self._registers.hands[h]) < HAND_SIZE), hands[0])
            if not (problem := self._registers.why_no_room(hand, new)):
                return hand, new
            tiles = reversed(self._registers.tiles().items())
            dead = [name for name, tile in tiles if tile not in needed and tile not in self._in_use]
            if not dead:
                self.ran_out = True
                raise _NoForm(problem)
            self.lines.append(f".free {dead[0]}")
            self._registers.free(dead[0])

    def _scalar(self, register: str, x: Any) -> str:
        """Set the register if need be, and return the one to read."""
        known = _known(x)
        if isinstance(known, ir.Value):
            return self._register_for(known)
        if isinstance(known, str):
            self.lines.append(f"# {register} holds {known}, worked out at run time.")
        elif isinstance(known, tuple):
            self.lines.append(f".reg {register}, {known[0]} + {known[1]}")
        elif isinstance(x, ir.Value) and x.dtype.is_float:
            bits = x.dtype.nearest(known).view(f"u{x.dtype.size}")
            self.lines.append(f".reg {register}, {bits.item():#x}  # {known}")
        elif known == 0:
            return "zero"
        else:
            self.lines.append(f".reg {register}, {int(known)}")
        return register

    def _register_for(self, value: ir.Value) -> str:
        """A register that the text leaves to be bound, since the value is not known yet."""
        while (
            (op := value.producer)
            and op.instruction.mnemonic == "TCVT"
            and value.dtype.is_float == op.operands[0].dtype.is_float
            and op.operands[0].weak
        ):
            value = op.operands[0]
        if value not in self._run_time:
            register = _RUN_TIME_REGISTERS[len(self._run_time) % len(_RUN_TIME_REGISTERS)]
            what = "a value that is worked out at run time"
            if op and op.instruction.mnemonic == "argument":
                scalars = [
                    p.name
                    for p in self._program.kernel.parameters
                    if p.kind in ("int", "float", "bool")
                ]
                what = f"`{scalars[op.options['slot'] - len(self._program.tensors)]}`"
            self.lines.append(f"# From here, {register} holds {what}.")
            self._run_time[value] = register
        return self._run_time[value]
