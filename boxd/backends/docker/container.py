"""The settings of a session's container. All of the hardening is here, but for the seccomp profile."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from boxd.backends import Image
from boxd.backends.docker import host_tools, scripts
from boxd.backends.local.users import KEEPER
from boxd.model.config import MEGABYTE
from boxd.policy.paths import normalize
from boxd.policy.plan import SessionPlan

HOME_LABEL = "boxd.home"


def bind(source: object, target: str, *, writable: bool) -> dict[str, Any]:
    return {
        "Type": "bind",
        "Source": str(source),
        "Target": target,
        "ReadOnly": not writable,
        # Older engines would leave a file system that is mounted below a read-only source writable.
        # The module `read_only` mounts those one by one.
        "BindOptions": {"NonRecursive": not writable},
    }


def container_config(
    plan: SessionPlan,
    image: Image,
    own_binds: Sequence[dict[str, Any]],
    *,
    home_id: str,
    network: str,
    host_cpus: int,
    seccomp_profile: str,
) -> dict[str, Any]:
    binds = [*own_binds, *(bind(mount.source.resolved, mount.target, writable=mount.writable) for mount in plan.mounts)]
    memory = plan.limits.memory_mb * MEGABYTE
    return {
        "Image": image.id,
        # The main process only waits for the end of its stdin, which the daemon holds.
        # However the daemon dies, the container then ends and removes itself.
        "Entrypoint": host_tools.shell(plan)(scripts.KEEP_ALIVE),
        "Cmd": [],
        "OpenStdin": True,
        "StdinOnce": True,
        "User": f"{KEEPER.uid}:{KEEPER.gid}",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": {HOME_LABEL: home_id},
        "HostConfig": {
            "AutoRemove": True,
            "Init": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges", f"seccomp={seccomp_profile}"],
            "ReadonlyRootfs": plan.read_only_root,
            "IpcMode": "private",
            "NetworkMode": network,
            "Memory": memory,
            "MemorySwap": memory,
            "NanoCpus": int(min(plan.limits.cpus, host_cpus) * 1e9),
            "PidsLimit": plan.limits.pids_limit,
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "LogConfig": {"Type": "none"},
            "Mounts": binds,
            "Tmpfs": _scratch_space(image, [mount["Target"] for mount in binds], memory),
        },
    }


def _scratch_space(image: Image, targets: list[str], memory: int) -> dict[str, str]:
    # An image's VOLUME would otherwise be unbounded space on the host's disk.
    writable = {"/tmp", *map(normalize, image.volumes)}
    space = dict.fromkeys(writable, f"rw,exec,nosuid,nodev,mode=1777,size={memory // 2}")
    # A write beside a mount would seem to succeed and then vanish, so its parents in scratch space are read-only.
    for target in map(PurePosixPath, targets):
        for parent in target.parents:
            if str(parent.parent) in writable and str(parent) not in writable:
                space[str(parent)] = "ro,mode=755,size=65536"
    return {path: options for path, options in space.items() if path not in targets}
