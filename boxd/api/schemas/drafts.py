"""The shapes of the replies about specs that are not saved yet: trials, outlines and previews."""

from typing import Annotated, Any, NotRequired

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.api.schemas.catalog import DiscoveryJson
from boxd.api.schemas.diagnostics import (
    DoneEventJson,
    ErrorEventJson,
    ErrorJson,
    ProgressEventJson,
    RefusalJson,
    WarningEventJson,
)
from boxd.api.schemas.servers import SandboxJson, SpecJson


class TrialDoneEventJson(DoneEventJson, DiscoveryJson):
    """The server has started and has listed what it offers. This is the last event."""

    refused: Annotated[list[RefusalJson], about("The hosts that its gate refused.")]


class TrialErrorEventJson(ErrorEventJson):
    """The server does not work. This is the last event."""

    refused: NotRequired[Annotated[list[RefusalJson], about("The hosts that its gate refused, if it got that far.")]]


TrialEventJson = ProgressEventJson | WarningEventJson | TrialDoneEventJson | TrialErrorEventJson


class OutlineReply(SpecJson):
    """A server's spec, in which its keys are hidden and each `${secret:NAME}` is shown."""

    name: Annotated[str, about("The server's name.")]


class RemoteOfferJson(TypedDict):
    """The remote server that could be saved in place of an entry that runs mcp-remote."""

    spec: Annotated[dict[str, Any] | None, about("The body with which to save it, or null if it has an `obstacle`.")]
    obstacle: Annotated[str | None, about("Why no remote server would do the same, if none would.")]
    notes: Annotated[list[str], about("What would be different.")]


class PastedEntryJson(TypedDict):
    """One entry of an editor's config, and what the policy would make of it."""

    name: Annotated[str, about("The entry's name.")]
    exists: Annotated[bool, about("Whether a saved server has that name.")]
    spec: Annotated[
        dict[str, Any] | None,
        about("The body with which to save it, or null if it cannot be read or must not be saved."),
    ]
    variables: Annotated[list[str], about("The variables and inputs that it names.")]
    asks: Annotated[list[str], about("What it would be given or would send, and a person should agree to first.")]
    notes: Annotated[list[str], about("Warnings, and what else a person should know about it.")]
    sandbox: Annotated[SandboxJson | None, about("What the policy would give it, or null if it has an `error`.")]
    hosts: Annotated[list[str], about("The hosts that it seems to need and cannot reach.")]
    ports: Annotated[list[int], about("The ports that it seems to need for a login's callback, and does not have.")]
    remote_offer: Annotated[RemoteOfferJson | None, about("What could take its place, if it runs mcp-remote.")]
    error: Annotated[ErrorJson | None, about("Why it cannot be read, or why the policy refuses it.")]


class PastedConfigReply(TypedDict):
    """The servers of an editor's config. Nothing has been saved."""

    servers: Annotated[list[PastedEntryJson], about("One entry for each server in the text.")]


class PathAccessJson(TypedDict):
    """A host path that a server reads, or also writes."""

    path: Annotated[str, about("The path.")]
    resolved: Annotated[str, about("The same, with its links followed.")]
    writable: Annotated[bool, about("Whether the server also writes it.")]


class GitIdentityJson(TypedDict):
    """The server makes commits, and so needs the user's name and address, which only the client can look up."""

    directory: Annotated[str, about("The repository whose settings count.")]
    variables: Annotated[list[str], about("The variables that the entry does not set itself.")]


class NeededSoftwareJson(TypedDict):
    """One piece of software that a server lacks."""

    key: Annotated[str, about("The `box` option that gives it.")]
    value: Annotated[str | None, about("A package, a version or a command. It is null for the browser.")]
    reason: Annotated[str, about("Why the server seems to need it.")]
    is_optional: Annotated[bool, about("Whether the server may well do without it.")]


class DependenciesReply(TypedDict):
    """What a published server depends on. Nothing has been installed."""

    dependencies: Annotated[list[str], about("The names of the packages. There are none if the lookup failed.")]


class ProposalJson(TypedDict):
    """What an entry has, and what it should be granted."""

    given_mounts: Annotated[list[PathAccessJson], about("The paths that it has without any grant.")]
    given_hosts: Annotated[list[str], about("The hosts that it reaches without any grant.")]
    has_whole_network: Annotated[bool, about("Whether it has the whole network without any grant.")]
    directories: Annotated[list[str], about("The directories to create.")]
    roots: Annotated[list[str], about("The mount roots to add.")]
    blocked_project: Annotated[str | None, about("Its project, if it gets that only with those roots.")]
    blocked_mounts: Annotated[list[PathAccessJson], about("Its own mounts that it gets only with those roots.")]
    mounts: Annotated[list[PathAccessJson], about("The mounts to add to its spec.")]
    hosts: Annotated[dict[str, str], about("The hosts to add to its spec, each with the reason for it.")]
    ports: Annotated[list[int], about("The ports to add to its spec, for a login's callback.")]
    host_path: Annotated[str | None, about("The project to add to its spec, if any.")]
    env: Annotated[dict[str, str], about("The variables to add to its spec.")]
    git_identity: Annotated[GitIdentityJson | None, about("What it needs to make commits, if it makes any.")]
    cwd: Annotated[str | None, about("The folder to add to its spec as `cwd`, if any. It is among `mounts`.")]
    software: Annotated[list[NeededSoftwareJson], about("The software that it lacks.")]
    software_options: Annotated[dict[str, Any], about("The `box` options that give it all that software.")]
    needs_lookup: Annotated[bool, about("Whether the `dependencies` of its package could add to this proposal.")]
    deferred_mounts: Annotated[
        list[str], about("Writable mounts to take out of its spec, as they do not exist yet. They are among `mounts`.")
    ]
    must_deny_network: Annotated[bool, about("Whether it needs `deny`, as its profile allows more than its rules.")]
    should_deny_network: Annotated[bool, about("Whether it has no network and chose none. `deny` logs what it tries.")]
    is_offline: Annotated[bool, about("Whether it reaches no host even with the grants.")]
    obstacle: Annotated[str | None, about("Why it cannot do its job under any grant, if it cannot.")]
    notes: Annotated[list[str], about("What no grant can mend, and what else a user should know.")]


class ProposalReply(TypedDict):
    """The preview of one entry. Nothing has been granted."""

    proposal: Annotated[ProposalJson | None, about("What it should be granted, or null if there is an `error`.")]
    error: Annotated[ErrorJson | None, about("Why it would be refused, if it would.")]
