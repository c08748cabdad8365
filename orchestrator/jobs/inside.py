"""Keeps a device that is opened inside a job to the ids that the job holds."""

import os

from orchestrator.jobs.request import format_ids, parse_ids
from runtime.errors import UsageError


def held_ids() -> list[int] | None:
    """The devices of the job that this process is part of, or None outside a job."""
    if text := os.environ.get("TASK_DEVICE"):
        try:
            return parse_ids(text)
        except ValueError as error:
            raise UsageError("config", f"TASK_DEVICE: {error}") from None
    return [] if os.environ.get("TASKQUEUE_INSIDE") else None


def default_id() -> int:
    return (held_ids() or [0])[0]


def require_held(device_id: int) -> None:
    held = held_ids()
    if held == []:
        raise UsageError("config", "this job holds no device. Submit it with `--device auto`.")
    if held and device_id not in held:
        raise UsageError(
            "config",
            f"this job does not hold device {device_id}: TASK_DEVICE is {format_ids(held)}. "
            "Leave the id out, or ask task-submit for that device.",
        )


def ids_for_group(first: int, ranks: int) -> list[int]:
    held = held_ids()
    if held is None:
        return list(range(first, first + ranks))
    if len(held) < ranks:
        raise UsageError(
            "config",
            f"a group of {ranks} needs as many devices, and this job holds {len(held)}. "
            f"Submit it with `--device-num {ranks}`.",
        )
    return [first, *(other for other in held if other != first)][:ranks]
