"""Existing C and C++ kernels (`pl.native`) run in *runners*: processes that can be killed.

A runner serves one worker, runs one block at a time, and has a thread for each core of a cluster.

library               a shared library's bytes: checked, and packed for GM, on the host
keeper                the supervisor's part: starting, timing and killing runners
process               a runner's start, and its loading of libraries
symbols               exporting the hooks with no linker
core.proxy            what a core runs in place of the kernel
core.runner           a runner's threads, and the hooks
core.write_access     the pages of GM that a runner may write
core.runner_records   what all of these share
"""
