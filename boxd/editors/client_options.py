"""Translates an entry's off switch, tool lists and timeouts, which each client spells its own way, into a spec's."""

from typing import Any

from boxd.diagnostics import NameClient
from boxd.editors.document import Editor
from boxd.editors.fields import as_list, as_number, as_text
from boxd.errors import InvalidSpecError

# Each key that switches a server on or off, with the value that means on.
_VALUE_WHEN_ENABLED = {"disabled": False, "enabled": True, "enable": True, "isActive": True}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DISABLED_TOOL_KEYS = ("disabledTools", "disabled_tools", "excludeTools")
_ENABLED_TOOL_KEYS = ("enabled_tools", "includeTools", "tools")
_MS_PER_SECOND = 1000
_MAX_CLINE_TIMEOUT_SEC = 3600


def move_client_options(fields: dict[str, Any], spec: dict[str, Any], client: Editor | None) -> None:
    """Remove these options from an entry's `fields`, and set what they mean in `spec`."""
    _move_enabled(fields, spec)
    _move_tool_lists(fields, spec)
    _move_startup_timeout(fields, spec)
    _move_tool_timeout(fields, spec, client)


def _move_enabled(fields: dict[str, Any], spec: dict[str, Any]) -> None:
    """The server is enabled only if none of its switches turns it off."""
    for key, value_when_enabled in _VALUE_WHEN_ENABLED.items():
        if key not in fields:
            continue
        value = _BOOLEANS.get(str(fields.pop(key)).lower())
        if value is None:
            raise InvalidSpecError(f"{key}: must be true or false.", "Correct it.")
        spec["enabled"] = spec.get("enabled", True) and value == value_when_enabled


def _move_tool_lists(fields: dict[str, Any], spec: dict[str, Any]) -> None:
    """A tool is disabled if any list disables it, and enabled only if every list enables it."""
    for key in sorted(fields.keys() & {*_DISABLED_TOOL_KEYS, *_ENABLED_TOOL_KEYS}):
        if key == "tools" and not isinstance(fields[key], list):
            continue  # Codex has each tool's settings under this key.

        names = [as_text(name, key) for name in as_list(fields.pop(key), key)]
        enables_every_tool = key == "tools" and "*" in names
        if key in _DISABLED_TOOL_KEYS:
            spec["disabled_tools"] = [*spec.get("disabled_tools", ()), *names]
        elif not enables_every_tool:
            enabled_so_far = spec.get("enabled_tools", names)
            spec["enabled_tools"] = [name for name in names if name in enabled_so_far]


def _move_startup_timeout(fields: dict[str, Any], spec: dict[str, Any]) -> None:
    units_per_second = {"initTimeout": _MS_PER_SECOND, "startup_timeout_ms": _MS_PER_SECOND, "startup_timeout_sec": 1}
    for key, units in units_per_second.items():
        if key in fields:
            spec["box"]["startup_timeout_sec"] = as_number(fields.pop(key), key) / units


def _move_tool_timeout(fields: dict[str, Any], spec: dict[str, Any], client: Editor | None) -> None:
    for key in ("tool_call_timeout_sec", "tool_timeout_sec", "timeout"):
        number = as_number(fields.pop(key, 0), key)
        if number:  # Zero means that it is not set.
            spec["tool_timeout_sec"] = _timeout_in_seconds(number, client) if key == "timeout" else number


def _timeout_in_seconds(number: float, client: Editor | None) -> float:
    """Convert the value of `timeout`, which is seconds to Cline and milliseconds to the other clients that have it."""
    if client == Editor.CLINE:
        return number
    if client in (Editor.GEMINI, Editor.OPENCODE, Editor.LIBRECHAT):
        return number / _MS_PER_SECOND

    # For any other client the size tells the unit. Nobody gives a call less than a second, and Cline allows an hour.
    if number < _MS_PER_SECOND:
        return number
    if number > _MAX_CLINE_TIMEOUT_SEC:
        return number / _MS_PER_SECOND
    raise InvalidSpecError(
        f"timeout: {number:g} is seconds to Cline, and milliseconds to Gemini CLI.",
        fixes=[NameClient((Editor.CLINE, Editor.GEMINI))],
    )
