"""What to write instead, for someone who brings a habit from numpy, torch or Triton."""

import difflib

from aicore_sim import lang as pl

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
    "`pl.printf`": ("print",),
}


def instead_of(name: str) -> str:
    """A sentence to end a refusal of this name with, if the language has something like it."""
    for spelling, names in _INSTEAD.items():
        if name in names:
            return f" Use {spelling}."
    similar = difflib.get_close_matches(name, pl.__all__, n=1, cutoff=0.8)
    return f" Did you mean `pl.{similar[0]}`?" if similar else ""
