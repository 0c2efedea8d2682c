"""Decides which kept HOME belongs to a server. This module does no I/O.

A saved server's HOME is found by the server's name. That of an unsaved server is found by its `--name` if it has one,
and otherwise by who runs which command in which directory.

The ids and the claims are stored. If what goes into them changed, even in its order, servers would lose their data.
"""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from boxd.commandline.command import Command, Ecosystem
from boxd.commandline.forms import program_name
from boxd.commandline.node_launchers import npm_name
from boxd.model.installer_variables import CallersEnv
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan
from boxd.telemetry.logs import file_name

# How the id of an unsaved server's HOME starts, with a `--name` and without one.
_LABELLED_PREFIX = "run-"
_UNNAMED_PREFIX = "unnamed-"

_INTERPRETER = re.compile(r"python3|node|[a-z]{0,2}sh")
# A word after which an interpreter or a runner is told what to run, as in `python3 -m`, `bash -lc` and `npm run`.
_WORD_BEFORE_CODE = re.compile(r"-m|-e|--eval|-[eil]*c|run")
# The name at the start of a requirement like "notes[cli]>=1".
_PYTHON_PACKAGE_NAME = re.compile(r"[\w.-]+(?=$|[\[=<>!~])")
# The tag and the digest at the end of an image's name.
_IMAGE_VERSION = re.compile(r"(:[\w.-]+)?(@[\w:]+)?$")


@dataclass(frozen=True)
class Origin:
    """Where the request for an unsaved server came from."""

    # A token's name, or the user at the other end of the socket.
    caller: str
    # The caller's working directory, if it is known.
    directory: str | None
    # The caller's variables for the installers.
    env: CallersEnv = field(default_factory=CallersEnv)


@dataclass(frozen=True)
class HomeName:
    """The name by which a kept HOME is found among those of one agent."""

    id: str
    # The server that it belongs to, as people are shown it. This holds no argument, since those may be keys.
    server: str
    # Editors' files give names like "db" to unrelated servers. So a HOME that a `--name` opens is claimed by the first
    # program and caller to use it, and this is a digest of those two. Any other gets a HOME of its own.
    claim: str | None = None
    # Whether the name alone opens the HOME, whoever has claimed it. That holds if the spec itself says `persist`.
    overrides_claims: bool = False


def for_saved(name: str) -> HomeName:
    """Return the name of a saved server's HOME."""
    return HomeName(id=file_name(name), server=name)


def for_unsaved(label: str | None, spec: ServerSpec, plan: Plan, origin: Origin) -> HomeName:
    """Return the name of an unsaved server's HOME. `label` is its `--name`, if it has one.

    `plan` must have been made without secrets, so that changing a secret does not change the HOME.
    """
    program = _program_identity(plan)
    if label:
        return HomeName(
            id=label_id(label),
            server=f"{label} (run with --name)",
            claim=_digest(origin.caller, program),
            overrides_claims=bool(spec.box.persist),
        )

    directory = spec.cwd or spec.box.host_path or origin.directory
    arguments = plan.command.argv[1:] if plan.command else plan.args
    identity = _digest(origin.caller, directory, program, arguments, _sources_of_moved_mounts(plan))

    executable = plan.command.argv[0] if plan.command else plan.session.image
    description = f"{executable} (run in {directory})" if directory else f"{executable} (run)"
    return HomeName(id=_UNNAMED_PREFIX + identity, server=description)


def label_id(label: str) -> str:
    """Return the id of the HOME that a `--name` opens.

    It has a prefix, so that a label which happens to be a saved server's name does not open that server's data.
    """
    return _LABELLED_PREFIX + file_name(label)


def is_of_an_unsaved_server(home_id: str) -> bool:
    """Tell whether the HOME with this id belongs to an unsaved server."""
    return home_id.startswith((_LABELLED_PREFIX, _UNNAMED_PREFIX))


def _sources_of_moved_mounts(plan: Plan) -> list[str]:
    """Return the host's paths that the sandbox sees at another path, and that the arguments therefore do not show."""
    moved = [mount for mount in plan.session.mounts if mount.target != mount.source.written]
    return sorted(mount.source.written for mount in moved)


def _program_identity(plan: Plan) -> list[str | None]:
    """Return the values that tell which program a plan runs. They have no version, so that data survives an upgrade."""
    command = plan.command
    if command is None:
        image = _IMAGE_VERSION.sub("", plan.session.image or "", count=1)
        return [image, plan.entrypoint]

    project = plan.project.source.resolved if plan.project else None
    if command.tool:
        package = _package_name(command.tool, command.ecosystem)
        return [command.ecosystem, package, command.argv[0], project]
    if plan.project and plan.project.script:
        return [project, plan.project.script]
    return [project, command.argv[0], command.script, *_words_that_name_the_code(command)]


def _words_that_name_the_code(command: Command) -> Sequence[str]:
    """Return the two words that say what is run, like `-m notes` or `run notes`. Return none if there are none."""
    arguments = command.argv[1:]

    # An interpreter's own options may come first, as in `python3 -u -m notes`. Any other program, and a script, may
    # have a later `-c` that means something else, so only the first two arguments count.
    is_interpreter = _INTERPRETER.fullmatch(program_name(command.argv[0]))
    if not is_interpreter or command.script_index:
        arguments = arguments[:2]

    for word, next_word in itertools.pairwise(arguments):
        if _WORD_BEFORE_CODE.fullmatch(word):
            return [word, next_word]
    return []


def _package_name(tool: str, ecosystem: Ecosystem | None) -> str:
    """Return a tool's package without its version."""
    # A package that is given by its address is known by all of it, since anyone can make one of the same name.
    if ":" in tool:
        return tool
    if ecosystem == "node":
        return npm_name(tool)
    name = _PYTHON_PACKAGE_NAME.match(tool)
    return name[0] if name else tool


def _digest(*values: object) -> str:
    return file_name(json.dumps(values))
