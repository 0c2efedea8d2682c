"""Words the fixes of errors and warnings for a terminal: as a command to paste, or as the option to pass."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from boxd.client import BoxError
from boxd.diagnostics import (
    AddMount,
    BoxKey,
    Fix,
    GiveNetwork,
    LowerLimit,
    RaiseLimit,
    SetOption,
    SpecChange,
    UnsetOption,
    fixes_from_json,
    with_fixes,
)
from boxd.errors import BoxdError


@dataclass(frozen=True)
class OptionUsage:
    """How one key of a spec is written on the command line."""

    name: str
    # Stands for a value that the user must choose. None for a switch.
    placeholder: str | None = None


OPTIONS = {
    BoxKey.BROWSER: OptionUsage("--browser"),
    BoxKey.BUILD: OptionUsage("--build", "'COMMAND'"),
    BoxKey.BUNDLE: OptionUsage("--bundle", "SHA256"),
    BoxKey.CONSTRAINTS: OptionUsage("--constraint", "'PACKAGE<VERSION'"),
    BoxKey.CPUS: OptionUsage("--cpus", "N"),
    BoxKey.DISK_MB: OptionUsage("--disk-mb", "N"),
    BoxKey.EXCLUDE_NEWER: OptionUsage("--exclude-newer", "YYYY-MM-DD"),
    BoxKey.HOST_PATH: OptionUsage("--host-path", "DIR"),
    BoxKey.HOST_PATH_MODE: OptionUsage("--rw"),
    BoxKey.IMAGE: OptionUsage("--image", "IMAGE"),
    BoxKey.INSTALL_NETWORK: OptionUsage("--install-network", "HOST"),
    BoxKey.MEMORY_MB: OptionUsage("--memory-mb", "N"),
    BoxKey.MOUNTS: OptionUsage("--mount", "DIR"),
    BoxKey.NETWORK: OptionUsage("--network", "HOST"),
    BoxKey.NODE: OptionUsage("--node", "VERSION"),
    BoxKey.PACKAGES: OptionUsage("--package", "NAME"),
    BoxKey.PERSIST: OptionUsage("--persist"),
    BoxKey.PIDS_LIMIT: OptionUsage("--pids-limit", "N"),
    BoxKey.PORTS: OptionUsage("--port", "PORT"),
    BoxKey.PROFILE: OptionUsage("--profile", "NAME"),
    BoxKey.PYTHON: OptionUsage("--python", "VERSION"),
    BoxKey.READ_ONLY_ROOTFS: OptionUsage("--writable-rootfs"),
    BoxKey.SESSION: OptionUsage("--session", "private"),
    BoxKey.SESSION_GROUP: OptionUsage("--session-group", "NAME"),
    BoxKey.SETUP: OptionUsage("--setup", "'COMMAND'"),
    BoxKey.STARTUP_TIMEOUT_SEC: OptionUsage("--startup-timeout", "SECONDS"),
}


def hint_of(error: Mapping[str, Any]) -> str:
    """Return the hint of an error, which is given as the daemon sends it."""
    fixes = fixes_from_json(error.get("fixes"))
    if not fixes:  # It has none, or one that only a newer boxd knows.
        return str(error["hint"])
    return with_fixes(error["advice"], fixes, sentence)


def hint_for_exception(error: BoxdError | BoxError) -> str:
    """Return the hint of an error that was raised here, or that the client raised for the daemon."""
    return hint_of(_as_json(error))


def fixes_of_exception(error: BoxdError | BoxError) -> tuple[Fix, ...]:
    """Return the fixes of such an error, as far as this boxd can read them."""
    return fixes_from_json(_as_json(error).get("fixes")) or ()


def hint_without_spec_changes(error: Mapping[str, Any]) -> str:
    """Return the hint of an error about a spec that boxd wrote itself, and that the user cannot change."""
    fixes = fixes_from_json(error.get("fixes"))
    if not fixes:
        return str(error["hint"])
    applicable = [fix for fix in fixes if not isinstance(fix, SpecChange)]
    return with_fixes(error["advice"], applicable, sentence)


def text_of(notice: Mapping[str, Any], env: Mapping[str, str] | None = None) -> str:
    """Return the text of a warning, which is given as the daemon sends it. `env` is the server's, if it is known."""
    fixes = fixes_from_json(notice.get("fixes"))
    if not fixes:
        return str(notice["message"])
    revealed = [_reveal_paths(fix, env or {}) for fix in fixes]
    return with_fixes(notice["cause"], revealed, sentence)


def sentence(fix: Fix) -> str:
    """Word a fix. For a saved server it names a `boxd edit` command, and for another the option to pass."""
    match fix:
        case RaiseLimit():
            return fix.sentence(_raise_limit(fix))
        case LowerLimit():
            return fix.sentence(f"{_apply(fix, option_for(fix))}, or {fix.alternative()}")
        case SetOption():
            return fix.sentence(_apply(fix, option_for(fix)))
        case UnsetOption(server=str()):
            return fix.sentence(_apply(fix, f"--unset {fix.key}"))
        case UnsetOption():
            return fix.sentence(f"leave out the option for {fix.key}, such as `{OPTIONS[fix.key].name}`")
        case AddMount(server=str(server)):
            return fix.sentence(_add_mount(fix, server))
        case GiveNetwork(server=str()):
            return fix.sentence(_apply(fix, fix.options()))
        case _:  # The daemon's own sentence has the command or the option already.
            return fix.sentence()


def option_for(fix: SetOption | LowerLimit) -> str:
    """Return the option, with its value, that carries out a fix."""
    option = OPTIONS[fix.key]
    if isinstance(fix, LowerLimit):
        return f"{option.name} {str(fix.ceiling).removesuffix('.0')}"
    if fix.key is BoxKey.HOST_PATH_MODE and fix.value == "ro":
        return "--ro"
    if option.placeholder is None:
        return option.name
    value = option.placeholder if fix.value is None else shlex.quote(fix.value)
    return f"{option.name} {value}"


def _as_json(error: BoxdError | BoxError) -> Mapping[str, Any]:
    return error.as_json() if isinstance(error, BoxdError) else vars(error)


def _raise_limit(fix: RaiseLimit) -> str:
    """Propose twice the limit, or the profile's ceiling if that lies between."""
    wanted = 2 * fix.current
    is_at_ceiling = fix.ceiling is not None and fix.current >= fix.ceiling
    if fix.ceiling is not None and not is_at_ceiling:
        wanted = min(wanted, fix.ceiling)

    number = str(wanted).removesuffix(".0")
    action = _apply(fix, f"{OPTIONS[fix.key].name} {number}")
    if is_at_ceiling:
        return f"let its profile allow more, in boxd.toml, and then {action}"
    return action


def _add_mount(fix: AddMount, server: str) -> str:
    commands = [*fix.preparations(), _edit_command(server, fix.options())]
    action = f"run `{' && '.join(commands)}`"
    if fix.source is None:
        return f"{action}, with a directory of your choice for DIR"
    if fix.source.startswith("$"):
        return f"{action}, with {fix.source[1:]} set as it is for the server"
    return action


def _apply(fix: SpecChange, options: str) -> str:
    if fix.server:
        return f"run `{_edit_command(fix.server, options)}`"
    return f"pass `{options}` to boxd, before any `--`"


def _edit_command(server: str, options: str) -> str:
    # `boxd edit` adds to the lists that the server has, so their entries need not be repeated.
    return f"boxd edit {shlex.quote(server)} {options}"


def _reveal_paths(fix: Fix, env: Mapping[str, str]) -> Fix:
    """Spell out each path that the daemon wrote as $NAME. It hides values of `env`, but this user gave them."""
    if not isinstance(fix, AddMount):
        return fix
    return replace(fix, source=_reveal(fix.source, env), new_root=_reveal(fix.new_root, env))


def _reveal(path: str | None, env: Mapping[str, str]) -> str | None:
    if path is None or not path.startswith("$"):
        return path
    value = env.get(path.removeprefix("$"))
    # A variable may also hold a list of paths, and only one of them is meant.
    if isinstance(value, str) and re.fullmatch("/[^,:;]*", value):
        return value
    return path
