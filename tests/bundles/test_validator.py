"""Legal text runs, and each fault is refused by name with no tile changed."""

import random

import numpy as np
import pytest

from aicore_sim.bundles.parser import MAX_CHARACTERS
from orchestrator import RingsideError
from orchestrator.bundles import BundleError, BundleMachine
from orchestrator.examples import tsel_bundle

X = np.arange(64, dtype=np.uint16).reshape(2, 32)
K = X + 0x1200
MASK = X % 3 == 0

DIMENSIONS = "B.DIM zero, 32, ->LB0\nB.DIM zero, 2, ->LB1\n"
TSEL = f"""BSTART.VEC TSEL, U16
{DIMENSIONS}B.IOT u#1, t#1, mask=1111
B.IOT t#2, mask=1111, last, ->m<128B>
BSTOP
"""
CLOSING = "mask=1111, last, ->m<128B>\nBSTOP\n"
TADD = f"BSTART.VEC TADD, U16\n{DIMENSIONS}B.IOT t#1, t#2, {CLOSING}"
TSELS = f"BSTART.TEPL 1, 26, U16\n{DIMENSIONS}B.IOR a1\nB.IOT u#1, t#1, {CLOSING}"
TLOAD = f"BSTART.TLOAD U16\n{DIMENSIONS}B.IOR a0\nB.IOT {CLOSING}"
TSTORE = f"BSTART.TSTORE U16\n{DIMENSIONS}B.IOR a0\nB.IOT t#1, mask=1111, last\nBSTOP\n"
LEGAL = {TSEL: np.where(MASK, K, X), TADD: K + X, TSELS: np.where(MASK, K, 0xBEEF), TLOAD: X}


@pytest.fixture
def machine(device):
    machine = BundleMachine(device)
    for hand, array in (("t", X), ("t", K), ("u", MASK), ("n", X.astype(np.int16))):
        machine.push(hand, array)
    machine.bind("a0", X)
    machine.set_register("a1", 0xDEADBEEF)
    return machine


def snapshot(machine):
    tiles = {name: tile.values.tobytes() for name, tile in machine.tiles.items()}
    return tiles, {name: array.tobytes() for name, array in machine.arrays.items()}


def refusal(machine, text):
    before = snapshot(machine)
    with pytest.raises(BundleError) as error:
        machine.run(text)
    assert snapshot(machine) == before
    assert error.value.kind == "bundle"
    return error.value


def test_the_example(device, capsys):
    tsel_bundle.main(device)
    assert "false source is missing" in capsys.readouterr().out


@pytest.mark.parametrize(
    "restyle",
    [
        str,
        str.lower,
        str.upper,
        lambda text: text.replace("VEC TSEL", "TEPL 0, 26").replace("VEC TADD", "SFU TADD"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "# first\n" + text.replace("\n", " # t#1, last\n\t; more\n// more\n"),
        lambda text: text.replace(", ", ","),
        lambda text: text.replace("BSTOP", "BSTART.VEC NOTHING, U8\nB.IOT t#9, mask=0000\nBSTOP"),
        lambda text: ".reg s0, 0xFFFF\n" + text.replace("zero, 32", "s0, 33"),
    ],
)
def test_text_as_people_write_it(machine, restyle):
    for text, expected in LEGAL.items():
        machine.run(restyle(text))
        np.testing.assert_array_equal(machine.tiles["m#1"].values, expected)


def test_sources_are_read_before_the_destination_is_named(machine):
    machine.run(TSEL.replace("->m", "->t") + TADD.replace("->m", "->t"))
    tiles = [machine.tiles[f"t#{age}"].values for age in (1, 2, 3, 4)]
    np.testing.assert_array_equal(tiles, [LEGAL[TSEL] + K, LEGAL[TSEL], K, X])


def test_the_specifications_codes_and_defaults(machine):
    compare = f"BSTART.VEC TCMPS, U16\nB.DATR compare=3\n{DIMENSIONS}B.IOT t#2, {CLOSING}"
    narrow = f"BSTART.VEC TCVT, U16\nB.DATR U8\n{DIMENSIONS}B.IOT t#1, {CLOSING}"
    machine.run(compare + narrow + narrow.replace("U8", "U8, SAT") + TSELS.replace("B.IOR a1", ""))
    expected = [np.where(MASK, K, 0), np.full_like(X, 255), K & 255, X > 0]
    np.testing.assert_array_equal([machine.tiles[f"m#{k}"].values for k in (1, 2, 3, 4)], expected)


def test_types_without_arithmetic_are_selected_as_bits(machine):
    machine.bind("a0", np.arange(64, dtype=np.uint8).reshape(2, 32))
    machine.run((TLOAD + TSELS.replace("t#1", "m#1")).replace("U16", "E8M0"))
    assert machine.tiles["m#1"].type == "E8M0"
    np.testing.assert_array_equal(machine.tiles["m#1"].values, np.where(MASK, X, 0xEF))


def before_stop(command):
    return "BSTOP", f"{command}\nBSTOP"


def after_start(command):
    return "U16\n", f"U16\n{command}\n"


# What to replace, with what, the fault, part of its rule, and part of the line that it names.
MUTATIONS = [
    ("<128B>", "<100B>", "IllegalInstruction", "power of two", "100B"),
    ("<128B>", "<128KB>", "IllegalInstruction", "power of two", "128KB"),
    ("->m<", "->m#1<", "IllegalInstruction", "only a hand", "m#1"),
    ("zero, 32", "q7, 32", "IllegalInstruction", "a register is", "q7"),
    ("LB1", "LB3", "IllegalInstruction", "LB0, LB1 or LB2", "LB3"),
    ("t#1", "t#17", "IllegalInstruction", "#1 to #16", "t#17"),
    ("1111", "0101", "IllegalInstruction", "a mask is", "0101"),
    ("U16", "U12", "IllegalInstruction", "the type", "U12"),
    (*after_start("B.DATR pad=4"), "IllegalInstruction", "no field", "pad=4"),
    (*after_start("B.NOP"), "IllegalInstruction", "not a command", "B.NOP"),
    ("BSTOP", "BSTOP\nB.DIM zero, 1, ->LB2", "BundleControl", "outside a bundle", "LB2"),
    ("BSTOP", "BSTOP\nbstop", "BundleControl", "outside a bundle", "bstop"),
    ("BSTOP", "", "BundleControl", "text ends", "BSTART"),
    ("LB1", "lb0", "BundleControl", "already has its LB0", "lb0"),
    (*after_start("B.DATR ZERO\nB.DATR MAX"), "BundleControl", "already has its B.DATR", "MAX"),
    (*before_stop("B.IOT t#5, mask=1111"), "BundleControl", "said `last`", "t#5"),
    ("mask=1111, last", "mask=1111\nB.IOT mask=1100, last", "TileLegality", "one mask", "1100"),
    (*after_start("B.IOT mask=1111\n" * 4), "TileLegality", "fifth", "B.IOT"),
    (*after_start("B.IOS S0"), "TileLegality", "shared tile", "B.IOS"),
    ("VEC T", "VEC TX", "IllegalInstruction", "no operation", "BSTART"),
    ("1, 26", "1, 99", "IllegalInstruction", "no mode and function", "BSTART"),
    (*after_start("B.IOT n#1, mask=1111"), "BundleControl", "source(s)", "last"),
    (", ->m<128B>", "", "BundleControl", "destination(s)", "last"),
    ("last, ", "", "BundleControl", "says `last`", "->m"),
    ("B.IOR a1", "B.IOR a1, a1", "BundleControl", "must be zero", "B.IOR"),
    ("TSEL, U16\n", "TSEL, U16\nB.IOR a1\n", "BundleControl", "must be zero", "B.IOR"),
    (*after_start("B.FPATR"), "BundleControl", "B.FPATR", "B.FPATR"),
    ("1111\nB.IOT t#2, mask=1111", "1111", "BundleControl", "false source is missing", "u#1"),
    (*after_start("B.DATR SAT"), "TileLegality", "not saturate", "B.DATR"),
    (", t#1, mask=1111\nB.IOT", ", mask=1111\nB.IOT t#1,", "TileLegality", "two at a time", "u#1"),
    ("TSEL, U16\n", "TSEL, U16\nB.IOR zero\n", "TileLegality", "even one of zeros", "B.IOR"),
    ("B.DIM zero, 32, ->LB0\n", "", "TileLegality", "needs a B.DIM", "BSTART"),
    ("zero, 2", "zero, 65536", "TileLegality", "zero in its low 16 bits", "LB1"),
    ("zero, 32", "zero, 30", "TileLegality", "power of two", "LB0"),
    ("zero, 32", "s5, 32", "TileLegality", "nothing has set", "s5"),
    ("TSEL, U16", "TSEL, U64", "TileLegality", "64-bit", "BSTART"),
    ("TADD, U16", "TADD, S4X2", "TileLegality", "no TADD for S4X2", "BSTART"),
    ("t#1", "n#1", "TileLegality", "the header says U16", "n#1"),
    ("TADD, U16\n", "TADD, U16\nB.DIM zero, 64, ->LB2\n", "TileLegality", "physical", "t#1"),
    ("2, ->LB1\nB.IOT", "1, ->LB1\nB.IOT", "TileLegality", "needs 1x32", "B.IOT"),
    ("u#1", "t#2", "TileLegality", "not a predicate", "t#2"),
    ("t#1", "t#3", "TileLegality", "undefined", "t#3"),
    ("TADD", "TPOW", "TileLegality", "does not take uint16", "BSTART"),
    ("TADD", "TDIV", "TileLegality", "divided by zero", "BSTART"),
    ("B.IOR a0", "B.IOR a1", "TileLegality", "array's address", "B.IOR"),
    ("2, ->LB1\nB.IOR a0", "3, ->LB1\nB.IOR a0", "TileLegality", "past its 128", "B.IOR"),
    ("TLOAD U16", "TLOAD U8", "TileLegality", "the array `a0` is uint16", "B.IOR"),
    ("<128B>", "<64KB>", "TileAllocation", "are free", "64KB"),
    ("TLOAD U16\n", "TLOAD U16\nB.DIM zero, 64, ->LB2\n", "TileAllocation", "needs 256", "128B"),
]


@pytest.mark.parametrize(("old", "new", "fault", "rule", "line"), MUTATIONS)
def test_a_mutation_is_refused_and_changes_nothing(machine, old, new, fault, rule, line):
    rng, victims = random.Random(new), [text for text in LEGAL if old in text]
    assert victims
    for victim in victims:
        earlier = "".join(rng.choices([*LEGAL, TSTORE], k=rng.randrange(4)))
        text = earlier + victim.replace(old, new)
        error = refusal(machine, text)
        assert error.fault == f"Fault_{fault}"
        assert rule in error.message
        assert error.line > earlier.count("\n")
        assert line in text.splitlines()[error.line - 1]
        assert error.legal_form.splitlines()[0] in error.message


def test_a_hand_holds_sixteen_until_one_is_freed(machine):
    machine.run(TLOAD * 16)
    assert refusal(machine, TLOAD).fault == "Fault_TileAllocation"
    machine.run(".free m#16\n" + TADD)
    np.testing.assert_array_equal(machine.tiles["m#1"].values, K + X)


def test_fuzzed_text_either_runs_or_is_refused(machine):
    rng = random.Random(0)
    words = "".join([*LEGAL, TSTORE]).replace(",", " , ").replace("\n", " \n ").split(" ")
    words += [
        ".reg",
        ".free",
        "B.DATR",
        "B.FPATR",
        "pad=",
        "-1",
        "9" * 5000,
        "1e9",
        "x+",
        "[",
        "->",
    ]
    words += ["\0", "٣", "ß", "{}", "0x", "FP32", "TEXTRACT", "TCI", "BSTART.TMATMUL", "BSTART."]
    outcomes = set()
    for _ in range(3000):
        parts = rng.choice([*LEGAL, TSTORE]).replace(",", " ,").replace("\n", " \n ").split(" ")
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.randrange(2)] = rng.choices(words, k=rng.randrange(3))
        try:
            machine.run(".reg a2, 1.5\n" + " ".join(parts))
            outcomes.add("ran")
            machine.run(".free m#1")
        except BundleError as error:
            outcomes.add(error.fault)
    assert len(outcomes) >= 4


def test_text_past_the_limit_is_not_read(machine):
    machine.run("\n" * MAX_CHARACTERS)
    with pytest.raises(RingsideError, match="at most 1 MiB"):
        machine.run("nonsense" + "\n" * MAX_CHARACTERS)


MGATHER = f"BSTART.MGATHER U16\n{DIMENSIONS}B.IOR a2\nB.IOT n#1, {CLOSING}"
MSCATTER = f"BSTART.MSCATTER U16\n{DIMENSIONS}B.IOR a2\nB.IOT t#1, n#1, mask=1111, last\nBSTOP\n"


def test_gather_and_scatter_take_displacements_in_bytes(machine):
    places = np.random.default_rng(0).integers(0, 64, X.shape)
    machine.push("n", (places * 2 - 10).astype(np.int32))
    machine.run(".reg a2, a0 + 10\n" + MGATHER + MSCATTER)
    expected = X.flatten()
    for place, value in zip(places.flat, K.flat, strict=True):
        expected[place] = value
    np.testing.assert_array_equal(machine.tiles["m#1"].values, places)
    np.testing.assert_array_equal(machine.arrays["a0"].ravel(), expected)


@pytest.mark.parametrize("text", [MGATHER, MSCATTER])
@pytest.mark.parametrize("last", [-2, 3, 128, 2**63 - 2])
def test_every_displacement_is_checked_before_anything_moves(machine, text, last):
    assert "displacements are" in refusal(machine, ".reg a2, a0\n" + text).message
    displacements = np.zeros(X.shape, np.int64)
    displacements[1, 31] = last
    machine.push("n", displacements)
    error = refusal(machine, ".reg a2, a0\n" + text)
    assert error.fault == "Fault_TileLegality"
    assert "displacement at [1, 31]" in error.message
