"""Makes a command that was written in some directory mean the same to the daemon, which has another."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from boxd.commandline.command import Command, parse_command
from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.commandline.forms import plain_line
from boxd.commandline.project_settings import VARIABLE_OF, find_settings, text_of
from boxd.model.raw import escape, split_mount

_EXPLICIT = re.compile(r"\.\.?(/.*)?", re.DOTALL)
_VOLUME_SOURCE = re.compile(r"(^|^-[it]*v=?|^--volume=|(?:^|[,=])(?:src|source)=)([.~][^:,]*)")


def anchor(
    spec: dict[str, Any],
    here: str | None,
    environment: Mapping[str, str] = os.environ,
    read: Callable[[str], str] = text_of,
) -> None:
    """Without `here`, relative paths stay as they are. `read` gives the text of a file that goes into the spec."""
    program = _at_home(spec["command"])
    is_a_file_here = here and "/" in program and os.path.isfile(os.path.join(here, program))
    line = plain_line([_join(here, program) if is_a_file_here else program, *spec["args"]])
    words, spec["env"] = line.argv, spec["env"] | line.env
    if is_docker(words):
        _anchor_docker_run(words, spec["env"], here, environment)
    elif here and not spec.get("cwd") and not spec["box"].get("host_path"):
        _anchor_code(words, here, has_image=bool(spec["box"].get("image")))
        command, mounts = parse_command(words), [path for path, _ in written_mounts(spec)]
        if _works_here(command, here, mounts):
            spec["cwd"] = here
        elif settings := find_settings(command, Path(here)):
            spec["env"][VARIABLE_OF[settings.name]] = escape(read(str(settings)))
        if not command.directory and command.argv[0] != "npm":
            for at in range(max(len(words) - len(command.argv) + 1, 1), len(words)):
                if words[at - 1] not in ("-m", "-c", "-e"):
                    words[at] = _anchor_data(words[at], here, mounts)
            spec["env"] = {name: _anchor_data(value, here, None) for name, value in spec["env"].items()}
    spec["command"], *spec["args"] = words if is_docker(words) else map(_at_home, words)
    spec["env"] = {name: _at_home(value) for name, value in spec["env"].items()}


def relative_word(spec: dict[str, Any]) -> str | None:
    """The first argument or variable that is written as a relative path, and that the spec gives no base."""
    words = [spec["command"], *spec["args"]]
    if is_docker(words) or spec.get("cwd") or spec["box"].get("host_path") or parse_command(words).directory:
        return None
    values = {word: re.sub(r"^-[\w-]+=", "", word) for word in words}
    values |= {f"env.{name}": value for name, value in spec["env"].items()}
    return next((shown for shown, value in values.items() if _EXPLICIT.fullmatch(value)), None)


def _anchor_code(words: list[str], here: str, *, has_image: bool) -> None:
    words[:] = map(_at_home, words)
    command = parse_command(words)
    places = [command.directory] if command.directory else [command.project, command.local_tool and command.tool]
    # With an image, a script that is not here may be the image's.
    if not command.directory and command.script and (os.path.exists(_join(here, command.script)) or not has_image):
        places.append(command.script + command.script_object)
    for place in filter(None, places):
        for at, word in enumerate(words):
            if word == place or (word.startswith("--") and word.partition("=")[2] == place):
                words[at] = word.removesuffix(place) + _join(here, place)
                break
    if "/" in words[0]:
        words[0] = _join(here, words[0])


def _works_here(command: Command, here: str, mounts: list[str]) -> bool:
    """Whether the sandbox will have this directory, as the project or in a mount, and should work in it."""
    if command.directory or command.local_tool or command.project not in (None, ".", here):
        return False
    if command.script and Path(command.script).is_relative_to(here):
        return os.path.dirname(command.script) == here
    module = command.argv[2].partition(".")[0] if command.argv[:2] == ("python3", "-m") and command.argv[2:] else ""
    has_module = module and any(os.path.exists(f"{here}/{name}") for name in (module, f"{module}.py", f"src/{module}"))
    is_uv_project = command.uv_run is not None and not command.script and os.path.exists(f"{here}/pyproject.toml")
    is_mounted = any(Path(here).is_relative_to(mount) for mount in mounts)
    return bool(command.argv[0] == "npm" or command.project == "." or has_module or is_uv_project or is_mounted)


def _anchor_data(word: str, here: str, mounts: list[str] | None) -> str:
    """A word like `stdio` or `owner/repo` may be no path at all. Without `mounts`, only ./ and ../ mark one."""
    option = found[0] if (found := re.match(r"-[\w-]+=", word)) else ""
    value = word.removeprefix(option)
    if not value or value.startswith(("/", "-", "~", "@")):
        return word
    path = _join(here, value)
    if _EXPLICIT.fullmatch(value) or path in (mounts or ()):
        return option + path
    is_mounted = any(Path(path).is_relative_to(mount) for mount in mounts or ())
    will_exist = os.path.exists(path) or (is_mounted and "/" in value and os.path.isdir(os.path.dirname(path)))
    return option + path if mounts is not None and re.search("[./]", value) and will_exist else word


def _anchor_docker_run(words: list[str], env: dict[str, str], here: str | None, environment: Mapping[str, str]) -> None:
    run = read_docker_run(words)
    for name in run.passed:
        if name not in env and name in environment:
            env[name] = escape(environment[name])
    for at in range(1, len(words) - len(run.args) - 1):
        if re.fullmatch("-[it]*v|--volume|--mount", words[at - 1]) or re.match(
            "-[it]*v.|--volume=|--mount=", words[at]
        ):
            words[at] = _VOLUME_SOURCE.sub(lambda found: found[1] + _join(here, _at_home(found[2])), words[at], count=1)


def written_mounts(spec: dict[str, Any]) -> list[tuple[str, str]]:
    """The path and the mode of each mount that is written as text, and so appears where the host has it."""
    listed = spec["box"].get("mounts")
    return [split_mount(mount) for mount in listed if isinstance(mount, str)] if isinstance(listed, list) else []


def _at_home(word: str) -> str:
    """A server would take ~ for the sandbox's HOME."""
    return re.sub(r"^(-[\w-]+=)?~(?=/|$)", lambda found: (found[1] or "") + os.path.expanduser("~"), word)


def _join(here: str | None, path: str) -> str:
    return os.path.normpath(os.path.join(here, path)) if here else path
