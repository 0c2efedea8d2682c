"""Tells the edits of a server's spec that need no new process from those that do. No I/O."""

from boxd.model.server import ServerSpec

# These say how boxd treats a process and its clients. The process itself cannot tell that they have changed.
_LIVE_KEYS = {"enabled_tools", "disabled_tools", "trusted", "warm", "origin"}
_LIVE_KEYS |= {"tool_timeout_sec", "idle_timeout_sec", "box.startup_timeout_sec"}


def keys_for_a_new_process(old: ServerSpec, new: ServerSpec) -> set[str]:
    """Return the keys that differ, and that a process which runs cannot follow."""
    return set(new.differences(old)) - _LIVE_KEYS


def keeps_its_lists(old: ServerSpec, new: ServerSpec) -> bool:
    """Tell whether the lists that a server gave before an edit still hold.

    A server that is no longer trusted has no pins, and gets them only when its tools are read again.
    """
    loses_trust = old.trusted and not new.trusted
    return not loses_trust and not keys_for_a_new_process(old, new)
