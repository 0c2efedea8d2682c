"""Builds the settings of a session's container, in the form that the engine's API takes.

All of the container's hardening is here, except for the seccomp profile. Nothing in this module does I/O.
"""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from boxd.backends import Image
from boxd.backends.docker import host_tools, scripts
from boxd.backends.local.users import KEEPER
from boxd.model.config import MEGABYTE
from boxd.policy.paths import normalize
from boxd.policy.plan import SessionPlan

# The body of a request to create a container.
ContainerConfig = dict[str, Any]
# One entry in the list of a container's mounts.
BindMount = dict[str, Any]

# Every container has this label, whose value is the id of the daemon's home. A daemon finds its own containers by it.
HOME_LABEL = "boxd.home"

_NANO_CPUS_PER_CPU = 1e9
_READ_ONLY_TMPFS_OPTIONS = "ro,mode=755,size=65536"


def bind_mount(source: str | Path, target: str, *, writable: bool) -> BindMount:
    """Describe a mount that shows the host's `source` at `target` in a container."""
    return {
        "Type": "bind",
        "Source": str(source),
        "Target": target,
        "ReadOnly": not writable,
        # If another file system is mounted below a read-only source, an older engine would leave it writable. So a
        # read-only mount brings none of them along, and the module `read_only` mounts them one by one.
        "BindOptions": {"NonRecursive": not writable},
    }


def session_config(
    plan: SessionPlan,
    image: Image,
    own_mounts: Sequence[BindMount],
    *,
    home_id: str,
    network: str,
    host_cpus: int,
    seccomp_profile: str,
) -> ContainerConfig:
    """Build the settings of a container that enforces a session plan.

    `own_mounts` are those that boxd needs besides the plan's. `network` is the id of a Docker network, or "none".
    """
    planned_mounts = [bind_mount(mount.source.resolved, mount.target, writable=mount.writable) for mount in plan.mounts]
    mounts = [*own_mounts, *planned_mounts]
    mount_targets = [mount["Target"] for mount in mounts]

    memory_bytes = plan.limits.memory_mb * MEGABYTE
    # The engine refuses a limit of more CPUs than the machine has.
    cpus = min(plan.limits.cpus, host_cpus)

    return {
        "Image": image.base_id or image.id,
        # The main process only waits for the end of its stdin, which the daemon holds.
        # However the daemon dies, the container then ends and removes itself.
        "Entrypoint": host_tools.script_argv(plan, scripts.KEEP_ALIVE),
        "Cmd": [],
        "OpenStdin": True,
        "StdinOnce": True,
        "User": f"{KEEPER.uid}:{KEEPER.gid}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {HOME_LABEL: home_id},
        "HostConfig": {
            "AutoRemove": True,
            # The engine's init collects the orphans of servers, which would otherwise count against the pids limit.
            "Init": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges", f"seccomp={seccomp_profile}"],
            "ReadonlyRootfs": plan.read_only_root,
            "IpcMode": "private",
            "NetworkMode": network,
            "Memory": memory_bytes,
            # This limits memory and swap together, so the same figure allows no swap.
            "MemorySwap": memory_bytes,
            "NanoCpus": int(cpus * _NANO_CPUS_PER_CPU),
            "PidsLimit": plan.limits.pids_limit,
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "LogConfig": {"Type": "none"},
            "Mounts": mounts,
            "Tmpfs": _tmpfs_mounts(image, mount_targets, memory_bytes),
        },
    }


def _tmpfs_mounts(image: Image, mount_targets: Sequence[str], memory_bytes: int) -> dict[str, str]:
    """Return the directories that are kept in memory, each with its mount options."""
    # Without a tmpfs in its place, each VOLUME of the image would be unbounded space on the host's disk.
    writable = {"/tmp", *map(normalize, image.volumes)}
    writable_options = f"rw,exec,nosuid,nodev,mode=1777,size={memory_bytes // 2}"
    options_by_path = dict.fromkeys(writable, writable_options)

    # With a mount at /tmp/a/b, a write to /tmp/a would seem to succeed, and would vanish with the container. So the
    # directory that leads from a writable one to a mount is made read-only.
    for target in mount_targets:
        for ancestor in PurePosixPath(target).parents:
            if str(ancestor.parent) in writable and str(ancestor) not in writable:
                options_by_path[str(ancestor)] = _READ_ONLY_TMPFS_OPTIONS

    # Where a bind mount has the same path, it takes the place of the tmpfs.
    for target in mount_targets:
        options_by_path.pop(target, None)
    return options_by_path
