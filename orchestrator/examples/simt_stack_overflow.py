"""A large local array and deep recursion overflow a thread's stacks: errors 354 and 356.

A larger stack costs GM for every thread of every core. Shared memory and loops cost none.
"""

import math

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close, expect_error
from runtime.settings import PROFILES

THREADS, ENTRIES, DEPTH, MODULUS = 2048, 320, 100, 1_000_003


@pl.simt
def local_table(x: pl.In, out: pl.Out) -> None:
    table = pl.local_array(ENTRIES, np.float32)
    for k in range(ENTRIES):
        table[k] = x[k] * x[k]
    out[pl.thread_idx.x] = table[pl.thread_idx.x % ENTRIES]


@pl.simt
def shared_table(x: pl.In, out: pl.Out) -> None:
    table, t = pl.shared_array(ENTRIES, np.float32), pl.thread_idx.x
    if t < ENTRIES:
        table[t] = x[t] * x[t]
    pl.syncthreads()
    out[t] = table[t % ENTRIES]


@pl.func
def factorial(n: int) -> int:
    if n <= 1:
        return 1
    return n * factorial(n - 1) % MODULUS


@pl.func
def factorial_without_branch(n: int) -> int:
    return n * factorial_without_branch(n - 1) % MODULUS


@pl.simt
def recursive(out: pl.Out) -> None:
    out[pl.thread_idx.x] = factorial(pl.thread_idx.x % DEPTH)


@pl.simt
def recursive_without_branch(out: pl.Out) -> None:
    out[pl.thread_idx.x] = factorial_without_branch(pl.thread_idx.x % DEPTH)


@pl.simt
def iterative(out: pl.Out) -> None:
    product = 1
    for n in range(2, pl.thread_idx.x % DEPTH + 1):
        product = product * n % MODULUS
    out[pl.thread_idx.x] = product


def look_up(dev: Device, kernel: pl.Kernel) -> None:
    x = np.random.default_rng(0).standard_normal(ENTRIES, np.float32)
    out = dev.empty(THREADS, np.float32)
    dev.submit(kernel, dev.tensor(x), out, threads=THREADS)
    assert_close(out, np.resize(x * x, THREADS))


def factorials(dev: Device, kernel: pl.Kernel) -> None:
    out = dev.empty(THREADS, np.int64)
    dev.submit(kernel, out, threads=THREADS)
    assert_close(out, np.resize([math.factorial(n) % MODULUS for n in range(DEPTH)], THREADS))


def main(dev: Device) -> None:
    with Device("a5") as default:
        with expect_error("simt-stack", "A local array of 320 floats"):
            look_up(default, local_table)
        with expect_error("simt-divergence-stack", "Deep recursion"):
            factorials(default, recursive)
        with expect_error("simt-stack", "The same without its branch"):
            factorials(default, recursive_without_branch)

    with Device("a5", config=PROFILES / "acl.json") as roomy:
        look_up(roomy, local_table)
        extra = roomy.settings.simt_stack_size - default.settings.simt_stack_size
        mebibytes = extra * THREADS * 2 * roomy.chip.clusters >> 20
        print(f"With acl.json the local array fits, for {mebibytes} MiB more GM.")

    look_up(dev, shared_table)
    factorials(dev, iterative)
    print("The shared array and the loop need no larger stack.")
