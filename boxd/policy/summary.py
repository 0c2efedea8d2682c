"""Sums up what a plan allows, for the API."""

from dataclasses import asdict
from typing import Any

from boxd.policy.plan import Plan, RemotePlan


def summary(plan: Plan | RemotePlan) -> dict[str, Any]:
    """Return the `sandbox` object of a reply. It holds no value of the server's `env`."""
    if isinstance(plan, RemotePlan):
        return {"remote": plan.host}

    session = plan.session
    project = None
    mounts = list(session.mounts)
    if plan.project:
        project = {"path": plan.project.source.written, "writable": plan.project.live}
        if plan.project.live:  # It is then one of the mounts too, and is shown only once.
            mounts = [mount for mount in mounts if mount.source != plan.project.source]

    return {
        "network": session.network_setting,
        "ports": list(session.ports),
        "project": project,
        "mounts": [{"path": mount.source.written, "writable": mount.writable} for mount in mounts],
        "read_only_rootfs": session.read_only_root,
        "persist": plan.persist,
        "private": session.private,
        "as_root": session.user is not None and session.user.uid == 0,
        "limits": asdict(session.limits) | {"disk_mb": plan.disk_mb},
    }
