"""The Docker backend. It needs an engine that shares the daemon's kernel and disk."""

from boxd.backends.docker.backend import DockerBackend
from boxd.backends.docker.engine import engine_socket

__all__ = ["DockerBackend", "engine_socket"]
