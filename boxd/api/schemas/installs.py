"""The shapes of the replies about installing and upgrading published servers. An entry's text is a stranger's."""

from typing import Annotated, Any

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.api.schemas.diagnostics import DoneEventJson, ErrorEventJson, NoticeJson, ProgressEventJson, WarningEventJson
from boxd.api.schemas.drafts import ProposalJson
from boxd.api.schemas.mcp_registry import RegistryInputJson, RegistryOptionJson, RegistryUnusableJson
from boxd.api.schemas.servers import SpecJson
from boxd.marketplace.mcp_registry.records import EntryStatus
from boxd.marketplace.upgrades.version_order import VersionStep
from boxd.policy.hosts import AddressKind


class PreviewedEntryJson(TypedDict):
    """A published server. Its publisher wrote the text, so treat that as untrusted."""

    name: Annotated[str, about("Its own name, like `com.example/weather`.")]
    version: Annotated[str, about("Its version.")]
    title: Annotated[str | None, about("Its name for people.")]
    description: Annotated[str, about("What it does.")]
    repository_url: Annotated[str | None, about("Where it says that its source is.")]
    website_url: Annotated[str | None, about("Where it says that its website is.")]
    is_deprecated: Annotated[bool, about("Whether the registry has it as deprecated. A deleted one is refused.")]
    options: Annotated[list[RegistryOptionJson], about("The ways to install it, with the best first.")]
    unusable: Annotated[list[RegistryUnusableJson], about("What boxd cannot install.")]


class RemoteHostJson(TypedDict):
    """The host that gets a remote server's calls and keys."""

    origin: Annotated[str, about("Its scheme, its name and its port.")]
    kind: Annotated[AddressKind | None, about("The kind of address that it has now, or null if it does not resolve.")]
    is_encrypted: Annotated[bool, about("False for plain HTTP.")]


class UnusedIndexJson(TypedDict):
    """The index in which an entry says that its package is published, and which the daemon would not ask first."""

    url: Annotated[str, about("Its address, as the entry gives it.")]
    advice: Annotated[str, about("How to make the daemon use it.")]


class EntryPreviewJson(TypedDict):
    """An entry with one of its options chosen."""

    name: Annotated[str, about("The server's name: the one that was given, or else one that suits the entry.")]
    entry: Annotated[PreviewedEntryJson, about("The entry.")]
    option: Annotated[int, about("The number, from 1, of the option that is chosen.")]
    digest: Annotated[str, about("Send this back, to get exactly the entry that was shown.")]
    inputs: Annotated[list[RegistryInputJson], about("What that option takes from the user.")]
    missing: Annotated[list[str], about("The keys of the inputs that must still be answered.")]
    spec: Annotated[SpecJson | None, about("What would be saved, with its keys hidden. Null while any is `missing`.")]
    secrets: Annotated[list[str], about("The names of the secrets that would be stored.")]
    proposal: Annotated[ProposalJson | None, about("With the `spec` of a local server, what it seems to need.")]
    remote: Annotated[RemoteHostJson | None, about("With the `spec` of a remote server, where that leads.")]
    must_accept: Annotated[
        str | None, about("An address or a package that a person must agree to. If they do, send it as `accept`.")
    ]
    unused_index: Annotated[
        UnusedIndexJson | None, about("If set, the package of `must_accept` would come from another index than this.")
    ]
    notices: Annotated[list[NoticeJson], about("The warnings about the entry.")]
    notes: Annotated[list[str], about("What else a person should know.")]


class InstallPreviewReply(EntryPreviewJson):
    """What an install would ask, save and grant. Nothing has been saved or granted."""

    is_name_taken: Annotated[bool, about("Whether a server has that name already, so that an install would fail.")]
    kept_secrets: Annotated[
        dict[str, str], about("By an input's key, the unused secret that an earlier server of that name may have left.")
    ]
    grants: Annotated[
        dict[str, Any],
        about("The `proposal` as a merge patch. To grant it, make its directories and roots, and send this back."),
    ]


class UpgradePreviewReply(EntryPreviewJson):
    """What an upgrade would ask and save. Nothing has been started."""

    installed_version: Annotated[str, about("The version that the server has now.")]
    step: Annotated[VersionStep, about("What the entry's version is, beside that one.")]
    is_due: Annotated[bool, about("False if there is nothing to take. There are then no `inputs`, and no `spec`.")]


class UpgradedToolJson(TypedDict):
    """A tool that a new version adds, removes or changes. A change of its instructions is named `(instructions)`."""

    tool: Annotated[str, about("The tool's name.")]
    before: Annotated[dict[str, Any] | None, about("Its definition so far, or null if it is added.")]
    after: Annotated[dict[str, Any] | None, about("Its definition in the new version, or null if it is removed.")]


class UpgradeDoneEventJson(DoneEventJson):
    """The new version has been tried. This is the last event."""

    is_switched: Annotated[bool, about("Whether the server has it now. If not, its `changes` wait for acceptance.")]
    version: Annotated[str, about("The new version.")]
    needs_login: Annotated[bool, about("Whether it wants a login first, and so was not tried.")]
    changes: Annotated[list[UpgradedToolJson], about("How its tools differ.")]
    tools_digest: Annotated[str, about("To accept exactly those changes, ask again with this as `accept_tools`.")]


UpgradeEventJson = ProgressEventJson | WarningEventJson | UpgradeDoneEventJson | ErrorEventJson


class VersionReportJson(TypedDict):
    """How a server that was installed from the registry stands there."""

    name: Annotated[str, about("The server's name.")]
    entry: Annotated[str, about("Its name in the registry.")]
    installed: Annotated[str, about("The version that it has.")]
    latest: Annotated[str | None, about("The registry's latest version, or null if there is none that is not deleted.")]
    step: Annotated[VersionStep, about("What that is, beside the installed one.")]
    status: Annotated[EntryStatus | None, about("The standing of the installed version, if it is known.")]
    status_message: Annotated[str, about("Why that is deprecated or deleted. It may be empty.")]
    error: Annotated[str | None, about("Why the registry gave no answer. The rest is then unknown, or from earlier.")]


class VersionReportsReply(TypedDict):
    """What the registry says of the servers that were installed from it."""

    servers: Annotated[list[VersionReportJson], about("The servers, in the order of their names.")]
