import json

import numpy as np
import pytest

from aicore_sim import lang as pl
from orchestrator import Device, RingsideError
from runtime.settings import PROFILES, load_settings


def outcome(dev, kernel, *scalars):
    """What thread 0 stored, or the error."""
    out = dev.zeros(40, np.int64)
    dev.submit(kernel, out, *scalars, threads=40)
    try:
        return out[0].item()
    except RingsideError as error:
        return error


@pl.func
def last_of(count):
    inner = pl.local_array(count, np.uint8)
    inner[-1] = 5
    return inner[-1]


@pl.simt
def frames(out: pl.Out, own: pl.Const, callees: pl.Const):
    outer = pl.local_array(own, np.uint8)
    outer[-1] = 2
    out[pl.thread_idx.x] = last_of(callees) + last_of(callees) + outer[-1]


def test_a_helper_returns_only_its_callers_local_arrays(device):
    @pl.func
    def filled(given, use_own):
        own = pl.local_array(2, np.int64)
        chosen = own if use_own else given
        chosen[1] = 7
        return chosen[1:], 1

    @pl.simt
    def caller(out: pl.Out, use_own: pl.Const):
        tail, one = filled(pl.local_array(2, np.int64), use_own)
        out[0] = tail[0] + one

    assert outcome(device, caller, False) == 8
    with pytest.raises(RingsideError, match=r"compile.*returns its local array `own`"):
        outcome(device, caller, True)


def test_a_call_adds_16_bytes_and_its_arrays(device):
    assert outcome(device, frames, 1000, 136) == 12
    error = outcome(device, frames, 1000, 137)
    assert error.code == 354
    assert "needs 1,153 bytes" in error.message
    assert "16 for the call of `last_of`, 137 for `inner`" in error.message
    assert error.message.index("shared_array") < error.message.index("to 1280, which costs 18 MiB")


def test_the_advised_size_covers_the_whole_kernel(device):
    assert "to 2048," in outcome(device, frames, 1200, 800).message
    with Device(simt_stack_size=2048) as dev:
        assert outcome(dev, frames, 1200, 800) == 12


@pl.func
def depth(n):
    if n == 0:
        return 0
    return depth(n - 1) + 1


@pl.simt
def recurse(out: pl.Out, n: int):
    out[pl.thread_idx.x] = depth(n)


def test_each_level_keeps_a_branch_and_a_call_open(device):
    assert outcome(device, recurse, 63) == 63
    assert outcome(device, recurse, 64).code == 356
    with Device(simt_divergence_stack_size=2048) as dev:
        assert outcome(dev, recurse, 71) == 71
        assert outcome(dev, recurse, 72).code == 354


@pytest.mark.parametrize(("leave", "fits"), [("out[1] = 1", 99), ("return", 8)])
def test_only_a_branch_that_returns_stays_open(module_from, leave, fits):
    def kernel(branches):
        lines = f"    if n < 0:\n        {leave}\n" * branches
        return module_from(f"@pl.simt\ndef k(out: pl.Out, n: int):\n{lines}    out[0] = 3\n").k

    with Device(simt_divergence_stack_size=128) as dev:
        assert outcome(dev, kernel(fits), 0) == 3
        if leave == "return":
            assert "needs 144 bytes" in outcome(dev, kernel(fits + 1), 0).message


def test_the_largest_stacks_do_not_overflow_the_hosts():
    with Device(simt_stack_size=1 << 20, simt_divergence_stack_size=1 << 20) as dev:
        assert outcome(dev, recurse, 60_000) == 60_000
        assert outcome(dev, recurse, -1).kind in ("simt-stack", "simt-divergence-stack")


def test_recursion_with_large_real_frames_fails_by_name(module_from):
    names = ", ".join(f"v{n}" for n in range(24))
    module = module_from(f"""
        @pl.func
        def wide({names}):
            return wide({names.replace(",", " + 1,")} + 1)

        @pl.simt
        def kernel(out: pl.Out):
            out[0] = wide({"pl.lane_id, " * 24})
        """)
    with Device("wave64", simt_stack_size=1 << 20) as dev:
        assert "more than the simulator can hold" in outcome(dev, module.kernel).message


@pl.func
def is_even(n):
    return True if n == 0 else is_odd(n - 1)


@pl.func
def is_odd(n):
    return False if n == 0 else is_even(n - 1)


@pl.func
def total_and_count(x, scale):
    """Halves a view, and so passes run-time offsets. Its result widens from int to float."""
    if len(x) == 1:
        return x[0], 1
    left, right = total_and_count(x[: len(x) // 2], scale), total_and_count(x[len(x) // 2 :], scale)
    return (left[0] + right[0]) * scale, left[1] + right[1]


@pl.func
def chain(parent, n):
    own = pl.local_array(2, np.int64)
    own[0] = parent[0] + n
    if n > 0:
        chain(own, n - 1)
    parent[1] = own[1] if n > 0 else own[0]


def test_recursion_takes_views_arrays_and_tuples(run):
    @pl.simt
    def kernel(x: pl.In, out: pl.Out):
        t, first = pl.thread_idx.x, pl.local_array(2, np.int64)
        first[0] = 100
        chain(first, t % 9)
        out[0, t], out[1, t] = total_and_count(x[: t + 1], 1.0)
        out[2, t], out[3, t] = is_even(t), first[1]

    x, t = np.arange(40, dtype=np.int32) * 3, np.arange(40)
    _, out = run(kernel, x, np.zeros((4, 40), "f"), threads=40)
    np.testing.assert_array_equal(
        out, [x.cumsum(), t + 1, t % 2 == 0, 100 + t % 9 * (t % 9 + 1) / 2]
    )


def test_an_array_that_only_some_lanes_declare_can_be_passed_on(run):
    @pl.simt
    def kernel(out: pl.Out):
        if pl.lane_id % 2:
            first = pl.local_array(2, np.int64)
        else:
            return
        first[0] = pl.lane_id
        chain(first, 3)
        out[pl.lane_id] = first[1]

    assert run(kernel, np.zeros(4, np.int64), threads=4)[0].tolist() == [0, 7, 0, 9]


def sizes(settings):
    return settings.simt_stack_size, settings.simt_divergence_stack_size


def test_acl_json_is_read_as_people_save_it(tmp_path):
    assert sizes(load_settings("a5", PROFILES / "acl.json")) == (1280, 512)
    content = {
        "dump": {"dump_mode": "all"},
        "stackSize": {"aicore_stack_size": 32768, "SIMT_stack_size": 1153},
    }
    path = tmp_path / "ACL.JSON"
    path.write_text("\n" + json.dumps(content, indent=2), "utf-8-sig", newline="\r\n")
    assert sizes(load_settings("a5", path)) == (1280, 1024)
    assert sizes(load_settings("a5", path, simt_stack_size=1)) == (128, 1024)
    path.write_text("{}")
    assert sizes(load_settings("a5", path)) == (1152, 1024)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"StackSize": {"simt_stack_size": 1280,}}', "line 1"),
        ('{"StackSize": 1280}', "must be an object"),
        ('{"StackSize": {"simt_stack_size": -1}}', "whole number"),
        ('{"StackSize": {"simt_stack_size": 1e99}}', "whole number"),
        ('{"StackSize": {"simt_stak_size": 1280}}', "Did you mean `simt_stack_size`"),
    ],
)
def test_a_bad_acl_json_is_refused(tmp_path, text, message):
    (tmp_path / "acl.json").write_text(text)
    with pytest.raises(RingsideError, match=rf"config.*{message}"):
        load_settings("a5", tmp_path / "acl.json")
