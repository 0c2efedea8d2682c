"""Tells a change that the operator has made to a server from one that the server has made itself."""

import hashlib
import json
from dataclasses import dataclass

from boxd.model.server import ServerSpec

# What in a spec can change its tools. An edit of anything else must not let a change of the server's own through.
_DECIDING_KEYS = {"command", "args", "env", "cwd", "url", "headers", "oauth", "legacy_protocol"}
_DECIDING_OPTIONS = {"image", "host_path", "mounts", "network", "profile", "constraints", "exclude_newer"}
_DECIDING_OPTIONS |= {"python", "node", "packages", "browser", "build", "setup", "bundle"}


@dataclass(frozen=True)
class ServerVersion:
    """What the operator had made of a server when a process was started."""

    # What `spec_digest` gave.
    spec: str
    # The digest of its source. None where there is no source that only the operator can write.
    source: str | None = None
    # A later start has a higher number. It is not stored, since no process outlasts the daemon.
    order: int = 0

    def matches(self, other: "ServerVersion") -> bool:
        """Whether the operator has changed nothing between the two. A source that could not be read is no edit."""
        if self.spec != other.spec:
            return False
        return not self.source or not other.source or self.source == other.source


def spec_digest(spec: ServerSpec, updates: int) -> str:
    """Compute a digest of the keys that can change a server's tools, and of how often it has had `boxd update`."""
    keys = spec.model_dump(mode="json", include=_DECIDING_KEYS, exclude_defaults=True)
    options = spec.box.model_dump(mode="json", include=_DECIDING_OPTIONS, exclude_defaults=True)
    text = json.dumps([keys, options, updates], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
