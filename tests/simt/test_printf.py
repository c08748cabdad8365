import ctypes
import itertools
import re
import struct

import numpy as np
import pytest

from aicore_sim import formats
from aicore_sim import lang as pl
from orchestrator import Device, RingsideError


def test_formats_agree_with_the_c_library():
    snprintf, buffer = ctypes.CDLL(None).snprintf, ctypes.create_string_buffer(200)
    snprintf.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]
    flags = ["", "-", "+", " ", "#", "0", "#0", "-0", "+0"]
    for start in map("".join, itertools.product("%", flags, ["", "9"], ["", ".", ".0", ".4"])):
        for letter, number in itertools.product("diuoxX", [0, 8, -255, 1 << 40]):
            snprintf(buffer, 200, f"{start}ll{letter}".encode(), ctypes.c_int64(number))
            assert formats.apply(f"{start}ll{letter}", [number]) == buffer.value.decode(), start
        for letter, number in itertools.product("fEg", [-0.0, 2.5, 2.0**-20, 2.0**40, -np.inf]):
            snprintf(buffer, 200, (start + letter).encode(), ctypes.c_double(number))
            words = struct.unpack("<I", struct.pack("<f", number))
            assert formats.apply(start + letter, words) == buffer.value.decode(), start


@pytest.mark.parametrize("core", ["aiv", "aic"])
def test_a_tile_kernel_prints_every_kind_of_value(run, capsys, core):
    @pl.kernel(core=core)
    def show(x: pl.In, n: int):
        pl.printf("%5s|%d%% é %c %x %u %.2f %d", "5%d", n, 65, np.int8(n), True, x[0], x[0] > 1)

    run(show, np.float16([1.5]), -2)
    assert capsys.readouterr().out == "  5%d|-2% é A fffffffe 1 1.50 1\n"


@pl.simt
def count(task: int):
    t = pl.thread_idx.x
    if t % 2:
        pl.printf("%d %d ", task, pl.block_idx.x)
        pl.printf("first %d\n", t)
    pl.syncthreads()
    if t < 2:
        pl.printf("%d %d second %d\n", task, pl.block_idx.x, t)


def lines_of(tasks, blocks):
    steps = [f"first {t}" for t in range(1, 40, 2)] + ["second 0", "second 1"]
    return [f"{task} {block} {step}" for task in tasks for block in range(blocks) for step in steps]


@pytest.mark.parametrize("workers", [1, 3])
def test_lines_are_whole_and_in_a_fixed_order(capsys, workers):
    with Device(workers=workers) as dev:
        for task in range(5):
            dev.submit(count, task, blocks=20, threads=40)
        with dev.record() as graph:
            dev.submit(count, 5, blocks=20, threads=40)
            dev.submit(count, 6, blocks=20, threads=40)
        graph.replay()
        graph.replay()
    assert capsys.readouterr().out.splitlines() == lines_of([0, 1, 2, 3, 4, 5, 6, 5, 6], 20)


def test_a_full_buffer_says_what_it_dropped_and_is_used_again(capsys):
    @pl.kernel
    def chatter(lines: int):
        for line in range(lines):
            pl.printf("%d\n", line)

    with Device(printf_buffer_bytes=1024) as dev:
        for _ in range(3):
            dev.submit(chatter, 100)
            dev.wait()
            out, err = capsys.readouterr()
            dropped = int(re.search(r"dropped (\d+) calls", err)[1])
            assert out.split() == [str(line) for line in range(100 - dropped)]
            assert 0 < dropped < 100
        dev.submit(chatter, 2)
    assert capsys.readouterr() == ("0\n1\n", "")


def test_what_a_failing_kernel_printed_is_shown(capsys):
    @pl.kernel
    def doomed(out: pl.Out):
        pl.printf("so far\n")
        out[1] = 0

    with pytest.raises(RingsideError, match="out-of-bounds"), Device() as dev:
        out = dev.zeros(1)
        dev.submit(doomed, out)
        out.numpy()
    assert capsys.readouterr().out == "so far\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('"%d %d", 1', "2 conversions, and is given 1"),
        ('"%n", 1', "`%n` is not a conversion"),
        ('"%99999d", 1', "is not a conversion"),
        ('"100%"', "is not a conversion"),
        ('"%d", x[0]', "takes an integer"),
        ('"%f", x', "one by one"),
        ('"%s", x[0]', "at compile time"),
        ("x[0]", "constant string"),
    ],
)
def test_a_bad_print_is_a_compile_error(run, module_from, arguments, message):
    module = module_from(f"@pl.kernel\ndef bad(x: pl.In):\n    pl.printf({arguments})\n")
    with pytest.raises(RingsideError, match=rf"compile.*{message}"):
        run(module.bad, np.zeros(1, "f"))


@pl.kernel
def say_and_write(out: pl.Out, number: int):
    pl.printf("%d\n", number)
    out[0] = number


def test_a_read_shows_what_its_producer_printed(device, capsys):
    out = device.zeros(1, np.int32)
    for number in range(2000):
        device.submit(say_and_write, out, number)
        assert out.item() == number
        assert capsys.readouterr().out == f"{number}\n"
