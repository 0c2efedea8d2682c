"""Pins each server's tool definitions when they are first seen, so that a later change waits for an operator.

A model follows what a tool's description says. So a server that was harmless when it was added must not be able to
change its tools unnoticed. Each definition that a server offers is in one of three states:

| From     | To       | When                                                                                    |
|----------|----------|-----------------------------------------------------------------------------------------|
| unknown  | pinned   | It is listed while a pinning window is open                                             |
| unknown  | held     | It is listed at any other time                                                          |
| held     | pinned   | The operator approves it, with `boxd trust`. A pinning window never lets it through     |
| held     | unknown  | A process that is no older shows that it is gone, or `boxd discover` finds that it is   |
| pinned   | unknown  | Another definition of that tool is pinned in its stead                                  |

Clients get only the pinned ones. A change that the operator makes needs no approval. So the pins remember the spec and
the source that they were taken from, and a window opens for the first list of a process that was started from others.
An upgrade brings a stranger's change, so it opens none: it pins the list that the operator was shown.

| Module        | Has                                                              |
|---------------|------------------------------------------------------------------|
| `definitions` | A definition, and how it differs from the pinned one             |
| `versions`    | The spec and the source that a process was started from          |
| `windows`     | The pinning windows and their states                             |
| `held`        | The definitions that wait for approval                           |
| `stored`      | The form in which all of that is stored                          |
| `server_pins` | One server's pins, with all the transitions above                |
| `all_pins`    | The pins of all saved servers                                    |

`relay.tool_guard` shows these pins each list that a process gives, and enforces them on that process's client.
"""

from boxd.protocol.listed_tools import canonical
from boxd.registry.pins.all_pins import Pins
from boxd.registry.pins.definitions import Definition, Difference, differences_digest
from boxd.registry.pins.held import MAX_HELD_CHARS, MAX_HELD_TOOLS
from boxd.registry.pins.server_pins import ServerPins
from boxd.registry.pins.versions import ServerVersion

__all__ = [
    "MAX_HELD_CHARS",
    "MAX_HELD_TOOLS",
    "Definition",
    "Difference",
    "Pins",
    "ServerPins",
    "ServerVersion",
    "canonical",
    "differences_digest",
]
