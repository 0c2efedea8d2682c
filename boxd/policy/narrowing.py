"""Tells whether a running process has anything that a newer policy would not give it. No I/O."""

from boxd.model.config import Config
from boxd.policy.hosts import bounded
from boxd.policy.plan import Limits, Mount, Plan, SessionPlan

# Besides the mount roots, these keys of the config have a say in a plan.
_PLANNING_KEYS = ("profiles", "default_profile", "allowed_profiles", "image", "tls")


def may_narrow(old: Config, new: Config) -> bool:
    """Return whether any spec could get less under the config `new`."""
    if any(getattr(old, key) != getattr(new, key) for key in _PLANNING_KEYS):
        return True
    return any(root not in new.allowed_mount_roots for root in old.allowed_mount_roots)


def excess(had: Plan, now: Plan) -> str | None:
    """Return the first option of which one spec `had` more than it would get `now`, or None if there is none."""
    old = had.session
    new = now.session
    had_more = {
        "network": _reaches_further(old, new),
        "ports": not set(old.ports) <= set(new.ports),
        "image": old.image != new.image,
        "limits": _has_higher_limit(old.limits, new.limits),
        "disk_mb": had.disk_mb > now.disk_mb,
        "read_only_rootfs": new.read_only_root and not old.read_only_root,
        "session": (new.private and not old.private) or old.group != new.group,
        "mounts": not all(_still_gives(new, mount) for mount in old.mounts),
        "host_path": had.project is not None and now.project is None,
        "persist": had.persist and not now.persist,
    }
    return next((option for option, is_more in had_more.items() if is_more), None)


def _reaches_further(old: SessionPlan, new: SessionPlan) -> bool:
    if new.network:
        return False
    if old.network:
        return True
    return any(bounded(rule, new.hosts or ()) != rule for rule in old.hosts or ())


def _has_higher_limit(old: Limits, new: Limits) -> bool:
    return old.cpus > new.cpus or old.memory_mb > new.memory_mb or old.pids_limit > new.pids_limit


def _still_gives(session: SessionPlan, old: Mount) -> bool:
    for mount in session.mounts:
        is_same_place = mount.source.resolved == old.source.resolved and mount.target == old.target
        if is_same_place and (mount.writable or not old.writable):
            return True
    return False
