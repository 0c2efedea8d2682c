"""Makes the relative paths in a command absolute, since the daemon has another working directory than its user.

Throughout, `here` is the directory in which the command was written. `boxd run` uses this module, so it must not import
pydantic.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from boxd.commandline.command import Command
from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.commandline.forms import plain_line
from boxd.commandline.parsing import parse_command
from boxd.commandline.project_settings import VARIABLE_OF, find_settings, read_settings_file
from boxd.model.raw import escape, split_mount

# A word that is surely a relative path: `.`, `..`, or one that starts with `./` or `../`.
_EXPLICIT_RELATIVE_PATH = re.compile(r"\.\.?(/.*)?", re.DOTALL)
# The `--option=` in front of a value.
_OPTION_PREFIX = re.compile(r"^-[\w-]+=")
_LEADING_TILDE = re.compile(r"^(?P<option>-[\w-]+=)?~(?=/|$)")
# What follows one of these is a module or a piece of code, and never a path.
_CODE_OPTIONS = ("-m", "-c", "-e")

# The options of `docker run` that name a host path, with the value in the next word or in the same word.
_MOUNT_OPTION = re.compile("-[it]*v|--volume|--mount")
_MOUNT_OPTION_WITH_VALUE = re.compile("-[it]*v.|--volume=|--mount=")
_RELATIVE_MOUNT_SOURCE = re.compile(
    r"(?P<before>^|^-[it]*v=?|^--volume=|(?:^|[,=])(?:src|source)=)(?P<path>[.~][^:,]*)"
)


def make_paths_absolute(
    spec: dict[str, Any],
    here: str | None,
    environment: Mapping[str, str] = os.environ,
    read: Callable[[str], str] = read_settings_file,
) -> None:
    """Change a spec in place, so that it means to the daemon what it means in the directory `here`.

    Without `here`, relative paths stay as they are. `environment` has the values for `docker run -e NAME`, and `read`
    returns the text of a settings file that goes into the spec.
    """
    program = _expand_home(spec["command"])
    if here and "/" in program and not spec["box"].get("bundle") and os.path.isfile(os.path.join(here, program)):
        program = _join(here, program)
    line = plain_line([program, *spec["args"]])
    words = line.argv
    spec["env"] = spec["env"] | line.env

    if is_docker(words):
        _anchor_docker_run(words, spec["env"], here, environment)
    elif here and not _has_own_directory(spec):
        _anchor_local_command(words, spec, here, read)

    if not is_docker(words):
        _add_settings_of_mounted_cwd(words, spec, read)
        words = [_expand_home(word) for word in words]
    spec["command"] = words[0]
    spec["args"] = words[1:]
    spec["env"] = {name: _expand_home(value) for name, value in spec["env"].items()}


def find_relative_path(spec: dict[str, Any]) -> str | None:
    """Find a relative path that the spec gives no directory for. Return the argument, or `env.NAME` for a variable."""
    words: list[str] = [spec["command"], *spec["args"]]
    if is_docker(words) or _has_own_directory(spec) or parse_command(words).directory:
        return None

    for word in words:
        if _EXPLICIT_RELATIVE_PATH.fullmatch(_OPTION_PREFIX.sub("", word)):
            return word
    for name, value in spec["env"].items():
        if _EXPLICIT_RELATIVE_PATH.fullmatch(value):
            return f"env.{name}"
    return None


def written_mounts(spec: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the path and the mode of each mount that is written as text. Such a mount keeps its host path."""
    mounts = spec["box"].get("mounts")
    if not isinstance(mounts, list):
        return []
    return [split_mount(mount) for mount in mounts if isinstance(mount, str)]


def _has_own_directory(spec: dict[str, Any]) -> bool:
    return bool(spec.get("cwd") or spec["box"].get("host_path") or spec["box"].get("bundle"))


def _anchor_local_command(words: list[str], spec: dict[str, Any], here: str, read: Callable[[str], str]) -> None:
    """Change `words`, and the spec's `cwd` and `env`, for any command but `docker run`."""
    _anchor_code(words, here, has_image=bool(spec["box"].get("image")))
    command = parse_command(words)
    mounts = [path for path, _ in written_mounts(spec)]

    if _should_work_here(command, here, mounts):
        spec["cwd"] = here
    else:
        settings = find_settings(command, Path(here))
        if settings:
            spec["env"][VARIABLE_OF[settings.name]] = escape(read(str(settings)))

    # These commands work in their project, so that is where their relative paths start.
    if command.directory or _runs_a_package_script(command):
        return

    # The server's own arguments are the last words of the line, after those of any launcher.
    first_argument = max(len(words) - len(command.argv) + 1, 1)
    for index in range(first_argument, len(words)):
        if words[index - 1] not in _CODE_OPTIONS:
            words[index] = _anchor_data(words[index], here, mounts)
    spec["env"] = {name: _anchor_data(value, here, None) for name, value in spec["env"].items()}


def _add_settings_of_mounted_cwd(words: list[str], spec: dict[str, Any], read: Callable[[str], str]) -> None:
    """A folder that is only mounted is no project, so the installer would miss the registry that it names."""
    cwd = spec.get("cwd")
    mounts = [path for path, _ in written_mounts(spec)]
    if not isinstance(cwd, str) or spec["box"].get("host_path") or not _is_mounted(cwd, mounts):
        return
    command = parse_command(words)
    settings = find_settings(command, Path(cwd)) if command.tool else None
    if settings and VARIABLE_OF[settings.name] not in spec["env"]:
        spec["env"][VARIABLE_OF[settings.name]] = escape(read(str(settings)))


def _anchor_code(words: list[str], here: str, *, has_image: bool) -> None:
    """Make absolute, in place, the words that say where the server's code is."""
    words[:] = [_expand_home(word) for word in words]
    for path in _code_paths(parse_command(words), here, has_image=has_image):
        for index, word in enumerate(words):
            is_after_an_equals_sign = word.startswith("-") and word.partition("=")[2] == path
            is_joined_to_a_letter = re.fullmatch("-[A-Za-z]", word[:2]) and word[2:] == path
            if word == path or is_after_an_equals_sign or is_joined_to_a_letter:
                words[index] = word.removesuffix(path) + _join(here, path)
                break

    if "/" in words[0]:
        words[0] = _join(here, words[0])


def _code_paths(command: Command, here: str, *, has_image: bool) -> list[str]:
    """Return the paths of the command's code that start at `here`, as they are written."""
    if command.directory:  # Every other path starts at this one.
        return [command.directory]

    paths = []
    if command.project:
        paths.append(command.project)
    if command.tool and command.local_tool:
        paths.append(command.tool)
    # With an image, a script that is not here may be the image's.
    if command.script and (not has_image or os.path.exists(_join(here, command.script))):
        paths.append(command.script + command.script_object)
    # A path may be both the project and an option's value, and each word is changed once.
    paths += [path for path in command.paths_in_options if path != command.project or command.uv_run is not None]
    return paths


def _should_work_here(command: Command, here: str, mounts: list[str]) -> bool:
    """Tell whether the sandbox will have this directory, as the project or in a mount, and should work in it."""
    if command.directory or command.local_tool or command.project not in (None, ".", here):
        return False
    if command.script and Path(command.script).is_relative_to(here):
        return os.path.dirname(command.script) == here
    if _runs_a_package_script(command) or command.project == "." or _runs_module_from(command, here):
        return True

    is_uv_project = command.uv_run is not None and not command.script and os.path.exists(f"{here}/pyproject.toml")
    return is_uv_project or _is_mounted(here, mounts)


def _runs_a_package_script(command: Command) -> bool:
    return command.argv[0] in ("npm", "pnpm", "yarn") or command.argv[:2] == ("node", "--run")


def _runs_module_from(command: Command, here: str) -> bool:
    """Tell whether the command is `python -m MODULE`, with the module's code in this directory."""
    if command.argv[:2] != ("python3", "-m") or len(command.argv) < 3:
        return False
    package = command.argv[2].partition(".")[0]
    if not package:
        return False
    return any(os.path.exists(f"{here}/{name}") for name in (package, f"{package}.py", f"src/{package}"))


def _is_mounted(path: str, mounts: list[str]) -> bool:
    return any(Path(path).is_relative_to(mount) for mount in mounts)


def _anchor_data(word: str, here: str, mounts: list[str] | None) -> str:
    """Return an argument or a variable's value, made absolute if it is a relative path.

    A word like `stdio` or `owner/repo` may be no path at all, so the disk and the mounts are consulted. If `mounts` is
    None, only a leading `./` or `../` marks a path.
    """
    value = _OPTION_PREFIX.sub("", word)
    if not value or value.startswith(("/", "-", "~", "@")):
        return word

    path = _join(here, value)
    if _EXPLICIT_RELATIVE_PATH.fullmatch(value) or (mounts is not None and _seems_a_path(value, path, mounts)):
        return word.removesuffix(value) + path
    return word


def _seems_a_path(written: str, absolute: str, mounts: list[str]) -> bool:
    if absolute in mounts:
        return True
    if "." not in written and "/" not in written:
        return False

    # The file need not exist yet, if the server can create it in a mounted directory.
    can_be_created = "/" in written and _is_mounted(absolute, mounts) and os.path.isdir(os.path.dirname(absolute))
    return can_be_created or os.path.exists(absolute)


def _anchor_docker_run(words: list[str], env: dict[str, str], here: str | None, environment: Mapping[str, str]) -> None:
    """Add the variables of `-e NAME` to `env`, and make the sources of the mounts in `words` absolute."""
    run = read_docker_run(words)
    for name in run.passed:
        if name not in env and name in environment:
            env[name] = escape(environment[name])

    def absolute_source(found: re.Match[str]) -> str:
        return found["before"] + _join(here, _expand_home(found["path"]))

    image_index = len(words) - len(run.args) - 1
    for index in range(1, image_index):
        if _MOUNT_OPTION.fullmatch(words[index - 1]) or _MOUNT_OPTION_WITH_VALUE.match(words[index]):
            words[index] = _RELATIVE_MOUNT_SOURCE.sub(absolute_source, words[index], count=1)


def _expand_home(word: str) -> str:
    """Replace a leading `~` with the user's home directory, since a server would take it for the sandbox's HOME."""
    found = _LEADING_TILDE.match(word)
    if not found:
        return word
    option = found["option"] or ""
    return option + os.path.expanduser("~") + word[found.end() :]


def _join(here: str | None, path: str) -> str:
    return os.path.normpath(os.path.join(here, path)) if here else path
