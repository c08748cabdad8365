"""`data-race` between the threads of a SIMT block, and `uninitialized` in its arrays, as twins."""

import contextlib
import re
import textwrap

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device
from tests.runtime.kernels import raises

HEADER = """
@pl.simt
def kernel(gm: pl.InOut, out: pl.Out):
    t, n = pl.thread_idx.x, pl.block_dim.x
    s = {}
"""  # so a body starts at line 7
ZEROED = "for i in range(t, len(s), n):\n    s[i] = 0\npl.syncthreads()\n"  # and after this, at 10


@pytest.fixture(scope="module", params=["a5", "wave64"])
def chip(request):
    with Device(request.param) as dev:
        yield dev


@pytest.fixture(params=["pl.shared_array(256, np.int32)", "gm"], ids=["shared", "gm"])
def launch(request, chip, module_from):
    """Run a body, in which `s` is 256 unwritten integers. Returns `out`."""

    def launch(body, threads=128):
        source = HEADER.format(request.param) + textwrap.indent(textwrap.dedent(body), "    ")
        out = chip.zeros(threads, np.int32)
        chip.submit(module_from(source).kernel, chip.empty(256, np.int32), out, threads=threads)
        chip.wait()
        return out.numpy()

    launch.name = "gm" if request.param == "gm" else "s"
    return launch


@pytest.mark.parametrize("start", ["", ZEROED], ids=["unwritten", "zeroed"])
def test_a_barrier_orders_warps(launch, start):
    body = start + "s[t] = t\n{}\nout[t] = s[n - 1 - t]"
    assert launch(body.format("pl.syncthreads()")).tolist() == list(range(128))[::-1]
    first = 7 + start.count("\n")
    lines = (f".py:{first}\n", f".py:{first + 2}\n", "Put `pl.syncthreads()` between")
    with raises("data-race", *lines) as caught:
        launch(body.format("pass"))
    pattern = rf"thread (\d+) reads `{launch.name}\[(\d+)\]`, and thread \2 writes"
    assert sum(map(int, re.search(pattern, str(caught.value)).groups())) == 127


@pytest.mark.parametrize(
    "meeting", ["pl.threadfence_block()", "pl.any(True)", "pl.shfl(t, 0)", "pl.reduce_add(t)"]
)
def test_lanes_are_ordered_by_what_they_do_together(launch, meeting):
    body = "s[t] = t\n{}\nout[t] = s[t ^ 1]"
    assert (launch(body.format(meeting)) == np.arange(128) ^ 1).all()
    with raises("data-race", "thread 1 writes", "thread 0 reads", "Within a warp"):
        launch(body.format("pass"))
    with raises("data-race", "thread 5 writes", "thread 4 reads"):
        launch(body.format(f"if t != 5:\n    {meeting}"))
    with raises("data-race"):
        launch(body.format(meeting).replace("t ^ 1", "t ^ 64"))


@pytest.mark.parametrize("missing", [None, "pl.threadfence_block()", "pl.atomic_add(s, 0, 0) == 0"])
@pytest.mark.parametrize(("sender", "receiver"), [(0, 64), (64, 0)])
def test_a_fence_and_a_flag_hand_over(launch, missing, sender, receiver):
    body = ZEROED + textwrap.dedent(f"""
        if t == {sender}:
            s[1] = 42
            pl.threadfence_block()
            pl.atomic_exch(s, 0, 1)
        if t == {receiver}:
            while pl.atomic_add(s, 0, 0) == 0:
                pass
            out[0] = s[1]""")
    if missing is None:
        assert launch(body)[0] == 42
        return
    with raises("data-race", f"thread {sender} writes", f"thread {receiver} reads", "[1]`"):
        launch(body.replace(missing, "False"))


@pl.simt
def relay(data: pl.InOut, flags: pl.InOut, sender: int, receiver: int, fault: pl.Const):
    block, t = pl.block_idx.x, pl.thread_idx.x
    if block == 0 and t == sender:
        data[0] = 42
        if fault != "no fence":
            pl.threadfence()
        pl.atomic_exch(flags, 0, 1)
        if fault == "written late":
            data[0] = 43
    if block == 1 and t == 0:
        while pl.atomic_add(flags, 0, 0) == 0:
            pass
        pl.threadfence()
        pl.atomic_exch(flags, 1, 1)
    if block == 0 and t == receiver:
        while pl.atomic_add(flags, 1, 0) == 0 and fault != "no wait":
            pass
        data[1] = data[0]


@pl.simt
def relay_in_ub(flags: pl.InOut, out: pl.InOut):
    """No access to GM needs a log."""
    block, t, data = pl.block_idx.x, pl.thread_idx.x, pl.shared_array(1, np.int32)
    if t == 0:
        while pl.atomic_add(flags, 0, 0) < block:
            pass
        data[0] = 42
        pl.threadfence()
        pl.atomic_exch(flags, block, 1)
    if block == 0 and t == 64:
        while pl.atomic_add(flags, 1, 0) == 0:
            pass
        pl.atomic_add(out, 0, data[0])


def test_a_hand_over_of_a_shared_array_can_be_relayed(run):
    assert run(relay_in_ub, np.int32([0, 0]), np.int32([0]), blocks=2, threads=128)[1] == 42


@pytest.mark.parametrize(("sender", "receiver"), [(0, 64), (64, 0)])
def test_another_block_relays_a_hand_over(chip, sender, receiver):
    def run(fault):
        data, flags = chip.zeros(2, np.int32), chip.zeros(2, np.int32)
        chip.submit(relay, data, flags, sender, receiver, fault, blocks=2, threads=128)
        chip.wait()
        return data.numpy()[1]

    assert run("none") == 42
    for fault in ("no fence", "written late", *["no wait"] * (receiver == 0)):
        with raises("data-race", f"thread {sender} writes", f"thread {receiver} reads"):
            run(fault)


@pl.simt
def own_flags(data: pl.InOut, flags: pl.InOut, awaited: int):
    block, t = pl.block_idx.x, pl.thread_idx.x
    if t == 0:
        data[block, 0] = 42
        pl.threadfence()
        pl.atomic_exch(flags, (block, 0), 1)
    if t == 64:
        pl.atomic_exch(flags, (block, 1), 1)
        while pl.atomic_add(flags, (block, awaited), 0) == 0:
            pass
        data[block, 1] = data[block, 0]


def test_a_flag_that_no_other_block_sets_relays_nothing(chip):
    def run(awaited):
        data, flags = chip.zeros((4, 2), np.int32), chip.zeros((4, 2), np.int32)
        chip.submit(own_flags, data, flags, awaited, blocks=4, threads=128)
        chip.wait()

    run(0)
    with raises("data-race", "thread 0 writes", "thread 64 reads"):
        run(1)


def test_a_lock_orders_its_holders(launch):
    body = ZEROED + textwrap.dedent("""
        if t % 64 == 0:
            for _ in range(3000):
                while pl.atomic_cas(s, {}, 0, 1) != 0:
                    pass
                s[100] += 1
                pl.threadfence_block()
                pl.atomic_exch(s, {}, 0)
        pl.syncthreads()
        out[t] = s[100]""")
    assert (launch(body.format(0, 0), threads=256) == 12000).all()
    with raises("data-race", "[100]`"):
        launch(body.format("t // 64", "t // 64"), threads=256)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("s[0] = 7", None),
        ("s[0] = 7 + t // 127", "writes 7 to"),
        ("s[0] = 7\nif t == 127:\n    s[0] = 8", "thread 127 writes 8 to"),
        ("pl.atomic_add(s, t % 3, t)", None),
        ("pl.atomic_add(s, 0, 1)\nif t == 127:\n    out[0] = s[0]", "atomically updates"),
        ("if t == 0:\n    s[0] = 1\npl.atomic_add(s, 0, 1)", "thread 1 atomically updates"),
        ("out[t] = s[0]\nif t == 127:\n    s[1] = 1", None),
        ("out[t] = s[0]\npl.threadfence_block()\nif t == 127:\n    s[0] = 1", "reads"),
        ("s[t] += 1\ns[t] *= 2", None),
        ("s[t] = 1  # ringside: allow(data-race)\nout[t] = s[0]", None),
        ("s[t] = 1\nout[t] = s[0]  # ringside: allow(data-race)", None),
        ("s[t] = 1\nout[t] = s[0]  # ringside: allow(data-race)\nout[t] = s[1]", "[1]`"),
    ],
)
def test_what_conflicts(launch, body, report):
    if report is None:
        launch(ZEROED + body)
        return
    with raises("data-race", report):
        launch(ZEROED + body)


@pytest.mark.parametrize(
    ("loop", "statement", "races"),
    [
        ("range(4)", "s[t * 4 + k] += 1", False),
        ("range(1, 3)", "s[1 + (k + 4 * t)] += 1", False),
        ("range(n // 8)", "s[t * (n // 8) + k] += 1", False),
        ("range(5)", "s[t * 4 + k] += 1", True),
        ("range(-1, 4)", "s[4 + (t * 4 + k)] += 1", True),
        ("range(4, -1, -1)", "s[t * 4 + k] += 1", True),
        ("range(n - 28)", "s[t * (n - 28) + k] += 1", False),
        ("range(n - 27)", "s[t * (n - 28) + k] += 1", True),
        ("range(4)", "s[t * 4 + k] += s[t * 4 + k + 1]", True),
        ("range(4)", "s[t * 4 + k] += s[t * 5 + k]", True),
        ("range(4)", "for j in range(t * 4 + k, 200, n): s[j] += 1", True),
        ("range(1)", "s[(t * 2**62 + k) * 4 + k] += 1", True),
    ],
)
def test_a_thread_keeps_to_its_row(launch, loop, statement, races):
    body = f"{ZEROED}for k in {loop}:\n    {statement}"
    with raises("data-race") if races else contextlib.nullcontext():
        launch(body, threads=32)


@pytest.mark.parametrize("second", [1, 64])
def test_sums_that_differ_in_the_last_bit(device, module_from, second):
    source = f"""
        @pl.simt
        def keep_sum(sums: pl.In):
            slot, t = pl.shared_array((2, 3), np.float32), pl.thread_idx.x
            if t == 0:
                slot[1, 2] = sums[0]  # first
            if t == {second}:
                slot[1, 2] = sums[1]  # second
        """

    def run(source, last_bits):
        sums = device.tensor(np.array([0x41A81A02, last_bits], np.uint32).view(np.float32))
        device.submit(module_from(source).keep_sum, sums, threads=96)
        device.wait()

    run(source, 0x41A81A02)
    values = ("0 writes 21.0127 (0x41a81a02) to `slot[1, 2]`", "(0x41a81a03) to `slot[1, 2]`")
    with raises("data-race", *values, f"and thread {second} writes", "# first", "# second"):
        run(source, 0x41A81A03)
    for site in ("# first", "# second"):
        run(source.replace(site, "# ringside: allow(data-race)"), 0x41A81A03)


@pl.simt
def shift(x: pl.In, out: pl.Out, by: int):
    out[1, pl.thread_idx.x] = x[1, pl.thread_idx.x + by]


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int64])
def test_two_parameters_can_be_one_buffer(device, dtype):
    x = device.zeros((200, 5), dtype)[3::2, 1:].T
    device.submit(shift, x, x, 0, threads=64)
    device.submit(shift, x, device.zeros((2, 64), dtype), 1, threads=64)
    device.wait()
    device.submit(shift, x, x, 1, threads=64)
    with raises("data-race", "thread 0 reads `out[1, 1]` (as `x`), and thread 1 writes"):
        device.wait()


@pl.simt
def late_race(out: pl.Out, rounds: int):
    """Long enough for many turns and ticks, and wrong from its second block on."""
    s, t, x = pl.shared_array(256, np.int64), pl.thread_idx.x, pl.thread_idx.x
    for step in range(rounds):
        x = x * 3 + step
        if step % 16 == 0:
            s[t] = x
    out[pl.block_idx.x, t] = s[t if pl.block_idx.x == 0 else 255 - t]


def test_the_report_is_the_same_on_every_run_with_any_workers():
    reports = set()
    for workers in (1, 3):
        with Device(workers=workers) as dev:
            for _ in range(3):
                dev.submit(late_race, dev.empty((4, 256)), 100_000, blocks=4, threads=256)
                with raises("data-race", "block 1 of 4") as caught:
                    dev.wait()
                reports.add(str(caught.value).partition("block 1 of 4")[2])
    assert len(reports) == 1


@pl.simt
def read_shared(out: pl.Out, first_short_block: int):
    s, t = pl.shared_array((2, 64), np.int16), pl.thread_idx.x
    if pl.block_idx.x < first_short_block or t != 40:
        s[1, t] = t
    pl.syncthreads()
    out[pl.block_idx.x, t] = s[1, t]


def test_shared_memory_from_an_earlier_block_or_task_is_unwritten(chip):
    out = chip.zeros((50, 64), np.int16)
    chip.submit(read_shared, out, 50, blocks=50, threads=64)
    assert (out.numpy() == np.arange(64)).all()
    for block in (0, 49):
        chip.submit(read_shared, out, block, blocks=50, threads=64)
        with raises("uninitialized", f"block {block} of", "thread 40, it reads `s[1, 40]`"):
            chip.wait()


def test_an_unwritten_element_can_be_allowed(launch):
    launch("out[t] = s[t]  # ringside: allow(uninitialized)")
    with raises("uninitialized"):
        launch("pl.atomic_add(s, 0, 1)")


def test_an_unwritten_read_is_reported_while_another_warp_waits_for_it(launch):
    with raises("uninitialized", "[1]`"):
        launch(
            "s[0] = 0\npl.syncthreads()\nif t == 0:\n    pl.atomic_exch(s, 0, s[1])\n"
            "while t == 64 and pl.atomic_add(s, 0, 0) == 0:\n    pass"
        )


@pl.func
def through_local(value, writes):
    own = pl.local_array(3, np.int32)
    if writes:
        own[value % 3] = value
    return own[value % 3]


@pl.func
def through_recursion(depth, value, writes):
    return through_recursion(depth - 1, value, writes) if depth else through_local(value, writes)


@pl.simt
def read_local(out: pl.Out, depth: int, skipped_call: int, skipping_thread: int):
    t = pl.thread_idx.x
    for call in range(2):
        out[t] = through_recursion(depth, t, call != skipped_call or t != skipping_thread)


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize(("call", "thread"), [(0, 100), (1, 1)])
def test_a_stack_from_an_earlier_warp_or_call_is_unwritten(chip, depth, call, thread):
    out = chip.zeros(128, np.int32)
    chip.submit(read_local, out, depth, -1, thread, threads=128)
    assert (out.numpy() == np.arange(128)).all()
    chip.submit(read_local, out, depth, call, thread, threads=128)
    with raises("uninitialized", f"thread {thread}, it reads `own[1]`", "called from"):
        chip.wait()


def test_bounds_leaves_these_checks_out():
    with Device(checks="bounds") as dev:
        dev.submit(read_local, dev.zeros(8, np.int32), 0, 0, 0, threads=8)
        dev.submit(read_shared, dev.zeros((1, 64), np.int16), 0, threads=64)
        x = dev.tensor(np.arange(130).reshape(2, 65))
        dev.submit(shift, x, x, 1, threads=64)
        assert (x.numpy()[1, :64] == np.arange(66, 130)).all()


@pl.simt
def stream(out: pl.Out, racing: int):
    for i in range(pl.thread_idx.x, len(out), pl.block_dim.x):
        out[i] = pl.thread_idx.x
    if pl.thread_idx.x == racing:
        out[0] = 1


def test_a_block_that_touches_more_gm_than_is_remembered_warns_once(capsys):
    with Device() as device:
        device.submit(stream, device.empty(1 << 20, np.int8), -1, threads=128)
        device.wait()
        assert "not checked" not in capsys.readouterr().err
        out = device.empty(3 << 20, np.int8)
        for warnings in (1, 0):
            device.submit(stream, out, -1, threads=128)
            assert (out.numpy().reshape(-1, 128) == np.arange(128)).all()
            assert capsys.readouterr().err.count("more than 32,768 groups of 32") == warnings
        device.submit(stream, out, 127, threads=128)
        with raises("data-race", "thread 0 writes 0 to `out[0]`, and thread 127 writes 1"):
            device.wait()
