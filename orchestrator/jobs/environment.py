"""What a job takes from its submitter's surroundings: variables, and the project's devices."""

import os
import re
import sys

from orchestrator.jobs.request import DEFAULT_POOL, Request, parse_ids
from orchestrator.statuses import Refusal

_CONFIG_NAME = "task-submit.conf"
_MAX_FILE_CHARACTERS = 1 << 20
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# These describe the submitter's login, which a job may outlive, or would load code into it.
_NOT_INHERITED = (
    r"_|OLDPWD|SHLVL|PS[0-4]|BASH_ENV|SSH_.*|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|DBUS_.*"
    r"|XDG_SESSION_.*|LD_PRELOAD|ASCEND_RT_VISIBLE_DEVICES|TASK_DEVICE|NPU_LOCKED_DEVICE"
)


def job_environment(assignments: list[str], files: list[str]) -> dict[str, str]:
    dropped = re.compile(_NOT_INHERITED).fullmatch
    environment = {name: value for name, value in os.environ.items() if not dropped(name)}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not re.fullmatch(_NAME, name):
            raise Refusal(f"--env takes NAME or NAME=VALUE, not {assignment!r}")
        if equals or name in os.environ:
            environment[name] = value if equals else os.environ[name]
        else:
            print(f"task-submit: warning: --env {name} is not set", file=sys.stderr)
    for path in files:
        try:
            environment |= read_assignments(path)
        except FileNotFoundError:
            print(f"task-submit: warning: --env-file {path} does not exist", file=sys.stderr)
        except OSError as error:
            raise Refusal(f"--env-file: {error}") from None
    return environment


def read_assignments(path: str) -> dict[str, str]:
    """A file of NAME=VALUE lines, with `export`, quotes and comments. Nothing is expanded."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_MAX_FILE_CHARACTERS + 1)
    if len(text) > _MAX_FILE_CHARACTERS:
        raise Refusal(f"{path} is larger than 1 MiB")
    values = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = re.fullmatch(rf"(?:export\s+)?({_NAME})\s*=([^\0]*)", line)
        if not match:
            raise Refusal(f"{path}, line {number}: expected NAME=VALUE")
        name, value = match[1], re.split(r"\s#", match[2])[0].strip()
        if value.startswith(("'", '"')):
            quoted = re.fullmatch(
                r"""(?:'([^']*)'|"((?:\\.|[^"\\])*)")\s*(?:#.*)?""", match[2].strip()
            )
            if not quoted:
                raise Refusal(f"{path}, line {number}: the value must end with its closing quote")
            value = quoted[1] or re.sub(r'\\(["\\$`])', r"\1", quoted[2] or "")
        values[name] = os.fsdecode(value.encode(errors="surrogateescape"))  # whatever the locale
    return values


def automatic_request(number: int, ignore_whitelist: bool = False) -> Request:
    """A request for any `number` devices, narrowed by the environment and the project's file."""
    path, config = _project_config()

    def ids(name: str, in_file: bool = False) -> list[int] | None:
        text = (config if in_file else os.environ).get(name)
        try:
            return parse_ids(text) if text else None
        except ValueError as error:
            raise Refusal(f"{name}{f' in {path}' if in_file else ''}: {error}") from None

    whitelist = ids("TASKQUEUE_DEVICE_POOL")
    if not ignore_whitelist and (listed := ids("DEVICE_WHITELIST", in_file=True)):
        whitelist = [device for device in listed if whitelist is None or device in whitelist]
    pinned = ids(f"DEVICE_SEQ_{number}", in_file=True) or []
    if pinned and len(pinned) != number:
        raise Refusal(f"DEVICE_SEQ_{number} in {path} must list {number} devices")
    blacklist = ids("DEVICE_BLACKLIST", in_file=True) or []
    return Request(number, pinned, ids("AVAILABLE_DEVICES") or DEFAULT_POOL, whitelist, blacklist)


def _project_config() -> tuple[str, dict[str, str]]:
    folder = os.getcwd()
    while not os.path.isfile(path := os.path.join(folder, _CONFIG_NAME)):
        if folder == "/":
            return "", {}
        folder = os.path.dirname(folder)
    return path, {name.upper(): value for name, value in read_assignments(path).items()}
