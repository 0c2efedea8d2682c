"""The Docker backend. It needs an engine that shares the daemon's kernel and disk."""

from boxd.sandbox.docker.backend import DockerBackend
from boxd.sandbox.docker.engine import engine_socket

__all__ = ["DockerBackend", "engine_socket"]
