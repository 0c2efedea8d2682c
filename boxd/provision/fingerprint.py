"""Tells whether the host's files that a process starts from have changed, without reading or copying them."""

import os

from boxd.errors import BoxdError
from boxd.files import CACHES, UnknownFingerprintError, fingerprint_directory, fingerprint_file
from boxd.policy.paths import HostPath
from boxd.policy.plan import Plan
from boxd.provision.project_files import LEFT_OUT


def fingerprint(plan: Plan) -> int | None:
    """Return a number that changes when a plan's project or writable mounts do, or None if that cannot be told.

    This blocks. Two numbers can be compared only within one run of the daemon, so do not store them.
    """
    total = 0
    try:
        if plan.project and not plan.project.live:
            with plan.project.source.open_directory() as top:
                total += fingerprint_directory(top, LEFT_OUT, skips_venvs=True)
        for mount in plan.session.mounts:
            if mount.writable:
                total += _fingerprint_mount(mount.source)
    except (OSError, BoxdError, UnknownFingerprintError):
        return None
    return total


def _fingerprint_mount(source: HostPath) -> int:
    if not source.is_directory:
        return fingerprint_file(source.resolved, os.lstat(source.resolved))
    with source.open_directory() as top:
        return fingerprint_directory(top, CACHES)
