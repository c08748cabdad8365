"""An AICore worker's native code: the dispatch loop, its cores' fibers, and what kernels call."""
