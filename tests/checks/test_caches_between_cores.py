"""A manual kernel's cache and pipes, across barriers, FIFOs and signals."""

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError

ONES = "ones = pl.full((1, 8), 1, np.float32)\norder(V, MTE3)\nme = pl.block_idx.x\n"
# Block {w} writes and the other reads, so that each is the first to run in one of the tests.
CASES = {
    "a store that the barrier does not flush": (
        "if me == {w}:\n x[0, 3] = 42\n pl.dcci(x)  # fix\npl.sync_all()\n"
        "if me != {w}:\n a = pl.load(x[0])\npl.sync_all()\npl.dcci()",
        "unflushed-store",
        ["stores to `x[0, 3]`", "reads `x[0, 3]`", "x[0, 3] = 42", "pl.load(x[0])", "`pl.dcci(x)`"],
    ),
    "a line that is shared in turn": (
        "if me == {w}:\n x[0, 3] = 42\n pl.dcci(x)  # fix\npl.sync_all()\n"
        "if me != {w}:\n x[0, 4] = 1\npl.dcci()",
        "unflushed-store",
        ["`x[0, 3]`", "`x[0, 4]`"],
    ),
    "a line that came in with its neighbour": (
        "if me == {w}:\n pl.store(x[0, 8:], ones)\nelse:\n a = x[0, 0]\npl.sync_all()\n"
        "if me != {w}:\n b = x[0, 7]\n pl.dcci(x)  # fix\n c = x[0, 9]",
        "stale-read",
        ["reads `x[0, 9]`", "block {w} of 2", "a = x[0, 0]", "pl.store(x[0, 8:]", "c = x[0, 9]"],
    ),
    "a value that is read again": (
        "a = x[0, 0]\npl.sync_all()\nif me == {w}:\n x[0, 0] = a\n pl.dcci()\npl.sync_all()\n"
        "pl.dcci()  # fix\nb = x[0, 0]",
        "stale-read",
        ["b = x[0, 0]", "x[0, 0] = a"],
    ),
    "a flush that comes too early": (
        "if me == {w}:\n pl.store(x[0, 8:], ones)\npl.dcci()\na = x[0, 0]\npl.sync_all()\n"
        "pl.dcci()  # fix\nif me != {w}:\n b = x[0, 8]",
        "stale-read",
        [],
    ),
    "an old line is written back": (
        "if me == {w}:\n pl.store(x[0, 8:], ones)\nelse:\n a = x[0, 0]\npl.sync_all()\n"
        "pl.dcci()  # fix\nif me != {w}:\n x[0, 1] = 2\npl.dcci()",
        "stale-read",
        ["stores `x[0, 1]`", "undoes that write"],
    ),
}


@pytest.fixture(scope="module")
def one_worker():
    with Device(workers=1) as device:
        yield device


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_twins_across_a_barrier(twins, device, one_worker, case, writer):
    body, kind, words = CASES[case]
    for on in (device, one_worker):
        filled = [text.format(w=writer) for text in (ONES + body, *words)]
        twins(filled[0], kind, *filled[1:], blocks=2, on=on)


@pytest.mark.parametrize(
    "body",
    [
        # Lines of its own may stay cached, and dirty, through any number of barriers.
        "for i in range(3):\n x[me, 0] += 1\n pl.sync_all()\npl.dcci()",
        # A line that came in after the write is up to date.
        "if me == 0:\n pl.store(x[0], ones)\npl.sync_all()\na = x[0, 0]\npl.sync_all()\n"
        "b = x[0, 1]",
        # A write that comes after the read is not yet due.
        "a = x[0, 0]\npl.sync_all()\nb = x[0, 0]\npl.sync_all()\n"
        "if me == 0:\n pl.store(x[0], ones)",
    ],
)
def test_no_flush_is_asked_for_where_none_is_needed(verdict, body):
    assert verdict(ONES + body, blocks=4) is None


@pytest.mark.parametrize("writer", [0, 1])
def test_a_plain_race_stays_one_though_the_store_is_unflushed(verdict, one_worker, writer):
    body = f"if me == {writer}:\n x[0, 0] = 1\nelse:\n a = x[0, 0]\npl.sync_all()\npl.dcci()"
    assert verdict(ONES + body, blocks=2, on=one_worker).kind == "data-race"


def expect(kind, words, run):
    if kind is None:
        run()
        return
    with pytest.raises(RingsideError, match=words) as caught:
        run()
    assert caught.value.kind == kind


@pytest.mark.parametrize("flushes", [True, False])
def test_a_count_that_a_dependent_task_reads(device, flushes):
    @pl.kernel(sync="manual")
    def count(total: pl.Out):
        total[0] = 42
        pl.pipe_barrier(pl.Pipe.ALL)
        if flushes:
            pl.dcci(total)

    @pl.kernel
    def copy(total: pl.In, out: pl.Out):
        out[0] = total[0]

    total, out = device.tensor(np.array([507], np.int32)), device.zeros(1, np.int32)
    device.submit(count, total)
    device.submit(copy, total, out)
    if flushes:
        assert out.item() == 42
    else:
        expect("unflushed-store", r"`total\[0\]`", out.item)


@pytest.mark.parametrize(
    ("left_out", "kind", "words"),
    [
        (None, None, None),
        ("flush", "unflushed-store", r"rank 0 stores to `data\[0, 0\]` of rank 1.*pl.peer\(data"),
        ("flag", "pipe-hazard", r"`data\[1, 0\]`.*`pl.wait_flag\(pl.Pipe.MTE3, pl.Pipe.S, 0\)`"),
        ("invalidate", "stale-read", r"reads `data\[0, 0\]`.*kernel `send` on core \w+ of rank 0"),
    ],
)
def test_signals_between_chips(left_out, kind, words):
    @pl.kernel(sync="manual")
    def send(data: pl.InOut, signals: pl.InOut):
        pl.wait(signals, 0, 1)
        ones = pl.full((1, 16), 1, np.int32)
        pl.pipe_barrier(pl.Pipe.ALL)
        pl.store(pl.peer(data, 1)[1], ones)
        pl.peer(data, 1)[0, 0] = 42
        if left_out != "flush":
            pl.dcci(pl.peer(data, 1))
        if left_out != "flag":
            pl.set_flag(pl.Pipe.MTE3, pl.Pipe.S, 0)
            pl.wait_flag(pl.Pipe.MTE3, pl.Pipe.S, 0)
        pl.notify(pl.peer(signals, 1), 0)
        pl.dcci()

    @pl.kernel(sync="manual")
    def receive(data: pl.In, signals: pl.InOut):
        assert data[0, 0] == 0
        pl.notify(pl.peer(signals, 0), 0)
        pl.wait(signals, 0, 1)
        if left_out != "invalidate":
            pl.dcci(data)
        assert data[0, 0] + data[1, 0] == 43

    def run():
        with Device(workers=1) as first:
            group = first.group(2)
            data, signals = group.window((2, 16), np.int32), group.window(1, np.int32)
            for rank, kernel in enumerate((send, receive)):
                group[rank].submit(kernel, data[rank], signals[rank])

    expect(kind, words, run)


@pytest.mark.parametrize(
    ("manual", "flushes", "kind"),
    [
        ("producer", True, None),
        ("producer", False, "unflushed-store"),
        ("consumer", True, None),
        ("consumer", False, "stale-read"),
    ],
)
def test_a_fifo_between_a_manual_core_and_an_automatic_one(device, manual, flushes, kind):
    fifo = pl.Fifo((16, 16), np.float32)

    @pl.kernel(core="aic", sync="manual" if manual == "producer" else "auto")
    def producer(x: pl.InOut):
        x[1] = 42
        if flushes:
            pl.dcci(x)
        tile = pl.full((16, 16), 0, np.float32)
        if manual == "producer":
            pl.pipe_barrier(pl.Pipe.ALL)
        fifo.push(tile)
        pl.dcci(x)

    @pl.kernel(sync="manual" if manual == "consumer" else "auto")
    def consumer(x: pl.InOut):
        assert x[0] == 0
        fifo.pop()
        if flushes:
            pl.dcci(x)
        assert x[1] == 42

    device.submit(pl.mix(aic=producer, aiv0=consumer), device.zeros(2, np.int32))
    expect(kind, r"`x\[1\]`", device.wait)
