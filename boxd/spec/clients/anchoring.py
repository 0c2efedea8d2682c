"""Gives an entry's relative paths the base that its client would."""

import os
from collections.abc import Mapping
from typing import Any

from boxd.errors import InvalidSpecError
from boxd.spec.clients.entry import Reading
from boxd.spec.command import parse_command
from boxd.spec.docker_run import is_docker, read_docker_run
from boxd.spec.here import anchor, relative_word


def anchored(reading: Reading, environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The spec that `boxd run` would make of the entry's command, in the directory where its client would start it."""
    spec = reading.spec
    if not spec.get("command"):
        return spec
    written = set(spec["env"])
    anchor(spec, reading.directory, environment)
    if reading.directory is None and (word := relative_word(spec)):
        raise InvalidSpecError(
            f"{word} is relative to the folder that is open.", "Pass --workspace DIR, or write the whole path."
        )
    words = [spec["command"], *spec["args"]]
    if is_docker(words):
        reading.taken += [name for name in read_docker_run(words).passed if name in spec["env"].keys() - written]
    elif reading.has_cwd and not parse_command(words).tool:
        spec["cwd"] = reading.directory
    elif reading.has_cwd:  # A package from an index has no use for it as a project, and it may be a whole HOME.
        reading.notes.append(f"It is not given its cwd. If it works there, add --mount {reading.directory}.")
    return spec
