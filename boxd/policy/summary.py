"""What a plan allows, as the API shows it."""

from dataclasses import asdict
from typing import Any

from boxd.policy.plan import Plan, RemotePlan


def summary(plan: Plan | RemotePlan) -> dict[str, Any]:
    if isinstance(plan, RemotePlan):
        return {"remote": plan.host}
    session, project = plan.session, plan.project
    return {
        "network": session.network_setting,
        "project": project and {"path": project.source.written, "writable": project.live},
        "mounts": [
            {"path": mount.source.written, "writable": mount.writable}
            for mount in session.mounts
            if not (project and project.live and mount.source == project.source)
        ],
        "read_only_rootfs": session.read_only_root,
        "persist": plan.persist,
        "private": session.private,
        "as_root": bool(session.user and session.user.uid == 0),
        "limits": asdict(session.limits),
    }
