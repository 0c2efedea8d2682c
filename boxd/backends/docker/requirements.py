"""Decides whether an engine can enforce boxd's plans, from what it says about itself."""

import os
from collections.abc import Mapping
from typing import Any

# This is Docker 20.10, the first version that has non-recursive binds and one-shot statistics.
_OLDEST_API_VERSION = (1, 41)
# Each of these keys of the engine's `info` is true if it can enforce that limit.
_LIMIT_FEATURES = ("MemoryLimit", "PidsLimit", "CpuCfsQuota")


def find_shortcoming(info: Mapping[str, Any], api_version: str) -> str | None:
    """Return the reason why an engine cannot enforce a plan, or None if it can.

    `info` is the engine's reply to `docker info`. The reason completes a sentence that begins with "The engine".
    """
    version = tuple(int(part) for part in api_version.split("."))
    if version < _OLDEST_API_VERSION:
        return "is older than Docker 20.10"
    if info.get("KernelVersion") != os.uname().release:
        return "runs on another kernel, as Docker Desktop's does"

    security_options = ",".join(info.get("SecurityOptions") or ())
    # Docker tells among its security options that it is rootless, while Podman has a key for that.
    is_rootless = "name=rootless" in security_options or info.get("Rootless")
    has_cgroups_v1 = str(info.get("CgroupVersion", 1)).endswith("1")
    if is_rootless and has_cgroups_v1:
        return "is rootless on cgroups v1, where it accepts CPU, memory and pids limits and ignores them"
    if is_rootless or "name=userns" in security_options:
        return "is rootless or remaps user ids"
    if "BuildahVersion" in info:
        return "is Podman, which drops the setting that keeps sessions with a network apart"
    if "name=seccomp" not in security_options or "profile=unconfined" in security_options:
        return "has no seccomp filter"

    missing_features = [feature for feature in _LIMIT_FEATURES if not info.get(feature)]
    if missing_features:
        return f"cannot enforce limits (it lacks {', '.join(missing_features)})"
    return None
