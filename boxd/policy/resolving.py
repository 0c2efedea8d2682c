"""Looks up the paths of a request on the host: its mounts, its project, their owner and its installer's files."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from boxd.diagnostics import BoxKey, Fix, SetOption, UnsetOption
from boxd.errors import InvalidSpecError, MountNotAllowedError
from boxd.model.server import BoxOptions
from boxd.policy import acl
from boxd.policy.bundles import find_bundle
from boxd.policy.deciding import HostFacts, PlanRequest
from boxd.policy.env_files import check_env_files, read_env_files
from boxd.policy.installer_env import installer_env, users_variables
from boxd.policy.interpreter import wanted_release
from boxd.policy.paths import HostPath, PathPolicy, check_target, is_within, resolve
from boxd.policy.plan import Mount, Project, User
from boxd.policy.project import find_project
from boxd.policy.worktrees import mounts_for_git


def resolve_facts(request: PlanRequest, paths: PathPolicy, bundles: Path | None = None) -> HostFacts:
    """Check each path of a request, and return what was found. Raises if one may not be given. This blocks."""
    invocation = request.invocation
    command = invocation.command
    box = request.options.box
    mounts = _resolve_mounts(box, paths)

    project = None
    cwd = None
    if box.bundle:
        project, cwd = find_bundle(box.bundle, invocation, request.spec.cwd, bundles)
    # The paths in a `docker run` line are the image's, so no project is inferred from them.
    elif box.host_path or not invocation.docker.box:
        project, cwd = find_project(command, request.spec.cwd, box, mounts, paths)
    if project and project.live:
        target = check_target(project.source.written, "box.host_path")
        mounts.insert(0, Mount(project.source, target, writable=True))
    _check_nesting(mounts, project)
    if "mounts" not in request.options.profile.locked:
        for git_mount in mounts_for_git(mounts, paths):
            # If the server's user has no access to it, the server starts without it and is warned.
            with contextlib.suppress(MountNotAllowedError):
                _find_user([*mounts, git_mount], any_user=request.capabilities.any_user)
                mounts.append(git_mount)

    user = _find_user(mounts, any_user=request.capabilities.any_user)
    if box.bundle:
        # Its variables are a stranger's, so they do not steer an installer.
        release = wanted_release(command, {}, None, box.python)
        return HostFacts(tuple(mounts), project, cwd, user, python_release=release)

    callers_env = request.spec.callers_env
    return HostFacts(
        mounts=tuple(mounts),
        project=project,
        cwd=cwd,
        user=user,
        installer_env=installer_env(command, invocation.env, callers_env, project, cwd, mounts, paths),
        env_from_files=read_env_files(command, invocation.env, cwd, mounts, paths),
        env_files=check_env_files(command, cwd, mounts, paths),
        users_variables=users_variables(command, callers_env, project),
        python_release=wanted_release(command, invocation.env, cwd, box.python),
    )


def _resolve_mounts(box: BoxOptions, paths: PathPolicy) -> list[Mount]:
    mounts = []
    for index, asked in enumerate(box.mounts or ()):
        field = f"box.mounts.{index}"
        writable = asked.mode == "rw"
        source = paths.check(asked.source, field, writable=writable)
        target = check_target(asked.target or asked.source, field)
        mounts.append(Mount(source, target, writable))
    return mounts


def _check_nesting(mounts: Sequence[Mount], project: Project | None) -> None:
    """Refuse a mount whose way to its target leads through a link, or could be made to.

    The engine follows links on the way to a target, so a link inside one mount could put another mount anywhere.
    """
    for outer, inner in itertools.permutations(mounts, 2):
        if inner.target == outer.target:
            raise InvalidSpecError(
                f"box.mounts: two mounts would appear at {inner.target}.", "Remove one, or give it a target."
            )
        if not is_within(inner.target, outer.target):
            continue

        place_on_host = outer.source.resolved + inner.target.removeprefix(outer.target)
        if outer.writable:
            danger = "where the server could put a link in its way"
        elif resolve(place_on_host) != place_on_host:
            danger = "behind a link"
        else:
            continue
        raise MountNotAllowedError(
            f"box.mounts: {inner.target} would lie inside the mount {outer.target}, {danger}.",
            "Keep only one of the two.",
            fixes=_fixes_for_nesting(outer, mounts, project),
        )


def _fixes_for_nesting(outer: Mount, mounts: Sequence[Mount], project: Project | None) -> list[Fix]:
    """Return the ways out if the outer mount is the writable project, which stands first among the mounts."""
    if not (project and project.live and outer is mounts[0]):
        return []

    fixes: list[Fix] = [SetOption(BoxKey.HOST_PATH_MODE, "ro", purpose="To keep the rest of the project read-only")]
    has_other_mounts = len(mounts[1:]) > 1
    if not has_other_mounts:
        fixes.append(UnsetOption(BoxKey.MOUNTS, purpose="To let it write in all of the project"))
    return fixes


def _find_user(mounts: Sequence[Mount], *, any_user: bool) -> User | None:
    """Return the user that a process with these mounts runs as. Without mounts, the backend chooses one."""
    if not mounts:
        return None
    if any_user:
        return _find_owner(mounts)

    # This backend runs every process as the daemon's user.
    for mount in mounts:
        _check_daemons_access(mount)
    return User(os.geteuid(), os.getegid())


def _find_owner(mounts: Sequence[Mount]) -> User:
    """Return the owner of the first writable mount, or else of the first one. Raises if another mount is not theirs."""
    writable_mounts = [mount for mount in mounts if mount.writable]
    first = (writable_mounts or mounts)[0].source

    for mount in mounts:
        source = mount.source
        wanted = acl.READ | acl.WRITE if mount.writable else acl.READ
        if source.uid != first.uid and not acl.grants(source.resolved, first.uid, wanted):
            raise MountNotAllowedError(
                f"box.mounts: a process runs as the owner of its mounts, but {first.written} belongs to "
                f"uid {first.uid} and {source.written} to uid {source.uid}.",
                _how_to_give_access(mount, first.uid),
            )
    return User(first.uid, first.gid)


def _check_daemons_access(mount: Mount) -> None:
    source = mount.source
    if mount.writable and _is_on_a_read_only_file_system(source):
        raise MountNotAllowedError(
            f"box.mounts: for the daemon, {source.written} is on a read-only file system.",
            "Mount it read-only. Or, if that is the service's own hardening, run `sudo systemctl reload boxd`.",
        )

    wanted = os.R_OK
    if mount.writable:
        wanted |= os.W_OK
    if source.is_directory:
        wanted |= os.X_OK
    if not os.access(source.resolved, wanted):
        uid = os.geteuid()
        verb = "write" if mount.writable else "read"
        raise MountNotAllowedError(
            f"box.mounts: the process runs as the daemon's user (uid {uid}), who may not {verb} {source.written}.",
            _how_to_give_access(mount, uid),
        )


def _is_on_a_read_only_file_system(source: HostPath) -> bool:
    try:
        return bool(os.statvfs(source.resolved).f_flag & os.ST_RDONLY)
    except OSError:  # It was there a moment ago.
        raise source.changed() from None


def _how_to_give_access(mount: Mount, uid: int) -> str:
    path = shlex.quote(mount.source.resolved)
    permissions = "rwX" if mount.writable else "rX"
    return f"Run `chown -R {uid} {path}`, or `setfacl -R -m u:{uid}:{permissions} {path}`."
