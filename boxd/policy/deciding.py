"""Decides what a local server gets. Nothing here looks at the host.

`read_request` settles all that the spec and the config can settle alone. `resolving` then looks up the paths that
the request names, and `decide_plan` makes the plan from the request and those facts.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from boxd.commandline.command import Command, Ecosystem
from boxd.errors import BackendUnavailableError, MountNotAllowedError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.hints import DataFile, Hint, hint_for
from boxd.model.hosts import Rule
from boxd.model.keys import may_hold_a_key
from boxd.model.profile import NETWORKS, has_indexes
from boxd.model.server import BoxOptions, ServerSpec
from boxd.model.software import command_words
from boxd.policy.bundles import check_invocation
from boxd.policy.invocation import Invocation, read_invocation
from boxd.policy.packages import may_add_any_package
from boxd.policy.paths import HostPath
from boxd.policy.plan import Capabilities, InstallerEnv, Limits, Mount, Plan, Project, SessionPlan, User
from boxd.policy.ports import check_ports_are_free
from boxd.policy.profiles import AppliedProfile, apply_profile


@dataclass(frozen=True)
class PlanRequest:
    """What a spec asks for, once its profile and the backend have accepted it. Its paths are still unchecked."""

    spec: ServerSpec = field(repr=False)
    invocation: Invocation
    options: AppliedProfile
    capabilities: Capabilities
    # None is boxd's own image.
    image: str | None
    # The host lists of the server and of its installer. Each is None if that network is "on" or "off".
    hosts: tuple[Rule, ...] | None
    install_hosts: tuple[Rule, ...] | None


@dataclass(frozen=True)
class HostFacts:
    """What the host's files say about a request. The defaults are those of a request that names no path."""

    # The project comes first among them, if the server may write it.
    mounts: tuple[Mount, ...] = ()
    project: Project | None = None
    cwd: str | None = None
    # The user who can use the mounts.
    user: User | None = None
    installer_env: Mapping[Ecosystem, InstallerEnv] = field(default_factory=dict)
    users_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    python_release: str | None = None
    # The variables in the files that the command names with --env-file.
    env_from_files: Mapping[str, str] = field(default_factory=dict, repr=False)
    env_files: tuple[HostPath, ...] = ()


def read_request(
    spec: ServerSpec, config: Config, capabilities: Capabilities, secrets: Mapping[str, str] | None = None
) -> PlanRequest:
    """Read a spec under its profile. Raises if the profile forbids it, or if the backend cannot run it."""
    invocation = read_invocation(spec, secrets)
    options = apply_profile(invocation.asked, config)
    if options.box.bundle:
        check_invocation(invocation)
    image = options.box.image or config.image
    _check_backend(image, options.box, capabilities)
    hosts = options.host_rules("network")
    check_ports_are_free(options.box.ports or (), hosts or (), config)
    return PlanRequest(
        spec=spec,
        invocation=invocation,
        options=options,
        capabilities=capabilities,
        image=image,
        hosts=hosts,
        install_hosts=options.host_rules("install_network"),
    )


def decide_plan(name: str, request: PlanRequest, facts: HostFacts) -> Plan:
    """Return the plan, which has no warnings yet. Raises if the facts show that the request cannot be granted."""
    _check_project_lock(request, facts)
    _check_user(request, facts)

    invocation = request.invocation
    box = request.options.box
    assert box.startup_timeout_sec  # The default profile sets it, and every profile inherits from that one.

    env = {**facts.env_from_files, **invocation.env}
    data_in_home = None
    if box.persist:
        data_in_home = data_beside_code(find_hint(invocation.command, request.image), env)

    return Plan(
        name=name,
        command=invocation.command,
        args=tuple(invocation.docker.args),
        entrypoint=invocation.docker.entrypoint,
        env=env,
        users_variables=facts.users_variables,
        project_settings=invocation.project_settings,
        cwd=invocation.docker.cwd or facts.cwd,
        project=facts.project,
        session=_decide_session(name, request, facts),
        persist=bool(box.persist),
        install_network=box.install_network == "on",
        install_hosts=request.install_hosts,
        install_indexes=has_indexes(box.install_network),
        installer_env=facts.installer_env,
        python_release=facts.python_release,
        network_ceilings={key: request.options.network_ceiling(key) for key in NETWORKS},
        constraints=tuple(box.constraints or ()),
        exclude_newer=box.exclude_newer,
        startup_timeout_sec=box.startup_timeout_sec,
        warnings=(),
        disk_mb=box.disk_mb or 0,
        data_in_home=data_in_home,
        env_files=facts.env_files,
        python=box.python,
        node=box.node,
        build=command_words(box.build),
        setup=command_words(box.setup),
        pull=invocation.docker.pull,
        platform=invocation.docker.platform,
        may_add_packages=may_add_any_package(request.options.profile),
        ceilings=request.options.limit_ceilings(),
    )


def find_hint(command: Command | None, image: str | None) -> Hint:
    """Return what boxd knows of a well-known server, by its package, its program, its module or its image."""
    names = []
    if command:
        if command.tool:
            names.append(command.tool)
        names += command.argv[:1]
        if command.argv[1:2] == ("-m",):
            names += command.argv[2:3]
    if image:
        names.append(image)
    return hint_for(names)


def data_beside_code(hint: Hint, env: Mapping[str, str]) -> DataFile | None:
    """Return the file that a server would keep beside its own code, unless `env` gives it another place."""
    if hint.data and env.get(hint.data.variable, "").startswith("/"):
        return None
    return hint.data


def _decide_session(name: str, request: PlanRequest, facts: HostFacts) -> SessionPlan:
    box = request.options.box
    assert box.cpus and box.memory_mb and box.pids_limit  # The default profile sets these too.

    private = _needs_private_session(request, facts)
    return SessionPlan(
        image=request.image,
        network=box.network == "on",
        limits=Limits(box.cpus, box.memory_mb, box.pids_limit),
        private=private,
        hosts=request.hosts,
        ports=tuple(box.ports or ()),
        only_for=name if request.hosts is not None or box.browser else None,
        read_only_root=bool(box.read_only_rootfs),
        max_processes=1 if private else request.options.profile.processes_per_session,
        group=box.session_group,
        mounts=facts.mounts,
        user=facts.user,
        entry_point=request.invocation.command is None,
        packages=tuple(sorted(set(box.packages or ()))),
        browser=bool(box.browser),
    )


def _needs_private_session(request: PlanRequest, facts: HostFacts) -> bool:
    box = request.options.box
    if box.session == "private" or not request.capabilities.shared_sessions:
        return True
    if facts.mounts or not box.read_only_rootfs:
        return True
    # Neighbours have one loopback, so any of them could listen on the port.
    if box.ports:
        return True

    # Neighbours in a session can read each other's command lines.
    invocation = request.invocation
    words = invocation.command.argv if invocation.command else invocation.docker.args
    return invocation.has_secret_in_args or may_hold_a_key(words)


def _check_backend(image: str | None, box: BoxOptions, capabilities: Capabilities) -> None:
    if not capabilities.images and (image or not box.read_only_rootfs):
        asked = f"The image {image}" if image else "box.read_only_rootfs = false"
        raise BackendUnavailableError(
            f"{asked} {capabilities.why_no_images}",
            capabilities.how_to_get_images,
            phase="policy",
        )


def _check_project_lock(request: PlanRequest, facts: HostFacts) -> None:
    """Hold a project that was inferred from the command to the profile's lock, like one that the spec names."""
    profile = request.options.profile
    if facts.project is None or "host_path" not in profile.locked:
        return
    # A lock that only keeps the host's directories from servers has no quarrel with a bundle.
    if facts.project.bundle and profile.defaults.host_path is None:
        return
    if facts.project.source.written != profile.defaults.host_path:
        raise ProfileViolationError(
            f"box.host_path: the profile locks it, and the command needs {facts.project.source.written}.",
            "Run a command that needs no project, or choose another profile.",
        )


def _check_user(request: PlanRequest, facts: HostFacts) -> None:
    """Refuse to run a server as root if its `docker run` line names a user."""
    wanted = request.invocation.docker.user
    if wanted and facts.user and facts.user.uid == 0:
        raise MountNotAllowedError(
            f"args: it asks for --user {wanted}, but a process runs as the owner of its mounts, and that is root.",
            f"Give them to that user, with `chown -R {shlex.quote(wanted)} DIR`.",
        )
