"""Puts the preview of an install or an upgrade into words. An entry's own text never gets a line to itself."""

import shlex
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from boxd.cli import fixes, output
from boxd.cli.editor_files.grants import Grants, read_git_identity
from boxd.registry.proposals import Proposal

Json = dict[str, Any]

_MAX_DESCRIPTION_CHARS = 300
_WHERE_IT_IS = {
    "loopback": "on this machine",
    "private": "in a private network",
    "link-local": "at a link-local address, as a cloud's metadata service is",
    "reserved": "at a reserved address",
}


def show_lines(lines: Iterable[str]) -> None:
    for line in lines:
        output.result(f"  {output.visible_line(line)}")


def show_entry(preview: Json, heading: str) -> None:
    """Print which entry this is, which of its options is chosen, and the warnings about it."""
    entry = preview["entry"]
    output.result(output.visible_line(heading))
    lines = []
    if entry["description"]:
        lines.append(f'It says: "{entry["description"][:_MAX_DESCRIPTION_CHARS]}"')
    for number, option in enumerate(entry["options"], 1):
        described = " ".join(filter(None, (option["kind"], option["identifier"], option["version"])))
        lines.append(f"From: {described}" if number == preview["option"] else f"With --use {number}: {described}")
    show_lines(lines)
    for notice in preview["notices"]:
        output.warning(fixes.text_of(notice))


def grants_in(preview: Json) -> Grants:
    """Return the proposal of a preview that has its spec. That of a remote server is empty."""
    proposal = TypeAdapter(Proposal).validate_python(preview["proposal"] or {})
    git_identity = read_git_identity(proposal.git_identity) if proposal.git_identity else {}
    return Grants(preview["spec"], proposal, git_identity)


def show_spec(preview: Json) -> None:
    """Print what would run, or where the calls and the keys would go."""
    spec = preview["spec"]
    remote = preview["remote"]
    lines = []
    if spec.get("command"):
        lines.append(f"It runs {shlex.join([spec['command'], *spec['args']])}")
    elif spec["args"]:
        lines.append(f"Its arguments are {shlex.join(spec['args'])}")
    if spec["env"]:
        lines.append(f"It gets the variables {', '.join(spec['env'])}")
    if remote:
        headers = f", with the headers {', '.join(spec['headers'])}" if spec.get("headers") else ""
        lines.append(f"It is a remote server, which no sandbox holds. Your calls go to {remote['origin']}{headers}")
    lines += [f"It gets the new secret {name}, which `boxd secret set {name}` changes" for name in preview["secrets"]]
    show_lines(lines + preview["notes"])

    if remote and remote["kind"] in _WHERE_IT_IS:
        where = _WHERE_IT_IS[remote["kind"]]
        output.warning(f"{remote['origin']} is {where}. The daemon itself would connect there, as the entry says.")
    if remote and not remote["is_encrypted"]:
        output.warning(f"{remote['origin']} is plain HTTP, so your calls and keys are not encrypted.")
