"""An in-place select, lowered wrongly and rightly: TSEL needs its false source bound.

A released toolchain lowered `TSEL(x, mask, k)` to one B.IOT, as if the destination were also the
false source. A destination is always a new tile, so that bundle does not say where `x` is.
"""

import numpy as np

from aicore_sim import lang as pl
from aicore_sim.bundles.printer import print_bundles
from aicore_sim.compiled import TensorSpec
from orchestrator import Device
from orchestrator.bundles import BundleError, BundleMachine
from orchestrator.testing import assert_close

SHAPE, X, K = (1, 128), 0xABCD, 0x1234

ONE_BINDING = """\
BSTART.TEPL 0, 26, U16
B.DIM zero, 128, ->LB0
B.IOT u#1, t#1, mask=1111, last, ->t<256B>
BSTOP
"""


@pl.kernel
def select_in_place(values: pl.InOut, keys: pl.In, flags: pl.In) -> None:
    x, k = pl.load(values), pl.load(keys)
    mask = pl.load(flags) != 0
    x = pl.select(mask, k, x)
    pl.store(values, x)


def machine_with(dev: Device, mask: np.ndarray) -> BundleMachine:
    """x is t#2, k is t#1, and the mask is u#1."""
    machine = BundleMachine(dev)
    machine.push("t", np.full(SHAPE, X, np.uint16))
    machine.push("t", np.full(SHAPE, K, np.uint16))
    machine.push("u", mask)
    return machine


def refusal(machine: BundleMachine, text: str) -> BundleError:
    try:
        machine.run(text, "tsel")
    except BundleError as error:
        print(f"{error}\n")
        assert_close(machine.tiles["t#2"].values, X)  # nothing was written
        return error
    raise AssertionError("an illegal bundle was accepted")


def main(dev: Device) -> None:
    all_true, mixed = np.ones(SHAPE, bool), np.arange(SHAPE[1]).reshape(SHAPE) % 3 == 0

    print("1. With one binding, the bundle is refused:\n")
    corrected = refusal(machine_with(dev, all_true), ONE_BINDING).legal_form

    print("2. The corrected bundle runs:\n")
    for name, mask in (("all true", all_true), ("mixed", mixed)):
        machine = machine_with(dev, mask)
        machine.run(corrected)
        result = np.asarray(machine.tiles["t#1"].values)
        print(f"{name:>10}: {' '.join(f'{value:04X}' for value in result[0, :8])} ...")
        assert_close(result, np.where(mask, K, X))

    print("\n3. A numeric tile of ones is not a predicate:\n")
    refusal(machine_with(dev, np.ones(SHAPE, np.uint16)), corrected)

    print("4. Ringside's compiler binds the old value of `x`:\n")
    specs = [TensorSpec(np.dtype(np.uint16), SHAPE)] * 3
    bundles = print_bundles(select_in_place, specs, dev.settings).split("\n\n")
    print(next(bundle for bundle in bundles if "TSEL" in bundle), end="\n\n")
    x, k, flags = (dev.tensor(np.full(SHAPE, each, np.uint16)) for each in (X, K, mixed))
    dev.submit(select_in_place, x, k, flags)
    assert_close(x, np.where(mixed, K, X))
