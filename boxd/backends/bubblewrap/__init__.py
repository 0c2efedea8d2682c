"""The bubblewrap backend. It needs no engine: each process gets a sandbox of its own, made of the host's programs."""

from boxd.backends.bubblewrap.backend import BubblewrapBackend

__all__ = ["BubblewrapBackend"]
