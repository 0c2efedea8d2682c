"""The shapes of tokens, secrets, the audit log, and the console's sign-ins."""

from typing import Annotated, Literal, Required

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.store import TokenScope
from boxd.telemetry.audit import AuditKind


class TokenRightsJson(TypedDict):
    """A token's name, and what it may do."""

    name: Annotated[str, about("The token's name.")]
    scope: Annotated[TokenScope, about("Which routes it may use.")]
    admin: Annotated[bool, about("Whether its scope is `admin`.")]
    agent: Annotated[str | None, about("The agent that it is tied to, if any.")]
    expires_at: Annotated[float | None, about("When it expires, in seconds since 1970. Null if never.")]


class TokenJson(TokenRightsJson):
    """A stored token, without its secret."""

    created_at: Annotated[float, about("When it was made, in seconds since 1970.")]


class TokensReply(TypedDict):
    """The stored tokens."""

    tokens: Annotated[list[TokenJson], about("The tokens, in the order of their names.")]


class NewTokenReply(TokenRightsJson):
    """The token has been made."""

    token: Annotated[str, about("The secret to send as `Authorization: Bearer`. It is never shown again.")]


class SecretJson(TypedDict):
    """A secret, without its value."""

    name: Annotated[str, about("The name by which a spec refers to it.")]
    source: Annotated[Literal["stored", "systemd"], about("Whether boxd stores it, or gets it from systemd.")]
    updated_at: Annotated[float, about("When it was last set, in seconds since 1970.")]
    servers: Annotated[list[str], about("The saved servers that refer to it.")]


class SecretsReply(TypedDict):
    """The secrets that a spec can refer to."""

    secrets: Annotated[list[SecretJson], about("The secrets, in the order of their names.")]


class SecretStoredReply(TypedDict):
    """The secret has been stored."""

    name: Annotated[str, about("The secret's name.")]
    stopped: Annotated[int, about("How many processes were stopped because they had the old value.")]


class AuditEntryJson(TypedDict, total=False):
    """One entry of the audit log. Its `event` decides which of the optional keys it has."""

    time: Required[Annotated[float, about("When it happened, in seconds since 1970.")]]
    kind: Required[Annotated[AuditKind, about("Whether it is a change, a step in a process's life, or a refusal.")]]
    event: Required[Annotated[str, about("What happened, such as `server_added`. For a refusal, the error's code.")]]
    by: Required[Annotated[str, about("Who caused it: a uid, a token and its address, `sandbox` or `daemon`.")]]
    server: Annotated[str, about("The server that it concerns.")]
    agent: Annotated[str, about("The agent that it concerns.")]
    process: Annotated[str, about("The id of the process.")]
    session: Annotated[str, about("The id of the process's session.")]
    code: Annotated[str, about("The code of the error with which a process ended.")]
    message: Annotated[str, about("Why a process ended, or why something was refused.")]
    request: Annotated[str, about("The method and the path of a refused request.")]
    keys: Annotated[str, about("The keys of a spec that an edit changed, with commas between them.")]
    program: Annotated[str, about("The program or the image that a spec runs.")]
    network: Annotated[str, about("What a spec may reach.")]
    project: Annotated[str, about("The path of a spec's project.")]
    mounts: Annotated[str, about("The mounts of a spec, with commas between them.")]
    host: Annotated[str, about("The host of a remote server.")]
    tools: Annotated[str, about("The tools that were accepted, with commas between them.")]
    mode: Annotated[str, about("The mode of an agent.")]
    servers: Annotated[str, about("The servers that an agent has bindings for, with commas between them.")]
    token: Annotated[str, about("The name of a token.")]
    scope: Annotated[TokenScope, about("The scope of a new token.")]
    connections: Annotated[int, about("How many connections were closed when a token ended.")]
    expires_at: Annotated[int, about("When a new token expires, in seconds since 1970.")]
    skipped: Annotated[int, about("How many refusals of a flood have no entry of their own.")]
    scopes: Annotated[str, about("The scopes that a login was granted, with spaces between them.")]
    issuer: Annotated[str, about("The authorization server that a client was bound to.")]
    secret: Annotated[str, about("The name of a secret.")]
    path: Annotated[str, about("A file that was read from a kept HOME.")]
    image: Annotated[str, about("The name of an image that was built.")]
    sessions: Annotated[int, about("How many sessions were removed as garbage.")]
    environments: Annotated[int, about("How many environments were removed as garbage.")]
    homes: Annotated[int, about("How many HOMEs were removed as garbage.")]
    bundles: Annotated[int, about("How many bundles were removed as garbage.")]
    bundle: Annotated[str, about("The digest of a bundle that was stored.")]
    source: Annotated[str, about("Where an entry was installed from: `registry`, `file` or `bundle`.")]
    entry: Annotated[str, about("The name of an entry that was installed.")]
    version: Annotated[str, about("The version of that entry, or of a daemon that started.")]
    backend: Annotated[str, about("The backend of a daemon that started.")]


class AuditReply(TypedDict):
    """The end of the audit log."""

    audit: Annotated[list[AuditEntryJson], about("The entries, the oldest first.")]


class LinkReply(TypedDict):
    """A link that signs one browser in to the console."""

    url: Annotated[str, about("The link. It works once.")]
    expires_in_sec: Annotated[int, about("How long it is good for.")]


class SignInReply(TypedDict):
    """The browser is signed in."""

    token: Annotated[str, about("An admin's token, to send as `Authorization: Bearer`.")]
    expires_in_sec: Annotated[int, about("How long it is good for.")]
