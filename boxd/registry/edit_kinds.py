"""Decides what an edit of a server, or of an agent's binding, means for a process that runs. No I/O."""

from dataclasses import replace
from enum import Enum, auto

from boxd.model.edits import keys_for_a_new_process
from boxd.model.raw import secret_references
from boxd.model.server import ServerSpec
from boxd.policy.narrowing import excess
from boxd.policy.plan import Plan, RemotePlan

# An edit of one of these takes nothing from a process, unless a key goes with it or the new plan gives less. An edit of
# any other key is taken to narrow, so a key that is added to the spec later is safe before anyone has thought about it.
_PROGRAM_KEYS = {"command", "args", "env", "cwd", "url", "headers", "sharing", "legacy_protocol"}
_INSTALL_OPTIONS = {"image", "install_network", "constraints", "exclude_newer", "python", "node", "build", "setup"}
_INSTALL_OPTIONS |= {"bundle"}
_SANDBOX_OPTIONS = {"host_path", "host_path_mode", "mounts", "network", "cpus", "memory_mb", "pids_limit", "disk_mb"}
_SANDBOX_OPTIONS |= {"read_only_rootfs", "profile", "session", "session_group", "persist", "packages", "browser"}
_SANDBOX_OPTIONS |= {"ports"}
_KNOWN_KEYS = _PROGRAM_KEYS | {f"box.{option}" for option in _INSTALL_OPTIONS | _SANDBOX_OPTIONS}


class EditKind(Enum):
    """What becomes of a process."""

    # It goes on, under the new switches, timeouts and trust.
    LIVE = auto()
    # It finishes the calls that it has, and new calls go to a new process.
    REPLACES = auto()
    # It has something that it must no longer have, and is stopped at once.
    NARROWS = auto()


def kind_of_edit(had: ServerSpec, now: ServerSpec) -> EditKind:
    """Judge by the specs alone. Both have the agent's keys in them. Also ask `gives_less`, if there is a new plan."""
    keys = keys_for_a_new_process(had, now)
    if not keys:
        return EditKind.LIVE
    if ends_sharing(had, now) or not keys <= _KNOWN_KEYS or _loses_a_key(had, now):
        return EditKind.NARROWS
    return EditKind.REPLACES


def ends_sharing(had: ServerSpec, now: ServerSpec) -> bool:
    """Tell whether clients that have a process in common may no longer have one."""
    return had.sharing == "shared" and now.sharing != "shared"


def gives_less(had: Plan | RemotePlan, now: Plan | RemotePlan | None, spec: ServerSpec) -> bool:
    """Tell whether a process of `spec` has anything that its server's new plan lacks. None is a refused plan."""
    if isinstance(had, RemotePlan) and isinstance(now, RemotePlan):
        return had.host != now.host
    if not isinstance(had, Plan) or not isinstance(now, Plan):
        return True

    old = had.session
    new = now.session
    loses_software = (old.browser and not new.browser) or not set(old.packages) <= set(new.packages)
    # Another image is another version of the program, and no less of a sandbox.
    on_the_new_image = replace(had, session=replace(old, image=new.image))
    return loses_software or _loses_a_variable(had, now, spec) or excess(on_the_new_image, now) is not None


def _loses_a_variable(had: Plan, now: Plan, spec: ServerSpec) -> bool:
    """A command line can set variables too, as `docker run -e` and `--env-file` do."""
    # A plan that is made to check a spec has no secrets filled in, and `_loses_a_key` has compared the spec's own.
    has_secrets_in_args = any(secret_references(word) for word in spec.args)
    return any(
        name not in now.env or (value != now.env[name] and not has_secrets_in_args)
        for name, value in had.env.items()
        if name not in spec.env
    )


def _loses_a_key(had: ServerSpec, now: ServerSpec) -> bool:
    """Any value of `env` or `headers` may be a key. In a command line or a URL, keys are told by their looks."""
    return not (
        had.env.items() <= now.env.items()
        and (had.headers or {}).items() <= (now.headers or {}).items()
        and had.secret_names() <= now.secret_names()
        and set(had.written_keys()) <= set(now.written_keys())
    )
