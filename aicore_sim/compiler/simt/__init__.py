"""SIMT kernels. They share the front end and the arithmetic with tile kernels.

A warp runs as one thread of the host, with a vector for each value and a mask of active lanes.

nodes, reader           what SIMT adds to the IR, and reading recursion into it
stacks                  the frames of both stacks, and their checks
uniformity              the values that are the same in every lane, and so need no vector
lowering                control flow under a mask
rivals, races           the accesses that could race within a block, and the calls that check them
memory                  a warp's loads and stores, as vectors where its lanes allow
the others              the instructions
"""

from aicore_sim.compiler.simt import arrays, atomics, maths, memory, threads, warps

__all__ = ["arrays", "atomics", "maths", "memory", "threads", "warps"]
