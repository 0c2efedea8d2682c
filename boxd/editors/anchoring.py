"""Gives an entry's relative paths the base that its client would."""

from functools import partial
from typing import Any

from boxd.commandline.absolute_paths import anchor, relative_word
from boxd.commandline.command import parse_command
from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.diagnostics import NameWorkspace
from boxd.editors.entry import Reading
from boxd.errors import InvalidSpecError
from boxd.model.raw import secret_references


def anchored(reading: Reading) -> dict[str, Any]:
    """The spec that `boxd run` would make of the entry's command, in the directory where its client would start it."""
    spec, variables = reading.spec, reading.variables
    if not spec.get("command"):
        return spec
    written = set(spec["env"])
    anchor(spec, reading.directory, variables.environment, partial(variables.read_file, for_the_installer=True))
    # That splits a whole line into `args` and `env`, and its quotes may have hidden a reference until now.
    for value in (*spec["args"], *spec["env"].values()):
        for name in filter(None, secret_references(value)):
            variables.confirm_secret(f"${{secret:{name}}}")
    if reading.directory is None and (word := relative_word(spec)):
        raise InvalidSpecError(f"{word} is relative to the folder that is open.", fixes=[NameWorkspace()])
    words = [spec["command"], *spec["args"]]
    if is_docker(words):
        variables.taken += [name for name in read_docker_run(words).passed if name in spec["env"].keys() - written]
    elif reading.has_cwd and (variables.entry.is_spec or not parse_command(words).tool):
        spec["cwd"] = reading.directory
    elif reading.has_cwd:  # A package from an index has no use for it as a project, and it may be a whole HOME.
        reading.notes.append(f"It is not given its cwd. If it works there, add --mount {reading.directory}.")
    return spec
