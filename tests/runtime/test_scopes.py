"""The task window, heap rings and the life of memory."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError
from orchestrator.spares import MOST_SPARE_BYTES
from runtime.allocator import Allocator
from tests.runtime.kernels import Gate, copy, fill, gated_copy, increment, raises, wait_for


def test_one_scope_streams_through_a_smaller_window():
    with Device(task_window=32) as device, device.scope():
        x = device.alloc(16, fill=0)
        for _ in range(20_000):
            device.submit(increment, x)
        assert (x.numpy() == 20_000).all()


def test_an_empty_heap_is_wholly_usable_wherever_its_last_block_was():
    with Device(heap_bytes=6 * 1024) as device:
        out = device.empty(256)
        for number, kib in enumerate([[4], [4], [2], [1, 5], [6]]):
            with device.scope():
                for size in kib:
                    temporary = device.alloc(256 * size)
                    device.submit(fill, temporary, number)
                device.submit(copy, temporary[:256], out)
            assert (out.numpy() == number).all()


def test_use_after_scope_names_both_sites(device):
    out = device.zeros((16, 16))
    with device.scope():
        with device.scope():  # the inner scope
            t = device.alloc((16, 16))
            device.submit(fill, t, 1.0)
        with raises("use-after-scope", "t = device.alloc", "the inner scope", "submit(copy, t"):
            device.submit(copy, t, out)
    with device.scope(), device.scope():
        device.alloc((16, 16), fill=9)  # takes over its memory
        with raises("use-after-scope", "t[0].numpy()"):
            t[0].numpy()
        with raises("use-after-scope"):
            t.copy_from(0)
    assert not out.numpy().any()


def test_a_heap_that_can_never_free_enough_says_so():
    with Device(heap_bytes=4096) as device:
        with device.scope():  # the greedy scope
            kept = device.alloc(768, fill=1)
            with raises("heap-deadlock", "4 KiB", "3 KiB", "5,120", "device.alloc(512)") as caught:
                device.alloc(512)
            assert caught.value.code == 2
            device.alloc(256)
            assert (kept.numpy() == 1).all()
        with device.scope():
            device.alloc(1024)


def test_alloc_waits_for_a_slow_user_of_the_heap_and_calls_it_no_deadlock():
    with Device(heap_bytes=1024) as device:
        gate, out = Gate(device), device.empty(256)
        with device.scope():
            device.submit(gated_copy, gate.tensor, device.alloc(256, fill=1), out)
        opener = threading.Timer(0.6, gate.open)  # past simpler's half-second guess
        opener.start()
        with device.scope():
            device.alloc(256, fill=2)
        opener.join()
        assert (out.numpy() == 1).all()


def test_a_slow_task_does_not_block_alloc_while_the_heap_has_room(device):
    gate, out = Gate(device), device.empty(8)
    device.submit(gated_copy, gate.tensor, device.zeros(8), out)
    for _ in range(40):
        with device.scope():
            device.alloc(1 << 18)
    assert device.statistics().unretired == 1
    gate.open()
    device.wait()


def test_a_dropped_tensor_lives_until_its_task_has_run(device):
    gate, out = Gate(device), device.empty(64)
    device.submit(gated_copy, gate.tensor, device.tensor(np.full(64, 7, np.float32)), out)
    wait_for(device.running)
    others = [device.zeros(64) for _ in range(10)]
    gate.open()
    assert (out.numpy() == 7).all()
    assert not any(other.numpy().any() for other in others)


def test_memory_is_reused_and_running_out_changes_nothing():
    with Device(gm_bytes=1 << 20) as device:
        kept = device.tensor(np.arange(8, dtype=np.float32))
        for _ in range(200):
            device.submit(fill, device.empty(100_000)[:8], 1.0)
        with raises("out-of-memory", "1 MiB", "gm_bytes"):
            device.zeros(1 << 18)
        with raises("out-of-memory"):
            device.empty((1 << 30, 1 << 30))
        assert not device.zeros(200_000).numpy().any()
        assert kept.numpy().tolist() == list(range(8))
        device.wait()
        assert device.statistics().gm_bytes == 64


@pytest.mark.parametrize("elements", [16, 9_000_001, 70_000_001])
def test_recycled_memory_is_zero_or_unwritten(device, elements):
    for _ in range(2):
        used = device.empty(elements)
        used[1:].copy_from(1)
        del used
        device.wait()
        with raises("uninitialized", f"{elements:,} of"):
            device.empty(elements).numpy()
        device.wait()
        assert not device.zeros(elements).numpy().any()


def test_scopes_nest_64_deep(device):
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(device.scope())
            device.alloc(8)
        with raises("invalid-args", "64"):
            stack.enter_context(device.scope())
    assert device.statistics().scope_depth == 0


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-40, 40).filter(bool), max_size=80))
def test_the_allocator_never_overlaps_ranges_and_merges_all_that_is_freed(steps):
    allocator, live = Allocator(100, 600), []
    for step in steps:
        if step < 0 and live:
            allocator.give_back(*live.pop(step % len(live)))
        elif step > 0 and (start := allocator.take(step)) is not None:
            assert 100 <= start <= 600 - step
            assert all(start + step <= other or other + size <= start for other, size in live)
            live.append((start, step))
    for taken in live:
        allocator.give_back(*taken)
    assert allocator.take(500) == 100


@pl.kernel
def set_row(out: pl.Out, row: int):
    pl.store(out[row], pl.full(out.shape[1], 1, out.dtype))


def test_a_recycled_temporary_keeps_nothing_of_its_last_life():
    with Device(gm_bytes=1 << 20) as dev:
        with dev.scope():
            lost, written = dev.alloc((2, 32768)), dev.alloc((2, 32768))
            dev.submit(set_row, lost, 2)
            written.copy_from(5)
        with pytest.raises(RingsideError, match="out-of-bounds"):
            dev.wait()
        with dev.scope():
            for again in [dev.alloc((2, 32768)) for _ in range(2)]:
                assert any(np.shares_memory(again._view, old._view) for old in (lost, written))
                dev.submit(set_row, again, 0)
                assert (again[0].numpy() == 1).all()
                with pytest.raises(RingsideError, match="uninitialized"):
                    again[1].numpy()
            with pytest.raises(RingsideError, match="use-after-scope"):
                dev.submit(set_row, written, 0)
        assert dev.zeros(200_000).size  # memory that is kept for reuse is not lost to others


def test_ctrl_c_at_any_call_never_gives_memory_two_owners():
    def interrupt_at(remaining):
        def profile(frame, event, _):
            # Python runs a signal's handler when a function starts, or a built-in has returned.
            ours = frame.f_code.co_filename.endswith(("allocator.py", "heap.py", "spares.py"))
            if ours and event in ("call", "c_return") and next(remaining) == 0:
                raise KeyboardInterrupt

        return profile

    def allocate(count):
        with device.scope():
            tensors = [device.alloc(8 + n % 3, fill=n) for n in range(count)]
            tensors += [device.alloc(8), device.alloc(9), *map(device.zeros, (20, 300, 70))]
            for number, tensor in enumerate(tensors):
                tensor.copy_from(number)
            assert [tensor[0].item() for tensor in tensors] == list(range(len(tensors)))

    with Device(heap_bytes=8 << 10) as device:
        for moment in itertools.count():
            remaining = itertools.count(moment, -1)
            sys.setprofile(interrupt_at(remaining))
            with contextlib.suppress(KeyboardInterrupt):
                allocate(3)
                device._storage.spares.clear()
            sys.setprofile(None)
            allocate(6)
            if next(remaining) >= 0:
                break
        assert moment > 50


@pytest.mark.parametrize("kind", ["scope", "manual", "record"])
def test_ctrl_c_at_any_call_never_leaves_a_block_open(kind):
    def interrupt_at(remaining):
        def profile(frame, event, _):
            ours = frame.f_code.co_filename.endswith(("storage.py", "recording.py", "device.py"))
            is_finaliser = frame.f_code.co_name == "__del__"
            if ours and not is_finaliser and event in ("call", "c_return") and not next(remaining):
                raise KeyboardInterrupt

        return profile

    def use_block(made):
        with device.record() if kind == "record" else device.scope(manual=kind == "manual"):
            made.append(device.alloc(8))

    with Device() as device:
        x, tracebacks = device.zeros(8), []
        for moment in itertools.count():
            remaining, made = itertools.count(moment, -1), []
            sys.setprofile(interrupt_at(remaining))
            try:
                use_block(made)
            except KeyboardInterrupt as interrupt:
                tracebacks.append(interrupt)  # as a notebook keeps it
            sys.setprofile(None)
            assert device.statistics().scope_depth == 0
            assert device._connection.state.open_manual_scopes == 0
            device.submit(increment, x)
            assert x[0].item() == moment + 1
            for temporary in made:
                with raises("use-after-scope"):
                    device.submit(fill, temporary, 1.0)
            if next(remaining) >= 0:
                break
        assert len(tracebacks) == moment > 15


def test_a_scope_works_in_an_exit_stack(device):
    with contextlib.ExitStack() as stack:
        scope = device.scope()
        assert hasattr(scope, "__exit__")
        stack.enter_context(scope)
        with raises("invalid-args", "entered once"), scope:
            pass
        assert device.statistics().scope_depth == 1
    assert device.statistics().scope_depth == 0


def test_a_reused_temporary_takes_each_fill_exactly(device):
    for value in (0.0, -0.0, 1, 1.0, 2.5, 0, np.float32(3), True) * 2:
        with device.scope():
            assert bytes(device.alloc(4, fill=value).numpy()) == bytes(np.full(4, value, "f4"))
        with device.scope(), pytest.raises(RingsideError, match="uninitialized"):
            device.alloc(4).numpy()


def test_a_large_scope_finds_its_temporaries_again_and_other_shapes_displace_them(monkeypatch):
    count, size = 256, 128 << 10  # twice what the spares keep of shapes that nobody asks for

    def fill_scope(shape):
        with device.scope():
            for _ in range(count):
                device.alloc(shape, np.uint8)

    with Device() as device:
        fill_scope(size)
        with monkeypatch.context() as patch:
            patch.setattr(device._storage, "new_temporary", None)
            fill_scope(size)
        for rows in (1, 2, 4):
            fill_scope((rows, size // rows))
            assert device._storage._taken_bytes <= count * size + MOST_SPARE_BYTES


def test_a_remembered_shape_is_still_checked(device):
    for good, bad in [(4, 4.0), ((2, 3), (2.0, 3))]:
        device.zeros(good)
        with raises("invalid-args", "whole numbers"):
            device.zeros(bad)
