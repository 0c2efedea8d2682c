"""Reads `docker run ...` as the spec that it stands for. The engine never sees the line itself."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.forms import program_name
from boxd.errors import InvalidSpecError

_SHORT = {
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
# Every session is made this way, or they make no difference to it.
_IGNORED_FLAGS = {"--interactive", "--tty", "--quiet", "--rm", "--init", "--read-only", "--no-healthcheck"}
_IGNORED_VALUED = {"--name", "--label", "--hostname", "--attach", "--pull", "--log-driver", "--cap-drop", "--platform"}
_APPLIED = {
    *("--env", "--volume", "--mount", "--user", "--workdir", "--entrypoint", "--network", "--net"),
    *("--memory", "--cpus", "--pids-limit", "--security-opt", "--tmpfs"),
}
_WEAKENING = {
    *("--privileged", "--cap-add", "--device", "--device-cgroup-rule", "--gpus", "--volumes-from", "--group-add"),
    *("--pid", "--ipc", "--uts", "--userns", "--cgroupns", "--cgroup-parent", "--runtime", "--sysctl"),
    *("--publish", "--publish-all", "--add-host", "--link", "--oom-kill-disable", "--use-api-socket"),
}
_HARMLESS_VOLUME_OPTIONS = {"rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}


@dataclass
class DockerRun:
    # As in a spec.
    box: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    args: list[str] = field(default_factory=list)
    entrypoint: str | None = None
    user: str | None = None
    # The variables of `-e NAME`, whose values come from the caller.
    passed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_docker(argv: Sequence[str]) -> bool:
    return program_name(argv[0]) in ("docker", "podman")


def read_docker_run(argv: Sequence[str]) -> DockerRun:
    words, run = list(argv[2:] if argv[1:2] == ["container"] else argv[1:]), DockerRun()
    if words[:1] != ["run"]:
        raise InvalidSpecError(
            f"args: `{' '.join(argv[:2])}` would need the engine itself, which no server is given.",
            "Only `docker run -i IMAGE` can be sandboxed.",
        )
    words.pop(0)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if word.startswith("--"):
            option, equals, value = word.partition("=")
        else:
            option, value = _SHORT.get(word[:2], word[:2]), word[2:].removeprefix("=")
            equals = value
            if option in _IGNORED_FLAGS and value and word[2] != "=":  # -it
                words.insert(0, f"-{value}")
        if option in _WEAKENING:
            raise _weakens(option)
        if option in _APPLIED | _IGNORED_VALUED and (equals or words):
            _apply(run, option, value if equals else words.pop(0))
        elif option not in _IGNORED_FLAGS:
            advice = "Give each variable in `env` instead." if option == "--env-file" else "Remove it."
            raise InvalidSpecError(f"args: boxd makes the container itself, and cannot apply {option}.", advice)
    if not words:
        raise InvalidSpecError("args: `docker run` is given no image.", "Add the image's name.")
    run.box["image"], *run.args = words
    return run


def _apply(run: DockerRun, option: str, value: str) -> None:
    match option:
        case "--env" if "=" in value:
            name, _, run.env[name] = value.partition("=")
        case "--env":
            run.passed.append(value)
        case "--volume" | "--mount":
            run.box.setdefault("mounts", []).append((_volume if option == "--volume" else _mount)(value))
        case "--workdir":
            run.cwd = value
        case "--entrypoint":
            run.entrypoint = value
        case "--network" | "--net" if value == "none":
            run.box["network"] = "off"
        case "--network" | "--net" if value not in ("bridge", "default"):
            raise _weakens(f"{option} {value}", "For a network, give boxd `--network on`.")
        case "--user" if re.fullmatch(r"(root|\+?0+)(:.*)?", value):
            raise _weakens(f"--user {value}")
        case "--tmpfs" if value.partition(":")[0].rstrip("/") != "/tmp":
            raise InvalidSpecError(f"args: boxd cannot apply --tmpfs {value}.", "Remove it. /tmp is scratch space.")
        case "--user":
            run.user = value
            run.warnings.append(
                f"--user {value} is left out: a process runs as its mounts' owner, or as a user of its own."
            )
        case "--security-opt" if not re.fullmatch("no-new-privileges([:=]true)?", value):
            raise _weakens(f"--security-opt {value}")
        case "--memory":
            if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?", value.lower())):
                raise InvalidSpecError(f"args: --memory {value} is not a size.", "Write one like 512m or 2g.")
            run.box["memory_mb"] = math.ceil(float(size[1]) * 1024 ** (["", "k", "m", "g", "t"].index(size[2]) - 2))
        case "--cpus" | "--pids-limit":
            run.box[option[2:].replace("-", "_")] = value


def _volume(text: str) -> dict[str, str]:
    source, target, options = (*text.split(":", 2), "", "")[:3]
    given = set(filter(None, options.split(",")))
    if unknown := given - _HARMLESS_VOLUME_OPTIONS - {"ro"}:
        raise InvalidSpecError(
            f"args: boxd cannot apply {min(unknown)!r} in --volume {text}.", "Write HOST:TARGET[:ro]."
        )
    return _bind(source if target else "", target, read_only="ro" in given, written=text)


def _mount(text: str) -> dict[str, str]:
    fields = {key.lower(): value for key, _, value in (part.partition("=") for part in next(csv.reader([text]), []))}

    def take(*names: str) -> str | None:
        found = [fields.pop(name) for name in names if name in fields]
        return found[-1] if found else None

    kind, source, target = take("type"), take("source", "src"), take("target", "destination", "dst")
    read_only, _ = take("readonly", "ro"), take("consistency")
    if fields:
        raise InvalidSpecError(f"args: boxd cannot apply {min(fields)!r} in --mount {text}.", "Remove it.")
    is_read_only = read_only is not None and read_only.lower() not in ("false", "0")
    return _bind(source or "" if kind == "bind" else "", target or "", read_only=is_read_only, written=text)


def _bind(source: str, target: str, *, read_only: bool, written: str) -> dict[str, str]:
    if not source.startswith(("/", ".", "~")):
        raise InvalidSpecError(
            f"args: {written} is one of the engine's own volumes, which the mount roots cannot vouch for.",
            "Mount a directory of the host's instead, like `-v /srv/data:/data`.",
        )
    return {"source": source, "target": target, "mode": "ro" if read_only else "rw"}


def _weakens(option: str, advice: str = "") -> InvalidSpecError:
    return InvalidSpecError(f"args: {option} would weaken the sandbox.", f"Remove it. {advice}".strip())
