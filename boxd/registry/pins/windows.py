"""Pinning windows. While one is open, one list of tools is pinned as it is, without approval.

    CLOSED --(a list shows the operator's change)--> UNUSED --(a page with tools)--> IN_USE --(the list ends)--> CLOSED

A server's very first list counts as a change. An agent's own keys may bring out other tools than the rest get, so such
an agent can have a window of its own. The common window, under None, is for all processes that have no agent's keys.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any


class WindowState(enum.Enum):
    """How far a pinning window has got."""

    # Whatever is new or changed is held back.
    CLOSED = enum.auto()
    # The next list will be pinned.
    UNUSED = enum.auto()
    # A list is being pinned, and its last page has not come yet.
    IN_USE = enum.auto()


class PinningWindows:
    """The pinning windows of one server, each under the agent whose list it is for."""

    def __init__(self, stored: Iterable[Sequence[Any]]) -> None:
        # For each window that is not closed, the names of the tools on the pages that it has had.
        self._names: dict[str | None, set[str]] = {agent: set(names) for agent, names in stored}

    def stored(self) -> list[Sequence[Any]]:
        """The windows as they are written to the database, and as the constructor takes them."""
        return [[agent, sorted(names)] for agent, names in self._names.items()]

    def state(self, window: str | None) -> WindowState:
        if window not in self._names:
            return WindowState.CLOSED
        return WindowState.IN_USE if self._names[window] else WindowState.UNUSED

    def choose(self, keyed_agent: str | None, *, has_pins: bool) -> str | None:
        """Say which window counts for a process that has the keys of `keyed_agent`, or of no agent.

        An agent with keys of its own may use the common window only for the server's very first list. It is taken to
        be on a later page of that list if the common window is in use.
        """
        if keyed_agent in self._names:
            return keyed_agent
        is_first_list = not has_pins or self.state(None) is WindowState.IN_USE
        return None if is_first_list else keyed_agent

    def open_only(self, windows: Iterable[str | None]) -> None:
        """Make these windows UNUSED, and close all others."""
        self._names = {window: set() for window in windows}

    def add_page(self, window: str | None, names: Iterable[str]) -> set[str]:
        """Note the names on a page, and give those that no earlier page had. Only those may be pinned."""
        new_names = set(names) - self._names[window]
        self._names[window] |= new_names
        return new_names

    def close(self, window: str | None) -> None:
        del self._names[window]
