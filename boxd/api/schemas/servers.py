"""The shapes of servers, their logs, and agents."""

from typing import Annotated, Literal, NotRequired, Required

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.api.schemas.diagnostics import ErrorJson, NoticeJson, RefusalJson

NetworkJson = Literal["on", "off", "deny"] | list[str]
ServerState = Literal["disabled", "running", "starting", "failed", "warm", "stopped"]


class MountSpecJson(TypedDict):
    """A host path that a spec asks for."""

    source: Annotated[str, about("The path on the host.")]
    target: NotRequired[Annotated[str, about("Where the server sees it, if not at the same path.")]]
    mode: Annotated[Literal["ro", "rw"], about("Whether the server may only read it, or also write it.")]


class BoxJson(TypedDict, total=False):
    """The options of a spec's sandbox. One that is absent comes from the profile."""

    host_path: Annotated[str, about("The directory of the server's project.")]
    host_path_mode: Annotated[Literal["ro", "rw"], about("Whether the server may write to its project.")]
    mounts: Annotated[list[MountSpecJson], about("The other host paths that the server sees.")]
    network: Annotated[NetworkJson, about("What the server may reach: all, nothing, or a list of hosts.")]
    install_network: Annotated[Literal["indexes"] | NetworkJson, about("What its install may reach.")]
    ports: Annotated[list[int], about("The ports of its sandbox that are offered on the host's loopback.")]
    startup_timeout_sec: Annotated[float, about("How long it has to start.")]
    image: Annotated[str, about("The image that it runs in.")]
    cpus: Annotated[float, about("How many CPUs each process may use.")]
    memory_mb: Annotated[int, about("How much memory each process may use.")]
    pids_limit: Annotated[int, about("How many processes and threads each process may have, itself included.")]
    disk_mb: Annotated[int, about("How much its kept HOME may hold.")]
    read_only_rootfs: Annotated[bool, about("Whether the sandbox's root file system is read-only.")]
    profile: Annotated[str, about("The profile that gives its defaults and its ceilings.")]
    session: Annotated[Literal["shared", "private"], about("Whether other processes may be in its session.")]
    session_group: Annotated[str, about("Only servers of the same group share a session.")]
    persist: Annotated[bool, about("Whether its HOME is kept from one process to the next.")]
    constraints: Annotated[list[str], about("Limits on the versions of its dependencies.")]
    exclude_newer: Annotated[str, about("No package that was published after this date or time is installed.")]
    python: Annotated[str, about("The version of Python that it runs on.")]
    node: Annotated[str, about("The version of Node that it runs on.")]
    packages: Annotated[list[str], about("The Debian packages that it needs.")]
    browser: Annotated[bool, about("Whether its sandbox has Chromium.")]
    build: Annotated[str | list[str], about("The command that builds a copy of its project, after the install.")]
    setup: Annotated[str | list[str], about("The command that runs once after the install, for its downloads.")]
    bundle: Annotated[str, about("The SHA-256 of the stored bundle that is its project.")]


class OAuthJson(TypedDict, total=False):
    """How boxd signs in to a remote server."""

    client_id: Annotated[str, about("A client that is registered at the authorization server.")]
    client_secret: Annotated[str, about("That client's secret.")]
    private_key: Annotated[str, about("The key with which the client signs its assertions, in PEM form.")]
    scopes: Annotated[list[str], about("The scopes to ask for, in the place of those that the server suggests.")]
    grant: Annotated[Literal["authorization_code", "client_credentials"], about("Whether a person logs in, or none.")]
    issuer: Annotated[str, about("The authorization server, in the place of the one that the server names.")]
    client_metadata_url: Annotated[str, about("The address of a client ID metadata document.")]
    redirect_uri: Annotated[str, about("The redirect URI that the client is registered with.")]


class ServerOriginJson(TypedDict):
    """Where an installed server came from."""

    source: Annotated[Literal["registry", "file", "bundle"], about("The registry, a server.json or a bundle.")]
    name: Annotated[str, about("The entry's own name.")]
    version: Annotated[str, about("The entry's version.")]
    kind: Annotated[str, about("The kind of the package that was chosen, or `remote`.")]
    identifier: Annotated[str, about("That package's name, or the address.")]
    package_version: NotRequired[Annotated[str, about("That package's version.")]]
    switches: Annotated[dict[str, str], about("The answers that were booleans, or were left empty.")]
    layout: Annotated[
        dict[str, str | list[str]], about("What the entry gave the spec, with `${input:KEY}` for each other answer.")
    ]


class SpecJson(TypedDict, total=False):
    """A server's spec, with everything hidden that may be a key. Writing a hidden value back keeps the stored one."""

    command: Annotated[str, about("The program that a local server runs.")]
    args: Annotated[list[str], about("The program's arguments.")]
    env: Annotated[dict[str, str], about("The program's environment variables.")]
    cwd: Annotated[str, about("The directory that the program starts in.")]
    url: Annotated[str, about("The address of a remote server.")]
    headers: Annotated[dict[str, str], about("The headers that are sent to a remote server.")]
    oauth: Annotated[OAuthJson, about("The client and the scopes for a remote server's login.")]
    sharing: Annotated[Literal["per_client", "shared"], about("Whether each client gets a process of its own.")]
    legacy_protocol: Annotated[bool, about("Whether boxd prefers a version of MCP before 2026-07-28 with it.")]
    warm: Annotated[int, about("How many processes are started ahead of clients.")]
    idle_timeout_sec: Annotated[float, about("How long a shared process or an HTTP session lasts while idle.")]
    trusted: Annotated[bool, about("Whether its tools may change without an operator's approval.")]
    enabled: Required[Annotated[bool, about("Whether clients may use it.")]]
    enabled_tools: Annotated[list[str], about("If this is present, clients get only these tools.")]
    disabled_tools: Annotated[list[str], about("The tools that clients do not get.")]
    tool_timeout_sec: Annotated[float, about("How long a call through the catalog may take.")]
    box: Annotated[BoxJson, about("The sandbox that it asks for.")]
    origin: Annotated[ServerOriginJson, about("Where it came from, if it was installed.")]


class LimitsJson(TypedDict):
    """The limits of one process, with all that it starts."""

    cpus: Annotated[float, about("How many CPUs it may use.")]
    memory_mb: Annotated[int, about("How much memory it may use.")]
    pids_limit: Annotated[int, about("How many processes and threads it may have.")]


class ServerLimitsJson(LimitsJson):
    """The limits of a server."""

    disk_mb: Annotated[int, about("How much its kept HOME may hold, and likewise a writable root.")]


class GrantedPathJson(TypedDict):
    """A host path that the policy gives a server."""

    path: Annotated[str, about("The path, as the spec writes it.")]
    writable: Annotated[bool, about("Whether the server can change the host's files there.")]


class LocalSandboxJson(TypedDict):
    """What the policy gives a local server."""

    network: Annotated[NetworkJson, about("What it can reach.")]
    ports: Annotated[list[int], about("The ports that it gets on the host's loopback.")]
    project: Annotated[GrantedPathJson | None, about("Its project, if it has one.")]
    mounts: Annotated[list[GrantedPathJson], about("The other host paths that it sees.")]
    read_only_rootfs: Annotated[bool, about("Whether the sandbox's root file system is read-only.")]
    persist: Annotated[bool, about("Whether its HOME is kept from one process to the next.")]
    private: Annotated[bool, about("Whether each of its processes has a session to itself.")]
    as_root: Annotated[bool, about("Whether it runs as root.")]
    limits: Annotated[ServerLimitsJson, about("The limits of each of its processes.")]


class RemoteSandboxJson(TypedDict):
    """What stands for the sandbox of a remote server, which has none."""

    remote: Annotated[str, about("The host that boxd connects to.")]


SandboxJson = LocalSandboxJson | RemoteSandboxJson


class ServerStatusJson(TypedDict, total=False):
    """What a server is doing. The keys from `state` on are only in an admin's list with `details`."""

    processes: Required[Annotated[int, about("How many processes it has, not counting the warm ones.")]]
    warm: Annotated[int, about("How many warm processes are ready, if its spec asks for any.")]
    login: Annotated[
        Literal["signed_in", "expired", "signed_out", "client_credentials"],
        about("The state of the caller's login, if it is a remote server that is known to take one."),
    ]
    warnings: Annotated[list[str], about("The warnings about its spec, when it is saved and with `details`.")]
    notices: Annotated[list[NoticeJson], about("The same warnings as data.")]
    refused: Annotated[list[RefusalJson], about("What its gate has refused, if anything. Only an admin sees this.")]
    held_back_to: Annotated[str, about("The day as of which its dependencies were resolved, if newer ones broke it.")]
    newer_version: Annotated[str, about("A newer version in the registry, if the last check has found one.")]
    registry_notice: Annotated[NoticeJson, about("That its version is deprecated or deleted, as the last check found.")]
    state: Annotated[ServerState, about("The first of these that is true of it.")]
    error: Annotated[ErrorJson | None, about("Why the policy now refuses it, or why its last process failed.")]
    sandbox: Annotated[SandboxJson | None, about("What the policy gives it, or null if the policy refuses it.")]
    tools: Annotated[int | None, about("How many tools the catalog offers, or null if it has not listed them.")]
    held: Annotated[list[str], about("The names of the tools that are held back.")]


class ServerJson(SpecJson):
    """A server, with its spec and its status. Of the spec, a caller who is no admin sees only `enabled`."""

    name: Annotated[str, about("The name by which clients ask for it.")]
    status: Annotated[ServerStatusJson, about("What it is doing.")]


class ServersReply(TypedDict):
    """The saved servers that the caller may use."""

    servers: Annotated[list[ServerJson], about("The servers, in the order of their names.")]


class RestartReply(TypedDict):
    """The server's processes have been stopped."""

    stopped: Annotated[int, about("How many there were.")]


class LogEntryJson(TypedDict):
    """One line of a server's log."""

    time: Annotated[float, about("When it was written, in seconds since 1970.")]
    source: Annotated[str, about("Where it comes from: `stderr`, `stdout`, `boxd`, or a phase such as `install`.")]
    text: Annotated[str, about("The line, with the server's keys masked.")]
    agent: NotRequired[Annotated[str, about("The agent whose process it is about.")]]
    notice: NotRequired[Annotated[NoticeJson, about("The line as data, if it is a warning.")]]


class LogReply(TypedDict):
    """The end of a server's log."""

    logs: Annotated[list[LogEntryJson], about("The lines, the oldest first.")]


class BindingJson(TypedDict):
    """How an agent uses one server."""

    enabled: Annotated[bool, about("Whether the agent has the server, in the mode `manual`.")]
    env: Annotated[dict[str, str], about("The agent's own variables for it, with their values hidden.")]
    headers: NotRequired[Annotated[dict[str, str], about("The agent's own headers, with their values hidden.")]]
    enabled_tools: NotRequired[Annotated[list[str], about("If this is present, the agent gets only these tools.")]]
    disabled_tools: NotRequired[Annotated[list[str], about("The tools that the agent does not get.")]]


class AgentLimitsJson(TypedDict, total=False):
    """The most that one agent may use."""

    calls_per_minute: Annotated[int, about("How many calls it may make in a minute.")]
    max_processes: Annotated[int, about("How many processes it may have at once.")]
    max_connections: Annotated[int, about("How many WebSockets and requests it may have open at once.")]


class AgentJson(TypedDict):
    """An agent, which is a selection of the saved servers with the agent's own keys for them."""

    name: Annotated[str, about("The agent's name.")]
    mode: Annotated[
        Literal["auto", "manual", "disabled"],
        about("Whether it has every enabled server, those whose bindings are enabled, or none."),
    ]
    servers: Annotated[dict[str, BindingJson], about("Its bindings, by the names of their servers.")]
    limits: NotRequired[Annotated[AgentLimitsJson, about("Its own limits, if it has any.")]]


class AgentsReply(TypedDict):
    """The agents that the caller may act as."""

    agents: Annotated[list[AgentJson], about("The agents, in the order of their names.")]
