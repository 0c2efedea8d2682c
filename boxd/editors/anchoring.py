"""Makes the relative paths of a client's entry absolute, starting from where the client would start the server."""

from functools import partial
from typing import Any

from boxd.commandline.absolute_paths import find_relative_path, make_paths_absolute
from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.commandline.parsing import parse_command
from boxd.diagnostics import NameWorkspace
from boxd.editors.entry import Reading
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.raw import secret_references


def spec_with_absolute_paths(reading: Reading) -> dict[str, Any]:
    """Return the spec that `boxd run` would make of the entry's command, in the directory where its client starts it.

    This changes `reading.spec` in place.
    """
    spec = reading.spec
    if not spec.get("command"):
        return spec

    variables = reading.variables
    names_before = set(spec["env"])
    make_paths_absolute(
        spec, reading.directory, variables.environment, partial(variables.read_file, for_the_installer=True)
    )
    _confirm_secrets(spec, variables)
    if reading.directory is None:
        _refuse_relative_paths(spec)

    words = [spec["command"], *spec["args"]]
    if is_docker(words):
        # For `-e NAME`, the value has just been taken from the user's environment.
        added_names = spec["env"].keys() - names_before
        variables.taken += [name for name in read_docker_run(words).passed if name in added_names]
    elif reading.has_cwd and (variables.entry.is_spec or not parse_command(words).tool):
        # A package from an index has no use for the directory as a project. A proposal may give it that as a mount.
        spec["cwd"] = reading.directory
    return spec


def _confirm_secrets(spec: dict[str, Any], variables: Variables) -> None:
    """Ask about every stored secret that the spec refers to.

    A whole line has by now been split into `args` and `env`, and its quotes may have hidden a reference before that.
    """
    for value in (*spec["args"], *spec["env"].values()):
        for name in secret_references(value):
            if name:
                variables.confirm_secret(f"${{secret:{name}}}")


def _refuse_relative_paths(spec: dict[str, Any]) -> None:
    word = find_relative_path(spec)
    if word:
        raise InvalidSpecError(f"{word} is relative to the folder that is open.", fixes=[NameWorkspace()])
