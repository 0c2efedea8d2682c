"""Reads `docker run ...` as the spec that it stands for. The line itself is never given to the engine."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.forms import program_name
from boxd.errors import InvalidSpecError

_LONG_NAMES = {
    "-i": "--interactive",
    "-t": "--tty",
    "-q": "--quiet",
    "-d": "--detach",
    "-P": "--publish-all",
    "-e": "--env",
    "-v": "--volume",
    "-u": "--user",
    "-w": "--workdir",
    "-m": "--memory",
    "-p": "--publish",
    "-l": "--label",
    "-h": "--hostname",
    "-a": "--attach",
}
# These options are ignored, because every session is made that way or because they make no difference to one.
IGNORED_FLAGS = {"--interactive", "--tty", "--quiet", "--rm", "--init", "--read-only", "--no-healthcheck"}
IGNORED_VALUED = {"--name", "--label", "--hostname", "--attach", "--log-driver", "--cap-drop"}
# These options take a value, which goes into the spec or is checked.
_APPLIED = {
    *("--env", "--volume", "--mount", "--user", "--workdir", "--entrypoint", "--network", "--net"),
    *("--memory", "--cpus", "--pids-limit", "--security-opt", "--tmpfs", "--pull", "--platform"),
}
# These options are refused, because they would weaken the sandbox.
_WEAKENING = {
    *("--privileged", "--cap-add", "--device", "--device-cgroup-rule", "--gpus", "--volumes-from", "--group-add"),
    *("--pid", "--ipc", "--uts", "--userns", "--cgroupns", "--cgroup-parent", "--runtime", "--sysctl"),
    *("--publish", "--publish-all", "--add-host", "--link", "--oom-kill-disable", "--use-api-socket"),
}
_HARMLESS_VOLUME_OPTIONS = {"rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}
_ROOT_USER = re.compile(r"(root|\+?0+)(:.*)?")
# The values of --pull, and what each means here. "newer" is Podman's.
_PULL_POLICIES = {"missing": "missing", "always": "always", "newer": "always", "never": "never"}
_PLATFORM = re.compile(r"(?:linux/)?(?P<architecture>(?!linux|windows|darwin)[a-z0-9_]{1,20})(?P<variant>/v\d{1,2})?")
_ARCHITECTURE_ALIASES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386"}
_MEMORY_SIZE = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?) ?(?P<unit>[kmgt]?)i?b?")
_BYTES_PER_UNIT = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3, "t": 1024**4}


@dataclass
class DockerRun:
    """What a `docker run` line asks for."""

    # These four fields mean what they do in a spec.
    box: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    args: list[str] = field(default_factory=list)
    entrypoint: str | None = None
    user: str | None = None
    pull: str = "missing"
    # In the form "linux/arm64" or "linux/arm/v7".
    platform: str | None = None
    # The names given as `-e NAME`, whose values come from the caller's environment.
    passed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_docker(argv: Sequence[str]) -> bool:
    """Tell whether a command's program is docker or podman."""
    return program_name(argv[0]) in ("docker", "podman")


def long_name(option: str) -> str:
    """Return `--env` for `-e`, and so on. Any other word is returned as it is."""
    return _LONG_NAMES.get(option, option)


def read_docker_run(argv: Sequence[str]) -> DockerRun:
    """Read a `docker run` line. Raises InvalidSpecError for any other subcommand, or an option that boxd refuses."""
    words = _words_after_run(argv)
    run = DockerRun()
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        _read_option(run, word, words)

    if not words:
        raise InvalidSpecError("args: `docker run` is given no image.", "Add the image's name.")
    run.box["image"] = words[0]
    run.args = words[1:]
    return run


def _words_after_run(argv: Sequence[str]) -> list[str]:
    match argv[1:]:
        case ["run", *words] | ["container", "run", *words]:
            return words
    raise InvalidSpecError(
        f"args: `{' '.join(argv[:2])}` would need the engine itself, which no server is given.",
        "Only `docker run -i IMAGE` can be sandboxed.",
    )


def _read_option(run: DockerRun, word: str, following: list[str]) -> None:
    """Apply the option in `word` to `run`. A value that is in the next word is removed from `following`."""
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        has_value = bool(equals)
    else:
        option = long_name(word[:2])
        value = word[2:].removeprefix("=")
        has_value = bool(value)
        # In a group of flags such as `-it`, the other letters are options too, and are read next.
        if option in IGNORED_FLAGS and value and word[2] != "=":
            following.insert(0, f"-{value}")

    if option in _WEAKENING:
        raise _weakening_error(option)
    if option in IGNORED_FLAGS:
        return

    is_known = option in _APPLIED or option in IGNORED_VALUED
    if not is_known or not (has_value or following):
        advice = "Give each variable in `env` instead." if option == "--env-file" else "Remove it."
        raise InvalidSpecError(f"args: boxd makes the container itself, and cannot apply {option}.", advice)
    if not has_value:
        value = following.pop(0)

    _check_value(option, value)
    _apply_value(run, option, value)


def _check_value(option: str, value: str) -> None:
    """Refuse a value that would weaken the sandbox, or that a sandbox cannot provide."""
    match option:
        case "--network" | "--net" if value not in ("none", "bridge", "default"):
            raise _weakening_error(f"{option} {value}", "For a network, give boxd `--network on`.")
        case "--user" if _ROOT_USER.fullmatch(value):
            raise _weakening_error(f"--user {value}")
        case "--security-opt" if not re.fullmatch("no-new-privileges([:=]true)?", value):
            raise _weakening_error(f"--security-opt {value}")
        case "--tmpfs" if value.partition(":")[0].rstrip("/") != "/tmp":
            raise InvalidSpecError(f"args: boxd cannot apply --tmpfs {value}.", "Remove it. /tmp is scratch space.")


def _apply_value(run: DockerRun, option: str, value: str) -> None:
    match option:
        case "--env" if "=" in value:
            name, _, text = value.partition("=")
            run.env[name] = text
        case "--env":
            run.passed.append(value)
        case "--volume":
            run.box.setdefault("mounts", []).append(_parse_volume(value))
        case "--mount":
            run.box.setdefault("mounts", []).append(_parse_mount(value))
        case "--workdir":
            run.cwd = value
        case "--entrypoint":
            run.entrypoint = value
        case "--network" | "--net" if value == "none":
            run.box["network"] = "off"
        case "--user":
            run.user = value
            run.warnings.append(
                f"--user {value} is left out: a process runs as its mounts' owner, or as a user of its own."
            )
        case "--memory":
            run.box["memory_mb"] = _parse_megabytes(value)
        case "--cpus":
            run.box["cpus"] = value
        case "--pids-limit":
            run.box["pids_limit"] = value
        case "--pull":
            run.pull = _parse_pull_policy(value)
        case "--platform":
            run.platform = _parse_platform(value)


def _parse_pull_policy(text: str) -> str:
    if text not in _PULL_POLICIES:
        raise InvalidSpecError(f"args: --pull cannot be {text!r}.", "Write always, missing or never.")
    return _PULL_POLICIES[text]


def _parse_platform(text: str) -> str | None:
    """Return a platform as the engine spells it, or None if the text names no architecture."""
    if text.lower() in ("", "linux"):
        return None
    platform = _PLATFORM.fullmatch(text.lower())
    if not platform:
        raise InvalidSpecError(f"args: --platform {text!r} is not a platform of Linux.", "Write one like linux/amd64.")
    architecture = _ARCHITECTURE_ALIASES.get(platform["architecture"], platform["architecture"])
    return f"linux/{architecture}{platform['variant'] or ''}"


def _parse_megabytes(text: str) -> int:
    size = _MEMORY_SIZE.fullmatch(text.lower())
    if not size:
        raise InvalidSpecError(f"args: --memory {text} is not a size.", "Write one like 512m or 2g.")
    size_in_bytes = float(size["number"]) * _BYTES_PER_UNIT[size["unit"]]
    return math.ceil(size_in_bytes / _BYTES_PER_UNIT["m"])


def _parse_volume(text: str) -> dict[str, str]:
    """Read the value of `--volume`, SOURCE:TARGET[:OPTIONS], as a mount of a spec."""
    source, _, rest = text.partition(":")
    target, _, listed_options = rest.partition(":")
    options = {option for option in listed_options.split(",") if option}

    unknown = options - _HARMLESS_VOLUME_OPTIONS - {"ro"}
    if unknown:
        raise InvalidSpecError(
            f"args: boxd cannot apply {min(unknown)!r} in --volume {text}.", "Write HOST:TARGET[:ro]."
        )
    # A lone path asks the engine for an anonymous volume.
    if not target or not _is_host_path(source):
        raise _engine_volume_error(text)
    return {"source": source, "target": target, "mode": "ro" if "ro" in options else "rw"}


def _parse_mount(text: str) -> dict[str, str]:
    """Read the value of `--mount`, which is one CSV row of KEY=VALUE fields, as a mount of a spec."""
    fields = {}
    for part in next(csv.reader([text]), []):
        key, _, value = part.partition("=")
        fields[key.lower()] = value

    def take(*spellings: str) -> str | None:
        values = [fields.pop(key) for key in spellings if key in fields]
        return values[-1] if values else None

    mount_type = take("type")
    source = take("source", "src") or ""
    target = take("target", "destination", "dst") or ""
    read_only = take("readonly", "ro")
    take("consistency")  # It has no effect on Linux.

    if fields:
        raise InvalidSpecError(f"args: boxd cannot apply {min(fields)!r} in --mount {text}.", "Remove it.")
    if mount_type != "bind" or not _is_host_path(source):
        raise _engine_volume_error(text)
    is_read_only = read_only is not None and read_only.lower() not in ("false", "0")
    return {"source": source, "target": target, "mode": "ro" if is_read_only else "rw"}


def _is_host_path(source: str) -> bool:
    return source.startswith(("/", ".", "~"))


def _engine_volume_error(written: str) -> InvalidSpecError:
    return InvalidSpecError(
        f"args: {written} is one of the engine's own volumes, which the mount roots cannot vouch for.",
        "Mount a directory of the host's instead, like `-v /srv/data:/data`.",
    )


def _weakening_error(option: str, advice: str = "") -> InvalidSpecError:
    return InvalidSpecError(f"args: {option} would weaken the sandbox.", f"Remove it. {advice}".strip())
