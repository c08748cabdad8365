import os

import pytest

from orchestrator import Device
from runtime import settings as settings_module
from runtime.settings import load_settings
from tests.runtime.kernels import raises


def test_profiles():
    a5, a2a3, wave64 = (load_settings(name).chip for name in ("a5sim", "A2A3sim", "wave64"))
    assert (a5.clusters, a5.ub_bytes, a5.simt_ub_bytes) == (36, 248 << 10, 216 << 10)
    assert (a2a3.clusters, a2a3.ub_bytes) == (24, 184 << 10)
    assert (a5.warp_size, wave64.warp_size, wave64.clusters) == (32, 64, 36)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_keyword_beats_the_file_which_beats_the_profile(tmp_path, encoding):
    path = tmp_path / "settings.toml"
    text = (
        '\nClusters = 3\n\ntask_window = 8\nchecks = "Bounds"\n[faults]\nskip_invalidate = true\n'
    )
    path.write_text(text, encoding, newline="\r\n")
    with Device(config=path, task_window=16, workers=8) as device:
        settings = device.settings
    assert (device.chip.clusters, settings.workers, settings.task_window) == (3, 3, 16)
    assert (settings.checks, settings.faults.skip_invalidate) == ("bounds", True)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"wrkers": 2}, "Did you mean `workers`"),
        ({"platform": "a6"}, "a6"),
        ({"workers": 0}, "from 1"),
        ({"workers": True}, "whole number"),
        ({"heap_bytes": 1000}, "1,024"),
        ({"task_timeout": -1}, "seconds"),
        ({"task_timeout": float("nan")}, "seconds"),
        ({"checks": "none"}, "'bounds'"),
        ({"faults": {"skip_everything": True}}, "skip_everything"),
        ({"faults": "skip_invalidate"}, "table"),
        ({"task_timeout": 10**400}, "finite"),
        ({"config": "missing.toml"}, "missing.toml"),
    ],
)
def test_bad_settings(keywords, cause):
    with raises("config", cause):
        Device(**keywords)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"workers = 1\nworkers 2", "line 2"),
        (b"window = 4", "task_window"),
        (b'workers = "two"', "'two'"),
        (b"workers = 1\nWorkers = 2", "twice"),
        (b"\xff\xfe", "utf-8"),
        (b"#" * (1 << 21), "1 MiB"),
    ],
    ids=range(6),
)
def test_bad_files(tmp_path, content, cause):
    path = tmp_path / "settings.toml"
    path.write_bytes(content)
    with raises("config", "settings.toml", cause):
        Device(config=path)


def test_a_group_fits_in_the_address_space_of_a_large_machine(monkeypatch):
    pages = {"SC_PHYS_PAGES": (4 << 40) // os.sysconf("SC_PAGE_SIZE")}
    real = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: pages.get(name) or real(name))
    with Device(workers=1) as device:
        assert len(device.group(5)) == 5


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_gm_is_no_larger_than_a_container_allows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(settings_module, "_CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(f"{300 << 20}\n")
    assert load_settings().gm_bytes == 300 << 20
