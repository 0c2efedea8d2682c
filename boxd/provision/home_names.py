"""Decides which kept HOME is a server's. Free of I/O."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from boxd.commandline.command import Command, Ecosystem, npm_name
from boxd.commandline.forms import program_name
from boxd.model.installer_variables import CallersEnv
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan
from boxd.telemetry.logs import file_name

NAMED_RUN_PREFIX = "run-"
_UNNAMED_PREFIX = "unnamed-"
_INTERPRETER = re.compile(r"python3|node|[a-z]{0,2}sh")
_BEFORE_THE_CODE = re.compile(r"-m|-e|--eval|-[eil]*c|run")
_PYTHON_PACKAGE = re.compile(r"[\w.-]+(?=$|[\[=<>!~])")
_IMAGE_VERSION = re.compile(r"(:[\w.-]+)?(@[\w:]+)?$")


@dataclass(frozen=True)
class Origin:
    """Who asked for a server that is not saved, from which directory, and with which installers' variables."""

    # A token's name, or the user at the other end of the socket.
    caller: str
    directory: str | None
    env: CallersEnv = field(default_factory=CallersEnv)


@dataclass(frozen=True)
class HomeName:
    """What a kept HOME is found by, among those of one agent."""

    id: str
    # What people are told it belongs to. It holds no argument, since those may be keys.
    server: str
    # Editors' files give names like "db" to unrelated servers, so a HOME that a `--name` opens is claimed by the
    # first program and caller to use it. Any other gets a HOME of its own.
    claim: str | None = None
    # Set where the spec itself says `persist`. The name alone then opens the HOME, whoever has claimed it.
    overrides_claims: bool = False


def for_saved(name: str) -> HomeName:
    return HomeName(file_name(name), name)


def label_id(label: str) -> str:
    """The prefix keeps a label that happens to be a saved server's name from opening that server's data."""
    return NAMED_RUN_PREFIX + file_name(label)


def for_unsaved(label: str | None, spec: ServerSpec, plan: Plan, origin: Origin) -> HomeName:
    """`plan` must have been made without secrets, so that changing one does not change the HOME."""
    program = _program(plan)
    if label:
        claim = _digest(origin.caller, program)
        return HomeName(label_id(label), f"{label} (run with --name)", claim, overrides_claims=bool(spec.box.persist))
    directory = spec.cwd or spec.box.host_path or origin.directory
    arguments = plan.command.argv[1:] if plan.command else plan.args
    mounts = sorted(mount.source.written for mount in plan.session.mounts if mount.target != mount.source.written)
    identity = _digest(origin.caller, directory, program, arguments, mounts)
    place = f" in {directory}" if directory else ""
    executable = plan.command.argv[0] if plan.command else plan.session.image
    return HomeName(_UNNAMED_PREFIX + identity, f"{executable} (run{place})")


def is_of_an_unsaved_server(home_id: str) -> bool:
    return home_id.startswith((NAMED_RUN_PREFIX, _UNNAMED_PREFIX))


def _program(plan: Plan) -> list[str | None]:
    """What is run, without its version, since a server's data must survive an upgrade."""
    command = plan.command
    if command is None:
        return [_IMAGE_VERSION.sub("", plan.session.image or "", count=1), plan.entrypoint]
    project = plan.project.source.resolved if plan.project else None
    if command.tool:
        return [command.ecosystem, _package_name(command.tool, command.ecosystem), command.argv[0], project]
    if plan.project and plan.project.script:
        return [project, plan.project.script]
    return [project, command.argv[0], command.script, *_inline_code(command)]


def _inline_code(command: Command) -> Sequence[str]:
    """The words that say what an interpreter or a runner runs, as in `python3 -u -m notes` and `npm run notes`."""
    words = command.argv[1:]
    if not _INTERPRETER.fullmatch(program_name(command.argv[0])) or command.script_index:
        words = words[:2]
    return next((pair for pair in itertools.pairwise(words) if _BEFORE_THE_CODE.fullmatch(pair[0])), ())


def _package_name(tool: str, ecosystem: Ecosystem | None) -> str:
    """A package that is given by its address is known by all of it, since anyone can make one of the same name."""
    if ":" in tool:
        return tool
    if ecosystem == "node":
        return npm_name(tool)
    found = _PYTHON_PACKAGE.match(tool)
    return found[0] if found else tool


def _digest(*values: object) -> str:
    return file_name(json.dumps(values))
