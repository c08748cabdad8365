"""The kernel compiler.

statements, expressions   Python's syntax tree to the IR of `ir`, through a `builder`
hints                     what a refusal suggests instead
table, instructions/      what each operator and `pl.` name means, and its machine code
cluster                   the FIFOs between the kernels of a MIX task
broadcasting              what the elementwise instructions share
lifetimes, memory_plan    an on-chip address for every tile
resources                 the UB budget, format strings and launch metadata
hazards/                  the checks of pipes, the data cache and buffers
fusion, forwarding        the loops, and the copies to and from GM, that the host can skip
lowering                  the IR to LLVM's text, through `llvm_text` and `numerics`
simt/                     what `@pl.simt` kernels do differently at each step
pipeline                  these steps in order, then LLVM and the disk cache
"""

from aicore_sim.compiler.pipeline import compile_kernel

__all__ = ["compile_kernel"]
