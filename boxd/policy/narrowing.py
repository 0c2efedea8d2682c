"""Whether a process that began under one policy has anything that a later one would not give it."""

from dataclasses import astuple

from boxd.model.config import Config
from boxd.policy.hosts import bounded
from boxd.policy.plan import Plan, SessionPlan


def may_narrow(old: Config, new: Config) -> bool:
    """Whether any spec could get less under `new`."""
    keys = ("profiles", "default_profile", "allowed_profiles", "image", "tls")
    is_same = all(getattr(old, key) == getattr(new, key) for key in keys)
    return not (is_same and set(old.allowed_mount_roots) <= set(new.allowed_mount_roots))


def excess(had: Plan, now: Plan) -> str | None:
    """The option of which `had` has more than `now`, for one spec. A policy that only widens gives None."""
    old, new = had.session, now.session
    found = {
        "network": _reaches_further(old, new),
        "image": old.image != new.image,
        "limits": any(a > b for a, b in zip(astuple(old.limits), astuple(new.limits), strict=True)),
        "read_only_rootfs": new.read_only_root and not old.read_only_root,
        "session": (new.private and not old.private) or old.group != new.group,
        "mounts": not _mounts(old) <= _mounts(new) | {(source, target, False) for source, target, _ in _mounts(new)},
        "host_path": bool(had.project and not now.project),
        "persist": had.persist and not now.persist,
    }
    return next((option for option, is_more in found.items() if is_more), None)


def _reaches_further(old: SessionPlan, new: SessionPlan) -> bool:
    if new.network or old.network:
        return not new.network
    return any(bounded(rule, new.hosts or ()) != rule for rule in old.hosts or ())


def _mounts(plan: SessionPlan) -> set[tuple[str, str, bool]]:
    return {(mount.source.resolved, mount.target, mount.writable) for mount in plan.mounts}
