"""Words the warnings about a plan. A warning never changes what a server gets."""

import os
from collections.abc import Collection, Sequence

from boxd.diagnostics import AddMount, AllowRoot, BoxKey, GiveNetwork, Notice, NoticeCode, SetOption
from boxd.model.hints import DataFile
from boxd.policy.invocation import Invocation
from boxd.policy.needs import NeededPath, find_needs
from boxd.policy.paths import PathPolicy, directory_of, is_within, resolve
from boxd.policy.plan import Plan, Project
from boxd.policy.project import has_build_script
from boxd.policy.software_needs import NeededSoftware, software_for_hint
from boxd.policy.worktrees import missing_git_directory

_RUNS_AS_ROOT = (
    "This server runs as root (without capabilities), because root owns its mounts. "
    "To avoid that, give them to another user with chown."
)
_SECRET_IN_ARGS = "A secret in `args` shows in the host's process list. If the server can, have it read `env` instead."


def find_warnings(
    plan: Plan, invocation: Invocation, paths: PathPolicy, locked: Collection[str] = ()
) -> tuple[Notice, ...]:
    """Return all that a user should know before the plan runs. Its profile has `locked` these options. This blocks."""
    warnings = [Notice(NoticeCode.OPTION_IGNORED, message) for message in invocation.docker.warnings]
    if plan.session.user and plan.session.user.uid == 0:
        warnings.append(Notice(NoticeCode.RUNS_AS_ROOT, _RUNS_AS_ROOT))
    if plan.project and not plan.build:
        warnings += _check_script(plan.project)

    needs = find_needs(plan, paths)
    warnings += [path_warning(needed, paths) for needed in needs.paths]
    warnings += _git_directory_warnings(plan, paths)
    if needs.is_offline and needs.hint.hosts:
        warnings.append(_network_warning(needs.hint.hosts))
    if not invocation.asked.image:
        lacking = software_for_hint(plan, needs.hint)
        warnings += [_software_warning(each, locked) for each in lacking if _is_left_open(each.key, invocation)]
    # A server that keeps its HOME is pointed at that instead.
    if needs.data_beside_code and not plan.data_in_home:
        warnings.append(_data_warning(needs.data_beside_code))

    if invocation.has_secret_in_args:
        warnings.append(Notice(NoticeCode.SECRET_IN_ARGS, _SECRET_IN_ARGS))
    return tuple(warnings)


def path_warning(needed: NeededPath, paths: PathPolicy) -> Notice:
    """Return the warning about a path that the server names and is not given. This blocks.

    No message may show a value of `env`. If such a value is itself the path to mount, it is written $NAME.
    """
    if needed.variable:
        subject = f"env.{needed.variable} names a host path that"
    else:
        subject = f"{needed.path} is a host path that"

    if needed.protection:
        reason = "" if needed.variable else f" ({needed.protection})"
        advice = "Keep what it needs in a directory of its own, and mount that."
        return Notice(NoticeCode.PATH_PROTECTED, f"{subject} no server is given{reason}. {advice}")

    is_hidden = needed.variable is not None and needed.source == needed.path
    shown_source = f"${needed.variable}" if is_hidden else needed.source
    if needed.is_missing:
        fix = AddMount(shown_source, writable=True, purpose="If the server makes it")
        return Notice(NoticeCode.PATH_MISSING, f"{subject} does not exist. Check that it is correct.", (fix,))

    if paths.under_a_root(resolve(needed.source)):
        new_root = None
    elif is_hidden and not os.path.isfile(needed.source):
        new_root = shown_source
    else:
        new_root = directory_of(needed.source)
    fix = AddMount(shown_source, needed.writable, must_be_created=not os.path.exists(needed.source), new_root=new_root)
    verb = "be able to write" if needed.writable else "see"
    return Notice(NoticeCode.PATH_NOT_MOUNTED, f"{subject} the server will not {verb}.", (fix,))


def mount_for_a_write(directory: str, plan: Plan) -> AddMount:
    """Return the mount that lets the server write in a directory of the host, in a form that can be pasted."""
    mounted = [mount.target for mount in plan.session.mounts if mount.target == mount.source.written]
    if not os.path.isdir(directory):
        directory = next((path for path in reversed(mounted) if is_within(directory, path)), directory)

    for name, value in plan.env.items():
        # A value of `env` is masked unless it is a mount's path as well, so its variable must stand for it.
        named = value.rstrip("/")
        is_public = any(is_within(path, named) for path in mounted)
        if named.count("/") > 1 and is_within(directory, named) and not is_public:
            return AddMount(f"${name}", writable=True)
    return AddMount(directory, writable=True)


def _git_directory_warnings(plan: Plan, paths: PathPolicy) -> list[Notice]:
    """Warn of each mounted worktree whose git directory the policy could not add."""
    warnings = []
    for mount in plan.session.mounts:
        directory = missing_git_directory(mount.source.resolved, plan.session.mounts)
        if directory is None:
            continue
        subject = f"{directory} is the git directory of {mount.source.written}"
        protection = paths.protection(directory, writable=mount.writable)
        if protection:
            warnings.append(Notice(NoticeCode.PATH_PROTECTED, f"{subject}, and no server is given it ({protection})."))
        else:
            fix = AddMount(directory, mount.writable) if paths.under_a_root(directory) else AllowRoot(directory)
            warnings.append(Notice(NoticeCode.PATH_NOT_MOUNTED, f"{subject}, and the server will not see it.", (fix,)))
    return warnings


def _check_script(project: Project) -> list[Notice]:
    # A script under node_modules appears only with the install.
    if not project.script or "node_modules" in project.script:
        return []
    script = f"{project.source.written}/{project.script}"
    on_host = f"{project.source.resolved}/{project.script}"
    # Node adds the ending itself.
    if os.path.exists(on_host) or os.path.exists(f"{on_host}.js") or has_build_script(project):
        return []
    advice = "Correct the path, or set box.build to the command that makes it."
    return [Notice(NoticeCode.PATH_MISSING, f"{script} does not exist. {advice}")]


def _network_warning(hosts: Sequence[str]) -> Notice:
    message = "This server is known to need a network, and has none."
    return Notice(NoticeCode.NEEDS_NETWORK, message, (GiveNetwork(tuple(hosts)),))


def _is_left_open(key: BoxKey, invocation: Invocation) -> bool:
    """Tell whether the spec says nothing of an option. A list of packages may still lack one."""
    return key == BoxKey.PACKAGES or getattr(invocation.asked, key) is None


def _software_warning(needed: NeededSoftware, locked: Collection[str]) -> Notice:
    if needed.key in locked:
        message = f"This server is known to need {needed.describe()}, and its profile locks box.{needed.key}."
        return Notice(NoticeCode.NEEDS_SOFTWARE, message, (SetOption(BoxKey.PROFILE, purpose="To use another"),))
    message = f"This server is known to need {needed.describe()}, and does not ask for that."
    return Notice(NoticeCode.NEEDS_SOFTWARE, message, (SetOption(needed.key, needed.value),))


def _data_warning(data: DataFile) -> Notice:
    message = "This server keeps its data beside its own code, which is read-only."
    fix = AddMount(None, writable=True, variable=f"{data.variable}=DIR/{data.file}")
    return Notice(NoticeCode.DATA_BESIDE_CODE, message, (fix,))
