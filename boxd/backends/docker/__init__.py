"""The Docker backend, whose sessions are containers. Its engine must share the daemon's kernel and disk."""

from boxd.backends.docker.backend import DockerBackend
from boxd.backends.docker.engine import check_engine, engine_socket, group_of_socket

__all__ = ["DockerBackend", "check_engine", "engine_socket", "group_of_socket"]
