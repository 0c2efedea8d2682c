"""The shapes of the replies about the daemon itself: its health, its policy, its sessions and its upkeep."""

from typing import Annotated, Literal, Required

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.api.schemas.diagnostics import ErrorJson
from boxd.api.schemas.servers import BoxJson, LimitsJson, NetworkJson
from boxd.supervisor.process import State


class AliveReply(TypedDict):
    """The daemon answers."""

    status: Annotated[Literal["ok"], about("Always `ok`.")]


class ReadyReply(AliveReply):
    """The daemon can open sessions."""

    backend: Annotated[str, about("The name of the backend that makes its sandboxes.")]


class BackendJson(TypedDict, total=False):
    """The backend that makes the sandboxes. It has `version`, `limits` and `network` if it works, and else `error`."""

    name: Required[Annotated[str, about("The backend's name.")]]
    abilities: Required[
        Annotated[dict[str, bool | str], about("What it can do, such as `images` and `shared_sessions`, and why not.")]
    ]
    version: Annotated[str, about("The version of the program that it uses.")]
    limits: Annotated[str, about("How it enforces a session's limits, in words.")]
    network: Annotated[str, about("What a session with the network on can reach, in words.")]
    shares_loopback: Annotated[bool, about("Whether such a session finds the daemon's machine at 127.0.0.1.")]
    error: Annotated[ErrorJson, about("Why it does not work.")]
    why_not_docker: Annotated[ErrorJson, about("Why Docker was passed over, if it was.")]


class DaemonReply(TypedDict):
    """The daemon, its policy and its backend."""

    version: Annotated[str, about("The version of boxd.")]
    pid: Annotated[int, about("The id of the daemon's process.")]
    config: Annotated[str, about("The path of its boxd.toml.")]
    url: Annotated[str | None, about("The URL of its TCP address, if it has one.")]
    profiles: Annotated[list[str], about("The profiles that a spec may name.")]
    default_profile: Annotated[str, about("The profile of a spec that names none.")]
    profile_defaults: Annotated[dict[str, BoxJson], about("The `box` defaults of each of those profiles.")]
    allowed_mount_roots: Annotated[list[str], about("The directories under which servers may be given paths.")]
    backend: Annotated[BackendJson, about("The backend in use.")]


class ReloadReply(TypedDict):
    """The new policy is in force."""

    needs_restart: Annotated[list[str], about("The keys of boxd.toml whose change waits for a restart.")]


class GarbageReply(TypedDict):
    """What was removed as garbage."""

    sessions: Annotated[int, about("How many idle sessions were closed.")]
    environments: Annotated[int, about("How many unused environments were removed.")]
    images: Annotated[int, about("How many unused images with added packages were removed.")]
    bundles: Annotated[int, about("How many bundles that no server has were removed.")]
    homes: Annotated[int, about("How many kept HOMEs were removed.")]
    homes_of: Annotated[list[str], about("The servers that those HOMEs belonged to.")]
    unsaved_homes_kept: Annotated[int, about("How many HOMEs of unsaved servers were left, as they may be wanted.")]


class LoadJson(TypedDict):
    """What a session or a process is using now."""

    cpu_percent: Annotated[float | None, about("Its use of the CPU, where 100 is one core. Null if it is unknown.")]
    memory_bytes: Annotated[int | None, about("Its use of memory. Null if it is unknown.")]


class ProcessJson(LoadJson):
    """One process of a server."""

    id: Annotated[str, about("The id by which the audit log knows it.")]
    server: Annotated[str, about("The name or the label of its server.")]
    state: Annotated[State | Literal["warm"], about("What it is doing. A `warm` one waits for its client.")]
    created_at: Annotated[float, about("When it was asked for, in seconds since 1970.")]


class SessionJson(LoadJson):
    """One sandbox, with the processes in it."""

    id: Annotated[str, about("The id by which the audit log knows it.")]
    image: Annotated[str, about("The name of its image.")]
    network: Annotated[NetworkJson, about("What it can reach.")]
    ports: Annotated[list[int], about("The ports of it that are offered on the host's loopback.")]
    private: Annotated[bool, about("Whether it is for one process alone.")]
    session_group: Annotated[str | None, about("The group of servers that may share it, if they name one.")]
    agent: Annotated[str | None, about("The agent that it belongs to, if any.")]
    shell: Annotated[str | None, about("The LangBot session whose commands run in it, if any.")]
    limits: Annotated[LimitsJson, about("The limits of each process in it. A shell's commands share them.")]
    created_at: Annotated[float, about("When it was opened, in seconds since 1970.")]
    processes: Annotated[list[ProcessJson], about("The servers' processes in it.")]


class SessionsReply(TypedDict):
    """The open sessions."""

    sessions: Annotated[list[SessionJson], about("The sessions, each with its processes.")]
