"""Running bundle text on a device. `docs/bundles.md` describes the text."""

import numpy as np
from numpy.typing import ArrayLike

from aicore_sim.bundles.forms import forms
from aicore_sim.bundles.kernels import Operation
from aicore_sim.bundles.registers import Registers, TileRegister, bytes_for
from aicore_sim.bundles.syntax import (
    ALL_PES,
    HANDS,
    LARGEST_TILE,
    REGISTERS,
    TYPE_NAMES,
    Address,
    BundleError,
    Scalar,
    power_of_two_from,
)
from aicore_sim.bundles.transfers import IndexedTransfer
from aicore_sim.bundles.validator import Step, validate
from orchestrator.device import Device
from runtime.errors import TaskError, invalid_args

__all__ = ["BundleError", "BundleMachine"]


class BundleMachine:
    """The registers and arrays that bundles work on. Names are read in any letter case."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._registers = Registers()

    @property
    def tiles(self) -> dict[str, TileRegister]:
        """Every tile, by the name that a source would use now, such as "t#1"."""
        return self._registers.tiles()

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self._registers.arrays)

    def set_register(self, name: str, value: Scalar) -> None:
        """An integer gives the register's bits. A float is rounded to the type that reads it."""
        if name.lower() not in REGISTERS[1:]:
            raise invalid_args(f"{name!r} is not one of the registers {', '.join(REGISTERS[1:])}")
        self._registers.scalars[name.lower()] = (
            value.item() if isinstance(value, np.generic) else value
        )

    def bind(self, name: str, array: ArrayLike | None = None) -> None:
        """Name a copy of an array, or with None one that stores will make.

        If the name is a register's, that register gets the array's address.
        """
        name = name.lower()
        self._registers.outputs.discard(name)
        if array is None:
            self._registers.outputs.add(name)
            self._registers.arrays.pop(name, None)
        else:
            self._registers.arrays[name] = _packed_copy(array)
        if name in REGISTERS[1:]:
            self.set_register(name, Address(name, 0))

    def push(self, hand: str, array: ArrayLike) -> None:
        """Make an array the newest tile of a hand. An array of bools is a predicate."""
        hand, values = hand.lower(), np.atleast_2d(_packed_copy(array))
        if hand not in tuple(HANDS):
            raise invalid_args(f"the hands are t, u, m and n, not {hand!r}")
        if values.ndim != 2 or not values.size or values.dtype.name not in TYPE_NAMES:
            raise invalid_args(
                f"a tile has rows and columns of one of {', '.join(TYPE_NAMES)}; this array is "
                f"{values.dtype} with the shape {values.shape}"
            )
        type_name, (rows, columns) = TYPE_NAMES[values.dtype.name], values.shape
        physical = power_of_two_from(columns)
        nbytes = bytes_for(type_name, rows, physical)
        tile = TileRegister(type_name, (rows, columns), physical, nbytes, ALL_PES, values=values)
        too_large = nbytes > LARGEST_TILE and "a tile holds at most 64 KiB"
        if problem := too_large or self._registers.why_no_room(hand, tile):
            raise invalid_args(f"no room for a {tile} tile: {problem}")
        self._registers.add(hand, tile)

    def run(self, text: str, file: str = "<text>") -> None:
        """Validate all of the text, and then run it. On any error, nothing has changed."""
        registers = self._registers.fork()
        steps = validate(text, file, registers, self._device.settings)
        stored = {x.work.array for x in steps if not x.result and not isinstance(x.work, Operation)}
        registers.arrays.update((name, registers.arrays[name].copy()) for name in stored)
        for step in steps:
            if isinstance(step.work, Operation):
                self._compute(step, step.work)
            elif isinstance(step.work, IndexedTransfer):
                _move_indexed(step, step.work, registers.arrays)
            elif step.result:
                step.result.values = step.work.view(registers.arrays).copy()
            else:
                step.work.view(registers.arrays)[...] = step.sources[0].values
        self._registers = registers

    def _compute(self, step: Step, operation: Operation) -> None:
        assert step.result
        device, operands = self._device, [*(tile.values for tile in step.sources), *step.scalars]
        out = device.empty(step.result.valid, step.result.dtype)
        device.submit(operation.kernel(), *(device.tensor(np.asarray(x)) for x in operands), out)
        try:
            step.result.values = out.numpy()
        except TaskError as error:
            if error.kind not in ("divide-by-zero", "out-of-bounds"):
                raise
            raise _illegal(step, error.message.splitlines()[0].partition(": ")[2]) from None


def _move_indexed(step: Step, transfer: IndexedTransfer, arrays: dict[str, np.ndarray]) -> None:
    try:
        places = transfer.places(arrays, np.asarray(step.sources[-1].values)).ravel()
    except ValueError as error:
        raise _illegal(step, str(error)) from None
    if step.result:
        step.result.values = transfer.elements(arrays)[places].reshape(step.result.valid)
    else:  # numpy does not promise which of two values for one place stays
        distinct, latest = np.unique(places[::-1], return_index=True)
        values = np.asarray(step.sources[0].values).ravel()[::-1]
        transfer.elements(arrays)[distinct] = values[latest]


def _illegal(step: Step, rule: str) -> BundleError:
    legal_form = forms()[step.bundle.operation].template()
    return BundleError("TileLegality", step.bundle.line_of("BSTART"), rule, legal_form)


def _packed_copy(array: ArrayLike) -> np.ndarray:
    given = np.asarray(array)
    if given.dtype.hasobject:
        raise invalid_args("an array of Python objects has no bytes to load")
    return np.array(given, given.dtype.newbyteorder("="), order="C")
