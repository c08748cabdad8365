"""Chip profiles and device settings. A keyword beats a file, which beats the profile."""

import contextlib
import dataclasses
import numbers
import os
import resource
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import UsageError
from runtime.limits import MAX_CLUSTERS, MAX_TASK_WINDOW, MAX_WORKERS
from runtime.records import round_up

PROFILES = Path(__file__).parent / "profiles"
HEAP_UNIT = 1024
STACK_UNIT = 128
MAX_STACK_BYTES = 1 << 20
MAX_FILE_BYTES = 1 << 20
# A rank maps eight times its capacity, and the largest group must fit in 128 TiB of addresses.
_MOST_DEFAULT_GM_BYTES = 128 << 30
_CGROUP = Path("/sys/fs/cgroup")
_ALIASES = {"a5sim": "a5", "a2a3sim": "a2a3"}


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A chip profile. Sizes are the bytes that one core's kernel may use."""

    name: str
    isa: str  # whose instruction set it has: "a5" or "a2a3"
    clusters: int
    warp_size: int
    ub_bytes: int
    simt_ub_bytes: int
    l1_bytes: int
    l0a_bytes: int
    l0b_bytes: int
    l0c_bytes: int
    bias_bytes: int
    scaling_bytes: int


@dataclass(frozen=True, kw_only=True)
class Faults:
    """A runtime's own mistakes, put back on purpose."""

    skip_invalidate: bool = False
    code_offset: int = 0
    dispatcher_tlvs: bool = True
    dispatcher_vf_type: int = 4
    dynamic_ub_bytes: int = 216 << 10
    skip_simt_context: bool = False
    hang_like_hardware: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that a device was opened with; `docs/settings.md` explains each."""

    chip: Chip
    workers: int
    gm_bytes: int
    id: int = 0
    task_window: int = 16_384
    heap_bytes: int = 256 << 20
    task_timeout: float = 60.0
    checks: str = "all"
    seed: int = 0
    trace: str | None = None
    trace_tasks: int = 200_000
    simt_stack_size: int = 1152
    simt_divergence_stack_size: int = 1024
    printf_strings: str = "gm"
    printf_buffer_bytes: int = 2 << 20
    faults: Faults = Faults()


def load_settings(
    platform: str = "a5",
    config: str | os.PathLike[str] | None = None,
    default_id: int = 0,
    /,
    **keywords: Any,
) -> Settings:
    chip = load_chip(platform)
    from_file = {} if config is None else _checked(_read_file(config), _RULES, f" in {config}")
    given = _checked(keywords, _RULES)
    values = from_file | given
    values.setdefault("id", default_id)
    values["faults"] = Faults(**from_file.get("faults", {}) | given.get("faults", {}))
    chip = dataclasses.replace(chip, clusters=values.pop("clusters", chip.clusters))
    # A worker hosts whole clusters, so any more workers than clusters would have no cores.
    workers = values.get("workers", min(len(os.sched_getaffinity(0)), 8))
    values["workers"] = min(workers, chip.clusters)
    values.setdefault("gm_bytes", _available_memory())
    return Settings(chip=chip, **values)


def _available_memory() -> int:
    """The machine's memory, or less if this process's container or limits allow less."""
    limits = [_MOST_DEFAULT_GM_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # of cgroup v2, and of v1
        with contextlib.suppress(OSError, ValueError):  # with no limit, the file may say "max"
            limits.append(int((_CGROUP / name).read_text()))
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit // 48)  # GM reserves 23 times its capacity, and needs company
    return min(limits) >> 20 << 20


def load_chip(platform: str) -> Chip:
    known = sorted(path.stem for path in PROFILES.glob("*.toml"))
    name = str(platform).lower()
    name = _ALIASES.get(name, name)
    if name not in known:
        raise _unknown("platform", platform, [*known, *_ALIASES])
    profile = tomllib.loads((PROFILES / f"{name}.toml").read_text("utf-8"))
    if "base" in profile:
        return dataclasses.replace(load_chip(profile["base"]), **profile["chip"])
    return Chip(**profile["chip"])


def _read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(os.fspath(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ValueError("a settings file may hold at most 1 MiB")
        # No TOML document starts with a brace.
        return _from_acl_json(text, path) if text.lstrip()[:1] == "{" else tomllib.loads(text)
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise UsageError("config", f"cannot read settings from {path}: {error}") from None


def _from_acl_json(text: str, path: object) -> dict[str, Any]:
    """The stack sizes in CANN's configuration file. The rest of it is for CANN alone."""
    import json

    sections = {name.lower(): section for name, section in json.loads(text).items()}
    sizes = sections.get("stacksize", {})
    if not isinstance(sizes, dict):
        raise ValueError(f"`StackSize` must be an object, not {sizes!r}")
    ours = {key: size for key, size in sizes.items() if key.lower() != "aicore_stack_size"}
    return _checked(ours, _STACK_RULES, f" under `StackSize` in {path}")


# A rule returns the value as it is to be stored, or raises ValueError with what it wants.
Rule = Callable[[Any], Any]


def _checked(values: Mapping[str, Any], rules: dict[str, Rule], where: str = "") -> dict[str, Any]:
    result = {}
    for key, value in values.items():
        name = str(key).lower()
        if name not in rules:
            raise _unknown("setting", key, rules, where)
        if name in result:
            raise UsageError("config", f"`{name}` is given twice{where}")
        try:
            result[name] = rules[name](value)
        except ValueError as wanted:
            raise UsageError("config", f"`{name}`{where} must be {wanted}, not {value!r}") from None
    return result


def _unknown(what: str, name: Any, known: Collection[str], where: str = "") -> UsageError:
    import difflib

    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean `{close[0]}`?" if close else f"Choose from {', '.join(sorted(known))}."
    return UsageError("config", f"unknown {what} `{name}`{where}. {hint}")


def _whole(low: int, high: int, unit: int = 1) -> Rule:
    def rule(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not whole or not low <= value <= high or value % unit:
            kind = "a whole number" if unit == 1 else f"a multiple of {unit:,}"
            raise ValueError(f"{kind} from {low:,} to {high:,}")
        return int(value)

    return rule


def _stack_size(value: Any) -> int:
    return round_up(_whole(0, MAX_STACK_BYTES)(value), STACK_UNIT)


def _one_of(*choices: str) -> Rule:
    def rule(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return value.lower()

    return rule


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("a number of seconds")
    if value < 0 or not value <= sys.float_info.max:  # NaN too
        raise ValueError("a finite number of seconds, or 0 for no limit")
    return float(value)


def _folder(value: Any) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is not None and (not isinstance(path, str) or not path or "\0" in path):
        raise ValueError("the path of a folder")
    return path


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _faults(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("a table of faults")
    return _checked(value, _FAULT_RULES, " in `faults`")


_FAULT_RULES: dict[str, Rule] = {
    "skip_invalidate": _flag,
    "code_offset": _whole(0, 1 << 16),
    "dispatcher_tlvs": _flag,
    "dispatcher_vf_type": _whole(1, 4),
    "dynamic_ub_bytes": _whole(0, 1 << 30),
    "skip_simt_context": _flag,
    "hang_like_hardware": _flag,
}

_STACK_RULES: dict[str, Rule] = {
    "simt_stack_size": _stack_size,
    "simt_divergence_stack_size": _stack_size,
}

_RULES: dict[str, Rule] = {
    "id": _whole(0, 1023),
    "workers": _whole(1, MAX_WORKERS),
    "clusters": _whole(1, MAX_CLUSTERS),
    "task_window": _whole(1, MAX_TASK_WINDOW),
    "heap_bytes": _whole(HEAP_UNIT, 1 << 40, HEAP_UNIT),
    "gm_bytes": _whole(1 << 10, 1 << 42),
    "task_timeout": _seconds,
    "seed": _whole(0, (1 << 32) - 1),
    "checks": _one_of("all", "bounds"),
    **_STACK_RULES,
    "printf_strings": _one_of("gm", "ub"),
    "printf_buffer_bytes": _whole(1 << 10, 64 << 20, 8),
    "trace": _folder,
    "trace_tasks": _whole(1, 10_000_000),
    "faults": _faults,
}
