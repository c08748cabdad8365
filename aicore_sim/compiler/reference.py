"""Writes the instruction table as Markdown: `python -m aicore_sim.compiler.reference`."""
# ruff: noqa: E501  (the rows of a Markdown table cannot be wrapped)

import inspect
import re
from collections.abc import Iterator

from aicore_sim import lang as pl
from aicore_sim.compiler.element_types import BOOL, FLOAT8S, FLOATS, INTEGERS, DType
from aicore_sim.compiler.table import INSTRUCTIONS, Form, Instruction

FAMILIES = (
    "Binary",
    "Bitwise",
    "Unary",
    "With a scalar",
    "Broadcast",
    "Fused",
    "Predicate",
    "Reduction",
    "Partial",
    "Quantisation",
    "Matrix",
    "Memory",
    "Movement",
    "Padding",
    "On-chip indexing",
    "Sorting",
    "Generating",
    "Storage and order",
    "Between cores",
)
_TYPE_GROUPS = {"mask": (BOOL,), "integers": INTEGERS, "floats": FLOATS, "fp8": FLOAT8S}

_INTRODUCTION = """\
# Instructions

Every tile instruction, and how a kernel writes it. [kernels.md](kernels.md) has the language and
its numerics. This page is generated from the instruction table, by
`python -m aicore_sim.compiler.reference > docs/instructions.md`.

| Word | Means |
|---|---|
| `a`, `b`, `c`, `d`, `part` | Tiles of one type. |
| `column`, `row`, `mask`, `index` | An R x 1 tile, a 1 x C tile, a comparison's result, and a tile of integers. |
| `s`; `m`, `n`; `scale`, `offset` | A scalar of the tiles' type; integers; float32 scalars or tiles. |
| integers, floats, fp8 | Signed and unsigned, of 8 to 64 bits; float16, bfloat16 and float32; `float8_e4m3fn` and `float8_e5m2`. |
| Pipe | On the first core listed. On a cube core, V's moves go on MTE1, or on FIX from a product. |
| Bundle | Whether [bundle text](bundles.md) can say it, or its name there. |

The compiler picks the mnemonic from the operands, so `a + 1` is TADDS and `a - pl.row_max(a)` is
TROWEXPANDSUB. It also takes mixes that have no mnemonic of their own, such as `1 - a`. A suffix
that the chip's library lacks (`_ATOMIC`, `_BLOCKS`, `_PATTERN`, `_ROW`, `_TREE`, `_TYPE`) marks a
mode of the instruction before it.

## What each chip lacks

Each of these is a `compile` error on a2a3. They are the differences that Ringside knows of: a real
chip may take fewer types for an instruction than its row lists.

- fp8, and so TMATMUL_MX.
- Division of integer tiles.
- Any comparison of int32 tiles except `==`, since that chip would test equality instead.
- A bias of more than 256 columns (1,024 on the a5), or `pl.requantize` of more than 512 (1,024).
- A column of row indices for `pl.gather` or `pl.scatter`, and a scatter's atomic maximum or minimum.

The operands' order and layout in `pl.img2col`, `pl.matmul_mx`, `pl.quantize`, `pl.requantize` and
`pl.take_bytes`, the generator of `pl.random`, and the place of NaN in a sort are Ringside's choices.
"""

_CONCLUSION = """\
## Written another way

| Instruction | In a kernel |
|---|---|
| TFILLPAD_INPLACE | `pl.fill_pad` reuses a tile that is not needed again, or writes to a buffer. |
| Setting the valid region | `pl.with_valid(a, valid)` narrows it, and `pl.fill_pad` widens it. |
| TSUBVIEW | A slice of a `pl.buffer`. |
| TEXTRACT_FP, TINSERT_FP, TSTORE_FP | `pl.requantize`, with `pl.extract`, `pl.insert` or `pl.store`. |
| TROWARGMAX and its kin, with the value | `pl.row_argmax` beside `pl.row_max`. |
| TALLOC, TFREE | Part of `fifo.push` and `fifo.pop`. |
| TPUT, TGET | `pl.store` and `pl.load` on `pl.peer(t, rank)`. |
| TPRINT | `pl.printf`, of scalars and single elements. |
| SETFMATRIX, SET_IMG2COL_RPT, SET_IMG2COL_PADDING, SET_QUANT_SCALAR, SET_QUANT_VECTOR, TGET_SCALE_ADDR | Arguments of `pl.img2col`, `pl.requantize` and `pl.matmul_mx`. |

## Absent

- The types int4, packed fp4 and hifloat8, and with them TMATMUL_MX_HIF4 and TQUANT_HIF4.
- TQUANT to MXFP8 or MXFP4, and TQUANT_DN.
- THISTOGRAM and TPAIRREDUCESUM.
- TPOW of integers, except by a constant with `**`.
- TSYNC on events: use flags.
- TPUT_ASYNC, TGET_ASYNC and TTEST, and the collectives as single instructions.
- The specification's TSORT, GMOV, MGATHER_MASK, MGATHER_CAS and MSCATTER_MASK.
- Fractal (NZ) tensors in GM.
"""


def _type_names(types: tuple[DType, ...]) -> str:
    groups = {name: group for name, group in _TYPE_GROUPS.items() if set(group) <= set(types)}
    others = [each.name for each in types if all(each not in group for group in groups.values())]
    return ", ".join([*groups, *others])


def _row(instruction: Instruction, form: Form) -> str:
    cores = ", ".join({"aiv": "vector", "aic": "cube"}[core] for core in instruction.cores)
    bundle = form.bundle if isinstance(form.bundle, str) else "yes" if form.bundle else "no"
    cells = [
        instruction.mnemonic,
        f"`{form.usage}`",
        form.meaning,
        _type_names(instruction.types),
        cores,
        instruction.pipe.name,
        bundle,
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _details(forms: list[Form]) -> Iterator[str]:
    """The docstrings that say more than a row of the table can, or have optional parameters."""
    for name in dict.fromkeys(n for form in forms for n in re.findall(r"pl\.(\w+)", form.usage)):
        function = getattr(pl, name)
        text, parameters = (
            inspect.getdoc(function) or "",
            inspect.signature(function).parameters.values(),
        )
        if "\n" in text or function.__defaults__:
            plain = (str(each.replace(annotation=each.empty)) for each in parameters)
            yield f"- `pl.{name}({', '.join(plain)})`: {' '.join(text.split())}"


def page() -> str:
    families: dict[str, list[tuple[Instruction, Form]]] = {name: [] for name in FAMILIES}
    for instruction in INSTRUCTIONS.values():
        if instruction.form:
            families[instruction.form.family].append((instruction, instruction.form))
    parts = [_INTRODUCTION]
    for family, entries in families.items():
        entries.sort(key=lambda entry: entry[0].mnemonic)
        heading = "| Instruction | Kernel code | Result | Types | Core | Pipe | Bundle |"
        rows = [heading, "|---" * 7 + "|", *(_row(*entry) for entry in entries)]
        parts.append(f"## {family}\n\n" + "\n".join(rows) + "\n")
        if details := list(_details([form for _, form in entries])):
            parts.append("\n".join(details) + "\n")
    return "\n".join([*parts, _CONCLUSION])


if __name__ == "__main__":
    print(page(), end="")
