"""What to write instead, for someone who brings a habit from numpy, torch or Triton."""

import difflib
from collections.abc import Iterable

from aicore_sim import lang as pl
from aicore_sim.compiler.element_types import BY_NAME

_INSTEAD = {
    "`pl.cast(tile, dtype)`": ("astype", "to"),
    "`pl.row_sum` or `pl.col_sum`": ("sum", "mean"),
    "`pl.row_max`, `pl.col_max` or `pl.maximum`": ("max", "amax"),
    "`pl.row_min`, `pl.col_min` or `pl.minimum`": ("min", "amin"),
    "`pl.row_argmax` or `pl.col_argmax`": ("argmax",),
    "`pl.row_argmin` or `pl.col_argmin`": ("argmin",),
    "`pl.maximum` and `pl.minimum`": ("clip", "clamp"),
    "`pl.select(comparison, if_true, if_false)`": ("where",),
    "`pl.full(shape, value, dtype)`": ("zeros", "ones", "zeros_like", "ones_like", "full_like"),
    "`pl.matmul`": ("dot",),
    "`pl.concat`": ("concatenate", "cat", "hstack"),
    "`pl.sort32` and `pl.merge_sorted`": ("sort", "argsort", "topk"),
    "`1 / (1 + pl.exp(-x))`": ("sigmoid",),
    "`1 - 2 / (pl.exp(2 * x) + 1)`": ("tanh",),
    "`pl.block_idx.x`": ("program_id",),
    "`pl.grid_dim.x`": ("num_programs",),
    "`pl.printf`": ("print", "breakpoint"),
    "`(a + b - 1) // b`": ("cdiv", "ceil_div"),
    "`pl.cast` with a rounding `mode`": ("floor", "ceil", "round", "rint", "trunc"),
    "a table that the host computes, or `math` in a `@pl.simt` kernel": ("sin", "cos", "erf"),
    "numpy's or ml_dtypes' types, such as `np.float16`": tuple(BY_NAME),
}
_KEYWORDS = {
    "mask": " Say how much of a tile is real with `pl.load(..., valid=(rows, columns))`.",
    "valid": " A tile carries its valid region, which `pl.with_valid` narrows.",
    "keepdims": " Tiles are always 2-D, so a fold keeps both axes.",
}


def instead_of(name: str) -> str:
    """A sentence to end a refusal of this name with, if the language has something like it."""
    for spelling, names in _INSTEAD.items():
        if name in names:
            return f" Use {spelling}."
    similar = difflib.get_close_matches(name, pl.__all__, n=1, cutoff=0.8)
    return f" Did you mean `pl.{similar[0]}`?" if similar else ""


def instead_of_keywords(keywords: Iterable[str]) -> str:
    """The same, for a call with keywords that its function lacks."""
    return "".join(_KEYWORDS.get(keyword, "") for keyword in keywords)
