"""Checks bundles in the specification's order, and turns each into a step that can be run."""

import dataclasses
import difflib
from typing import NamedTuple, NoReturn

import numpy as np

from aicore_sim.bundles.forms import INDEXED, MOVES_BITS, NOT_SIMULATED, SCALARS, BundleForm, forms
from aicore_sim.bundles.kernels import Operation, result_of
from aicore_sim.bundles.parser import parse
from aicore_sim.bundles.registers import Registers, TileRegister, bytes_for
from aicore_sim.bundles.syntax import (
    ALL_PES,
    COMPARISONS,
    DEFAULT_ATTRIBUTES,
    HAND_SIZE,
    NO_PES,
    NUMERIC_TYPES,
    PREDICATE,
    STORED_AS,
    TYPE_NAMES,
    Address,
    Bundle,
    BundleError,
    Fault,
    Free,
    Line,
    Scalar,
    SetRegister,
    bindings_for,
    power_of_two_from,
)
from aicore_sim.bundles.transfers import IndexedTransfer, Transfer, plan_indexed, plan_transfer
from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler.instructions.matrix import MX_GROUP
from runtime.dtypes import as_dtype
from runtime.errors import CompileError
from runtime.settings import Settings

_DISPLACEMENTS = ("S32", "U32", "S64", "U64")


class Step(NamedTuple):
    """A legal bundle. Its work reads the sources, then the scalars, and gives the result."""

    bundle: Bundle
    work: Operation | Transfer | IndexedTransfer
    sources: list[TileRegister]
    scalars: list[np.ndarray]
    result: TileRegister | None


def validate(text: str, file: str, registers: Registers, settings: Settings) -> list[Step]:
    """Leaves `registers` as the text would, but with no values in its new tiles."""
    steps = []
    for statement in parse(text, file):
        if isinstance(statement, SetRegister):
            registers.scalars[statement.register] = statement.value
        elif isinstance(statement, Free):
            if statement.tile not in registers.tiles():
                rule = f"{statement.tile} holds no tile."
                raise BundleError("TileLegality", statement.line, rule, ".free t#1")
            registers.free(statement.tile)
        elif not statement.bindings or statement.bindings[0].mask != NO_PES:
            steps += _Validation(statement, registers, settings).steps()
    return steps


def _form_of(bundle: Bundle) -> BundleForm:
    name, form = bundle.operation, forms().get(bundle.operation)
    if form and bundle.on_vector_unit != (form.is_matrix or form.is_memory):
        return form
    if form:
        rule = f"{name} is not opened in this way."
    elif name in NOT_SIMULATED:
        rule = f"the specification has {name}, but Ringside does not run it as a bundle."
    elif "," in name:
        rule = f"({name}) is no mode and function that Ringside knows. Write the operation's name."
    else:
        rule = f"no operation is called {name!r}."
    nearest = difflib.get_close_matches(name[:40], forms(), 1) or ["TSEL"]
    legal_form = forms()[nearest[0]].template()
    raise BundleError("IllegalInstruction", bundle.line_of("BSTART"), rule, legal_form)


class _Validation:
    def __init__(self, bundle: Bundle, registers: Registers, settings: Settings) -> None:
        self.bundle, self.registers, self.settings = bundle, registers, settings
        if "B.IOS" in bundle.lines:
            legal_form = forms().get(bundle.operation, forms()["TSEL"]).template()
            rule = "this operation takes no shared tile."
            raise BundleError("TileLegality", bundle.lines["B.IOS"], rule, legal_form)
        self.form = _form_of(bundle)
        self.name = self.form.name
        self.attributes = DEFAULT_ATTRIBUTES | bundle.attributes
        self.bound = [(name, each.line) for each in bundle.bindings for name in each.sources]
        self.mask = bundle.bindings[0].mask if bundle.bindings else ALL_PES
        self.last_line = bundle.bindings[-1].line if bundle.bindings else bundle.line_of("BSTART")

    def refuse(self, where: str | Line, rule: str, fault: Fault = "TileLegality") -> NoReturn:
        line = self.bundle.line_of(where) if isinstance(where, str) else where
        raise BundleError(fault, line, rule, self.form.template())

    def steps(self) -> list[Step]:
        self._check_totals()
        self._check_attributes()
        self._check_arrangement()
        extents, physical_columns = self._dimensions()
        self._check_type()
        sources = [
            self._source(role, name, line, extents, physical_columns)
            for role, (name, line) in zip(self.form.sources, self.bound, strict=True)
        ]
        shape = extents["M"], extents["N"]
        if self.name == "TPREFETCH":
            return []
        if self.form.is_memory:
            transfer = self._transfer(shape)
            if not self.form.has_result:
                return [Step(self.bundle, transfer, sources, [], None)]
            loaded = self._allocate(self.bundle.type, shape, physical_columns)
            return [Step(self.bundle, transfer, sources, [], loaded)]
        operation, scalars = self._operation(sources, shape)
        type_name, valid = self._result(operation, shape)
        columns = physical_columns if valid[1] == shape[1] else power_of_two_from(valid[1])
        result = self._allocate(type_name, valid, columns)
        return [Step(self.bundle, operation, sources, scalars, result)]

    def _check_totals(self) -> None:
        bundle, form = self.bundle, self.form
        destinations = [each.destination for each in bundle.bindings if each.destination]
        totals = len(self.bound), len(destinations)
        if self.name == "TSEL" and totals == (2, 1):
            self._refuse_missing_false_source()
        if totals != (len(form.sources), form.has_result):
            rule = (
                f"{self.name} binds {len(form.sources)} source(s) and {form.has_result:d} "
                f"destination(s), and this binds {totals[0]} and {totals[1]}."
            )
            self.refuse(self.last_line, rule, "BundleControl")
        if bundle.bindings and not bundle.bindings[-1].last:
            self.refuse(self.last_line, "no binding says `last`.", "BundleControl")
        if any(register != "zero" for register in bundle.scalars[len(form.scalars) :]):
            rule = f"{self.name} reads {len(form.scalars)} register(s), and the rest must be zero."
            self.refuse("B.IOR", rule, "BundleControl")
        if form.is_matrix != (bundle.post_processing is not None):
            rule = "a matrix operation has exactly one B.FPATR, and any other has none."
            self.refuse("B.FPATR", rule, "BundleControl")

    def _refuse_missing_false_source(self) -> NoReturn:
        [destination] = [each.destination for each in self.bundle.bindings if each.destination]
        sources = [name for name, _ in self.bound]
        older = (f"{destination.hand}#{age}" for age in range(1, HAND_SIZE + 1))
        old_value = next(name for name in older if name not in sources)
        bindings = bindings_for([*sources, old_value], destination, self.mask)
        rule = (
            "TSEL takes a predicate, a true source and a false source, in two B.IOT, and here the "
            "false source is missing. The destination is a new tile and never stands in for it. "
            f"To select in place, bind the old value, which is taken to be {old_value} below."
        )
        corrected = dataclasses.replace(self.bundle, bindings=bindings, scalars=())
        raise BundleError("BundleControl", self.last_line, rule, str(corrected))

    def _check_attributes(self) -> None:
        for key, word in self.bundle.attributes.items():
            if key not in self.form.attributes and word != DEFAULT_ATTRIBUTES.get(key):
                allowed = ", ".join(sorted(self.form.attributes)) or "nothing"
                self.refuse("B.DATR", f"for {self.name}, B.DATR may set {allowed}, not {key}.")
        if any(word not in ("0", "NONE") for word in self.bundle.post_processing or ()):
            self.refuse("B.FPATR", "Ringside does no post-processing, so each field must be 0.")

    def _check_arrangement(self) -> None:
        given = self.bundle.bindings
        destination = next((each.destination for each in given if each.destination), None)
        legal = bindings_for([name for name, _ in self.bound], destination, self.mask)
        if [each[:-1] for each in given] != [each[:-1] for each in legal]:
            rule = "sources are bound two at a time, and only the last binding has the destination."
            self.refuse("B.IOT", rule)
        if self.bundle.scalars and not self.form.scalars:
            self.refuse("B.IOR", f"{self.name} takes no B.IOR, even one of zeros.")

    def _scalar(self, register: str, where: str) -> Scalar:
        if register not in self.registers.scalars:
            self.refuse(where, f"nothing has set the register {register}. Use `.reg` or --reg.")
        return self.registers.scalars[register]

    def _dimensions(self) -> tuple[dict[str, int], int]:
        """M, N, K and G, and the physical columns."""
        found = {}
        for k, (register, number) in self.bundle.dimensions.items():
            value = self._scalar(register, f"LB{k}")
            if not isinstance(value, int):
                self.refuse(f"LB{k}", f"the register {register} must hold an integer.")
            found[k] = value + int(number) & 0xFFFF
            if not found[k]:
                self.refuse(f"LB{k}", f"LB{k} is zero in its low 16 bits.")
        for k in range(3 if self.form.is_matrix else 1):
            if k not in found:
                self.refuse("BSTART", f"{self.name} needs a B.DIM for LB{k}.")
        if self.form.is_matrix:
            extents = {"M": found[0], "N": found[1], "K": found[2], "G": -(-found[2] // MX_GROUP)}
            return extents, power_of_two_from(found[1])
        physical = found.get(2, found[0])
        if physical < found[0] or physical != power_of_two_from(physical):
            rule = (
                f"the physical columns (LB2, by default LB0) must be a power of two that holds the "
                f"{found[0]} valid ones, such as {power_of_two_from(found[0])}, not {physical}."
            )
            self.refuse("LB2" if 2 in found else "LB0", rule)
        return {"M": found.get(1, 1), "N": found[0]}, physical

    def _check_type(self) -> None:
        known = STORED_AS if self.name in MOVES_BITS else NUMERIC_TYPES
        for where, name in (("BSTART", self.bundle.type), ("B.DATR", self.attributes.get("type"))):
            if name and name not in known:
                self.refuse(where, f"Ringside has no {self.name} for {name}.")
        if self.name.startswith("TSEL") and self.bundle.type.endswith("64"):
            self.refuse("BSTART", f"{self.name} takes no 64-bit type.")

    def _source(
        self, role: str, name: str, line: Line, extents: dict[str, int], physical_columns: int
    ) -> TileRegister:
        tiles = self.registers.tiles()
        tile = tiles.get(name)
        if tile is None or int(self.mask, 2) & ~int(tile.mask, 2):
            self.refuse(line, f"{name} is undefined on a PE that this bundle's mask selects.")
        if role == "mask" and tile.type != PREDICATE:
            rule = (
                f"the mask {name} is a numeric tile ({tile}), and even zeros and ones are not a "
                "predicate. Make one with TCMP or TCMPS."
            )
            self.refuse(line, rule)
        self._check_source_type(role, name, line, tile)
        shape = self.form.shape_of(role, extents)
        if self.form.is_partial and not all(map(int.__le__, tile.valid, extents.values())):
            shape = tuple(extents.values())
        if shape and tile.valid != shape:
            self.refuse(line, f"{name} is {tile}, and the header needs {shape[0]}x{shape[1]}.")
        is_full = shape and role != "column" and not self.form.is_matrix
        if is_full and tile.physical_columns != physical_columns:
            rule = f"{name} has {tile.physical_columns} physical columns, not {physical_columns}."
            self.refuse(line, rule)
        if self.name == "TSEL" and role == "b" and tile.nbytes != tiles[self.bound[1][0]].nbytes:
            self.refuse(line, "the true and false sources must have one size, and so one shape.")
        return tile

    def _check_source_type(self, role: str, name: str, line: Line, tile: TileRegister) -> None:
        """The compiler checks the types that this leaves open."""
        if role == "index" and self.name in INDEXED and tile.type not in _DISPLACEMENTS:
            self.refuse(
                line, f"{name} is {tile}, and displacements are {', '.join(_DISPLACEMENTS)}."
            )
        if role.endswith("_scale") and tile.type not in ("E8M0", "U8"):
            self.refuse(line, f"{name} is {tile}, and scales are E8M0, or its bits as U8.")
        wanted = (
            self.attributes.get("type", self.bundle.type) if role == "right" else self.bundle.type
        )
        is_free = role in ("mask", "index", "acc", "bias", "left_scale", "right_scale")
        if not is_free and tile.type != wanted:
            self.refuse(line, f"{name} is {tile}, and the header says {wanted}.")

    def _registers_read(self) -> list[Scalar]:
        """An omitted register is zero."""
        names = (self.bundle.scalars or ("zero",) * 3)[: len(self.form.scalars)]
        return [self._scalar(register, "B.IOR") for register in names]

    def _transfer(self, shape: tuple[int, int]) -> Transfer | IndexedTransfer:
        given, dtype = self._registers_read(), as_dtype(STORED_AS[self.bundle.type])
        stores = not self.form.has_result
        try:
            if self.name in INDEXED:
                return plan_indexed(self.registers, given[0], dtype, stores)
            return plan_transfer(self.registers, given[0], given[1], shape, dtype, stores)
        except ValueError as error:
            self.refuse("B.IOR", str(error))

    def _element(self, value: Scalar, type_name: str) -> np.ndarray:
        """A register's low bits as one element, or a float rounded to one."""
        dtype = as_dtype(STORED_AS[type_name])
        if isinstance(value, Address) or (isinstance(value, float) and dtype.kind in "iu"):
            self.refuse("B.IOR", f"a register that is read as {type_name} must hold its bits.")
        if isinstance(value, int):
            return np.array([value % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)
        with np.errstate(over="ignore"):
            return np.array([value]).astype(dtype)

    def _operation(
        self, sources: list[TileRegister], shape: tuple[int, int]
    ) -> tuple[Operation, list[np.ndarray]]:
        form, attributes = self.form, self.attributes
        inputs, scalars = [], []
        for role, tile in zip(form.sources, sources, strict=True):
            outer = shape if form.is_partial else tile.valid
            reading = f"pl.load({{}}, shape={outer}, valid={tile.valid})"
            inputs.append((role, reading, TensorSpec(tile.dtype, tile.valid)))
        default_type = "S8" if self.name == "TQUANT" else self.bundle.type
        constants = {
            "shape": shape,
            "dtype": STORED_AS[attributes.get("type", default_type)],
            "mode": None if attributes["round"] == "NONE" else attributes["round"].lower(),
            "saturate": attributes["saturate"] == "SAT",
        }
        for name, value in zip(form.scalars, self._registers_read(), strict=True):
            element = self._element(value, SCALARS[name] or self.bundle.type)
            if SCALARS[name] == "S64":  # a position, which decides what is valid
                constants[name] = element.item()
            else:
                inputs.append((name, "{}[0]", TensorSpec(element.dtype, (1,))))
                scalars.append(element)
        expression = form.usage.replace(" < ", f" {COMPARISONS[attributes['compare']]} ")
        core = form.instruction.cores[0]
        return Operation(expression, core, tuple(inputs), tuple(constants.items())), scalars

    def _result(self, operation: Operation, shape: tuple[int, int]) -> tuple[str, tuple[int, int]]:
        try:
            dtype, (rows, columns) = result_of(operation, self.settings)
        except CompileError as error:
            rule = error.message.splitlines()[0].removeprefix("`bundle`: ")
            if error.kind == "ub-overflow":
                self.refuse(
                    "BSTART", rule.removesuffix(" It holds these at once:"), "TileAllocation"
                )
            self.refuse("BSTART", rule)
        keeps_type = dtype.name == STORED_AS[self.bundle.type]
        type_name = self.bundle.type if keeps_type else TYPE_NAMES[dtype.name]
        if not (keeps_type or self.form.sources):
            self.refuse("BSTART", f"{self.name} gives {type_name}.")
        if (self.form.has_shape or self.form.is_partial) and (rows, columns) != shape:
            rule = f"the result is {rows}x{columns}, and the header says {shape[0]}x{shape[1]}."
            self.refuse("LB0", rule)
        return type_name, (rows, columns)

    def _allocate(self, type_name: str, valid: tuple[int, int], columns: int) -> TileRegister:
        destination = self.bundle.bindings[-1].destination
        assert destination and isinstance(destination.nbytes, int)
        tile = TileRegister(
            type_name, valid, columns, destination.nbytes, self.mask, self.attributes["pad"]
        )
        if problem := self.registers.why_no_room(destination.hand, tile):
            rule = f"{problem}. Use another hand or fewer PEs, or `.free` a tile."
            self.refuse(self.last_line, rule, "TileAllocation")
        if (needed := bytes_for(type_name, valid[0], columns)) > tile.nbytes:
            rule = (
                f"the result is {tile} in {columns} physical columns, so it needs {needed:,} bytes."
            )
            self.refuse(self.last_line, rule, "TileAllocation")
        self.registers.add(destination.hand, tile)
        return tile
