"""Tile operations in the text form of the PTO specification. `docs/bundles.md` is the manual.

syntax      a bundle as data and as text, and the faults that refuse one
parser      text to bundles, with the rules that hold within a header
forms       what each operation binds, read from the instruction table
registers   the tile registers and scalar registers that bundles work on
validator   the remaining rules, which turn each bundle into a step to run
transfers   the rules of loads and stores
kernels     the kernel that computes one step
printer     a kernel's operations as bundles
"""
