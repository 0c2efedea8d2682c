"""The plan: all that a server gets once the policy has accepted its spec. A plan is complete and immutable."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from boxd.commandline.command import Command, Ecosystem
from boxd.diagnostics import Notice
from boxd.model.hints import DataFile
from boxd.model.hosts import Rule
from boxd.model.oauth import OAuthOptions
from boxd.policy.paths import HostPath


@dataclass(frozen=True)
class Capabilities:
    """What the backend can do. A spec that needs more is refused."""

    images: bool
    shared_sessions: bool
    # Whether it can run a process as a user other than the daemon's.
    any_user: bool
    # For a backend without images: the rest of a sentence that begins "The image X", and the advice that follows it.
    why_no_images: str = "cannot be run by this daemon's backend."
    how_to_get_images: str = "Use a backend that runs images."


@dataclass(frozen=True)
class Limits:
    """What one process may use, with all that it starts. The commands of a shell or of an install share them."""

    cpus: float
    memory_mb: int
    pids_limit: int


@dataclass(frozen=True)
class Mount:
    """A host path that a sandbox sees at `target`."""

    source: HostPath
    target: str
    writable: bool


@dataclass(frozen=True)
class User:
    """The user and the group that a process runs as."""

    uid: int
    gid: int


@dataclass(frozen=True)
class SessionPlan:
    """What one sandbox is like. Servers whose session plans are equal share it, unless it is private."""

    # None is boxd's own image.
    image: str | None
    # Whether it has the whole network.
    network: bool
    limits: Limits
    private: bool
    # What its gate allows. None if it has no gate.
    hosts: tuple[Rule, ...] | None = None
    # The server's name, if no other may share the session. With a gate, a refusal is then always its own. With a
    # browser, no neighbour can take that over through its debugging port.
    only_for: str | None = None
    read_only_root: bool = True
    max_processes: int = 1
    # Only servers of the same group, run for the same agent, share a session.
    group: str | None = None
    agent: str | None = None
    mounts: tuple[Mount, ...] = ()
    # The owner of the mounts. Without mounts the backend chooses the user.
    user: User | None = None
    # Whether the server is the image's entry point. The image then needs no shell.
    entry_point: bool = False
    # Set for the session of a LangBot shell, to the shell's label, `/` and its id. Only that shell's commands run in
    # it, and they share a user and files.
    kept_for: str | None = None
    # Whether it runs an installer, which writes only in the daemon's state.
    is_install: bool = False
    # The Debian packages that its image must have, in the order of their names, and whether that must have a browser.
    packages: tuple[str, ...] = ()
    browser: bool = False
    # The build of the project that its servers run. Every build has the same path, so two cannot share a session.
    project_build: str | None = None
    # The ports of its loopback that are offered on the host's. A session that has any is private.
    ports: tuple[int, ...] = ()

    @property
    def takes_many(self) -> bool:
        """Whether more than one process may run in it."""
        return not self.private or self.kept_for is not None

    @property
    def network_setting(self) -> str | list[str]:
        """Its network as a spec writes it: "on", "off", "deny" or a list of hosts."""
        if self.hosts is None:
            return "on" if self.network else "off"
        if not self.hosts:
            return "deny"
        return [str(rule) for rule in self.hosts]


@dataclass(frozen=True)
class Project:
    """The host directory that holds a server's code."""

    source: HostPath
    # Whether the server sees the directory itself rather than a staged copy.
    live: bool
    # The directory where the search for manifests starts, relative to the project.
    manifest_directory: str
    # The file to run, relative to the project.
    script: str | None
    # The digest of the stored bundle that it is, if it is one.
    bundle: str | None = None
    # Whether it runs just as it is, with its own node_modules or libraries, and nothing is installed or built for it.
    has_its_dependencies: bool = False


@dataclass(frozen=True)
class NetworkCeiling:
    """How far the profile lets one of a spec's host lists grow."""

    # "network" or "install_network".
    key: str
    profile: str
    # The hosts that it has from the profile. A list of the spec's own would replace them.
    inherited: tuple[str, ...]
    locked: bool
    # The hosts that a spec may ask for. None if it may ask for any.
    ceiling: tuple[Rule, ...] | None


@dataclass(frozen=True)
class InstallerEnv:
    """The part of a server's `env` that steers the installer of one ecosystem."""

    variables: Mapping[str, str] = field(repr=False)
    # The text of each file that a variable names, by its path as written there.
    files: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Plan:
    """How to install and run one local server, and the sandbox to run it in."""

    name: str
    # None runs the image's entry point, with `args`.
    command: Command | None
    args: tuple[str, ...]
    # The program to run instead of the image's entry point.
    entrypoint: str | None
    env: Mapping[str, str] = field(repr=False)
    # The installers' variables where the daemon's own user ran `boxd run`. They count as the daemon's.
    users_variables: Mapping[str, str] = field(repr=False)
    # The text of an .npmrc or a uv.toml of the directory that the command was given in, by the file's name.
    project_settings: Mapping[str, str] = field(repr=False)
    # A path in the project or in a mount, as the host spells it, or one in the image.
    cwd: str | None
    project: Project | None
    session: SessionPlan
    # Whether its HOME is kept from one process to the next.
    persist: bool
    # Whether the installer has the whole network.
    install_network: bool
    # What the installer's gate allows. None if it has no gate.
    install_hosts: tuple[Rule, ...] | None
    # Whether the install also reaches the indexes in use and public hosts.
    install_indexes: bool
    installer_env: Mapping[Ecosystem, InstallerEnv]
    # The release of Python that the command asks for, like "3.12".
    python_release: str | None
    # How far each host list may grow, under the keys "network" and "install_network".
    network_ceilings: Mapping[str, NetworkCeiling]
    constraints: tuple[str, ...]
    exclude_newer: str | None
    startup_timeout_sec: float
    # Empty if the plan was made without advice.
    warnings: tuple[Notice, ...]
    # The most that its kept HOME may hold, and likewise its writable root and its LangBot workspace.
    disk_mb: int = 0
    # A file that the server would keep beside its own code, where it cannot write. It is pointed at its kept HOME.
    data_in_home: DataFile | None = None
    # The versions in `box.python` and `box.node`.
    python: str | None = None
    node: str | None = None
    # The commands of `box.build` and `box.setup`, each as a program and its arguments.
    build: tuple[str, ...] | None = None
    setup: tuple[str, ...] | None = None
    # Set for the second try of a package that has drifted: a constraint, like "name==1.0" or "name@1.0.0", for the
    # release as of which its dependencies are resolved.
    as_of_release: str | None = None
    # When its image is pulled, as `docker run --pull` says it: "missing", "always" or "never".
    pull: str = "missing"
    # The platform of its image, like "linux/arm64". None is the engine's own.
    platform: str | None = None
    # Whether its profile lets it have any Debian package.
    may_add_packages: bool = True
    # The most that the profile allows of each limit. No sandbox depends on it, so it does not make two plans differ.
    ceilings: Mapping[str, float] = field(default_factory=dict, compare=False)
    # The files that its command names with --env-file. Their variables are in `env`.
    env_files: tuple[HostPath, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class RemotePlan:
    """How to reach a server that runs elsewhere, and so has no sandbox."""

    name: str
    # The part of the URL that may be shown.
    host: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    startup_timeout_sec: float
    warnings: tuple[Notice, ...]
    # With its secrets filled in.
    oauth: OAuthOptions | None = None
    # Whether its profile lets its host lead to public addresses only, and whether a proxy is trusted to see to that.
    is_public_only: bool = False
    proxy_resolves: bool = False
