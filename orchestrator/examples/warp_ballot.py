"""A ballot written for 32 lanes loses votes on a chip whose warps have 64.

Threads 59 to 127 of 32x16 hold the 69 information bits of a 128-bit code. Each group of 32
threads wants its own bits as one word, so threads 32 to 63 should get 0xF8000000.
"""

import numpy as np

from aicore_sim import lang as pl
from orchestrator import Device
from orchestrator.testing import assert_close, expect_error

GROUP, GROUPS, CODE_BITS, INFORMATION_BITS = 32, 16, 128, 69


@pl.func
def thread_and_vote() -> tuple[int, bool]:
    t = pl.thread_idx.y * GROUP + pl.thread_idx.x
    return t, CODE_BITS - INFORMATION_BITS <= t < CODE_BITS


@pl.simt
def narrow_mask(words: pl.Out) -> None:
    t, vote = thread_and_vote()
    words[t] = pl.ballot(vote, mask=0xFFFFFFFF)


@pl.simt
def shared_memory(words: pl.Out) -> None:
    t, vote = thread_and_vote()
    bits, group = pl.shared_array(GROUPS, np.uint32), pl.thread_idx.y
    if pl.thread_idx.x == 0:
        bits[group] = 0
    pl.syncthreads()
    if vote:
        pl.atomic_or(bits, group, 1 << pl.thread_idx.x)
    pl.syncthreads()
    words[t] = bits[group]


@pl.simt
def full_width(words: pl.Out) -> None:
    t, vote = thread_and_vote()
    words[t] = pl.ballot(vote) >> (pl.lane_id // GROUP * GROUP)


def check(dev: Device, kernel: pl.Kernel) -> None:
    words = dev.empty(GROUP * GROUPS, np.uint32)
    dev.submit(kernel, words, threads=(GROUP, GROUPS))
    t = np.arange(GROUP * GROUPS)
    votes = (t >= CODE_BITS - INFORMATION_BITS) & (t < CODE_BITS)
    assert_close(words, np.packbits(votes, bitorder="little").view("<u4").repeat(GROUP))
    print(f"{kernel.name} on {dev.chip.name}: threads 32 to 63 get 0x{words[32].item():08X}")


def main(dev: Device) -> None:
    with Device("a5") as a5, Device("wave64") as wave64:
        check(a5, narrow_mask)
        with expect_error("warp-mask", "A 32-bit mask on wave64"):
            check(wave64, narrow_mask)
        for device in (a5 if dev.chip.warp_size != GROUP else dev, wave64):
            check(device, shared_memory)
            check(device, full_width)
