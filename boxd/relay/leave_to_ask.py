"""Decides whether a shared process of a legacy server is told that it may ask questions. It does no I/O.

Such a server learns that only at its start. If it may ask, a call that would have worked can fail for a question that
nobody answers. If it may not, it can offer fewer tools.
"""

from dataclasses import dataclass


@dataclass
class LeaveToAsk:
    """Which kinds of client have come to a `SharedProcess`, and what its latest process was told."""

    # These two stay set, so a process is replaced for their sake at most twice.
    has_callers: bool = False
    has_answerers: bool = False
    was_given: bool = True

    @property
    def is_due(self) -> bool:
        """A process that is only listed runs no call, and is to show the tools that it has for those who can answer."""
        return self.has_answerers or not self.has_callers
