"""Reads what a spec runs: its command, its variables, and the options of a `docker run` line. No I/O."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from boxd.commandline.command import Command
from boxd.commandline.docker_run import DockerRun, is_docker, read_docker_run
from boxd.commandline.forms import Line, plain_line, shell_scripts
from boxd.commandline.parsing import parse_command
from boxd.commandline.project_settings import VARIABLE_OF
from boxd.errors import InvalidSpecError
from boxd.model.base import describe
from boxd.model.raw import secret_references, unescape
from boxd.model.server import BoxOptions, ServerSpec

_PLACEHOLDER = re.compile("secret[0-9a-f]{32}")


@dataclass(frozen=True)
class Invocation:
    """What a spec runs, with its secrets filled in."""

    # None if the server is an image's entry point.
    command: Command | None
    # What a `docker run` line says besides its `env` and `box`. For another line it has at most `args`.
    docker: DockerRun = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    # The text of an .npmrc or a uv.toml that came with the command, by the file's name.
    project_settings: Mapping[str, str] = field(repr=False)
    # The options that the spec and its `docker run` line ask for, before a profile fills in the rest.
    asked: BoxOptions
    has_secret_in_args: bool


def read_invocation(spec: ServerSpec, secrets: Mapping[str, str] | None) -> Invocation:
    """Take a spec's command line apart. Without `secrets`, the references to them stay as they are written."""
    line = _fill_in_secrets(spec, secrets)

    command = None
    if not spec.command:
        docker = DockerRun(args=line.argv)
    elif is_docker(line.argv):
        docker = read_docker_run(line.argv)
    else:
        command = parse_command(line.argv)
        if line.dlx_of:
            command = replace(command, manager=line.dlx_of)
        docker = DockerRun()

    env = line.env | docker.env
    project_settings = {}
    for file_name, variable in VARIABLE_OF.items():
        if variable in env:
            project_settings[file_name] = env.pop(variable)

    return Invocation(
        command=command,
        docker=replace(docker, env={}),
        env=env,
        project_settings=project_settings,
        asked=_merge_options(spec.box, docker, env),
        has_secret_in_args=any(secret_references(word) for word in spec.args),
    )


def _fill_in_secrets(spec: ServerSpec, secrets: Mapping[str, str] | None) -> Line:
    """Return the words and the variables that the server gets."""
    if secret_references(spec.command or ""):
        raise InvalidSpecError("command: a secret is filled in only in `env` and `args`.", "Move it there.")

    # A word may be a whole line that is still to be split. A secret must stay one word whatever it holds, so a random
    # placeholder stands for it until the line has been split.
    placeholders = {name: f"secret{uuid.uuid4().hex}" for name in spec.secret_names()}
    known = secrets or {}
    values = {placeholder: known.get(name, f"${{secret:{name}}}") for name, placeholder in placeholders.items()}

    def fill(word: str) -> str:
        return _PLACEHOLDER.sub(lambda found: values.get(found[0], found[0]), word)

    words = [unescape(word, placeholders) for word in spec.args]
    line = plain_line([spec.command, *words]) if spec.command else Line(words, {})
    if any(fill(script) != script for script in shell_scripts(line.argv)):
        raise InvalidSpecError(
            "args: a shell would read the secret in its script as code.",
            'Put the secret in `env`, and write "$NAME" in the script.',
        )

    env = {name: unescape(value, secrets) for name, value in spec.env.items()}
    env |= {name: fill(value) for name, value in line.env.items()}
    return Line([fill(word) for word in line.argv], env, line.dlx_of)


def _merge_options(box: BoxOptions, docker: DockerRun, env: Mapping[str, str]) -> BoxOptions:
    """Join the spec's options with those of its `docker run` line. The spec's win, and the mounts of both count."""
    if not docker.box:
        return box

    own = box.model_dump(exclude_none=True)
    mounts = [*docker.box.get("mounts", ()), *own.get("mounts", ())]
    try:
        # The names that the line gives with `-e` have not been checked yet.
        ServerSpec.model_validate({"command": "docker", "env": dict.fromkeys(env, "")})
        return BoxOptions.model_validate(docker.box | own | {"mounts": mounts or None})
    except ValidationError as error:
        raise InvalidSpecError(f"args: in the `docker run` line, {describe(error)}", "Correct that option.") from None
