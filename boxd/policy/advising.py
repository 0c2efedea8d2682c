"""Words the warnings about a plan. A warning never changes what a server gets."""

import os
from collections.abc import Sequence

from boxd.diagnostics import AddMount, GiveNetwork, Notice, NoticeCode
from boxd.model.hints import DataFile
from boxd.policy.invocation import Invocation
from boxd.policy.needs import NeededPath, find_needs
from boxd.policy.paths import PathPolicy, directory_of, resolve
from boxd.policy.plan import Plan, Project

_RUNS_AS_ROOT = (
    "This server runs as root (without capabilities), because root owns its mounts. "
    "To avoid that, give them to another user with chown."
)
_SECRET_IN_ARGS = "A secret in `args` shows in the host's process list. If the server can, have it read `env` instead."


def find_warnings(plan: Plan, invocation: Invocation, paths: PathPolicy) -> tuple[Notice, ...]:
    """Return all that a user should know before the plan runs. This blocks."""
    warnings = [Notice(NoticeCode.OPTION_IGNORED, message) for message in invocation.docker.warnings]
    if plan.session.user and plan.session.user.uid == 0:
        warnings.append(Notice(NoticeCode.RUNS_AS_ROOT, _RUNS_AS_ROOT))
    if plan.project:
        warnings += _check_script(plan.project)

    needs = find_needs(plan, paths)
    warnings += [path_warning(needed, paths) for needed in needs.paths]
    if needs.is_offline and needs.hint.hosts:
        warnings.append(_network_warning(needs.hint.hosts))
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


def _check_script(project: Project) -> list[Notice]:
    # A script under node_modules appears only with the install.
    if not project.script or "node_modules" in project.script:
        return []
    script = f"{project.source.written}/{project.script}"
    # Node adds the ending itself.
    if os.path.exists(script) or os.path.exists(f"{script}.js"):
        return []
    return [Notice(NoticeCode.PATH_MISSING, f"{script} does not exist. Correct the path, or build the project first.")]


def _network_warning(hosts: Sequence[str]) -> Notice:
    message = "This server is known to need a network, and has none."
    return Notice(NoticeCode.NEEDS_NETWORK, message, (GiveNetwork(tuple(hosts)),))


def _data_warning(data: DataFile) -> Notice:
    message = "This server keeps its data beside its own code, which is read-only."
    fix = AddMount(None, writable=True, variable=f"{data.variable}=DIR/{data.file}")
    return Notice(NoticeCode.DATA_BESIDE_CODE, message, (fix,))
