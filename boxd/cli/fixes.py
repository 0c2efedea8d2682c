"""Words the fixes of errors and warnings for a terminal: as a command to paste, or as the option to pass."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from boxd.diagnostics import (
    AddMount,
    BoxKey,
    Fix,
    GiveNetwork,
    RaiseLimit,
    SetOption,
    SpecChange,
    UnsetOption,
    fixes_from_json,
    with_fixes,
)


@dataclass(frozen=True)
class OptionUsage:
    """How one key of a spec is written on the command line."""

    name: str
    # Stands for a value that the user must choose. None for a switch.
    placeholder: str | None = None


OPTIONS = {
    BoxKey.CONSTRAINTS: OptionUsage("--constraint", "'PACKAGE<VERSION'"),
    BoxKey.CPUS: OptionUsage("--cpus", "N"),
    BoxKey.EXCLUDE_NEWER: OptionUsage("--exclude-newer", "YYYY-MM-DD"),
    BoxKey.HOST_PATH: OptionUsage("--host-path", "DIR"),
    BoxKey.HOST_PATH_MODE: OptionUsage("--rw"),
    BoxKey.IMAGE: OptionUsage("--image", "IMAGE"),
    BoxKey.INSTALL_NETWORK: OptionUsage("--install-network", "HOST"),
    BoxKey.MEMORY_MB: OptionUsage("--memory-mb", "N"),
    BoxKey.MOUNTS: OptionUsage("--mount", "DIR"),
    BoxKey.NETWORK: OptionUsage("--network", "HOST"),
    BoxKey.PERSIST: OptionUsage("--persist"),
    BoxKey.PIDS_LIMIT: OptionUsage("--pids-limit", "N"),
    BoxKey.PROFILE: OptionUsage("--profile", "NAME"),
    BoxKey.READ_ONLY_ROOTFS: OptionUsage("--writable-rootfs"),
    BoxKey.SESSION: OptionUsage("--session", "private"),
    BoxKey.SESSION_GROUP: OptionUsage("--session-group", "NAME"),
    BoxKey.STARTUP_TIMEOUT_SEC: OptionUsage("--startup-timeout", "SECONDS"),
}


def hint_of(error: Mapping[str, Any]) -> str:
    """The hint of an error, which is given as the daemon sends it."""
    fixes = fixes_from_json(error.get("fixes"))
    return with_fixes(error["advice"], fixes, sentence) if fixes else str(error["hint"])


def hint_without_spec_changes(error: Mapping[str, Any]) -> str:
    """The hint of an error about a spec that boxd wrote itself, and that the user therefore cannot change."""
    fixes = fixes_from_json(error.get("fixes"))
    if not fixes:
        return str(error["hint"])
    return with_fixes(error["advice"], [fix for fix in fixes if not isinstance(fix, SpecChange)], sentence)


def text_of(notice: Mapping[str, Any], env: Mapping[str, str] | None = None) -> str:
    """The text of a warning, which is given as the daemon sends it. `env` is what the user gave for the spec's."""
    fixes = fixes_from_json(notice.get("fixes"))
    if not fixes:
        return str(notice["message"])
    return with_fixes(notice["cause"], [_with_paths_from(env or {}, fix) for fix in fixes], sentence)


def sentence(fix: Fix) -> str:
    match fix:
        case RaiseLimit():
            return fix.sentence(_raise_limit(fix))
        case SetOption():
            return fix.sentence(_set_option(fix))
        case UnsetOption(server=str(server)):
            return fix.sentence(f"run `{_edit(server, f'--unset {fix.key}')}`")
        case UnsetOption():
            return fix.sentence(f"leave out the option for {fix.key}, such as `{OPTIONS[fix.key].name}`")
        case AddMount(server=str(server)):
            return fix.sentence(_add_mount(fix, server))
        case GiveNetwork(server=str(server)):
            return fix.sentence(f"run `{_edit(server, fix.options())}`")
        case _:  # The daemon's own sentence has the command or the option already.
            return fix.sentence()


def _raise_limit(fix: RaiseLimit) -> str:
    wanted = 2 * fix.current
    is_at_ceiling = fix.ceiling is not None and fix.current >= fix.ceiling
    if fix.ceiling is not None and not is_at_ceiling:
        wanted = min(wanted, fix.ceiling)
    action = _apply(fix, f"{OPTIONS[fix.key].name} {str(wanted).removesuffix('.0')}")
    return f"let its profile allow more, in boxd.toml, and then {action}" if is_at_ceiling else action


def _set_option(fix: SetOption) -> str:
    option = OPTIONS[fix.key]
    if option.placeholder is None:
        return _apply(fix, option.name)
    value = option.placeholder if fix.value is None else shlex.quote(fix.value)
    return _apply(fix, f"{option.name} {value}")


def _add_mount(fix: AddMount, server: str) -> str:
    action = f"run `{' && '.join([*fix.preparations(), _edit(server, fix.options())])}`"
    if fix.source is None:
        return f"{action}, with a directory of your choice for DIR"
    if fix.source.startswith("$"):
        return f"{action}, with {fix.source[1:]} set as it is for the server"
    return action


def _apply(fix: SpecChange, options: str) -> str:
    if fix.server:
        return f"run `{_edit(fix.server, options)}`"
    return f"pass `{options}` to boxd, before any `--`"


def _edit(server: str, options: str) -> str:
    # `boxd edit` adds to the lists that the server has, so their entries need not be repeated.
    return f"boxd edit {shlex.quote(server)} {options}"


def _with_paths_from(env: Mapping[str, str], fix: Fix) -> Fix:
    """The daemon writes $NAME for a path that is a value of `env`. Whoever gave that value may see it."""

    def revealed(path: str | None) -> str | None:
        value = env.get(path[1:]) if path and path.startswith("$") else None
        # A variable may also hold a list of paths, and only one of them is meant.
        return value if isinstance(value, str) and re.fullmatch("/[^,:;]*", value) else path

    if isinstance(fix, AddMount):
        return replace(fix, source=revealed(fix.source), new_root=revealed(fix.new_root))
    return fix
