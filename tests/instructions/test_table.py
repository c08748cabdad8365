"""Every vector instruction of the table, for each of its types, against numpy."""

import inspect
import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from aicore_sim.compiled import TensorSpec
from aicore_sim.compiler import ir, reference
from aicore_sim.compiler.element_types import BY_NAME
from aicore_sim.compiler.pipeline import read_kernel
from aicore_sim.compiler.table import INSTRUCTIONS
from runtime.dtypes import as_dtype
from tests.instructions import oracles

PER_KERNEL = 24
UNTOUCHED = 0x01  # in every byte that a store must leave alone

KERNEL = """
@pl.kernel
def kernel(x: pl.In, masks: pl.In, indices: pl.In, long: pl.In,
           {outputs}, given_rows: int, given_columns: int):
    shape, dtype = {shape}, x.dtype
    rows, columns = valid = {valid}
    s, scale = x[5, 0, 0], 0.375
{statements}
"""
# Each case loads its operands again, so that it may compute in place, or straight into GM.
LOADS = {
    **{
        name: f"pl.load(x[{k}], valid=valid)"
        for k, name in enumerate(["a", "b", "c", "d", "small"])
    },
    "column": "pl.load(x[5, :, :1], valid=(rows, 1))",
    "row": "pl.load(x[5, :1], valid=(1, columns))",
    "part": "pl.load(x[5, :2, :3])",
    "wide_part": "pl.load(x[5], valid=(2, 3))",
    "mask": "pl.load(masks, valid=valid)",
    "index": "pl.load(indices, valid=valid)",
    "runs": "pl.load(long, valid=(rows, 128))",
}


def interesting(rng, dtype, shape):
    """Edge values among ordinary ones."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1], dtype)
        edges = np.append(edges, np.array([-1, -7, 2, 7]).astype(dtype))
        plain = rng.integers(limits.min, limits.max, shape, dtype) >> rng.integers(
            0, limits.bits, shape, dtype
        )
    else:
        limits = ml_dtypes.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, limits.max, limits.smallest_subnormal, limits.tiny]
        edges = np.array([*edges, np.inf, np.nan], np.float32)
        edges = np.append(edges, -edges).astype(dtype)
        plain = (rng.standard_normal(shape) * 4.0 ** rng.integers(-2, 3, shape)).astype(dtype)
    return np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), plain)


def operands(dtype, shape, valid, seed):
    rng = np.random.default_rng(seed)
    x = interesting(rng, dtype, (6, *shape))
    x[4] = rng.choice([-1, 1] * 20 + [0], shape).astype(dtype)
    if dtype.kind in "iu":
        x[[1, 5]] += x[[1, 5]] == 0
    elif oracles.is_float(x):
        x[0, 2] = x[0, :, 4] = np.nan
    masks, long = rng.random(shape) < 0.5, interesting(rng, dtype, (shape[0], 128))
    rows, columns = valid
    indices = rng.integers(0, rows, shape) * shape[1] + rng.integers(0, columns, shape)
    arrays = [x, masks, indices.astype(np.int32), long]
    named = dict(zip(["a", "b", "c", "d", "small"], x[:, :rows, :columns], strict=False))
    named |= {"column": x[5, :rows, :1], "row": x[5, :1, :columns], "part": x[5, :2, :3]}
    named |= {"mask": masks[:rows, :columns], "index": arrays[2][:rows, :columns]}
    return arrays, named | {
        "runs": long[:rows],
        "s": x[5, 0, 0],
        "scale": np.float32(0.375),
        "shape": shape,
    }


def expectation(case, named):
    parameters = inspect.signature(case.oracle).parameters.values()
    return case.oracle(*(named[p.name] for p in parameters if p.default is p.empty))


def differences(actual, expected, ulps):
    """Where the bits differ by more than `ulps`. Any NaN equals any other."""
    if not oracles.is_float(expected):
        return actual != expected
    x, y = (each.view(f"u{each.itemsize}").astype(np.int64) for each in (actual, expected.copy()))
    is_nan = np.isnan(expected)
    return (np.isnan(actual) != is_nan) | (~is_nan & (abs(x - y) > ulps))


def statements(number, case):
    code = case.code or INSTRUCTIONS[case.mnemonic].form.usage
    names = compile(code, "", "eval").co_names
    loads = [f"    {name} = {LOADS[name]}" for name in names if name in LOADS]
    return [*loads, f"    pl.store(out{number}, {code})"]


@pytest.mark.parametrize("type_name", BY_NAME)
@pytest.mark.parametrize(
    ("shape", "regions"),
    [((8, 64), [(8, 64)]), ((7, 44), [(7, 44), (3, 37), (5, 5)])],
    ids=["static", "run-time valid"],
)
@np.errstate(all="ignore")
def test_against_numpy(device, run, module_from, type_name, shape, regions):
    dtype, failures = as_dtype(type_name), []
    cases = [
        case
        for case in oracles.CASES
        if BY_NAME[type_name] in INSTRUCTIONS[case.mnemonic].types
        and (not case.only or case.only(dtype))
    ]
    for start in range(0, len(cases), PER_KERNEL):
        batch = cases[start : start + PER_KERNEL]
        source = KERNEL.format(
            outputs=", ".join(f"out{number}: pl.Out" for number in range(len(batch))),
            shape=shape,
            valid=shape if len(regions) == 1 else "given_rows, given_columns",
            statements="\n".join(itertools.chain(*itertools.starmap(statements, enumerate(batch)))),
        )
        kernel = module_from(source).kernel
        for seed, valid in enumerate(regions * 2):
            arrays, named = operands(dtype, shape, valid, seed)
            wanted = [expectation(case, named) for case in batch]
            blanks = [
                np.full((len(x) + 1, (x.shape[1] + 1) * x.itemsize), UNTOUCHED, np.uint8).view(
                    x.dtype
                )
                for x in wanted
            ]
            results = run(kernel, *arrays, *blanks, *valid)[len(arrays) :]
            for case, result, blank, expected in zip(batch, results, blanks, wanted, strict=True):
                whole = oracles.placed(blank, expected)
                wrong = differences(result, whole, case.ulps)
                if wrong.any():
                    at = tuple(np.argwhere(wrong)[0].tolist())
                    failures.append(f"{case[::2]} in {valid}, at {at}: {result[at]} != {whole[at]}")
        specs = [TensorSpec(x.dtype, x.shape) for x in (*arrays, *blanks)]
        program, _ = read_kernel(kernel, [*specs, None, None], device.settings)
        used = {op.instruction.mnemonic for op in ir.operations(program.body)}
        assert used >= {case.mnemonic for case in batch}
    assert not failures, "\n".join(failures)


def test_every_vector_instruction_has_a_case():
    tested_elsewhere = ("Memory", "Storage and order", "Between cores")
    listed = {
        name
        for name, each in INSTRUCTIONS.items()
        if each.form and "aiv" in each.cores and each.form.family not in tested_elsewhere
    }
    assert {case.mnemonic for case in oracles.CASES} == listed


def test_the_random_oracle_gives_philoxs_published_answer():
    assert oracles.philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_the_reference_page_is_current():
    written = (Path(__file__).parents[2] / "docs/instructions.md").read_text("utf-8")
    remedy = "run: python -m aicore_sim.compiler.reference > docs/instructions.md"
    assert written == reference.page(), remedy
