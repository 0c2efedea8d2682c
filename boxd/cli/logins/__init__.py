"""Logs the user in to a remote server, from a terminal. Other commands call `log_in`."""

from boxd.cli.logins.flow import log_in

__all__ = ["log_in"]
