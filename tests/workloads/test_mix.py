"""MIX tasks and their FIFOs."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

from aicore_sim import lang as pl
from orchestrator import CompileError, Device, RingsideError
from orchestrator.testing import assert_close

SIDE = 16
tiles = pl.Fifo((SIDE, SIDE), np.float32)


@pl.kernel(core="aic")
def produce(x: pl.In, out: pl.Out, pushes: int, pops: int):
    for i in range(pushes):
        tiles.push(pl.load(x[i]))


@pl.kernel
def consume(out: pl.Out, pops: int):
    for i in range(pops):
        pl.store(out[i], tiles.pop())


pipe = pl.mix(aic=produce, aiv0=consume)


def numbered(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype)


def failure(device, kernel, *arguments, **options):
    with pytest.raises(RingsideError) as caught:
        device.submit(kernel, *arguments, **options)
        device.wait()
    return caught.value


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 64])
def test_even_and_odd_push_counts_both_finish_in_order(device, count):
    x, out = numbered(count, SIDE, SIDE), device.empty((count, SIDE, SIDE))
    device.submit(pipe, device.tensor(x), out, count, count)
    assert_close(out, x, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("pushes", "pops", "facts"),
    [
        (2, 3, ["popped 2 tiles from the FIFO `tiles`", "waits for aic to push", "core aiv"]),
        (5, 2, ["pushed 4 tiles to the FIFO `tiles`", "waits for aiv0 to pop one", "core aic"]),
        (3, 2, ["returned after pushing 3 tiles", "waits for aiv0 to pop them all", "core aic"]),
    ],
)
def test_an_unmatched_push_or_pop_is_a_deadlock_at_its_line(device, pushes, pops, facts):
    x, out = device.zeros((8, SIDE, SIDE)), device.zeros((8, SIDE, SIDE))
    error = failure(device, pipe, x, out, pushes, pops)
    assert error.kind == "deadlock"
    for fact in [*facts, "tiles.pop()" if pops > pushes else "tiles.push("]:
        assert fact in str(error)
    fresh = device.empty((3, SIDE, SIDE))
    device.submit(pipe, x, fresh, 3, 3)  # the tiles that were left behind are gone
    assert_close(fresh, 0)


def round_trip(shape, dtype, slots):
    """The cube multiplies, the vector cores add their lane, and the cube stores the result."""
    down = pl.Fifo(shape, dtype, slots, split="rows")
    up = pl.Fifo(shape, dtype, slots, split="rows")

    @pl.kernel(core="aic")
    def cube(a: pl.In, b: pl.In, out: pl.Out, rows: int, columns: int):
        for i in range(pl.block_idx.x, len(a), pl.grid_dim.x):
            left = pl.load(a[i], valid=(rows, a.shape[2]))
            down.push(left @ pl.load(b, valid=(b.shape[0], columns)))
            pl.store(out[i], up.pop())

    @pl.kernel
    def vector(a: pl.In):
        for _ in range(pl.block_idx.x, len(a), pl.grid_dim.x):
            up.push(down.pop() + pl.aiv_lane)

    return pl.mix(cube, vector, vector)


@pytest.mark.parametrize(
    ("shape", "dtype", "slots"),
    [((32, 64), np.float32, 2), ((6, 21), bfloat16, 1), ((2, 1), np.float16, 3)],
)
def test_halves_go_both_ways_with_their_valid_region(device, shape, dtype, slots):
    task, random = round_trip(shape, dtype, slots), np.random.default_rng(0)
    a = random.integers(-3, 4, (100, shape[0], 8)).astype(np.float32)
    b = random.integers(-3, 4, (8, shape[1])).astype(np.float32)
    whole = a @ b + (np.arange(shape[0]) >= shape[0] // 2)[:, None]
    half = shape[0] // 2
    for rows, columns in [shape, (half + 1, 1), (half, shape[1]), (1, shape[1] - 1), (0, 0)]:
        expected = np.full(whole.shape, -99, dtype)
        out = device.tensor(expected)
        device.submit(task, device.tensor(a), device.tensor(b), out, rows, columns, blocks=45)
        expected[:, :rows, :columns] = whole[:, :rows, :columns]
        assert_close(out, expected, atol=0, rtol=0)


def test_cores_that_each_wait_for_the_other_are_both_listed():
    down, up = pl.Fifo((16, 16), np.float32), pl.Fifo((16, 16), np.float32)

    @pl.kernel(core="aic")
    def cube(out: pl.Out, starts: bool):
        down.push(pl.full((16, 16), 7, np.float32) if starts else up.pop())
        if starts:
            pl.store(out, up.pop())

    @pl.kernel
    def vector():
        up.push(down.pop() + 1)

    with Device(workers=1) as dev:
        out = dev.empty((16, 16))
        dev.submit(pl.mix(cube, vector), out, True)
        assert_close(out, 8)
        error = failure(dev, pl.mix(cube, vector), out, False)
    assert error.kind == "deadlock"
    assert "FIFO `up`, and waits for aiv0" in str(error)
    assert "FIFO `down`, and waits for aic" in str(error)


def test_without_a_split_each_consumer_gets_every_tile(device):
    @pl.kernel
    def keep(out: pl.Out, pops: int):
        for i in range(pops):
            pl.store(out[pl.aiv_lane, i], tiles.pop())

    x, out = numbered(5, SIDE, SIDE), device.empty((2, 5, SIDE, SIDE))
    device.submit(pl.mix(produce, keep, keep), device.tensor(x), out, 5, 5)
    assert_close(out, [x, x])


def test_tiles_go_from_part_of_a_buffer_to_part_of_another(device):
    narrow = pl.Fifo((4, 8), np.float32)

    @pl.kernel
    def send(x: pl.In, out: pl.Out):
        whole = pl.buffer((4, 24), np.float32)
        whole[:] = pl.load(x)
        for part in range(3):
            narrow.push(whole[:, part * 8 : part * 8 + 8])

    @pl.kernel
    def receive(out: pl.Out):
        whole = pl.buffer((4, 24), np.float32)
        for part in range(2, -1, -1):
            whole[:, part * 8 : part * 8 + 8] = narrow.pop()
        pl.store(out, whole)

    x, out = numbered(4, 24), device.empty((4, 24))
    device.submit(pl.mix(aiv0=send, aiv1=receive), device.tensor(x), out)
    assert_close(out, np.hstack(np.hsplit(x, 3)[::-1]))


def test_a_fifo_orders_scalar_and_tile_accesses_to_gm(device):
    there, back = pl.Fifo((1, 8), np.int32), pl.Fifo((1, 8), np.int32)

    @pl.kernel(core="aic")
    def write(cell: pl.InOut, seen: pl.Out):
        for i in range(1, 4):
            cell[0, 0] = i
            there.push(pl.full((1, 8), 0, np.int32))
            back.pop()

    @pl.kernel
    def read(cell: pl.In, seen: pl.Out):
        for i in range(3):
            token = there.pop()
            number, row = cell[0, 0], pl.load(cell)
            back.push(token)
            pl.store(seen[i], row + number * 10)

    seen = device.empty((3, 8), np.int32)
    device.submit(pl.mix(write, read), device.zeros((1, 8), np.int32), seen)
    assert seen.numpy()[:, 0].tolist() == [11, 22, 33]


def test_a_tile_loaded_before_a_pop_keeps_its_value(device):
    there, back = pl.Fifo((1, 8), np.float32), pl.Fifo((1, 8), np.float32)

    @pl.kernel(core="aic")
    def overwrite(x: pl.InOut, out: pl.Out):
        tile = there.pop()
        pl.store(x, tile)
        back.push(tile)

    @pl.kernel
    def hold(x: pl.In, out: pl.Out):
        old = pl.load(x)
        there.push(pl.full((1, 8), 100, np.float32))
        pl.store(out, back.pop() + old)

    out = device.empty((1, 8))
    device.submit(pl.mix(overwrite, hold), device.tensor(numbered(1, 8)), out)
    assert_close(out, numbered(1, 8) + 100)


def test_sync_all_waits_for_every_core_of_every_block(device):
    @pl.func
    def sign_and_count(lines, totals, place):
        lines[pl.block_idx.x, place, 0] = 1
        pl.sync_all()
        total = 0
        for block in range(pl.grid_dim.x):
            total += lines[block, 0, 0] + lines[block, 1, 0] + lines[block, 2, 0]
        totals[pl.block_idx.x, place, 0] = total

    @pl.kernel(core="aic")
    def cube(lines: pl.InOut, totals: pl.Out):
        sign_and_count(lines, totals, 0)

    @pl.kernel
    def vector(lines: pl.InOut, totals: pl.Out):
        sign_and_count(lines, totals, 1 + pl.aiv_lane)

    task, blocks = pl.mix(cube, vector, vector), device.chip.clusters
    lines, totals = (device.zeros((blocks + 1, 3, 16), np.int32) for _ in range(2))
    device.submit(task, lines, totals, blocks=blocks)
    assert_close(totals[:blocks, :, 0], 3 * blocks)
    assert failure(device, task, lines, totals, blocks=blocks + 1).code == 7


def test_parts_share_one_argument_list_and_their_directions_add_up(device):
    @pl.kernel
    def everything(scale: float, a: pl.In, n: pl.Const, b: pl.In, c: pl.Out, shift: int = 5):
        pl.store(c, pl.load(a) * scale + n + shift)

    @pl.kernel
    def by_name(shift: int, b: pl.Out):
        pl.store(b, pl.full(b.shape, shift, b.dtype))

    @pl.kernel
    def by_position(s: float, p: pl.In, m: pl.Const, q: pl.Out, r: pl.In, t: int):
        pl.store(q, pl.full(q.shape, t, q.dtype))

    for other in (by_name, by_position):
        task = pl.mix(aiv0=everything, aiv1=other)
        assert task is pl.mix(aiv0=everything, aiv1=other)
        assert task.parameters[3] == ("b", "inout")
        for width in (8, 24):  # only one part depends on this extent
            b, c = device.empty((2, width)), device.empty((1, 4))
            device.submit(task, 2.0, device.tensor(numbered(1, 4)), 100, b, c)
            assert_close(b, 5)
            assert_close(c, numbered(1, 4) * 2 + 105)


def test_parts_may_print_and_gather(device, capfd):
    @pl.kernel(core="aic")
    def cube(table: pl.In, index: pl.In, out: pl.Out):
        pl.printf("cube %d\n", 1)

    @pl.kernel
    def vector(table: pl.In, index: pl.In, out: pl.Out):
        pl.printf("vector %d\n", pl.aiv_lane)
        pl.store(out[pl.aiv_lane], pl.gather(table, pl.load(index[pl.aiv_lane])))

    table, index, out = numbered(9, 8), np.int32([[8, 1], [0, 5]]), device.empty((2, 2, 8))
    device.submit(pl.mix(cube, vector, vector), device.tensor(table), device.tensor(index), out)
    device.wait()
    assert_close(out, table[index])
    printed = capfd.readouterr().out
    assert all(line in printed for line in ("cube 1", "vector 0", "vector 1"))


def test_a_failed_part_is_reported_and_its_partner_does_not_hang(device):
    error = failure(device, pipe, device.zeros((2, SIDE, SIDE)), device.zeros((4, 16, 16)), 4, 4)
    assert error.kind == "out-of-bounds"
    assert "kernel `produce` on core aic" in str(error)


@pytest.mark.parametrize(("direction", "memory"), [("down", "UB"), ("up", "L1")])
def test_slots_count_against_the_consumer(device, direction, memory):
    def task(slots):
        big = pl.Fifo((128, 128), np.float32, slots)

        def fill(out: pl.Out):
            big.push(pl.full((128, 128), 3, np.float32))

        def drain(out: pl.Out):
            pl.store(out, big.pop())

        cube, vector = (fill, drain) if direction == "down" else (drain, fill)
        return pl.mix(pl.kernel(cube, core="aic"), pl.kernel(vector))

    room = device.chip.ub_bytes if memory == "UB" else device.chip.l1_bytes
    most, out = room // 65536 - 1, device.empty((128, 128))
    device.submit(task(most), out)
    assert_close(out, 3)
    error = failure(device, task(most + 1), out)
    assert error.kind == "ub-overflow"
    assert re.search(rf"of {memory} .*`big`.* takes {most + 1} slots of 64 KiB", str(error), re.S)


halves = pl.Fifo((SIDE, SIDE), np.float32, split="rows")


def pushing(fifo, core, shape=(SIDE, SIDE), dtype=np.float32):
    def push():
        fifo.push(pl.full(shape, 0, dtype))

    return pl.kernel(push, core=core)


def popping(fifo, core):
    def pop():
        fifo.pop()

    return pl.kernel(pop, core=core)


@pl.kernel
def idle():
    pass


@pl.kernel
def echo():
    tiles.push(tiles.pop())


@pl.kernel
def own_fifo():
    pl.Fifo((16, 16), np.float32)


@pl.kernel(core="aic")
def cube_lane():
    assert pl.aiv_lane == 0


@pytest.mark.parametrize(
    ("kernel", "kind", "words"),
    [
        (popping(tiles, "aiv"), "compile", "submitted alone"),
        (pl.mix(aiv0=popping(tiles, "aiv"), aiv1=idle), "deadlock", "no kernel .* pushes"),
        (pl.mix(pushing(tiles, "aic"), idle), "compile", "no kernel .* pops"),
        (pl.mix(aiv0=echo, aiv1=idle), "compile", "both pushes"),
        (pl.mix(pushing(halves, "aic"), popping(halves, "aiv")), "compile", "joins aic with aiv0"),
        (pl.mix(popping(tiles, "aic"), *[pushing(tiles, "aiv")] * 2), "compile", "two cores push"),
        (pl.mix(aiv0=pushing(halves, "aiv")), "compile", "8x16 float32 tile from each vector"),
        (pl.mix(pushing(tiles, "aic", dtype=np.float16)), "compile", "not a 16x16 float16"),
        (own_fifo, "compile", "make it outside"),
        (cube_lane, "compile", "this is a cube kernel"),
    ],
)
def test_misuse_is_refused_at_its_line(device, kernel, kind, words):
    with pytest.raises(CompileError, match=words) as caught:
        device.submit(kernel)
    assert caught.value.kind == kind
    assert f"{__file__}:" in str(caught.value)


@pl.kernel
def strangers(p: pl.In, q: pl.Out):
    pass


@pl.kernel
def wrong_kind(pops: float):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pl.mix(), "at least one kernel"),
        (lambda: pl.mix(aic=idle), 'needs `core="aic"`'),
        (lambda: pl.mix(aiv1=produce), 'needs `core="aiv"`'),
        (lambda: pl.mix(aiv0=[idle]), "must be a tile kernel"),
        (lambda: pl.mix(aic=pipe), "must be a tile kernel"),
        (lambda: pl.mix(produce, strangers), "share one argument list"),
        (lambda: pl.mix(produce, wrong_kind), "Annotate them alike"),
        (lambda: pl.Fifo(16, np.float32), r"\(rows, columns\)"),
        (lambda: pl.Fifo((16, 16), np.float32, slots=0), "positive"),
        (lambda: pl.Fifo((16, 16), np.float64), "float64 is not one"),
        (lambda: pl.Fifo((16, 16), "real"), "not a dtype"),
        (lambda: pl.Fifo((16, 16), np.float32, split="columns"), '"rows" or None'),
        (lambda: pl.Fifo((15, 16), np.float32, split="rows"), "15 rows cannot be split"),
    ],
)
def test_bad_definitions_are_refused_at_once(make, words):
    with pytest.raises(CompileError, match=words) as caught:
        make()
    assert f"{__file__}:" in str(caught.value)
