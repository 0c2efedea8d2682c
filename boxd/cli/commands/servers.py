"""The commands that change saved servers: `add`, `edit`, `rm`, `enable`, `disable` and `restart`."""

import asyncio
import os
import shlex
from collections.abc import Collection
from typing import Annotated, Any

from typer import Argument, Option

from boxd.cli import fixes, output
from boxd.cli.commands.editors import LookUp
from boxd.cli.connection import ask, save_server
from boxd.cli.editor_files.grants import find_grants
from boxd.cli.editor_files.lookup import Lookups
from boxd.cli.options import ServerOptions
from boxd.cli.parameters import ServerCommand, ServerName, with_server_options
from boxd.cli.refusals import SaveCommand
from boxd.client import Box, BoxError
from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.diagnostics import NoticeCode
from boxd.editors.sandbox_rules import SandboxRules
from boxd.errors import BoxdError, InvalidSpecError
from boxd.model.profile import NETWORKS
from boxd.model.raw import split_mount
from boxd.model.server import BoxOptions, ServerSpec

ToolNames = Annotated[list[str] | None, Argument(metavar="[TOOL]...", help="By the server's own names for them.")]


@with_server_options
def add(name: ServerName, command: ServerCommand = None, lookup: LookUp = True, *, options: ServerOptions) -> None:
    """Save a server, and say what else it seems to need."""
    spec = options.to_spec(command)
    if command:
        make_paths_absolute(spec, os.getcwd())
    with SaveCommand("add", name, options, command or ()).wording_refusals():
        saved = save_server(name, spec, only_new=True)
    _report_saved(saved, spec["env"], _advice_for_new_server(saved, spec, lookup=lookup))


@with_server_options
def edit(
    name: ServerName,
    command: ServerCommand = None,
    unset: Annotated[list[str] | None, Option(metavar="KEY", help="Remove a key, like network or env.NAME.")] = None,
    *,
    options: ServerOptions,
) -> None:
    """Change a saved server. --mount, --network HOST and other lists add to what it has.

    Running calls finish, unless the edit takes something from the server or changes a key.
    """
    stored = asyncio.run(Box().get(name))
    patch = options.to_spec(command)
    if command:
        # If the server has a directory of its own, a relative path starts there and not here.
        has_directory = stored["box"].get("host_path") or stored.get("cwd")
        make_paths_absolute(patch, None if has_directory else os.getcwd())

    unset_keys = [key.removeprefix("box.") for key in unset or ()]
    _extend_stored_lists(patch, stored, options, unset_keys)
    for key in unset_keys:
        _unset(patch, stored, key)
    with SaveCommand("edit", name, options, command or (), unset or ()).wording_refusals():
        saved = asyncio.run(Box().patch(name, patch))
    _report_saved(saved, patch["env"])

    for key in NETWORKS:
        if key in unset_keys and patch["box"][key] is None:
            output.note(f"Its {key} is now its profile's, which may be `on`. For none, set it to `deny`.")


def rm(name: ServerName) -> None:
    """Remove a server, and stop its processes."""
    own_secrets = [secret for secret in ask("GET", "/v1/secrets")["secrets"] if secret["servers"] == [name]]
    asyncio.run(Box().remove(name))
    output.note(f"Removed {name}. If it kept a HOME, that stays on disk until `boxd gc`.")
    for secret in own_secrets:
        if secret["source"] == "stored":
            output.note(f"No saved server uses {secret['name']} now. It stays until `boxd secret rm {secret['name']}`.")


def enable(name: ServerName, tools: ToolNames = None) -> None:
    """Let clients use a server, or those of its tools."""
    patch: dict[str, Any] = {}
    if tools:
        stored = asyncio.run(Box().get(name))
        still_disabled = [tool for tool in stored.get("disabled_tools", ()) if tool not in tools]
        patch["disabled_tools"] = still_disabled or None
        if "enabled_tools" in stored:
            patch["enabled_tools"] = _merge(stored["enabled_tools"], tools)
    else:
        patch["enabled"] = True

    asyncio.run(Box().patch(name, patch))
    output.note(f"Enabled {_describe_selection(name, tools)}.")


def disable(name: ServerName, tools: ToolNames = None) -> None:
    """Hide a server, or those of its tools, and refuse calls on every route. Hiding a server stops its processes."""
    patch: dict[str, Any] = {}
    if tools:
        stored = asyncio.run(Box().get(name))
        patch["disabled_tools"] = _merge(stored.get("disabled_tools", []), tools)
    else:
        patch["enabled"] = False

    server = asyncio.run(Box().patch(name, patch))
    for notice in server["status"].get("notices", ()):
        output.warning(fixes.text_of(notice))
    output.note(f"Disabled {_describe_selection(name, tools)}.")


def restart(name: ServerName) -> None:
    """Stop a server's processes, and drop its cached lists. The next use starts a new one."""
    stopped = asyncio.run(Box().restart(name))
    output.note(f"Processes of {name} stopped: {stopped}.")


def _extend_stored_lists(
    patch: dict[str, Any], stored: dict[str, Any], options: ServerOptions, unset_keys: Collection[str]
) -> None:
    """Put the stored entries before those of each list in the patch, since a merge patch replaces a list whole.

    A list that is also named by --unset starts afresh.
    """
    box = patch["box"]
    stored_box = stored["box"]
    if options.constraint and "constraints" not in unset_keys:
        box["constraints"] = _merge(stored_box.get("constraints", []), box["constraints"])
    if options.package and "packages" not in unset_keys:
        box["packages"] = _merge(stored_box.get("packages", []), box["packages"])
    if options.port and "ports" not in unset_keys:
        box["ports"] = sorted({*stored_box.get("ports", ()), *box["ports"]})
    if options.disable_tool and "disabled_tools" not in unset_keys:
        patch["disabled_tools"] = _merge(stored.get("disabled_tools", []), options.disable_tool)
    if options.oauth_scope and not {"oauth", "oauth.scopes"} & set(unset_keys):
        patch["oauth"]["scopes"] = _merge(stored.get("oauth", {}).get("scopes", []), patch["oauth"]["scopes"])

    for key in NETWORKS:
        are_both_lists = isinstance(box.get(key), list) and isinstance(stored_box.get(key), list)
        if are_both_lists and key not in unset_keys:
            box[key] = stored_box[key] + box[key]

    if options.mount and "mounts" not in unset_keys:
        given_again = {split_mount(mount)[0] for mount in box["mounts"]}
        kept = [mount for mount in stored_box.get("mounts", []) if mount["source"] not in given_again]
        box["mounts"] = kept + box["mounts"]


def _unset(patch: dict[str, Any], stored: dict[str, Any], key: str) -> None:
    """Have the patch remove a key, unless it gives that key a new value."""
    table, _, name = key.partition(".")
    if table in ("env", "headers", "oauth") and name in stored.get(table, ()):
        patch.setdefault(table, {}).setdefault(name, None)
    elif key == "oauth" and patch.get("oauth"):
        patch["oauth"] = dict.fromkeys(stored.get("oauth", ())) | patch["oauth"]
    elif key in BoxOptions.model_fields:
        patch["box"].setdefault(key, None)
    elif key in ServerSpec.model_fields and key not in ("env", "box"):
        patch.setdefault(key, None)
    else:
        raise InvalidSpecError(
            f"--unset: {key!r} is not a key that can be removed.", "Name one like network, cwd or env.NAME."
        )


def _merge(first: list[str], second: list[str]) -> list[str]:
    """Return the entries of both lists in order, each only once."""
    return list(dict.fromkeys(first + second))


def _advice_for_new_server(server: dict[str, Any], spec: dict[str, Any], *, lookup: bool) -> list[str]:
    """Say what the server seems to need beyond what its warnings say, and give one command that grants it all."""
    if spec.get("url"):
        return []
    try:
        grants = find_grants(server["name"], spec, SandboxRules(), Lookups() if lookup else None)
        if not grants.proposal.needs_lookup:
            # A server that is known to work on a folder is most likely meant for the one that it is added in.
            grants = find_grants(server["name"], spec, SandboxRules(), folder=os.getcwd(), belongs_to_folder=True)
    except (BoxdError, BoxError, OSError):
        return []  # The server is saved, and this is only advice.

    proposal = grants.proposal
    warned_of = {notice["code"] for notice in server["status"]["notices"]} - {NoticeCode.NEEDS_SOFTWARE}
    lacks_hosts = proposal.hosts and proposal.should_deny_network and NoticeCode.NEEDS_NETWORK not in warned_of
    if proposal.software or proposal.cwd or proposal.ports or lacks_hosts:
        needs = [f"It needs to {phrase}." for phrase in grants.describe_needed()]
        return [*needs, *proposal.notes, f"To grant that, run `{grants.shell_command(server['name'])}`."]
    # The notes on paths would repeat the warnings, or speak of grants that are not shown.
    return [] if grants.options() or warned_of else proposal.notes


def _report_saved(server: dict[str, Any], env: dict[str, str], advice: Collection[str] = ()) -> None:
    # A server that was saved without a plan has no warnings.
    for notice in server["status"].get("notices", ()):
        # The advice names the same software, and knows the profile's locks as well.
        if not (advice and notice["code"] == NoticeCode.NEEDS_SOFTWARE):
            output.warning(fixes.text_of(notice, env))
    for line in advice:
        output.note(line)
    output.note(f"Saved {server['name']}. Try it with `boxd test {shlex.quote(server['name'])}`.")


def _describe_selection(name: str, tools: list[str] | None) -> str:
    return f"{', '.join(tools)} of {name}" if tools else name
