"""spec + profile + config -> plan."""

import itertools
import json
import os
import re
import shlex
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from boxd.commandline.command import Command, parse_command
from boxd.commandline.docker_run import DockerRun, is_docker, read_docker_run
from boxd.commandline.forms import Line, plain_line, shell_scripts
from boxd.commandline.project_settings import VARIABLE_OF
from boxd.diagnostics import BoxKey, Notice, NoticeCode, UnsetOption
from boxd.errors import BackendUnavailableError, InvalidSpecError, MountNotAllowedError, ProfileViolationError
from boxd.model.base import describe
from boxd.model.config import Config
from boxd.model.hosts import INDEXES, Rule, parse_rule
from boxd.model.keys import may_hold_a_key
from boxd.model.profile import NETWORKS, Profile, has_indexes
from boxd.model.raw import secret_references, unescape
from boxd.model.server import BoxOptions, ServerSpec
from boxd.policy import acl, needs
from boxd.policy.hosts import bounded
from boxd.policy.installer_env import installer_env, users_variables
from boxd.policy.interpreter import wanted_release
from boxd.policy.paths import PathPolicy, check_target, resolve, within
from boxd.policy.plan import Abilities, Limits, Mount, NetworkCeiling, Plan, Project, SessionPlan, User
from boxd.policy.project import find_project

_SECRET_IN_ARGS = "A secret in `args` shows in the host's process list. If the server can, have it read `env` instead."


def make_plan(
    name: str,
    spec: ServerSpec,
    config: Config,
    own_files: Iterable[Path],
    abilities: Abilities,
    secrets: Mapping[str, str] | None = None,
) -> Plan:
    """Check a spec against the policy as it stands now. This reads the file system.

    Only a plan that is to run needs `secrets`. Its errors and warnings must then be masked.
    """
    command, run = _read_command(spec, secrets)
    project_settings = {file: run.env.pop(variable) for file, variable in VARIABLE_OF.items() if variable in run.env}
    shows_a_secret = any(map(secret_references, spec.args))
    asked_for = _asked_of(spec.box, run)
    profile, box = apply_profile(asked_for, config)
    # The default profile sets these, and every profile inherits from it.
    assert box.cpus and box.memory_mb and box.pids_limit and box.startup_timeout_sec
    image = box.image or config.image
    if not abilities.images and (image or not box.read_only_rootfs):
        asked = f"The image {image}" if image else "box.read_only_rootfs = false"
        raise BackendUnavailableError(
            f"{asked} needs Docker, and this daemon uses bubblewrap, which runs the host's own programs.",
            "Install Docker Engine (on Debian, `sudo apt-get install docker.io`), join the docker group and run "
            "`boxd shutdown`; for a service, `boxd service install --backend docker` instead. "
            "`boxd doctor` tells why it is not in use.",
            phase="policy",
        )
    paths = path_policy(config, own_files)

    mounts = []
    for index, mount in enumerate(box.mounts or ()):
        field, writable = f"box.mounts.{index}", mount.mode == "rw"
        source = paths.check(mount.source, field, writable=writable)
        mounts.append(Mount(source, check_target(mount.target or mount.source, field), writable))
    project, cwd = find_project(command, spec.cwd, box, mounts, paths) if not run.box or box.host_path else (None, None)
    if project and "host_path" in profile.locked and project.source.written != profile.defaults.host_path:
        raise ProfileViolationError(
            f"box.host_path: the profile locks it, and the command needs {project.source.written}.",
            "Run a command that needs no project, or choose another profile.",
        )
    if project and project.live:
        mounts.insert(0, Mount(project.source, check_target(project.source.written, "box.host_path"), writable=True))
    _check_nesting(mounts)

    user = _owner(mounts) if abilities.any_user else _daemons_user(mounts)
    if run.user and user and user.uid == 0:
        raise MountNotAllowedError(
            f"args: it asks for --user {run.user}, but a process runs as the owner of its mounts, and that is root.",
            f"Give them to that user, with `chown -R {shlex.quote(run.user)} DIR`.",
        )
    private = box.session == "private" or bool(mounts) or not box.read_only_rootfs
    # Neighbours in a session can read each other's command lines.
    shows_a_key = shows_a_secret or may_hold_a_key(command.argv if command else run.args)
    private = private or shows_a_key or not abilities.shared_sessions
    hosts = _hosts("network", box, profile)
    session = SessionPlan(
        image=image,
        network=box.network == "on",
        limits=Limits(box.cpus, box.memory_mb, box.pids_limit),
        private=private,
        hosts=hosts,
        only_for=None if hosts is None else name,
        read_only_root=bool(box.read_only_rootfs),
        max_processes=1 if private else profile.processes_per_session,
        group=box.session_group,
        mounts=tuple(mounts),
        user=user,
        entry_point=command is None,
    )
    plan = Plan(
        name=name,
        command=command,
        args=tuple(run.args),
        entrypoint=run.entrypoint,
        env=run.env,
        users_variables=users_variables(command, spec.callers_env, project),
        project_settings=project_settings,
        cwd=run.cwd or cwd,
        project=project,
        session=session,
        persist=bool(box.persist),
        install_network=box.install_network == "on",
        install_hosts=_hosts("install_network", box, profile),
        install_indexes=has_indexes(box.install_network),
        installer_env=installer_env(command, run.env, spec.callers_env, project, cwd, mounts, paths),
        python_release=wanted_release(command, run.env, cwd),
        leeway={key: _leeway(key, asked_for, config) for key in NETWORKS},
        constraints=tuple(box.constraints or ()),
        exclude_newer=box.exclude_newer,
        startup_timeout_sec=box.startup_timeout_sec,
        warnings=(),
        ceilings=_ceilings(profile),
    )
    needed = needs.find_needs(plan, paths)
    if plan.persist:
        plan = replace(plan, data_in_home=needed.unplaced)
        needed = replace(needed, unplaced=None)
    warnings = [Notice(NoticeCode.OPTION_IGNORED, message) for message in run.warnings]
    warnings += _warnings(user, project)
    warnings += needs.warnings(needed, paths)
    if shows_a_secret:
        warnings.append(Notice(NoticeCode.SECRET_IN_ARGS, _SECRET_IN_ARGS))
    return replace(plan, warnings=tuple(warnings))


def path_policy(config: Config, own_files: Iterable[Path]) -> PathPolicy:
    return PathPolicy(config.allowed_mount_roots, [*own_files, *([Path(config.tls.key_file)] if config.tls else [])])


def _read_command(spec: ServerSpec, secrets: Mapping[str, str] | None) -> tuple[Command | None, DockerRun]:
    """The command, unless the server is an image's entry point; and all else that the command line says."""
    if secret_references(spec.command or ""):
        raise InvalidSpecError("command: a secret is filled in only in `env` and `args`.", "Move it there.")
    # A word may be a whole line that is still to be split, so until then a mark stands for each secret.
    marks = {name: f"secret{uuid.uuid4().hex}" for name in spec.secret_names()}
    values = {mark: (secrets or {}).get(name, f"${{secret:{name}}}") for name, mark in marks.items()}

    def filled(word: str) -> str:
        return re.sub("secret[0-9a-f]{32}", lambda found: values.get(found[0], found[0]), word)

    words = [unescape(word, marks) for word in spec.args]
    line = plain_line([spec.command, *words]) if spec.command else Line(words, {})
    if any(filled(script) != script for script in shell_scripts(line.argv)):
        raise InvalidSpecError(
            "args: a shell would read the secret in its script as code.",
            'Put the secret in `env`, and write "$NAME" in the script.',
        )
    argv = list(map(filled, line.argv))
    env = {key: unescape(value, secrets) for key, value in spec.env.items()}
    env |= {key: filled(value) for key, value in line.env.items()}
    if not spec.command:
        return None, DockerRun(args=argv, env=env)
    if not is_docker(argv):
        return parse_command(argv), DockerRun(env=env)
    run = read_docker_run(argv)
    return None, replace(run, env=env | run.env)


def _asked_of(box: BoxOptions, run: DockerRun) -> BoxOptions:
    """The spec's options win over those of its `docker run` line, and both have their mounts."""
    if not run.box:
        return box
    own = box.model_dump(exclude_none=True)
    mounts = [*run.box.get("mounts", ()), *own.get("mounts", ())]
    try:
        ServerSpec.model_validate({"command": "docker", "env": dict.fromkeys(run.env, "")})
        return BoxOptions.model_validate(run.box | own | {"mounts": mounts or None})
    except ValidationError as error:
        raise InvalidSpecError(f"args: in the `docker run` line, {describe(error)}", "Correct that option.") from None


def _warnings(user: User | None, project: Project | None) -> Iterator[Notice]:
    if user and user.uid == 0:
        yield Notice(
            NoticeCode.RUNS_AS_ROOT,
            "This server runs as root (without capabilities), because root owns its mounts. "
            "To avoid that, give them to another user with chown.",
        )
    if project and project.script and "node_modules" not in project.script:
        script = f"{project.source.written}/{project.script}"
        if not any(os.path.exists(script + ending) for ending in ("", ".js")):
            message = f"{script} does not exist. Correct the path, or build the project first."
            yield Notice(NoticeCode.PATH_MISSING, message)


def apply_profile(asked: BoxOptions, config: Config) -> tuple[Profile, BoxOptions]:
    name = asked.profile or config.default_profile
    if name not in config.offered_profiles:
        error = ProfileViolationError if name in config.profiles else InvalidSpecError
        raise error(
            f"box.profile: this daemon offers no profile {name!r}.",
            f"Choose from {', '.join(sorted(config.offered_profiles))}.",
        )
    profile = config.profiles[name]
    given = {key: value for key, value in asked if value is not None}
    for key in profile.locked:
        if key in given and _reach(key, given[key]) != _reach(key, getattr(profile.defaults, key)):
            locked_to = json.dumps(profile.defaults.model_dump(mode="json")[key])
            raise ProfileViolationError(
                f"box.{key}: the profile {name!r} locks it to {locked_to}.",
                "Choose another profile.",
                fixes=[UnsetOption(BoxKey(key), purpose="To keep this one")],
            )
    for key, ceiling in profile.ceilings.numbers().items():
        if given.get(key, 0) > ceiling:
            raise ProfileViolationError(
                f"box.{key}: {given[key]} is above the ceiling of {ceiling:g} in the profile {name!r}.",
                f"Ask for at most {ceiling:g}, or raise {key} under [profiles.{name}.ceilings] in boxd.toml.",
            )
    return profile, profile.defaults.model_copy(update=given)


def _reach(key: str, value: object) -> object:
    """Two ways to write one network are the same to a lock."""
    if key not in NETWORKS or value == "on":
        return value
    if value == INDEXES:
        return {INDEXES}
    return set(value) if isinstance(value, list) else set()


def _hosts(key: str, box: BoxOptions, profile: Profile) -> tuple[Rule, ...] | None:
    """The rules of a network that is a list, within the profile's bounds."""
    asked, ceiling = getattr(box, key), profile.ceilings.hosts().get(key)

    def beyond(what: str) -> ProfileViolationError:
        return ProfileViolationError(
            f"box.{key}: {what} is beyond the hosts that its profile allows ({', '.join(ceiling or ()) or 'none'}).",
            f"Ask for those alone, or add it to {key} under the profile's ceilings in boxd.toml.",
        )

    if asked == "on" and ceiling is not None:
        raise beyond('"on"')
    if asked in ("on", "off"):
        return None
    if key == "install_network" and has_indexes(asked):
        if ceiling is not None:
            raise beyond('"indexes"')
        # Which hosts that stands for is known only when an install starts.
        asked = [entry for entry in asked if entry != INDEXES] if isinstance(asked, list) else []
    rules = []
    for entry in asked if isinstance(asked, list) else ():
        rule = parse_rule(entry)
        allowed = rule if ceiling is None else bounded(rule, list(map(parse_rule, ceiling)))
        if allowed is None:
            raise beyond(entry)
        rules.append(allowed)
    return tuple(rules)


def _ceilings(profile: Profile) -> dict[str, float]:
    """The most that a spec may ask of each limit. A limit that the profile locks stays at its default."""
    ceilings = profile.ceilings.numbers()
    return ceilings | {key: getattr(profile.defaults, key) for key in ceilings if key in profile.locked}


def _leeway(key: str, asked: BoxOptions, config: Config) -> NetworkCeiling:
    profile = config.profiles[name := asked.profile or config.default_profile]
    default, ceiling = getattr(profile.defaults, key), profile.ceilings.hosts().get(key)
    inherited = default if getattr(asked, key) is None and isinstance(default, list) else ()
    if (default if getattr(asked, key) is None else getattr(asked, key)) == INDEXES:
        inherited = [INDEXES]
    rules = None if ceiling is None else tuple(map(parse_rule, ceiling))
    return NetworkCeiling(key, name, tuple(inherited), key in profile.locked, rules)


def _check_nesting(mounts: Sequence[Mount]) -> None:
    """The engine follows links on the way to a target, so one inside a mount could put another mount anywhere."""
    for outer, inner in itertools.permutations(mounts, 2):
        if inner.target == outer.target:
            raise InvalidSpecError(
                f"box.mounts: two mounts would appear at {inner.target}.", "Remove one, or give it a target."
            )
        place = outer.source.resolved + inner.target.removeprefix(outer.target)
        if within(inner.target, outer.target) and (outer.writable or resolve(place) != place):
            raise MountNotAllowedError(
                f"box.mounts: {inner.target} would lie inside the mount {outer.target}, "
                + ("where the server could put a link in its way." if outer.writable else "behind a link."),
                'Remove it, or mount it somewhere else with {"source": ..., "target": ...}.',
            )


def _owner(mounts: Sequence[Mount]) -> User | None:
    """Whom a process with these mounts runs as: the owner of the first writable one, or else of the first."""
    if not mounts:
        return None
    leader = next((mount for mount in mounts if mount.writable), mounts[0]).source
    for mount in mounts:
        source, wanted = mount.source, acl.READ | acl.WRITE * mount.writable
        if source.uid != leader.uid and not acl.grants(source.resolved, leader.uid, wanted):
            path, permissions = shlex.quote(source.resolved), "rwX" if mount.writable else "rX"
            raise MountNotAllowedError(
                f"box.mounts: a process runs as the owner of its mounts, but {leader.written} belongs to "
                f"uid {leader.uid} and {source.written} to uid {source.uid}.",
                f"Run `chown -R {leader.uid} {path}`, or `setfacl -R -m u:{leader.uid}:{permissions} {path}`.",
            )
    return User(leader.uid, leader.gid)


def _daemons_user(mounts: Sequence[Mount]) -> User | None:
    """Where a process can only be the daemon's user, that user must have the mounts' permissions."""
    for mount in mounts:
        source = mount.source
        if mount.writable and os.statvfs(source.resolved).f_flag & os.ST_RDONLY:
            raise MountNotAllowedError(
                f"box.mounts: for the daemon, {source.written} is on a read-only file system.",
                "Mount it read-only. Or, if that is the service's own hardening, run `sudo systemctl reload boxd`.",
            )
        if not os.access(source.resolved, os.R_OK | os.W_OK * mount.writable | os.X_OK * source.is_directory):
            uid, path = os.geteuid(), shlex.quote(source.resolved)
            raise MountNotAllowedError(
                f"box.mounts: the process runs as the daemon's user (uid {uid}), who may not "
                f"{'write' if mount.writable else 'read'} {source.written}.",
                f"Run `chown -R {uid} {path}`, or `setfacl -R -m u:{uid}:{'rwX' if mount.writable else 'rX'} {path}`.",
            )
    return User(os.geteuid(), os.getegid()) if mounts else None
