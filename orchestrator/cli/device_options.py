"""The options that say which chip to simulate, and how."""

import argparse
from typing import Any


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", default="a5", help="a5 (the default), a2a3 or wave64")
    parser.add_argument("--config", metavar="FILE", help="a file of settings")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        dest="assignments",
        metavar="KEY=VALUE",
        help="a setting, such as workers=2 or faults.skip_invalidate=true; beats --config",
    )


def settings_from(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Device` that `--set` gave."""
    settings: dict[str, Any] = {}
    for key, value in options.assignments:
        table, dot, name = key.partition(".")
        if dot:
            earlier = settings.get(table)
            value = (earlier if isinstance(earlier, dict) else {}) | {name: value}
        settings[table] = value
    return settings


def _assignment(text: str) -> tuple[str, Any]:
    import tomllib

    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    if key.lower() in ("platform", "config", "self"):
        raise argparse.ArgumentTypeError(f"`{key}` is not a setting; see --platform and --config")
    if value.lower() in ("true", "false"):
        value = value.lower()
    try:
        return key.lower(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.lower(), value  # a word needs no quotes
