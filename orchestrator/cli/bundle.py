"""`python -m orchestrator bundle FILE`."""

import argparse
import sys
from pathlib import Path

import numpy as np

from aicore_sim.bundles.parser import MAX_CHARACTERS, parse_scalar
from aicore_sim.bundles.registers import TileRegister
from orchestrator.bundles import BundleMachine
from orchestrator.cli.device_options import add_device_options, settings_from
from orchestrator.device import Device
from orchestrator.statuses import FAILED, Refusal
from runtime.errors import RingsideError, UsageError

_OPTIONS = {
    "--reg": ("REGISTER=VALUE", "set a register: a0=0x1234, a0=1.5, or an address, a0=x+256"),
    "--load": ("NAME=FILE", "bind a .npy file; if NAME is a register, it holds the address"),
    "--store": ("NAME=FILE", "save this array afterwards; without --load, the stores make it"),
    "--tile": ("HAND=FILE", "start with a .npy file as the newest tile of t, u, m or n"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="bundle text")
    for option, (shape, summary) in _OPTIONS.items():
        parser.add_argument(
            option, action="append", default=[], type=_pair, metavar=shape, help=summary
        )
    parser.add_argument("--full", action="store_true", help="print every element of large tiles")
    add_device_options(parser)


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip().isidentifier() or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, `=` and a value")
    return name.strip().lower(), value


def execute(options: argparse.Namespace) -> int:
    try:
        with options.file.open(encoding="utf-8") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise Refusal(f"cannot read {options.file} as UTF-8 text: {error}") from None
    try:
        device = Device(options.platform, config=options.config, **settings_from(options))
    except UsageError as error:
        raise Refusal(error) from None
    try:
        machine = _prepared(device, options)
        machine.run(text, str(options.file))
    except RingsideError as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    finally:
        device.close()
    if missing := [name for name, _ in options.store if name not in machine.arrays]:
        raise Refusal(f"no bundle stores to `{missing[0]}`, so there is nothing to save")
    for name, tile in machine.tiles.items():
        print(f"{name}: {_shown(tile, options.full)}")
    for name, path in options.store:
        _save(path, machine.arrays[name])
    return 0


def _prepared(device: Device, options: argparse.Namespace) -> BundleMachine:
    machine = BundleMachine(device)
    try:
        for name, _ in options.store:
            machine.bind(name)
        for name, path in options.load:
            machine.bind(name, _load(path))
        for hand, path in options.tile:
            machine.push(hand, _load(path))
        for name, text in options.reg:
            if (value := parse_scalar(text)) is None:
                raise Refusal(f"--reg {name} takes a 64-bit number or an address, not {text!r}")
            machine.set_register(name, value)
    except UsageError as error:
        raise Refusal(error.message) from None
    return machine


def _load(path: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path} as a .npy file: {error}") from None


def _save(path: str, array: np.ndarray) -> None:
    if array.dtype.isbuiltin == 2:  # a .npy file has no name for ml_dtypes' types
        array = array.view(f"u{array.itemsize}")
    try:
        with open(path, "wb") as file:  # given a name, numpy would add a suffix
            np.save(file, array)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path}: {array.dtype} {array.shape}")


def _shown(tile: TileRegister, full: bool) -> str:
    assert tile.values is not None
    digits = tile.values.itemsize * 2
    text = np.array2string(
        tile.values,
        max_line_width=100,
        threshold=sys.maxsize if full else 256,
        formatter={
            "bool": lambda x: f"{x:d}",
            "int": lambda x: f"0x{x:0{digits}X}" if tile.dtype.kind == "u" else str(x),
        },
    )
    padding = "" if tile.pad == "NULL" else f", padded with {tile.pad}"
    return f"{tile}{padding}\n{text}"
