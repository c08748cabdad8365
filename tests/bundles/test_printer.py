"""The printed bundles of a straight-line kernel validate, and give the kernel's result."""

import random

import numpy as np
import pytest

from aicore_sim.bundles.forms import forms
from aicore_sim.bundles.printer import NO_FORM, print_bundles
from aicore_sim.compiled import TensorSpec
from orchestrator.bundles import BundleMachine
from runtime.dtypes import as_dtype

KERNEL = """
@pl.kernel(core={core!r})
def kernel(x: pl.In, out: pl.Out, alpha: float):
    {body}
"""
OPERANDS = {
    **{name: f"pl.load(x[{k}, :4, :12])" for k, name in enumerate("abcd")},
    "part": "pl.load(x[1, :4, :4])",
    "column": "pl.load(x[2, :4, :1])",
    "row": "pl.load(x[2, :1, :12])",
    "mask": "pl.load(x[3, :4, :12]) > 4",
    "index": "pl.cast(pl.load(x[3, :4, :12]), np.int32) % 4",
    "right": "pl.load(x[1, :12, :8])",
    **{"s": "3", "scale": "0.25", "offset": "2", "m": "0", "n": "0"},
    **{"shape": "(4, 12)", "mode": "'ceil'", "saturate": "True"},
}
# The operands' type and the result's, where either is not float32.
TYPES = {
    **dict.fromkeys(("TAND", "TOR", "TXOR", "TNOT", "TSHL", "TSHR"), ("int16", "int16")),
    **dict.fromkeys(("TANDS", "TORS", "TXORS", "TSHLS", "TSHRS"), ("uint8", "uint8")),
    **dict.fromkeys(("TADDRELUCONV", "TSUBRELUCONV"), ("float32", "bfloat16")),
    **dict.fromkeys(("TROWARGMAX", "TROWARGMIN", "TCOLARGMAX", "TCOLARGMIN"), ("float16", "int32")),
    "TADDDEQRELU": ("int32", "float16"),
    "TQUANT": ("float32", "uint8"),
    "TDEQUANT": ("int8", "float32"),
    "TCVT": ("bfloat16", "float8_e5m2"),
    "TRANDOM": ("float32", "uint32"),
    **dict.fromkeys(("TMATMUL_MX", "TGEMV_MX"), ("float8_e5m2", "float32")),
    "TMATMUL": ("int8", "int32"),
    "TGEMV": ("float8_e4m3fn", "float16"),
}


@pytest.fixture
def round_trip(device, run, module_from):
    def round_trip(lines, source="float32", target="float32", core="aiv", side=32):
        kernel = module_from(KERNEL.format(core=core, body="\n    ".join(lines))).kernel
        x = np.random.default_rng(0).uniform(1, 9, (4, side, side)).astype(as_dtype(source))
        blank = np.zeros((side, side), as_dtype(target))
        specs = [TensorSpec(each.dtype, each.shape) for each in (x, blank)]
        text = print_bundles(kernel, [*specs, None], device.settings)
        assert NO_FORM not in text
        machine = BundleMachine(device)
        machine.bind("x", x)
        machine.bind("out", blank)
        machine.set_register("s0", 0.7)
        machine.run(text)
        expected = run(kernel, x, blank, 0.7)[1]
        assert machine.arrays["out"].tobytes() == expected.tobytes() != blank.tobytes()
        return text

    return round_trip


@pytest.mark.parametrize("name", [name for name, form in forms().items() if not form.is_memory])
def test_every_operation(round_trip, name):
    form, rows = forms()[name], 1 if "GEMV" in name else 4
    operands = OPERANDS | {"dtype": "out.dtype", "left": f"pl.load(x[0, :{rows}, :12])"}
    operands |= {"acc": f"pl.load(x[2, :{rows}, :8])", "bias": "pl.load(x[2, :1, :8])"}
    if name.endswith("_MX"):
        operands |= {"left": f"pl.load(x[0, :{rows}])", "right": "pl.load(x[1, :, :8])"}
        operands |= {"left_scale": f"pl.full(({rows}, 1), 125, np.uint8)"}
        operands |= {"right_scale": "pl.full((1, 8), 130, np.uint8)"}
    usage = f"pl.select({form.usage}, a, 0)" if "CMP" in name else form.usage
    used = compile(usage, "", "eval").co_names
    lines = [f"{each} = {operands[each]}" for each in used if each in operands]
    core = "aic" if form.is_matrix else "aiv"
    text = round_trip([*lines, f"pl.store(out, {usage})"], *TYPES.get(name, ()), core=core)
    assert f"BSTART.{name} " in text or f"BSTART.VEC {name}," in text


def test_a_gather_counts_elements_and_so_is_not_printed_as_a_bundle(device, module_from):
    body = "pl.store(out, pl.gather(x, pl.arange(8), mode='elem'))"
    kernel, spec = (
        module_from(KERNEL.format(core="aiv", body=body)).kernel,
        TensorSpec(np.dtype("f"), (8,)),
    )
    assert f"MGATHER {NO_FORM}" in print_bundles(kernel, [spec, spec, None], device.settings)


STEPS = [
    "{} + {}",
    "{} * alpha",
    "2 - {}",
    "pl.maximum({}, pl.col_min({}))",
    "pl.row_max({}) - {}",
    "{} + pl.row_sum({})[:1]",
    "pl.select({} > {}, {}, {})",
    "pl.select({} <= 3, 1, {})",
    "pl.exp(-abs({}))",
    "pl.fill_pad({}, 5)",
    "{}.T",
    "pl.fma({}, {}, {})",
    "pl.partial_add(pl.fill_pad({}), {})",
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_with_more_results_than_registers(round_trip, seed):
    rng, dtype = random.Random(seed), ["float32", "float16"][seed % 2]
    lines = [
        "a, b = pl.load(x[0, :20, :20]), pl.load(x[1, 3:23, 5:25], valid=(17, 19))",
        "c = pl.load(x[2, :20, :20], valid=(5, 7), pad=2)",
    ]
    for _ in range(45):
        lines.append(f"{rng.choice('abc')} = {rng.choice(STEPS).format(*rng.choices('abc', k=4))}")
    text = round_trip(
        [*lines, "pl.store(out, pl.minimum(a + b + c, 99) + 1, at=(2, 1))"], dtype, dtype
    )
    assert ".free" in text


def test_an_in_place_select_binds_its_false_source(round_trip):
    lines = [
        "v, k = pl.load(x[0]), pl.load(x[1])",
        "v = pl.select(k > 4, k, v)",
        "pl.store(out, v)",
    ]
    text = round_trip(lines, "uint16", "uint16")
    assert "B.IOT u#1, t#1, mask=1111\nB.IOT t#2, mask=1111, last, ->t<2KB>\n" in text


def test_the_largest_tiles_fit_on_one_pe(round_trip):
    text = round_trip(["pl.store(out, pl.exp(pl.load(x[0]) + pl.load(x[1])) * 2)"], side=128)
    assert "mask=1000, last, ->t<64KB>" in text


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("pl.load(x[0])", "takes 256 KiB, and a tile register holds at most 64 KiB"),
        ("pl.load(x[0, :8, :8].T)", "not next to each other"),
        ("pl.load(pl.peer(x, 1)[0, :8, :8])", "another chip"),
        ("pl.buffer((8, 8), np.float32) + 1", "uses a buffer"),
        ("pl.sort32(pl.load(x[0, :1, :32]))", "knows none"),
        ("pl.tri((8, 8), np.int8, upper=True)", "with `upper`"),
        ("~(pl.load(x[0, :8, :8]) > 0)", "predicate"),
    ],
)
def test_what_has_no_bundle_form_says_so(device, module_from, line, reason):
    kernel = module_from(KERNEL.format(core="aiv", body=line)).kernel
    spec = TensorSpec(np.dtype(np.float32), (1, 200, 200))
    last = print_bundles(kernel, [spec, spec, None], device.settings).splitlines()[-1]
    assert NO_FORM in last
    assert reason in last
